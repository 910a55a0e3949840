"""The way of each piece of an eager call, and which of them go together. It compiles nothing.

A piece's origins are arguments of its program, and a program has at most one piece of each kind.
So however many layers a model has, it needs the programs of one.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jax.core import ShapedArray

from redist._jax import across, arguments, eager, groups, outputs, placed
from redist._jax.arguments import Leaf
from redist._jax.request import Request
from redist._jax.via import ends, routes
from redist._jax.via.ends import Changed, Sources
from redist.backends.jax import compat
from redist.backends.jax.pieces import Origins, PieceRun, Sharded
from redist.synthesis import Options
from redist.typesys.errors import OverBudget
from redist.typesys.via.moves import PieceMove

_MOST_PIECES = 32  # compile time grows with them
_SMALL_BYTES = 2**16  # such a tile takes less time to move than a program takes to start

Path = Literal["program", "crossing", "host"]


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
    result: int
    origins: Origins
    leg: Leg


Batch = list[Delivery]  # those of one program


class Itinerary(NamedTuple):
    """The changed results, checked and planned.

    Attributes:
        results: each one's leaf and request, by its place.
        sources: those of the sources that they read.
        jobs: the results that share a job, and its programs.
    """

    results: eager.Checked
    sources: ends.Read
    jobs: dict[groups.Group, list[Batch]]


def routed(sources: Sources, changed: Changed, options: Options, adds: bool = False) -> Itinerary:
    requested = functools.cache(functools.partial(placed.checked, plan=None, options=options))
    results, read = ends.checked(sources, changed, requested)
    paths, parts = dict[Any, tuple[Sharded, Path]](), defaultdict(list)
    for key, each in read.items():
        with arguments.at_leaf(key[0]):
            paths[key] = _path(*each)
    for j, (leaf, request) in results.items():
        dst = Sharded(request.result(leaf.aval), request.dst)
        for piece in changed[j][0].pieces:
            src, path = paths.get((piece.source, request.dst.mesh)) or (dst.constant, "program")
            with arguments.at_leaf(j):
                for move, origins in routes.planned(piece, src, dst, options, _platform(src)):
                    parts[move, src, dst, path].append((piece.source, j, origins))

    budget = options.max_temp_bytes
    room = budget if budget is not None else max((_usual(m, p) for m, _, _, p in parts), default=0)
    needs = [(outputs.rearranging_bytes(*results[j]), j, outputs.REARRANGING) for j in results]
    deliveries = {j: list[Delivery]() for j in results}
    for (move, src, dst, path), found in parts.items():
        limit = min(room, across.MOST_BYTES) if path == "crossing" and budget is None else room
        spare = routes.spare_bytes(dst, _platform(dst))
        if budget is not None and path != "host":
            spare += routes.unpacked_bytes(src, _platform(src))
        leg = _leg(move, src, dst, path, limit, spare, adds)
        needs.append((leg.temp_bytes, found[0][1], f"its piece {move.plan.src} -> {move.plan.dst}"))
        for i, j, origins in found:
            deliveries[j].append(Delivery(i, j, origins, leg))
    least, j, task = max(needs, default=(0, 0, ""))
    if budget is not None and budget < least:
        with arguments.at_leaf(j):
            raise OverBudget(budget, task, least)
    jobs = {
        group: _batches([each for j in group for each in deliveries[j]], room)
        for group in _dealt(deliveries, results, room)
    }
    return Itinerary(results, read, jobs)


def _usual(move: PieceMove, path: Path) -> int:
    """With no budget: two tiles; or to other devices, as for a whole leaf, the piece's size."""
    whole = math.prod(move.plan.src.shape) * move.widest.itemsize
    crossing = min(whole, across.MOST_BYTES) * (path == "crossing")
    return max(across.LEAST_BYTES, routes.usual_bytes(move), crossing)


def _path(leaf: Leaf, request: Request) -> tuple[Sharded, Path]:
    """How a source gets to the mesh of a result, on which `request` would replicate it."""
    aval = ShapedArray(leaf.aval.shape, leaf.aval.dtype)
    if placed.on_host(leaf, request):
        return Sharded(aval, request.dst), "host"
    across.check_platforms(request)
    stays = request.src.device_set == request.dst.device_set
    return Sharded(aval, request.src), "program" if stays else "crossing"


def _platform(side: Sharded) -> str:
    return str(compat.device_order(side.sharding)[0].platform)


def _leg(
    move: PieceMove, src: Sharded, dst: Sharded, path: Path, limit: int, spare: int, adds: bool
) -> Leg:
    buffers = routes.in_a_program(move, _platform(dst), adds)
    if path == "crossing":
        move, buffers = routes.between_meshes(move, src, dst)
    run, taken = routes.fitted(move, buffers, limit - spare, adds)
    return Leg(run, src, dst, path, taken + spare)


def _share(leg: Leg, room: int) -> float:
    alone = leg.path == "host" or (leg.path == "crossing" and leg.run.move.plan.schedule.chunk)
    return math.inf if alone else leg.shared_bytes / max(room, 1)


def _dealt(
    deliveries: dict[int, list[Delivery]], results: eager.Checked, room: int
) -> Iterator[groups.Group]:
    """The results that share a job. Large ones go source by source, so that each can go soon if it
    is donated. Whether it is must not matter here, as processes may differ in that."""
    reads = {j: sources_of(own) for j, own in deliveries.items()}
    uses, kinds = Counter(reads.values()), {}
    for j, own in deliveries.items():
        legs = tuple(delivery.leg for delivery in own)
        large = any(leg.dst.tile_bytes > _SMALL_BYTES for leg in legs)
        route = results[j][1].dst.mesh, reads[j] * large
        kinds[j] = route, reads[j] * (uses[reads[j]] > 1), legs

    def share(kind: tuple[Any, Any, tuple[Leg, ...]]) -> float:
        return sum(_share(leg, room) for leg in kind[2])

    return groups.dealt(kinds, lambda kind: kind[0], share, _MOST_PIECES, 1)


def sources_of(deliveries: Iterable[Delivery]) -> tuple[int, ...]:
    return tuple(sorted({each.source for each in deliveries if isinstance(each.source, int)}))


def _batches(deliveries: list[Delivery], room: int) -> list[Batch]:
    def route(leg: Leg) -> Hashable:
        return leg.path, leg.path == "crossing" and leg.src.sharding.mesh

    legs = dict(enumerate(each.leg for each in deliveries))
    batches = groups.dealt(legs, route, lambda leg: _share(leg, room), _MOST_PIECES, 1)
    return [[deliveries[k] for k in batch] for batch in batches]
