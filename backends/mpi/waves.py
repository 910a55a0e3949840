"""The methods "packed", "shared" and "direct": a route as waves of concurrent streams.

In a tick a rank runs its senders, then its local copy, then its receivers, so all of them use the
same few rows of a tile while those are in cache.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import count, zip_longest
from typing import NamedTuple, TypeAlias

from redist.backends.mpi.direct import Copies, Peers
from redist.backends.mpi.frame import Box
from redist.backends.mpi.link import Link
from redist.backends.mpi.pieces import CACHE_BYTES, Array
from redist.backends.mpi.route import Route
from redist.backends.mpi.streams import DEPTH, Stream, Streams

_Sends: TypeAlias = list[tuple[Array, list[int]]]
_Receives: TypeAlias = list[tuple[Array, int]]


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
    sends: list[tuple[Box, list[int]]]  # a box for several peers is packed once
    receives: list[tuple[Box, int]]


class Waves:
    """Runs a route by `method`. With `adds`, what arrives is added to the box that was kept.

    A call's scratch holds the slot of "direct", if that is the method, and then the private rings.
    """

    def __init__(self, link: Link, route: Route, rings: Rings, method: str, *, adds: bool) -> None:
        self._link, self._kept, self._rings, self._adds = link, route.kept, rings, adds
        self._direct = method == "direct" and not adds  # a sum that failed could not be repeated
        peers = {part.peer for part in route.sends + route.receives if method != "packed"}
        self._near = {peer for peer in peers if link.hosts[peer] == link.hosts[link.rank]}

        waves: defaultdict[int, _Wave] = defaultdict(lambda: _Wave([], []), {0: _Wave([], [])})
        for turn, peer, box in sorted(route.sends, key=lambda part: part[:2]):
            sends = waves[turn // rings.lanes].sends
            if alike := [others for other_box, others in sends if other_box == box]:
                alike[0].append(peer)
            else:
                sends.append((box, [peer]))
        for turn, peer, box in sorted(route.receives, key=lambda part: part[:2]):
            waves[turn // rings.lanes].receives.append((box, peer))
        self._waves = [waves[number] for number in sorted(waves)]

    def __call__(self, source: Array, target: Array, scratch: Array) -> None:
        kept = [(source[self._kept[0]], target[self._kept[1]])] if self._kept else []
        for wave in self._waves:
            sends = [(source[box], peers) for box, peers in wave.sends]
            receives = [(target[box], peer) for box, peer in wave.receives]
            if self._direct:
                self._run_directly(sends, kept, receives, scratch)
            else:
                _tick(self._streams(sends, kept, receives, scratch, self._rings.slot_bytes))
            kept = []

    def _streams(
        self,
        sends: _Sends,
        kept: list[tuple[Array, Array]],
        receives: _Receives,
        scratch: Array,
        slot_bytes: int,
    ) -> Iterator[Stream]:
        streams = Streams(self._link, slot_bytes, adds=self._adds)
        public, private = self._rings.slots(self._link.memory.start), self._rings.slots(0)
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

    def _run_directly(
        self, sends: _Sends, kept: list[tuple[Array, Array]], receives: _Receives, scratch: Array
    ) -> None:
        """Copy what can be copied. Stream the rest beside that, and afterwards what failed."""
        rings, memory = self._rings, self._link.memory
        outgoing = {peer: box for box, peers in sends for peer in peers}
        incoming = {peer: box for box, peer in receives}
        near = ({p: side[p] for p in side.keys() & self._near} for side in (outgoing, incoming))
        copies = Copies(self._link, *near)
        rest = Peers(
            outgoing.keys() - copies.taken.outgoing, incoming.keys() - copies.taken.incoming
        )
        slot, scratch = scratch[: rings.slot_bytes], scratch[rings.slot_bytes :]
        if not any(rest):
            # No peer depends on this rank's pieces, and its idle rings have room for larger ones.
            slot = memory.bytes[memory.start :][
                : max(min(rings.one_way_bytes, CACHE_BYTES), slot.size)
            ]

        def streams(some: Peers, kept: list[tuple[Array, Array]], size: int) -> Iterator[Stream]:
            out = [(box, [p for p in peers if p in some.outgoing]) for box, peers in sends]
            into = [(box, peer) for box, peer in receives if peer in some.incoming]
            return self._streams(out, kept, into, scratch, size)

        pushes = [copies.push(box, peers, slot) for box, peers in sends]
        pulls = [copies.pull(box, peer, slot) for box, peer in receives]
        _tick([*pushes, *streams(rest, kept, slot.size), *pulls])
        if any(failed := copies.finish()):
            _tick(streams(failed, [], rings.slot_bytes))


def _tick(streams: Iterable[Stream]) -> None:
    """Advance all streams in turn, until the last has ended."""
    deque(zip_longest(*streams), maxlen=0)
