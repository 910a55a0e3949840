"""The methods "packed" and "shared": messages as pipelines of cache-sized segments.

packed   The sender fills a ring of slots, and sends each as a message.
shared   Its ring is in the node's shared memory, and it sends only the slots' addresses.

The two ends of a message first tell each other in which order their tiles lie in memory. The sender
reads in its own, and a receiver with another gets blocks that it can transpose in cache.

Each end of a message is a generator, a *stream*, that does one segment in a tick. In a tick a rank
runs its senders, then its local copy, then its receivers, so all of them use the same few rows of a
tile while those are in cache. Receivers run one segment behind senders, which overlaps a segment's
packing with its predecessor's transfer. A stream waits only for what its peer does at an earlier
tick, so none deadlocks.
"""

from __future__ import annotations

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, cycle
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from redist.backends.host import copy, strided
from redist.backends.host.copy import Array, pack, unpack
from redist.backends.host.strided import StridedBoxes
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.messages import Messages, addend_turn
from redist.typesys.chunks import Box
from redist.typesys.layout import Shape

Stream = Iterator[list[MPI.Request] | None]  # requests to wait for, or the end of a tick

DEPTH = 3  # slots in a ring: one being filled, one on its way, one being emptied
DATA, READY, DONE, SENDER, RECEIVER = range(5)  # tags
_ADDED_RUN_BYTES = 128  # shorter runs are packed more quickly than NumPy adds them
_NOTHING = (bytearray(), 0, MPI.BYTE)


class Flow(NamedTuple):
    """One end of a message in one call, with the `copy.ranks` of both ends' tiles.

    Most are one `box` that needs no transposing. It has its dimensions in the order of memory.
    """

    tile: Array
    boxes: StridedBoxes
    reading: Shape
    writing: Shape
    box: Array | None

    @classmethod
    def of(cls, tile: Array, boxes: StridedBoxes, reading: Shape, writing: Shape) -> Flow:
        plain = _plain(boxes, tile.shape, reading, writing)
        return cls(tile, boxes, reading, writing, plain and tile[plain[0]].transpose(plain[1]))

    def blocks(self, limit: int) -> Iterable[Array]:
        return self._blocks(limit) if self.box is None else [self.box]

    def _blocks(self, limit: int) -> Iterator[Array]:
        for cuts in strided.each_box(self.boxes):
            old, new = (strided.spread(cuts, end) for end in (self.reading, self.writing))
            yield from copy.blocks(strided.view(self.tile, cuts), old, new, limit)

    def segments(self, limit: int, *, typed: bool = False) -> Iterator[Array]:
        cut = copy.typed if typed else copy.opaque
        return chain.from_iterable(cut(block, limit) for block in self.blocks(limit))


@lru_cache(maxsize=1024)
def _plain(boxes: StridedBoxes, shape: Shape, *ranks: Shape) -> tuple[Box, Shape] | None:
    """The index of a flow's one box, if it has one, and the order of its dimensions."""
    if strided.count(boxes) != 1:
        return None
    [cuts] = strided.each_box([strided.clipped(boxes[0], shape)])
    _, lengths, runs, _ = zip(*cuts, strict=True)
    reading, writing = (copy.slowest_first(lengths, end) for end in ranks)
    plain = reading == writing and max(runs) == 1
    return (tuple(slice(cut.start, cut.stop) for cut in cuts), reading) if plain else None


Sends = list[tuple[Flow, list[int]]]  # what goes to several peers is packed once
Receives = list[tuple[Flow, int]]


