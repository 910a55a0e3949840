"""The methods "packed" and "shared": messages stream through rings of cache-sized slots.

Each message is a generator that handles one piece in a tick. In a tick a rank runs its senders,
then its local copy, then its receivers, so all read the same few rows of the tile while those are
in cache. Receivers run one piece behind, which overlaps a piece's packing with its predecessor's
transfer. A stream waits only for what its peer does at an earlier tick, so none deadlocks.

"packed" sends each slot as a message. "shared" keeps the slots in the node's shared memory and
sends only their addresses; between nodes it does as "packed" does.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, cycle, zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np
from mpi4py import MPI

from redist.backends.mpi import pieces
from redist.backends.mpi.frame import Box
from redist.backends.mpi.link import Link
from redist.backends.mpi.pieces import Array
from redist.backends.mpi.route import Route

Stream: TypeAlias = Iterator[None]

DEPTH = 3  # slots in a ring: one being filled, one on its way, one being emptied
_DATA, _READY, _DONE = range(3)  # tags
_NOTHING = (bytearray(), 0, MPI.BYTE)


class Rings(NamedTuple):
    """A rank sends and receives at most `lanes` messages at a time, in pieces of `slot_bytes`."""

    lanes: int
    slot_bytes: int

    @property
    def one_way_bytes(self) -> int:
        return self.lanes * DEPTH * self.slot_bytes

    def slots(self, start: int) -> Iterator[range]:
        """The offsets of the slots of one ring after another."""
        size = DEPTH * self.slot_bytes
        return (range(first, first + size, self.slot_bytes) for first in count(start, size))


class _Wave(NamedTuple):
    """The messages that are under way together, each marked True if it goes by shared memory."""

    sends: list[tuple[Box, bool, list[int]]]  # a box for several peers is packed once
    receives: list[tuple[Box, bool, int]]


class Streams:
    """Runs a route. With `adds`, what arrives is added to the box that was kept."""

    def __init__(self, link: Link, route: Route, rings: Rings, *, shared: bool, adds: bool) -> None:
        self._link, self._kept, self._rings, self._adds = link, route.kept, rings, adds

        def near(peer: int) -> bool:
            return shared and link.hosts[peer] == link.hosts[link.rank]

        waves: dict[int, _Wave] = {0: _Wave([], [])}
        for turn, peer, box in sorted(route.sends, key=lambda part: part[:2]):
            sends = waves.setdefault(turn // rings.lanes, _Wave([], [])).sends
            alike = [peers for *key, peers in sends if key == [box, near(peer)]]
            if alike:
                alike[0].append(peer)
            else:
                sends.append((box, near(peer), [peer]))
        for turn, peer, box in sorted(route.receives, key=lambda part: part[:2]):
            wave = waves.setdefault(turn // rings.lanes, _Wave([], []))
            wave.receives.append((box, near(peer), peer))
        self._waves = [waves[number] for number in sorted(waves)]

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        kept = self._kept
        for sends, receives in self._waves:
            private = self._rings.slots(0)
            public = self._rings.slots(self._link.memory.start)
            streams = [
                self._send_shared(source[box], peers, next(public))
                if near
                else self._send_packed(source[box], peers, scratch, next(private))
                for box, near, peers in sends
            ]
            if kept is not None:
                streams.append(self._keep(source[kept[0]], target[kept[1]]))
                kept = None
            streams += [
                self._receive_shared(target[box], peer)
                if near
                else self._receive_packed(target[box], peer, scratch, next(private))
                for box, near, peer in receives
            ]
            deque(zip_longest(*streams), maxlen=0)

    def _keep(self, source: Array, target: Array) -> Stream:
        # Keep in step with the receivers where they write the same cache lines.
        if self._adds or pieces.run_bytes(target) < pieces.run_bytes(source):
            yield
        for old, new in pieces.paired(source, target, self._rings.slot_bytes):
            new[...] = old
            yield

    def _send_packed(self, box: Array, peers: list[int], scratch: Array, ring: range) -> Stream:
        send = self._link.comm.Isend

        def post(piece: Array, slot: int) -> list[MPI.Request]:
            if not piece.flags.c_contiguous:
                piece = _pack(piece, scratch, slot)
            return [send((piece, MPI.BYTE), peer, _DATA) for peer in peers]

        return self._send(box, ring, post)

    def _send_shared(self, box: Array, peers: list[int], ring: range) -> Stream:
        comm, memory = self._link.comm, self._link.memory.bytes

        def post(piece: Array, slot: int) -> list[MPI.Request]:
            _pack(piece, memory, slot)
            address = array("q", (slot,))
            requests: list[MPI.Request] = []
            for peer in peers:
                requests += comm.Irecv(_NOTHING, peer, _DONE), comm.Isend(address, peer, _READY)
            return requests

        return self._send(box, ring, post)

    def _send(
        self, box: Array, ring: range, post: Callable[[Array, int], list[MPI.Request]]
    ) -> Stream:
        """`post` sends a piece through a slot, and returns the requests that free the slot."""
        busy: deque[list[MPI.Request]] = deque()
        for piece, slot in zip(pieces.opaque(box, self._rings.slot_bytes), cycle(ring)):
            if len(busy) == DEPTH:
                self._link.wait(busy.popleft())
            busy.append(post(piece, slot))
            yield
        yield  # the receivers are one piece behind
        self._link.wait([request for requests in busy for request in requests])

    def _receive_packed(self, box: Array, peer: int, scratch: Array, ring: range) -> Stream:
        def finish(request: MPI.Request, piece: Array, slot: int | None) -> None:
            self._link.wait([request])
            if slot is not None:
                self._unpack(piece, scratch, slot)

        previous = None
        for piece, slot in zip(self._target_pieces(box), cycle(ring)):
            direct = piece.flags.c_contiguous and not self._adds
            buffer = piece if direct else scratch[slot : slot + piece.nbytes]
            request = self._link.comm.Irecv((buffer, MPI.BYTE), peer, _DATA)
            if previous:
                finish(*previous)
            previous = request, piece, None if direct else slot
            yield
        if previous:
            finish(*previous)

    def _receive_shared(self, box: Array, peer: int) -> Stream:
        comm, wait, memory = self._link.comm, self._link.wait, self._link.memory.bytes
        address = array("q", (0,))
        for piece in self._target_pieces(box):
            yield
            wait([comm.Irecv(address, peer, _READY)])
            self._unpack(piece, memory, address[0])
            comm.Send(_NOTHING, peer, _DONE)  # its receive was posted first, so this returns

    def _target_pieces(self, box: Array) -> Iterator[Array]:
        return (pieces.typed if self._adds else pieces.opaque)(box, self._rings.slot_bytes)

    def _unpack(self, piece: Array, memory: Array, slot: int) -> None:
        staged = np.ndarray(piece.shape, piece.dtype, memory, slot)
        if self._adds:
            with np.errstate(all="ignore"):  # an overflow must not raise on one rank alone
                np.add(piece, staged, out=piece)
        else:
            piece[...] = staged


def _pack(piece: Array, memory: Array, slot: int) -> Array:
    staged: Array = np.ndarray(piece.shape, piece.dtype, memory, slot)
    staged[...] = piece
    return staged
