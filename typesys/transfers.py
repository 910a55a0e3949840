"""The table of transfers: who sends whom which part of a tile.

Every move has one. `between` finds it from two tilings, whatever they come from, and a collective
is a table with a native name, which `indexing` gives by formula. The back ends run these tables,
and `redist.verify` checks them.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redist.typesys import bounds, coverage, indexing, replicas, strided, subaxes
from redist.typesys.custom.layout import (
    AnyLayout,
    filled,
    has_owners,
    interior,
    summands,
    without_halo,
)
from redist.typesys.layout import Layout
from redist.typesys.mesh import Ints
from redist.typesys.rounds import rounds
from redist.typesys.steps import SUMMING, AnyStep, Step, on_meshes
from redist.typesys.strided import StridedBox, StridedSlice
from redist.typesys.subaxes import SubAxes
from redist.typesys.tiling import Overlap, Tiling, spread

_MOST_LISTED = 2**18  # messages; in a larger exchange, replicas are taken to send equal parts


class Transfer(NamedTuple):
    """One row of a table, as the same elements in the sender's tile and in the receiver's."""

    sender: int
    receiver: int
    operand: int
    adds: bool
    source: StridedBox
    target: StridedBox


class Transfers(NamedTuple):
    """Columns with a row for each transfer, none of them empty. A device sends what it keeps to
    itself. The last four have an entry for each dimension.

    Attributes:
        sender, receiver: device ids.
        operand: which of the sender's arrays it reads, where a result is made from several.
        adds: whether it is added to what an earlier row has brought, or else to zero.
        source, target: where it starts in their tiles.
        extent: how many indices it has.
        strided: None where those lie side by side, as between any two mesh layouts; else their
            strided slices in both tiles.
    """

    sender: Ints
    receiver: Ints
    operand: Ints
    adds: NDArray[np.bool]
    source: Ints
    target: Ints
    extent: Ints
    strided: NDArray[np.object_]

    @classmethod
    def of(cls, step: AnyStep, device: int | None = None, *, equal: bool = False) -> "Transfers":
        """The transfers of `step`: all, or those that one `device` sends or receives.

        With `equal`, an exchange is cut into blocks of one length in every dimension that is even
        on both sides. What no row of an unreduce or an exchange_add copies is zero.
        """
        if step.kind == "exchange_add":
            return _adding(step.before, step.after, device)
        if not on_meshes(step):
            parts = [between(step.before.read, new, device) for new in filled(step.after)]
            table = cls.joined(parts)
            return table.select(np.lexsort((table.sender, table.receiver))) if parts[1:] else table
        if step.kind != "exchange":
            return _collective(step, device)
        before, after = step.before, step.after
        near = subaxes.within(subaxes.refine(before.free, step.subaxes), step.subaxes)
        blocks = {
            d: a.size // math.lcm(a.parts, b.parts)
            for d, (a, b) in enumerate(zip(before.partitions, after.partitions, strict=True))
            if equal and a.even and b.even
        }
        return between(before.read, after.held, device, near + before.sums, blocks)

    @classmethod
    def joined(cls, tables: Iterable["Transfers"]) -> "Transfers":
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    def select(self, rows: NDArray[Any]) -> "Transfers":
        return Transfers(*(column[rows] for column in self))

    def around(self, device: int | None) -> "Transfers":
        """The rows that `device` sends or receives, or all of them."""
        if device is None:
            return self
        return self.select((self.sender == device) | (self.receiver == device))

    @property
    def local(self) -> NDArray[np.bool]:
        return np.equal(self.sender, self.receiver)

    @property
    def size(self) -> Ints:
        """The elements of each row."""
        return np.asarray(self.extent.prod(axis=1))

    def rows(self) -> Iterator[Transfer]:
        for *ends, old, new, extent, listed in zip(*(c.tolist() for c in self), strict=True):
            if not any(listed):
                yield Transfer._make([*ends, _box(old, extent), _box(new, extent)])
                continue
            dims = zip(_box(old, extent), _box(new, extent), listed, strict=True)
            sides = [tuple(zip(*pairs, strict=True)) if pairs else plain for *plain, pairs in dims]
            yield Transfer._make([*ends, *zip(*sides, strict=True)])

    def by_size(self, most: int = 4) -> "list[Transfers]":
        """A few tables, each of which takes little padding to give all its rows one extent."""
        extents, kind, counts = np.unique(
            self.extent, axis=0, return_inverse=True, return_counts=True
        )
        order = np.argsort(extents.prod(axis=1), kind="stable")
        classes = [([k], extents[k], counts[k]) for k in order.tolist()]
        while len(classes) > 1:
            pairs = list(itertools.pairwise(classes))
            both = [(a[0] + b[0], np.maximum(a[1], b[1]), a[2] + b[2]) for a, b in pairs]
            padded = [box.prod() * count for _, box, count in classes]
            more = (
                np.array([box.prod() * count for _, box, count in both]) - padded[1:] - padded[:-1]
            )
            if len(classes) <= most and more.min() > sum(padded) / 100:
                break
            k = int(more.argmin())
            classes[k : k + 2] = [both[k]]
        return [self.select(np.isin(kind.ravel(), kinds)) for kinds, *_ in reversed(classes)]

    def rounds(self, *, fewest: bool = True) -> "list[Transfers]":
        """Tables of one operand, in which a device sends one row and receives one at most."""
        tables = (self.select(self.operand == each) for each in np.unique(self.operand))
        return [
            table.select(rows)
            for table in tables
            for rows in rounds(table.sender, table.receiver, table.size, fewest=fewest)
        ]


def sent(step: AnyStep) -> Ints:
    """The elements that each position of `before` sends to others. Few steps need their table."""
    old, new = step.before.read, step.after.held
    held = old.shapes.prod(axis=1)
    if step.local:
        return np.zeros_like(held)
    if step.kind == "all_reduce":
        return step.received()
    if step.kind == "all_gather":
        return np.asarray(held * (step.group_size - 1))
    if step.kind in ("all_to_all", "reduce_scatter"):  # all that a device does not keep
        return bounds.missing(step.after, step.before)
    if step.kind == "exchange" and on_meshes(step):
        holders, takers = subaxes.size(step.before.free), subaxes.size(step.after.free)
        if holders == 1 or step.rounds * new.mesh.size > _MOST_LISTED:
            # Each element goes to all its takers but those that keep it. Its holders share that.
            kept = held - bounds.missing(step.after, step.before)
            tile = subaxes.coordinate(sum(step.before.dims, step.before.sums), np.arange(len(held)))
            stays = np.zeros_like(held)
            np.add.at(stays, tile, kept)
            return np.asarray(-((stays[tile] - takers * held) // holders))
    table, total = Transfers.of(step), np.zeros_like(held)
    np.add.at(total, old.mesh.positions(table.sender), table.size * ~table.local)
    return total


def _box(start: list[int], extent: list[int]) -> StridedBox:
    return tuple(map(_plain, start, extent))


@functools.lru_cache(maxsize=4096)
def _plain(start: int, length: int) -> tuple[StridedSlice]:
    return (StridedSlice(start, length),)


def _table(sender: Ints, receiver: Ints, dims: Sequence[Overlap]) -> Transfers:
    """Rows that copy one operand."""
    shape = len(sender), len(dims)
    boxes: list[Any] = [np.empty(shape, kind) for kind in (np.int64, np.int64, np.int64, object)]
    for d, dim in enumerate(dims):
        for box, column in zip(boxes, dim, strict=True):
            box[:, d] = column
    return Transfers(sender, receiver, np.zeros_like(sender), np.zeros_like(sender, bool), *boxes)


def between(
    old: Tiling,
    new: Tiling,
    device: int | None = None,
    shared: SubAxes = (),
    blocks: dict[int, int] | None = None,
    *,
    adding: bool = False,
) -> Transfers:
    """What fills the tiles of `new` from those of `old`: all rows, or only one `device`'s.

    Args:
        shared: sub-axes of `old` on which a sender has its receiver's coordinate.
        blocks: for some dimensions, a length that divides every overlap and that rows are cut to.
        adding: whether every copy of an element is sent. Slices then come in the source's order.
    """
    # Devices are positions until replicas are chosen, and a tile's first holder stands for it.
    tile, receiver = _pairs(old, new, device)
    dims = [
        b.overlap(b.part[receiver], a, a.part[tile]).swapped()
        if adding
        else a.overlap(a.part[tile], b, b.part[receiver])
        for a, b in zip(old.dims, new.dims, strict=True)
    ]
    table = _table(tile, receiver, dims)
    table = table.select(table.size > 0)
    for d, length in (blocks or {}).items():
        row, place = spread(table.extent[:, d] // length)
        table = table.select(row)
        table.source[:, d] += place * length
        table.target[:, d] += place * length
        table.extent[:, d] = length
    if (old.copies[table.sender] > 1).any():
        table = table.select(_dealing_order(table, old, new))
        chosen = replicas.senders(old, table.sender, new.mesh, table.receiver, shared)
        table = table._replace(sender=chosen)
    table = table._replace(sender=old.mesh.ids[table.sender], receiver=new.mesh.ids[table.receiver])
    return table.around(device) if old.exact or adding else _once(table.around(device), old, new)


def _adding(src: AnyLayout, dst: AnyLayout, device: int | None) -> Transfers:
    """The table that fills `src` from `dst`, with its ends swapped. Each replica of the target gets
    all its rows, and reads from one replica of the source.

    If elements have one owner each, its rows come first, and copy. The others follow by their tiles
    in `src`, so that replicas add in the same order.
    """
    parts, inner = summands(src), without_halo(src)
    shared = inner.free if isinstance(inner, Layout) else ()
    tables = [between(old, interior(dst), device, shared, adding=True) for old in parts]
    for table in tables[has_owners(src) :]:
        table.adds[:] = True
    table = Transfers.joined(tables)
    tile = parts[0].first[src.mesh.positions(table.sender)]
    return table.select(np.lexsort((tile, table.adds, table.receiver)))


def _pairs(old: Tiling, new: Tiling, device: int | None) -> tuple[Ints, Ints]:
    """The tiles of `old` and the positions of `new` that may meet.

    One device needs the pairs of its two tiles. Replicas share the sending of a tile, so it also
    needs all pairs of each tile with replicas that it reads.
    """
    whole, read, own = old.tiles, old.tiles[:0], old.tiles[:0]
    if device is not None:
        home, own = (end.mesh.positions(np.array([device])) for end in (old, new))
        own, read = new.meeting(own[own >= 0], old)
        whole = np.union1d(old.first[home[home >= 0]], read[old.copies[read] > 1])
    tile, target = old.meeting(whole, new)
    row, receiver = new.holders(target)
    alone = ~np.isin(read, whole)
    return np.append(tile[row], read[alone]), np.append(receiver, own[alone])


def _dealing_order(table: Transfers, old: Tiling, new: Tiling) -> Ints:
    """On the same devices, the copies of a box follow each other, so that the n-th replica tends
    to serve the n-th. To other devices the boxes of a copy do, so that a sender cuts out fewer."""
    copy = new.place[table.receiver] * (old.mesh.order != new.mesh.order)
    return np.lexsort((table.receiver, new.first[table.receiver], *table.source.T[::-1], copy))


def _once(table: Transfers, old: Tiling, new: Tiling) -> Transfers:
    """Where tiles overlap, a device keeps all that it has. Each other element comes from the
    first tile that holds it. That can make a row into several, which follow each other."""
    senders, homes = (old.mesh.positions(ids).tolist() for ids in (table.sender, table.receiver))
    ends = zip(senders, homes, new.mesh.positions(table.receiver).tolist(), strict=True)
    rows, boxes = [], []
    for row, (sender, home, receiver) in enumerate(ends):
        for region in coverage.offered(old, sender, home):
            if all(box := tuple(map(strided.common, region, new.region(receiver)))):
                rows.append(row)
                boxes.append(box)
    dims = [Overlap.listed([box[d] for box in boxes]) for d in range(len(old.dims))]
    return _table(table.sender[rows], table.receiver[rows], dims)


def _collective(step: Step, device: int | None) -> Transfers:
    listed = _everyone(step) if device is None or step.kind == "permute" else _group(step, device)
    sender, receiver = (end[indexing.replica(step, listed[0]) == 0] for end in listed)
    source, target = indexing.read_offset(step, receiver), indexing.write_offset(step, sender)
    extent = indexing.message_extent(step, sender, receiver)
    dims = [Overlap(*dim) for dim in zip(source, target, extent, strict=True)]
    table = _table(step.before.mesh.ids[sender], step.after.mesh.ids[receiver], dims)
    if step.kind in SUMMING:  # the first addend is copied: added to 0.0, -0.0 would lose its sign
        table = table._replace(adds=subaxes.coordinate(step.subaxes, sender) > 0)
    return table.select(table.size > 0).around(device)


def _everyone(step: Step) -> tuple[Ints, Ints]:
    """The positions of the sender and the receiver of every message."""
    receiver, place = spread(np.full(step.after.mesh.size, 1 if step.local else step.group_size))
    return indexing.sender(step, receiver, place), receiver


def _group(step: Step, device: int) -> tuple[Ints, Ints]:
    """Those of one device's messages, found without listing the others."""
    me = step.before.mesh.positions(np.array([device]))
    me = me[me >= 0]
    if step.local or not len(me):
        return me, me
    peers = indexing.member(step, me, np.arange(step.group_size))
    others = peers[peers != me]
    return np.append(peers, me.repeat(len(others))), np.append(me.repeat(len(peers)), others)