class Streams:
    """Streams in segments of `slot_bytes`. A ring is the offsets of its slots.

    In a sum, `addends` has each rank's place. The first is copied, and the others are added to it.
    """

    def __init__(self, context: Context, slot_bytes: int, addends: Mapping[int, int]) -> None:
        self._context, self._slot_bytes, self._addends = context, slot_bytes, addends

    def _adds(self, rank: int) -> bool:
        return self._addends.get(rank, 0) > 0

    def keep(self, source: Flow, target: Flow, slot: Array) -> Stream:
        blocks = zip(source.blocks(self._slot_bytes), target.blocks(self._slot_bytes), strict=True)
        straight = source.box is not None or source.reading == source.writing
        straight &= not np.may_share_memory(source.tile, target.tile)  # or NumPy would allocate
        for number, (whole, place) in enumerate(blocks):
            # Keep in step with the receivers where they write the same cache lines.
            if not number and (self._addends or copy.run_bytes(place) < copy.run_bytes(whole)):
                yield None
            if self._adds(self._context.rank):
                addends, sums = (copy.typed(box, self._slot_bytes) for box in (whole, place))
                for old, new in zip(addends, sums, strict=True):
                    if copy.run_bytes(old) < _ADDED_RUN_BYTES:
                        dense: Array = np.ndarray(old.shape, old.dtype, slot)
                        copy.copy(old, dense)
                        old = dense
                    copy.add(new, old)
                    yield None
            elif not copy.coincide(whole, place):
                for old, new in copy.paired(whole, place, self._slot_bytes):
                    new[...] = old if straight else pack(old, slot, 0)
                    yield None

    def send_packed(self, flow: Flow, peers: list[int], scratch: Array, ring: range) -> Stream:
        send = self._context.comm.Isend

        def post(segment: Array, slot: int) -> list[MPI.Request]:
            if not segment.flags.c_contiguous:
                segment = pack(segment, scratch, slot)
            return [send((segment, MPI.BYTE), peer, DATA) for peer in peers]

        return self._send(flow, ring, post)

    def send_shared(self, flow: Flow, peers: list[int], ring: range) -> Stream:
        comm, memory = self._context.comm, self._context.memory.bytes

        def post(segment: Array, slot: int) -> list[MPI.Request]:
            pack(segment, memory, slot)
            address = array("q", (slot,))
            requests: list[MPI.Request] = []
            for peer in peers:
                requests += comm.Irecv(_NOTHING, peer, DONE), comm.Isend(address, peer, READY)
            return requests

        return self._send(flow, ring, post)

    def _send(
        self, flow: Flow, ring: range, post: Callable[[Array, int], list[MPI.Request]]
    ) -> Stream:
        """`post` sends a segment through a slot, and returns the requests that free the slot."""
        busy: deque[list[MPI.Request]] = deque()
        for segment, slot in zip(flow.segments(self._slot_bytes), cycle(ring)):
            if len(busy) == DEPTH:
                yield busy.popleft()
            busy.append(post(segment, slot))
            yield None
        yield None  # the receivers are one segment behind
        yield [request for requests in busy for request in requests]

    def receive_packed(self, flow: Flow, peer: int, scratch: Array, ring: range) -> Stream:
        adds = self._adds(peer)

        def finish(request: MPI.Request, segment: Array, slot: int | None) -> Work:
            yield [request]
            if slot is not None:
                unpack(segment, scratch, slot, adds=adds)

        previous: Iterable[list[MPI.Request]] = ()
        for segment, slot in zip(flow.segments(self._slot_bytes, typed=adds), cycle(ring)):
            in_place = segment.flags.c_contiguous and not adds
            buffer = segment if in_place else scratch[slot : slot + segment.nbytes]
            request = self._context.comm.Irecv((buffer, MPI.BYTE), peer, DATA)
            yield from previous
            previous = finish(request, segment, None if in_place else slot)
            yield None
        yield from previous

    def receive_shared(self, flow: Flow, peer: int) -> Stream:
        comm, memory = self._context.comm, self._context.memory.bytes
        address, adds = array("q", (0,)), self._adds(peer)
        for segment in flow.segments(self._slot_bytes, typed=adds):
            yield None
            yield [comm.Irecv(address, peer, READY)]
            unpack(segment, memory, address[0], adds=adds)
            comm.Send(_NOTHING, peer, DONE)  # its receive was posted first, so this returns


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


