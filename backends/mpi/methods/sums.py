"""The method "datatypes" for an all-reduce: MPI's collectives bring the addends together.

Those take few rounds, however large the group. The addends go through scratch memory a segment at
a time, and NumPy adds them in the group's order. MPI's own reductions would add in an order that
depends on the library, the size and the kind of call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from redist.backends.host import copy
from redist.backends.host.copy import Array
from redist.backends.mpi.comm import Work

_SMALL_BYTES = 32 * 1024  # of all addends together: a call then costs more than its bytes do


class AllReduce:
    """Each member adds a share of a segment. In a pair, or if it is small, each adds all of it.

    Its scratch has two rows for each member, to send and to receive, within `room` if it can. If
    `blocking`, it waits inside MPI.
    """

    def __init__(self, comm: MPI.Intracomm, itemsize: int, room: int, *, blocking: bool) -> None:
        self._comm, self._count, self._place, self._blocking = comm, comm.size, comm.rank, blocking
        self._row_bytes = max(room // (2 * self._count * itemsize), 1) * itemsize
        self.scratch_bytes = 2 * self._count * self._row_bytes

    def _call(
        self, blocking: Callable[..., None], start: Callable[..., MPI.Request], *buffers: Any
    ) -> Iterable[list[MPI.Request]]:
        if not self._blocking:
            return [[start(*buffers)]]
        blocking(*buffers)
        return ()

    def __call__(self, source: Array, target: Array, scratch: Array) -> Work:
        comm, count = self._comm, self._count
        addends, sums = (copy.typed(tile, count * self._row_bytes) for tile in (source, target))
        for addend, total in zip(addends, sums, strict=False):  # none, if the target is empty
            whole = count == 2 or count * addend.nbytes <= min(self.scratch_bytes, _SMALL_BYTES)
            width = addend.size if whole else -(-addend.size // count)
            rows: Array = np.ndarray((count, width), addend.dtype, scratch)
            if whole:
                copy.pack(addend, scratch, self._place * addend.nbytes)
            else:
                copy.pack(addend, scratch, 0)
                stack: Array = np.ndarray(rows.shape, rows.dtype, scratch, rows.nbytes)
                sides = scratch[: rows.nbytes], scratch[rows.nbytes : 2 * rows.nbytes]
                yield from self._call(comm.Alltoall, comm.Ialltoall, *sides)
                _add(stack, rows[self._place])
            gathered = scratch[: rows.nbytes]
            yield from self._call(comm.Allgather, comm.Iallgather, MPI.IN_PLACE, gathered)
            if whole:
                _add(rows, total)
            else:
                copy.unpack(total, scratch, 0)


def _add(stack: Array, total: Array) -> None:
    """Add the rows from the first to the last. That uses them up."""
    if len(stack) > max(total.size, 4) and stack.nbytes <= _SMALL_BYTES:
        with np.errstate(all="ignore"):  # as in `copy.add`
            stack = np.add.accumulate(stack, out=stack)[-1:]  # unlike `reduce`, it keeps the order
    elif len(stack) > 1:
        # NumPy's loop for other strides might keep the other of two NaNs than a replica does.
        if total.flags.c_contiguous:
            copy.add(*stack, out=total.reshape(-1))
            return
        copy.add(*stack)
    copy.unpack(total, stack, 0)
