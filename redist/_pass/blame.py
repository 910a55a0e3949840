"""Gives each implied reshard the location of the operation on whose line a user would look."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from redist._pass import ops
from redist._pass.isolation import is_constant
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import RESHARD, Sharding, sharding_of


@contextlib.contextmanager
def locating_reshards(module: Module) -> Iterator[None]:
    """Locates the reshards that are added to `module` meanwhile."""
    before = {value: sharding_of(value) for op in ops.walk(module) for value in op.results}
    yield
    for op in ops.find(module, RESHARD):
        if op.result not in before:
            op.location = (_constraint(op.result, before) or _clash(op, before)).location


def _constraint(value: Value, before: dict[Value, Sharding]) -> Op | None:
    """The written reshard that Shardy carried up to `value`, through loops and unary operations."""
    target, reached = sharding_of(value), [value]
    for each in reached:
        for use in each.uses:
            op = use.owner.operation
            loop = op.parent if op.name == "stablehlo.return" else op
            if loop.name == "stablehlo.while":
                result = ops.body(loop, 1).arguments[use.operand_number]
            elif len(op.results) == 1 and all(v == each or is_constant(v) for v in op.operands):
                result = op.result
            else:
                continue
            if result not in reached and sharding_of(result) == target:
                if op.name == RESHARD and result in before:
                    return op
                reached.append(result)
    return None


def _clash(reshard: Op, before: dict[Value, Sharding]) -> Op:
    """The operation that wants the reshard: its user, unless it follows its producer's change."""
    users = ops.users(reshard.result)
    restores_result = before.get(reshard.operands[0]) == sharding_of(reshard.result)
    if restores_result or not users or users[0].name.endswith(".return"):
        return reshard
    return users[0]
