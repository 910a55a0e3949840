"""The forms of custom layouts: their checked arguments, and the tilings that those describe.

A form has two tilings. `held` is what a tile gets as a target, and `read` what it gives as a
source: no ghost cell, and no index twice. A halo also has its `interior` and its `faces`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np

from redist.typesys import limits, strided
from redist.typesys.custom import slices
from redist.typesys.errors import RedistError, integer, sequence, show
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints, Mesh, device_id
from redist.typesys.strided import SlicePair, SlicePairs, StridedSlice
from redist.typesys.tiling import Dimension, Region, Tiling

_SHOWN_TILES = 8


class _Fields:
    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the tilings out, with their caches."""
        return {field.name: getattr(self, field.name) for field in fields(cast(Any, self))}


@dataclass(frozen=True)
class ListedTiles(_Fields):
    shape: Shape
    mesh: Mesh
    regions: tuple[Region, ...]  # at each position

    @classmethod
    def of(cls, shape: Shape, tiles: Any) -> ListedTiles:
        if not isinstance(tiles, Mapping) or not tiles:
            raise RedistError(
                "tiles must map each device to its index, as in {0: (slice(0, 4),), 1: "
                f"(slice(4, 8),)}}, got {show(tiles)}"
            )
        limits.check(len(tiles), limits.LISTED_DEVICES, "the number of listed tiles")
        regions, count = {}, 0
        for device, index in tiles.items():
            try:
                entries = slices.entries(index, len(shape))
                count += sum(map(len, entries))
                limits.check(count, limits.SLICES, "with it the number of slices")
                regions[device_id(device)] = tuple(map(slices.to_pairs, entries, shape))
            except RedistError as error:
                raise RedistError(f"tiles[{show(device)}] = {show(index)}: {error}") from None
        limits.check(max(map(_elements, regions.values())), limits.ELEMENTS, "the size of a tile")
        parts = {part for region in regions.values() for part in enumerate(region)}
        limits.check(
            sum(len(part) for _, part in parts), limits.SLICE_PAIRS, "the number of strided slices"
        )
        mesh = Mesh({"rank": len(tiles)}, sorted(map(device_id, tiles)))
        return cls(shape, mesh, tuple(regions[device] for device in mesh.order))

    @cached_property
    def held(self) -> Tiling:
        return self._tiling(lambda part: part)

    @cached_property
    def read(self) -> Tiling:
        return self._tiling(strided.distinct)

    def _tiling(self, change: Callable[[SlicePairs], SlicePairs]) -> Tiling:
        dims = []
        for column in zip(*self.regions, strict=True):
            numbers = {part: number for number, part in enumerate(dict.fromkeys(column))}
            part = np.array([numbers[each] for each in column])
            dims.append(Dimension.listed(part, list(map(change, numbers))))
        return Tiling(self.mesh, tuple(dims), exact=False)

    def __str__(self) -> str:
        return f"{list(self.shape)}{{listed}}"

    def __repr__(self) -> str:
        tiles = [
            f"{device}: {slices.to_index(region, self.shape)}"
            for device, region in zip(self.mesh.order[:_SHOWN_TILES], self.regions, strict=False)
        ]
        if len(self.regions) > _SHOWN_TILES or max(map(len, tiles)) > 200:
            # Ranks compare layouts by this text.
            digest = hashlib.blake2b(repr((self.mesh, self.regions)).encode(), digest_size=8)
            return f"<CustomLayout {self} on {self.mesh}, digest {digest.hexdigest()}>"
        return f"CustomLayout({self.shape}, {{{', '.join(tiles)}}})"


def _elements(region: Region) -> int:
    return math.prod(strided.size(part) or 1 for part in region)


