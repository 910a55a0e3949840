"""One rank's part in a step: the boxes that it sends, receives and keeps. No MPI here."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from redist.backends.mpi.frame import Box, Frame
from redist.typesys import Step, indexing
from redist.typesys.layout import Shape
from redist.typesys.steps import POINT_TO_POINT
from redist.typesys.transfers import Transfers, messages, messages_of, rounds


class Message(NamedTuple):
    """One end of a message. A rank sends at most one and receives at most one in each `turn`."""

    turn: int
    peer: int
    box: Box


class Messages(NamedTuple):
    sends: list[Message]
    receives: list[Message]
    kept: tuple[Box, Box] | None  # in the source and in the target


class Load(NamedTuple):
    """A rank's traffic in a step. Choices rest on the maximum of each figure over all ranks."""

    peers: int  # that it sends to, or that it receives from
    message_bytes: int  # in its largest message, in one window
    runs: int  # contiguous runs at either end of a message, in one window
    near: int  # 1 if a message stays within its node
    far: int  # 1 if a message leaves its node

    @property
    def run_bytes(self) -> int:
        return self.message_bytes // max(self.runs, 1)


class RankStep:
    """A step as `rank` sees it. `group` lists the ranks of its collective, if it is in one."""

    def __init__(self, step: Step, frame: Frame, rank: int) -> None:
        self.step, self._frame, self._rank = step, frame, rank
        table = messages_of(step, rank)
        self._remote, self._kept = _remote(table), table.select(table.sender == table.receiver)
        self.group: list[int] = []
        mesh = step.before.mesh
        if step.kind not in POINT_TO_POINT and rank in mesh.order:
            members = indexing.member(step, mesh.position(rank), np.arange(step.group_size))
            self.group = sorted(mesh.ids[members].tolist())

    def load(self, hosts: Sequence[int], source: Shape, target: Shape) -> Load:
        """The step reads from a row-major array of shape `source` and writes one of `target`."""
        table, itemsize = self._remote, self.step.dtype.itemsize
        if not len(table.sender):
            return Load(0, 0, 0, 0, 0)
        sent = (table.sender == self._rank).tolist()
        extents = [self._frame.in_window(extent) for extent in table.extent.tolist()]
        arrays = [source if outgoing else target for outgoing in sent]
        near = np.take(hosts, table.sender) == np.take(hosts, table.receiver)
        return Load(
            peers=max(sum(sent), len(sent) - sum(sent)),
            message_bytes=max(map(prod, extents)) * itemsize,
            runs=max(map(_runs, extents, arrays)),
            near=int(near.any()),
            far=int(not near.all()),
        )

    def messages(self, *, in_turns: bool = False) -> Messages:
        """Unless `in_turns`, which takes all ranks' messages, those of an exchange have turn 0."""
        box, sends, receives = self._frame.box, [], []
        by_rounds = in_turns and self.step.kind in POINT_TO_POINT
        tables = rounds(_remote(messages(self.step))) if by_rounds else [self._remote]
        for turn, table in enumerate(tables):
            for _, peer, start, _, extent in _rows(table.select(table.sender == self._rank)):
                sends.append(Message(self._turn(self._rank, peer, turn), peer, box(start, extent)))
            for peer, _, _, start, extent in _rows(table.select(table.receiver == self._rank)):
                receives.append(
                    Message(self._turn(peer, self._rank, turn), peer, box(start, extent))
                )
        kept = [(box(old, n), box(new, n)) for _, _, old, new, n in _rows(self._kept)]
        return Messages(sends, receives, kept[0] if kept else None)

    def all_reduce_messages(self) -> tuple[Messages, Messages]:
        """Sum one share of the tile on each member, then gather the shares within the target.

        Each element is summed once, so all members end with the same bits.
        """
        rank, shape = self._rank, self._frame.window_shape(self.step.after, self._rank)
        if 0 in shape:
            return Messages([], [], None), Messages([], [], None)
        shares = dict(zip(self.group, _shares(shape, len(self.group)), strict=True))
        peers = [peer for peer in self.group if peer != rank]
        scatter = Messages(
            [Message(self._turn(rank, peer), peer, shares[peer]) for peer in peers],
            [Message(self._turn(peer, rank), peer, shares[rank]) for peer in peers],
            (shares[rank], shares[rank]),
        )
        gather = Messages(
            [message._replace(box=shares[rank]) for message in scatter.sends],
            [message._replace(box=shares[message.peer]) for message in scatter.receives],
            None,
        )
        return scatter, gather

    def _turn(self, sender: int, receiver: int, otherwise: int = 0) -> int:
        """Within a group, the shifts by one, two and so on are matchings."""
        if not self.group:
            return otherwise
        shift = bisect_left(self.group, receiver) - bisect_left(self.group, sender)
        return shift % len(self.group) - 1


def _remote(table: Transfers) -> Transfers:
    return table.select(table.sender != table.receiver)


def _rows(table: Transfers) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in table), strict=True)


def _runs(extent: Shape, shape: Shape) -> int:
    """How many contiguous runs a box of `extent` has in a row-major array of `shape`."""
    partial = [dim for dim, length in enumerate(extent) if length < shape[dim]]
    return prod(extent[: max(partial, default=0)])


def _shares(shape: Sequence[int], count: int) -> list[Box]:
    """`count` slabs, along the first of the dimensions that split most evenly."""
    dim = min(range(len(shape)), key=lambda d: -(-shape[d] // count) / shape[d])
    bounds = [shape[dim] * i // count for i in range(count + 1)]
    return [(slice(None),) * dim + (slice(*pair),) for pair in pairwise(bounds)]
