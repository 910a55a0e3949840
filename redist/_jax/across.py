"""Leaves on their way to another mesh, in groups that share two programs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import groups, shardings
from redist._jax.request import Request
from redist.backends.jax import compat, host_offload, program
from redist.backends.jax.cross_mesh import CrossMesh
from redist.backends.jax.crossing import Crossing
from redist.typesys import RedistError, memory
from redist.typesys.chunks import Buffers

LEAST_BYTES, MOST_BYTES = 2**20, 2**26  # for the temporaries of a group, on each device
_MOST_LEAVES, _MOST_ALIKE = 32, 12  # compile time grows with them

Member = tuple[ShapedArray, Request]


def check(aval: ShapedArray, request: Request) -> None:
    check_platforms(request)
    _crossing(aval, request, MOST_BYTES)


def check_platforms(request: Request) -> None:
    sides = request.src, request.dst
    if not shardings.same_platform(*sides) and not all(s.is_fully_addressable for s in sides):
        raise RedistError(
            "x and dst lie on different platforms and in several processes, and no collective "
            "joins those; move each process's tiles by itself"
        )


def gather(members: dict[int, Member]) -> Iterator[tuple[tuple[int, ...], CrossMesh]]:
    """Each group's places in the tree, and what runs it."""
    return ((group, _runner(crossings)) for group, crossings in grouped(members))


def grouped(members: dict[int, Member]) -> Iterator[tuple[tuple[int, ...], tuple[Crossing, ...]]]:
    """The same with each leaf's crossing. No group needs more than the largest leaf."""
    sizes = (
        a.size * max(a.dtype.itemsize, r.result(a).dtype.itemsize) for a, r in members.values()
    )
    room = min(max(LEAST_BYTES, *sizes), MOST_BYTES)

    def share(member: Member) -> float:
        budget = member[1].budget
        return _crossing(*member, room)[1] / max(room if budget is None else min(room, budget), 1)

    def route(member: Member) -> Hashable:
        return member[1].src.mesh, member[1].dst.mesh

    for group in groups.dealt(members, route, share, _MOST_LEAVES, _MOST_ALIKE):
        yield group, tuple(_crossing(*members[place], room)[0] for place in group)


@program.cached
def _crossing(aval: ShapedArray, request: Request, room: int) -> tuple[Crossing, float]:
    """With the bytes that it takes in a group: its result, and its messages apart and joined."""
    buffers = buffers_of(aval, request)._replace(good_bytes=room)
    plan = request.fitted_plan(aval, request.platform, buffers, "on other devices")
    taken = 2 * buffers.temp_bytes(plan.steps, plan.schedule) + request.tile_bytes(aval)[1]
    crossing = Crossing(plan, aval, request.result(aval), request.src, request.dst)
    return crossing, math.inf if plan.schedule.chunk else taken


def buffers_of(aval: ShapedArray, request: Request) -> Buffers:
    itemsizes = aval.dtype.itemsize, request.result(aval).dtype.itemsize
    return buffers_between(request.src, request.dst, itemsizes)


def buffers_between(src: NamedSharding, dst: NamedSharding, itemsizes: tuple[int, int]) -> Buffers:
    devices = compat.device_order(src) + compat.device_order(dst)
    return memory.across_meshes(
        itemsizes,
        far=len(shardings.processes(devices)) > 1,
        offloaded=any(map(host_offload.in_host_memory, (src, dst))),
        on_cpu=all(device.platform == "cpu" for device in devices),
    )


@program.cached
def _runner(group: tuple[Crossing, ...]) -> CrossMesh:
    return CrossMesh(group)
