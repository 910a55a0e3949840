"""Plans whose source or target is in host memory, taken through device memory chunk by chunk."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from redist.backends.jax import boxes, tiles, wire
from redist.backends.jax.boxes import Tile
from redist.typesys import Plan, RedistError, chunks
from redist.typesys.layout import Shape

Space = jax.memory.Space

_USUAL_BYTES = 2**26  # of device memory, when no budget is given


def run_tile(
    plan: Plan, tile: jax.Array, axis_names: Sequence[str], *, space: Space, budget: int | None
) -> jax.Array:
    """Like `tiles.run_tile`, from whichever memory holds `tile` into `space`."""
    if not plan.steps or not plan.dst.tile_size:
        return put(tiles.run_tile(plan, tile, axis_names), space)
    cell, chunk = chunks.cell_shape(plan.steps), window(plan, budget)
    old, new = (chunks.by_cells(end.tile_shape, cell, chunk) for end in (plan.src, plan.dst))

    def move(part: Plan, start: boxes.Start, source: Tile, target: Tile) -> Tile:
        corner = [index for first in start for index in (0, first)]
        before, after = part.src.tile_shape, part.dst.tile_shape
        piece = fetch(source, corner, in_cells(before, old)).reshape(before)
        moved = tiles.run_tile(part, piece, axis_names)
        return store(target, corner, moved.reshape(in_cells(after, new)))

    typical = _part(plan, chunk)
    source = Tile.of(tile.reshape(old), in_cells(typical.src.tile_shape, old))
    target = Tile.of(jnp.zeros(new, tile.dtype), in_cells(typical.dst.tile_shape, new))
    target = target._replace(array=put(target.array, space))
    for sweep in reversed(chunks.sweeps(cell, chunk)):
        each = functools.partial(move, _part(plan, sweep.extent))
        target = boxes.fill(source, target, sweep, each)
    return target.array.reshape(plan.dst.tile_shape)


def window(plan: Plan, budget: int | None) -> Shape:
    """The largest window, by halves, whose chunk and its temporaries fit the budget."""
    cell = chunks.cell_shape(plan.steps)
    windows = [cell]
    for d, cuts in enumerate(zip(plan.src.cuts, *(s.after.cuts for s in plan.steps), strict=True)):
        while all(cut.even for cut in cuts) and (last := windows[-1])[d] > 1:
            windows.append((*last[:d], -(-last[d] // 2), *last[d + 1 :]))
    for chunk in windows:
        if _temp_bytes(plan, chunk) <= (_USUAL_BYTES if budget is None else budget):
            return chunk
    if budget is not None:
        raise RedistError(
            f"max_temp_bytes={budget} is too little to stage {plan.src} -> {plan.dst} through "
            f"device memory; the least that can be met is {_temp_bytes(plan, windows[-1])}"
        )
    return windows[-1]


def _part(plan: Plan, extent: Shape) -> Plan:
    steps = chunks.shrink(plan.steps, extent)
    return Plan(steps[0].before, steps[-1].after, plan.dtype, steps)


def _temp_bytes(plan: Plan, chunk: Shape) -> int:
    """The sweeps add up: the compiler is free to start one before another has ended."""
    parts = (
        _part(plan, sweep.extent) for sweep in chunks.sweeps(chunks.cell_shape(plan.steps), chunk)
    )
    return sum((p.src.tile_size + p.dst.tile_size) * p.dtype.itemsize + p.temp_bytes for p in parts)


def in_cells(part: Shape, by_cells: Shape) -> Shape:
    """The shape of a chunk's part of a tile, with each dimension as (cells, window)."""
    return sum(((n, size // n) for n, size in zip(by_cells[::2], part, strict=True)), ())


def fetch(tile: Tile, start: boxes.Start, extent: Shape) -> jax.Array:
    """A box of a tile in any memory, in device memory."""
    return wire.from_bits(put(tile.read(start, extent), Space.Device), tile.array.dtype)


def store(tile: Tile, start: boxes.Start, box: jax.Array) -> Tile:
    """A tile in any memory, with `box` written into it."""
    return tile.write(start, put(wire.to_bits(box), jax.typeof(tile.array).memory_space))


def put(x: jax.Array, space: Space) -> jax.Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)
