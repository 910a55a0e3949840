"""Any step as a table of messages, each a box copied from one device's tile to another's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redist.typesys import factors as digits
from redist.typesys import limits, routes
from redist.typesys.cuts import Cut
from redist.typesys.mesh import Ints
from redist.typesys.steps import POINT_TO_POINT, Step


class Messages(NamedTuple):
    """One row a message, none of them empty. What a device keeps is a message to itself.

    `sender` and `receiver` are device ids. `source` and `target` are where the box starts in their
    tiles; they and `extent` have a column for each dimension. The messages of a summing step that
    land on one box are added.
    """

    sender: Ints
    receiver: Ints
    source: Ints
    target: Ints
    extent: Ints

    def select(self, rows: NDArray[Any]) -> "Messages":
        return Messages(*(column[rows] for column in self))


def messages(step: Step, *, equal_blocks: bool = False) -> Messages:
    """All messages of `step`, at most one for each pair of devices.

    With `equal_blocks`, an exchange is cut finer, so that its boxes have one length in every
    dimension that is even on both sides.
    """
    exchange = step.kind == "exchange"
    table = _exchange(step, equal_blocks) if exchange else _pieces(step, *_everyone(step))
    return table.select(table.extent.prod(axis=1) > 0)


def messages_of(step: Step, device: int) -> Messages:
    """The messages that one device sends or receives. For a collective, only they are computed."""
    if step.kind in POINT_TO_POINT:
        table = messages(step)
        return table.select((table.sender == device) | (table.receiver == device))
    me = step.before.mesh.positions(np.array([device]))
    me = me[me >= 0]
    peers = (
        me
        if step.kind == "slice"
        else routes.member(step, me[:, None], np.arange(step.group_size)).ravel()
    )
    others = peers[peers != me.sum()]
    sender = np.concatenate([peers, np.full_like(others, me.sum())])
    table = _pieces(step, sender, np.concatenate([np.full_like(peers, me.sum()), others]))
    return table.select(table.extent.prod(axis=1) > 0)


def _columns(columns: list[Ints], rows: int) -> Ints:
    return np.stack(columns, axis=1) if columns else np.zeros((rows, 0), np.int64)


def _everyone(step: Step) -> tuple[Ints, Ints]:
    """The positions of the sender and the receiver of every piece."""
    after = step.after
    fan_in = 1 if step.kind == "slice" else step.group_size
    limits.check(after.mesh.size * fan_in, limits.MESSAGES, f"the number of messages in {step}")
    receiver, place = np.divmod(np.arange(after.mesh.size * fan_in), fan_in)
    return routes.sender(step, receiver, place), receiver


def _pieces(step: Step, sender: Ints, receiver: Ints) -> Messages:
    before, after = step.before, step.after
    source, target = routes.read_offset(step, receiver), routes.write_offset(step, sender)
    extent = routes.piece_extent(step, sender, receiver)
    boxes = (_columns(columns, len(receiver)) for columns in (source, target, extent))
    return Messages(before.mesh.ids[sender], after.mesh.ids[receiver], *boxes)


def _edges(a: Cut, b: Cut, equal_blocks: bool) -> Ints:
    """The bounds of the blocks that two cuts have in common."""
    if equal_blocks and a.even and b.even and a.size:
        blocks = math.lcm(a.parts, b.parts)
        limits.check(blocks, limits.MESSAGES, "the number of blocks in an exchange")
        return np.arange(blocks + 1) * (a.size // blocks)
    return np.union1d(a.start(np.arange(a.parts + 1)), b.start(np.arange(b.parts + 1)))


def _exchange(step: Step, equal_blocks: bool) -> Messages:
    before, after = step.before, step.after
    edges = [_edges(a, b, equal_blocks) for a, b in zip(before.cuts, after.cuts, strict=True)]
    count = math.prod(len(e) - 1 for e in edges) * digits.size(after.free + after.sums)
    limits.check(count, limits.MESSAGES, f"the number of messages in {step}")

    # Every block, once for each device that needs it.
    rest = np.arange(count)
    start: list[Ints] = []
    extent: list[Ints] = []
    for bounds in reversed(edges):
        rest, block = np.divmod(rest, max(len(bounds) - 1, 1))
        start.insert(0, bounds[block])
        extent.insert(0, bounds[block + 1] - bounds[block])
    new_tiles, target = routes.locate(after, start)
    receiver = rest * 0 + routes.needer(step, new_tiles, rest)
    tiles, source = routes.locate(before, start)
    sender = rest * 0 + routes.holder(step, receiver, tiles, _replicas(step, receiver, tiles))
    boxes = (_columns(columns, count) for columns in (source, target, extent))
    return Messages(before.mesh.ids[sender], after.mesh.ids[receiver], *boxes)


def _replicas(step: Step, receiver: Ints, tiles: list[Ints]) -> Ints:
    """Which replica sends each message: the receiver itself, else the least loaded near one."""
    before = step.before
    free = digits.refine(before.free, step.factors)
    near, far = digits.within(free, step.factors), digits.without(free, step.factors)
    home = before.mesh.positions(step.after.mesh.ids)[receiver]
    local = home >= 0
    for number, tile in zip(before.dims, tiles, strict=True):
        local &= digits.value(number, home) == tile
    side = digits.value(near, np.where(home >= 0, home, receiver % before.mesh.size))

    # A pool is the replicas among which a message may choose.
    first = routes.holder(step, receiver, tiles, 0) + receiver * 0
    pool = np.unique(first * digits.size(near) + side, return_inverse=True)[1]
    choice = digits.value(far, home)
    choice[~local] = _least_loaded(pool, choice, local, digits.size(far))

    # Read the chosen digits back as a value of `before.free`.
    replica = receiver * 0
    for factor in free:
        number, reading = (near, side) if factor in near else (far, choice)
        weight = digits.size(number[number.index(factor) + 1 :])
        replica = replica * factor.size + reading // weight % factor.size
    return replica


def _least_loaded(pool: Ints, choice: Ints, fixed: NDArray[np.bool], ways: int) -> Ints:
    """Deal the messages that are not fixed to the `ways` senders of their pools, evenly."""
    pools = int(pool.max(initial=-1)) + 1
    load = np.bincount((pool * ways + choice)[fixed], minlength=pools * ways)
    share = -(-np.bincount(pool, minlength=pools) // ways)
    room = (share.repeat(ways) - load).clip(0)
    # One slot for each message that a sender has room for, the emptiest senders' first.
    owner = np.arange(pools * ways).repeat(room)
    level = load[owner] + _places(owner)
    slots = owner[np.lexsort((level, owner // ways))]
    waiting = pool[~fixed]
    return np.asarray(slots[np.searchsorted(slots // ways, waiting) + _places(waiting)] % ways)


def _places(keys: Ints) -> Ints:
    """For each key, how many equal keys come before it."""
    order = np.argsort(keys, kind="stable")
    places = np.empty_like(keys)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places
