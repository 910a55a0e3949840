"""Factors: mesh axes and sub-axes, as digits of a device's position.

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


class Factor(NamedTuple):
    """The digit `number // stride % size` of the number `base`, or of the position without one."""

    stride: int
    size: int
    base: "tuple[Factor, ...]" = ()

    @property
    def span(self) -> int:
        return self.stride * self.size


Factors = tuple[Factor, ...]


def size(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


@functools.lru_cache(maxsize=1024)
def primes(number: int) -> tuple[int, ...]:
    """The prime factors, ascending. Only device counts come here, so trial division is quick."""
    for prime in range(2, math.isqrt(number) + 1):
        if number % prime == 0:
            return (prime, *primes(number // prime))
    return (number,) if number > 1 else ()


def canonical(factors: Iterable[Factor]) -> Factors:
    """The shortest list that reads as the same number."""
    joined: list[Factor] = []
    pending = list(factors)[::-1]
    while pending:
        factor = pending.pop()
        if factor.size == 1:
            continue
        if factor.base and factor.size == size(factor.base):
            pending.extend(reversed(factor.base))
        elif joined and (joined[-1].base, joined[-1].stride) == (factor.base, factor.span):
            pending.append(Factor(factor.stride, joined.pop().size * factor.size, factor.base))
        else:
            joined.append(factor)
    return tuple(joined)


def canonical_set(factors: Iterable[Factor]) -> Factors:
    """The canonical form of factors whose order means nothing."""
    before, after = None, tuple(factors)
    while before != after:  # joining a base's digits brings its parts back, out of order
        before, after = after, canonical(sorted(after, key=lambda f: (f.base, -f.stride)))
    return after


def digit(number: Factors, stride: int, width: int) -> Factor:
    """The digit of size `width` at `stride` in a canonical `number`."""
    if len(number) == 1:
        return Factor(number[0].stride * stride, width, number[0].base)
    return Factor(stride, width, number)


def split(number: Factors, minor_size: int) -> tuple[Factors, Factors]:
    """Cut a canonical `number` into a major and a minor part, relabelling as little as it can."""
    end, rest = len(number), minor_size
    while end and rest % number[end - 1].size == 0:
        end -= 1
        rest //= number[end].size
    if rest == 1:
        return number[:end], number[end:]
    start = next(i for i in reversed(range(end)) if size(number[i:end]) % rest == 0)
    run = number[start:end]
    major, minor = digit(run, rest, size(run) // rest), digit(run, 1, rest)
    return canonical((*number[:start], major)), canonical((minor, *number[end:]))


def refine(factors: Iterable[Factor], others: Sequence[Factor]) -> Factors:
    """Cut `factors` wherever one of `others` begins or ends inside them, if that divides."""
    pieces = []
    for factor in factors:
        edges = {e for f in others if f.base == factor.base for e in (f.stride, f.span)}
        top = factor.span
        for edge in sorted(edges, reverse=True):
            if factor.stride < edge < top and top % edge == 0 and edge % factor.stride == 0:
                pieces.append(Factor(edge, top // edge, factor.base))
                top = edge
        pieces.append(Factor(factor.stride, top // factor.stride, factor.base))
    return tuple(pieces)


def within(factors: Iterable[Factor], others: Sequence[Factor]) -> Factors:
    """The pieces of `factors` that lie inside one of `others`."""
    return tuple(
        f
        for f in refine(factors, others)
        if any(f.base == o.base and f.stride % o.stride == o.span % f.span == 0 for o in others)
    )


def without(factors: Iterable[Factor], others: Sequence[Factor]) -> Factors:
    """The pieces of `factors` that lie inside none of `others`."""
    return tuple(f for f in refine(factors, others) if not within([f], others))


def complement(factors: Iterable[Factor], devices: int) -> Factors | None:
    """The digits that `factors` leave free, or None if they overlap or do not nest."""
    digits: dict[Factors, list[Factor]] = {(): []}
    pending = list(factors)
    while pending:
        factor = pending.pop()
        if factor.base not in digits:
            digits[factor.base] = []
            pending.extend(factor.base)
        digits[factor.base].append(factor)
    free = []
    for base in sorted(digits):
        top = size(base) if base else devices
        for factor in (*sorted(digits[base], reverse=True), Factor(1, 1)):
            if top % factor.span:
                return None
            if top > factor.span:
                free.append(Factor(factor.span, top // factor.span, base))
            top = factor.stride
    return tuple(free)


def roots(factors: Iterable[Factor]) -> Iterator[Factor]:
    """The digits of the position itself that `factors` depend on."""
    for factor in factors:
        yield from roots(factor.base) if factor.base else (factor,)


def overlap(a: Factor, b: Factor) -> bool:
    """Whether two digits of the position depend on each other."""
    return a.stride % b.span != 0 and b.stride % a.span != 0


def value(number: Iterable[Factor], position: Number) -> Number:
    """What `number` reads on the device at `position`."""
    total = position * 0
    for factor in number:
        whole = value(factor.base, position) if factor.base else position
        total = total * factor.size + whole // factor.stride % factor.size
    return total


def position(readings: Iterable[tuple[Factors, Number]]) -> Number:
    """The inverse of `value`: the device on which each number has the given reading.

    The numbers must cover the position, as any factors do together with their complement.
    """
    totals: dict[Factors, Number] = {(): 0}

    def spread(number: Factors, reading: Number) -> None:
        for factor in reversed(number):
            totals[factor.base] = totals.get(factor.base, 0) + reading % factor.size * factor.stride
            reading = reading // factor.size

    for number, reading in readings:
        spread(number, reading)
    while base := max(totals, key=_depth):
        spread(base, totals.pop(base))
    return totals[()]


def _depth(number: Factors) -> int:
    return max((1 + _depth(factor.base) for factor in number), default=0)
