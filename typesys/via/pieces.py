"""Pieces: nests of loops that copy from one array into another, and the ways to cut them.

Addresses count in row-major order, so a reshape leaves a piece as it is. At both ends the loops
*nest*: each stride is 0, or longer than all that the shorter ones reach. Cuts look at the end that
is written. For the other end, cut the piece's `reverse`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.strides import row_major


class ElementOp(Hashable, Protocol):
    """What is done to each element: a `Cast`, or else arithmetic, which JAX arrays can call."""

    @property
    def dtype(self) -> DType: ...


@dataclass(frozen=True)
class Cast:
    dtype: DType


Chain = tuple[ElementOp, ...]


class Loop(NamedTuple):
    """Each of its `trips` moves both addresses on by a stride. A `read` of 0 repeats elements, and
    a `write` of 0, as in the gradient of that, sums them."""

    trips: int
    read: int
    write: int


class Piece(NamedTuple):
    """`loops` start at the address `read` of a source and `write` of a result.

    Attributes:
        source: a leaf's number, or the bytes of a constant that has the result's dtype.
    """

    source: int | bytes
    read: int
    write: int
    loops: tuple[Loop, ...]
    chain: Chain = ()

    @classmethod
    def whole(cls, source: int | bytes, size: int) -> tuple[Piece, ...]:
        """Those of an array that is one leaf, or is full of one constant."""
        loop = Loop(size, int(isinstance(source, int)), 1)
        return (cls(source, 0, 0, (loop,)).merged(),) if size else ()

    @property
    def shape(self) -> Shape:
        return tuple(loop.trips for loop in self.loops)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reverse(self) -> Piece:
        """The same elements, from the result to the source."""
        loops = tuple(Loop(trips, write, read) for trips, read, write in self.loops)
        return self._replace(read=self.write, write=self.read, loops=loops)

    @property
    def nests(self) -> bool:
        reach = 0
        for trips, _, step in reversed(self.ascending().loops):
            if 0 < step <= reach:
                return False
            reach += (trips - 1) * step
        return True

    def seen_from(self, end: int) -> Piece:
        """As a piece that writes this end: 0 for the source, and 1 for the result."""
        return self if end else self.reverse

    def part(self, k: int, begin: int, end: int) -> Piece:
        """Some trips of loop `k`."""
        _, read, write = self.loops[k]
        loops = (*self.loops[:k], *[Loop(end - begin, read, write)] * (end - begin > 1))
        return self._replace(
            read=self.read + begin * read,
            write=self.write + begin * write,
            loops=loops + self.loops[k + 1 :],
        )

    def turned(self, k: int) -> Piece:
        """With loop `k` running backwards."""
        trips, read, write = self.loops[k]
        loops = (*self.loops[:k], Loop(trips, -read, -write), *self.loops[k + 1 :])
        return self.part(k, trips - 1, trips)._replace(loops=loops)

    def ascending(self) -> Piece:
        """With loops that write in the order of addresses."""
        piece = self
        for k, loop in enumerate(self.loops):
            piece = piece.turned(k) if loop.write < 0 else piece
        loops = sorted(piece.loops, key=lambda loop: (-loop.write, -abs(loop.read)))
        return piece._replace(loops=tuple(loops))

    def merged(self) -> Piece:
        """With the fewest loops. Pieces that copy alike are then equal."""
        piece, fewer = self.ascending(), list[Loop]()
        for trips, read, write in piece.loops:
            if fewer and fewer[-1][1:] == (trips * read, trips * write):
                trips *= fewer.pop().trips
            fewer += [Loop(trips, read, write)] * (trips > 1)
        return piece._replace(loops=tuple(fewer))

    def inside(self, loop: Loop) -> Piece:
        """With one more loop around it."""
        return self._replace(loops=(loop, *self.loops)).merged()

    def within(self, unit: int, top: int) -> tuple[int, list[tuple[int, int, int]]]:
        """Where it lies in the dimension that counts in `unit`s up to `top`, at both of which it is
        `separated`: the first index, and the number, trips and stride of each loop there."""
        loops = enumerate(self.loops)
        inside = [(k, n, step // unit) for k, (n, _, step) in loops if unit <= abs(step) < top]
        return self.write % top // unit, inside

    def by_dimension(self, shape: Shape) -> list[tuple[int, list[tuple[int, int, int]]]]:
        """`within` each dimension of an array."""
        return [self.within(u, u * n) for u, n in zip(row_major(shape), shape, strict=True)]

    def is_separated(self, unit: int) -> bool:
        """Whether no loop carries from an address's remainder by `unit` into its quotient."""
        reaches = [(trips - 1) * step for trips, _, step in self.loops if step % unit]
        low, high = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        return -low <= self.write % unit < unit - high


def separated(piece: Piece, unit: int) -> Iterator[Piece]:
    """An ascending `piece` in parts that are separated at `unit`."""
    if piece.is_separated(unit):
        yield piece
        return
    k, *inner = (k for k, loop in enumerate(piece.loops) if loop.write % unit)
    trips, read, write = piece.loops[k]
    if trips > (period := unit // math.gcd(unit, write)):
        turns = [Loop(trips // period, period * read, period * write)] * (trips >= 2 * period)
        loops = (*piece.loops[:k], *turns, Loop(period, read, write), *piece.loops[k + 1 :])
        yield from separated(piece._replace(loops=loops), unit)
        if rest := trips % period:
            yield from separated(piece.part(k, trips - rest, trips), unit)
        return
    reach, trip = sum((piece.loops[i].trips - 1) * piece.loops[i].write for i in inner), 0
    while trip < trips:
        room = unit - 1 - reach - (piece.write + trip * write) % unit
        end = min(trip + max(room // write, 0) + 1, trips)
        yield from separated(piece.part(k, trip, end), unit)
        trip = end


def separated_at(pieces: Iterable[Piece], cuts: Sequence[tuple[int, int]]) -> Iterator[Piece]:
    """In parts that are separated at all `cuts`. Each is an end, and a unit there."""
    if not cuts:
        yield from pieces
        return
    (end, unit), *rest = cuts
    for piece in pieces:
        seen = piece.seen_from(end)
        parts = [seen] if seen.is_separated(unit) else separated(seen.ascending(), unit)
        yield from separated_at((part.seen_from(end) for part in parts), rest)


def clipped(piece: Piece, unit: int, top: int, low: int, high: int) -> Iterator[Piece]:
    """The parts of an ascending `piece` from `low` up to `high` in a dimension, as of `within`."""
    first, loops = piece.within(unit, top)
    reach = sum((trips - 1) * step for _, trips, step in loops)
    if low <= first and first + reach < high:
        yield piece
    elif low <= first + reach and first < high and low < high:
        k, trips, step = loops[0]
        begin = min(max(-((first - low) // step), 0), trips)
        end = max(min((high - 1 - first - reach) // step + trips, trips), begin)
        if begin:
            yield from clipped(piece.part(k, begin - 1, begin), unit, top, low, high)
        if begin < end:
            yield piece.part(k, begin, end)
        if end < trips:
            yield from clipped(piece.part(k, end, end + 1), unit, top, low, high)
