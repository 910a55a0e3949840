"""Runs on tiles the operations for which XLA may gather a batch that is split.

Shardy takes them to be local, so that gather is a reshard that no one shows.
"""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Module, Op, Value
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sharding import ANNOTATION, RULE, on_tiles, sharding_of

# How many of the last dimensions each one works along. The others are the batch.
_WORKS_ALONG: dict[str, Callable[[Op], int]] = {
    "stablehlo.fft": lambda op: len(op.attributes["fft_length"]),
    "chlo.top_k": lambda op: 1,
}


def keep_split(module: Module, planner: Planner) -> bool:
    """Put each such operation in a `shard_map` if it needs no other tile. Say whether any was."""
    found = [op for op in ops.walk(module) if op.name in _WORKS_ALONG and _is_local(op, planner)]
    for op in found:
        with ir.InsertionPoint(op), op.location:
            ops.replace(op, _on_tiles(op, planner))
    return bool(found)


def _is_local(op: Op, planner: Planner) -> bool:
    [operand] = op.operands
    sharding = sharding_of(operand)
    if sharding.replicated or any(sharding.dims[-_WORKS_ALONG[op.name](op) :]):
        return False
    try:
        even = planner.layout(operand, sharding).even
    except InexpressibleError:
        return False
    return even and all(sharding_of(result) == sharding for result in op.results)


def _on_tiles(op: Op, planner: Planner) -> list[Value]:
    [operand] = op.operands
    sharding = sharding_of(operand)
    layout = planner.layout(operand, sharding)

    def compute(tile: Value) -> list[Value]:
        types = [ops.tensor(planner.layout(r, sharding).tile_shape, r) for r in op.results]
        kept = {
            name: op.attributes[name] for name in op.attributes if name not in (ANNOTATION, RULE)
        }
        return list(ops.create(op.name, [tile], types, kept).results)

    results = [(result.type, sharding) for result in op.results]
    return on_tiles(compute, [(operand, sharding, layout.tile_shape)], results, layout.mesh.shape)
