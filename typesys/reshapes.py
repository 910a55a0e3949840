"""Reshapes and transposes of split dimensions, as boxes between flat tiles.

A chain of them is a few of `via`'s pieces. Here those are cut wherever a tile of either end begins.
So a box has one sender and one receiver, whether or not any layout describes them all.

A transpose at an end of the chain can instead be left to the tiles there, which then count their
elements in another order than they hold them. That saves the pieces that it would cut.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from redist.typesys import limits, subaxes
from redist.typesys.errors import RedistError
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints, places
from redist.typesys.strides import row_major
from redist.typesys.subaxes import SubAxes
from redist.typesys.via.arrays import Pieced, at_most
from redist.typesys.via.pieces import Piece, clipped, separated_at

_COUNTED = 2**11  # pieces, over all devices, that one price looks at
_LONGEST_WINDOW = 1024
_WORTH_TURNING = 8  # times fewer pieces repay the divisions that each address then takes


class Transpose(NamedTuple):
    """A link of a chain, on the array as `shape`. The reshapes between links go without saying."""

    shape: Shape
    permutation: tuple[int, ...]

    @property
    def inverse(self) -> Transpose:
        order = self.permutation
        return Transpose(tuple(self.shape[d] for d in order), tuple(np.argsort(order).tolist()))

    def of(self, layout: Layout) -> Layout:
        """That in which each device has its tile transposed."""
        return Layout(layout.mesh, self.inverse.shape, [layout.dims[d] for d in self.permutation])


Transposes = tuple[Transpose, ...]
Digits = tuple[tuple[int, int], ...]  # of a count, from the least: how many values, and a stride


class Boxes(NamedTuple):
    """Nests of the same loops, in the order of their messages. The last loop is contiguous.

    Attributes:
        message, counts: for each box, its message, and the trips of each loop.
        starts, steps: in both flat tiles, where each box starts, and how far each loop leads.
        turned: as in `Reshape`.
        window: the elements that the last loop counts at a time.
    """

    message: Ints
    counts: Ints
    starts: Ints
    steps: Ints
    turned: tuple[Digits, Digits]
    window: int = 1

    @property
    def size(self) -> Ints:
        return np.asarray(self.counts.prod(axis=1))

    @property
    def lengths(self) -> Ints:
        """The windows of each message."""
        return np.bincount(self.message, self.size).astype(np.int64)

    @property
    def depth(self) -> int:
        """The steps of a binary search among a message's boxes."""
        return int(places(self.message).max()).bit_length()

    def reach(self, windows: int) -> int:
        """The `depth` among the boxes of so many windows in a row, once the first is known."""
        ends = np.cumsum(self.size)
        further = np.searchsorted(ends, ends + windows - 1) - np.arange(len(ends))
        return min(int(further.max()).bit_length(), self.depth)

    def in_windows(self, longest: int) -> list[Boxes]:
        """The runs of the last loop as windows, and any ends of them as single elements."""
        lengths, outer = self.counts[:, -1], self.counts[:, :-1]
        widths = np.arange(1, np.clip(longest, 1, _LONGEST_WINDOW) + 1)
        for digits, starts, steps in zip(self.turned, self.starts, self.steps, strict=True):
            for size, stride in digits[:1]:  # no window may carry into the next
                grain = np.gcd.reduce([size if stride == 1 else 1, *starts, *steps[:-1]])
                widths = widths[grain % widths == 0]
        length, runs = np.unique([lengths, outer.prod(axis=1)], axis=1)
        left = (length % widths[:, None] * runs).max(axis=1) / self.size.max()
        # The ends take collectives of their own, and every message is padded to the most of them.
        window = int(widths[np.argmax(widths * np.select([left == 0, left < 0.02], [16, 1]))])
        whole, rest = np.divmod(lengths, window)
        windows = self._replace(counts=np.column_stack([outer, whole]), window=window)
        after = self.starts + whole * window
        ends = self._replace(counts=np.column_stack([outer, rest]), starts=after)
        return [boxes for boxes in (windows, ends) if boxes.size.any()]


class _Stripes(NamedTuple):
    """`axes` deal out each `top` addresses of one `end`, `length` to a tile."""

    end: int
    top: int
    length: int
    axes: SubAxes


