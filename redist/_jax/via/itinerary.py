"""The way of each piece of an eager call, and which of them go together. It compiles nothing.

A piece's origins are arguments of its program, and a program has at most one piece of each kind.
So however many layers a model has, it needs the programs of one.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jax.core import ShapedArray

from redist._jax import across, arguments, eager, groups, outputs, placed
from redist._jax.arguments import Leaf
from redist._jax.request import Request
from redist._jax.via import routes
from redist.backends.jax import compat
from redist.backends.jax.pieces import Origins, PieceRun, Sharded
from redist.synthesis import Options
from redist.typesys.errors import OverBudget
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.moves import PieceMove

_MOST_PIECES = 32  # compile time grows with them
_SMALL_BYTES = 2**16  # such a tile takes less time to move than a program takes to start

Path = Literal["program", "crossing", "host"]


class SourceLeaves(NamedTuple):
    """Of `size` leaves, the places and the descriptions of the arrays."""

    size: int
    leaves: tuple[tuple[int, Leaf], ...]


class ResultLeaf(NamedTuple):
    """A result: its pieces, or the place of the source that it is. Without a leaf, that stays."""

    made: Pieced | int
    leaf: Leaf | None


class Leg(NamedTuple):
    """All about a piece's part that its program depends on. Alone it takes `temp_bytes`."""

    run: PieceRun
    src: Sharded
    dst: Sharded
    path: Path
    temp_bytes: int

    @property
    def shared_bytes(self) -> int:
        """What it takes among others. Their messages to other devices exist apart and joined."""
        return self.temp_bytes * (2 if self.path == "crossing" else 1)


class Delivery(NamedTuple):
    source: int | bytes
    origins: Origins
    leg: Leg


class Itinerary(NamedTuple):
    """The changed results, checked and planned.

    Attributes:
        results: each one's leaf and request, by its place after the sources.
        sources: those of the sources that they read.
        room: the temporaries that pieces may take together.
    """

    results: eager.Checked
    sources: eager.Checked
    deliveries: dict[int, list[Delivery]]
    room: int


def unchanged(sources: SourceLeaves, wanted: Sequence[ResultLeaf]) -> tuple[Leaf | None, ...]:
    """The leaves of the results that are whole sources, in their places."""
    return (*[None] * sources.size, *(w.leaf if isinstance(w.made, int) else None for w in wanted))


def routed(
    sources: SourceLeaves, wanted: Sequence[ResultLeaf], options: Options, adds: bool = False
) -> Itinerary:
    routing, described = Itinerary({}, {}, {}, 0), dict(sources.leaves)
    checked = functools.cache(functools.partial(placed.checked, plan=None, options=options))

    def source(i: int | bytes, dst: Sharded) -> tuple[Sharded, Path]:
        if isinstance(i, bytes):
            return dst.constant, "program"
        with arguments.at_leaf(i):
            leaf = described[i]._replace(dst=dst.constant.sharding)
            routing.sources[i] = leaf, checked(leaf)
            return _path(*routing.sources[i])

    parts = defaultdict(list)
    for j, (made, leaf) in enumerate(wanted, sources.size):
        if isinstance(made, int) or leaf is None:
            continue
        with arguments.at_leaf(j):
            routing.results[j] = leaf, (request := checked(leaf))
            routes.check("dst", request.dst, options)
        dst = Sharded(request.result(leaf.aval), request.dst)
        for piece in made.pieces:
            src, path = source(piece.source, dst)
            with arguments.at_leaf(j):
                for move, origins in routes.planned(piece, src, dst, options, _platform(src)):
                    parts[move, src, dst, path].append((j, piece.source, origins))

    budget = options.max_temp_bytes
    room = budget if budget is not None else max((_usual(m, p) for m, _, _, p in parts), default=0)
    needs = [(0, 0, "")]
    for j, each in routing.results.items():
        routing.deliveries[j] = []
        needs.append((outputs.rearranging_bytes(*each), j, outputs.REARRANGING))
    for (move, src, dst, path), found in parts.items():
        limit = min(room, across.MOST_BYTES) if path == "crossing" and budget is None else room
        leg = _leg(move, src, dst, path, limit, adds)
        needs.append((leg.temp_bytes, found[0][0], f"its piece {move.plan.src} -> {move.plan.dst}"))
        for j, i, origins in found:
            routing.deliveries[j].append(Delivery(i, origins, leg))
    least, j, task = max(needs)
    if budget is not None and budget < least:
        with arguments.at_leaf(j):
            raise OverBudget(budget, task, least)
    return routing._replace(room=room)


