"""Choose how each step runs. Every choice rests on figures that all ranks share."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi import datatypes, reductions
from redist.backends.mpi.link import Group, Handles, Link
from redist.backends.mpi.memory import DIRECTORY
from redist.backends.mpi.pieces import CACHE_BYTES, Array, copy
from redist.backends.mpi.route import Load, Traffic
from redist.backends.mpi.streams import DEPTH, Rings, Streams
from redist.typesys.errors import RedistError
from redist.typesys.steps import POINT_TO_POINT, SUMMING, Step

METHODS = ("datatypes", "packed", "shared")

# Round figures, in seconds, from the table of methods in docs/performance/mpi.md: what Python
# spends on a stream, and what MPI spends on a datatype beyond the time that a stream would copy.
_STREAM, _STREAM_PIECE = 40e-6, 12e-6
_DATATYPE_BYTE = 0.15e-9
_DATATYPE_RUN = 8e-9 if MPI.get_vendor()[0] == "Open MPI" else 150e-9

_MAX_LANES = 8
_RING_BYTES = 6 * CACHE_BYTES  # all of a rank's outgoing slots
_MIN_SLOT_BYTES = 64 * 1024  # rather fewer messages at a time than smaller pieces


class Stage(NamedTuple):
    """A step, ready to run as `run(source, target, scratch)`."""

    run: Callable[[Array, Array, Array], None]
    scratch_bytes: int = 0


def make_stage(
    link: Link, traffic: Traffic, method: str | None, room: int, owner: Handles
) -> Stage:
    """Collectively set up a step that may use `room` bytes. `owner` gets its MPI handles."""
    figures = array("q", traffic.load(link.hosts))
    link.collective("Allreduce", MPI.IN_PLACE, figures, MPI.MAX)
    load, step = Load(*figures), traffic.step
    if not load.peers:
        return _local(traffic)
    chosen = _method(method, load, step, room)
    if chosen == "datatypes" and step.kind not in SUMMING:
        fits = load.message_bytes <= datatypes.MAX_MESSAGE_BYTES
        collective = fits and step.kind not in POINT_TO_POINT
        group = link.group(traffic.group, step.group_size, owner) if collective else None
        return Stage(datatypes.Datatypes(link, traffic.route(), group, owner))
    if chosen == "datatypes" and reductions.can_sum(step.dtype):
        return _reduction(link, traffic, link.group(traffic.group, step.group_size, owner), room)
    if chosen == "shared" and load.near:
        rings = _rings(load, step.dtype.itemsize, room // 3 if load.far else _shared_room(room))
        if link.reserve_shared(rings.one_way_bytes):
            return _streams(link, traffic, load, rings, shared=True)
        if method:
            raise RedistError(
                f"the plan's method is 'shared', but {DIRECTORY} has no room for "
                f"{rings.one_way_bytes} bytes a rank; the method 'packed' needs none"
            )
    return _streams(link, traffic, load, _rings(load, step.dtype.itemsize, room // 2), shared=False)


def _method(asked: str | None, load: Load, step: Step, room: int) -> str:
    if room <= min(load.message_bytes // 64, 4096):
        return "datatypes"  # the plan's bound leaves nothing to stage in
    if asked is not None:
        return asked
    if load.runs <= 1 and step.kind not in SUMMING:
        return "datatypes"  # MPI copies a contiguous message only once
    pieces = load.message_bytes / _rings(load, step.dtype.itemsize, _shared_room(room)).slot_bytes
    by_datatypes = load.runs * _DATATYPE_RUN + load.message_bytes * _DATATYPE_BYTE
    return "datatypes" if by_datatypes < _STREAM + pieces * _STREAM_PIECE else "shared"


def _shared_room(room: int) -> int:
    """Only a sender has slots in shared memory, but its peers' show in its resident set too."""
    return room * 2 // 3


def _rings(load: Load, itemsize: int, room: int) -> Rings:
    """As many lanes as there are peers, and slots as large as is useful, within `room` one way."""
    room = min(room, _RING_BYTES)
    wanted = min(max(load.message_bytes, itemsize), CACHE_BYTES)
    lanes = max(1, min(load.peers, _MAX_LANES, room // (DEPTH * min(wanted, _MIN_SLOT_BYTES))))
    slot_bytes = min(-(-wanted // 64), room // (DEPTH * lanes) // 64) * 64  # whole cache lines
    return Rings(lanes, max(slot_bytes, itemsize))


def _local(traffic: Traffic) -> Stage:
    kept = traffic.route().kept

    def run(source: Array, target: Array, scratch: Array) -> None:
        if kept:
            copy(source[kept[0]], target[kept[1]])

    return Stage(run)


def _streams(link: Link, traffic: Traffic, load: Load, rings: Rings, *, shared: bool) -> Stage:
    scratch_bytes = 2 * rings.one_way_bytes if load.far or not shared else 0
    if traffic.step.kind != "all_reduce":
        route = traffic.route(in_turns=load.peers > rings.lanes)
        adds = traffic.step.kind == "reduce_scatter"
        return Stage(Streams(link, route, rings, shared=shared, adds=adds), scratch_bytes)
    scatter_route, gather_route = traffic.all_reduce_routes()
    scatter = Streams(link, scatter_route, rings, shared=shared, adds=True)
    gather = Streams(link, gather_route, rings, shared=shared, adds=False)

    def run(source: Array, target: Array, scratch: Array) -> None:
        scatter(source, target, scratch)
        gather(target, target, scratch)

    return Stage(run, scratch_bytes)


def _reduction(link: Link, traffic: Traffic, group: Group | None, room: int) -> Stage:
    if group is None:
        return Stage(lambda source, target, scratch: None)
    step = traffic.step
    room = min(room // 4, _RING_BYTES)  # MPI takes a few times as much again
    if step.kind == "all_reduce":
        piece_bytes = max(room, step.dtype.itemsize)
        return Stage(reductions.AllReduce(link, group, piece_bytes), piece_bytes)
    piece_bytes = max(room // step.group_size, step.dtype.itemsize)
    run = reductions.ReduceScatter(link, group, traffic.route(), piece_bytes)
    return Stage(run, piece_bytes * step.group_size)
