"""The methods "packed" and "shared": messages as pipelines of cache-sized segments.

packed   The sender fills a ring of slots, and sends each as a message.
shared   Its ring is in the node's shared memory, and it sends only the slots' addresses.

Each end of a message is a generator, a *stream*, that does one segment in a tick. In a tick a rank
runs its senders, then its local copy, then its receivers, so all of them use the same few rows of a
tile while those are in cache. Receivers run one segment behind senders, which overlaps a segment's
packing with its predecessor's transfer. A stream waits only for what its peer does at an earlier
tick, so none deadlocks.
"""

from __future__ import annotations

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle, zip_longest
from typing import NamedTuple

from mpi4py import MPI

from redist.backends import copy
from redist.backends.copy import Array, pack, unpack
from redist.backends.mpi.comm import Context
from redist.backends.mpi.messages import Messages
from redist.typesys.chunks import Box

Stream = Iterator[None]
Sends = list[tuple[Array, list[int]]]
Kept = list[tuple[Array, Array]]
Receives = list[tuple[Array, int]]

DEPTH = 3  # slots in a ring: one being filled, one on its way, one being emptied
DATA, READY, DONE, SENDER, RECEIVER = range(5)  # tags
_NOTHING = (bytearray(), 0, MPI.BYTE)


class Streams:
    """Streams in segments of `slot_bytes`. With `adds`, what arrives is added to the target.

    A ring is the offsets of its slots.
    """

    def __init__(self, context: Context, slot_bytes: int, *, adds: bool) -> None:
        self._context, self._slot_bytes, self._adds = context, slot_bytes, adds

    def keep(self, source: Array, target: Array) -> Stream:
        # Keep in step with the receivers where they write the same cache lines.
        if self._adds or copy.run_bytes(target) < copy.run_bytes(source):
            yield
        for old, new in copy.paired(source, target, self._slot_bytes):
            new[...] = old
            yield

    def send_packed(self, box: Array, peers: list[int], scratch: Array, ring: range) -> Stream:
        send = self._context.comm.Isend

        def post(segment: Array, slot: int) -> list[MPI.Request]:
            if not segment.flags.c_contiguous:
                segment = pack(segment, scratch, slot)
            return [send((segment, MPI.BYTE), peer, DATA) for peer in peers]

        return self._send(box, ring, post)

    def send_shared(self, box: Array, peers: list[int], ring: range) -> Stream:
        comm, memory = self._context.comm, self._context.memory.bytes

        def post(segment: Array, slot: int) -> list[MPI.Request]:
            pack(segment, memory, slot)
            address = array("q", (slot,))
            requests: list[MPI.Request] = []
            for peer in peers:
                requests += comm.Irecv(_NOTHING, peer, DONE), comm.Isend(address, peer, READY)
            return requests

        return self._send(box, ring, post)

    def _send(
        self, box: Array, ring: range, post: Callable[[Array, int], list[MPI.Request]]
    ) -> Stream:
        """`post` sends a segment through a slot, and returns the requests that free the slot."""
        busy: deque[list[MPI.Request]] = deque()
        for segment, slot in zip(copy.opaque(box, self._slot_bytes), cycle(ring)):
            if len(busy) == DEPTH:
                self._context.wait(busy.popleft())
            busy.append(post(segment, slot))
            yield
        yield  # the receivers are one segment behind
        self._context.wait([request for requests in busy for request in requests])

    def receive_packed(self, box: Array, peer: int, scratch: Array, ring: range) -> Stream:
        def finish(request: MPI.Request, segment: Array, slot: int | None) -> None:
            self._context.wait([request])
            if slot is not None:
                unpack(segment, scratch, slot, adds=self._adds)

        previous = None
        for segment, slot in zip(self._target_segments(box), cycle(ring)):
            in_place = segment.flags.c_contiguous and not self._adds
            buffer = segment if in_place else scratch[slot : slot + segment.nbytes]
            request = self._context.comm.Irecv((buffer, MPI.BYTE), peer, DATA)
            if previous:
                finish(*previous)
            previous = request, segment, None if in_place else slot
            yield
        if previous:
            finish(*previous)

    def receive_shared(self, box: Array, peer: int) -> Stream:
        comm, wait, memory = self._context.comm, self._context.wait, self._context.memory.bytes
        address = array("q", (0,))
        for segment in self._target_segments(box):
            yield
            wait([comm.Irecv(address, peer, READY)])
            unpack(segment, memory, address[0], adds=self._adds)
            comm.Send(_NOTHING, peer, DONE)  # its receive was posted first, so this returns

    def _target_segments(self, box: Array) -> Iterator[Array]:
        return (copy.typed if self._adds else copy.opaque)(box, self._slot_bytes)


class Rings(NamedTuple):
    """A rank sends and receives at most `lanes` messages at a time, in segments of `slot_bytes`."""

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
    sends: list[tuple[Box, list[int]]]  # a box for several peers is packed once
    receives: list[tuple[Box, int]]


class Pipeline:
    """Runs messages in waves of `rings.lanes`. With `adds`, what arrives is added to what was kept.

    With `shared`, those within a node go through its shared memory. A call's scratch holds the
    private rings.
    """

    def __init__(
        self, context: Context, messages: Messages, rings: Rings, *, shared: bool, adds: bool
    ) -> None:
        self._context, self._kept, self._rings, self._adds = context, messages.kept, rings, adds
        peers = {message.peer for message in messages.sends + messages.receives if shared}
        self._near = {peer for peer in peers if context.hosts[peer] == context.hosts[context.rank]}

        waves: defaultdict[int, _Wave] = defaultdict(lambda: _Wave([], []), {0: _Wave([], [])})
        for turn, peer, box in sorted(messages.sends, key=lambda message: message[:2]):
            sends = waves[turn // rings.lanes].sends
            if alike := [others for other_box, others in sends if other_box == box]:
                alike[0].append(peer)
            else:
                sends.append((box, [peer]))
        for turn, peer, box in sorted(messages.receives, key=lambda message: message[:2]):
            waves[turn // rings.lanes].receives.append((box, peer))
        self._waves = [waves[number] for number in sorted(waves)]

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        kept = [(source[self._kept[0]], target[self._kept[1]])] if self._kept else []
        for wave in self._waves:
            sends = [(source[box], peers) for box, peers in wave.sends]
            self._run(sends, kept, [(target[box], peer) for box, peer in wave.receives], scratch)
            kept = []

    def _run(self, sends: Sends, kept: Kept, receives: Receives, scratch: Array) -> None:
        tick(self._streams(sends, kept, receives, scratch, self._rings.slot_bytes))

    def _streams(
        self, sends: Sends, kept: Kept, receives: Receives, scratch: Array, slot_bytes: int
    ) -> Iterator[Stream]:
        streams = Streams(self._context, slot_bytes, adds=self._adds)
        public, private = self._rings.slots(self._context.memory.start), self._rings.slots(0)
        for box, peers in sends:
            if near := [peer for peer in peers if peer in self._near]:
                yield streams.send_shared(box, near, next(public))
            if far := [peer for peer in peers if peer not in self._near]:
                yield streams.send_packed(box, far, scratch, next(private))
        yield from (streams.keep(*boxes) for boxes in kept)
        for box, peer in receives:
            if peer in self._near:
                yield streams.receive_shared(box, peer)
            else:
                yield streams.receive_packed(box, peer, scratch, next(private))


def tick(streams: Iterable[Stream]) -> None:
    """Advance all streams in turn, until the last has ended."""
    deque(zip_longest(*streams), maxlen=0)
