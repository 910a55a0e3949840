"""Storage as a layout: any process may read any box of it, at a price for each run of bytes.

A *slab* is a box of whole chunks, or of few runs, that is read or written at once. A piece has its
store at one `end`: 0 if it reads it, and 1 if it writes it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from redist.typesys import limits, strides, subaxes
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Mesh
from redist.typesys.shifts import Run
from redist.typesys.via.arrays import Pieced, at_most
from redist.typesys.via.pieces import Piece, separated_at

Ranges = tuple[range, ...]  # a box, which unlike slices can be a key

_SEEK_BYTES = 2**16  # as many could be read in the time that it takes to begin a read


def whole(shape: Sequence[int]) -> Ranges:
    return tuple(map(range, shape))


def extent(box: Ranges) -> Shape:
    return tuple(map(len, box))


def index(box: Ranges) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in box)


class Storage(NamedTuple):
    """An array of rank 1 at least. Without `chunks`, it lies in row-major order."""

    shape: Shape
    itemsize: int
    chunks: Shape | None = None

    @property
    def grain(self) -> Shape:
        return tuple(map(min, self.chunks or (1,) * len(self.shape), self.shape))

    def nbytes(self, extent: Sequence[int]) -> int:
        return math.prod(extent) * self.itemsize

    def price(self, extent: Shape) -> int:
        runs = 1 if self.chunks else math.prod(extent) // strides.run_length(extent, self.shape)
        return self.nbytes(extent) + runs * _SEEK_BYTES

    def widened(self, box: Ranges) -> Ranges:
        """To whole chunks; or else to whole rows, where that is quicker than to skip."""
        if self.chunks:
            dims = zip(box, self.chunks, self.shape, strict=True)
            return tuple(range(r.start // n * n, min(-(-r.stop // n) * n, s)) for r, n, s in dims)
        wider = (box[:d] + whole(self.shape[d:]) for d in range(len(box), 0, -1))
        return min(wider, key=lambda each: self.price(extent(each)))

    def slab(self, extent: Shape, most: int) -> Shape:
        """That of the fewest equal slabs of `most` bytes, or of one chunk, that cover `extent`."""
        slab = list(extent)
        for d, grain in enumerate(self.grain):
            slab[d] = min(grain, extent[d])
            if room := most // self.nbytes(slab):
                grains = -(-extent[d] // grain)
                slab[d] = min(-(-grains // -(-grains // room)) * grain, extent[d])
                break
        return tuple(slab)

    def slabs(self, box: Ranges, most: int) -> Iterator[Ranges]:
        slab = self.slab(extent(box), most)
        for start in strides.grid([r[::n] for r, n in zip(box, slab, strict=True)]):
            yield _from(start, slab, box)


def _from(start: Iterable[int], extent: Iterable[int], within: Ranges) -> Ranges:
    dims = zip(start, extent, within, strict=True)
    return tuple(range(at, min(at + n, r.stop)) for at, n, r in dims)


def seen(pieces: Iterable[Piece], shape: Shape, end: int) -> Pieced:
    """The array at one `end` of pieces, whose shape can then be changed under them."""
    return Pieced(shape, np.dtype(bool), tuple(p.seen_from(end).merged() for p in pieces))


def unseen(array: Pieced, end: int) -> tuple[Piece, ...]:
    return tuple(piece.seen_from(end).merged() for piece in array.pieces)


@functools.lru_cache(maxsize=2**12)
def cropped(piece: Piece, shape: Shape, box: Ranges, end: int) -> tuple[Piece, ...]:
    """Its parts in a `box` of the array at one `end`, which takes the place of that array."""
    array = seen([piece], shape, end)
    for d, (kept, size) in enumerate(zip(box, shape, strict=True)):
        if len(kept) < size:
            array = array.shifted(d, Run(len(kept), kept.start), len(kept))
    return unseen(array, end)


def bounds(piece: Piece, shape: Shape, end: int) -> Ranges:
    """The least box around it, in the array at one `end`."""
    return _bounds(piece.seen_from(end)._replace(read=0, chain=()), shape)


@functools.lru_cache(maxsize=2**12)
def _bounds(piece: Piece, shape: Shape) -> Ranges:
    parts = separated_at([piece.ascending()], [(1, unit) for unit in strides.row_major(shape)])
    return hull(
        tuple(range(at, at + 1 + sum((n - 1) * s for _, n, s in loops)) for at, loops in dims)
        for dims in (part.by_dimension(shape) for part in at_most(parts, limits.PIECES))
    )


def hull(boxes: Iterable[Ranges]) -> Ranges:
    dims = zip(*boxes, strict=True)
    return tuple(range(min(r.start for r in each), max(r.stop for r in each)) for each in dims)


def meet(a: Ranges, b: Ranges) -> bool:
    return all(r.start < s.stop and s.start < r.stop for r, s in zip(a, b, strict=True))


class Rounds(NamedTuple):
    """A `box` of a store, dealt to a `grid` of readers or writers, who take a slab each in a round.

    The slabs of a round lie side by side in a *staged* array, which has an even layout.

    Attributes:
        tile: what each has of the box in all rounds, which so are alike for any mesh layout. If it
            is one slab, the grid moves on over the box instead.
        padded: a slab in the staged array, where its reader's `devices` split it `along` one
            dimension.
        readers: all, of whom those after the grid's hold only padding.
    """

    storage: Storage
    box: Ranges
    grid: Shape
    tile: Shape
    slab: Shape
    padded: Shape
    along: int
    devices: int
    readers: int

    @classmethod
    def of(
        cls, storage: Storage, box: Ranges, most: int, active: int, readers: int, devices: int = 1
    ) -> Rounds:
        """With slabs of `most` bytes, for `active` of the `readers` at most."""
        grid, tile = (1,) * len(box), extent(box)
        for prime in sorted(subaxes.primes(readers), reverse=True):
            if math.prod(grid) * prime <= active and storage.nbytes(tile) > min(_SEEK_BYTES, most):
                grids = [(*grid[:d], n * prime, *grid[d + 1 :]) for d, n in enumerate(grid)]
                tried = [(each, _tile(storage, box, each)) for each in grids]
                grid, tile = min([(grid, tile), *tried], key=lambda t: storage.price(t[1]))
        room = most
        while True:
            slab = storage.slab(tile, room)
            padding = [-n % devices / n for n in slab]
            along = 0 if padding[0] <= 1 / 8 else padding.index(min(padding))
            padded = tuple(n + -n % devices * (d == along) for d, n in enumerate(slab))
            if storage.nbytes(padded) <= most or not room:
                return cls(storage, box, grid, tile, slab, padded, along, devices, readers)
            room = room * most // storage.nbytes(padded)

    def adjoining(self) -> Rounds:
        """With one box in each round. A piece then keeps its loops, as custom layouts need."""
        return self._replace(tile=self.slab)

    def layout(self, ids: Sequence[int]) -> Layout:
        """That of the staged array, on the devices of one reader after another."""
        idle, rank = self.readers // math.prod(self.grid), len(self.grid)
        axes = {"idle": idle, **{f"slabs{d}": n for d, n in enumerate(self.grid)}}
        spec: Any = [[f"slabs{d}"] + ["own"] * (d == self.along) for d in range(rank)]
        spec[0].insert(0, "idle")
        return Layout(Mesh(axes | {"own": self.devices}, ids), self.shape, spec)

    @property
    def shape(self) -> Shape:
        """That of the staged array."""
        first, *rest = (count * n for count, n in zip(self.grid, self.padded, strict=True))
        return (first * self.readers // math.prod(self.grid), *rest)

    @property
    def nbytes(self) -> int:
        """Those of a reader's part of it."""
        return self.storage.nbytes(self.padded)

    def rounds(self) -> Iterator[Ranges]:
        """Each one as the first reader's slab, which may reach past the box."""
        dims = zip(self.box, self.grid, self.tile, self.slab, strict=True)
        starts = [r[:: g * n] if t == n else r[:t:n] for r, g, t, n in dims]
        for start in strides.grid(starts):
            ends = zip(start, self.box, self.tile, self.slab, strict=True)
            yield tuple(range(at, at + min(n, t - (at - r.start) % t)) for at, r, t, n in ends)

    def own(self, first: Ranges, reader: int) -> Ranges | None:
        """A reader's slab in a round, if it has one."""
        if reader >= math.prod(self.grid):
            return None
        places = zip(first, np.unravel_index(reader, self.grid), self.tile, strict=True)
        box = _from((r.start + int(k) * t for r, k, t in places), extent(first), self.box)
        return box if all(box) else None

    def reach(self, first: Ranges) -> Ranges:
        """A box around all slabs of a round."""
        dims = zip(first, self.grid, self.tile, strict=True)
        return tuple(range(r.start, r.stop + (count - 1) * tile) for r, count, tile in dims)

    def staged(
        self, first: Ranges, pieces: Iterable[Piece], end: int, fill: bytes | None = None
    ) -> tuple[Piece, ...]:
        """Their parts in a round, with the staged array for the store. With a constant to `fill`
        its padding, also the pieces of that."""
        array = seen(pieces, self.storage.shape, end)

        def resized(d: int, size: int, skipped: int = 0) -> Pieced:
            more = size + skipped - array.shape[d]
            if fill and more > 0:
                return array.padded(d, -skipped, more, 0, fill)
            kept = Run(size - max(more, 0), skipped)
            return array.shifted(d, kept, size) if more or skipped else array

        for d, (kept, count, tile) in enumerate(zip(first, self.grid, self.tile, strict=True)):
            outer, inner = array.shape[:d], array.shape[d + 1 :]
            start = kept.start - (kept.start - self.box[d].start) % tile  # of the first tile
            array = resized(d, min(self.box[d].stop - start, count * tile), start)
            array = resized(d, count * tile).reshaped((*outer, count, tile, *inner))
            array = resized(d + 1, len(kept), kept.start - start)
            array = resized(d + 1, self.padded[d])
            array = array.reshaped((*outer, count * self.padded[d], *inner))
        return unseen(resized(0, self.shape[0]), end)


def _tile(storage: Storage, box: Ranges, grid: Shape) -> Shape:
    dims = zip(extent(box), storage.grain, grid, strict=True)
    return tuple(min(-(-size // (grain * count)) * grain, size) for size, grain, count in dims)
