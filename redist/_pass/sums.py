"""Gets at each device's addend of a sum, before XLA adds them up.

Shardy shows a contraction over a split dimension as the operation and then an `sdy.all_reduce`.
That is only a note: XLA sums whatever the operation leaves. To keep the addends apart, the
operation is run on tiles, in a `shard_map`. Its result is declared replicated, so XLA hands it on
untouched, as under `check_vma=False`. Declared unreduced, one version of XLA would sum it unasked,
and another would refuse it.
"""

from __future__ import annotations

from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Op, Value
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sharding import ADDENDS, Sharding, annotate, on_tiles, sharding_of
from redist.typesys import Layout


class Contraction(NamedTuple):
    """A sum over a split dimension, with how its operands and then its result lie."""

    op: Op
    shardings: list[Sharding]
    layouts: list[Layout]

    @classmethod
    def behind(cls, all_reduce: Op, planner: Planner) -> Contraction | None:
        op = ops.producer(all_reduce.operands[0])
        if op is None or not _adds(op) or len(ops.users(op.result)) > 1:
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
            local = ops.clone(op, operands, ops.tensor(tiles[-1], op.result))
            return [annotate(local, Sharding("", ()))]

        operands = list(zip(op.operands, self.shardings, tiles, strict=False))
        with ir.InsertionPoint(op), op.location:
            manual = self.layouts[0].mesh.shape
            [value] = on_tiles(compute, operands, [(op.result.type, self.sharding)], manual)
        value.owner.attributes[ADDENDS] = ir.ArrayAttr.get(
            [a.write() for a in self.sharding.addends]
        )
        ops.replace(op, [value])
        return value


def _adds(op: Op) -> bool:
    if op.name == "stablehlo.dot_general":
        return True
    if op.name != "stablehlo.reduce" or len(op.results) > 1 or ops.scalar(op.operands[1]) != 0:
        return False
    return [inner.name for inner in ops.walk(op)] == ["stablehlo.add", "stablehlo.return"]
