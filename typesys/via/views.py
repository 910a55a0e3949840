"""Lays a piece on the tiles of its source and of its result.

The piece is cut until each tile holds a range of the trips of each loop. The trips then make up an
array that has a layout at either end, and each of its tiles is a strided view of one of theirs.
A custom layout has no such ranges, and takes `excerpts`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from redist.typesys import limits, subaxes
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints, Mesh
from redist.typesys.partition import Partition
from redist.typesys.strides import row_major
from redist.typesys.subaxes import Number, SubAxes
from redist.typesys.via import excerpts
from redist.typesys.via.arrays import at_most
from redist.typesys.via.pieces import Loop, Piece, clipped, separated_at


class PieceView(NamedTuple):
    """One end of a piece, but for where it starts. So the layers of a stack have the same view.

    Attributes:
        array: the layout of the source or the result. Off JAX, it and `trips` may be custom.
        edges: the first of each run of its dimensions that the view takes as one.
        dims, strides: for each loop, the run that it moves along, and how far.
        trips: the layout of the loops' indices.
        copies: the loops that count copies of an element at this end. One of them travels.
    """

    array: Layout
    edges: Shape
    dims: Shape
    strides: Shape
    trips: Layout
    copies: Shape

    @property
    def runs(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise([*self.edges, len(self.array.shape)]))

    def merged(self, shape: Shape) -> Shape:
        """The shape of a tile, or of the array, as the view takes it."""
        return tuple(math.prod(shape[begin:end]) for begin, end in self.runs)

    def origin(self, address: int) -> Shape:
        """An address as an index of the merged array."""
        return tuple(map(int, np.unravel_index(address, self.merged(self.array.shape))))

    def offsets(self, ids: Ints) -> list[Number]:
        """From the `origin` of a piece to where these devices' parts start in their tiles."""
        if excerpts.is_custom(self.trips):
            return excerpts.offsets(self.trips, ids)
        held, shape = self.array.box(self.array.mesh.positions(ids)), self.array.shape
        found = [-held[begin][0] * math.prod(shape[begin + 1 : end]) for begin, end in self.runs]
        trips = self.trips.box(self.trips.mesh.positions(ids))
        for d, stride, (first, _) in zip(self.dims, self.strides, trips, strict=True):
            if stride:
                found[d] = found[d] + first * stride
        return found

    def counts(self, ids: Ints) -> list[Number]:
        """For each loop, the trips that these devices hold."""
        return [stop - start for start, stop in self.trips.box(self.trips.mesh.positions(ids))]


def fitted(piece: Piece, src: Layout, dst: Layout) -> list[Piece]:
    """`piece` in parts that have views. A view merges dimensions only if that saves parts."""
    splits = [_splits(src), _splits(dst)]
    needed = [(end, split.top) for end in (0, 1) for split in splits[end]]
    units = [(end, unit) for end, each in enumerate((src, dst)) for unit in row_major(each.shape)]
    custom = [(end, each) for end, each in enumerate((src, dst)) if excerpts.is_custom(each)]
    needed += [cut for cut in dict.fromkeys(units) if cut[0] in dict(custom)]
    wished = [cut for cut in dict.fromkeys(units) if cut not in needed and cut[1] > 1]

    def parts(cuts: Sequence[tuple[int, int]]) -> Iterator[Piece]:
        return _aligned(excerpts.unrolled(separated_at([piece], cuts), custom), splits)

    found = list(itertools.islice(parts(needed + wished), 2))
    if len(found) > 1:
        found = at_most(parts(needed), limits.PARTS)
        for cut in wished:
            trial = list(itertools.islice(parts([*needed, cut]), len(found) + 1))
            if len(trial) <= len(found):
                found, needed = trial, [*needed, cut]
    return list(map(_forwards, found))


def of(piece: Piece, src: Layout, dst: Layout) -> tuple[PieceView, PieceView] | None:
    """Both ends of a piece, if it is `fitted`."""
    ends = (piece.reverse, src), (piece, dst)
    deals = [_deals(*end) for end in ends]
    if deals[0] is None or deals[1] is None:
        return None
    # A split along which no loop runs gets a loop of one trip, which tells who holds the piece.
    spare = itertools.count(len(piece.loops))
    numbered = [{next(spare) if d.loop is None else d.loop: d for d in e or ()} for e in deals]
    rank = next(spare)
    source, target = (_view(*end, own, rank) for end, own in zip(ends, numbered, strict=True))
    if any(map(excerpts.is_custom, (src, dst))):  # whose tiles do not tell copies from the rest
        return source._replace(copies=()), target._replace(copies=())
    return source, target


