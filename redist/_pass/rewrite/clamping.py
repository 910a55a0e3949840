"""Clamps the starts of dynamic slices and updates where XLA would fail to.

It drops an update of a split dimension whose start is out of range, which is
https://github.com/openxla/xla/issues/49118. And in JAX 0.10 it merges a slice with the one that
splits its result, and lets the start slide too far. XLA's version of the program gets the same
clamps, so that the choice between the versions is never one of values.
"""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._xla import mlir, propagation
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import RESHARD, sharding_of

_SLICE, _UPDATE = "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"
_NUMBER = "redist.window"


def propagate(module: Module, original: Module) -> Module:
    """Give `module`, a copy of `original`, Shardy's layouts and then the clamps that those need.

    Returns `original`, or a copy with the same clamps.
    """
    for number, op in enumerate(_windows(module)):  # to know them again once calls are inlined
        op.attributes[_NUMBER] = ir.IntegerAttr.get(ir.IndexType.get(), number)
    propagation.propagate(module)
    faulty = set()
    for op in _windows(module):
        number = int(op.attributes[_NUMBER])
        del op.attributes[_NUMBER]
        arrays = (op.operands[0], op.result) if op.name == _UPDATE else _resharded(op.result)
        if any(sharding_of(value).dims[d] for value in arrays for d, _ in _unclamped(op)):
            faulty.add(number)
            clamp(op)
    if not faulty:
        return original
    mended = mlir.copy_module(original)
    for number, op in enumerate(_windows(mended)):
        if number in faulty:
            clamp(op)
    return mended


def _windows(module: Module) -> list[Op]:
    return [op for op in mlir.walk(module) if op.name in (_SLICE, _UPDATE)]


def _resharded(value: Value) -> Iterator[Value]:
    yield value
    for user in mlir.users(value):
        if user.name == RESHARD:
            yield from _resharded(user.result)


def clamp(op: Op) -> None:
    """Keep the starts of a dynamic slice or update in range."""
    first = len(op.operands) - len(mlir.shape(op.result))
    with ir.InsertionPoint(op), op.location:
        for d, last in _unclamped(op):
            start = op.operands[first + d]
            most = ml_dtypes.iinfo(mlir.dtype(start)).max  # type: ignore[no-untyped-call]
            high = mlir.number(min(last, most), start)
            op.operands[first + d] = stablehlo.clamp(mlir.number(0, start), start, high)


def _unclamped(op: Op) -> list[tuple[int, int]]:
    """The dimensions whose starts may be out of range, each with its last start."""
    whole = mlir.shape(op.operands[0])
    part = mlir.shape(op.operands[1] if op.name == _UPDATE else op.result)
    starts = map(mlir.scalar, list(op.operands)[len(op.operands) - len(whole) :])
    return [
        (d, whole[d] - part[d])
        for d, start in enumerate(starts)
        if start is None or not 0 <= start <= whole[d] - part[d]
    ]
