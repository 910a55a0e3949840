"""Slices, pads, reversals and concatenations, as exchanges of boxes between tiles.

`typesys.shifts` lists the messages, along one dimension after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist._pass.line import Line, along, take
from redist._pass.linking import Kernel
from redist._pass.planner import Planner
from redist._pass.strategies import Finders, Strategy, whole
from redist._xla import mlir
from redist._xla.mlir import Op, Value
from redist._xla.sdy import Sharding, sharding_of
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.slices import Tile
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.shifts import Run, Shift
from redist.typesys.transfers import Transfers

Shifts = Sequence[tuple[Shift, Line]]

# Each round is a collective, and code to compile. With more, moving the split is better.
MOST_ROUNDS = 20
_LARGE, _THIN = 4, 16  # a message is more than a quarter of a tile, or less than a sixteenth


class Edges(NamedTuple):
    """What a dimension gains at both ends and between its elements, and then the stride taken."""

    low: int
    high: int
    gap: int = 0
    stride: int = 1


def edges(op: Op) -> tuple[Edges, ...]:
    """Those of a pad or a slice."""
    if op.name == "stablehlo.pad":
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        return tuple(map(Edges, *(mlir.integers(op, name) for name in names)))
    columns = (mlir.integers(op, name) for name in ("start_indices", "limit_indices", "strides"))
    rows = zip(*columns, mlir.shape(op.operands[0]), strict=True)
    return tuple(Edges(-start, stop - size, 0, stride) for start, stop, stride, size in rows)


def absorbed(value: Value, concatenation: Op) -> Op | None:
    """The slice that makes `value` only for this concatenation to move it on, as in a roll."""
    op = mlir.made_by(value, "stablehlo.slice")
    if op is None or concatenation.name != "stablehlo.concatenate" or len(mlir.users(value)) > 1:
        return None
    dim = int(concatenation.attributes["dimension"])
    old, new = list(mlir.shape(op.operands[0])), list(mlir.shape(value))
    del old[dim], new[dim]
    return op if old == new and op.block == concatenation.block else None


def _run(op: Op, d: int) -> Run | None:
    """That of a slice, a pad or a reversal, unless it leaves this dimension alone."""
    old, new = mlir.shape(op.operands[0])[d], mlir.shape(op.result)[d]
    if op.name == "stablehlo.reverse":
        return Run(old, old - 1, -1) if d in mlir.integers(op, "dimensions") else None
    low, _, gap, stride = edges(op)[d]
    run = Run(old, 0, 1, low, gap + 1) if op.name == "stablehlo.pad" else Run(new, -low, stride)
    return run if low or gap or old != new else None


def _of_one_array(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    x, *fill = op.operands
    runs = {d: [run] for d in range(len(sharding.dims)) if (run := _run(op, d))}
    if found := shifts_to(op.result, runs, [mlir.shape(x)], [sharding], sharding, planner):
        kernel = Kernel(exchange if fill else rearrange, found[:1])
        shardings = [*map(sharding_of, fill), sharding, sharding]
        yield Strategy([*fill, x, op.result], shardings, found[1], kernel)


def _of_a_concatenation(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    """Short pieces may be gathered first, as their many tiles go to few devices. The others may
    be split even where Shardy has them whole."""
    dim, to = int(op.attributes["dimension"]), 0
    sources: dict[Value, int] = {}
    runs = []
    for value in op.operands:
        length, sliced = mlir.shape(value)[dim], absorbed(value, op)
        source = sliced.operands[0] if sliced else value
        run = (sliced and _run(sliced, dim)) or Run(length)
        runs.append(run._replace(to=to, operand=sources.setdefault(source, len(sources))))
        to += length
    shapes, tile = list(map(mlir.shape, sources)), planner.layout(op.result, sharding).tile_shape
    for split, short in itertools.product((False, True), (0, tile[dim])):
        held = (mlir.is_constant(x) if split else not sharding_of(x).dims[dim] for x in sources)
        stay = (each or shape[dim] <= short for each, shape in zip(held, shapes, strict=True))
        given = [whole(sharding, [dim] * stays) for stays in stay]
        if found := shifts_to(op.result, {dim: runs}, shapes, given, sharding, planner):
            kernel = Kernel(rearrange, found[:1])
            yield Strategy([*sources, op.result], [*given, sharding], found[1], kernel)


def shifts_to(
    result: Value,
    runs: dict[int, list[Run]],
    shapes: Sequence[Shape],
    given: Sequence[Sharding],
    sharding: Sharding,
    planner: Planner,
) -> tuple[Shifts, int] | None:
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
    rounds = sum(not turn.local.all() for shift in found for turn in shift.rounds)
    if not found or rounds > MOST_ROUNDS:
        return None
    return tuple((s, lines[s.dim]) for s in found), received * mlir.dtype(result).itemsize


STRATEGIES: Finders = {
    "stablehlo.concatenate": _of_a_concatenation,
    "stablehlo.pad": _of_one_array,
    "stablehlo.reverse": _of_one_array,
    "stablehlo.slice": _of_one_array,
}


def exchange(shifts: Shifts, platform: str, fill: jax.Array, *tiles: jax.Array) -> jax.Array:
    """The result's tile, with `fill` where no run leads. Only one shift may have several tiles."""
    lowering = lowering_for(platform, fill.dtype)
    tiles = tuple(map(lowering.encode, tiles))
    for shift, line in shifts:
        tiles = (_shift(shift, line, platform, lowering.encode(fill), tiles),)
    return lowering.decode(tiles[0], fill.dtype)