class Reshape(NamedTuple):
    """Between two layouts on one mesh. The `pieces` are separated at the top of each split.

    Attributes:
        turned: for each end whose layout is a transpose of the given one, the digits that lead from
            a place in its flat tile to that in the given tile.
    """

    src: Layout
    dst: Layout
    pieces: tuple[Piece, ...]
    turned: tuple[Digits, Digits]

    @classmethod
    def of(cls, src: Layout, chain: Transposes, dst: Layout) -> Reshape | None:
        """None if the chain falls into too many pieces."""
        old, first, rest = _turned(src, chain)
        new, last, back = _turned(dst, tuple(link.inverse for link in reversed(rest)))
        few = _pieces(old, rest[: len(back)], new, limits.PIECES) if first or last else ()
        most = min(_WORTH_TURNING * len(few) or limits.PIECES, limits.PIECES)
        if pieces := _pieces(src, chain, dst, most):
            return cls(src, dst, pieces, ((), ()))
        return cls(old, new, few, (first, last)) if few else None

    def most_missing(self) -> int:
        """The most elements that a device lacks. With many pieces, a few devices stand for all."""
        wanted, splits = self.dst.held.shapes.prod(axis=1), _splits(self.src, self.dst)
        step = min(-(-len(self.pieces) * len(wanted) // _COUNTED), len(wanted))
        return max(
            int(wanted[position]) - sum(box.size for box in _cut(self.pieces, splits, position))
            for position in range((step - 1) // 2, len(wanted), step)
        )

    def messages(self) -> tuple[Ints, Ints, Boxes]:
        """Each one's source tile, by its first position, and its receiver; and their boxes."""
        # A cut inside a loop's trip leaves ragged ends, unless a cleaner one came there first.
        largest, splits = [max(self.pieces, key=lambda p: p.size)], _splits(self.src, self.dst)
        order = sorted(splits, key=lambda s: len(_cut(largest, [s])) / subaxes.size(s.axes))
        boxes = _cut(self.pieces, order)
        trips = [{(read, write): n for n, read, write in box.loops} for box in boxes]
        loops = sorted({(1, 1)}.union(*trips), reverse=True)
        counts = np.array([[each.get(loop, 1) for loop in loops] for each in trips])
        ends, addresses = (self.src, self.dst), [(box.read, box.write) for box in boxes]
        tiles, starts = np.stack([*map(_located, ends, np.transpose(addresses))], 1)
        _, steps = np.stack([*map(_located, ends, np.transpose(loops))], 1)
        box, receiver = self.dst.held.holders(tiles[1])
        keys = [*tiles[:, box], receiver]
        (tile, _, receiver), message = np.unique(keys, axis=1, return_inverse=True)
        box = box[np.argsort(message, kind="stable")]
        found = Boxes(np.sort(message), counts[box], starts[:, box], steps, self.turned)
        return tile, receiver, found


@functools.lru_cache(maxsize=256)
def _splits(*ends: Layout) -> list[_Stripes]:
    return [
        _Stripes(end, layout.shape[d] * unit, layout.tile_shape[d] * unit, layout.dims[d])
        for end, layout in enumerate(ends)
        for d, unit in enumerate(row_major(layout.shape))
        if layout.dims[d]
    ]


def _turned(layout: Layout, chain: Transposes) -> tuple[Layout, Digits, Transposes]:
    """After the first link, if that transposes the array as it is; and the links that are left."""
    if not chain or chain[0].shape != layout.shape:
        return layout, (), chain
    tile, strides = layout.tile_shape, row_major(layout.tile_shape)
    digits = tuple((tile[d], strides[d]) for d in reversed(chain[0].permutation))
    return chain[0].of(layout), digits, chain[1:]


def _pieces(src: Layout, chain: Transposes, dst: Layout, most: int) -> tuple[Piece, ...]:
    cuts = ((split.end, split.top) for split in _splits(src, dst))
    return _separated(math.prod(src.shape), chain, tuple(cuts), most)


@functools.lru_cache(maxsize=64)
def _separated(
    size: int, chain: Transposes, cuts: tuple[tuple[int, int], ...], most: int
) -> tuple[Piece, ...]:
    """The chain's pieces, or none if they are too many."""
    array = Pieced.whole(0, (size,), np.dtype(bool))
    try:
        for link in chain:
            array = array.reshaped(link.shape).transposed(link.permutation)
        return tuple(at_most(separated_at(array.pieces, cuts), most))
    except RedistError:
        return ()


def _cut(
    pieces: Iterable[Piece], splits: list[_Stripes], position: int | None = None
) -> list[Piece]:
    """The boxes between all tiles, or between the two at one `position`."""
    for split in splits:
        pieces = _in_tiles(pieces, split, position)
    return list(pieces)


def _in_tiles(pieces: Iterable[Piece], split: _Stripes, position: int | None) -> Iterator[Piece]:
    end, top, length, axes = split
    own = [] if position is None else [subaxes.coordinate(axes, position)]
    for piece in (each.seen_from(end).ascending() for each in pieces):
        first, loops = piece.within(1, top)
        last = first + sum((trips - 1) * step for _, trips, step in loops)
        for tile in own or range(first // length, last // length + 1):
            parts = clipped(piece, 1, top, tile * length, (tile + 1) * length)
            yield from (part.seen_from(end) for part in parts)


def _located(layout: Layout, addresses: Ints) -> tuple[Ints, Ints]:
    """The first position that holds each of these elements, and its place in that flat tile."""
    tile = np.array(layout.tile_shape)[:, None]
    tiles, index = np.divmod(np.unravel_index(addresses, layout.shape), tile)
    position = subaxes.position(zip(layout.dims, tiles, strict=True)) + 0 * addresses
    return position, np.ravel_multi_index(index, layout.tile_shape)
