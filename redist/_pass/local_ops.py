"""Runs on tiles the operations for which XLA may gather a batch that is split.

Shardy takes them to be local, so that gather is a reshard that no one shows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import mlir
from redist._pass.mlir import Module, Op, Value
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sdy import ADDENDS, ANNOTATION, RULE, Sharding, annotate, on_tiles, sharding_of
from redist.typesys import Layout

# How many of the last dimensions each one works along. The others are the batch.
_WORKS_ALONG: dict[str, Callable[[Op], int]] = {
    "stablehlo.fft": lambda op: len(op.attributes["fft_length"]),
    "chlo.top_k": lambda op: 1,
}


def keep_split(module: Module, planner: Planner) -> bool:
    """Put each such operation in a `shard_map` if it needs no other tile. Say whether any was."""
    found = [op for op in mlir.walk(module) if op.name in _WORKS_ALONG and _is_local(op, planner)]
    for op in found:
        with ir.InsertionPoint(op), op.location:
            mlir.replace(op, _run_on_tiles(op, planner))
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


def _run_on_tiles(op: Op, planner: Planner) -> list[Value]:
    [operand] = op.operands
    sharding = sharding_of(operand)
    layout = planner.layout(operand, sharding)

    def compute(tile: Value) -> list[Value]:
        types = [mlir.tensor(planner.layout(r, sharding).tile_shape, r) for r in op.results]
        kept = {
            name: op.attributes[name] for name in op.attributes if name not in (ANNOTATION, RULE)
        }
        return list(mlir.create(op.name, [tile], types, kept).results)

    results = [(result.type, sharding) for result in op.results]
    return on_tiles(compute, [(operand, sharding, layout.tile_shape)], results, layout.mesh.shape)


class Contraction(NamedTuple):
    """A sum over a split dimension, with how its operands and then its result lie."""

    op: Op
    shardings: list[Sharding]
    layouts: list[Layout]

    @classmethod
    def behind(cls, all_reduce: Op, planner: Planner) -> Contraction | None:
        op = mlir.producer(all_reduce.operands[0])
        if op is None or not _adds(op) or len(mlir.users(op.result)) > 1:
            return None
        mesh, values = sharding_of(all_reduce.result).mesh, [*op.operands, op.result]
        shardings = list(map(sharding_of, values))
        if not all(s.replicated or s.mesh == mesh for s in shardings):
            return None
        shardings = [s._replace(mesh=mesh) for s in shardings]
        try:
            layouts = list(map(planner.layout, values, shardings))
        except InexpressibleError:
            return None
        if not all(layout.even for layout in layouts):  # the padding would be added in
            return None
        return cls(op, shardings, layouts)

    @property
    def sharding(self) -> Sharding:
        """How the addends lie."""
        first, *_, result = self.shardings
        return result._replace(addends=tuple(a for a in first.axes if a not in result.axes))

    def addends(self) -> Value:
        """Put the operation on tiles in place of the operation, and return its result."""
        op, tiles = self.op, [layout.tile_shape for layout in self.layouts]

        def compute(*operands: Value) -> list[Value]:
            local = mlir.clone(op, operands, mlir.tensor(tiles[-1], op.result))
            return [annotate(local, Sharding("", ()))]

        operands = list(zip(op.operands, self.shardings, tiles, strict=False))
        with ir.InsertionPoint(op), op.location:
            manual = self.layouts[0].mesh.shape
            [value] = on_tiles(compute, operands, [(op.result.type, self.sharding)], manual)
        value.owner.attributes[ADDENDS] = ir.ArrayAttr.get(
            [a.write() for a in self.sharding.addends]
        )
        mlir.replace(op, [value])
        return value


def _adds(op: Op) -> bool:
    if op.name == "stablehlo.dot_general":
        return True
    if op.name != "stablehlo.reduce" or len(op.results) > 1 or mlir.scalar(op.operands[1]) != 0:
        return False
    return [inner.name for inner in mlir.walk(op)] == ["stablehlo.add", "stablehlo.return"]
