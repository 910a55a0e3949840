"""An array as pieces of other arrays, and what each change of shape makes of them."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from redist.typesys import limits
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError
from redist.typesys.layout import Shape
from redist.typesys.shifts import Run
from redist.typesys.strides import row_major
from redist.typesys.via.pieces import Cast, Loop, Piece, clipped, separated_at


class Pieced(NamedTuple):
    """Its `pieces` are merged, and write each element once."""

    shape: Shape
    dtype: DType
    pieces: tuple[Piece, ...]

    @classmethod
    def whole(cls, source: int | bytes, shape: Shape, dtype: DType) -> Pieced:
        return cls(shape, dtype, Piece.whole(source, math.prod(shape)))

    @property
    def sources(self) -> list[int]:
        """The leaves that it reads."""
        return sorted({piece.source for piece in self.pieces if isinstance(piece.source, int)})

    @property
    def unchanged(self) -> int | None:
        """The source that it reads in order from the start, at most with one cast. Their shapes
        may still differ."""
        match self.pieces:
            case [Piece(int(source), chain=[] | [Cast()]) as piece]:
                plain = Piece.whole(source, math.prod(self.shape)) == (piece._replace(chain=()),)
                return source if plain else None
        return None

    def renumbered(self, numbers: Mapping[Any, int]) -> Pieced:
        """With other numbers for its sources."""
        pieces = (p._replace(source=numbers.get(p.source, p.source)) for p in self.pieces)
        return self._replace(pieces=tuple(pieces))

    def reshaped(self, shape: Sequence[int]) -> Pieced:
        return self._replace(shape=tuple(shape))

    def transposed(self, order: Sequence[int]) -> Pieced:
        shape = tuple(self.shape[d] for d in order)
        old, new = row_major(self.shape), dict(zip(order, row_major(shape), strict=True))
        # Dimensions that stay neighbours move as one.
        dims = [d for d in order if self.shape[d] > 1]
        lasts = [d for d, e in itertools.pairwise(dims) if old[d] != old[e] * self.shape[e]]
        lasts += dims[-1:]
        units = [(old[d], new[d]) for d in sorted(lasts)]
        pieces = separated_at(self.pieces, [(1, unit) for unit, _ in units])
        return Pieced(shape, self.dtype, few(_readdressed(piece, units) for piece in pieces))

    def shifted(self, d: int, run: Run, size: int) -> Pieced:
        """The indices of `run` in dimension `d`, in one of `size` that has nothing else yet."""
        length, start, step, to, to_step, _ = run
        shape = (*self.shape[:d], size, *self.shape[d + 1 :])
        if length <= 0 or not self.pieces:
            return Pieced(shape, self.dtype, ())
        if step < 0:
            last = start + (length - 1) * step, -step, to + (length - 1) * to_step, -to_step
            return self.shifted(d, Run(length, *last), size)
        if step > 1 and length > 1:
            rows = self.shifted(d, Run((length - 1) * step + 1, start), length * step)
            rows = rows.reshaped((*shape[:d], length, step, *shape[d + 1 :]))
            firsts = rows.shifted(d + 1, Run(1), 1).reshaped((*shape[:d], length, *shape[d + 1 :]))
            return firsts.shifted(d, Run(length, 0, 1, to, to_step), size)
        unit = math.prod(shape[d + 1 :])
        top, shift = unit * self.shape[d], (to - start * to_step) * unit
        # Whole rows of later dimensions keep their order, so their loops need not be cut.
        grain = 1 if to_step == 1 else unit
        low, high = start * unit // grain, (start + length) * unit // grain
        kept = (
            part
            for piece in separated_at(self.pieces, [(1, top), (1, grain)])
            for part in clipped(piece, grain, top, low, high)
        )
        units = [(top, unit * size), (grain, grain * to_step), (1, 1)]
        return Pieced(shape, self.dtype, few(_readdressed(p, units, shift) for p in kept))

    def repeated(self, d: int, times: int) -> Pieced:
        """With dimension `d`, of size 1, broadcast."""
        loop = Loop(times, 0, row_major(self.shape)[d])
        first = self.shifted(d, Run(times > 0), times)
        return first._replace(pieces=tuple(piece.inside(loop) for piece in first.pieces))

    def padded(self, d: int, low: int, high: int, between: int, value: bytes) -> Pieced:
        """As by `lax.pad`, where a negative edge crops."""
        old, step = self.shape[d], between + 1
        size = low + max(old * step - between, 0) + high
        begin, end = max(-(low // step), 0), min(-((low - size) // step), old)
        count = max(end - begin, 0)
        first = low + begin * step if count else size
        after = first + max(count * step - between, 0)

        def filled(to: int, length: int, times: int = 1) -> Pieced:
            """`length` indices from `to` on, and the same again after each `step`."""
            outer, inner = math.prod(self.shape[:d]), math.prod(self.shape[d + 1 :])
            loops = (outer, size * inner), (times, step * inner), (length * inner, 1)
            piece = Piece(value, 0, to * inner, tuple(Loop(n, 0, stride) for n, stride in loops))
            return self._replace(pieces=(piece.merged(),) if min(piece.shape) > 0 else ())

        kept = self.shifted(d, Run(count, begin, 1, first, step), size)
        gaps = filled(0, first), filled(first + 1, between, count - 1), filled(after, size - after)
        return together([kept, *gaps])


def concatenated(arrays: Sequence[Pieced], d: int) -> Pieced:
    *starts, size = itertools.accumulate((array.shape[d] for array in arrays), initial=0)
    each = zip(arrays, starts, strict=True)
    whole = together([a.shifted(d, Run(a.shape[d], to=start), size) for a, start in each])
    return whole._replace(pieces=tuple(_as_repeats(whole.pieces)))


def _as_repeats(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Evenly spaced copies of a piece become one more loop of it, so that they travel once."""
    runs: dict[Piece, list[tuple[Piece, Loop]]] = defaultdict(list)
    for piece in pieces:
        own = runs[piece._replace(write=0)]
        for first, (trips, _, step) in own[-1:]:
            longer = Loop(trips + 1, 0, step or piece.write - first.write)
            if piece.write == first.write + trips * longer.write and first.inside(longer).nests:
                own[-1] = first, longer
                break
        else:
            own.append((piece, Loop(1, 0, 0)))
    return (first.inside(loop) for own in runs.values() for first, loop in own)


