"""Zero-padding before a transform of several dimensions, and truncation after it.

Along one dimension, either commutes with the transforms along the others. Next to its own, it keeps
the array small for as long as possible, which is how solvers dealias by hand.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir.dialects import stablehlo

from redist._pass.ops import boxes
from redist._xla import mlir
from redist._xla.mlir import Op, Value
from redist._xla.sdy import Sharding, annotate

Pieces = list[range | int]  # indices of the source, or a number of zeros


class Resizing(NamedTuple):
    """`ops` make the last one's result, from `pieces` along some dimensions of `source`."""

    source: Value
    pieces: dict[int, Pieces]
    ops: list[Op]

    def suits(self, fft: Op, dims: range, grows: bool) -> bool:
        old, new = mlir.shape(self.source), mlir.shape(self.ops[-1].result)
        along = all(d in dims and (new[d] > old[d]) == grows for d in self.pieces)
        return along and 0 not in old + new and all(op.block == fft.block for op in self.ops)


def paddings(fft: Op, dims: range) -> Iterator[Resizing]:
    """Those along `dims` that serve only `fft`, the nearest first."""
    x, users = fft.operands[0], [fft]
    while set(_users(x)) <= set(users) and (found := _resizing(mlir.producer(x))):
        if not found.suits(fft, dims, grows=True):
            return
        yield found
        x, users = found.source, found.ops


def truncations(fft: Op, dims: range) -> Iterator[Resizing]:
    """Those along `dims` through which alone `fft` is used, the nearest first."""
    x = fft.result
    while users := _users(x):
        near = map(_resizing, (*_users(users[0].results[0]), users[0]) if users[0].results else ())
        found = next((r for r in near if r and r.source == x and set(users) <= set(r.ops)), None)
        if found is None or not found.suits(fft, dims, grows=False):
            return
        yield found
        x = found.ops[-1].result


def resized(x: Value, dim: int, pieces: Pieces, sharding: Sharding) -> Value:
    def made(piece: range | int) -> Value:
        starts, stops, steps = [0] * x.type.rank, list(mlir.shape(x)), [1] * x.type.rank
        if isinstance(piece, int):
            stops[dim] = piece
            zeros = stablehlo.BroadcastInDimOp(mlir.tensor(stops, x), mlir.number(0, x), [])
            return annotate(zeros, sharding)
        starts[dim], stops[dim], steps[dim] = piece.start, piece.stop, piece.step
        return annotate(stablehlo.SliceOp(x, starts, stops, steps), sharding)

    parts = [made(piece) for piece in pieces if piece]
    return annotate(stablehlo.ConcatenateOp(parts, dim), sharding) if parts[1:] else parts[0]


def _users(x: Value) -> list[Op]:
    """A split leaves slices that nothing uses."""
    return [op for op in mlir.users(x) if op.name != "stablehlo.slice" or mlir.users(op.result)]


def _resizing(op: Op | None) -> Resizing | None:
    if op is None or op.name not in ("stablehlo.concatenate", "stablehlo.pad", "stablehlo.slice"):
        return None
    if op.name == "stablehlo.concatenate":
        return _joining(op)
    x, edges = op.operands[0], boxes.edges(op)
    pads = op.name == "stablehlo.pad"
    if pads and (any(e.gap or min(e[:2]) < 0 for e in edges) or not mlir.is_zero(op.operands[1])):
        return None
    pieces = enumerate(map(_pieces, edges, mlir.shape(x)))
    return Resizing(x, {d: own for d, own in pieces if own != [range(mlir.shape(x)[d])]}, [op])


def _pieces(edges: boxes.Edges, size: int) -> Pieces:
    low, high, _, stride = edges
    kept = range(max(-low, 0), size + min(high, 0), stride)
    return [*[low] * (low > 0), kept, *[high] * (high > 0)]


def _joining(op: Op) -> Resizing | None:
    dim, pieces, slices = int(op.attributes["dimension"]), Pieces(), []
    for value in op.operands:
        if mlir.is_zero(value):
            pieces.append(mlir.shape(value)[dim])
        elif (sliced := boxes.absorbed(value, op)) is not None:
            pieces += _pieces(boxes.edges(sliced)[dim], mlir.shape(sliced.operands[0])[dim])
            slices.append(sliced)
        else:
            return None
    sources = {each.operands[0] for each in slices}
    return Resizing(sources.pop(), {dim: pieces}, [*slices, op]) if len(sources) == 1 else None
