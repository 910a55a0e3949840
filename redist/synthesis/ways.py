"""The sequences of steps that are worth costing for one problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from redist.synthesis import collectives, sums, weak
from redist.synthesis.problem import Problem, Stacks, padded_shape, prime_digits
from redist.synthesis.route import Route, Steps
from redist.synthesis.topology import Machine
from redist.typesys import Layout, Step, volumes
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType
from redist.typesys.factors import Factors

_DETOUR = Fraction(4, 3)  # the most traffic, over the bound, that is spent to save local copies


@dataclass(frozen=True)
class Ways:
    dtype: DType
    strategy: str
    machine: Machine

    def between(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        if src.sums == dst.sums:
            yield from self._moving(src, dst)
            return
        reached: set[Steps] = set()
        for route in sums.reductions(src, dst, self.dtype, self._fast()[-1]):
            if route.steps not in reached:
                reached.add(route.steps)
                for rest in self._moving(route.layout, dst):
                    yield route.steps + rest if rest else route.finish(dst)

    def exchange(self, src: Layout, dst: Layout) -> Steps:
        slow = self.machine.slower_than_fastest()
        near = digits.canonical_set(slow[-1]) if slow else ()
        if digits.complement(near, src.mesh.size) is None:  # digits of two unlike meshes
            near = ()
        return (Step("exchange", src, dst, self.dtype, near),)

    def _moving(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        yield from self._straight(src, dst)
        if self.strategy != "exchange" and (needed := volumes.most_missing(src, dst)):
            most = _DETOUR * needed if self.machine.uniform else math.inf
            for gather in self._relays(src, dst):
                for steps in self._straight(src, gather.before, use_solver=False):
                    if _received((*steps, gather)) <= most:
                        yield (*steps, gather)

    def _straight(self, src: Layout, dst: Layout, *, use_solver: bool = True) -> Iterator[Steps]:
        if volumes.same_tiles(src, dst):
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
        found = [collectives.search(problem, self.dtype, use_solver=use_solver).steps]
        if _received(found[0]) > needed and (self.strategy == "auto" or not self.machine.uniform):
            found.append(weak.steps(problem, weak.search(problem, thrifty=True), self.dtype))
        # The search sees factors only. It misses that padding can make a tile too large, and that
        # uneven tiles or another device order can leave nothing to send.
        bound = max(src.tile_size, dst.tile_size)
        return [
            steps
            for steps in found
            if all(step.after.tile_size <= bound for step in steps)
            and (needed or not _received(steps))
        ]

    def _fast(self) -> list[Factors]:
        """For each speed of link but the lowest, the digits at least as fast; else no digits."""
        every = [factor for factor, _ in self.machine.links]
        slow = self.machine.slower_than_fastest()
        return [tuple(f for f in every if f not in some) for some in slow] or [()]

    def _relays(self, src: Layout, dst: Layout) -> Iterator[Step]:
        """Last gathers, before which each replica of the target fetches only its share.

        One over quick links spares the slow ones. One along the leading dimensions writes straight
        into the result, which spares XLA's CPU compiler two passes over it.
        """
        if src.mesh.order != dst.mesh.order or not dst.free:
            return
        end = Route(dst, self.dtype, padded_shape(dst, dst))
        choices = [
            gained
            for fast in self._fast()
            for gained in end.placements(digits.within(dst.free, fast), src.dims)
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
    spare, gained = list(prime_digits(layout.free)), []
    for length in layout.tile_shape:
        taken = []
        for factor in list(spare):
            if length % factor.size == 0:
                length //= factor.size
                taken.append(factor)
                spare.remove(factor)
        gained.append(tuple(taken))
        if length > 1:
            spare = []
    return tuple(gained)
