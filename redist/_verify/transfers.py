"""The check of a step's table of transfers, which is what the back ends run.

A table is a list with no formula behind it, so it is checked row by row against `meaning`.
"""

import numpy as np
from numpy.typing import NDArray

from redist._verify import meaning
from redist._verify.prover import Refuted
from redist.typesys import Layout, Step
from redist.typesys.mesh import Ints
from redist.typesys.steps import SUMMING
from redist.typesys.transfers import Transfers

MOST_ROWS = 2**16


def check_transfers(step: Step, subject: str) -> bool:
    """Raise unless each element is written once, from a device that holds it.

    The result is False for a table that is too long to list.
    """
    senders = {"exchange": step.rounds, "slice": 1}.get(step.kind, step.group_size)
    if step.after.mesh.size * senders > MOST_ROWS:
        return False
    table, device = Transfers.of(step), step.after.mesh.order[-1]
    fault = _fault(step, table)
    if step.kind == "exchange":
        fault = fault or _fault(step, Transfers.of(step, equal=True))
    elif not fault:  # one device's rows are listed in a way of their own
        own = table.select((table.sender == device) | (table.receiver == device))
        if sorted(Transfers.of(step, device).rows()) != sorted(own.rows()):
            fault = f"device {device} lists other transfers than the table has for it"
    if fault:
        raise Refuted(f"the table of {subject} is wrong: {fault}")
    return True


def _fault(step: Step, table: Transfers) -> str | None:
    before, after, extent = step.before, step.after, table.extent
    sender, receiver = before.mesh.positions(table.sender), after.mesh.positions(table.receiver)
    (held, length, addend), (wanted, room, new_addend) = (
        _held(before, sender),
        _held(after, receiver),
    )
    start = wanted + table.target
    goes_into = _held(after, sender)[2] if step.kind in SUMMING else addend
    rules = {
        "involves a device outside the mesh": (sender < 0) | (receiver < 0),
        "reaches outside the sender's tile": _outside(table.source, extent, length),
        "reaches outside the receiver's tile": _outside(table.target, extent, room),
        "brings other elements than belong there": (held + table.source != start).any(axis=1),
        "brings an addend that belongs elsewhere": goes_into != new_addend,
    }
    for rule, broken in rules.items():
        for i, j, source, target, box in table.select(broken).rows():
            return f"the box of {box} from {source} on device {i} to {target} on device {j} {rule}"

    # Each receiver must get its whole tile once from every addend that it sums.
    pairs, pair = np.unique(receiver * meaning.addends(before) + addend, return_inverse=True)
    if (twice := _overlap(pair, start, start + extent)) is not None:
        return f"device {table.receiver[twice[0]]} gets element {twice[1]} twice"
    got = np.zeros(len(pairs), np.int64)
    np.add.at(got, pair, extent.prod(axis=1))
    owner, sizes = (
        pairs // meaning.addends(before),
        _held(after, np.arange(after.mesh.size))[1].prod(axis=1),
    )
    whole = np.bincount(owner[got == sizes[owner]], minlength=after.mesh.size)
    short = (whole != meaning.addends(before) // meaning.addends(after)) & (sizes > 0)
    return (
        f"device {after.mesh.order[short.argmax()]} lacks a part of its tile"
        if short.any()
        else None
    )


def _held(layout: Layout, positions: Ints) -> tuple[Ints, Ints, Ints]:
    """For each position a row: where its tile starts, its shape, and its addend."""
    held, shape = meaning.holding(layout, positions.clip(0)), (len(layout.shape), len(positions))
    return (
        np.reshape(held.start, shape).T.astype(np.int64),
        np.reshape(held.length, shape).T.astype(np.int64),
        held.addend,
    )


def _outside(start: Ints, extent: Ints, shape: Ints) -> NDArray[np.bool]:
    return np.any((start < 0) | (extent < 1) | (start + extent > shape), axis=1)


def _overlap(group: Ints, start: Ints, stop: Ints) -> tuple[int, list[int]] | None:
    """A box that meets another of its group, and an element of both.

    Cut at every box's edges, two parts are either the same or apart, so no element is listed.
    """
    rows, corners = np.arange(len(group)), start.copy()
    for d in range(start.shape[1]):
        edges = np.union1d(start[:, d], stop[:, d])
        first = np.searchsorted(edges, start[rows, d])
        parts = np.searchsorted(edges, stop[rows, d]) - first
        rows, corners = rows.repeat(parts), corners.repeat(parts, axis=0)
        corners[:, d] = edges[
            np.arange(len(rows)) - (np.cumsum(parts) - parts - first).repeat(parts)
        ]
    keys = np.column_stack([group[rows], corners])
    order = np.lexsort(keys.T)
    for same in order[1:][(np.diff(keys[order], axis=0) == 0).all(axis=1)]:
        return int(rows[same]), corners[same].tolist()
    return None
