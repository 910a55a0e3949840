"""One rank's part in a step: the boxes that it sends, receives and keeps. No MPI here."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from redist.typesys import Layout, Step, indexing
from redist.typesys.chunks import Box, Chunks
from redist.typesys.layout import Shape
from redist.typesys.steps import POINT_TO_POINT
from redist.typesys.strides import run_length
from redist.typesys.transfers import Transfers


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
    message_bytes: int  # in its largest message, in one chunk
    runs: int  # contiguous runs at either end of a message, in one chunk
    near: int  # 1 if a message stays within its node
    far: int  # 1 if a message leaves its node

    @property
    def run_bytes(self) -> int:
        return self.message_bytes // max(self.runs, 1)


@lru_cache(maxsize=256)
def shape_on(layout: Layout, rank: int) -> Shape | None:
    """The shape of `rank`'s tile, or None if the rank is outside the mesh."""
    return layout.local_shape(rank) if rank in layout.mesh.order else None


def view_on(layout: Layout, rank: int, chunks: Chunks, extent: Shape | None = None) -> Shape:
    """`chunks.view` of `rank`'s tile; empty if it has none. A scalar is a vector, to be sliced."""
    held = shape_on(layout, rank)
    shape = chunks.view((0,) * len(layout.shape) if held is None else held, extent)
    return shape or (int(held is not None),)


class RankStep:
    """A step as `rank` sees it. `group` lists the ranks of its collective, if it is in one.

    Boxes index a chunk's view, so the same ones serve every chunk, and it is sent from its place.
    """

    def __init__(self, step: Step, chunks: Chunks, rank: int) -> None:
        self.step, self._chunks, self._rank = step, chunks, rank
        table = Transfers.of(step, rank)
        self._remote = table.select(~table.local)
        kept = table.select(table.local).rows()
        self.kept = next(((chunks.box(a, n), chunks.box(b, n)) for _, _, a, b, n in kept), None)
        self.group: list[int] = []
        mesh = step.before.mesh
        if step.kind not in POINT_TO_POINT and rank in mesh.order:
            members = indexing.member(step, mesh.position(rank), np.arange(step.group_size))
            self.group = sorted(mesh.ids[members].tolist())

    def load(self, hosts: Sequence[int], source: Shape, target: Shape) -> Load:
        """The step reads from a row-major array of shape `source` and writes one of `target`."""
        table, chunks = self._remote, self._chunks
        if not len(table.sender):
            return Load(0, 0, 0, 0, 0)
        sent = (table.sender == self._rank).tolist()
        extents = [chunks.view(extent, chunks.chunk) or (1,) for extent in table.extent.tolist()]
        arrays = [source if outgoing else target for outgoing in sent]
        near = np.take(hosts, table.sender) == np.take(hosts, table.receiver)
        return Load(
            peers=max(sum(sent), len(sent) - sum(sent)),
            message_bytes=max(map(prod, extents)) * self.step.dtype.itemsize,
            runs=max(prod(n) // run_length(n, a) for n, a in zip(extents, arrays, strict=True)),
            near=int(near.any()),
            far=int(not near.all()),
        )

    def messages(self, *, in_turns: bool = False) -> Messages:
        """Unless `in_turns`, which takes all ranks' messages, those of an exchange have turn 0."""
        box, rank, tables = self._chunks.box, self._rank, [self._remote]
        if in_turns and self.step.kind in POINT_TO_POINT:
            whole = Transfers.of(self.step)
            tables = whole.select(~whole.local).rounds()
        sends, receives = [], []
        for turn, table in enumerate(tables):
            for _, peer, start, _, extent in table.select(table.sender == rank).rows():
                sends.append(Message(self._turn(rank, peer, turn), peer, box(start, extent)))
            for peer, _, _, start, extent in table.select(table.receiver == rank).rows():
                receives.append(Message(self._turn(peer, rank, turn), peer, box(start, extent)))
        return Messages(sends, receives, self.kept)

    def all_reduce_messages(self) -> tuple[Messages, Messages]:
        """Sum one share of the tile on each member, then gather the shares within the target.

        Each element is summed once, so all members end with the same bits.
        """
        rank = self._rank
        shape = view_on(self.step.after, rank, self._chunks, self._chunks.chunk)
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


def _shares(shape: Sequence[int], count: int) -> list[Box]:
    """`count` slabs, along the first of the dimensions that split most evenly."""
    dim = min(range(len(shape)), key=lambda d: -(-shape[d] // count) / shape[d])
    bounds = [shape[dim] * i // count for i in range(count + 1)]
    return [(slice(None),) * dim + (slice(*pair),) for pair in pairwise(bounds)]
