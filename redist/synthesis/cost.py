"""The cost model: the seconds that a plan takes on a machine."""

import numpy as np

from redist.synthesis import cpu_tuning
from redist.synthesis.topology import Link, Machine
from redist.typesys import Plan, Step, chunks, dtypes, indexing, memory, subaxes
from redist.typesys.chunks import Chunks
from redist.typesys.mesh import Ints
from redist.typesys.steps import POINT_TO_POINT
from redist.typesys.transfers import Transfers

# The cost of a byte, in local copies from memory to memory, as measured on a CPU.
_CLEARED = 0.6  # a result is filled before messages are written into it
_HALF_CACHED = 0.7  # from memory into a temporary in cache, or back
_CACHED = 0.3
_FRESH = 1.1  # into a large temporary


def seconds(plan: Plan, machine: Machine) -> float:
    """Latency for every round of every chunk, the bytes on each link, and the local copies."""
    if not plan.steps or not plan.dst.tile_size:
        return 0.0
    copied = _copies(plan, machine.preset.scratch_bytes) * plan.dtype.itemsize
    if machine.preset.xla_cpu:
        copied += cpu_tuning.memory_penalty(plan)
    total = copied / machine.preset.copy_bytes_per_second
    for step in plan.steps:
        loads = _loads(step, machine)
        latency = max((link.latency_seconds for link in loads), default=0.0)
        total += _waits(plan, step) * latency
        total += sum(load / link.bytes_per_second for link, load in loads.items())
    return total


def _waits(plan: Plan, step: Step) -> int:
    chunk = chunks.message_chunk(step, plan.schedule, plan.steps)
    return step.rounds * (Chunks.of((step,), chunk) if chunk else plan.chunks).count


def _copies(plan: Plan, cache_bytes: int | None) -> float:
    """The elements that a device writes, weighted by where they come from and go to."""
    steps, schedule = plan.steps, plan.schedule
    scratch_bytes = memory.temp_bytes(steps, schedule._replace(recast=False))
    cached = cache_bytes is not None and scratch_bytes <= 1.25 * cache_bytes
    if chunks.lone_exchange(steps):
        return _exchange_copies(steps[0], cached)
    total, buffers = 0.0, []
    for step in steps:
        if step.kind == "exchange":
            total += _exchange_copies(step, cached or schedule.piece is not None)
        else:
            buffers += memory.copies(step)
    edge, inner = (_HALF_CACHED, _CACHED) if cached else (1.0, _FRESH)
    if schedule.chunk is None:
        return total + inner * sum(buffers[:-1]) + edge * sum(buffers[-1:])
    taken = min(plan.src.tile_size, steps[0].after.tile_size)
    return total + edge * taken + inner * sum(buffers) + (_CLEARED + edge) * plan.dst.tile_size


def _exchange_copies(step: Step, cached: bool) -> float:
    """Each block that travels is packed, sent and unpacked; each that stays is copied once."""
    tile, sent = step.after.tile_size, step.most_received
    trip = 2 * _HALF_CACHED + _CACHED if cached else 2 * _FRESH + 1
    return _CLEARED * tile + trip * sent + (tile - sent)


def _loads(step: Step, machine: Machine) -> dict[Link, float]:
    """For each kind of link, the most bytes that any device sends or receives over it."""
    if not step.traffic_bytes:
        return {}
    before, after = step.before, step.after
    if machine.uniform:  # with fewer senders than receivers, the senders are the busiest
        return {machine.slowest: step.traffic_bytes * max(after.mesh.size / before.mesh.size, 1)}
    if step.kind in POINT_TO_POINT:
        table = Transfers.of(step)
        sender, receiver = table.sender, table.receiver
        size = table.extent.prod(axis=1) * (dtypes.bits(step.dtype) / 8)
    else:  # all members of a collective fare alike, so one of them stands for all
        sender = before.mesh.ids[indexing.member(step, 0, np.arange(step.group_size))]
        receiver = np.full_like(sender, sender[0])
        size = np.full(len(sender), step.traffic_bytes / (len(sender) - 1))
    there, here = before.mesh.positions(sender), before.mesh.positions(receiver)
    loads: dict[Link, float] = {}
    waiting = sender != receiver
    for link in dict.fromkeys(link for _, link in machine.links):
        number = [axis for axis, its in machine.links if its == link]
        crossing = waiting & (
            (subaxes.coordinate(number, there) != subaxes.coordinate(number, here))
            | (here < 0)
            | (there < 0)
        )
        if crossing.any():
            loads[link] = max(_busiest(end[crossing], size[crossing]) for end in (sender, receiver))
        waiting &= ~crossing
    return loads


def _busiest(devices: Ints, sizes: np.typing.NDArray[np.floating]) -> float:
    return float(np.bincount(np.unique(devices, return_inverse=True)[1], sizes).max())
