"""One rank's part in a step: what it sends, receives and keeps. No MPI here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from redist.backends.host import strided
from redist.backends.host.strided import StridedBoxes
from redist.typesys import AnyLayout, AnyStep, indexing
from redist.typesys.chunks import Chunks
from redist.typesys.layout import Shape
from redist.typesys.steps import POINT_TO_POINT, SUMMING, on_meshes
from redist.typesys.strided import StridedBox, StridedSlice
from redist.typesys.transfers import Transfers

# With two ranks along a periodic dimension, a message has both faces of a tile. Large ones copy
# more quickly one after the other than interleaved.
_HALVED_ELEMENTS = 512


class Message(NamedTuple):
    """One end of a message. A rank sends at most one and receives at most one in each `turn`."""

    turn: int
    peer: int
    boxes: StridedBoxes


class Messages(NamedTuple):
    sends: list[Message]
    receives: list[Message]
    kept: tuple[StridedBoxes, StridedBoxes] = (), ()  # in the source and in the target


class Load(NamedTuple):
    """A rank's traffic in one chunk. Choices rest on the maximum of each figure over all ranks."""

    peers: int  # that it sends to, or that it receives from
    message_bytes: int  # in its largest message
    total_bytes: int  # sent and received
    runs: int  # contiguous runs at either end of a message
    boxes: int  # in a message
    near: int  # 1 if a message stays within its node
    far: int  # 1 if a message leaves its node
    rereads: int  # 1 if it sends and keeps more than it has, as in a gather

    @property
    def run_bytes(self) -> int:
        return self.message_bytes // max(self.runs, 1)


@lru_cache(maxsize=256)
def shape_on(layout: AnyLayout, rank: int) -> Shape | None:
    """The shape of `rank`'s tile, or None if the rank is outside the mesh."""
    return layout.local_shape(rank) if rank in layout.mesh else None


def view_on(layout: AnyLayout, rank: int, chunks: Chunks, extent: Shape | None = None) -> Shape:
    """`chunks.view` of `rank`'s tile; empty if it has none. A scalar is a vector, to be sliced."""
    held = shape_on(layout, rank)
    shape = chunks.view((0,) * len(layout.shape) if held is None else held, extent)
    return shape or (int(held is not None),)


