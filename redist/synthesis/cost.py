"""The cost model: the seconds that a plan takes on a machine."""

import numpy as np

from redist.synthesis.topology import Link, Machine
from redist.typesys import Plan, Step, chunks, dtypes, routes, scratch
from redist.typesys import factors as digits
from redist.typesys.mesh import Ints
from redist.typesys.messages import messages
from redist.typesys.steps import POINT_TO_POINT


def seconds(plan: Plan, machine: Machine) -> float:
    """Latency for every round of every chunk, the bytes on each link, and the local copies."""
    if not plan.steps:
        return 0.0
    chunk = plan.schedule.chunk
    repeats = chunks.count(chunks.cell_shape(plan.steps), chunk) if chunk else 1
    total = scratch.copied_bytes(plan.steps, plan.schedule) / machine.preset.copy_bytes_per_second
    for step in plan.steps:
        loads = _loads(step, machine)
        latency = max((link.latency_seconds for link in loads), default=0.0)
        total += repeats * step.rounds * latency
        total += sum(load / link.bytes_per_second for link, load in loads.items())
    return total


def _loads(step: Step, machine: Machine) -> dict[Link, float]:
    """For each kind of link, the most bytes that any device sends or receives over it."""
    if not step.traffic_bytes:
        return {}
    before, after = step.before, step.after
    if machine.uniform:  # with fewer senders than receivers, the senders are the busiest
        return {machine.slowest: step.traffic_bytes * max(after.mesh.size / before.mesh.size, 1)}
    if step.kind in POINT_TO_POINT:
        table = messages(step)
        sender, receiver = table.sender, table.receiver
        size = table.extent.prod(axis=1) * (dtypes.bits(step.dtype) / 8)
    else:  # all members of a collective fare alike, so one of them stands for all
        sender = before.mesh.ids[routes.member(step, 0, np.arange(step.group_size))]
        receiver = np.full_like(sender, sender[0])
        size = np.full(len(sender), step.traffic_bytes / (len(sender) - 1))
    there, here = before.mesh.positions(sender), before.mesh.positions(receiver)
    loads: dict[Link, float] = {}
    waiting = sender != receiver
    for link in dict.fromkeys(link for _, link in machine.links):
        number = [factor for factor, its in machine.links if its == link]
        crossing = waiting & (
            (digits.value(number, there) != digits.value(number, here)) | (here < 0) | (there < 0)
        )
        if crossing.any():
            loads[link] = max(_busiest(end[crossing], size[crossing]) for end in (sender, receiver))
        waiting &= ~crossing
    return loads


def _busiest(devices: Ints, sizes: np.typing.NDArray[np.floating]) -> float:
    return float(np.bincount(np.unique(devices, return_inverse=True)[1], sizes).max())
