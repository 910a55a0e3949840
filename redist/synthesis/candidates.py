"""The sequences of steps that are worth costing for one problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from redist.synthesis import reductions, search
from redist.synthesis.builder import Builder, Steps
from redist.synthesis.problem import Problem, Stacks, padded_shape, prime_subaxes
from redist.synthesis.topology import Machine, Preset
from redist.typesys import Layout, Schedule, Step, bounds, chunks, dtypes, memory, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.subaxes import SubAxes

_DETOUR = Fraction(4, 3)  # the most traffic, over the bound, that is spent to save local copies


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
        if subaxes.complement(near, src.mesh.size) is None:  # digits of two unlike meshes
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
        # The search sees factors only. It misses that padding can make a tile too large, and that
        # uneven tiles or another device order can leave nothing to send.
        bound = max(src.tile_size, dst.tile_size)
        return [
            steps
            for steps in found
            if all(step.after.tile_size <= bound for step in steps)
            and (needed or not _received(steps))
        ]

    def _fast(self) -> list[SubAxes]:
        """For each speed of link but the lowest, the digits at least as fast; else no digits."""
        every = [subaxis for subaxis, _ in self.machine.links]
        slow = self.machine.slower_than_fastest()
        return [tuple(f for f in every if f not in some) for some in slow] or [()]

    def _relays(self, src: Layout, dst: Layout) -> Iterator[Step]:
        """Last gathers, before which each replica of the target fetches only its share.

        One over quick links spares the slow ones. One along the leading dimensions writes straight
        into the result, which spares XLA's CPU compiler two passes over it.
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
            choices.append(_leading(dst))
        for gained in filter(any, dict.fromkeys(choices)):
            middle = end.split(gained).layout
            yield Step("all_gather", middle, dst, self.dtype, sum(gained, ()), gained)


def _received(steps: Steps) -> int:
    return sum(step.most_received for step in steps)


def _leading(layout: Layout) -> Stacks:
    """Free factors that cut the tile into runs of memory: they use up one dimension at a time."""
    spare, gained = list(prime_subaxes(layout.free)), []
    for length in layout.tile_shape:
        taken = []
        for subaxis in list(spare):
            if length % subaxis.size == 0:
                length //= subaxis.size
                taken.append(subaxis)
                spare.remove(subaxis)
        gained.append(tuple(taken))
        if length > 1:
            spare = []
    return tuple(gained)


_SLACK = 2**16


def schedules(steps: Steps, preset: Preset, budget: int | None) -> list[Schedule]:
    """Schedules worth costing: chunks that stay in cache, and those that fit in one more tile."""
    cached = schedule(steps, preset, budget)
    if cached.chunk is None or preset.scratch_bytes is None:
        return [cached]
    one_tile = max(_larger_tile(steps), preset.scratch_bytes)
    found = [cached, schedule(steps, preset._replace(scratch_bytes=one_tile), budget)]
    piece = max(preset.scratch_bytes // 2 // steps[0].dtype.itemsize, 1)
    exchanges = [step for step in steps if step.kind == "exchange"]
    if steps[1:] and any(chunks.piece_window(step, piece) for step in exchanges):
        pieced = Schedule(recast=cached.recast, piece=piece)
        if memory.temp_bytes(steps, pieced) <= _limit(steps, budget):
            found.append(pieced)
    return list(dict.fromkeys(found))


def _larger_tile(steps: Steps) -> int:
    return max(steps[0].before.tile_size, steps[-1].after.tile_size) * steps[0].dtype.itemsize


def _limit(steps: Steps, budget: int | None) -> int:
    usual = 2 * _larger_tile(steps) + _SLACK
    return usual if budget is None else min(usual, budget)


def schedule(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """The largest chunks that suit the preset and keep the budget, else the smallest there are.

    With no budget, temporaries still keep to two of the larger tile, where chunks can see to that.
    """
    if not steps or not steps[0].before.tile_size:
        return Schedule()
    dtype, limit = steps[0].dtype, _limit(steps, budget)
    wish = preset.scratch_bytes or _limit(steps, None)
    for recast in (True, False) if preset.xla_cpu and dtypes.narrow(dtype) else (False,):
        if memory.temp_bytes(steps, Schedule(recast=recast)) <= min(wish, limit):
            return Schedule(recast=recast)
        least = _least(steps, recast)
        if least < limit:
            return within(steps, min(least + wish, limit), recast=recast)
    recast = budget is None and preset.xla_cpu and dtypes.narrow(dtype)
    return within(steps, min(least + wish, math.inf if budget is None else budget), recast=recast)


def within(steps: Steps, budget: float, *, recast: bool = False) -> Schedule:
    """The schedule with the largest chunks whose temporaries fit, else the one that needs least."""
    least = _least(steps, recast)
    goal, elements = max(budget, least), math.prod(chunks.block_shape(steps))
    found = Schedule(recast=recast)
    while (needed := memory.temp_bytes(steps, found)) > goal:
        # Temporaries follow the window, but for leftovers and for rounds outside a loop.
        elements = int(elements * max(min((goal - least) / (needed - least), 0.9), 0.5))
        found = Schedule(chunks.window(steps, elements), recast=recast)
    return found


def _least(steps: Steps, recast: bool) -> int:
    ends = (Schedule(recast=recast), Schedule(chunks.window(steps, 1), recast=recast))
    return min(memory.temp_bytes(steps, one) for one in ends)