def rearrange(shifts: Shifts, platform: str, *tiles: jax.Array) -> jax.Array:
    """An `exchange` whose runs fill the result."""
    return exchange(shifts, platform, jnp.zeros((), tiles[0].dtype), *tiles)


def _shift(
    shift: Shift, line: Line, platform: str, fill: jax.Array, tiles: Sequence[jax.Array]
) -> jax.Array:
    dim, shape, waiting = shift.dim, tiles[0].shape, 0
    result = jnp.broadcast_to(fill, (*shape[:dim], shift.extent, *shape[dim + 1 :]))
    for number, turn in enumerate(shift.rounds):
        longest, local = int(turn.extent.max()), turn.local.all()
        if not local and (waiting := waiting + longest) > max(longest, shift.extent // _LARGE):
            # Large messages wait for those before them, whose buffers they can then use.
            (tiles, result), waiting = lax.optimization_barrier((tiles, result)), longest
        x = _read(tiles, turn, dim, line)
        if not local:
            x = line.send(x, zip(turn.sender, turn.receiver, strict=True), platform)
        if (gap := abs(int(_strides(turn)[1, 0])) - 1) > 0:
            x = lax.pad(x, fill, [(0, 0, gap * (d == dim)) for d in range(x.ndim)])
        # XLA fuses selects into the one pass that makes the tile. That suits large local copies,
        # and a halo that some devices lack, for whose mask an update would have to read the tile.
        masked = len(turn.extent) < line.size or turn.extent.min() < longest
        fused = (
            longest * _LARGE > shift.extent if local else masked and longest * _THIN < shift.extent
        )
        result = _written(result, x, turn, dim, line, fused=fused or number == 0)
    return result


def _read(tiles: Sequence[jax.Array], turn: Transfers, dim: int, line: Line) -> jax.Array:
    """This device's message, padded to the longest."""
    longest, steps, messages = int(turn.extent.max()), _strides(turn)[0], []
    operands, which = np.unique_inverse(turn.operand)
    for operand in operands.tolist():
        rows = turn.operand == operand
        x, senders, first = tiles[operand], turn.sender[rows], turn.source[rows, 0]
        if (steps[rows] == 1).all():
            messages.append(_window(x, dim, line, senders, first, longest))
        else:
            start, step = line.at(senders, first), line.at(senders, steps[rows])
            messages.append(take(x, start + step * jnp.arange(longest), dim))
    return lax.select_n(line.at(turn.sender, which), *messages)


def _written(
    tile: jax.Array, x: jax.Array, turn: Transfers, dim: int, line: Line, *, fused: bool
) -> jax.Array:
    """`tile` with this device's message `x`, less its padding: in place, unless `fused`."""
    step, to = int(_strides(turn)[1, 0]), turn.target[:, 0]
    spans, low = (turn.extent[:, 0] - 1) * abs(step) + 1, to
    if step < 0:
        x, to, low = lax.rev(x, [dim]), to + 1 - x.shape[dim], to + 1 - spans
    size = (tile if fused else x).shape[dim]
    at = to.clip(0, tile.shape[dim] - size)
    x = _window(x, dim, line, turn.receiver, at - to, size)
    wanted: Any = True
    if len(spans) < line.size or spans.min() < size:
        index = jnp.arange(size) - line.at(turn.receiver, low - at)
        wanted = along((index >= 0) & (index < line.at(turn.receiver, spans, 0)), dim, x.ndim)
    if x.shape == tile.shape:
        return jnp.where(wanted, x, tile)
    start = [line.at(turn.receiver, at) if d == dim else 0 for d in range(x.ndim)]
    return Tile(tile, tile.shape).write(start, x, wanted).array


def _window(x: jax.Array, dim: int, line: Line, places: Ints, starts: Ints, size: int) -> jax.Array:
    """The slice at this place's start, which may stick out of `x`."""
    low, high = max(-int(starts.min()), 0), max(int(starts.max()) + size - x.shape[dim], 0)
    if low or high:
        x = jnp.pad(x, [(low, high) if d == dim else (0, 0) for d in range(x.ndim)])
    start = line.at(places, starts + low)
    return lax.dynamic_slice_in_dim(x, start, size, dim, allow_negative_indices=False)


def _strides(turn: Transfers) -> Ints:
    """Each row's stride in the source and in the target. A single index takes the longest row's."""
    pairs = [each[0] if each else None for each in turn.strided[:, 0]]
    strides = np.array([[cut.stride for cut in pair] if pair else [1, 1] for pair in pairs])
    return np.where(turn.extent > 1, strides, strides[turn.extent.argmax()]).T
