"""Tilings: which strided slices of each dimension each device has, whatever the layout's form.

Devices with the same slices in a dimension share a *part* of it, so a grid stores a row of numbers
for each of its rows and columns, and only a part's number for each device.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redist.typesys import limits
from redist.typesys import strided as arithmetic
from redist.typesys.mesh import Ints, Mesh, places
from redist.typesys.strided import SlicePair, SlicePairs, StridedSlice

Region = tuple[SlicePairs, ...]  # the product of some slices of each dimension


def volume(region: Region) -> int:
    return math.prod(map(arithmetic.size, region))


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Each row as often as its count says, and the number of each repetition. Both are messages."""
    limits.check(int(counts.sum()), limits.MESSAGES, "the number of messages in a step")
    row = np.arange(len(counts)).repeat(counts)
    return row, np.arange(len(row)) - (np.cumsum(counts) - counts)[row]


class Overlap(NamedTuple):
    """The indices of one dimension that some pairs of tiles share, as columns of `Transfers`."""

    source: Ints
    target: Ints
    extent: Ints
    strided: NDArray[np.object_] | None = None

    @classmethod
    def listed(cls, shared: Sequence[SlicePairs], rows: Ints | slice = slice(None)) -> "Overlap":
        columns, strided = np.zeros((3, len(shared)), np.int64), np.full(len(shared), None)
        for row, pairs in enumerate(shared):
            for source, target in pairs[:1]:
                columns[:, row] = source.start, target.start, arithmetic.size(pairs)
                strided[row] = pairs if pairs[1:] or source.runs > 1 else None
        return cls(columns[0, rows], columns[1, rows], columns[2, rows], strided[rows])

    def swapped(self) -> "Overlap":
        strided = None if self.strided is None else np.frompyfunc(_swapped, 1, 1)(self.strided)
        return Overlap(self.target, self.source, self.extent, strided)


@functools.lru_cache(maxsize=4096)
def _swapped(pairs: SlicePairs | None) -> SlicePairs | None:
    return pairs and tuple(SlicePair(target, source) for source, target in pairs)


class Dimension:
    """One dimension of a tiling.

    Args:
        part: the part at each position of the mesh.
        lengths: each part's length in a tile. What no slice covers lies past an edge of the array.
        rows: columns with a row for each pair, one at least for each part: the part, the fields of
            its source, and the start and the stride of its target. A pair may be empty.
    """

    def __init__(self, part: Ints, lengths: Ints, *rows: Sequence[ArrayLike]) -> None:
        table = np.concatenate([np.column_stack(np.broadcast_arrays(*each)) for each in rows])
        _, _, length, runs, stride, _, step = table.T  # views, through which each gets one form
        length[runs == 0], runs[runs == 0] = 0, 1
        stride[runs == 1] = step[runs == 1] = 0
        self.part, self.lengths = part, lengths
        self.table: Ints = table[np.argsort(table[:, 0], kind="stable")]
        self._spans = np.asfortranarray(self.table[:, 1:5])
        self._first = np.searchsorted(self.table[:, 0], np.arange(len(lengths) + 1))
        self.pairs = functools.lru_cache(maxsize=1024)(self._pairs)
        self.near = functools.lru_cache(maxsize=256)(self._near)

    @classmethod
    def listed(cls, part: Ints, parts: Sequence[SlicePairs]) -> "Dimension":
        rows = [
            (number, *source, target.start, target.stride)
            for number, each in enumerate(parts)
            for source, target in each
        ]
        return cls(part, np.array(list(map(arithmetic.size, parts))), list(np.array(rows).T))

    def _pairs(self, part: int) -> SlicePairs:
        rows = self.table[self._first[part] : self._first[part + 1]].tolist()
        return tuple(
            SlicePair(
                StridedSlice(start, length, runs, stride), StridedSlice(at, length, runs, step)
            )
            for _, start, length, runs, stride, at, step in rows
            if length
        )

    def _near(self, pairs: SlicePairs) -> NDArray[np.bool]:
        """The positions that have an index of `pairs`, and few others."""
        met = np.zeros(len(self.lengths), bool)
        for pair in pairs:
            met[self.table[arithmetic.may_meet(pair.source, self._spans), 0]] = True
        return met[self.part]

    def overlap(self, parts: Ints, other: "Dimension", others: Ints) -> Overlap:
        """What each of these `parts` shares with one of the `others` of another tiling."""
        if self.bounds is None or other.bounds is None:
            pairs, row = np.unique(parts * len(other.lengths) + others, return_inverse=True)
            ends = zip(*(end.tolist() for end in np.divmod(pairs, len(other.lengths))), strict=True)
            shared = [arithmetic.common(self.pairs(a), other.pairs(b)) for a, b in ends]
            return Overlap.listed(shared, row)
        ours, theirs = self.bounds[:, parts], other.bounds[:, others]
        start, stop = np.maximum(ours[0], theirs[0]), np.minimum(ours[1], theirs[1])
        return Overlap(start + ours[2], start + theirs[2], (stop - start).clip(0))

    @cached_property
    def bounds(self) -> Ints | None:
        """If each part is one plain slice: its start, its stop, and its shift into the tile."""
        _, start, length, runs, _, at, _ = self.table.T
        plain = len(self.table) == len(self.lengths) and (runs == 1).all()
        return np.array([start, start + length, at - start]) if plain else None

    @cached_property
    def starts(self) -> Ints | None:
        """Where each part starts, if its indices follow each other in the array as in the tile."""
        part, start, length, _, stride, at, step = self.table.T
        first = (start - at)[self._first[:-1]]
        plain = ((start - at == first[part]) & (stride == step)) | (length == 0)
        return first if plain.all() else None


