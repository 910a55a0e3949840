"""XLA drops an update of a split dimension whose start is out of range, where it should clamp it.

That is https://github.com/openxla/xla/issues/49118. Such starts are clamped beforehand, in XLA's
version of the program too, so that the choice between the versions is never one of values.
"""

from __future__ import annotations

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass import mlir
from redist._pass.mlir import Module, Op
from redist._pass.sdy import sharding_of

_UPDATE = "stablehlo.dynamic_update_slice"
_NUMBER = "redist.update"


def number_updates(module: Module) -> None:
    """So that `mend` finds them again, once calls are inlined."""
    for number, op in enumerate(mlir.find(module, _UPDATE)):
        op.attributes[_NUMBER] = ir.IntegerAttr.get(ir.IndexType.get(), number)


def mend(module: Module, original: Module) -> Module:
    """Clamp in the propagated `module`, and return `original`, or a copy with the same clamps."""
    faulty = set()
    for op in mlir.find(module, _UPDATE):
        number = int(op.attributes[_NUMBER])
        del op.attributes[_NUMBER]
        split = (sharding_of(value).dims for value in (op.operands[0], op.result))
        if any(dims[d] for dims in split for d, _ in _unclamped(op)):
            faulty.add(number)
            clamp(op)
    if not faulty:
        return original
    mended = mlir.copy_module(original)
    for number, op in enumerate(mlir.find(mended, _UPDATE)):
        if number in faulty:
            clamp(op)
    return mended


def clamp(op: Op) -> None:
    """Keep the starts of a dynamic slice or update in range."""
    first = len(op.operands) - len(mlir.shape(op.result))
    with ir.InsertionPoint(op), op.location:
        for d, last in _unclamped(op):
            start = op.operands[first + d]
            high = mlir.number(min(last, np.iinfo(mlir.dtype(start)).max), start)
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