def together(arrays: Sequence[Pieced]) -> Pieced:
    """The first, with the pieces of all."""
    pieces = tuple(piece for array in arrays for piece in array.pieces)
    limits.check(len(pieces), limits.PIECES, "the number of pieces of one array")
    return arrays[0]._replace(pieces=pieces)


def few(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """Merged. There may be as many as an array has elements, so the rest are not looked at."""
    return tuple(piece.merged() for piece in at_most(pieces, limits.PIECES))


def at_most(pieces: Iterable[Piece], most: int) -> list[Piece]:
    found = list(itertools.islice(pieces, most + 1))
    if len(found) > most:
        raise RedistError(
            f"it cuts an array into more than {most:,} pieces, which is redist's limit. That comes "
            "of a reshape between sizes with no large common divisor, followed by a transpose, a "
            "slice or a split; do that reshape under redist.jit"
        )
    return found


def _readdressed(piece: Piece, units: Sequence[tuple[int, int]], shift: int = 0) -> Piece:
    """Each of the `units` at which it is separated, from the largest down, becomes another."""

    def address(old: int) -> int:
        new = 0
        for unit, new_unit in units:
            count, old = divmod(old, unit)
            new += count * new_unit
        return new

    loops = tuple(loop._replace(write=address(loop.write)) for loop in piece.loops)
    return piece._replace(write=address(piece.write) + shift, loops=loops)
