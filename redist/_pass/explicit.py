"""Makes every reshard of a program an operation of its own, with Shardy's passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir

from redist._pass import ops, sites
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import ALL_REDUCE, ANNOTATION, RESHARD, Sharding, sharding_of


def propagate(module: Module) -> None:
    """Give each value the sharding that XLA would give it, and inline the plain calls.

    XLA inlines them too. Left in, they would hide chains from the rules, and Shardy would reshard
    every uneven argument to something even.
    """
    ops.run_passes(module, "sdy-propagation-pipeline")
    symbols = ir.SymbolTable(module.operation)
    while calls := [call for call in ops.find(module, "func.call") if _is_plain(call)]:
        for call in calls:
            _inline(call, symbols[ops.symbol(call, "callee")].operation)
    ops.run_passes(module, "symbol-dce")
    for op in ops.find(module, ALL_REDUCE):  # `insert_reshards` would add each a second time
        ops.replace(op, op.operands)


def insert_reshards(module: Module, left: Sequence[Op] = ()) -> None:
    """Add an `sdy.reshard` wherever shardings clash, but for the operations `left` to XLA."""
    with _hidden(left):
        before = {value: sharding_of(value) for op in ops.walk(module) for value in op.results}
        ops.run_passes(module, "func.func(sdy-insert-explicit-reshards{enable-full-version=true})")
    for op in ops.find(module, RESHARD):
        if op.result not in before:
            op.location = _cause(op, before).location


def _is_plain(call: Op) -> bool:
    """Any other attribute, such as that of `compute_on`, means something to XLA."""
    return all(name in ("callee", ANNOTATION) for name in call.attributes)


def _inline(call: Op, callee: Op) -> None:
    copy = callee.clone(ip=False).operation
    for op in ops.walk(copy):
        op.location = sites.called_from(op.location, call.location)
    for argument, operand in zip(ops.body(copy).arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *statements, end = ops.statements(ops.body(copy))
    for op in statements:
        op.move_before(call)
    ops.replace(call, list(end.operands))
    copy.erase()


@contextlib.contextmanager
def _hidden(hide: Sequence[Op]) -> Iterator[None]:
    """Swap operations for stand-ins that Shardy has no rule for, and so leaves as they are."""
    stand_ins = []
    for op in hide:
        attributes = {"call_target_name": ir.StringAttr.get("redist.hidden")}
        if ANNOTATION in op.attributes:
            attributes[ANNOTATION] = op.attributes[ANNOTATION]
        with ir.InsertionPoint(op), op.location:
            types = [result.type for result in op.results]
            stand_ins.append(ops.create("stablehlo.custom_call", op.operands, types, attributes))
        for result, stand_in in zip(op.results, stand_ins[-1].results, strict=True):
            result.replace_all_uses_with(stand_in)
        op.detach_from_parent()
    yield
    for op, stand_in in zip(hide, stand_ins, strict=True):
        ir.InsertionPoint(stand_in).insert(op)
        for place, operand in enumerate(stand_in.operands):
            op.operands[place] = operand
        ops.replace(stand_in, op.results)


def _cause(reshard: Op, before: dict[Value, Sharding]) -> Op:
    """The operation on whose line a user would look for an implied reshard."""
    target, op = sharding_of(reshard.result), reshard
    # Shardy carries a constraint up through elementwise operations, so follow those down again.
    while (users := ops.users(op.result)) and len(users[0].results) == 1:
        op = users[0]
        if sharding_of(op.result) != target:
            break
        if op.name == RESHARD and op.result in before:
            return op
    users = ops.users(reshard.result)
    restores_result = before.get(reshard.operands[0]) == target
    if restores_result or not users or users[0].name.endswith(".return"):
        return reshard
    return users[0]
