"""A redistribution as the search sees it: stacks of prime-sized sub-axes, and what each step costs.

Costs are fractions of the global array, so the search never looks at a size or at a device.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from redist.typesys import Layout, SubAxis, subaxes
from redist.typesys.subaxes import SubAxes

Stacks = tuple[SubAxes, ...]  # for each dimension its sub-axes, major to minor
Parts = tuple[int, ...]  # a weak type: for each dimension only the number of its tiles


class Transition(NamedTuple):
    """A slice, an all-to-all or a gather, before it is typed."""

    before: Stacks
    after: Stacks
    lost: Stacks
    gained: Stacks

    def reverse(self) -> "Transition":
        return Transition(self.after, self.before, self.gained, self.lost)


def tails(a: Stacks, b: Stacks) -> tuple[Stacks, Stacks]:
    """What each side has, in each dimension, above the sub-axes that both begin with."""
    shared = list(map(_common_length, a, b))
    return (
        tuple(x[n:] for x, n in zip(a, shared, strict=True)),
        tuple(y[n:] for y, n in zip(b, shared, strict=True)),
    )


def _common_length(a: SubAxes, b: SubAxes) -> int:
    most = min(len(a), len(b))
    return next((k for k in range(most) if a[k] != b[k]), most)


def take(pool: list[SubAxis], size: int) -> SubAxes:
    """Remove sub-axes from `pool`, in order, as far as their sizes together divide `size`."""
    taken: SubAxes = ()
    for axis in list(pool):
        if size % subaxes.size((*taken, axis)) == 0:
            taken += (axis,)
            pool.remove(axis)
    return taken


def parts(stacks: Stacks) -> Parts:
    return tuple(map(subaxes.size, stacks))


def prime_subaxes(axes: Iterable[SubAxis], order: Sequence[int] | None = None) -> SubAxes:
    """Each sub-axis as sub-axes of prime size: ascending, or in `order` from major to minor."""
    found = []
    for axis in axes:
        stride = axis.span
        for prime in order or subaxes.primes(axis.size):
            stride //= prime
            found.append(SubAxis(stride, prime, axis.base))
    return tuple(found)


def traffic(path: Iterable[Parts], *, permute: bool) -> Fraction:
    """What a device receives along a normal-form path of weak types."""
    total, most = Fraction(0), 1
    for before, after in itertools.pairwise(path):
        group = math.prod(a // math.gcd(a, b) for a, b in zip(before, after, strict=True))
        total += Fraction(group - 1, group * math.prod(after))
        most = max(most, math.prod(before), math.prod(after))
    return total + Fraction(permute, most)


def padded_shape(src: Layout, dst: Layout) -> tuple[int | None, ...]:
    """For each dimension, a size under which both of its partitions are even, if there is one."""
    shape: list[int | None] = []
    for partitions in zip(src.partitions, dst.partitions, strict=True):
        sizes = {
            partition.longest * partition.parts for partition in partitions if partition.parts > 1
        } or {partitions[0].size}
        regular = len(sizes) == 1 and all(partition.style == "fixed" for partition in partitions)
        shape.append(sizes.pop() if regular else None)
    return tuple(shape)


class Segments(NamedTuple):
    """Both ends in terms of the same parts of axes, each of which they use whole or not at all."""

    src: Stacks
    dst: Stacks
    unused: SubAxes


@dataclass(frozen=True)
class Problem:
    """Two layouts on meshes of one size, with the same unreduced axes and a `padded` shape."""

    src: Layout
    dst: Layout
    padded: tuple[int, ...]

    @classmethod
    def of(cls, src: Layout, dst: Layout) -> "Problem | None":
        """None where no sequence of regular collectives leads from `src` to `dst`."""
        padded = tuple(size for size in padded_shape(src, dst) if size is not None)
        same_devices = src.mesh.same_devices(dst.mesh)
        regular = same_devices and src.sums == dst.sums and len(padded) == len(src.shape)
        return cls(src, dst, padded) if regular else None

    @cached_property
    def devices(self) -> int:
        """The number of devices that hold one addend."""
        return self.src.mesh.size // subaxes.size(self.src.sums)

    @cached_property
    def room(self) -> Parts:
        """The most tiles that each dimension can have."""
        return tuple(math.gcd(size, self.devices) for size in self.padded)

    @cached_property
    def most_tiles(self) -> int:
        return math.gcd(math.prod(self.room), self.devices)

    @cached_property
    def segments(self) -> Segments | None:
        """None where the two ends split the devices differently, which takes a permute."""
        src, dst = self.src, self.dst
        ends = sum(src.dims + dst.dims, src.sums)
        if src.mesh.order != dst.mesh.order or any(axis.base for axis in ends):
            return None
        edges = (*ends, *src.mesh.subaxes.values())
        a, b = (tuple(subaxes.refine(dim, edges) for dim in end.dims) for end in (src, dst))
        unused = subaxes.complement({*sum(a + b, ()), *src.sums}, src.mesh.size)
        return None if unused is None else Segments(a, b, subaxes.refine(unused, edges))
