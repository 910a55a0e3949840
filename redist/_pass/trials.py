"""Decides, by measuring, how each operation whose shardings clash is to be partitioned.

There are three ways. Shardy's makes the operation local by resharding its operands and results.
XLA's own often knows something cheaper, such as a halo exchange or a masked gather. The third plans
the reshard of the operands to the result's sharding, and leaves the rest to XLA. No list of cases
would hold for long, so the operation is compiled alone, each way, and the least traffic wins.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.mlir import ir

from redist._pass import explicit, isolation, ops
from redist._pass.ops import Module, Op
from redist._pass.probe import Cost, Probe
from redist._pass.sharding import RESHARD, is_sharded, reshard, sharding_of
from redist.typesys import RedistError
from redist.typesys.report import format_bytes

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
# The arithmetic that is worth doing to receive a byte less. On CPU, 30 paid and 96 did not.
# An accelerator could afford more, so there this errs toward XLA.
_FLOPS_A_BYTE = 50


class Way(enum.Enum):
    SHARDY = enum.auto()
    ALIGNED = enum.auto()
    XLA = enum.auto()


class Verdict(NamedTuple):
    way: Way
    reason: str | None = None  # why it stays with XLA, if a user should hear of it


def judge(module: Module, finish: Callable[[Module], None], probe: Probe) -> dict[Op, Verdict]:
    """A verdict for each sharded operation. `finish` lowers a module with explicit reshards."""
    verdicts: dict[Op, Verdict] = {}
    tried: dict[str, Verdict] = {}
    for op in ops.walk(module):
        if op.name.startswith(_STRUCTURE) or not is_sharded(op):
            continue
        if _is_for_xla(op):
            verdicts[op] = Verdict(Way.XLA)
            continue
        if op.name == "stablehlo.fft":  # XLA would gather it whole, or abort on it alone
            verdicts[op] = Verdict(Way.SHARDY)
            continue
        alone = isolation.isolate(op, module)
        if (key := str(alone)) not in tried:
            try:
                tried[key] = _try(alone, finish, probe)
            except (ir.MLIRError, jax.errors.JaxRuntimeError):
                tried[key] = Verdict(Way.XLA, "it cannot be compiled alone, to compare")
            except RedistError:  # a budget that is too small: refuse it later, with the line
                tried[key] = Verdict(Way.SHARDY)
        verdicts[op] = tried[key]
    return verdicts


def enact(module: Module, ways: dict[Op, Way]) -> None:
    """Make the reshards explicit that come with the way of each operation."""
    for op, way in ways.items():
        if way is Way.ALIGNED:
            with ir.InsertionPoint(op), op.location:
                for place in _misaligned(op):
                    op.operands[place] = reshard(op.operands[place], sharding_of(op.result))
    explicit.insert_reshards(module, [op for op, way in ways.items() if way is not Way.SHARDY])


def _try(alone: Module, finish: Callable[[Module], None], probe: Probe) -> Verdict:
    alone.operation.verify()
    variants: dict[str, tuple[Way, Module]] = {}
    alignable = bool(_misaligned(isolation.subject(alone)))
    for way in (Way.SHARDY, Way.ALIGNED) if alignable else (Way.SHARDY,):
        variant = ops.copy_module(alone)
        enact(variant, {isolation.subject(variant): way})
        if ops.find(variant, RESHARD):
            variants.setdefault(str(variant), (way, variant))
    if not variants:  # nothing clashes, but Shardy may have a sum to show
        return Verdict(Way.SHARDY)
    if not probe.devices:  # an abstract mesh: keep to the reshards that XLA would make too
        return Verdict(Way.ALIGNED if alignable else Way.XLA)

    costs = {}
    for way, variant in variants.values():
        finish(variant)
        costs[way] = probe.cost(variant)
    best = min(costs, key=costs.__getitem__)
    if probe.xla_aborts:
        return Verdict(best)
    op = isolation.subject(alone)
    explicit.conceal(alone)
    objection = _objection(op, costs[best], probe.cost(alone))
    return Verdict(Way.XLA, objection) if objection else Verdict(best)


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
    if ops.calls(op, "CustomSPMDPartitioning") or not isolation.stands_alone(op):
        return True
    arrays = filter(ops.is_array, ops.values(op))
    return any(sharding_of(value).unreduced or 0 in ops.shape(value) for value in arrays)
