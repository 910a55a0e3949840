"""Turns an FFT along a split dimension into smaller ones, each with a dimension to spare."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass import mlir
from redist._pass.mlir import Module, Op, Value
from redist._pass.sdy import Sharding, annotate, reshard, sharding_of


def separate(module: Module) -> None:
    for op in mlir.find(module, "stablehlo.fft"):
        lengths = mlir.integers(op, "fft_length")
        shardings = list(map(sharding_of, mlir.values(op)))
        split = [sharding for sharding in shardings if any(sharding.dims[-len(lengths) :])]
        if split and len(lengths) > 1 and 0 not in mlir.shape(op.result):
            with ir.InsertionPoint(op), op.location:
                result = _by_dimensions(op, reshard(op.operands[0], split[0]))
                mlir.replace(op, [reshard(result, shardings[1])])


def _by_dimensions(op: Op, x: Value) -> Value:
    """Split dimensions go last, and in an inverse first, so that a round trip moves only twice."""
    kind, sharding = stablehlo.FftTypeAttr(op.attributes["fft_type"]).value, sharding_of(x)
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
