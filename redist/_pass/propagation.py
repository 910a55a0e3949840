"""Shardy's own passes: they give each value its sharding, and make each reshard an operation.

The shardings must be those that XLA would give, but
XLA shows Shardy a simpler program than JAX wrote: one without calls, and without
CHLO, the dialect of such operations as `square`, `erf` and `top_k`. Shardy carries no sharding
past an operation that it does not know, so all that follows one would be computed on every device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from redist._pass import locations, mlir
from redist._pass.mlir import Module, Op, Value
from redist._pass.sdy import (
    ADDENDS,
    ALL_REDUCE,
    ANNOTATION,
    RESHARD,
    RULE,
    Sharding,
    has_own_devices,
    is_sharded,
    sharding_of,
)


class UnknownOperationError(Exception):
    """XLA would carry shardings past an operation, and the pass cannot."""


def propagate(module: Module) -> None:
    _inline_calls(module)
    for op in filter(mlir.is_chlo, mlir.walk(module)):
        if (rule := _rule(op)) is not None:
            op.attributes[RULE] = rule
    mlir.run_passes(module, "symbol-dce,sdy-propagation-pipeline")
    for op in mlir.walk(module):
        if op.name == ALL_REDUCE:  # `insert_reshards` would add each a second time
            mlir.replace(op, op.operands)
        elif mlir.is_chlo(op) and RULE not in op.attributes and is_sharded(op):
            raise UnknownOperationError(f"the pass does not know how {op.name} is split")


def _rule(op: Op) -> Any:
    """Which dimensions of a CHLO operation are split alike, or None if that is not known.

    Expanding the operation instead would change its rounding, and lose XLA's own kernel.
    """
    sizes = list(mlir.shape(op.operands[0]))
    given = made = list(range(len(sizes)))
    whole: list[int] = []
    if op.name == "chlo.top_k":
        made, whole = [*given[:-1], len(sizes)], [given[-1], len(sizes)]
        sizes.append(mlir.shape(op.results[0])[-1])
    elif op.regions or len({mlir.shape(value) for value in mlir.values(op)}) > 1:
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
    while calls := [(op, name) for op in mlir.walk(module) if (name := _plain_callee(op))]:
        for call, name in calls:
            _inline(call, symbols[name].operation)


def _plain_callee(op: Op) -> str | None:
    """XLA has kernels for its own composites, and heeds a call's attributes, as of `compute_on`."""
    if op.name == "stablehlo.composite" and not mlir.symbol(op, "name").startswith("xla."):
        return mlir.symbol(op, "decomposition")
    is_plain = op.name == "func.call" and list(op.attributes) == ["callee"]
    return mlir.symbol(op, "callee") if is_plain else None


def _inline(call: Op, callee: Op) -> None:
    copy = callee.clone(ip=False).operation
    for op in mlir.walk(copy):
        op.location = locations.called_from(op.location, call.location)
    for argument, operand in zip(mlir.body(copy).arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *statements, end = mlir.statements(mlir.body(copy))
    for op in statements:
        op.move_before(call)
    mlir.replace(call, list(end.operands))
    copy.erase()


# XLA's importer knows none of these, but makes each of them again from a sharding constraint.
_NOTES = (
    RESHARD,
    ALL_REDUCE,
    "sdy.reduce_scatter",
    "sdy.replicated_to_unreduced",
    "sdy.sharded_to_unreduced",
)


def insert_reshards(module: Module, left: Sequence[Op] = ()) -> None:
    """Add an `sdy.reshard` wherever shardings clash, but for the operations `left` to XLA."""
    with _hidden(left):
        mlir.run_passes(module, "func.func(sdy-insert-explicit-reshards{enable-full-version=true})")


def conceal(module: Module) -> None:
    """Turn what is still explicit back into constraints, so that XLA takes the module as usual."""
    for op in mlir.walk(module):
        if ADDENDS in op.attributes:
            del op.attributes[ADDENDS]
        if mlir.is_chlo(op) or mlir.calls(op, "ApproxTopK"):
            _pin_expansion(op)
        if op.name in _NOTES:
            with ir.InsertionPoint(op), op.location:
                mlir.replace(
                    op, [sdy.sharding_constraint(op.operands[0], sharding_of(op.result).write())]
                )
    for loop in mlir.find(module, "stablehlo.while"):
        if ANNOTATION in loop.attributes:
            _pin_state(loop)
    _pin_results(module)


def _pin_results(module: Module) -> None:
    """A result that Shardy left without a sharding is replicated, and must stay so."""
    main: Op = ir.SymbolTable(module.operation)["main"]
    meshes = [mlir.symbol(op) for op in mlir.meshes(module) if not has_own_devices(op)]
    if not meshes or "res_attrs" not in main.attributes:
        return
    results = [{a.name: a.attr for a in given} for given in main.attributes["res_attrs"]]
    for attributes, kind in zip(results, main.type.results, strict=True):
        if isinstance(kind, ir.RankedTensorType):
            attributes.setdefault(ANNOTATION, Sharding(meshes[0], ((),) * kind.rank).write())
    main.attributes["res_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, results)))


def _pin_expansion(op: Op) -> None:
    """XLA expands `op` into others, and would drop its annotation or refuse it."""
    for value in op.results:
        _pin(value, ir.InsertionPoint.after(op), op.location)
    for name in (ANNOTATION, RULE):
        if name in op.attributes:
            del op.attributes[name]


def _pin_state(loop: Op) -> None:
    """Trade a loop's annotation for constraints on its state, which XLA would else place anew.

    XLA takes the arrays that a loop only passes on out of its state, and then crashes on an
    annotation that still lists them.
    """
    blocks = [mlir.body(loop, region) for region in (0, 1)]
    ends = [mlir.statements(block)[-1] for block in blocks]
    states = [(block.arguments, ir.InsertionPoint.at_block_begin(block)) for block in blocks]
    for values, place in (*states, (loop.results, ir.InsertionPoint.after(loop))):
        for value in values:
            _pin(value, place, loop.location, ends)
    del loop.attributes[ANNOTATION]


def _pin(value: Value, place: Any, location: Any, spared: Sequence[Op] = ()) -> None:
    """Give the users of `value`, but for those `spared`, a constraint to the sharding it has."""
    if (sharding := sharding_of(value)).mesh and sharding.dims:
        with place, location:
            pin = sdy.ShardingConstraintOp(value, sharding.write()).operation
        value.replace_all_uses_except(pin.result, [pin, *spared])


@contextlib.contextmanager
def _hidden(hide: Sequence[Op]) -> Iterator[None]:
    """Swap operations for stand-ins that Shardy has no rule for, and so leaves as they are."""
    stand_ins = []
    for op in hide:
        with ir.InsertionPoint(op), op.location:
            call = stablehlo.CustomCallOp(op.results.types, list(op.operands), "redist.hidden")
        stand_ins.append(call.operation)
        if ANNOTATION in op.attributes:
            call.attributes[ANNOTATION] = op.attributes[ANNOTATION]
        for result, stand_in in zip(op.results, stand_ins[-1].results, strict=True):
            result.replace_all_uses_with(stand_in)
        op.detach_from_parent()
    yield
    for op, stand_in in zip(hide, stand_ins, strict=True):
        ir.InsertionPoint(stand_in).insert(op)
        for place, operand in enumerate(stand_in.operands):
            op.operands[place] = operand
        mlir.replace(stand_in, op.results)
