"""The pass over one module, from XLA's input to XLA's input."""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import local_ops, locations, lowering, mlir, per_op, propagation, rules
from redist._pass.audit import Reshard
from redist._pass.locations import Site
from redist._pass.mlir import Module, Op
from redist._pass.planner import InexpressibleError, Planner, ReshardSpec, Synthesize
from redist._pass.probe import Probe
from redist._pass.sdy import RESHARD
from redist.typesys import RedistError


class Rewrite(NamedTuple):
    module: Module | None = None  # None if the pass has nothing to offer
    reshards: tuple[Reshard, ...] = ()
    notes: tuple[str, ...] = ()


def rewrite(
    original: Module,
    synthesize: Synthesize,
    platform: str,
    probe: Probe,
    definition: str,
) -> Rewrite:
    """Rewrite a copy of `original`. A reshard with no line of its own gets `definition`."""
    with original.context, ir.Location.unknown():
        module = mlir.copy_module(original)
        propagation.propagate(module)
        planner = Planner(module, synthesize)

        def finish(module: Module) -> None:
            local_ops.keep_split(module, planner)
            rules.apply_rules(module, planner)
            lowering.lower_reshards(module, planner, platform)

        decisions = per_op.decide(module, finish, probe)
        notes = [_note(op, v.reason, definition) for op, v in decisions.items() if v.reason]
        with locations.locating_reshards(module):
            per_op.apply(module, {op: decision.partitioning for op, decision in decisions.items()})
        spared_a_gather = local_ops.keep_split(module, planner)
        # The rules may cancel every one of them, and that is a gain too.
        specs = map(ReshardSpec.of, mlir.find(module, RESHARD))
        had_traffic = any(0 < planner.cost(spec) < math.inf for spec in specs)
        rules.apply_rules(module, planner)
        real = [op for op in mlir.find(module, RESHARD) if not ReshardSpec.of(op).is_noop]
        reshards = [_describe(op, planner, definition) for op in real]
        lowering.lower_reshards(module, planner, platform)
        module.operation.verify()
    moving = [r for r in reshards if r.count and (r.plan is None or r.plan.traffic_bytes)]
    changed = spared_a_gather or had_traffic or any(reshard.plan for reshard in moving)
    return Rewrite(module if changed else None, tuple(moving), tuple(dict.fromkeys(notes)))


def _describe(op: Op, planner: Planner, definition: str) -> Reshard:
    spec, site = ReshardSpec.of(op), Site.of(op)
    location, plan, reason = site.location or definition, None, None
    try:
        plan = planner.plan(spec)
    except InexpressibleError as error:
        reason = str(error)
    except RedistError as error:
        raise RedistError(f"{location}: {error}") from None
    src, dst = spec.describe(spec.src), spec.describe(spec.dst)
    return Reshard(location, src, dst, plan, site.count, site.open_ended, reason)


def _note(op: Op, reason: str, definition: str) -> str:
    name = op.name.partition(".")[2]
    return f"{Site.of(op).location or definition}: the {name} stays with XLA: {reason}."
