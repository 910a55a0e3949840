"""The plans that are worth costing for one problem: sequences of steps, and their schedules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from redist.synthesis import cpu_tuning, reductions, search
from redist.synthesis.builder import Builder
from redist.synthesis.problem import Problem, padded_shape
from redist.synthesis.topology import Machine, Preset
from redist.typesys import Layout, Schedule, Step, bounds, chunks, dtypes, memory, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.steps import Steps
from redist.typesys.subaxes import SubAxes

_DETOUR = Fraction(4, 3)  # the most traffic, over the bound, that is spent to save local copies
_SLACK = 2**16


@dataclass(frozen=True)
class Candidates:
    dtype: DType
    strategy: str
    machine: Machine

    def between(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        if src.sums == dst.sums:
            yield from self._moving(src, dst)
            return
        reached: set[Steps] = set()
        for builder in reductions.reductions(src, dst, self.dtype, self._fast()[-1]):
            if builder.steps not in reached:
                reached.add(builder.steps)
                for rest in self._moving(builder.layout, dst):
                    yield builder.steps + rest if rest else builder.finish(dst)

    def exchange(self, src: Layout, dst: Layout) -> Steps:
        slow = self.machine.slower_than_fastest()
        near = subaxes.canonical_set(slow[-1]) if slow else ()
        if subaxes.complement(near, src.mesh.size) is None:  # sub-axes of two unlike meshes
            near = ()
        return (Step("exchange", src, dst, self.dtype, near),)

    def _moving(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        yield from self._straight(src, dst)
        if self.strategy != "exchange" and (needed := bounds.most_missing(src, dst)):
            most = _DETOUR * needed if self.machine.uniform else math.inf
            for gather in self._relays(src, dst):
                for steps in self._straight(src, gather.before, use_solver=False):
                    if _received((*steps, gather)) <= most:
                        yield (*steps, gather)

    def _straight(self, src: Layout, dst: Layout, *, use_solver: bool = True) -> Iterator[Steps]:
        if bounds.same_tiles(src, dst):
            yield ()
            return
        exchange = self.exchange(src, dst)
        needed = _received(exchange)
        native = [] if self.strategy == "exchange" else self._native(src, dst, needed, use_solver)
        yield from native
        preset = self.machine.preset
        met = needed in map(_received, native)
        settled = met and (not needed or (preset.native_first and self.machine.uniform))
        small = exchange[0].rounds * dst.mesh.size <= preset.exchange_messages
        if not native or (self.strategy == "auto" and small and not settled):
            yield exchange

    def _native(self, src: Layout, dst: Layout, needed: int, use_solver: bool) -> list[Steps]:
        """The plan of least traffic and, where time counts, one that may have fewer steps."""
        problem = Problem.of(src, dst)
        if problem is None:
            return []
        found = [search.search(problem, self.dtype, use_solver=use_solver).steps]
        if _received(found[0]) > needed and (self.strategy == "auto" or not self.machine.uniform):
            found.append(
                search.steps_along(problem, search.weak_path(problem, thrifty=True), self.dtype)
            )
        # The search sees sub-axes only. It misses that padding can make a tile too large, and that
        # uneven tiles or another device order can leave nothing to send.
        bound = max(src.tile_size, dst.tile_size)
        return [
            steps
            for steps in found
            if all(step.after.tile_size <= bound for step in steps)
            and (needed or not _received(steps))
        ]

    def _fast(self) -> list[SubAxes]:
        """For each speed of link but the lowest, the sub-axes at least as fast; else none."""
        every = [axis for axis, _ in self.machine.links]
        slow = self.machine.slower_than_fastest()
        return [tuple(a for a in every if a not in some) for some in slow] or [()]

    def _relays(self, src: Layout, dst: Layout) -> Iterator[Step]:
        """Last gathers, before which each replica of the target fetches only its share.

        One over quick links spares the slow ones, and on a CPU one may spare local copies.
        """
        if src.mesh.order != dst.mesh.order or not dst.free:
            return
        end = Builder(dst, self.dtype, padded_shape(dst, dst))
        choices = [
            gained
            for fast in self._fast()
            for gained in end.placements(subaxes.within(dst.free, fast), src.dims)
        ]
        if self.strategy == "auto" and self.machine.preset.xla_cpu and dst.even:
            choices.append(cpu_tuning.leading(dst))
        for gained in filter(any, dict.fromkeys(choices)):
            middle = end.split(gained).layout
            yield Step("all_gather", middle, dst, self.dtype, sum(gained, ()), gained)


def _received(steps: Steps) -> int:
    return sum(step.most_received for step in steps)


def schedules(steps: Steps, preset: Preset, budget: int | None) -> list[Schedule]:
    """Schedules worth costing: chunks that stay in cache, and those that fit in one more tile."""
    cached = schedule(steps, preset, budget)
    if cached.chunk is None or preset.scratch_bytes is None:
        return [cached]
    one_tile = max(_larger_tile(steps), preset.scratch_bytes)
    found = [cached, schedule(steps, preset._replace(scratch_bytes=one_tile), budget)]
    piece = max(preset.scratch_bytes // 2 // steps[0].dtype.itemsize, 1)
    pieced = Schedule(recast=cached.recast, piece=piece)
    divides = any(chunks.message_chunk(s, pieced, steps) for s in steps)
    if divides and memory.temp_bytes(steps, pieced) <= _limit(steps, budget):
        found.append(pieced)
    return list(dict.fromkeys(found))


def schedule(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """The largest chunks that suit the preset and keep the budget, else the smallest there are.

    With no budget, temporaries still keep to two of the larger tile, where chunks can see to that.
    """
    if not steps or not steps[0].before.tile_size:
        return Schedule()
    limit, wish = _limit(steps, budget), preset.scratch_bytes or _limit(steps, None)
    may_recast = preset.xla_cpu and dtypes.narrow(steps[0].dtype)
    for whole in [Schedule(recast=True)] * may_recast + [Schedule()]:
        if memory.temp_bytes(steps, whole) <= min(wish, limit):
            return whole
        if (least := chunks.least_bytes(steps, whole, memory.XLA)) < limit:
            return chunks.fit(steps, whole, memory.XLA, min(least + wish, limit))
    whole, limit = Schedule(recast=may_recast and budget is None), least + wish
    return chunks.fit(steps, whole, memory.XLA, limit if budget is None else min(limit, budget))


def _larger_tile(steps: Steps) -> int:
    return max(steps[0].before.tile_size, steps[-1].after.tile_size) * steps[0].dtype.itemsize


def _limit(steps: Steps, budget: int | None) -> int:
    usual = 2 * _larger_tile(steps) + _SLACK
    return usual if budget is None else min(usual, budget)
