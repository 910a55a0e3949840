"""The checks of a plan for `via=` that lie around the plans of its parts.

They are against `meaning`, for every device at once. A view is affine in the trips of its loops, so
it is right everywhere if its strides are, and its first and its outermost elements.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from redist._verify import meaning
from redist._verify.prover import Refuted
from redist.typesys import AnyLayout, Layout, Mesh, overlaps
from redist.typesys.mesh import Ints
from redist.typesys.subaxes import Number
from redist.typesys.via import footprints
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Piece
from redist.typesys.via.plan import ViaPlan, source_of
from redist.typesys.via.views import PieceView


def check_parts(plan: ViaPlan) -> None:
    """Raise unless every part copies what its loops say, and together they fill every tile once."""
    alike, written = defaultdict(list), defaultdict[int, dict[str, Piece]](dict)
    for k, (result, piece, move) in enumerate(plan.parts):
        ends = source_of(piece, plan.sources, plan.results[result]), plan.results[result]
        alike[move, ends, piece.loops, piece.chain].append((k, piece))
        written[result][str(k)] = piece
    for (move, ends, _, _), pieces in alike.items():
        for k, fault in _faults(move, ends, pieces):
            raise Refuted(f"part {k} is wrong: {fault}")
    for number, (layout, _) in enumerate(plan.results):
        pieces_of = written[number]
        arrays = {name: footprints.of(piece) for name, piece in pieces_of.items()}
        twice = next(([k, k] for k, array in arrays.items() if overlaps.itself(array)), None)
        if pair := twice or (arrays and overlaps.find(arrays, {})):
            both = " and ".join(f"part {k}" for k in sorted({*pair}, key=int))
            raise Refuted(f"result {number} is wrong: an element is written twice, by {both}")
        targets = Counter(plan.parts[int(k)].move.target.trips for k in pieces_of)
        size = _sizes(layout, layout.mesh)
        got = sum(n * _sizes(each, layout.mesh) for each, n in targets.items())
        for at in np.flatnonzero(size != got)[:1]:
            raise Refuted(
                f"result {number} is wrong: device {layout.mesh.order[at]} holds {size[at]} "
                f"elements, and gets {(got + 0 * size)[at]}"
            )


def _faults(
    move: PieceMove, ends: tuple[Typed, Typed], pieces: list[tuple[int, Piece]]
) -> Iterator[tuple[int, str]]:
    """Those of numbered pieces that differ only in where they start."""
    first, piece = pieces[0]
    travels = (ends[0], *move.before)[-1].dtype
    found = move.before + move.after, move.plan.dtype, move.dtypes
    if found != (piece.chain, travels, (ends[0].dtype, ends[1].dtype)):
        yield first, "its move does not cast and compute as its piece does"
    copies = move.target.copies
    if move.source.copies or not {*copies} <= {k for k, n in enumerate(piece.loops) if not n.read}:
        yield first, "its move takes different elements for copies of one"
    if move.plan.src.sums or move.plan.dst.sums:
        yield first, "its plan adds elements"
    for end, name in enumerate(("source", "result")):
        view, layout = (move.source, move.target)[end], ends[end].layout
        seen = [(k, each.seen_from(end)) for k, each in pieces]
        way, shape = (move.plan.src, move.plan.dst)[end], view.trips.shape
        if (view.array, shape) != (layout, piece.shape + (1,) * (len(shape) - len(piece.loops))):
            yield first, f"its view of the {name} is of another array, or has other loops"
        if not view.trips.mesh.same_devices(layout.mesh):
            yield first, f"its view of the {name} is on other devices"
        plain = isinstance(layout, Layout)
        for k, fault in (
            _view_faults(view, seen) if plain else _custom_faults(view, seen, bool(end))
        ):
            yield k, f"its view of the {name} {fault}"
        if not (_travels_as(view, way, copies, bool(end)) if plain else way == view.trips):
            yield first, f"the tiles of its plan are not those of its view of the {name}"


def _view_faults(view: PieceView, pieces: list[tuple[int, Piece]]) -> Iterator[tuple[int, str]]:
    """At the end that the pieces write."""
    (k, piece), layout, trips = pieces[0], view.array, view.trips
    mesh, shape, spare = layout.mesh, layout.shape, len(trips.shape) - len(piece.loops)
    runs = list(itertools.pairwise([*view.edges, len(shape)]))
    if [d for begin, end in runs for d in range(begin, end)] != [*range(len(shape))]:
        yield k, "leaves dimensions out"
    units = np.array([math.prod(shape[end:]) for _, end in runs], np.int64)
    steps = np.array([loop.write for loop in piece.loops] + [0] * spare, np.int64)
    moved = np.zeros((len(runs), len(steps)), np.int64)  # by each loop, along each run
    for loop, (d, stride) in enumerate(zip(view.dims, view.strides, strict=True)):
        moved[d : d + 1, loop] = stride
    if (units @ moved != steps).any():
        yield k, f"has the strides {(units @ moved).tolist()}, not {steps.tolist()}"
    (start, length), (begun, count) = _boxes(layout, mesh), _boxes(trips, mesh)
    if (_rows(view.counts(mesh.ids), mesh) != count).any():
        yield k, "miscounts the trips that a device holds"
    busy = np.flatnonzero(count.all(axis=0))
    if any((length[d, busy] != shape[d]).any() for b, e in runs for d in range(b + 1, e)):
        yield k, "merges a split dimension into the one before"
    offsets, reach = _rows(view.offsets(mesh.ids), mesh), count - 1
    room = _rows([length[begin:end].prod(axis=0) for begin, end in runs], mesh)
    corner = sum(start[d] * math.prod(shape[d + 1 :]) for d in range(len(shape)))
    shift = (corner + units @ offsets - steps @ begun)[busy]
    low, high = ((offsets + part @ reach)[:, busy] for part in (moved.clip(None, 0), moved.clip(0)))
    for k, piece in pieces:
        origin = np.array(view.origin(piece.write), np.int64)
        outside = (origin[:, None] + low < 0) | (origin[:, None] + high >= room[:, busy])
        for at in busy[outside.any(axis=0)][:1]:
            yield k, f"leaves the tile of device {mesh.order[at]}"
        for at in busy[shift + units @ origin != piece.write][:1]:
            yield k, f"starts at the wrong element on device {mesh.order[at]}"


def _custom_faults(
    view: PieceView, pieces: list[tuple[int, Piece]], ghosts: bool
) -> Iterator[tuple[int, str]]:
    """The same for a custom layout, index by index. One loop runs along each dimension."""
    shape, loops = view.array.shape, list(zip(view.dims, view.strides, strict=True))
    if not sorted(d for d, stride in loops if stride) == [*view.edges] == [*range(len(shape))]:
        yield pieces[0][0], "does not have one loop for each dimension"
    for (k, piece), device in itertools.product(pieces, view.array.mesh.order):
        sides, trips = (
            meaning.elements(e, device, ghosts=ghosts) for e in (view.array, view.trips)
        )
        places = [np.flatnonzero(each != meaning.NONE) for each in trips]
        if not all(map(len, places)):
            continue
        starts = np.add(view.origin(piece.write), np.ravel(view.offsets(np.array([device]))))
        steps = itertools.chain((loop.write for loop in piece.loops), itertools.repeat(0))
        excess = []  # of the view's addresses over the piece's, which no trip may change
        for (d, stride), own, trip, step in zip(loops, places, trips, steps, strict=False):
            at = starts[d] + own * stride
            if stride and (
                at.min() < 0 or at.max() >= len(sides[d]) or meaning.NONE in sides[d][at]
            ):
                yield k, f"leaves the tile of device {device}"
            found = sides[d][at] * math.prod(shape[d + 1 :]) if stride else 0
            excess += np.unique(found - trip[own] * step).tolist()
        if (len(excess), sum(excess)) != (len(loops), piece.write):
            yield k, f"has the wrong elements on device {device}"


def _sizes(layout: AnyLayout, mesh: Mesh) -> Ints:
    """The elements that each device of `mesh` must get."""
    if isinstance(layout, Layout):
        return np.asarray(_boxes(layout, mesh)[1].prod(axis=0))
    tiles = (meaning.elements(layout, device, ghosts=True) for device in mesh.order)
    return np.array([math.prod(np.sum(side != meaning.NONE) for side in tile) for tile in tiles])


def _travels_as(view: PieceView, way: Layout, copies: tuple[int, ...], receives: bool) -> bool:
    """Whether each tile of `way` has the view's trips, or of a loop that makes copies, any one."""
    mesh = view.array.mesh
    if not way.mesh.same_devices(mesh) or len(way.shape) != len(view.trips.shape):
        return False
    (begun, count), (start, length) = _boxes(view.trips, mesh), _boxes(way, mesh)
    same = (length == count) & ((start == begun) | (count == 0))
    for k in copies:
        same[k] = length[k] == (count[k] > 0) if receives else length[k] <= count[k]
    return bool(same.all())


@functools.lru_cache(maxsize=16)
def _boxes(layout: Layout, mesh: Mesh) -> tuple[Ints, Ints]:
    """The starts and the lengths in each dimension, with a column for each device of `mesh`."""
    held = meaning.holding(layout, layout.mesh.positions(mesh.ids))
    return _rows(held.start, mesh), _rows(held.length, mesh)


def _rows(numbers: list[Number], mesh: Mesh) -> Ints:
    rows = [np.broadcast_to(each, mesh.size) for each in numbers]
    return np.array(rows, np.int64).reshape(-1, mesh.size)
