"""Set a step up to run by the method that is chosen for it."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi import choice, datatypes, reductions
from redist.backends.mpi.link import Group, Handles, Link
from redist.backends.mpi.pieces import CACHE_BYTES, Array, copy
from redist.backends.mpi.route import Load, Traffic
from redist.backends.mpi.waves import Rings, Waves
from redist.typesys.steps import POINT_TO_POINT, SUMMING

_REDUCTION_BYTES = 6 * CACHE_BYTES  # handed to MPI at a time


class Stage(NamedTuple):
    """A step, ready to run as `run(source, target, scratch)`."""

    run: Callable[[Array, Array, Array], None]
    scratch_bytes: int = 0


def make_stage(
    link: Link, traffic: Traffic, own: Load, method: str | None, room: int, owner: Handles
) -> Stage:
    """Collectively set up a step that may use `room` bytes. `owner` gets its MPI handles."""
    figures = array("q", own)
    link.collective("Allreduce", MPI.IN_PLACE, figures, MPI.MAX)
    load, step = Load(*figures), traffic.step
    if not load.peers:
        return _local(traffic)
    chosen = choice.method(method, step, load, room, link)
    if chosen == "datatypes" and step.kind not in SUMMING:
        fits = load.message_bytes <= datatypes.MAX_MESSAGE_BYTES
        collective = fits and step.kind not in POINT_TO_POINT
        group = link.group(traffic.group, step.group_size, owner) if collective else None
        return Stage(datatypes.Datatypes(link, traffic.route(), group, owner))
    if chosen == "datatypes" and step.dtype in reductions.DTYPES:
        return _reduction(link, traffic, link.group(traffic.group, step.group_size, owner), room)
    if chosen in ("shared", "direct"):
        rings = choice.rings(chosen, step, load, room)
        if link.reserve_shared(rings.one_way_bytes):
            return _waves(link, traffic, load, chosen, rings)
    return _waves(link, traffic, load, "packed", choice.rings("packed", step, load, room))


def _local(traffic: Traffic) -> Stage:
    kept = traffic.route().kept

    def run(source: Array, target: Array, scratch: Array) -> None:
        if kept:
            copy(source[kept[0]], target[kept[1]])

    return Stage(run)


def _waves(link: Link, traffic: Traffic, load: Load, method: str, rings: Rings) -> Stage:
    scratch_bytes = 2 * rings.one_way_bytes if load.far or method == "packed" else 0
    scratch_bytes += rings.slot_bytes if method == "direct" else 0
    if traffic.step.kind != "all_reduce":
        route = traffic.route(in_turns=load.peers > rings.lanes)
        adds = traffic.step.kind == "reduce_scatter"
        return Stage(Waves(link, route, rings, method, adds=adds), scratch_bytes)
    scatter_route, gather_route = traffic.all_reduce_routes()
    scatter = Waves(link, scatter_route, rings, method, adds=True)
    gather = Waves(link, gather_route, rings, method, adds=False)

    def run(source: Array, target: Array, scratch: Array) -> None:
        scatter(source, target, scratch)
        gather(target, target, scratch)

    return Stage(run, scratch_bytes)


def _reduction(link: Link, traffic: Traffic, group: Group | None, room: int) -> Stage:
    if group is None:
        return Stage(lambda source, target, scratch: None)
    step = traffic.step
    room = min(room // 4, _REDUCTION_BYTES)  # MPI takes a few times as much again
    if step.kind == "all_reduce":
        piece_bytes = max(room, step.dtype.itemsize)
        return Stage(reductions.AllReduce(link, group, piece_bytes), piece_bytes)
    piece_bytes = max(room // step.group_size, step.dtype.itemsize)
    run = reductions.ReduceScatter(link, group, traffic.route(), piece_bytes)
    return Stage(run, piece_bytes * step.group_size)
