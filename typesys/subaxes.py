"""Sub-axes: mesh axes and parts of them, as in Shardy.

A device's *position* is its row-major place in the mesh, and its coordinate on an axis or sub-axis
is `position // stride % size`. A list of sub-axes, major to minor, gives it one coordinate on all
of them together, like `lax.axis_index` of a tuple: that is how a dimension's axes pick its tile.

Such a list can be split at other places than it was joined: (x, y) on x=2, y=3 also has a minor
sub-axis of size 2. That one has the list as its `base`, and a collective over it runs on relabelled
groups.

`coordinate` and `position` use only +, *, // and %, so they take integers, arrays and solver terms.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Number = Any  # an integer, an integer array or a solver's term


class SubAxis(NamedTuple):
    """A part of the list `base`, or without one, of the whole mesh."""

    stride: int
    size: int
    base: "tuple[SubAxis, ...]" = ()

    @property
    def span(self) -> int:
        return self.stride * self.size


SubAxes = tuple[SubAxis, ...]


def size(axes: Iterable[SubAxis]) -> int:
    return math.prod(axis.size for axis in axes)


@functools.lru_cache(maxsize=1024)
def primes(number: int) -> tuple[int, ...]:
    """The prime factors, ascending. Only device counts come here, so trial division is quick."""
    for prime in range(2, math.isqrt(number) + 1):
        if number % prime == 0:
            return (prime, *primes(number // prime))
    return (number,) if number > 1 else ()


def canonical(axes: Iterable[SubAxis]) -> SubAxes:
    """The shortest list that gives the same coordinates."""
    joined: list[SubAxis] = []
    pending = list(axes)[::-1]
    while pending:
        axis = pending.pop()
        if axis.size == 1:
            continue
        if axis.base and axis.size == size(axis.base):
            pending.extend(reversed(axis.base))
        elif joined and (joined[-1].base, joined[-1].stride) == (axis.base, axis.span):
            pending.append(SubAxis(axis.stride, joined.pop().size * axis.size, axis.base))
        else:
            joined.append(axis)
    return tuple(joined)


def canonical_set(axes: Iterable[SubAxis]) -> SubAxes:
    """The canonical form of sub-axes whose order means nothing."""
    before, after = None, tuple(axes)
    while before != after:  # joining a base's sub-axes brings its parts back, out of order
        before, after = after, canonical(sorted(after, key=lambda a: (a.base, -a.stride)))
    return after


def part_of(axes: SubAxes, stride: int, width: int) -> SubAxis:
    """The sub-axis of size `width` at `stride` in the canonical list `axes`."""
    if len(axes) == 1:
        return SubAxis(axes[0].stride * stride, width, axes[0].base)
    return SubAxis(stride, width, axes)


def split(axes: SubAxes, minor_size: int) -> tuple[SubAxes, SubAxes]:
    """Canonical `axes` as a major and a minor part, relabelling as little as it can."""
    end, rest = len(axes), minor_size
    while end and rest % axes[end - 1].size == 0:
        end -= 1
        rest //= axes[end].size
    if rest == 1:
        return axes[:end], axes[end:]
    start = next(i for i in reversed(range(end)) if size(axes[i:end]) % rest == 0)
    run = axes[start:end]
    major, minor = part_of(run, rest, size(run) // rest), part_of(run, 1, rest)
    return canonical((*axes[:start], major)), canonical((minor, *axes[end:]))


def refine(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """Split `axes` wherever one of `others` begins or ends inside them, if that divides."""
    parts = []
    for axis in axes:
        edges = {e for a in others if a.base == axis.base for e in (a.stride, a.span)}
        top = axis.span
        for edge in sorted(edges, reverse=True):
            if axis.stride < edge < top and top % edge == 0 and edge % axis.stride == 0:
                parts.append(SubAxis(edge, top // edge, axis.base))
                top = edge
        parts.append(SubAxis(axis.stride, top // axis.stride, axis.base))
    return tuple(parts)


def within(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """The parts of `axes` that lie inside one of `others`."""
    return tuple(
        a
        for a in refine(axes, others)
        if any(a.base == o.base and a.stride % o.stride == o.span % a.span == 0 for o in others)
    )


def without(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """The parts of `axes` that lie inside none of `others`."""
    return tuple(a for a in refine(axes, others) if not within([a], others))


def complement(axes: Iterable[SubAxis], devices: int) -> SubAxes | None:
    """The sub-axes that `axes` leave free, or None if they overlap or do not nest."""
    by_base: dict[SubAxes, list[SubAxis]] = {(): []}
    pending = list(axes)
    while pending:
        axis = pending.pop()
        if axis.base not in by_base:
            by_base[axis.base] = []
            pending.extend(axis.base)
        by_base[axis.base].append(axis)
    free = []
    for base in sorted(by_base):
        top = size(base) if base else devices
        for axis in (*sorted(by_base[base], reverse=True), SubAxis(1, 1)):
            if top % axis.span:
                return None
            if top > axis.span:
                free.append(SubAxis(axis.span, top // axis.span, base))
            top = axis.stride
    return tuple(free)


def roots(axes: Iterable[SubAxis]) -> Iterator[SubAxis]:
    """The sub-axes of the mesh itself that `axes` depend on."""
    for axis in axes:
        yield from roots(axis.base) if axis.base else (axis,)


def overlap(a: SubAxis, b: SubAxis) -> bool:
    """Whether two sub-axes of the mesh depend on each other."""
    return a.stride % b.span != 0 and b.stride % a.span != 0


def coordinate(axes: Iterable[SubAxis], position: Number) -> Number:
    """The coordinate on `axes` of the device at `position`."""
    total = position * 0
    for axis in axes:
        whole = coordinate(axis.base, position) if axis.base else position
        total = total * axis.size + whole // axis.stride % axis.size
    return total


def position(coordinates: Iterable[tuple[SubAxes, Number]]) -> Number:
    """The inverse of `coordinate`: the device that has the given coordinate on each list.

    The lists must cover the mesh, as any sub-axes do together with their complement.
    """
    totals: dict[SubAxes, Number] = {(): 0}

    def spread(axes: SubAxes, value: Number) -> None:
        for axis in reversed(axes):
            totals[axis.base] = totals.get(axis.base, 0) + value % axis.size * axis.stride
            value = value // axis.size

    for axes, value in coordinates:
        spread(axes, value)
    while base := max(totals, key=_depth):
        spread(base, totals.pop(base))
    return totals[()]


def _depth(axes: SubAxes) -> int:
    return max((1 + _depth(axis.base) for axis in axes), default=0)
