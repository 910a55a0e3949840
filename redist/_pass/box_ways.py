"""Slices, pads, reversals and concatenations, as exchanges of boxes between tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from redist._pass import mlir
from redist._pass.linking import Kernel
from redist._pass.mlir import Op, Value
from redist._pass.planner import Planner
from redist._pass.sdy import Sharding, sharding_of
from redist._pass.ways import Way, whole
from redist.backends.jax import boxes
from redist.typesys.layout import Shape
from redist.typesys.runs import Run, Shift

# Each round is a collective, and code to compile. With more, moving the split is better.
_MOST_ROUNDS = 20


def absorbed(value: Value, concatenation: Op) -> Op | None:
    """The slice that makes `value` only for this concatenation to move it on, as in a roll."""
    op = mlir.made_by(value, "stablehlo.slice")
    if op is None or concatenation.name != "stablehlo.concatenate" or len(mlir.users(value)) > 1:
        return None
    dim = int(concatenation.attributes["dimension"])
    old, new = list(mlir.shape(op.operands[0])), list(mlir.shape(value))
    del old[dim], new[dim]
    return op if old == new and op.block == concatenation.block else None


def cut(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    runs = {d: [_sliced(op, d)] for d in _changed(op)}
    return _boxes(op, [op.operands[0]], runs, sharding, planner)


def _sliced(op: Op, d: int) -> Run:
    start, step = (mlir.integers(op, name)[d] for name in ("start_indices", "strides"))
    return Run(mlir.shape(op.result)[d], start, step)


def pad(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    shape, names = mlir.shape(op.operands[0]), ("edge_padding_low", "interior_padding")
    low, between = (mlir.integers(op, name) for name in names)
    dims = {*_changed(op), *np.flatnonzero(low).tolist(), *np.flatnonzero(between).tolist()}
    runs = {d: [Run(shape[d], to=low[d], to_step=between[d] + 1)] for d in sorted(dims)}
    return _boxes(op, [op.operands[0]], runs, sharding, planner, fill=op.operands[1])


def reverse(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    shape = mlir.shape(op.result)
    runs = {d: [Run(shape[d], shape[d] - 1, -1)] for d in mlir.integers(op, "dimensions")}
    return _boxes(op, [op.operands[0]], runs, sharding, planner)


def concatenate(op: Op, sharding: Sharding, planner: Planner, gather: bool = False) -> Way | None:
    """With `gather`, short pieces are gathered first, as their many tiles go to few devices."""
    dim, to = int(op.attributes["dimension"]), 0
    sources: dict[Value, int] = {}
    runs = []
    for value in op.operands:
        length, sliced = mlir.shape(value)[dim], absorbed(value, op)
        source, run = (sliced.operands[0], _sliced(sliced, dim)) if sliced else (value, Run(length))
        runs.append(run._replace(to=to, operand=sources.setdefault(source, len(sources))))
        to += length
    short = planner.layout(op.result, sharding).tile_shape[dim] * gather
    return _boxes(op, list(sources), {dim: runs}, sharding, planner, short=short)


def _boxes(
    op: Op,
    sources: Sequence[Value],
    runs: dict[int, list[Run]],
    sharding: Sharding,
    planner: Planner,
    fill: Value | None = None,
    short: int = 0,
) -> Way | None:
    def stays_whole(source: Value, d: int) -> bool:
        return mlir.shape(source)[d] <= short or not sharding_of(source).dims[d]

    given = [whole(sharding, [d for d in runs if stays_whole(v, d)]) for v in sources]
    shapes = list(map(mlir.shape, sources))
    shifts = shifts_to(op.result, runs, shapes, given, sharding, planner)
    if shifts is None:
        return None
    values, shardings = [*sources, op.result], [*given, sharding]
    if fill is None:
        return Way(values, shardings, shifts[1], Kernel(boxes.rearrange, shifts[:1]))
    kernel = Kernel(boxes.exchange, shifts[:1])
    return Way([fill, *values], [sharding_of(fill), *shardings], shifts[1], kernel)


def shifts_to(
    result: Value,
    runs: dict[int, list[Run]],
    shapes: Sequence[Shape],
    given: Sequence[Sharding],
    sharding: Sharding,
    planner: Planner,
) -> tuple[boxes.Shifts, int] | None:
    """The shifts from sources of `shapes` to the result, and their traffic."""
    tiles = [
        planner.layout(result, *source).tile_shape for source in zip(given, shapes, strict=True)
    ]
    tile, target = list(tiles[0]), planner.layout(result, sharding).tile_shape
    lines, found, received = planner.lines(result, sharding), [], 0
    for d in sorted(runs, key=lambda d: target[d] / tile[d]):  # what shrinks goes first
        extents = tuple(t[d] if s.dims[d] else None for t, s in zip(tiles, given, strict=True))
        found.append(Shift(d, lines[d].size, tuple(runs[d]), extents, target[d]))
        received += found[-1].received * math.prod(tile) // tile[d]
        tile[d] = target[d]
    rounds = sum(not each.is_local for shift in found for each in shift.rounds)
    if not found or rounds > _MOST_ROUNDS:
        return None
    return tuple((s, lines[s.dim]) for s in found), received * mlir.dtype(result).itemsize


def _changed(op: Op) -> list[int]:
    old, new = mlir.shape(op.operands[0]), mlir.shape(op.result)
    return [d for d, size in enumerate(old) if size != new[d]]