class RankStep:
    """A step as `rank` sees it. `places` numbers the ranks of its collective, if it is in one.

    Boxes index a chunk's view, so the same ones serve every chunk, and it is sent from its
    place. With an `order` of "F" they index the transpose of that view.
    """

    def __init__(self, step: AnyStep, chunks: Chunks, rank: int, order: str = "C") -> None:
        self.step, self.chunks, self.rank = step, chunks, rank
        self.dims = slice(None, None, -1 if order == "F" else 1)
        self.places: dict[int, int] = {}
        mesh = step.before.mesh
        if on_meshes(step) and step.kind not in POINT_TO_POINT and rank in mesh:
            members = indexing.member(step, mesh.position(rank), np.arange(step.group_size))
            self.places = {r: place for place, r in enumerate(mesh.ids[members].tolist())}

        table = Transfers.of(step, rank)
        self.copying, self.adding = table.select(~table.adds), table.select(table.adds)
        self.messages = self.listed(table if step.kind in SUMMING else self.copying)

    def listed(self, table: Transfers) -> Messages:
        rank, sends, receives = self.rank, [], []
        kept: tuple[StridedBoxes, StridedBoxes] = (), ()
        # All rows between two ranks make one message.
        for (sender, receiver), rows in groupby(table.rows(), lambda row: row[:2]):
            sources, targets = zip(*((row.source, row.target) for row in rows), strict=True)
            if sender == receiver:
                kept = self.oriented(sources), self.oriented(targets)
            elif sender == rank:
                sends.append(Message(self._turn(rank, receiver), receiver, self.oriented(sources)))
            else:
                receives.append(Message(self._turn(sender, rank), sender, self.oriented(targets)))
        return Messages(sends, receives, kept)

    def oriented(self, boxes: Sequence[StridedBox]) -> StridedBoxes:
        if boxes and self.chunks.chunk != self.chunks.block:
            [box] = strided.each_box(boxes)
            start, extent = [cut.start for cut in box], [cut.length for cut in box]
            boxes = strided.of_box(self.chunks.box(start, extent))
        each = [one[self.dims] or ((StridedSlice(0, 1),),) for one in boxes]
        large = (strided.size([box]) >= _HALVED_ELEMENTS for box in each)
        return tuple(
            half for box in each for half in (strided.halves(box) if next(large) else [box])
        )

    def load(self, hosts: Sequence[int], source: Shape, target: Shape) -> Load:
        """The step reads from a dense array of shape `source` and writes one of `target`."""
        sends, receives, (kept, _) = self.messages
        sizes, runs = [], []
        for side, layout, array in (
            (sends, self.step.before, source),
            (receives, self.step.after, target),
        ):
            chunk = view_on(layout, self.rank, self.chunks, self.chunks.chunk)[self.dims]
            for message in side:
                each = [strided.clipped(box, chunk) for box in message.boxes]
                sizes.append(strided.size(each))
                runs.append(sum(_runs(box, array[self.dims]) for box in each))
        near = [hosts[message.peer] == hosts[self.rank] for message in sends + receives]
        return Load(
            peers=max(len(sends), len(receives)),
            message_bytes=max(sizes, default=0) * self.step.dtype.itemsize,
            total_bytes=sum(sizes) * self.step.dtype.itemsize,
            runs=max(runs, default=0),
            boxes=max((strided.count(m.boxes) for m in sends + receives), default=0),
            near=any(near),
            far=not all(near),
            rereads=sum(sizes[: len(sends)]) + strided.size(kept) > prod(source),
        )

    def all_reduce_messages(self) -> tuple[Messages, Messages]:
        """Sum one share of the tile on each member, then gather the shares within the target.

        Each element is summed once, so all members end with the same bits.
        """
        rank = self.rank
        shape = view_on(self.step.after, rank, self.chunks, self.chunks.chunk)[self.dims]
        if 0 in shape:
            return Messages([], []), Messages([], [])
        shares = dict(zip(self.places, _shares(shape, len(self.places)), strict=True))
        peers = [peer for peer in self.places if peer != rank]
        scatter = Messages(
            [Message(self._turn(rank, peer), peer, shares[peer]) for peer in peers],
            [Message(self._turn(peer, rank), peer, shares[rank]) for peer in peers],
            (shares[rank], shares[rank]),
        )
        gather = Messages(
            [Message(self._shift(rank, peer), peer, shares[rank]) for peer in peers],
            [Message(self._shift(peer, rank), peer, shares[peer]) for peer in peers],
        )
        return scatter, gather

    def _turn(self, sender: int, receiver: int) -> int:
        if self.step.kind in SUMMING:
            return addend_turn(self.places[sender], self.places[receiver])
        return self._shift(sender, receiver)

    def _shift(self, sender: int, receiver: int) -> int:
        """Shifts by one distance are matchings: within a group, or else around all ranks."""
        if self.places:
            return (self.places[receiver] - self.places[sender]) % len(self.places) - 1
        return (receiver - sender) % (
            1 + max(self.step.before.mesh.last, self.step.after.mesh.last)
        )


def addend_turn(sender: int, receiver: int) -> int:
    """By places in the group. Each member gets its addends in order, a turn behind the last."""
    return sender + receiver


def _runs(box: StridedBox, shape: Shape) -> int:
    """The contiguous runs of a strided box of a row-major array."""
    lengths = strided.extent(box)
    for d in reversed(range(len(shape))):
        if box[d] != (StridedSlice(0, shape[d]),):
            return prod(lengths[:d]) * sum(cut.runs for cut in box[d])
    return 1


def _shares(shape: Sequence[int], count: int) -> list[StridedBoxes]:
    """`count` slabs, along the first of the dimensions that split most evenly."""
    dim = min(range(len(shape)), key=lambda d: -(-shape[d] // count) / shape[d])
    bounds = [shape[dim] * i // count for i in range(count + 1)]
    whole = [slice(None)] * len(shape)
    return [
        strided.of_box((*whole[:dim], slice(*pair), *whole[dim + 1 :])) for pair in pairwise(bounds)
    ]
