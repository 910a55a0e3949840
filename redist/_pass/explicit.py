"""Makes every reshard of a program an operation of its own, with Shardy's pass, and back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import (
    ADDENDS,
    ALL_REDUCE,
    ANNOTATION,
    RESHARD,
    RULE,
    Sharding,
    has_own_devices,
    sharding_of,
)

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
        ops.run_passes(module, "func.func(sdy-insert-explicit-reshards{enable-full-version=true})")


def conceal(module: Module) -> None:
    """Turn what is still explicit back into constraints, so that XLA takes the module as usual."""
    for op in ops.walk(module):
        if ADDENDS in op.attributes:
            del op.attributes[ADDENDS]
        if ops.is_chlo(op) or ops.calls(op, "ApproxTopK"):
            _pin_expansion(op)
        if op.name in _NOTES:
            with ir.InsertionPoint(op), op.location:
                ops.replace(op, [_constrain(op.operands[0], sharding_of(op.result)).result])
    for loop in ops.find(module, "stablehlo.while"):
        if ANNOTATION in loop.attributes:
            _pin_state(loop)
    _pin_results(module)


def _pin_results(module: Module) -> None:
    """A result that Shardy left without a sharding is replicated, and must stay so."""
    main: Op = ir.SymbolTable(module.operation)["main"]
    meshes = [ops.symbol(op) for op in ops.meshes(module) if not has_own_devices(op)]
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
    blocks = [ops.body(loop, region) for region in (0, 1)]
    ends = [ops.statements(block)[-1] for block in blocks]
    states = [(block.arguments, ir.InsertionPoint.at_block_begin(block)) for block in blocks]
    for values, place in (*states, (loop.results, ir.InsertionPoint.after(loop))):
        for value in values:
            _pin(value, place, loop.location, ends)
    del loop.attributes[ANNOTATION]


def _pin(value: Value, place: Any, location: Any, spared: Sequence[Op] = ()) -> None:
    """Give the users of `value`, but for those `spared`, a constraint to the sharding it has."""
    if (sharding := sharding_of(value)).mesh and sharding.dims:
        with place, location:
            pin = _constrain(value, sharding)
        value.replace_all_uses_except(pin.result, [pin, *spared])


def _constrain(value: Value, sharding: Sharding) -> Op:
    attributes = {"sharding": sharding.write()}
    return ops.create("sdy.sharding_constraint", [value], [value.type], attributes)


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
