"""The sequences of steps that are worth costing for one problem."""

from collections.abc import Iterator
from dataclasses import dataclass

from redist.synthesis import collectives, sums, weak
from redist.synthesis.problem import Problem, padded_shape
from redist.synthesis.route import Route, Steps
from redist.synthesis.topology import Machine
from redist.typesys import Layout, Step, volumes
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType
from redist.typesys.factors import Factors

_RELAY_DIMS = 3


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
        if self.strategy != "exchange" and volumes.most_missing(src, dst):
            for gather in self._relays(src, dst):
                yield from ((*steps, gather) for steps in self._straight(src, gather.before))

    def _straight(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        if volumes.same_tiles(src, dst):
            yield ()
            return
        exchange = self.exchange(src, dst)
        needed = exchange[0].most_received
        problem = Problem.of(src, dst) if self.strategy != "exchange" else None
        # Uneven tiles or another device order can leave nothing to send, which factors do not show.
        if problem is None or not (needed or (problem.segments and src.even and dst.even)):
            yield exchange
            return
        found = [collectives.search(problem, self.dtype).steps]
        least = sum(step.most_received for step in found[0])
        if least > needed and (self.strategy == "auto" or not self.machine.uniform):
            found.append(weak.steps(problem, weak.search(problem, thrifty=True), self.dtype))
        bound = max(src.tile_size, dst.tile_size)  # only padding can break it
        found = [steps for steps in found if all(s.after.tile_size <= bound for s in steps)]
        yield from found
        preset = self.machine.preset
        native = preset.native_first and self.machine.uniform and least <= needed
        small = exchange[0].rounds * dst.mesh.size <= preset.exchange_messages
        if not found or (self.strategy == "auto" and small and needed and not native):
            yield exchange

    def _fast(self) -> list[Factors]:
        """For each speed of link but the lowest, the digits at least as fast; else one empty set."""
        every = [factor for factor, _ in self.machine.links]
        slow = self.machine.slower_than_fastest()
        return [tuple(f for f in every if f not in some) for some in slow] or [()]

    def _relays(self, src: Layout, dst: Layout) -> Iterator[Step]:
        """Last gathers over fast links, before which each replica fetches only its share."""
        if src.mesh.order != dst.mesh.order:
            return
        end = Route(dst, self.dtype, padded_shape(dst, dst))
        for fast in self._fast():
            shared = digits.within(dst.free, fast)
            choices = [end.deal(shared, src.dims)[0]] if shared else []
            for d, (length, size) in enumerate(zip(dst.tile_shape, end.padded, strict=True)):
                if shared and size and length % digits.size(shared) == 0:
                    choices.append(tuple(shared if k == d else () for k in range(len(dst.dims))))
            for gained in filter(any, dict.fromkeys(choices[: 1 + _RELAY_DIMS])):
                middle = end.split(gained).layout
                yield Step("all_gather", middle, dst, self.dtype, sum(gained, ()), gained)
