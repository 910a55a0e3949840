"""The ways in which one end of a message handles it, a cache-sized piece at a time.

Each is a generator that does one piece in a tick. Receivers run one piece behind senders, which
overlaps a piece's packing with its predecessor's transfer. A stream waits only for what its peer
does at an earlier tick, so none deadlocks.

packed   The sender fills a ring of slots, and sends each as a message.
shared   Its ring is in the node's shared memory, and it sends only the slots' addresses.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import TypeAlias

import numpy as np
from mpi4py import MPI

from redist.backends.mpi import pieces
from redist.backends.mpi.link import Link
from redist.backends.mpi.pieces import Array

Stream: TypeAlias = Iterator[None]

DEPTH = 3  # slots in a ring: one being filled, one on its way, one being emptied
DATA, READY, DONE, SENDER, RECEIVER = range(5)  # tags
_NOTHING = (bytearray(), 0, MPI.BYTE)


class Streams:
    """Streams in pieces of `slot_bytes`. With `adds`, what arrives is added to the target.

    A ring is the offsets of its slots.
    """

    def __init__(self, link: Link, slot_bytes: int, *, adds: bool) -> None:
        self._link, self._slot_bytes, self._adds = link, slot_bytes, adds

    def keep(self, source: Array, target: Array) -> Stream:
        # Keep in step with the receivers where they write the same cache lines.
        if self._adds or pieces.run_bytes(target) < pieces.run_bytes(source):
            yield
        for old, new in pieces.paired(source, target, self._slot_bytes):
            new[...] = old
            yield

    def send_packed(self, box: Array, peers: list[int], scratch: Array, ring: range) -> Stream:
        send = self._link.comm.Isend

        def post(piece: Array, slot: int) -> list[MPI.Request]:
            if not piece.flags.c_contiguous:
                piece = pack(piece, scratch, slot)
            return [send((piece, MPI.BYTE), peer, DATA) for peer in peers]

        return self._send(box, ring, post)

    def send_shared(self, box: Array, peers: list[int], ring: range) -> Stream:
        comm, memory = self._link.comm, self._link.memory.bytes

        def post(piece: Array, slot: int) -> list[MPI.Request]:
            pack(piece, memory, slot)
            address = array("q", (slot,))
            requests: list[MPI.Request] = []
            for peer in peers:
                requests += comm.Irecv(_NOTHING, peer, DONE), comm.Isend(address, peer, READY)
            return requests

        return self._send(box, ring, post)

    def _send(
        self, box: Array, ring: range, post: Callable[[Array, int], list[MPI.Request]]
    ) -> Stream:
        """`post` sends a piece through a slot, and returns the requests that free the slot."""
        busy: deque[list[MPI.Request]] = deque()
        for piece, slot in zip(pieces.opaque(box, self._slot_bytes), cycle(ring)):
            if len(busy) == DEPTH:
                self._link.wait(busy.popleft())
            busy.append(post(piece, slot))
            yield
        yield  # the receivers are one piece behind
        self._link.wait([request for requests in busy for request in requests])

    def receive_packed(self, box: Array, peer: int, scratch: Array, ring: range) -> Stream:
        def finish(request: MPI.Request, piece: Array, slot: int | None) -> None:
            self._link.wait([request])
            if slot is not None:
                unpack(piece, scratch, slot, adds=self._adds)

        previous = None
        for piece, slot in zip(self._target_pieces(box), cycle(ring)):
            in_place = piece.flags.c_contiguous and not self._adds
            buffer = piece if in_place else scratch[slot : slot + piece.nbytes]
            request = self._link.comm.Irecv((buffer, MPI.BYTE), peer, DATA)
            if previous:
                finish(*previous)
            previous = request, piece, None if in_place else slot
            yield
        if previous:
            finish(*previous)

    def receive_shared(self, box: Array, peer: int) -> Stream:
        comm, wait, memory = self._link.comm, self._link.wait, self._link.memory.bytes
        address = array("q", (0,))
        for piece in self._target_pieces(box):
            yield
            wait([comm.Irecv(address, peer, READY)])
            unpack(piece, memory, address[0], adds=self._adds)
            comm.Send(_NOTHING, peer, DONE)  # its receive was posted first, so this returns

    def _target_pieces(self, box: Array) -> Iterator[Array]:
        return (pieces.typed if self._adds else pieces.opaque)(box, self._slot_bytes)


def pack(piece: Array, memory: Array, slot: int) -> Array:
    staged: Array = np.ndarray(piece.shape, piece.dtype, memory, slot)
    staged[...] = piece
    return staged


def unpack(piece: Array, memory: Array, slot: int, *, adds: bool = False) -> None:
    staged = np.ndarray(piece.shape, piece.dtype, memory, slot)
    if adds:
        with np.errstate(all="ignore"):  # an overflow must not raise on one rank alone
            np.add(piece, staged, out=piece)
    else:
        piece[...] = staged
