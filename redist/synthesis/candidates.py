"""The sequences of steps that are worth costing for one problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from redist.synthesis import reductions, search
from redist.synthesis.builder import Builder
from redist.synthesis.platforms import cpu
from redist.synthesis.problem import Problem, Stacks, padded_shape
from redist.synthesis.topology import Machine
from redist.typesys import Layout, Step, bounds, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.steps import Steps
from redist.typesys.subaxes import SubAxes

_DETOUR = Fraction(4, 3)  # the most traffic, over the bound, that is spent to save local copies
_SHARE = 8  # a share of this length is padded by an eighth at most


@dataclass(frozen=True)
class Candidates:
    dtype: DType
    strategy: str
    machine: Machine

    def between(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        for steps in self._summing(src, dst):
            yield from self._variants(steps)

    def _variants(self, steps: Steps) -> Iterator[Steps]:
        """An accelerator gathers along the first dimension with no copy, so that may go last."""
        yield steps
        if self.strategy != "auto" or self.machine.preset.kind != "accelerator":
            return
        if steps and (gather := steps[-1]).kind == "all_gather" and gather.before.even:
            first = next((d for d, size in enumerate(gather.after.tile_shape) if size > 1), 0)
            last = tuple(lost if d == first else () for d, lost in enumerate(gather.lost))
            early = tuple(() if d == first else lost for d, lost in enumerate(gather.lost))
            if any(last) and any(early):
                middle = Builder(gather.after, self.dtype, gather.after.shape).split(last).layout
                yield (
                    *steps[:-1],
                    _gather(gather.before, middle, self.dtype, early),
                    _gather(middle, gather.after, self.dtype, last),
                )

    def _summing(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        if src.sums == dst.sums:
            yield from self._moving(src, dst)
            return
        reached: set[Steps] = set()
        for builder in reductions.reductions(src, dst, self.dtype, _fast(self.machine)[-1]):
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
        yield from self._straight(src, dst, use_solver=True)
        if self.strategy != "exchange" and (needed := bounds.most_missing(src, dst)):
            most = _DETOUR * needed if self.machine.uniform else math.inf
            for gather in self._relays(src, dst):
                for steps in self._straight(src, gather.before, use_solver=False):
                    if _received((*steps, gather)) <= most:
                        yield (*steps, gather)
            for steps in self._fan_outs(src, dst):
                # A device of both meshes may be sent what it held, which only a slow link is worth.
                if not self.machine.uniform or np.max(sum(map(Step.received, steps))) == needed:
                    yield steps

    def _straight(self, src: Layout, dst: Layout, *, use_solver: bool) -> Iterator[Steps]:
        if bounds.same_tiles(src, dst):
            yield ()
            return
        exchange = self.exchange(src, dst)
        needed, preset = _received(exchange), self.machine.preset
        small = exchange[0].rounds * dst.mesh.size <= preset.exchange_messages
        weighed = self.strategy == "auto" and small
        # On MPI an exchange makes no more copies than a collective, so Z3 cannot better it.
        use_solver &= not (weighed and preset.kind == "mpi")
        native = [] if self.strategy == "exchange" else self._native(src, dst, needed, use_solver)
        yield from native
        met = needed in map(_received, native)
        settled = met and (not needed or (preset.kind == "accelerator" and self.machine.uniform))
        if not native or (weighed and not settled):
            yield exchange

    def _native(self, src: Layout, dst: Layout, needed: int, use_solver: bool) -> list[Steps]:
        """The plan of least traffic and, where time counts, one that may have fewer steps."""
        problem = Problem.of(src, dst)
        if problem is None:
            return []
        found = [search.search(problem, self.dtype, use_solver=use_solver)]
        if _received(found[0]) > needed and (self.strategy == "auto" or not self.machine.uniform):
            found.append(
                search.steps_along(problem, search.weak_path(problem, thrifty=True), self.dtype)
            )
        # The search misses that uneven tiles or another device order can leave nothing to send.
        return [s for s in found if _within_bound(s) and (needed or not _received(s))]

    def _relays(self, src: Layout, dst: Layout) -> Iterator[Step]:
        """Last gathers, before which each replica of the target fetches only its share.

        One over quick links spares the slow ones, and on a CPU one may spare local copies.
        """
        if src.mesh.order != dst.mesh.order or not dst.free:
            return
        end = Builder(dst, self.dtype, padded_shape(dst, dst))
        choices = [
            gained
            for fast in _fast(self.machine)
            for gained in end.placements(subaxes.within(dst.free, fast), src.dims)
        ]
        if self.strategy == "auto" and self.machine.preset.kind == "cpu" and dst.even:
            choices.append(cpu.leading(dst))
        for gained in filter(any, dict.fromkeys(choices)):
            yield _gather(end.split(gained).layout, dst, self.dtype, gained)

    def _fan_outs(self, src: Layout, dst: Layout) -> Iterator[Steps]:
        """Plans that send shares over a bridge, to be gathered beyond it: among the replicas that
        quick links join, or among all. Slow links gather first, so a byte enters each host once.
        """
        if not self.machine.bridge or not dst.shape:
            return
        end = Builder(dst, self.dtype, padded_shape(dst, dst))
        quick = subaxes.within(dst.free, _fast(self.machine.bridge.target)[-1])
        for axes in filter(None, (quick, subaxes.without(dst.free, quick))):
            end = end.split(end.deal_all(axes, src.dims, _best_cut(src, end.layout, axes)))
            gathers = (_gather(s.after, s.before, self.dtype, s.gained) for s in end.steps[::-1])
            yield (*self.exchange(src, end.layout), *gathers)


def _best_cut(src: Layout, dst: Layout, axes: SubAxes) -> list[int]:
    """The dimensions to cut into uneven shares. One that the source has whole pads the messages
    least, but another must stay even, since only those have chunks."""
    long = [d for d, n in enumerate(dst.tile_shape) if n >= _SHARE * subaxes.size(axes)]
    even = [d for d in long if src.partitions[d].even and dst.partitions[d].even]
    spare = [d for d in long if even != [d]]
    return [d for d in spare if not src.dims[d]] or spare


def _fast(machine: Machine) -> list[SubAxes]:
    """For each speed of link but the lowest, the sub-axes at least as fast; else none."""
    every = [axis for axis, _ in machine.links]
    slow = machine.slower_than_fastest()
    return [tuple(a for a in every if a not in some) for some in slow] or [()]


def _gather(before: Layout, after: Layout, dtype: DType, lost: Stacks) -> Step:
    return Step("all_gather", before, after, dtype, sum(lost, ()), lost)


def _within_bound(steps: Steps) -> bool:
    """The searches see sub-axes only, and miss that padding can make a tile too large."""
    sizes = [step.before.tile_size for step in steps[:1]] + [step.after.tile_size for step in steps]
    return all(size <= max(sizes[0], sizes[-1]) for size in sizes)


def _received(steps: Steps) -> int:
    return sum(step.most_received for step in steps)
