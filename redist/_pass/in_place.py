"""Ways to work along a split dimension while it stays split, sending only what is needed.

Each function in the table takes an operation and a sharding for its main array, and returns a way
or None.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from redist._pass import box_ways, line_ways, mlir, window_ways
from redist._pass.box_ways import absorbed
from redist._pass.mlir import Op
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sdy import Sharding, sharding_of
from redist._pass.ways import Way
from redist.typesys import dtypes

__all__ = ["absorbed", "ways"]

_READS = (window_ways.read, window_ways.read_split)
_WRITES = (window_ways.write, window_ways.write_boxes, window_ways.write_split)
_WAYS: dict[str, Sequence[Callable[[Op, Sharding, Planner], Way | None]]] = {
    "chlo.scan": [line_ways.accumulate],
    "chlo.top_k": [line_ways.top_k],
    "stablehlo.concatenate": [box_ways.concatenate, partial(box_ways.concatenate, gather=True)],
    "stablehlo.dynamic_slice": _READS,
    "stablehlo.dynamic_update_slice": _WRITES,
    "stablehlo.fft": [line_ways.transform],
    "stablehlo.pad": [box_ways.pad],
    "stablehlo.reduce_window": [line_ways.accumulate],
    "stablehlo.reverse": [box_ways.reverse],
    "stablehlo.scatter": _WRITES,
    "stablehlo.slice": [box_ways.cut, *_READS],
    "stablehlo.sort": [line_ways.sort],
}


def ways(op: Op, planner: Planner) -> Iterator[Way]:
    """Those in which the main array lies as the result does, or as an operand does."""
    if op.name not in _WAYS or any(dtypes.bits(mlir.dtype(v)) < 8 for v in op.results):
        return
    rank = len(mlir.shape(op.results[0]))
    for sharding in dict.fromkeys(map(sharding_of, (op.results[0], *op.operands))):
        if len(sharding.dims) == rank and not sharding.replicated:
            try:
                found = [way(op, sharding, planner) for way in _WAYS[op.name]]
            except InexpressibleError:
                continue
            yield from filter(None, found)
