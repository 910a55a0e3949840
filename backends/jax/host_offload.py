"""Plans whose source or target is in an accelerator's host memory.

They go through device memory chunk by chunk. Nothing is done to a tile in host memory but to read
and write boxes of it, which XLA turns into transfers. The CPU, with one memory, needs none of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import program, slices
from redist.backends.jax.slices import Tile
from redist.typesys import Plan, chunks
from redist.typesys.errors import OverBudget
from redist.typesys.layout import Shape

Space: Any = jax.memory.Space

_USUAL_BYTES = 2**26  # of device memory, when no budget is given


def run_tile(
    plan: Plan, tile: jax.Array, axis_names: Sequence[str], *, space: Any, budget: int | None
) -> jax.Array:
    """Like `tiles.run_tile`, from whichever memory holds `tile` into `space`."""
    if not plan.steps or not plan.dst.tile_size:
        return put(program.run_tile(plan, tile, axis_names), space)
    cell, chunk = chunks.block_shape(plan.steps), window(plan, budget)
    old, new = (chunks.by_cells(end.tile_shape, cell, chunk) for end in (plan.src, plan.dst))

    def move(part: Plan, start: slices.Start, source: Tile, target: Tile) -> Tile:
        corner = [index for first in start for index in (0, first)]
        before, after = part.src.tile_shape, part.dst.tile_shape
        piece = fetch(source.array, corner, in_cells(before, old)).reshape(before)
        moved = program.run_tile(part, piece, axis_names).reshape(in_cells(after, new))
        return Tile.of(store(target.array, corner, moved))

    source, target = Tile.of(tile.reshape(old)), Tile.of(put(lax.empty(new, tile.dtype), space))
    for sweep in chunks.sweeps(cell, chunk):
        target = slices.fill(
            source, target, sweep, functools.partial(move, _part(plan, sweep.extent))
        )
    return target.array.reshape(plan.dst.tile_shape)


def window(plan: Plan, budget: int | None) -> Shape:
    """The largest window, by halves, whose chunk and its temporaries fit the budget."""
    cell = chunks.block_shape(plan.steps)
    windows = [cell]
    for d, partitions in enumerate(
        zip(plan.src.partitions, *(s.after.partitions for s in plan.steps), strict=True)
    ):
        while all(cut.even for cut in partitions) and (last := windows[-1])[d] > 1:
            windows.append((*last[:d], -(-last[d] // 2), *last[d + 1 :]))
    for chunk in windows:
        if _temp_bytes(plan, chunk) <= (_USUAL_BYTES if budget is None else budget):
            return chunk
    if budget is not None:
        task = f"{plan.src} -> {plan.dst} through device memory"
        raise OverBudget(budget, task, min(_temp_bytes(plan, chunk) for chunk in windows))
    return windows[-1]


def _part(plan: Plan, extent: Shape) -> Plan:
    steps = chunks.shrink(plan.steps, extent)
    return Plan(steps[0].before, steps[-1].after, plan.dtype, steps)


def _temp_bytes(plan: Plan, chunk: Shape) -> int:
    """The sweeps add up: the compiler is free to start one before another has ended."""
    parts = (
        _part(plan, sweep.extent) for sweep in chunks.sweeps(chunks.block_shape(plan.steps), chunk)
    )
    return sum((p.src.tile_size + p.dst.tile_size) * p.dtype.itemsize + p.temp_bytes for p in parts)


def in_cells(part: Shape, by_cells: Shape) -> Shape:
    """The shape of a chunk's part of a tile, with each dimension as (cells, window)."""
    return sum(((n, size // n) for n, size in zip(by_cells[::2], part, strict=True)), ())


def fetch(tile: jax.Array, start: slices.Start, extent: Shape) -> jax.Array:
    """A box of a tile in any memory, in device memory."""
    box = lax.dynamic_slice(tile, _indices(start), extent, allow_negative_indices=False)
    return put(box, Space.Device)


def store(tile: jax.Array, start: slices.Start, box: jax.Array) -> jax.Array:
    """A tile in any memory, with `box` written into it."""
    box = put(box, jax.typeof(tile).memory_space)
    return lax.dynamic_update_slice(tile, box, _indices(start), allow_negative_indices=False)


def _indices(start: slices.Start) -> list[jax.Array]:
    return [jnp.asarray(first, jnp.result_type(int)) for first in start]


def put(x: jax.Array, space: Any) -> jax.Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)