def _usual(move: PieceMove, path: Path) -> int:
    """With no budget: two tiles; or to other devices, as for a whole leaf, the piece's size."""
    whole = math.prod(move.plan.src.shape) * move.widest.itemsize
    crossing = min(whole, across.MOST_BYTES) * (path == "crossing")
    return max(across.LEAST_BYTES, routes.usual_bytes(move), crossing)


def _path(leaf: Leaf, request: Request) -> tuple[Sharded, Path]:
    """How a source gets to the mesh of a result, on which `request` would replicate it."""
    routes.check("x", request.src, request.options)
    aval = ShapedArray(leaf.aval.shape, leaf.aval.dtype)
    if placed.on_host(leaf, request):
        return Sharded(aval, request.dst), "host"
    across.check_platforms(request)
    stays = request.src.device_set == request.dst.device_set
    return Sharded(aval, request.src), "program" if stays else "crossing"


def _platform(side: Sharded) -> str:
    return str(compat.device_order(side.sharding)[0].platform)


def _leg(move: PieceMove, src: Sharded, dst: Sharded, path: Path, limit: int, adds: bool) -> Leg:
    platform = _platform(dst)
    buffers, spare = routes.in_a_program(move, platform, adds), routes.spare_bytes(dst, platform)
    if path == "crossing":
        move, buffers = routes.between_meshes(move, src, dst)
    run, taken = routes.fitted(move, buffers, limit - spare, adds)
    return Leg(run, src, dst, path, taken + spare)


def _share(leg: Leg, room: int) -> float:
    alone = leg.path == "host" or (leg.path == "crossing" and leg.run.move.plan.schedule.chunk)
    return math.inf if alone else leg.shared_bytes / max(room, 1)


def dealt(routing: Itinerary) -> Iterator[groups.Group]:
    """The results that share a job. Large ones go source by source, so that each can go soon if it
    is donated. Whether it is must not matter here, as processes may differ in that."""
    reads = {j: sources_of(deliveries) for j, deliveries in routing.deliveries.items()}
    uses, kinds = Counter(reads.values()), {}
    for j, deliveries in routing.deliveries.items():
        legs = tuple(delivery.leg for delivery in deliveries)
        large = any(leg.dst.tile_bytes > _SMALL_BYTES for leg in legs)
        route = routing.results[j][1].dst.mesh, reads[j] * large
        kinds[j] = route, reads[j] * (uses[reads[j]] > 1), legs

    def share(kind: tuple[Any, Any, tuple[Leg, ...]]) -> float:
        return sum(_share(leg, routing.room) for leg in kind[2])

    return groups.dealt(kinds, lambda kind: kind[0], share, _MOST_PIECES, 1)


def sources_of(deliveries: Sequence[Delivery]) -> tuple[int, ...]:
    return tuple(sorted({each.source for each in deliveries if isinstance(each.source, int)}))


def batches(routing: Itinerary, group: groups.Group) -> Iterator[list[tuple[int, Delivery]]]:
    """The pieces of these results that each program has."""
    found = [(j, delivery) for j in group for delivery in routing.deliveries[j]]
    legs = {k: delivery.leg for k, (_, delivery) in enumerate(found)}

    def route(leg: Leg) -> Hashable:
        return leg.path, leg.path == "crossing" and leg.src.sharding.mesh

    for batch in groups.dealt(legs, route, lambda leg: _share(leg, routing.room), _MOST_PIECES, 1):
        yield [found[k] for k in batch]
