"""Gives each value the sharding that XLA would give it.

Shardy does that, but XLA shows it a simpler program than JAX wrote: one without calls, and without
CHLO, the dialect of such operations as `square`, `erf` and `top_k`. Shardy carries no sharding
past an operation that it does not know, so all that follows one would be computed on every device.
"""

from __future__ import annotations

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from redist._pass import ops, sites
from redist._pass.ops import Module, Op
from redist._pass.sharding import ALL_REDUCE, RULE, is_sharded


class UnknownOperationError(Exception):
    """XLA would carry shardings past an operation, and the pass cannot."""


def propagate(module: Module) -> None:
    _inline_calls(module)
    for op in filter(ops.is_chlo, ops.walk(module)):
        if (rule := _rule(op)) is not None:
            op.attributes[RULE] = rule
    ops.run_passes(module, "symbol-dce,sdy-propagation-pipeline")
    for op in ops.walk(module):
        if op.name == ALL_REDUCE:  # `insert_reshards` would add each a second time
            ops.replace(op, op.operands)
        elif ops.is_chlo(op) and RULE not in op.attributes and is_sharded(op):
            raise UnknownOperationError(f"the pass does not know how {op.name} is split")


def _rule(op: Op) -> Any:
    """Which dimensions of a CHLO operation are split alike, or None if that is not known.

    Expanding the operation instead would change its rounding, and lose XLA's own kernel.
    """
    sizes = list(ops.shape(op.operands[0]))
    given = made = list(range(len(sizes)))
    whole: list[int] = []
    if op.name == "chlo.top_k":
        made, whole = [*given[:-1], len(sizes)], [given[-1], len(sizes)]
        sizes.append(ops.shape(op.results[0])[-1])
    elif op.regions or len({ops.shape(value) for value in ops.values(op)}) > 1:
        return None

    def mapping(factors: list[int]) -> Any:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([f]) for f in factors])

    operands, results = [mapping(given)] * len(op.operands), [mapping(made)] * len(op.results)
    return sdy.OpShardingRuleAttr.get(
        sizes, operands, results, need_replication_factors=whole, is_custom=True
    )


def _inline_calls(module: Module) -> None:
    """Left in, calls would also hide chains from the rules, and Shardy would reshard every uneven
    argument to something even, which spoils a halo exchange."""
    symbols = ir.SymbolTable(module.operation)
    while calls := [(op, name) for op in ops.walk(module) if (name := _plain_callee(op))]:
        for call, name in calls:
            _inline(call, symbols[name].operation)


def _plain_callee(op: Op) -> str | None:
    """XLA has kernels for its own composites, and heeds a call's attributes, as of `compute_on`."""
    if op.name == "stablehlo.composite" and not ops.symbol(op, "name").startswith("xla."):
        return ops.symbol(op, "decomposition")
    is_plain = op.name == "func.call" and list(op.attributes) == ["callee"]
    return ops.symbol(op, "callee") if is_plain else None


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
