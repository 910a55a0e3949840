"""Steps under construction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from redist.synthesis.problem import Stacks, Transition, parts, prime_subaxes
from redist.typesys import Layout, Mesh, Partition, Step, SubAxis, bounds, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.steps import Kind, Steps
from redist.typesys.subaxes import SubAxes

_PLACEMENTS = 3


@dataclass(frozen=True)
class Builder:
    """The steps so far and the layout that they reach. Each method returns a longer one."""

    layout: Layout
    dtype: DType
    padded: tuple[int | None, ...]  # uneven dimensions are cut as if they had these sizes
    steps: Steps = ()

    def follow(self, transitions: Iterable[Transition]) -> "Builder":
        """A step for each transition in which anything moves."""
        builder = self
        for _, after, lost, gained in transitions:
            if axes := sum(lost, ()) or sum(gained, ()):
                kind: Kind = "all_gather" if any(lost) else "slice"
                kind = "all_to_all" if any(lost) and any(gained) else kind
                builder = builder._then(kind, builder._at(after), axes, lost, gained)
        return builder

    def split(self, gained: Stacks, *, summing: bool = False) -> "Builder":
        """A slice or a reduce-scatter, unless there is nothing to gain."""
        axes = sum(gained, ())
        if not axes:
            return self
        dims = tuple(a + b for a, b in zip(self.layout.dims, gained, strict=True))
        after = self._at(dims, summed=axes if summing else ())
        return self._then("reduce_scatter" if summing else "slice", after, axes, (), gained)

    def all_reduce(self, axes: SubAxes) -> "Builder":
        if not axes:
            return self
        return self._then("all_reduce", self._at(self.layout.dims, summed=axes), axes)

    def permute(self, dims: Stacks, mesh: Mesh) -> "Builder":
        after = self._at(dims, mesh=mesh)
        if not bounds.same_tiles(self.layout, after):
            return self._then("permute", after)
        # Nothing moves, but in another order of devices the same tiles have other sub-axes.
        return self if mesh.order == self.layout.mesh.order else replace(self, layout=after)

    def finish(self, dst: Layout) -> Steps:
        """The steps, the last of which ends in `dst` as the user wrote it."""
        if not self.steps or self.steps[-1].after.mesh.order != dst.mesh.order:
            return self.steps
        return (*self.steps[:-1], replace(self.steps[-1], after=dst))

    def deal(self, axes: SubAxes, wanted: Stacks) -> tuple[Stacks, SubAxes]:
        """Prime sub-axes of `axes` for the dimensions that divide by them, and those left over.

        A dimension that has fewer tiles than in `wanted` is served first.
        """
        count, goal = list(parts(self.layout.dims)), parts(wanted)
        dealt: list[SubAxes] = [()] * len(count)
        left: SubAxes = ()

        def claim(d: int, axis: SubAxis) -> tuple[bool, bool]:
            named = any(not a.base and subaxes.overlap(a, axis) for a in wanted[d])
            has, needs = (subaxes.primes(n[d]).count(axis.size) for n in (count, goal))
            return needs > has, named

        for axis in prime_subaxes(axes):
            fits = [
                d
                for d, size in enumerate(self.padded)
                if size is not None and size % (count[d] * axis.size) == 0
            ]
            if fits:
                d = max(fits, key=lambda d: claim(d, axis))
                dealt[d] += (axis,)
                count[d] *= axis.size
            else:
                left += (axis,)
        return tuple(dealt), left

    def deal_all(self, axes: SubAxes, wanted: Stacks, among: Sequence[int] = ()) -> Stacks:
        """The same, where those left over cut one dimension unevenly: the longest, `among` any."""
        dealt, left = self.deal(axes, wanted)
        tile = [n // subaxes.size(a) for n, a in zip(self.layout.tile_shape, dealt, strict=True)]
        cut = max(among or range(len(tile)), key=tile.__getitem__, default=None)
        return tuple(a + left if d == cut else a for d, a in enumerate(dealt))

    def placements(self, axes: SubAxes, wanted: Stacks) -> list[Stacks]:
        """A few ways to split by `axes`: as `deal` does, or all in one dimension."""
        rank, each = len(wanted), subaxes.size(axes)
        fits = (
            d
            for d, size in enumerate(self.padded)
            if size and size % (self.layout.partitions[d].parts * each) == 0
        )
        alone = [tuple(axes if k == d else () for k in range(rank)) for d in fits][:_PLACEMENTS]
        return list(filter(any, dict.fromkeys([self.deal(axes, wanted)[0], *alone])))

    def _then(
        self,
        kind: Kind,
        after: Layout,
        axes: SubAxes = (),
        lost: Stacks = (),
        gained: Stacks = (),
    ) -> "Builder":
        step = Step(kind, self.layout, after, self.dtype, axes, lost, gained)
        return Builder(after, self.dtype, self.padded, (*self.steps, step))

    def _at(self, dims: Stacks, *, summed: SubAxes = (), mesh: Mesh | None = None) -> Layout:
        now = self.layout
        sums = subaxes.without(now.sums, summed)
        partitions = list(map(_repartitioned, now.partitions, parts(dims), self.padded))
        return Layout(mesh or now.mesh, now.shape, dims, unreduced=sums, split=partitions)


def _repartitioned(partition: Partition, count: int, padded: int | None) -> Partition:
    if count == partition.parts:
        return partition
    if padded is not None and padded % count == 0 and padded % partition.parts == 0:
        return Partition.fixed(partition.size, count, padded // count)
    each = count // partition.parts
    return partition.subdivide(each, -(-partition.longest // each))
