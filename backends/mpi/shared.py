"""Memory that the ranks of a node share.

It is a mapped file rather than an MPI window: a full /dev/shm is then an answer instead of a
SIGBUS, and letting go of it is no MPI call, so the garbage collector may do it. The file never has
a name, so a job that is killed leaves nothing behind.
"""

from __future__ import annotations

import mmap
import os
import secrets
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from redist.backends.mpi.agreement import Agreement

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


def share(agreement: Agreement, hosts: tuple[int, ...], nbytes: int) -> SharedMemory | None:
    """Collectively map `nbytes` for each rank of a node; None everywhere if any rank cannot."""
    rank = agreement.comm.rank
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    # All ranks must get the same size, or they would disagree about when they need more.
    page, unsupported = agreement.largest(mmap.PAGESIZE, sys.platform != "linux")
    if unsupported:
        return None
    rank_bytes = -(-(_SKEW_BYTES + nbytes) // page) * page
    start, total = neighbours.index(rank) * rank_bytes, len(neighbours) * rank_bytes
    memory = None
    with ExitStack() as opened:
        file = _common_file(agreement, neighbours, total, opened)
        if file is not None:
            with suppress(OSError):
                # Each rank allocates its own part, which places the pages near its core.
                os.posix_fallocate(file, start, rank_bytes)
                data = np.frombuffer(mmap.mmap(file, total), np.uint8)
                memory = SharedMemory(data, start + _SKEW_BYTES, rank_bytes - _SKEW_BYTES)
    return memory if agreement.everywhere(memory is not None) else None


def _common_file(
    agreement: Agreement, neighbours: list[int], nbytes: int, opened: ExitStack
) -> int | None:
    """A descriptor of a file that the first of `neighbours` makes, if it reaches this rank.

    It comes through a socket in Linux's abstract namespace, which is gone with its process. Unlike
    /proc/PID/fd, that also works where each rank has a user namespace or process ids of its own.
    """
    address, inbox, identity = f"\0redist-{secrets.token_hex(16)}", None, None
    with suppress(OSError):
        inbox = opened.enter_context(_socket())
        inbox.bind(address)
    addresses = agreement.gather(address)
    if agreement.comm.rank == neighbours[0]:
        with suppress(OSError), tempfile.TemporaryFile(dir=_DIRECTORY) as made:
            made.truncate(nbytes)
            for neighbour in neighbours:
                with _socket() as outbox:
                    outbox.connect(addresses[neighbour])
                    socket.send_fds(outbox, [b"."], [made.fileno()])
            identity = _identity(made.fileno())
    identity = agreement.gather(identity)[neighbours[0]]
    if inbox is not None:
        with suppress(OSError):
            for file in socket.recv_fds(inbox, 1, 1)[1]:
                opened.callback(os.close, file)
                if _identity(file) == identity:  # anyone may send to the socket
                    return file
    return None


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _identity(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_dev, status.st_ino
