"""The method "datatypes": MPI's own collectives and messages.

A collective that copies is one Alltoallw on its group's communicator, and a permute or an exchange
a set of non-blocking messages. Derived datatypes describe the boxes, so nothing is packed.

MPI sums only contiguous numbers, so for Allreduce and Reduce_scatter the tile goes through scratch
memory a segment at a time. That also bounds what the library allocates for itself.
"""

from __future__ import annotations

from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from redist.backends import copy
from redist.backends.copy import Array
from redist.backends.mpi.comm import Context, Group
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import Message, Messages
from redist.typesys.strides import runs

MAX_MESSAGE_BYTES = 2**30  # so that every count and size fits an int, as MPI-3 needs
_KEPT_STRIDES = 8


class _Described(NamedTuple):
    """The messages out of one tile or into it, each as its peer and a type relative to the tile."""

    messages: list[tuple[int, MPI.Datatype]]
    alltoallw: tuple[list[int], list[int], list[MPI.Datatype]]  # counts, displacements, types


class Datatypes:
    """Runs a rank's messages: as a collective if given a `group`, when none is over the limit."""

    def __init__(
        self, context: Context, messages: Messages, group: Group | None, owner: Handles
    ) -> None:
        self._context, self._messages, self._group = context, messages, group
        # A datatype depends on the strides of the caller's arrays, which a call may change.
        self._sides: dict[object, tuple[_Described, _Described, Handles]] = {}
        owner.own(self)

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        key = (source.shape, source.strides, target.strides)
        sends, receives, _ = self._sides.get(key) or self._describe(key, source, target)
        old, new = _origin(source), _origin(target)
        requests = []
        if self._group is None:
            comm = self._context.comm
            requests += [comm.Irecv((new, 1, kind), peer, 0) for peer, kind in receives.messages]
            requests += [comm.Isend((old, 1, kind), peer, 0) for peer, kind in sends.messages]
        else:
            buffers = (old, *sends.alltoallw), (new, *receives.alltoallw)
            self._context.collective("Alltoallw", *buffers, comm=self._group.comm)
        if kept := self._messages.kept:
            copy.copy(source[kept[0]], target[kept[1]])
        if requests:
            self._context.wait(requests)

    def _describe(
        self, key: object, source: Array, target: Array
    ) -> tuple[_Described, _Described, Handles]:
        if len(self._sides) == _KEPT_STRIDES:
            self._sides.pop(next(iter(self._sides)))[-1].free()
        handles = Handles()
        sends = self._side(source, self._messages.sends, handles)
        self._sides[key] = sends, self._side(target, self._messages.receives, handles), handles
        return self._sides[key]

    def _side(self, tile: Array, listed: list[Message], handles: Handles) -> _Described:
        messages = [
            (message.peer, handles.own(_datatype(segment, tile.ctypes.data)))
            for message in listed
            for segment in copy.typed(tile[message.box], MAX_MESSAGE_BYTES)
        ]
        members, kinds = self._group.ranks if self._group else [], dict(messages)
        counts = [int(rank in kinds) for rank in members]
        types = [kinds.get(rank, MPI.BYTE) for rank in members]
        return _Described(messages, (counts, [0] * len(members), types))

    def free(self) -> None:
        while self._sides:
            self._sides.popitem()[1][-1].free()


def _origin(tile: Array) -> MPI.buffer:
    """The address of a tile's first element, whatever its strides and its dtype."""
    if tile.flags.c_contiguous and tile.dtype.isbuiltin == 1 and tile.dtype.kind not in "Mm":
        return MPI.buffer(tile)  # ten times as quick
    return MPI.buffer.fromaddress(tile.ctypes.data, 0)


def _datatype(box: Array, origin: int) -> MPI.Datatype:
    """A committed type for the bytes of `box`, in row-major order, counted from `origin`."""
    length, loops = runs(box.shape, box.strides, box.itemsize)
    layers = [MPI.BYTE.Create_contiguous(length)]
    for count, stride in loops:
        layers.append(_repeated(layers[-1], count, stride))
    placed = layers[-1].Create_hindexed_block(1, [box.ctypes.data - origin]).Commit()
    for layer in layers:
        layer.Free()
    return placed


def _repeated(kind: MPI.Datatype, count: int, stride: int) -> MPI.Datatype:
    if stride != -1:
        return kind.Create_hvector(count, 1, stride)
    # Open MPI takes a stride of -1 for "contiguous", and goes forwards. So go backwards in pairs.
    pair = kind.Create_hindexed_block(1, [0, -1])
    pairs = pair.Create_hvector(count // 2, 1, -2)
    whole = MPI.Datatype.Create_struct([1, count % 2], [0, 1 - count], [pairs, kind])
    pair.Free()
    pairs.Free()
    return whole


# What MPI adds as NumPy does; narrow integers may saturate there, not wrap. Ranks agree on a dtype
# only up to equality, so nothing else about it, such as `isbuiltin`, may steer them.
DTYPES = tuple(map(np.dtype, ("i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16")))


class AllReduce:
    """Needs `segment_bytes` of scratch."""

    def __init__(self, context: Context, group: Group, segment_bytes: int) -> None:
        self._context, self._group, self._segment_bytes = context, group, segment_bytes

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        addends, sums = (copy.typed(tile, self._segment_bytes) for tile in (source, target))
        for addend, total in zip(addends, sums, strict=False):  # none, if the target is empty
            packed = copy.pack(addend, scratch, 0)
            self._context.collective("Allreduce", MPI.IN_PLACE, packed, comm=self._group.comm)
            total[...] = packed


class ReduceScatter:
    """Needs `segment_bytes` of scratch for each member of the group."""

    def __init__(
        self, context: Context, group: Group, messages: Messages, segment_bytes: int
    ) -> None:
        self._context, self._group, self._segment_bytes = context, group, segment_bytes
        boxes = {message.peer: message.box for message in messages.sends}
        if messages.kept:
            boxes[context.rank] = messages.kept[0]
        self._boxes = [boxes.get(rank, (slice(0),)) for rank in group.ranks]

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        addends = [copy.typed(source[box], self._segment_bytes) for box in self._boxes]
        for total, *batch in zip_longest(copy.typed(target, self._segment_bytes), *addends):
            counts = [0 if addend is None else addend.size for addend in batch]
            packed = np.ndarray(sum(counts), source.dtype, scratch)
            for addend, start in zip(batch, accumulate(counts, initial=0), strict=False):
                if addend is not None:
                    copy.pack(addend, scratch, start * addend.itemsize)
            comm = self._group.comm
            self._context.collective("Reduce_scatter", MPI.IN_PLACE, packed, counts, comm=comm)
            if total is not None:
                copy.unpack(total, scratch, 0)
