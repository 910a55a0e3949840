"""Gets at each device's addend of a sum, before XLA adds them up.

Shardy shows a contraction over a split dimension as the operation and then an `sdy.all_reduce`.
That is only a note: XLA sums whatever the operation leaves. To keep the addends apart, the
operation is run on tiles, in a `shard_map` whose result is unreduced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Op, Value
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sharding import MANUAL, Sharding, annotate, on_tiles, per_value, sharding_of

_OURS = "redist.addends"


class Addends(NamedTuple):
    """An unreduced value that can be had: how it would lie, and how to build it."""

    sharding: Sharding
    build: Callable[[], Value]


def addends(all_reduce: Op, planner: Planner) -> Addends | None:
    [value] = all_reduce.operands
    total = sharding_of(value)
    if total.unreduced:
        return Addends(total, lambda: value)
    op = ops.producer(value)
    if op is None or not _adds(op) or len(ops.users(value)) > 1:
        return None

    mesh = sharding_of(all_reduce.result).mesh
    shardings = [*map(sharding_of, op.operands), total]
    if any(s.unreduced or not (s.replicated or s.mesh == mesh) for s in shardings):
        return None
    shardings = [s._replace(mesh=mesh) for s in shardings]
    try:
        *inputs, output = map(planner.layout, [*op.operands, value], shardings)
    except InexpressibleError:
        return None
    if not all(layout.even for layout in inputs):  # the padding would be added in
        return None

    summed = [axis for axis in shardings[0].axes if axis not in total.axes]
    if len({axis.name for axis in summed}) < len(summed):  # Shardy would want them joined
        return None
    summed.sort(key=lambda axis: list(output.mesh.shape).index(axis.name))
    unreduced = shardings[-1]._replace(unreduced=tuple(summed))

    def compute(*tiles: Value) -> Value:
        local = ops.clone(op, tiles, ops.tensor(output.tile_shape, value))
        return annotate(local, Sharding(None, ()))

    def build() -> Value:
        operands = list(zip(op.operands, shardings, (x.tile_shape for x in inputs), strict=False))
        with ir.InsertionPoint(op), op.location:
            partial = on_tiles(compute, operands, (value.type, unreduced), output.mesh.shape)
        ops.producer(partial).attributes[_OURS] = ir.UnitAttr.get()
        ops.replace(op, [partial])
        return partial

    return Addends(unreduced, build)


def disguise(value: Value) -> Sharding:
    """The sharding of `value`, after calling it replicated if `addends` made it unreduced.

    Newer versions of XLA let no `shard_map` sum an unreduced operand. A replicated one they hand
    over untouched, as `check_vma=False` relies on.
    """
    op = ops.made_by(value, MANUAL)
    if op is not None and _OURS in op.attributes:
        del op.attributes[_OURS]
        op.attributes["out_shardings"] = per_value([sharding_of(value)._replace(unreduced=())])
    return sharding_of(value)


def _adds(op: Op) -> bool:
    if op.name == "stablehlo.dot_general":
        return True
    if op.name != "stablehlo.reduce" or len(op.results) > 1 or ops.scalar(op.operands[1]) != 0:
        return False
    return [inner.name for inner in ops.walk(op)] == ["stablehlo.add", "stablehlo.return"]
