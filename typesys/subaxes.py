"""SubAxes: mesh axes and sub-axes, as digits of a device's position.

A device's *position* is its row-major place in the mesh. Every axis is one mixed-radix digit of
that number, and so is every sub-axis. A list of factors, major to minor, is in turn read as one
number: that is how a dimension's factors pick its tile.

Such a number can be cut into digits at other places than it was joined: (x, y) on x=2, y=3 also
has a minor digit of size 2. That digit is a factor with a `base`, and a collective over it runs on
relabelled groups.

`value` and `position` use only +, *, // and %, so they take integers, arrays and solver terms.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Number = Any  # an integer, an integer array or a solver's term


class SubAxis(NamedTuple):
    """The digit `number // stride % size` of the number `base`, or of the position without one."""

    stride: int
    size: int
    base: "tuple[SubAxis, ...]" = ()

    @property
    def span(self) -> int:
        return self.stride * self.size


SubAxes = tuple[SubAxis, ...]


def size(axes: Iterable[SubAxis]) -> int:
    return math.prod(subaxis.size for subaxis in axes)


@functools.lru_cache(maxsize=1024)
def primes(number: int) -> tuple[int, ...]:
    """The prime factors, ascending. Only device counts come here, so trial division is quick."""
    for prime in range(2, math.isqrt(number) + 1):
        if number % prime == 0:
            return (prime, *primes(number // prime))
    return (number,) if number > 1 else ()


def canonical(axes: Iterable[SubAxis]) -> SubAxes:
    """The shortest list that reads as the same number."""
    joined: list[SubAxis] = []
    pending = list(axes)[::-1]
    while pending:
        subaxis = pending.pop()
        if subaxis.size == 1:
            continue
        if subaxis.base and subaxis.size == size(subaxis.base):
            pending.extend(reversed(subaxis.base))
        elif joined and (joined[-1].base, joined[-1].stride) == (subaxis.base, subaxis.span):
            pending.append(SubAxis(subaxis.stride, joined.pop().size * subaxis.size, subaxis.base))
        else:
            joined.append(subaxis)
    return tuple(joined)


def canonical_set(axes: Iterable[SubAxis]) -> SubAxes:
    """The canonical form of factors whose order means nothing."""
    before, after = None, tuple(axes)
    while before != after:  # joining a base's digits brings its parts back, out of order
        before, after = after, canonical(sorted(after, key=lambda f: (f.base, -f.stride)))
    return after


def part_of(number: SubAxes, stride: int, width: int) -> SubAxis:
    """The digit of size `width` at `stride` in a canonical `number`."""
    if len(number) == 1:
        return SubAxis(number[0].stride * stride, width, number[0].base)
    return SubAxis(stride, width, number)


def split(number: SubAxes, minor_size: int) -> tuple[SubAxes, SubAxes]:
    """A canonical `number` as a major and a minor part, relabelling as little as it can."""
    end, rest = len(number), minor_size
    while end and rest % number[end - 1].size == 0:
        end -= 1
        rest //= number[end].size
    if rest == 1:
        return number[:end], number[end:]
    start = next(i for i in reversed(range(end)) if size(number[i:end]) % rest == 0)
    run = number[start:end]
    major, minor = part_of(run, rest, size(run) // rest), part_of(run, 1, rest)
    return canonical((*number[:start], major)), canonical((minor, *number[end:]))


def refine(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """Partition `factors` wherever one of `others` begins or ends inside them, if that divides."""
    pieces = []
    for subaxis in axes:
        edges = {e for f in others if f.base == subaxis.base for e in (f.stride, f.span)}
        top = subaxis.span
        for edge in sorted(edges, reverse=True):
            if subaxis.stride < edge < top and top % edge == 0 and edge % subaxis.stride == 0:
                pieces.append(SubAxis(edge, top // edge, subaxis.base))
                top = edge
        pieces.append(SubAxis(subaxis.stride, top // subaxis.stride, subaxis.base))
    return tuple(pieces)


def within(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """The pieces of `factors` that lie inside one of `others`."""
    return tuple(
        f
        for f in refine(axes, others)
        if any(f.base == o.base and f.stride % o.stride == o.span % f.span == 0 for o in others)
    )


def without(axes: Iterable[SubAxis], others: Sequence[SubAxis]) -> SubAxes:
    """The pieces of `factors` that lie inside none of `others`."""
    return tuple(f for f in refine(axes, others) if not within([f], others))


def complement(axes: Iterable[SubAxis], devices: int) -> SubAxes | None:
    """The digits that `factors` leave free, or None if they overlap or do not nest."""
    digits: dict[SubAxes, list[SubAxis]] = {(): []}
    pending = list(axes)
    while pending:
        subaxis = pending.pop()
        if subaxis.base not in digits:
            digits[subaxis.base] = []
            pending.extend(subaxis.base)
        digits[subaxis.base].append(subaxis)
    free = []
    for base in sorted(digits):
        top = size(base) if base else devices
        for subaxis in (*sorted(digits[base], reverse=True), SubAxis(1, 1)):
            if top % subaxis.span:
                return None
            if top > subaxis.span:
                free.append(SubAxis(subaxis.span, top // subaxis.span, base))
            top = subaxis.stride
    return tuple(free)


def roots(axes: Iterable[SubAxis]) -> Iterator[SubAxis]:
    """The digits of the position itself that `factors` depend on."""
    for subaxis in axes:
        yield from roots(subaxis.base) if subaxis.base else (subaxis,)


def overlap(a: SubAxis, b: SubAxis) -> bool:
    """Whether two digits of the position depend on each other."""
    return a.stride % b.span != 0 and b.stride % a.span != 0


def coordinate(number: Iterable[SubAxis], position: Number) -> Number:
    """What `number` reads on the device at `position`."""
    total = position * 0
    for subaxis in number:
        whole = coordinate(subaxis.base, position) if subaxis.base else position
        total = total * subaxis.size + whole // subaxis.stride % subaxis.size
    return total


def position(readings: Iterable[tuple[SubAxes, Number]]) -> Number:
    """The inverse of `value`: the device on which each number has the given reading.

    The numbers must cover the position, as any factors do together with their complement.
    """
    totals: dict[SubAxes, Number] = {(): 0}

    def spread(number: SubAxes, reading: Number) -> None:
        for subaxis in reversed(number):
            totals[subaxis.base] = (
                totals.get(subaxis.base, 0) + reading % subaxis.size * subaxis.stride
            )
            reading = reading // subaxis.size

    for number, reading in readings:
        spread(number, reading)
    while base := max(totals, key=_depth):
        spread(base, totals.pop(base))
    return totals[()]


def _depth(number: SubAxes) -> int:
    return max((1 + _depth(subaxis.base) for subaxis in number), default=0)
