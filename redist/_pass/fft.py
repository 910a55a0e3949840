"""Turns an FFT along a split dimension into ones that the pass has a way for.

One of several dimensions becomes one for each, with the others to spare. A real one with nothing to
spare becomes complex.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass import mlir
from redist._pass.mlir import Module, Op, Value
from redist._pass.planner import Planner
from redist._pass.sdy import Sharding, annotate, sharding_of
from redist._pass.ways import lying_as


def separate(module: Module, planner: Planner) -> None:
    for op in mlir.find(module, "stablehlo.fft"):
        lengths, (*batch, _) = mlir.integers(op, "fft_length"), mlir.shape(op.result)
        shardings = list(map(sharding_of, mlir.values(op)))
        split = next((s for s in shardings if any(s.dims[-len(lengths) :])), None)
        if split is None or 0 in mlir.shape(op.result):
            continue
        n = planner.parts(split.mesh, split.dims[-1])
        alone = math.prod(batch) == 1 and lengths[-1] % n**2 == 0
        if len(lengths) > 1 or (alone and "R" in kind_of(op)):
            rewrite = _by_dimensions if len(lengths) > 1 else _as_complex
            with ir.InsertionPoint(op), op.location:
                result = rewrite(op, lying_as(op.operands[0], split))
                mlir.replace(op, [lying_as(result, shardings[1])])


def kind_of(op: Op) -> str:
    return str(stablehlo.FftTypeAttr(op.attributes["fft_type"]).value)


def _as_complex(op: Op, x: Value) -> Value:
    """The spectrum of real numbers is its first half, followed by that mirrored and conjugated."""
    sharding, (length,) = sharding_of(x), mlir.integers(op, "fft_length")
    *batch, _ = mlir.shape(x)
    last = len(batch)

    def made(new: Op) -> Value:
        return annotate(new, sharding)

    def part(x: Value, start: int, stop: int) -> Value:
        return made(stablehlo.SliceOp(x, [0] * last + [start], [*batch, stop], [1] * (last + 1)))

    if kind_of(op) == "RFFT":
        x = made(stablehlo.ConvertOp(mlir.tensor(mlir.shape(x), op.result), x))
        return part(_along(x, last, "FFT", length), 0, length // 2 + 1)
    mirror = made(stablehlo.ReverseOp(part(x, 1, (length + 1) // 2), [last]))
    negated = made(stablehlo.NegOp(made(stablehlo.ImagOp(mirror))))
    mirror = made(stablehlo.ComplexOp(made(stablehlo.RealOp(mirror)), negated))
    whole = made(stablehlo.ConcatenateOp([x, mirror], last))
    return made(stablehlo.RealOp(_along(whole, last, "IFFT", length)))


def _by_dimensions(op: Op, x: Value) -> Value:
    """Split dimensions go last, and in an inverse first, so that a round trip moves only twice."""
    kind, sharding = kind_of(op), sharding_of(x)
    lengths, last = mlir.integers(op, "fft_length"), len(sharding.dims) - 1
    inverse, real = kind.startswith("I"), "R" in kind
    dims = range(last + 1 - len(lengths), last + 1)
    order = sorted(dims, key=lambda d: (not (real and d == last), bool(sharding.dims[d]), -d))
    for d in reversed(order) if inverse else order:
        step = kind if d == last else kind.replace("R", "")
        x = _along(x, d, step, lengths[d - dims[0]])
    return x


def _along(x: Value, dim: int, kind: str, length: int) -> Value:
    swap = list(range(len(mlir.shape(x))))
    swap[dim], swap[-1] = swap[-1], swap[dim]
    x = _transpose(x, swap)
    transformed = stablehlo.FftOp(x, stablehlo.FftTypeAttr.get(kind), [length])
    return _transpose(annotate(transformed, sharding_of(x)), swap)


def _transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    mesh, dims = sharding_of(x)[:2]
    return annotate(stablehlo.TransposeOp(x, order), Sharding(mesh, tuple(dims[d] for d in order)))
