"""`strategy="in_place"` on one device's tile. `typesys/in_place.py` has the method.

XLA writes a buffer in place only if every read of its old values must have ended by then.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Buffer:
    """A tile's memory, as it is seen in `shape`. It is held without the dimensions of size 1, since
    XLA may copy it to transpose one."""

    shape: Shape
    lowering: Lowering
    offsets: Callable[[Start], Start]

    def held(self, buffer: jax.Array) -> jax.Array:
        return buffer.reshape(self._kept(self.shape))

    def read(self, buffer: jax.Array, start: Start, extent: Shape) -> jax.Array:
        first = self.offsets(self._kept(start))
        return self.lowering.tile(buffer).read(first, self._kept(extent))

    def write(self, buffer: jax.Array, start: Start, extent: Shape, box: jax.Array) -> jax.Array:
        first = self.offsets(self._kept(start))
        return self.lowering.tile(buffer).write(first, box.reshape(self._kept(extent))).array

    def _kept(self, entries: Start) -> tuple[Any, ...]:
        return tuple(e for e, n in zip(entries, self.shape, strict=True) if n > 1) or (entries[0],)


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
    page = pages.rows, pages.width

    def seen_as(*shape: int) -> _Buffer:
        return _Buffer(shape, lowering, lambda start: lowering.offsets(start, plan.dtype, devices))

    by_chunk, by_row = seen_as(*view.shape()), seen_as(tile.size // pages.width, pages.width)

    def moved(buffer: jax.Array, start: Start, extent: Shape) -> jax.Array:
        steps = chunks.shrink(plan.steps, extent)
        chunk = by_chunk.read(buffer, each.corner(start), view.shape(extent))
        part = lowering.pinned(chunk.reshape(steps[0].before.tile_shape))
        return lowering.pinned(run_steps(steps, part)).reshape(chunk.shape)

    def trade(start: Start, _: Tile, own: Tile) -> Tile:
        result = moved(own.array, start, each.chunk)
        buffer = by_chunk.write(own.array, each.corner(start), view.shape(each.chunk), result)
        return Tile(buffer, own.shape)

    def lift(buffer: jax.Array, row: Any) -> Any:
        return lowering.apart((buffer, by_row.read(buffer, [row, 0], page)))

    def move_page(state: Any, rows: jax.Array) -> tuple[Any, None]:
        buffer, following = lift(state[0], rows[0])
        return (by_row.write(buffer, [rows[1], 0], page, state[1]), following), None

    # An operation next to the move would take in a reshape, and then need a buffer of its own.
    buffer = by_chunk.held(lowering.apart(lowering.writable(tile)))
    if pages.rest:
        start = [size - n for size, n in zip(each.block, pages.rest, strict=True)]
        buffer, rest = lowering.apart((buffer, moved(buffer, start, pages.rest)))
    own = Tile(buffer, buffer.shape)
    buffer = by_row.held(slices.fill(own, own, each.sweeps()[0], trade).array)
    for table in pages.moves():
        ahead = jnp.asarray(np.column_stack([np.roll(table[:, 0], -1), table[:, 1]]))
        buffer = lax.scan(move_page, lift(buffer, table[0, 0]), ahead)[0][0]
    if pages.rest:  # it ends each run of the target
        runs = math.prod(plan.dst.tile_shape[: pages.dim + 1]) // each.block[pages.dim]
        rows, last = (x.size // runs // pages.width for x in (buffer, rest))
        by_run, start = seen_as(runs, rows, pages.width), [0, rows - last, 0]
        buffer = lowering.apart(by_run.held(buffer))
        buffer = lowering.apart(by_run.write(buffer, start, (runs, last, pages.width), rest))
    result = lowering.apart(lowering.tile(buffer).finished(plan.dst.tile_shape))
    return lowering.decode(result, tile.dtype)
