"""The pass over one module, from XLA's input to XLA's input."""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import batches, blame, lowering, ops, propagation, rules, trials
from redist._pass.ops import Module, Op
from redist._pass.planner import InexpressibleError, Move, Planner, Synthesize
from redist._pass.probe import Probe
from redist._pass.report import Reshard
from redist._pass.sharding import RESHARD
from redist._pass.sites import Site
from redist.typesys import RedistError


class Rewrite(NamedTuple):
    module: Module | None = None  # None if the pass has nothing to offer
    reshards: tuple[Reshard, ...] = ()
    notes: tuple[str, ...] = ()


def rewrite(
    original: Module,
    synthesize: Synthesize,
    platforms: tuple[str, ...],
    probe: Probe,
    definition: str,
) -> Rewrite:
    """Rewrite a copy of `original`. A reshard with no line of its own gets `definition`."""
    with original.context, ir.Location.unknown():
        module = ops.copy_module(original)
        propagation.propagate(module)
        planner = Planner(module, synthesize)

        def finish(module: Module) -> None:
            batches.keep_split(module, planner)
            rules.apply_rules(module, planner)
            lowering.lower_reshards(module, planner, platforms)

        verdicts = trials.judge(module, finish, probe)
        notes = [_note(op, v.reason, definition) for op, v in verdicts.items() if v.reason]
        with blame.locating_reshards(module):
            trials.enact(module, {op: verdict.way for op, verdict in verdicts.items()})
        spared_a_gather = batches.keep_split(module, planner)
        # The rules may cancel every one of them, and that is a gain too.
        moves = map(Move.of, ops.find(module, RESHARD))
        had_traffic = any(0 < planner.cost(move) < math.inf for move in moves)
        rules.apply_rules(module, planner)
        real = [op for op in ops.find(module, RESHARD) if not Move.of(op).is_noop]
        reshards = [_describe(op, planner, definition) for op in real]
        lowering.lower_reshards(module, planner, platforms)
        module.operation.verify()
    moving = [r for r in reshards if r.count and (r.plan is None or r.plan.traffic_bytes)]
    changed = spared_a_gather or had_traffic or any(reshard.plan for reshard in moving)
    return Rewrite(module if changed else None, tuple(moving), tuple(dict.fromkeys(notes)))


def _describe(op: Op, planner: Planner, definition: str) -> Reshard:
    move, site = Move.of(op), Site.of(op)
    location, plan, reason = site.location or definition, None, None
    try:
        plan = planner.plan(move)
    except InexpressibleError as error:
        reason = str(error)
    except RedistError as error:
        raise RedistError(f"{location}: {error}") from None
    src, dst = move.describe(move.src), move.describe(move.dst)
    return Reshard(location, src, dst, plan, site.count, site.open_ended, reason)


def _note(op: Op, reason: str, definition: str) -> str:
    name = op.name.partition(".")[2]
    return f"{Site.of(op).location or definition}: the {name} stays with XLA: {reason}."
