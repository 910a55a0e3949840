"""The method "datatypes": MPI moves boxes itself, described by derived datatypes.

A collective is one Alltoallw on its group's communicator; a permute or an exchange is a set of
non-blocking messages. Nothing is staged.
"""

from __future__ import annotations

from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi import pieces
from redist.backends.mpi.link import Group, Handles, Link
from redist.backends.mpi.pieces import Array
from redist.backends.mpi.route import Part, Route

MAX_MESSAGE_BYTES = 2**30  # so that every count and size fits an int, as MPI-3 needs
_KEPT_STRIDES = 8


class _Side(NamedTuple):
    """The messages out of one tile or into it, each as its peer and a type relative to the tile."""

    messages: list[tuple[int, MPI.Datatype]]
    alltoallw: tuple[list[int], list[int], list[MPI.Datatype]]  # counts, displacements, types


class Datatypes:
    """Runs a route; as a collective if given a `group`, which needs messages within the limit."""

    def __init__(self, link: Link, route: Route, group: Group | None, owner: Handles) -> None:
        self._link, self._route, self._group = link, route, group
        # A datatype depends on the strides of the caller's arrays, which a call may change.
        self._sides: dict[object, tuple[_Side, _Side, Handles]] = {}
        owner.own(self)

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        key = (source.shape, source.strides, target.strides)
        sends, receives, _ = self._sides.get(key) or self._describe(key, source, target)
        old, new = _origin(source), _origin(target)
        requests = []
        if self._group is None:
            comm = self._link.comm
            requests += [comm.Irecv((new, 1, kind), peer, 0) for peer, kind in receives.messages]
            requests += [comm.Isend((old, 1, kind), peer, 0) for peer, kind in sends.messages]
        else:
            buffers = (old, *sends.alltoallw), (new, *receives.alltoallw)
            self._link.collective("Alltoallw", *buffers, comm=self._group.comm)
        if kept := self._route.kept:
            pieces.copy(source[kept[0]], target[kept[1]])
        if requests:
            self._link.wait(requests)

    def _describe(self, key: object, source: Array, target: Array) -> tuple[_Side, _Side, Handles]:
        if len(self._sides) == _KEPT_STRIDES:
            self._sides.pop(next(iter(self._sides)))[-1].free()
        handles = Handles()
        sends = self._side(source, self._route.sends, handles)
        self._sides[key] = sends, self._side(target, self._route.receives, handles), handles
        return self._sides[key]

    def _side(self, tile: Array, parts: list[Part], handles: Handles) -> _Side:
        messages = [
            (part.peer, handles.own(_datatype(piece, tile.ctypes.data)))
            for part in parts
            for piece in pieces.typed(tile[part.box], MAX_MESSAGE_BYTES)
        ]
        members, kinds = self._group.ranks if self._group else [], dict(messages)
        counts = [int(rank in kinds) for rank in members]
        types = [kinds.get(rank, MPI.BYTE) for rank in members]
        return _Side(messages, (counts, [0] * len(members), types))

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
    levels = [(box.itemsize, 1)]  # (count, stride), from the innermost on, merged where possible
    for size, stride in zip(reversed(box.shape), reversed(box.strides), strict=True):
        count, step = levels[-1]
        if stride == count * step:
            levels[-1] = (count * size, step)
        elif size > 1:
            levels.append((size, stride))
    layers = [MPI.BYTE.Create_contiguous(levels[0][0])]
    for count, stride in levels[1:]:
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
