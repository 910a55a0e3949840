"""From a request to its plan: gather the candidates, cost them, remember the best."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from redist.synthesis import candidates, cost
from redist.synthesis.candidates import Candidates
from redist.synthesis.options import Options
from redist.synthesis.topology import Machine
from redist.typesys import Layout, Plan
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget
from redist.typesys.plan import check_problem
from redist.typesys.steps import Steps

_WASTEFUL = 3  # the traffic, over the bound, that `auto` spends only where it has no choice


def synthesize(src: Layout, dst: Layout, dtype: Any, options: Options) -> Plan:
    """The best plan. It depends on the arguments alone, so every process finds the same."""
    return _ranked(src, dst, check_problem("plan", src, dst, dtype), options)[0]


@functools.lru_cache(maxsize=4096)
def _ranked(src: Layout, dst: Layout, dtype: DType, options: Options) -> tuple[Plan, ...]:
    """The plans that the options allow, the best first."""
    machine = options.machine(src.mesh, dst.mesh)
    found = list(dict.fromkeys(Candidates(dtype, options.strategy, machine).between(src, dst)))

    def ranked(sequences: Iterable[Steps], budget: int | None) -> list[Plan]:
        plans = [
            Plan(src, dst, dtype, steps, schedule)
            for steps in sequences
            for schedule in candidates.schedules(steps, machine.preset, budget)
        ]
        return sorted(plans, key=lambda p: _rank(p, options, machine)) if plans[1:] else plans

    budget, free = options.max_temp_bytes, ranked(found, None)
    if budget is None:
        return tuple(free)
    tight = ranked(found, budget)
    may_exchange = options.strategy == "auto" or not (src.even and dst.even)
    if may_exchange and src.sums == dst.sums and all(plan.temp_bytes > budget for plan in tight):
        # Some chunks, such as those along an uneven dimension, only an exchange can take.
        tight += ranked([Candidates(dtype, "exchange", machine).exchange(src, dst)], budget)
    fitting = [plan for plan in tight if plan.temp_bytes <= budget]
    if not fitting:
        raise OverBudget(budget, f"{src} -> {dst}", min(plan.temp_bytes for plan in tight))
    # A budget costs time, not traffic.
    return tuple(sorted(fitting, key=lambda plan: plan.traffic_bytes > free[0].traffic_bytes))


def _rank(plan: Plan, options: Options, machine: Machine) -> tuple[float, ...]:
    """`auto` goes by modelled time. The others go by traffic, unless the links differ."""
    seconds, traffic = cost.seconds(plan, machine), plan.traffic_bytes
    if not machine.uniform:
        return seconds, traffic, len(plan.steps)
    if options.strategy == "auto":
        return traffic >= _WASTEFUL * plan.lower_bound_bytes > 0, seconds, traffic, len(plan.steps)
    return traffic, len(plan.steps), seconds


def tuning_plans(
    src: Layout, dst: Layout, dtype: DType, options: Options, scratch_sizes: Sequence[int | None]
) -> list[Plan]:
    """For `tune`: the ranked plans, and each chunked for every size of scratch, in budget."""
    planned, budget = _ranked(src, dst, dtype, options), options.max_temp_bytes
    preset = options.machine(src.mesh, dst.mesh).preset
    resized = [
        replace(
            plan, schedule=candidates.schedule(plan.steps, preset._replace(scratch_bytes=n), budget)
        )
        for plan in planned
        for n in scratch_sizes
    ]
    distinct = dict.fromkeys([*planned, *resized])
    return [plan for plan in distinct if budget is None or plan.temp_bytes <= budget]
