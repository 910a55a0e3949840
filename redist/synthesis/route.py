"""Steps under construction."""

from dataclasses import dataclass, replace

from redist.synthesis.problem import Move, Stacks, parts, prime_digits
from redist.typesys import Cut, Factor, Layout, Mesh, Step, volumes
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType
from redist.typesys.factors import Factors
from redist.typesys.steps import Kind

Steps = tuple[Step, ...]

_PLACEMENTS = 3


@dataclass(frozen=True)
class Route:
    """The steps so far and the layout that they reach. Each method returns a longer route."""

    layout: Layout
    dtype: DType
    padded: tuple[int | None, ...]  # uneven dimensions are cut as if they had these sizes
    steps: Steps = ()

    def move(self, move: Move) -> "Route":
        lost, gained = sum(move.lost, ()), sum(move.gained, ())
        kind: Kind = "all_to_all" if lost and gained else "all_gather" if lost else "slice"
        return self._then(kind, self._at(move.after), lost or gained, move.lost, move.gained)

    def split(self, gained: Stacks, *, summing: bool = False) -> "Route":
        """A slice or a reduce-scatter, unless there is nothing to gain."""
        factors = sum(gained, ())
        if not factors:
            return self
        dims = tuple(a + b for a, b in zip(self.layout.dims, gained, strict=True))
        after = self._at(dims, summed=factors if summing else ())
        return self._then("reduce_scatter" if summing else "slice", after, factors, (), gained)

    def all_reduce(self, factors: Factors) -> "Route":
        if not factors:
            return self
        return self._then("all_reduce", self._at(self.layout.dims, summed=factors), factors)

    def permute(self, dims: Stacks, mesh: Mesh) -> "Route":
        after = self._at(dims, mesh=mesh)
        return self if volumes.same_tiles(self.layout, after) else self._then("permute", after)

    def finish(self, dst: Layout) -> Steps:
        """The steps, the last of which ends in `dst` as the user wrote it."""
        if not self.steps or self.layout == dst or self.layout.mesh.order != dst.mesh.order:
            return self.steps
        return (*self.steps[:-1], replace(self.steps[-1], after=dst))

    def deal(self, factors: Factors, wanted: Stacks) -> tuple[Stacks, Factors]:
        """Prime digits of `factors` for the dimensions that divide by them, and those left over.

        A dimension that has fewer tiles than in `wanted` is served first.
        """
        count, goal = list(parts(self.layout.dims)), parts(wanted)
        dealt: list[Factors] = [()] * len(count)
        left: Factors = ()

        def claim(d: int, factor: Factor) -> tuple[bool, bool]:
            named = any(not f.base and digits.overlap(f, factor) for f in wanted[d])
            return digits.primes(goal[d]).count(factor.size) > digits.primes(count[d]).count(
                factor.size
            ), named

        for factor in prime_digits(factors):
            fits = [
                d
                for d, size in enumerate(self.padded)
                if size is not None and size % (count[d] * factor.size) == 0
            ]
            if fits:
                d = max(fits, key=lambda d: claim(d, factor))
                dealt[d] += (factor,)
                count[d] *= factor.size
            else:
                left += (factor,)
        return tuple(dealt), left

    def placements(self, factors: Factors, wanted: Stacks) -> list[Stacks]:
        """A few ways to split by `factors`: as `deal` does, or all in one dimension."""
        rank, ways = len(wanted), digits.size(factors)
        fits = (
            d
            for d, size in enumerate(self.padded)
            if size and size % (self.layout.cuts[d].parts * ways) == 0
        )
        alone = [tuple(factors if k == d else () for k in range(rank)) for d in fits][:_PLACEMENTS]
        return list(filter(any, dict.fromkeys([self.deal(factors, wanted)[0], *alone])))

    def _then(
        self,
        kind: Kind,
        after: Layout,
        factors: Factors = (),
        lost: Stacks = (),
        gained: Stacks = (),
    ) -> "Route":
        step = Step(kind, self.layout, after, self.dtype, factors, lost, gained)
        return Route(after, self.dtype, self.padded, (*self.steps, step))

    def _at(self, dims: Stacks, *, summed: Factors = (), mesh: Mesh | None = None) -> Layout:
        now = self.layout
        sums = digits.without(now.sums, summed)
        cuts = list(map(_recut, now.cuts, parts(dims), self.padded))
        return Layout(mesh or now.mesh, now.shape, dims, unreduced=sums, split=cuts)


def _recut(cut: Cut, count: int, padded: int | None) -> Cut:
    if count == cut.parts:
        return cut
    if padded is not None and padded % count == 0 and padded % cut.parts == 0:
        return Cut.block(cut.size, count, padded // count)
    ways = count // cut.parts
    return cut.subdivide(ways, -(-cut.longest // ways))