@dataclass(frozen=True)
class BlockCyclic(_Fields):
    shape: Shape
    blocks: Shape
    grid: Shape
    first: Shape
    order: str
    mesh: Mesh

    @classmethod
    def of(
        cls, shape: Shape, blocks: Any, grid: Any, first: Any, order: Any, ranks: Any
    ) -> BlockCyclic:
        rank = len(shape)
        sizes = _integers(blocks, "blocks", rank, 1)
        if rank != 1:  # a lone number would pass for that of all devices
            grid = sequence(grid, "grid", "(2, 3)")
        counts = _integers(grid, "grid", rank, 1)
        limits.check(max(sizes, default=0), limits.ELEMENTS, "the size of a block")
        limits.check(math.prod(counts), limits.DEVICES, "the number of devices in the grid")
        corner = (0,) * rank if first is None else _integers(first, "first", rank, 0)
        if any(place >= count for place, count in zip(corner, counts, strict=True)):
            raise RedistError(f"first is {show(corner)}, which is no place in a grid of {counts}")
        try:
            mesh = Mesh({"rank": math.prod(counts)}, ranks)
        except RedistError as error:
            raise RedistError(f"ranks is {show(ranks)}, for a grid of {counts}: {error}") from None
        return cls(shape, sizes, counts, corner, checked_order(order), mesh)

    @property
    def ranks(self) -> Sequence[int] | None:
        return None if isinstance(self.mesh.order, range) else self.mesh.order

    @cached_property
    def held(self) -> Tiling:
        dims = []
        for d, (size, count) in enumerate(zip(self.shape, self.grid, strict=True)):
            inner = math.prod(self.grid[d + 1 :] if self.order == "C" else self.grid[:d])
            # Parts are numbered from the one with the first block.
            part = (np.arange(self.mesh.size) // inner - self.first[d]) % count
            parts, block = np.arange(count), min(self.blocks[d], size) if count > 1 else size
            block = max(block, 1)
            whole, rest = divmod(size, block)
            runs, last = (whole - parts + count - 1) // count, rest * (parts == whole % count)
            start = np.minimum(np.minimum(parts, whole + 1) * block, size)
            stride = block * count if whole > count else 0
            blocks = parts, start, block, runs, stride, 0, block
            short = parts, size - rest, last, 1, 0, runs * block, 0
            dims.append(Dimension(part, runs * block + last, blocks, short))
        return Tiling(self.mesh, tuple(dims), exact=True)

    @property
    def read(self) -> Tiling:
        return self.held

    def __str__(self) -> str:
        words = [f"blocks of {_times(self.blocks)} cyclic on {_times(self.grid)}"]
        words += [f"from {self.first}"] * any(self.first) + ["by columns"] * (self.order == "F")
        return f"{list(self.shape)}{{{' '.join(words)}}}"

    def __repr__(self) -> str:
        return (
            f"CustomLayout.block_cyclic({self.shape}, {self.blocks}, {self.grid}, "
            f"first={self.first}, order={self.order!r}{f', ranks={self.ranks}' * bool(self.ranks)})"
        )


@dataclass(frozen=True)
class Haloed(_Fields):
    inner: Layout | ListedTiles | BlockCyclic
    widths: tuple[tuple[int, int], ...]  # before and after
    periodic: tuple[bool, ...]
    corners: bool
    clip: tuple[bool, ...]

    @classmethod
    def of(
        cls, inner: Layout | Form, widths: Any, periodic: Any, corners: Any, clip: Any
    ) -> Haloed:
        """A flag that makes no difference takes its default, so that equal halos are equal."""
        if isinstance(inner, Haloed) or (isinstance(inner, Layout) and inner.sums):
            has = "ghost cells already" if isinstance(inner, Haloed) else "partial sums"
            raise RedistError(f"layout {inner} has {has}; give with_halo one that has none")
        if not isinstance(corners, bool | np.bool):
            raise RedistError(f"corners must be True or False, got {show(corners)}")
        rank = len(inner.shape)
        given = _each(widths, "widths", rank, "(2, 3)")
        sides = tuple(_sides(width, f"widths[{d}]") for d, width in enumerate(given))
        wraps = _flags(periodic, "periodic", rank)
        dims = zip(_flags(clip, "clip", rank), sides, wraps, strict=True)
        clipped = tuple(flag and any(width) and not ring for flag, width, ring in dims)
        halo = cls(inner, sides, wraps, bool(corners) or sum(map(any, sides)) < 2, clipped)
        padded = [n + sum(width) for n, width in zip(inner.shape, sides, strict=True)]
        limits.check(math.prod(n or 1 for n in padded), limits.ELEMENTS, "the size with ghosts")
        for d, dim in enumerate(halo.inner.held.dims):
            limits.check(halo._turns(d), limits.WRAPS, "the number of times that a halo wraps")
            if any(sides[d]) and dim.starts is None:
                raise RedistError(
                    f"widths[{d}] is {show(given[d])}, but a tile of {inner} is not one plain "
                    f"slice of dimension {d}, so it has no two edges; give that a width of 0"
                )
        return halo

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `with_halo` after the layout, in their shortest form."""
        widths = tuple(pair[0] if pair[0] == pair[1] else pair for pair in self.widths)
        rare: dict[str, Any] = {} if self.corners else {"corners": False}
        rare |= {"clip": self.clip} if any(self.clip) else {}
        return {"widths": widths, "periodic": self.periodic, **rare}

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    @property
    def mesh(self) -> Mesh:
        return self.inner.mesh

    def start(self, device: int, d: int) -> int:
        """Where a tile begins in a dimension with ghost cells. Even an empty one has its place."""
        dim = self.inner.held.dims[d]
        return int(cast(Ints, dim.starts)[dim.part[self.mesh.position(device)]])

    def inside(self, device: int) -> tuple[slice, ...]:
        """The index of the interior in a device's tile."""
        box, position = [], self.mesh.position(device)
        for d, dim in enumerate(self.inner.held.dims):
            before, length = (int(n[dim.part[position]]) for n in (self._sides(d)[0], dim.lengths))
            box.append(slice(before, before + length))
        return tuple(box)

    def _turns(self, d: int) -> int:
        """How often the ghost cells on one side go round the dimension."""
        size = self.shape[d]
        return -(-max(self.widths[d]) // size) if self.periodic[d] and size else 0

    def _sides(self, d: int) -> Ints:
        """How many ghost cells each part of a dimension has before it, and after it."""
        dim = self.inner.held.dims[d]
        sides = np.outer(self.widths[d], np.ones_like(dim.lengths))
        if not self.clip[d] or dim.starts is None:
            return sides
        return np.asarray(np.minimum(sides, [dim.starts, self.shape[d] - dim.starts - dim.lengths]))

    def _padded(self, d: int, *, interior: bool) -> Dimension:
        """The ghost cells of a dimension that are elements, with or without what lies between."""
        dim, size, (before, after) = self.inner.held.dims[d], self.shape[d], self._sides(d)
        if not any(self.widths[d]) or dim.starts is None:
            return dim
        lengths, rows = before + dim.lengths + after, []
        for begin, end in [(0, lengths)] if interior else [(0, before), (lengths - after, lengths)]:
            for turn in range(-self._turns(d), self._turns(d) + 1):
                low = dim.starts - before - turn * size
                start, stop = (low + begin).clip(0, size), (low + end).clip(0, size)
                rows.append((np.arange(len(low)), start, stop - start, 1, 0, start - low, 0))
        return Dimension(dim.part, lengths, *rows)

    def _shifted(self, inner: Tiling) -> Tiling:
        dims = []
        for d, dim in enumerate(inner.dims):
            (before, after), (part, *source, at, step) = self._sides(d), dim.table.T
            lengths = before + dim.lengths + after
            dims.append(Dimension(dim.part, lengths, (part, *source, at + before[part], step)))
        return Tiling(self.mesh, tuple(dims), inner.exact)

    @cached_property
    def held(self) -> Tiling:
        """With the corners, even if no move fills them."""
        dims = tuple(self._padded(d, interior=True) for d in range(len(self.shape)))
        return Tiling(self.mesh, dims, exact=False)

    @cached_property
    def read(self) -> Tiling:
        return self._shifted(self.inner.read)

    @cached_property
    def interior(self) -> Tiling:
        return self._shifted(self.inner.held)

    @cached_property
    def faces(self) -> tuple[Tiling, ...]:
        """The ghost cells of each dimension. A corner is in the first that it sticks out of."""
        inner, outer = self.interior.dims, (self.held if self.corners else self.interior).dims
        return tuple(
            Tiling(self.mesh, (*inner[:d], self._padded(d, interior=False), *outer[d + 1 :]), False)
            for d, width in enumerate(self.widths)
            if any(width)
        )

    def __str__(self) -> str:
        sides = (str(a) if a == b else f"({a},{b})" for a, b in self.widths)
        words = [f"halo {'x'.join(sides)}"] + ["star"] * (not self.corners)
        for name, flags in ("periodic", self.periodic), ("clipped", self.clip):
            dims = ",".join(str(d) for d, flag in enumerate(flags) if flag)
            words += [name if all(flags) else f"{name} in {dims}"] * any(flags)
        return f"{self.inner}{{{' '.join(words)}}}"

    def __repr__(self) -> str:
        words = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"CustomLayout.with_halo({self.inner!r}, {words.removeprefix('widths=')})"


@dataclass(frozen=True)
class Excerpt(_Fields):
    """Evenly spaced indices of `inner`, as an array of their own: the trips of a piece of `via`.

    Its dimension k has the indices `starts[k] + i * steps[k]` of dimension `dims[k]`, or with a
    step of 0 is whole on every device. A tile is the least box of the inner tile that holds its
    elements, so it may have gaps.
    """

    inner: Form
    shape: Shape
    dims: Shape
    starts: Shape
    steps: Shape

    @property
    def mesh(self) -> Mesh:
        return self.inner.mesh

    @cached_property
    def corners(self) -> list[Ints]:
        """For each dimension, where the tile at each position begins in the inner one."""
        return [self._through(self.inner.held, k)[1] for k in range(len(self.shape))]

    @cached_property
    def held(self) -> Tiling:
        dims = tuple(self._through(self.inner.held, k)[0] for k in range(len(self.shape)))
        return Tiling(self.mesh, dims, self.inner.held.exact)

    @cached_property
    def read(self) -> Tiling:
        dims = tuple(self._through(self.inner.read, k)[0] for k in range(len(self.shape)))
        return Tiling(self.mesh, dims, self.inner.read.exact)

    def _through(self, tiling: Tiling, k: int) -> tuple[Dimension, Ints]:
        size, d, step = self.shape[k], self.dims[k], self.steps[k]
        if not step:
            part = np.zeros(self.mesh.size, np.int64)
            return Dimension(part, np.array([size]), (0, 0, size, 1, 0, 0, 0)), part
        return _seen(tiling.dims[d], self.inner.held.dims[d], size, self.starts[k], step)

    def __str__(self) -> str:
        return f"{list(self.shape)}{{from {list(self.starts)} of {self.inner}}}"


@lru_cache(maxsize=256)
def _seen(
    dim: Dimension, held: Dimension, size: int, start: int, step: int
) -> tuple[Dimension, Ints]:
    """`size` indices of `dim`, and where each position's begin in its tile, which has `held`."""
    pair = SlicePair(StridedSlice(start, 1, size, step), StridedSlice(0, 1, size, 1))
    if step == 1 or size == 1:
        pair = SlicePair(StridedSlice(start, size), StridedSlice(0, size))
    excerpt = (strided.reverse(pair) if step < 0 else pair,)
    rows, bounds = [], []
    for part in range(len(dim.lengths)):
        spans = (each.target for each in strided.common(excerpt, held.pairs(part)))
        edges = [(s.start, s.stop, s.start + s.length, s.stop - s.length) for s in spans]
        bounds.append((low := min(map(min, edges), default=0), max(map(max, edges), default=0)))
        rows.append((part, 0, 0, 1, 0, 0, 0))
        if pairs := strided.common(excerpt, dim.pairs(part)):
            ascending = (strided.reverse(p) if p.source.stride < 0 else p for p in pairs)
            rows[-1:] = [(part, *old, new.start - low, new.stride) for old, new in ascending]
    lows, highs = np.array(bounds).T
    return Dimension(dim.part, highs - lows, list(np.array(rows).T)), lows[dim.part]


Form = ListedTiles | BlockCyclic | Haloed  # those that users make, and that files hold


def checked_order(order: object) -> str:
    if not isinstance(order, str) or order not in ("C", "F"):
        raise RedistError(f"order must be 'C' (row-major) or 'F' (column-major), got {show(order)}")
    return order


def _each(value: Any, name: str, rank: int, example: str) -> tuple[Any, ...]:
    """One entry for each dimension, from as many or from a single one."""
    if isinstance(value, int | np.integer | np.bool):
        return (value,) * rank
    entries = sequence(value, name, example)
    if len(entries) != rank:
        raise RedistError(f"{name} is {show(value)}; give one entry for each of {rank} dimensions")
    return entries


def _integers(value: Any, name: str, rank: int, least: int) -> Shape:
    entries = _each(value, name, rank, "(2, 3)")
    return tuple(integer(n, f"{name}[{d}]", least) for d, n in enumerate(entries))


def _sides(width: Any, name: str) -> tuple[int, int]:
    listed = isinstance(width, tuple | list) or np.ndim(width)
    if len(sides := width if listed else (width, width)) != 2:
        raise RedistError(f"{name} is {show(width)}; give one width, or (before, after)")
    return integer(sides[0], name, 0), integer(sides[1], name, 0)


def _flags(value: Any, name: str, rank: int) -> tuple[bool, ...]:
    """0 and 1 pass, as in the periods of an MPI Cartesian communicator."""
    flags = _each(value, f"{name}, unless True or False,", rank, "(True, False)")
    if not all(isinstance(flag, int | np.integer | np.bool) and flag in (0, 1) for flag in flags):
        raise RedistError(f"{name} must be True or False, or one each, got {show(value)}")
    return tuple(map(bool, flags))


def _times(numbers: Shape) -> str:
    return "x".join(map(str, numbers))
