"""The cost model: the seconds that a plan takes on a machine."""

import numpy as np

from redist.synthesis.platforms import cpu
from redist.synthesis.topology import Bridge, Link, Machine, Preset
from redist.typesys import Plan, Step, chunks, dtypes, indexing, memory, subaxes
from redist.typesys.chunks import Chunks
from redist.typesys.mesh import Ints
from redist.typesys.steps import POINT_TO_POINT, SUMMING
from redist.typesys.transfers import Transfers

_MOST_MESSAGES = 2**14  # a larger exchange is not listed, but taken to join all devices alike


def seconds(plan: Plan, machine: Machine) -> float:
    """Latency for every round of every chunk, the bytes on each link, and the local copies."""
    if not plan.steps or not plan.dst.tile_size:
        return 0.0
    total = copied_bytes(plan, machine.preset) / machine.preset.copy_bytes_per_second
    for step in plan.steps:
        loads = _loads(step, machine)
        if machine.torus and machine.preset.link in loads:
            loads[machine.preset.link] *= machine.torus.hops(
                *_messages(step)[:2], in_ring=_in_ring(step)
            )
        latency = max((link.latency_seconds for link in loads), default=0.0)
        total += _waits(plan, step) * latency
        total += sum(load / link.bytes_per_second for link, load in loads.items())
    return total


def copied_bytes(plan: Plan, preset: Preset) -> float:
    """What a device writes outside its collectives. On a CPU, weighted by how slowly."""
    steps, itemsize = plan.steps, plan.dtype.itemsize
    match preset.kind:
        case "cpu":
            return cpu.copied_bytes(plan, preset.scratch_bytes)
        case "accelerator":
            filled = memory.filled(steps, chunked=plan.schedule.chunk is not None)
            packed = sum(step.most_received for step in steps if step.kind == "exchange")
            return sum(size for size, by_copy in filled if by_copy) + packed * itemsize
        case "mpi":
            results = (step.after.tile_size for step in (*memory.between_steps(steps), steps[-1]))
            added = (step.most_received for step in steps if step.kind in SUMMING)
            return (sum(results) + sum(added)) * itemsize


def _waits(plan: Plan, step: Step) -> int:
    chunk = chunks.message_chunk(step, plan.schedule, plan.steps)
    return step.rounds * (Chunks.of((step,), chunk) if chunk else plan.chunks).count


def _in_ring(step: Step) -> bool:
    """Whether an accelerator passes the step's messages on from neighbour to neighbour."""
    return step.kind in ("all_gather", *SUMMING)


def _messages(step: Step) -> tuple[Ints, Ints, np.typing.NDArray[np.floating]]:
    """Senders, receivers and bytes: of all messages, or where devices fare alike, of one's."""
    ids = step.before.mesh.ids
    if step.kind not in POINT_TO_POINT:
        sender = ids[indexing.member(step, 0, np.arange(step.group_size))]
        receiver = np.full_like(sender, sender[0])
    elif step.kind == "permute" or step.rounds * step.after.mesh.size <= _MOST_MESSAGES:
        table = Transfers.of(step)
        return table.sender, table.receiver, table.size * (dtypes.bits(step.dtype) / 8)
    else:
        sender, receiver = ids, np.full_like(ids, step.after.mesh.ids[0])
    others = max(int((sender != receiver).sum()), 1)
    return sender, receiver, np.full(len(sender), step.traffic_bytes / others)


def _loads(step: Step, machine: Machine) -> dict[Link, float]:
    """For each kind of link, the most bytes that any device sends or receives over it."""
    if not step.traffic_bytes:
        return {}
    before, after = step.before, step.after
    if (bridge := machine.bridge) and after.mesh == bridge.mesh:
        if before.mesh == bridge.mesh:
            return _loads(step, bridge.target)
        far = _bridged(step, bridge)
        return {machine.preset.link: step.traffic_bytes} | ({bridge.link: far} if far else {})
    if machine.uniform:  # with fewer senders than receivers, the senders are the busiest
        return {machine.slowest: step.traffic_bytes * max(after.mesh.size / before.mesh.size, 1)}
    sender, receiver, size = _messages(step)
    in_ring = machine.preset.kind == "accelerator" and _in_ring(step)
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
        if in_ring and crossing.any() and waiting.any():
            # The members on this side share the work, and pass on what each has received.
            loads[link] /= waiting.sum() + 1
            size = np.where(waiting, size + loads[link], size)
    return loads


def over_slow_links(plan: Plan, bridge: Bridge) -> tuple[float, float]:
    """The bytes on all links as slow as the `bridge`, and on it alone; 0 where latency rules."""
    across = beyond = 0.0
    for step in plan.steps:
        if step.before.mesh == bridge.mesh:
            beyond += _total(step) * (bridge.link in _loads(step, bridge.target))
        elif step.after.mesh == bridge.mesh:
            across += _bridged(step, bridge)
    large = across + beyond > bridge.link.bytes_per_second * bridge.link.latency_seconds
    return (across + beyond, across) if large else (0.0, 0.0)


def _total(step: Step) -> float:
    return float(step.received().sum(dtype=float)) * dtypes.bits(step.dtype) / 8


def _bridged(step: Step, bridge: Bridge) -> float:
    """All that the step between the meshes sends from one host to another."""
    old, new, hosts = step.before.mesh, step.after.mesh, bridge.hosts
    if not hosts or set(hosts[0]).isdisjoint(hosts[1]) or step.rounds * new.size > _MOST_MESSAGES:
        return _total(step)
    sender, receiver, size = _messages(step)
    there, here = map(np.array, hosts)
    return float(size[there[old.positions(sender)] != here[new.positions(receiver)]].sum())


def _busiest(devices: Ints, sizes: np.typing.NDArray[np.floating]) -> float:
    return float(np.bincount(np.unique(devices, return_inverse=True)[1], sizes).max())
