"""Lifts one operation out of a program, into a program of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import ANNOTATION, sharding_of

_MADE_ANYWHERE = ("sdy.constant", "stablehlo.iota", "stablehlo.broadcast_in_dim")


def stands_alone(op: Op) -> bool:
    """Whether `op` names no function of its module. XLA crashes on one that it cannot find."""
    if "called_computations" in op.attributes:
        return len(op.attributes["called_computations"]) == 0
    return "decomposition" not in op.attributes


def isolate(op: Op, module: Module) -> Module:
    """A program of `op` alone, whose arguments and results lie as those of `op` do."""
    group = list(dict.fromkeys(_with_context(op)))
    made = {value for member in group for value in member.results}
    inputs = list(dict.fromkeys(v for member in group for v in member.operands if v not in made))
    mesh = next(s.mesh for s in map(sharding_of, ops.values(op)) if not s.replicated)

    def annotation(value: Value) -> Any:
        sharding = sharding_of(value)
        on_mesh = sharding._replace(mesh=mesh) if sharding.replicated else sharding
        return ir.DictAttr.get({ANNOTATION: on_mesh.write()} if ops.is_array(value) else {})

    types = [value.type for value in inputs]
    signature = ir.FunctionType.get(types, [value.type for value in op.results])
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(signature),
        "arg_attrs": ir.ArrayAttr.get([annotation(value) for value in inputs]),
        "res_attrs": ir.ArrayAttr.get([annotation(value) for value in op.results]),
    }
    alone = ir.Module.create()
    for name in module.operation.attributes:
        alone.operation.attributes[name] = module.operation.attributes[name]
    with ir.InsertionPoint(alone.body):
        for declaration in ops.meshes(module):
            declaration.clone()
        main = ops.create("func.func", [], [], attributes, regions=1)
    block = main.regions[0].blocks.append(*types)
    copies = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for member in group:
            copy = ops.clone(member, [copies[value] for value in member.operands])
            copies.update(zip(member.results, copy.results, strict=True))
        ops.create("func.return", [copies[value] for value in op.results], [])
    return alone


def _with_context(op: Op) -> Iterator[Op]:
    """`op`, after the operations that XLA would look through when it partitions `op`."""
    for value in op.operands:
        rolled = op.name == "stablehlo.concatenate" and ops.made_by(value, "stablehlo.slice")
        if rolled or is_constant(value):
            yield from _with_context(ops.producer(value))
    yield op


def is_constant(value: Value) -> bool:
    op = ops.made_by(value, *_MADE_ANYWHERE)
    return op is not None and all(map(is_constant, op.operands))


def subject(alone: Module) -> Op:
    """The operation that `alone` was made for."""
    [main] = ops.find(alone, "func.func")
    return ops.statements(ops.body(main))[-2]
