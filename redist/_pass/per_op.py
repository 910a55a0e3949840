"""Decides, by measuring, how each operation whose shardings clash is to be partitioned.

Shardy makes the operation local by resharding its operands and results. XLA often knows something
cheaper, such as a halo exchange or a masked gather. The third partitioning aligns the operands with
the result, and leaves the rest to XLA. The operation is compiled alone under each, and the least
traffic wins, so nothing here depends on which cases a version of XLA handles well.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from redist._pass import mlir, propagation
from redist._pass.mlir import Module, Op, Value
from redist._pass.probe import Cost, Probe
from redist._pass.sdy import ANNOTATION, RESHARD, is_sharded, reshard, sharding_of
from redist.typesys import RedistError
from redist.typesys.printing import format_bytes

# Control flow passes values on, and reshards them just as XLA would.
_STRUCTURE = (
    "func.",
    "sdy.",
    *(f"stablehlo.{name}" for name in ("return", "while", "case", "if", "optimization_barrier")),
)
# A dimension of their result is not the same dimension of their operands.
_REORDERING = tuple(
    f"stablehlo.{name}"
    for name in ("broadcast_in_dim", "convolution", "dot_general", "gather", "reshape", "transpose")
)
_HEAVY = ("stablehlo.convolution", "stablehlo.dot_general")
# The arithmetic that is worth doing to receive a byte less: a CPU breaks even between 30 and 96.
# An accelerator could afford more, so there this errs toward XLA.
_FLOPS_A_BYTE = 50


class Partitioning(enum.Enum):
    SHARDY = enum.auto()
    ALIGNED = enum.auto()
    XLA = enum.auto()


class Decision(NamedTuple):
    partitioning: Partitioning
    reason: str | None = None  # why it stays with XLA, if a user should hear of it


def decide(module: Module, finish: Callable[[Module], None], probe: Probe) -> dict[Op, Decision]:
    """A decision for each sharded operation. `finish` lowers a module with explicit reshards."""
    decisions: dict[Op, Decision] = {}
    measured: dict[str, Decision] = {}
    for op in mlir.walk(module):
        if op.name.startswith(_STRUCTURE) or not is_sharded(op):
            continue
        if _is_for_xla(op):
            decisions[op] = Decision(Partitioning.XLA)
            continue
        if op.name == "stablehlo.fft":  # XLA would gather it whole, or abort on it alone
            decisions[op] = Decision(Partitioning.SHARDY)
            continue
        alone = isolate(op, module)
        if (key := str(alone)) not in measured:
            try:
                measured[key] = _measure(alone, finish, probe)
            except (ir.MLIRError, jax.errors.JaxRuntimeError):
                measured[key] = Decision(
                    Partitioning.XLA, "it cannot be compiled alone, to compare"
                )
            except RedistError:  # a budget that is too small: refuse it later, with the line
                measured[key] = Decision(Partitioning.SHARDY)
        decisions[op] = measured[key]
    return decisions


def apply(module: Module, partitionings: dict[Op, Partitioning]) -> None:
    """Make the reshards explicit that come with the partitioning of each operation."""
    for op, partitioning in partitionings.items():
        if partitioning is Partitioning.ALIGNED:
            with ir.InsertionPoint(op), op.location:
                for place in _misaligned(op):
                    op.operands[place] = reshard(op.operands[place], sharding_of(op.result))
    propagation.insert_reshards(
        module,
        [
            op
            for op, partitioning in partitionings.items()
            if partitioning is not Partitioning.SHARDY
        ],
    )


def _measure(alone: Module, finish: Callable[[Module], None], probe: Probe) -> Decision:
    alone.operation.verify()
    variants: dict[str, tuple[Partitioning, Module]] = {}
    alignable = bool(_misaligned(subject(alone)))
    for partitioning in (
        (Partitioning.SHARDY, Partitioning.ALIGNED) if alignable else (Partitioning.SHARDY,)
    ):
        variant = mlir.copy_module(alone)
        apply(variant, {subject(variant): partitioning})
        if mlir.find(variant, RESHARD):
            variants.setdefault(str(variant), (partitioning, variant))
    if not variants:  # nothing clashes, but Shardy may have a sum to show
        return Decision(Partitioning.SHARDY)
    if not probe.devices:  # an abstract mesh: keep to the reshards that XLA would make too
        return Decision(Partitioning.ALIGNED if alignable else Partitioning.XLA)

    costs = {}
    for partitioning, variant in variants.values():
        finish(variant)
        costs[partitioning] = probe.cost(variant)
    best = min(costs, key=costs.__getitem__)
    if probe.xla_aborts:
        return Decision(best)
    op = subject(alone)
    propagation.conceal(alone)
    objection = _objection(op, costs[best], probe.cost(alone))
    return Decision(Partitioning.XLA, objection) if objection else Decision(best)


def _objection(op: Op, ours: Cost, theirs: Cost) -> str | None:
    saved = theirs.traffic_bytes - ours.traffic_bytes
    if saved < 0:
        own, resharded = format_bytes(theirs.traffic_bytes), format_bytes(ours.traffic_bytes)
        return f"XLA's own way moves {own}, against {resharded} with reshards"
    if op.name in _HEAVY and ours.flops > 1.1 * theirs.flops + _FLOPS_A_BYTE * saved:
        return f"reshards would save {format_bytes(saved)}, but repeat its work on more devices"
    return None


def _misaligned(op: Op) -> list[int]:
    """The places of the operands that could lie as the result does, and do not."""
    if len(op.results) != 1 or op.name in _REORDERING:
        return []
    wanted, given = sharding_of(op.result), enumerate(map(sharding_of, op.operands))
    return [
        place
        for place, sharding in given
        if len(sharding.dims) == len(wanted.dims) and not sharding.same_as(wanted)
    ]


def _is_for_xla(op: Op) -> bool:
    """`custom_partitioning`, and so `redistribute`, asks for the shardings that it wants. XLA must
    see unreduced arrays as they are, and it removes empty ones."""
    if mlir.calls(op, "CustomSPMDPartitioning") or not stands_alone(op):
        return True
    arrays = filter(mlir.is_array, mlir.values(op))
    return any(sharding_of(value).unreduced or 0 in mlir.shape(value) for value in arrays)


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
    mesh = next(s.mesh for s in map(sharding_of, mlir.values(op)) if not s.replicated)

    def annotation(value: Value) -> Any:
        sharding = sharding_of(value)
        on_mesh = sharding._replace(mesh=mesh) if sharding.replicated else sharding
        return ir.DictAttr.get({ANNOTATION: on_mesh.write()} if mlir.is_array(value) else {})

    types = [value.type for value in inputs]
    alone = ir.Module.create()
    for name in module.operation.attributes:
        alone.operation.attributes[name] = module.operation.attributes[name]
    with ir.InsertionPoint(alone.body):
        for declaration in mlir.meshes(module):
            declaration.clone()
        main = func.FuncOp("main", (types, list(op.results.types)))
    main.arg_attrs = [annotation(value) for value in inputs]
    main.result_attrs = ir.ArrayAttr.get([annotation(value) for value in op.results])
    block = main.add_entry_block()
    copies = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for member in group:
            copy = mlir.clone(member, [copies[value] for value in member.operands])
            copies.update(zip(member.results, copy.results, strict=True))
        func.ReturnOp([copies[value] for value in op.results])
    return alone


def _with_context(op: Op) -> Iterator[Op]:
    """`op`, after the operations that XLA would look through when it partitions `op`."""
    for value in op.operands:
        rolled = op.name == "stablehlo.concatenate" and mlir.made_by(value, "stablehlo.slice")
        if rolled or is_constant(value):
            yield from _with_context(mlir.producer(value))
    yield op


def is_constant(value: Value) -> bool:
    op = mlir.made_by(value, *_MADE_ANYWHERE)
    return op is not None and all(map(is_constant, op.operands))


def subject(alone: Module) -> Op:
    """The operation that `alone` was made for."""
    [main] = mlir.find(alone, "func.func")
    return mlir.statements(mlir.body(main))[-2]
