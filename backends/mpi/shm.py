"""Memory shared by the ranks of a node.

This is a mapped file rather than an MPI window: a full /dev/shm is then an answer instead of a
SIGBUS, and letting go of it is not collective, so the garbage collector may do it.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

_DIRECTORY = "/dev/shm"
# AMD's `rep movsb` is three times slower if, within a page, the target lies a few bytes after the
# source. Large NumPy arrays start 16 bytes into a page, so buffers must not start at 0.
_SKEW_BYTES = 17 * 64


@dataclass(frozen=True)
class SharedMemory:
    """A node's memory. This rank writes the `rank_bytes` from `start` on, and may read it all."""

    bytes: NDArray[np.uint8]
    start: int
    rank_bytes: int


NO_MEMORY = SharedMemory(np.empty(0, np.uint8), 0, 0)


def share(comm: MPI.Intracomm, hosts: tuple[int, ...], nbytes: int) -> SharedMemory | None:
    """Collectively map `nbytes` for each rank of a node; None everywhere if any rank cannot."""
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[comm.rank]]
    rank_bytes = -(-(_SKEW_BYTES + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    start, total = neighbours.index(comm.rank) * rank_bytes, len(neighbours) * rank_bytes
    path = memory = None
    with ExitStack() as unlink:  # the file has a name only until everyone has mapped it
        if comm.rank == neighbours[0]:
            with suppress(OSError):
                file = unlink.enter_context(
                    tempfile.NamedTemporaryFile(prefix=f"redist-{os.getpid()}-", dir=_DIRECTORY)
                )
                file.truncate(total)
                path = file.name
        path = comm.allgather(path)[neighbours[0]]
        if path is not None:
            with suppress(OSError), open(path, "r+b") as mapped:
                # Each rank allocates its own part, which places the pages near its core.
                os.posix_fallocate(mapped.fileno(), start, rank_bytes)
                data = np.frombuffer(mmap.mmap(mapped.fileno(), total), np.uint8)
                memory = SharedMemory(data, start + _SKEW_BYTES, rank_bytes - _SKEW_BYTES)
        return memory if comm.allreduce(memory is not None, MPI.LAND) else None
