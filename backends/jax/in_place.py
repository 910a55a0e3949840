"""`strategy="in_place"` on one device's tile. `typesys/in_place.py` has the method.

XLA writes a buffer in place only if every read of its old values must have ended by then.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import slices
from redist.backends.jax.compilers.plain import Lowering
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile, View
from redist.typesys import Plan, chunks
from redist.typesys.in_place import Pages, refusal
from redist.typesys.layout import Shape
from redist.typesys.steps import Steps


def run_tile(
    plan: Plan,
    tile: jax.Array,
    devices: Devices,
    lowering: Lowering,
    run_steps: Callable[[Steps, jax.Array], jax.Array],
) -> jax.Array:
    if not (plan.src.even and plan.dst.even):
        raise refusal(f"needs even tiles on JAX, but got {plan.src} -> {plan.dst}")
    pages = Pages.of(plan.steps, plan.schedule.chunk)
    pages.check_count()
    each, view = pages.chunks, View(pages.chunks, tile.shape)

    def read(buffer: jax.Array, start: Start, extent: Shape) -> jax.Array:
        return lowering.tile(buffer).read(lowering.offsets(start, plan.dtype, devices), extent)

    def write(buffer: jax.Array, start: Start, box: jax.Array) -> jax.Array:
        return lowering.tile(buffer).write(lowering.offsets(start, plan.dtype, devices), box).array

    def moved(buffer: jax.Array, start: Start, extent: Shape) -> jax.Array:
        steps = chunks.shrink(plan.steps, extent)
        chunk = read(buffer, each.corner(start), view.shape(extent))
        part = lowering.pinned(chunk.reshape(steps[0].before.tile_shape))
        return lowering.pinned(run_steps(steps, part)).reshape(chunk.shape)

    def trade(start: Start, _: Tile, own: Tile) -> Tile:
        result = moved(own.array, start, each.chunk)
        return Tile(write(own.array, each.corner(start), result), own.shape)

    def lift(buffer: jax.Array, row: Any) -> Any:
        return lowering.apart((buffer, read(buffer, [row, 0], (pages.rows, pages.width))))

    def move_page(state: Any, rows: jax.Array) -> tuple[Any, None]:
        buffer, following = lift(state[0], rows[0])
        return (write(buffer, [rows[1], 0], state[1]), following), None

    # An operation next to the move would take in a reshape, and then need a buffer of its own.
    buffer = lowering.apart(lowering.writable(tile)).reshape(view.shape())
    if pages.rest:
        start = [size - n for size, n in zip(each.block, pages.rest, strict=True)]
        buffer, rest = lowering.apart((buffer, moved(buffer, start, pages.rest)))
    own = Tile(buffer, buffer.shape)
    buffer = slices.fill(own, own, each.sweeps()[0], trade).array.reshape(-1, pages.width)
    for table in pages.moves():
        ahead = jnp.asarray(np.column_stack([np.roll(table[:, 0], -1), table[:, 1]]))
        buffer = lax.scan(move_page, lift(buffer, table[0, 0]), ahead)[0][0]
    if pages.rest:  # it ends each run of the target
        runs = math.prod(plan.dst.tile_shape[: pages.dim + 1]) // each.block[pages.dim]
        buffer, rest = (x.reshape(runs, -1, pages.width) for x in (buffer, rest))
        start = [0, buffer.shape[1] - rest.shape[1], 0]
        buffer = lowering.apart(write(lowering.apart(buffer), start, rest))
    result = lowering.apart(lowering.tile(buffer).finished(plan.dst.tile_shape))
    return lowering.decode(result, tile.dtype)