def on_the_way(source: PieceView, target: PieceView) -> tuple[Layout, Layout]:
    """The two layouts of what travels, which has one of each element's copies for each tile.

    Tiles that all want the same element are replicas. In a gradient they hold its addends.
    """
    if excerpts.is_custom(source.trips) or excerpts.is_custom(target.trips):
        return source.trips, target.trips
    shape, layouts = list(source.trips.shape), []
    for view in (source, target):
        for k in view.copies:
            held = np.count_nonzero(view.trips.partitions[k].lengths())
            shape[k] = 1 if held == view.trips.partitions[k].parts else int(held)
    for view in (source, target):
        dims, split, sums = list(view.trips.dims), list(view.trips.partitions), list[SubAxes]()
        for k in {*source.copies, *target.copies}:
            lengths = [int(n > 0) for n in split[k].lengths()]
            if all(lengths):
                sums += [dims[k]] * (view is source)
                dims[k], lengths = (), [shape[k]]
            split[k] = Partition.listed(lengths)
        layouts.append(Layout(view.trips.mesh, shape, dims, unreduced=sum(sums, ()), split=split))
    return layouts[0], layouts[1]


class _Split(NamedTuple):
    """A split dimension with the whole ones after it. It counts in `unit`s up to `top`."""

    unit: int
    top: int
    axes: SubAxes
    bounds: Ints


class _Deal(NamedTuple):
    """How many trips of a loop each tile along `axes` holds, in the order of addresses."""

    loop: int | None
    axes: SubAxes
    lengths: Ints


