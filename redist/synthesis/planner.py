"""From a request to its plan: gather the candidates, cost them, remember the best."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from redist.synthesis import cost, irregular, schedules
from redist.synthesis.candidates import Candidates
from redist.synthesis.options import Options
from redist.synthesis.plan import Plan
from redist.typesys import AnyLayout, Layout, Schedule, Step, addends, bounds, in_place
from redist.typesys.dtypes import DType, has_zero
from redist.typesys.errors import OverBudget, RedistError
from redist.typesys.plan import check_problem
from redist.typesys.steps import Steps, regular

_Either = TypeVar("_Either", bound=AnyLayout)

_WASTEFUL = 3  # the traffic, over the bound, that `auto` spends only where it has no choice
_FRUGAL = 1.02  # the same, over the least, where the options are frugal


def synthesize(src: _Either, dst: _Either, dtype: Any, options: Options) -> Plan[_Either]:
    """The best plan. It depends on the arguments alone, so every process finds the same."""
    return _planned(src, dst, check_problem("plan", src, dst, dtype), options)[0]


def _planned(src: AnyLayout, dst: AnyLayout, dtype: DType, options: Options) -> Sequence[Plan[Any]]:
    """The plans that the options allow, the best first. Those for MPI alone have no rivals."""
    if options.op == "add" and not has_zero(dtype):
        raise RedistError(f"op='add' needs a dtype of numbers with a zero, got {dtype}; convert it")
    if options.in_place:
        return [_in_place(src, dst, dtype, replace(options, op="copy", portable=True))]
    if not (isinstance(src, Layout) and isinstance(dst, Layout)):
        steps = irregular.custom_steps(src, dst, dtype, options.op)
        return [irregular.scheduled(src, dst, steps, options)]
    options = replace(options, op="copy")  # on a mesh, an element has one copy
    if options.steps != "exchange" and (turn := irregular.turn(src, dst, dtype)):
        ranking = _Ranking(src, dst, dtype, options)  # which checks the topology
        if turn.ragged:
            return [irregular.scheduled(src, dst, (turn,), options)]
        if fitting := ranking.fitting(ranking.plans([(turn,)])):
            return fitting
    return _ranked(src, dst, dtype, options)


@functools.lru_cache(maxsize=4096)
def _ranked(src: Layout, dst: Layout, dtype: DType, options: Options) -> tuple[Plan, ...]:
    """Those of regular steps."""
    ranking, budget = _Ranking(src, dst, dtype, options), options.max_temp_bytes
    if budget is None and (origin := addends.origin(src, dst)):
        gained = sum(origin.lost, ()) + origin.emptied
        last = Step("unreduce", origin.layout, dst, dtype, gained, origin.lost)
        moves = _ranked(src, origin.layout, dtype, options)
        return tuple(ranking.sorted(ranking.plans((*plan.steps, last) for plan in moves)))
    if budget is None:
        candidates = Candidates(dtype, options.steps, ranking.machine)
        return tuple(ranking.sorted(ranking.plans(candidates.between(src, dst))))

    free = _ranked(src, dst, dtype, replace(options, max_temp_bytes=None))
    tight = ranking.plans(plan.steps for plan in free)
    may_exchange = options.strategy == "auto" or not (src.even and dst.even)
    if may_exchange and src.sums == dst.sums and min(map(ranking.temp_bytes, tight)) > budget:
        # Some chunks, such as those along an uneven dimension, only an exchange can take.
        tight += ranking.plans([Candidates(dtype, "exchange", ranking.machine).exchange(src, dst)])
    if not (fitting := ranking.fitting(tight)):
        raise OverBudget(budget, f"{src} -> {dst}", min(map(ranking.temp_bytes, tight)))
    # A budget costs time, not traffic.
    most = free[0].traffic_bytes
    return tuple(sorted(ranking.sorted(fitting), key=lambda plan: plan.traffic_bytes > most))


@functools.lru_cache(maxsize=512)
def _in_place(src: Layout, dst: Layout, dtype: DType, options: Options) -> Plan:
    """The steps of a usual plan, in chunks whose buffers are counted for any platform."""
    in_place.check(src, dst)
    free = replace(options, strategy="auto", max_temp_bytes=None)
    ranking, budget = _Ranking(src, dst, dtype, replace(free, frugal=True)), options.max_temp_bytes
    if bounds.same_tiles(src, dst):
        return Plan(src, dst, dtype, (), Schedule(in_place=True))
    sequences: list[Steps] = [(Step("exchange", src, dst, dtype),)]
    if src.even and dst.even:
        usual = (plan.steps for plan in _ranked(src, dst, dtype, free))
        sequences = [steps for steps in usual if all(s.after.even for s in steps)] + sequences
    plans = [
        Plan(src, dst, dtype, steps, schedules.in_place(steps, ranking.machine.preset, budget))
        for steps in dict.fromkeys(sequences)
    ]
    most = max(ranking.tile_bytes // 16, min(plan.temp_bytes for plan in plans))
    if not (fitting := [p for p in plans if p.temp_bytes <= (most if budget is None else budget)]):
        raise OverBudget(budget or 0, f"{src} -> {dst} in place", min(p.temp_bytes for p in plans))
    return ranking.sorted(fitting)[0]


class _Ranking:
    def __init__(self, src: Layout, dst: Layout, dtype: DType, options: Options) -> None:
        self.src, self.dst, self.dtype, self.options = src, dst, dtype, options
        self.machine = options.machine(src.mesh, dst.mesh)
        self.seconds = functools.cache(cost.seconds)
        self.tile_bytes = max(src.tile_size, dst.tile_size) * dtype.itemsize
        # No time has been measured on an accelerator. So where its links are alike and latency does
        # not rule, a plan spends no traffic or memory for a gain that only the model sees.
        preset, link = self.machine.preset, self.machine.slowest
        large = self.tile_bytes > link.bytes_per_second * link.latency_seconds
        alike = self.machine.uniform and not self.machine.bridge
        self.cautious = preset.kind == "accelerator" and alike and large

    def plans(self, sequences: Iterable[Steps]) -> list[Plan]:
        return [
            Plan(self.src, self.dst, self.dtype, steps, schedule)
            for steps in dict.fromkeys(sequences)
            for schedule in schedules.schedules(steps, self.machine.preset, self.options)
        ]

    def temp_bytes(self, plan: Plan) -> int:
        return self.options.buffers.temp_bytes(plan.steps, plan.schedule)

    def fitting(self, plans: list[Plan]) -> list[Plan]:
        budget = self.options.max_temp_bytes
        return [plan for plan in plans if budget is None or self.temp_bytes(plan) <= budget]

    def sorted(self, plans: list[Plan]) -> list[Plan]:
        """The best first."""
        if len(plans) == 1:
            return plans
        plans = sorted(plans, key=self._rank)
        plans = sorted(plans, key=self._spends(plans)) if self.cautious else plans
        return (
            sorted(plans, key=self._detours(plans))
            if self.options.frugal and not self.machine.bridge
            else plans
        )

    def _detours(self, plans: list[Plan]) -> Callable[[Plan], bool]:
        """Whether a plan has more traffic than it must. It may, if there is no other way for
        replicas to share what crosses a slow link."""

        def shares(plan: Plan) -> bool:
            return not self.machine.uniform and "all_gather" in (step.kind for step in plan.steps)

        most = _FRUGAL * min(plan.traffic_bytes for plan in plans)
        needless = any(shares(plan) for plan in plans if plan.traffic_bytes <= most)
        return lambda plan: plan.traffic_bytes > most and (needless or not shares(plan))

    def _rank(self, plan: Plan) -> tuple[float, ...]:
        """`auto` goes by modelled time. The others go by traffic, unless the links differ."""
        seconds, traffic = self.seconds(plan, self.machine), plan.traffic_bytes
        if self.machine.bridge:
            return *cost.over_slow_links(plan, self.machine.bridge), seconds, traffic
        if not self.machine.uniform:
            return seconds, traffic, len(plan.steps)
        if self.options.strategy == "auto":
            wasteful = traffic >= _WASTEFUL * plan.lower_bound_bytes > 0
            return wasteful, seconds, traffic, len(plan.steps)
        return traffic, len(plan.steps), seconds

    def _spends(self, plans: list[Plan]) -> Callable[[Plan], bool]:
        """Whether a plan saves no traffic over the leanest native one, yet takes more."""

        def figures(plan: Plan) -> tuple[float, ...]:
            copied = cost.copied_bytes(plan, self.machine.preset)
            return plan.traffic_bytes, copied, self.temp_bytes(plan)

        leanest = min(map(figures, filter(_is_native, plans)), default=(math.inf,) * 3)
        return lambda plan: (
            plan.traffic_bytes >= leanest[0]
            and any(
                ours > least + self.tile_bytes / 1000  # which allows for scalars
                for ours, least in zip(figures(plan), leanest, strict=True)
            )
        )


def _is_native(plan: Plan) -> bool:
    return bool(plan.traffic_bytes) and all(step.kind != "exchange" for step in plan.steps)


def tuning_plans(
    src: _Either, dst: _Either, dtype: DType, options: Options, scratch_sizes: Sequence[int | None]
) -> list[Plan[_Either]]:
    """For `tune`: the ranked plans, and each chunked for every size of scratch, in budget."""
    options = replace(options, portable=True)
    planned, budget = _planned(src, dst, dtype, options), options.max_temp_bytes
    preset = options.machine(src.mesh, dst.mesh).preset
    resized = [
        replace(
            plan, schedule=schedules.schedule(plan.steps, preset._replace(scratch_bytes=n), options)
        )
        for plan in planned
        if regular(plan.steps)
        for n in scratch_sizes
    ]
    distinct = dict.fromkeys([*planned, *resized])
    return [plan for plan in distinct if budget is None or plan.temp_bytes <= budget]
