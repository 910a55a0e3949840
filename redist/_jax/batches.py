"""Leaves on their way to another mesh, sorted into batches that share two programs.

Leaves that recur, as a model's layers do, are dealt out evenly, so that their batches are alike.
Each kind of batch uses up some kind of leaf, so there are no more kinds of batch than of leaf.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from jax.core import ShapedArray

from redist._jax import agreement, shardings
from redist._jax.request import Request
from redist.backends.jax import compat, program
from redist.backends.jax.cross_mesh import CrossMesh
from redist.backends.jax.crossing import Crossing
from redist.typesys import RedistError, memory
from redist.typesys.chunks import Buffers

_LEAST_BYTES, _MOST_BYTES = 2**20, 2**26  # for the temporaries of a batch, on each device
_MOST_LEAVES = 32  # compile time grows with them

Member = tuple[ShapedArray, Request]


def check(aval: ShapedArray, request: Request) -> None:
    sides = request.src, request.dst
    if not shardings.same_platform(*sides) and not all(s.is_fully_addressable for s in sides):
        raise RedistError(
            "x and dst lie on different platforms and in several processes, and no collective "
            "joins those; move each process's tiles by itself"
        )
    _crossing(aval, request, _MOST_BYTES)


def gather(members: dict[int, Member]) -> Iterator[tuple[tuple[int, ...], CrossMesh]]:
    """Each batch's places in the tree, and what runs it. None needs more than the largest leaf."""
    sizes = (
        a.size * max(a.dtype.itemsize, r.result(a).dtype.itemsize) for a, r in members.values()
    )
    room = min(max(_LEAST_BYTES, *sizes), _MOST_BYTES)
    ways: defaultdict[object, defaultdict[Member, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for place, (aval, request) in members.items():
        ways[request.src.mesh, request.dst.mesh][aval, request].append(place)
    for alike in ways.values():
        limit = min([room, *(r.budget for _, r in alike if r.budget is not None)])
        weighed = {member: _crossing(*member, room) for member in alike}
        for batch in _dealt(
            alike, {member: each[1] / max(limit, 1) for member, each in weighed.items()}
        ):
            yield batch, _runner(tuple(weighed[members[place]][0] for place in batch))


@program.cached
def _crossing(aval: ShapedArray, request: Request, room: int) -> tuple[Crossing, float]:
    """With the bytes that it takes in a batch: its result, and its messages apart and joined."""
    buffers = _buffers(aval, request)._replace(good_bytes=room)
    plan = request.fitted_plan(aval, request.platform, buffers, "on other devices")
    taken = 2 * buffers.temp_bytes(plan.steps, plan.schedule) + request.tile_bytes(aval)[1]
    crossing = Crossing(plan, aval, request.result(aval), request.src, request.dst)
    return crossing, math.inf if plan.schedule.chunk else taken


def _buffers(aval: ShapedArray, request: Request) -> Buffers:
    devices = compat.device_order(request.src) + compat.device_order(request.dst)
    return memory.across_meshes(
        (aval.dtype.itemsize, request.result(aval).dtype.itemsize),
        far=len({device.process_index for device in devices}) > 1,
        offloaded=request.host_kind is not None,
    )


def _dealt(alike: dict[Member, list[int]], share: dict[Member, float]) -> Iterator[tuple[int, ...]]:
    """Batches of leaves, each of which takes its `share` of a batch's memory."""
    waiting = {member: list(alike[member]) for member in sorted(alike, key=lambda m: -share[m])}
    while waiting:
        # The kind that recurs with the most bytes takes the fewest equal turns that leave room
        # for all that recur as often. The others fill what room is left.
        lead = max(waiting, key=lambda m: (len(waiting[m]) - 1) * min(share[m], 1))
        count = len(waiting[lead])
        for turns in (n for n in range(1, count + 1) if count % n == 0):
            slots = {member: len(places) // turns for member, places in waiting.items()}
            if _fits({m: n for m, n in slots.items() if len(waiting[m]) >= count}, share):
                break
        batch = {lead: slots.pop(lead)}
        for member, n in slots.items():
            if n and _fits(batch | {member: n}, share):
                batch[member] = n
        for _ in range(turns):
            yield tuple(waiting[member].pop(0) for member, n in batch.items() for _ in range(n))
        waiting = {member: places for member, places in waiting.items() if places}


def _fits(slots: dict[Member, int], share: dict[Member, float]) -> bool:
    taken = sum(share[member] * n for member, n in slots.items() if n)
    return sum(slots.values()) <= _MOST_LEAVES and taken <= 1


@program.cached
def _runner(batch: tuple[Crossing, ...]) -> CrossMesh:
    devices = compat.device_order(batch[0].src) + compat.device_order(batch[0].dst)
    agreement.check([crossing.plan for crossing in batch], devices)
    return CrossMesh(batch)