@functools.lru_cache(maxsize=256)
def _splits(layout: Layout) -> list[_Split]:
    if excerpts.is_custom(layout):
        return []
    found, unit, strides = [], 1, row_major(layout.shape)
    for d in reversed(range(len(layout.shape))):
        if (partition := layout.partitions[d]).parts > 1:
            bounds = partition.start(np.arange(partition.parts + 1)) * (strides[d] // unit)
            found.append(_Split(unit, strides[d] * partition.size, layout.dims[d], bounds))
            unit = found[-1].top
    return found


def _dealt(piece: Piece, split: _Split) -> list[_Deal] | None:
    """The tiles along a split as ranges of the trips of an ascending piece, if they are such."""
    (first, loops), axes, bounds = piece.within(split.unit, split.top), split.axes, split.bounds
    if not loops:
        return [_Deal(None, axes, np.diff(bounds > first).astype(np.int64))]
    deals = []
    while True:
        (k, trips, step), *loops = loops
        outer, inner = axes, SubAxes()
        if len(_residues(first, trips, step, loops, bounds)):
            # Tiles that are shorter than a trip: their major axes deal this loop, as in a reshape.
            tile, reach = int(bounds[1]), sum((n - 1) * stride for _, n, stride in loops)
            even = (np.diff(bounds) == tile).all() and first % step + reach < step
            if not even or step % tile or bounds[-1] % step:
                return None
            outer, inner = subaxes.split(axes, step // tile)
        edges = bounds[:: subaxes.size(inner)]
        deals.append(_Deal(k, outer, np.diff((-((first - edges) // step)).clip(0, trips))))
        if not inner:
            return deals
        first, axes, bounds = first % step, inner, bounds[: subaxes.size(inner) + 1]


def _residues(
    first: int, trips: int, step: int, inner: Sequence[tuple[int, int, int]], bounds: Ints
) -> Ints:
    """How far into a trip of a loop any bounds lie that cut through one."""
    trip, rest = np.divmod(bounds - first, step)
    reach = sum((n - 1) * stride for _, n, stride in inner)
    return np.unique(rest[(trip >= 0) & (trip < trips) & (rest > 0) & (rest <= reach)])


def _aligned(pieces: Iterable[Piece], splits: Sequence[list[_Split]]) -> Iterator[Piece]:
    for piece in pieces:
        seen = [piece.seen_from(end).ascending() for end in (0, 1)]
        crossed = ((e, s) for e in (0, 1) for s in splits[e] if _dealt(seen[e], s) is None)
        for end, split in itertools.islice(crossed, 1):
            yield from _aligned((p.seen_from(end) for p in _along(seen[end], split)), splits)
            break
        else:
            yield piece


def _along(piece: Piece, split: _Split) -> Iterator[Piece]:
    """Its outer loop's trips one by one; or if that gives fewer, each cut where any bound cuts."""
    first, [(k, trips, step), *inner] = piece.within(split.unit, split.top)
    cuts = (first + _residues(first, trips, step, inner, split.bounds)).tolist()
    if trips <= len(cuts):
        yield from (piece.part(k, trip, trip + 1) for trip in range(trips))
        return
    for low, high in itertools.pairwise([first, *cuts, first + step]):
        for part in clipped(piece.part(k, 0, 1), split.unit, split.top, low, high):
            yield part._replace(loops=(piece.loops[k], *part.loops))


def _forwards(piece: Piece) -> Piece:
    """In the result's order, but reading forwards: so only a target's tiles count backwards."""
    piece = piece.ascending()
    for k, loop in enumerate(piece.loops):
        piece = piece.turned(k) if loop.read < 0 else piece
    return piece


def _deals(piece: Piece, layout: Layout) -> list[_Deal] | None:
    if excerpts.is_custom(layout):
        loops = excerpts.loops_along(piece, layout)
        return None if loops is None else [_Deal(k, (), np.array([])) for k in loops]
    ascending, found = piece.ascending(), []
    places = {abs(loop.write): k for k, loop in enumerate(piece.loops)}
    numbers: dict[Any, int] = {k: places[loop.write] for k, loop in enumerate(ascending.loops)}
    for split in _splits(layout):
        if not piece.is_separated(split.top) or (deals := _dealt(ascending, split)) is None:
            return None
        found += [deal._replace(loop=numbers.get(deal.loop)) for deal in deals]
    return found


def _view(piece: Piece, layout: Layout, deals: dict[int, _Deal], rank: int) -> PieceView:
    """The end that `piece` writes."""
    loops, units = [*piece.loops, *[Loop(1, 0, 0)] * rank][:rank], row_major(layout.shape)
    if excerpts.is_custom(layout):
        excerpt = excerpts.of(piece, layout, list(deals), [loop.trips for loop in loops])
        along = tuple(int(step != 0) for step in excerpt.form.steps)
        return PieceView(layout, tuple(range(len(units))), excerpt.form.dims, along, excerpt, ())
    edges = [d for d in range(len(units)) if not d or piece.is_separated(units[d - 1])]
    units = tuple(units[d - 1] for d in [*edges[1:], len(units)][: len(edges)])
    mesh, dims, strides, spec, split = layout.mesh, [], [], [], []
    for k, (trips, _, write) in enumerate(loops):
        dims.append(next((d for d, unit in enumerate(units) if unit <= abs(write)), 0))
        strides.append(write and write // units[dims[-1]])
        _, axes, lengths = deals.get(k, _Deal(k, (), np.array([trips])))
        spec.append(axes)
        split.append(Partition.listed(lengths[:: -1 if write < 0 else 1].tolist()))
        mesh = _mirrored(mesh, axes) if write < 0 and axes else mesh
    trips_layout = Layout(mesh, [loop.trips for loop in loops], spec, split=split)
    copies = tuple(k for k, loop in enumerate(loops) if loop.write and not loop.read)
    return PieceView(layout, tuple(edges), tuple(dims), tuple(strides), trips_layout, copies)


def _mirrored(mesh: Mesh, axes: SubAxes) -> Mesh:
    """The same devices, in the opposite order along `axes`."""
    everyone, others = np.arange(mesh.size), subaxes.complement(axes, mesh.size) or ()
    opposite = subaxes.size(axes) - 1 - subaxes.coordinate(axes, everyone)
    places = subaxes.position([(others, subaxes.coordinate(others, everyone)), (axes, opposite)])
    return Mesh(mesh.shape, mesh.ids[places])
