"""The kernels: strategies along a dimension that stays split, which send only what is needed."""

from __future__ import annotations

from redist._pass.ops import boxes, cumulative, fourier, reshapes, sorting, windows
from redist._pass.strategies import Finder
from redist._xla import mlir
from redist._xla.mlir import Op, Value
from redist.typesys import dtypes

_FAMILIES = (boxes, windows, cumulative, fourier, sorting)


def finders(op: Op) -> list[Finder]:
    found = [family.STRATEGIES[op.name] for family in _FAMILIES if op.name in family.STRATEGIES]
    found += reshapes.finders(op)
    return [] if any(dtypes.bits(mlir.dtype(v)) < 8 for v in op.results if found) else found


def sources(op: Op) -> list[Value]:
    """What a kernel for `op` may read in the place of its operands."""
    if op.name != "stablehlo.concatenate":
        return [chain[0].operands[0]] if (chain := reshapes.chain(op))[-1:] == [op] else []
    slices = filter(None, (boxes.absorbed(value, op) for value in op.operands))
    return list(dict.fromkeys(each.operands[0] for each in slices))


def is_skippable(op: Op) -> bool:
    """Whether `op` lies between such a source and its kernel."""
    if op.name != "stablehlo.slice":
        return op in reshapes.chain(op)[:-1]
    users = mlir.users(op.result)
    return len(users) == 1 and boxes.absorbed(op.result, users[0]) is not None
