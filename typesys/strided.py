"""Strided slices: evenly spaced runs of indices, and their intersections and differences.

No result grows with the number of runs once the two strides have met again, so a block-cyclic
dimension stays a few numbers however many blocks it has.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from redist.typesys import limits
from redist.typesys.errors import RedistError
from redist.typesys.mesh import Ints


class StridedSlice(NamedTuple):
    """`runs` runs of `length` indices, each `stride` after the last. One run has a stride of 0."""

    start: int
    length: int
    runs: int = 1
    stride: int = 0

    @property
    def size(self) -> int:
        return self.length * self.runs

    @property
    def stop(self) -> int:
        return self.start + (self.runs - 1) * self.stride + self.length


class SlicePair(NamedTuple):
    """Two slices of one shape, whose indices correspond in order.

    In a layout, `source` indexes the array and ascends, and `target` indexes a tile. In a message
    they index the sender's tile and the receiver's.
    """

    source: StridedSlice
    target: StridedSlice

    def part(self, cut: StridedSlice) -> "SlicePair":
        """Where `cut` lies. It is within one run of the source, or in step with its runs."""
        at = self._place(cut.start)
        if cut.runs == 1:
            return SlicePair(StridedSlice(cut.start, cut.length), StridedSlice(at, cut.length))
        stride = self._place(cut.start + cut.stride) - at
        return SlicePair(cut, cut._replace(start=at, stride=stride))

    def _place(self, index: int) -> int:
        offset = index - self.source.start
        run, within = divmod(offset, self.source.stride) if self.source.stride else (0, offset)
        return self.target.start + run * self.target.stride + within


SlicePairs = tuple[SlicePair, ...]
# The product of some slices of each dimension of a tile.
StridedBox = tuple[tuple[StridedSlice, ...], ...]


def size(pairs: SlicePairs) -> int:
    return sum(pair.source.size for pair in pairs)


@functools.lru_cache(maxsize=4096)
def common(sender: SlicePairs, receiver: SlicePairs) -> SlicePairs:
    """The indices that two tiles share, as the pairs of a message."""
    found = [
        SlicePair(ours.part(cut).target, theirs.part(cut).target)
        for ours, theirs, cut in _overlaps(sender, receiver)
    ]
    return joined(sorted(found, key=lambda pair: pair.target))


@functools.lru_cache(maxsize=4096)
def within(ours: SlicePairs, theirs: SlicePairs) -> SlicePairs:
    """The part of one tile's pairs that has the indices of another's, which are distinct."""
    return tuple(pair.part(cut) for pair, _, cut in _overlaps(ours, theirs))


@functools.lru_cache(maxsize=4096)
def without(ours: SlicePairs, theirs: SlicePairs) -> SlicePairs:
    """The rest of them."""
    table = _table(theirs)
    return tuple(part for pair in ours for part in _rest(pair, table))


def distinct(pairs: SlicePairs) -> SlicePairs:
    """Each index once, where it first occurs."""
    if len(pairs) < 2:
        return pairs
    table = _table(pairs)
    return tuple(part for row, pair in enumerate(pairs) for part in _rest(pair, table[:row]))


def may_meet(cut: StridedSlice, table: Ints) -> Ints:
    """The rows of a table of slices that share an index with `cut`, and few others."""
    start, length, runs, stride = table.T
    stop = start + (runs - 1) * stride + length
    rows = np.flatnonzero((start < cut.stop) & (cut.start < stop) & (start < stop))
    # All distances between the starts of two slices' runs are equal modulo this.
    period = np.gcd(stride[rows], cut.stride)
    offset = (start[rows] - cut.start) % np.maximum(period, 1)
    return np.asarray(rows[(offset < cut.length) | (offset + length[rows] > period)])


def _overlaps(
    ours: SlicePairs, theirs: SlicePairs
) -> Iterator[tuple[SlicePair, SlicePair, StridedSlice]]:
    """Each slice of indices that a pair of one side shares with a pair of the other."""
    table = _table(theirs)
    for pair in ours:
        for row in may_meet(pair.source, table).tolist():
            for cut in _meet(pair.source, theirs[row].source):
                yield pair, theirs[row], cut


def _table(pairs: SlicePairs) -> Ints:
    return np.array([pair.source for pair in pairs], np.int64).reshape(-1, 4)


def _meet(a: StridedSlice, b: StridedSlice) -> Iterator[StridedSlice]:
    """Their common indices: by each run of the coarser slice, or by period if that gives fewer."""
    fine, coarse = sorted((a, b), key=lambda cut: cut.stride or math.inf)
    met = _runs_between(coarse, fine.start, fine.stop)
    period = math.lcm(coarse.stride, fine.stride)
    in_period = period and period // coarse.stride * (coarse.length // fine.stride + 1)
    count = min(len(met), in_period or 1)
    if count > limits.SLICE_PAIRS:
        raise RedistError(
            f"runs of {a.length} every {a.stride} indices and runs of {b.length} every {b.stride} "
            f"meet in {count:,} ways, and redist's limit is {limits.SLICE_PAIRS:,}; choose "
            "sizes of blocks with a larger common divisor"
        )
    if count < len(met):
        yield from _by_period(coarse, fine, period)
        return
    for run in met:
        low = coarse.start + run * coarse.stride
        yield from _between(fine, low, low + coarse.length)


def _runs_between(cut: StridedSlice, low: int, high: int) -> range:
    """The runs that have an index from `low` up to `high`."""
    if not cut.stride:
        return range(cut.start < high and low < cut.stop)
    first = (low - cut.start - cut.length) // cut.stride + 1
    return range(max(first, 0), min(-((cut.start - high) // cut.stride), cut.runs))


def _between(cut: StridedSlice, low: int, high: int) -> Iterator[StridedSlice]:
    """The indices from `low` up to `high`: the end of a run, whole runs, and the start of one."""
    met = _runs_between(cut, low, high)
    if not met:
        return
    first, last = (cut.start + run * cut.stride for run in (met[0], met[-1]))
    if len(met) == 1:
        yield StridedSlice(max(first, low), min(first + cut.length, high) - max(first, low))
        return
    head, tail = first < low, last + cut.length > high
    if head:
        yield StridedSlice(low, first + cut.length - low)
    if whole := len(met) - head - tail:
        yield _spaced(first + head * cut.stride, cut.length, whole, cut.stride)
    if tail:
        yield StridedSlice(last, high - last)


def _by_period(coarse: StridedSlice, fine: StridedSlice, period: int) -> Iterator[StridedSlice]:
    """Each overlap of two runs recurs once a `period`, for as long as both slices last."""
    ours, theirs = period // coarse.stride, period // fine.stride
    for i in range(ours):
        low = coarse.start + i * coarse.stride
        high = low + coarse.length
        first = (low - fine.start - fine.length) // fine.stride + 1
        for j in range(first, -((fine.start - high) // fine.stride)):
            other = fine.start + j * fine.stride
            start, stop = max(low, other), min(high, other + fine.length)
            begin = max(0, -(j // theirs))
            end = min(-((i - coarse.runs) // ours), -((j - fine.runs) // theirs))
            if begin < end:
                yield _spaced(start + begin * period, stop - start, end - begin, period)


def _rest(pair: SlicePair, table: Ints) -> Iterator[SlicePair]:
    """What is left of `pair` without the indices of the slices in `table`."""
    done: list[StridedSlice] = []
    left = [pair.source]
    for other in sorted(map(StridedSlice._make, table[may_meet(pair.source, table)].tolist())):
        done += [piece for piece in left if piece.stop <= other.start]
        left = [rest for piece in left if piece.stop > other.start for rest in _minus(piece, other)]
        limits.check(
            len(done) + len(left), limits.SLICE_PAIRS, "the number of strided slices in an overlap"
        )
    return map(pair.part, done + left)


def _minus(cut: StridedSlice, other: StridedSlice) -> Iterator[StridedSlice]:
    if not any(_meet(cut, other)):
        yield cut
        return
    yield from _between(cut, cut.start, other.start)
    if (gap := other.stride - other.length) > 0:
        gaps = _spaced(other.start + other.length, gap, other.runs - 1, other.stride)
        yield from _meet(cut, gaps)
    yield from _between(cut, other.stop, cut.stop)


def _spaced(start: int, length: int, runs: int, stride: int) -> StridedSlice:
    return StridedSlice(start, length, runs, stride if runs > 1 else 0)


def joined(pairs: Iterable[SlicePair]) -> SlicePairs:
    """The same correspondence in fewer pairs: neighbours as longer runs, then as more runs."""
    for join in (_lengthened, _repeated):
        fewer: list[SlicePair] = []
        for pair in map(_dense, pairs):
            both = join(fewer[-1], pair) if fewer else None
            if both:
                fewer[-1] = _dense(both)
            else:
                fewer.append(pair)
        pairs = fewer
    return tuple(pairs)


def _dense(pair: SlicePair) -> SlicePair:
    if any(cut.stride != cut.length for cut in pair):
        return pair
    return SlicePair(*(StridedSlice(cut.start, cut.size) for cut in pair))


def _lengthened(a: SlicePair, b: SlicePair) -> SlicePair | None:
    pairs = list(zip(a, b, strict=True))
    if not all((x.start + x.length, x.runs, x.stride) == (y.start, *y[2:]) for x, y in pairs):
        return None
    return _apart(*(x._replace(length=x.length + y.length) for x, y in pairs))


def _repeated(a: SlicePair, b: SlicePair) -> SlicePair | None:
    if b.source.runs > 1 or a.source.length != b.source.length:
        return None
    pairs = list(zip(a, b, strict=True))
    if any(x.runs > 1 and x.start + x.runs * x.stride != y.start for x, y in pairs):
        return None
    return _apart(
        *(StridedSlice(*x[:2], x.runs + 1, x.stride or y.start - x.start) for x, y in pairs)
    )


def _apart(source: StridedSlice, target: StridedSlice) -> SlicePair | None:
    """The pair, unless its runs overlap."""
    apart = source.runs == 1 or min(abs(source.stride), abs(target.stride)) >= source.length
    return SlicePair(source, target) if apart else None


def reverse(pair: SlicePair) -> SlicePair:
    """The same correspondence, from its last run to its first."""
    return SlicePair(*(StridedSlice(s.stop - s.length, s.length, s.runs, -s.stride) for s in pair))