@dataclass(frozen=True, eq=False)
class Tiling:
    """The tiles of a layout. With `exact`, those that differ are known to partition the array.

    Equal tiles are `replicas`, of which one stands for all, unless they are listed and to be added.
    """

    mesh: Mesh
    dims: tuple[Dimension, ...]
    exact: bool
    replicas: bool = True

    def region(self, position: int) -> Region:
        return tuple(dim.pairs(int(dim.part[position])) for dim in self.dims)

    def near(self, region: Region) -> Ints:
        """The positions whose tiles meet `region`, and few others."""
        met = np.ones(self.mesh.size, bool)
        for dim, pairs in zip(self.dims, region, strict=True):
            met &= dim.near(pairs)
        return np.flatnonzero(met)

    def meeting(self, positions: Ints, other: "Tiling") -> tuple[Ints, Ints]:
        """Pairs of one of `positions` and one of the `tiles` of `other`: all that meet, and few
        others."""
        bounds = [dim.bounds for dim in self.dims if dim.bounds is not None]
        if other._grid is None or len(bounds) < len(self.dims):
            near = [other.near(self.region(position)) for position in positions.tolist()]
            near = [each[other.first[each] == each] for each in near]
            return positions.repeat(list(map(len, near))), np.concatenate([positions[:0], *near])
        edges, tiles = other._grid
        cell = np.zeros_like(positions)
        for dim, ours, theirs in zip(self.dims, bounds, edges, strict=True):
            start, stop, _ = ours[:, dim.part[positions]]
            low = np.searchsorted(theirs[1], start, side="right")
            row, place = spread((np.searchsorted(theirs[0], stop) - low).clip(0))
            positions, cell = positions[row], cell[row] * theirs.shape[1] + low[row] + place
        return positions, tiles[cell]

    @cached_property
    def _grid(self) -> tuple[list[Ints], Ints] | None:
        """If the tiles are the cells of a grid: each dimension's bounds, and each cell's tile."""
        edges = [dim.bounds[:2] for dim in self.dims if dim.bounds is not None]
        ascending = sum(bool((np.diff(each) >= 0).all()) for each in edges) == len(self.dims)
        cells = math.prod(each.shape[1] for each in edges)
        if not (ascending and self.replicas) or cells != len(self.tiles):
            return None
        parts = [dim.part[self.tiles] for dim in reversed(self.dims)]
        return edges, self.tiles[np.lexsort([self.tiles, *parts])]

    def holders(self, tiles: Ints) -> tuple[Ints, Ints]:
        """Each position that holds one of `tiles`, after the number of that one."""
        row, place = spread(self.copies[tiles])
        order = np.argsort(self.first, kind="stable")
        return row, order[np.searchsorted(self.first[order], tiles)[row] + place]

    @cached_property
    def shapes(self) -> Ints:
        """The shape of the tile at each position."""
        lengths = [dim.lengths[dim.part] for dim in self.dims]
        return np.array(lengths, np.int64).reshape(-1, self.mesh.size).T

    @cached_property
    def first(self) -> Ints:
        """For each position, the first that has the same tile."""
        first = np.arange(self.mesh.size) * (not self.replicas)
        for dim in self.dims:
            keys = first * len(dim.lengths) + dim.part
            _, found, number = np.unique(keys, return_index=True, return_inverse=True)
            first = found[number]
        return first

    @cached_property
    def tiles(self) -> Ints:
        """The distinct tiles, each by the first position that holds it."""
        return np.flatnonzero(self.first == np.arange(self.mesh.size))

    @cached_property
    def copies(self) -> Ints:
        """For each position, how many have the same tile."""
        return np.bincount(self.first)[self.first]

    @cached_property
    def place(self) -> Ints:
        """For each position, how many with the same tile come before it."""
        return places(self.first)
