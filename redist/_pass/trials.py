"""Decides which operations XLA partitions better by itself.

Shardy makes an operation local by resharding its operands. For a slice, a convolution or a gather,
XLA often knows something cheaper, such as a halo exchange. No list of such cases would hold for
long, so each operation that Shardy would touch is compiled alone, both ways, and measured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
from jax.extend.mlir import ir

from redist._pass import explicit, ops
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import ANNOTATION, RESHARD, sharding_of
from redist.typesys.report import format_bytes

# Control flow passes values on, and reshards them just as XLA would.
_STRUCTURE = ("func.", "sdy.", "stablehlo.return", "stablehlo.while", "stablehlo.case")
_STRUCTURE += ("stablehlo.if", "stablehlo.optimization_barrier")
_MADE_ANYWHERE = ("sdy.constant", "stablehlo.iota", "stablehlo.broadcast_in_dim")


class Measure(Protocol):
    def __call__(self, module: Module, *, planned: bool) -> float:
        """The traffic of a module, which is `planned` if it leaves no reshard to XLA."""


def better_left(
    module: Module, finish: Callable[[Module], None], measure: Measure | None
) -> Iterator[tuple[Op, str | None]]:
    """The operations to hide from Shardy, each with the reason if a user should hear of it.

    `finish` takes a module with explicit reshards to one that can be compiled.
    """
    verdicts: dict[str, str | None] = {}
    for op in ops.walk(module):
        if op.name.startswith(_STRUCTURE) or not _is_sharded(op):
            continue
        if _partitions_itself(op):
            yield op, None
            continue
        alone = _isolate(op, module)
        if (key := str(alone)) not in verdicts:
            verdicts[key] = _try(alone, finish, measure)
        if verdicts[key]:
            yield op, verdicts[key]


def _is_sharded(op: Op) -> bool:
    return any(not sharding_of(value).replicated for value in (*op.operands, *op.results))


def _partitions_itself(op: Op) -> bool:
    """`custom_partitioning`, and so `redistribute`, asks for the shardings that it wants."""
    is_call = op.name == "stablehlo.custom_call"
    return is_call and ops.symbol(op, "call_target_name") == "CustomSPMDPartitioning"


def _try(alone: Module, finish: Callable[[Module], None], measure: Measure | None) -> str | None:
    """Why XLA should keep the operation in `alone`, or None if it should not."""
    try:
        alone.operation.verify()
        ours = ops.copy_module(alone)
        explicit.insert_reshards(ours)
        if not ops.find(ours, RESHARD):
            return None
        if measure is None:
            return "the mesh is abstract, so there are no devices to compare on"
        finish(ours)
        planned = measure(ours, planned=True)
        unplanned = planned and measure(alone, planned=False)
    except (ir.MLIRError, jax.errors.JaxRuntimeError):
        return "it cannot be compiled alone, to compare"
    if planned <= unplanned:
        return None
    theirs, resharded = (format_bytes(int(traffic)) for traffic in (unplanned, planned))
    return f"XLA's own way moves {theirs}, against {resharded} with reshards"


def _isolate(op: Op, module: Module) -> Module:
    """A program of `op` alone, whose arguments and results lie as those of `op` do."""
    inputs = list(dict.fromkeys(value for value in op.operands if not _is_constant(value)))
    mesh = next(s.mesh for s in map(sharding_of, (*op.operands, *op.results)) if not s.replicated)

    def annotations(values: Sequence[Value]) -> Any:
        def annotation(value: Value) -> dict[str, Any]:
            sharding = sharding_of(value)
            on_mesh = sharding._replace(mesh=mesh) if sharding.replicated else sharding
            return {ANNOTATION: on_mesh.write()} if ops.is_array(value) else {}

        return ir.ArrayAttr.get([ir.DictAttr.get(annotation(value)) for value in values])

    types = [value.type for value in inputs]
    signature = ir.FunctionType.get(types, [value.type for value in op.results])
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(signature),
        "arg_attrs": annotations(inputs),
        "res_attrs": annotations(op.results),
    }
    alone = ir.Module.create()
    for name in module.operation.attributes:
        alone.operation.attributes[name] = module.operation.attributes[name]
    with ir.InsertionPoint(alone.body):
        for declaration in ops.statements(module.body):
            if declaration.name == "sdy.mesh":
                declaration.clone()
        block = (
            ops.create("func.func", [], [], attributes, regions=1).regions[0].blocks.append(*types)
        )
    copies = dict(zip(inputs, block.arguments, strict=True))

    def copy(original: Op) -> Op:
        operands = [
            copies[v] if v in copies else copy(ops.producer(v)).result for v in original.operands
        ]
        return ops.clone(original, operands)

    with ir.InsertionPoint(block):
        ops.create("func.return", copy(op).results, [])
    return alone


def _is_constant(value: Value) -> bool:
    """XLA makes such a value where it is needed, and reads an iota of indices as such."""
    op = ops.made_by(value, *_MADE_ANYWHERE)
    return op is not None and all(map(_is_constant, op.operands))
