"""Sums by MPI's own Allreduce and Reduce_scatter: the method "datatypes" for summing steps.

MPI sums only contiguous numbers, so the tile goes through scratch memory a piece at a time. That
also bounds what the library allocates for itself.
"""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
from mpi4py import MPI

from redist.backends.mpi import pieces
from redist.backends.mpi.link import Group, Link
from redist.backends.mpi.pieces import Array
from redist.backends.mpi.route import Route

# What MPI adds as NumPy does; narrow integers may saturate there, not wrap. Ranks agree on a dtype
# only up to equality, so nothing else about it, such as `isbuiltin`, may steer them.
DTYPES = tuple(map(np.dtype, ("i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16")))


class AllReduce:
    """Needs `piece_bytes` of scratch."""

    def __init__(self, link: Link, group: Group, piece_bytes: int) -> None:
        self._link, self._group, self._piece_bytes = link, group, piece_bytes

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        addends, sums = (pieces.typed(tile, self._piece_bytes) for tile in (source, target))
        for addend, total in zip(addends, sums, strict=False):  # none, if the target is empty
            staged = np.ndarray(addend.shape, addend.dtype, scratch)
            staged[...] = addend
            self._link.collective("Allreduce", MPI.IN_PLACE, staged, comm=self._group.comm)
            total[...] = staged


class ReduceScatter:
    """Needs `piece_bytes` of scratch for each member of the group."""

    def __init__(self, link: Link, group: Group, route: Route, piece_bytes: int) -> None:
        self._link, self._group, self._piece_bytes = link, group, piece_bytes
        boxes = {part.peer: part.box for part in route.sends}
        if route.kept:
            boxes[link.rank] = route.kept[0]
        self._boxes = [boxes.get(rank, (slice(0),)) for rank in group.ranks]

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        addends = [pieces.typed(source[box], self._piece_bytes) for box in self._boxes]
        for total, *batch in zip_longest(pieces.typed(target, self._piece_bytes), *addends):
            counts = [0 if addend is None else addend.size for addend in batch]
            staged = np.ndarray(sum(counts), source.dtype, scratch)
            start = 0
            for addend, count in zip(batch, counts, strict=True):
                if count:
                    staged[start : start + count].reshape(addend.shape)[...] = addend
                    start += count
            comm = self._group.comm
            self._link.collective("Reduce_scatter", MPI.IN_PLACE, staged, counts, comm=comm)
            if total is not None:
                total[...] = staged[: total.size].reshape(total.shape)