class Pipeline:
    """Runs messages: all at once, or `in_waves` of as many turns as there are lanes.

    With `addends`, which are ranks and their places, it adds what they hold in that order. With
    `shared`, messages within a node go through its shared memory. A call's scratch holds one slot,
    and then the private rings.
    """

    def __init__(
        self,
        context: Context,
        messages: Messages,
        rings: Rings,
        addends: Mapping[int, int],
        *,
        in_waves: bool,
        shared: bool,
    ) -> None:
        self._context, self._messages, self._rings = context, messages, rings
        self._addends, place = addends, addends.get(context.rank, 0)
        if place == 1 and not in_waves:  # the first two commute, and its own is quicker to copy
            self._addends = {rank: 1 - at if at < 2 else at for rank, at in addends.items()}
        peers = {message.peer for message in messages.sends + messages.receives if shared}
        self._near = {peer for peer in peers if context.hosts[peer] == context.hosts[context.rank]}

        waves: defaultdict[int, Messages] = defaultdict(lambda: Messages([], []))
        own = addend_turn(place, place)
        waves[own // rings.lanes if in_waves else 0] = Messages([], [], messages.kept)
        for message in sorted(messages.sends):
            waves[message.turn // rings.lanes if in_waves else 0].sends.append(message)
        for message in sorted(messages.receives):
            waves[message.turn // rings.lanes if in_waves else 0].receives.append(message)
        self._waves = [waves[number] for number in sorted(waves)]

    def __call__(self, source: Array, target: Array, scratch: Array) -> Work:
        sends, receives, _ = self._messages
        # Addends must all be cut alike, to be added in one order.
        sums = bool(self._addends)
        old, new = (tuple(range(t.ndim)) if sums else copy.ranks(t) for t in (source, target))
        told = {m.peer: old for m in sends}, {m.peer: new for m in receives}
        writers, readers = told if sums else (yield from _swap(self._context, *told))
        for wave in self._waves:
            alike = defaultdict(list)
            for _, peer, boxes in wave.sends:
                alike[boxes, writers[peer]].append(peer)
            kept = Flow.of(source, wave.kept[0], old, new), Flow.of(target, wave.kept[1], old, new)
            streams = self._streams(
                [(Flow.of(source, s, old, theirs), peers) for (s, theirs), peers in alike.items()],
                kept,
                [(Flow.of(target, s, readers[peer], new), peer) for _, peer, s in wave.receives],
                scratch,
            )
            yield from _tick(streams)

    def _streams(
        self, sends: Sends, kept: tuple[Flow, Flow], receives: Receives, scratch: Array
    ) -> Iterator[Stream]:
        streams = Streams(self._context, self._rings.slot_bytes, self._addends)
        public = self._rings.slots(self._context.memory.start)
        private = self._rings.slots(self._rings.slot_bytes)
        for flow, peers in sends:
            if near := [peer for peer in peers if peer in self._near]:
                yield streams.send_shared(flow, near, next(public))
            if far := [peer for peer in peers if peer not in self._near]:
                yield streams.send_packed(flow, far, scratch, next(private))
        writers = [(self._context.rank, streams.keep(*kept, scratch))]
        for flow, peer in receives:
            if peer in self._near:
                writers.append((peer, streams.receive_shared(flow, peer)))
            else:
                writers.append((peer, streams.receive_packed(flow, peer, scratch, next(private))))
        if self._addends:
            writers.sort(key=lambda writer: self._addends[writer[0]])
        yield from (stream for _, stream in writers)


def _tick(streams: Iterable[Stream]) -> Work:
    """Advance all streams in turn, until the last has ended."""
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        for requests in stream:
            if requests is None:
                waiting.append(stream)
                break
            yield requests


def _swap(
    context: Context, *told: Mapping[int, Sequence[int]]
) -> Generator[list[MPI.Request], None, list[dict[int, Shape]]]:
    """Tell the peers of outgoing and of incoming messages some words, and hear as many."""
    comm, requests = context.comm, []
    heard: list[dict[int, array[int]]] = [{}, {}]
    for side, ours, theirs in (0, SENDER, RECEIVER), (1, RECEIVER, SENDER):
        for peer, words in told[side].items():
            requests.append(comm.Isend((array("q", words), MPI.BYTE), peer, ours))
            heard[side][peer] = inbox = array("q", words)
            requests.append(comm.Irecv((inbox, MPI.BYTE), peer, theirs))
    yield requests
    return [{peer: tuple(words) for peer, words in side.items()} for side in heard]
