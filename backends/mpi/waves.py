"""The methods "packed", "shared" and "direct": a route as waves of concurrent streams.

In a tick a rank runs its senders, then its local copy, then its receivers, so all of them use the
same few rows of a tile while those are in cache.
"""

from __future__ import annotations

from array import array
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count, zip_longest
from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi import direct
from redist.backends.mpi.direct import Place
from redist.backends.mpi.frame import Box
from redist.backends.mpi.link import Link
from redist.backends.mpi.pieces import CACHE_BYTES, Array, run, run_bytes
from redist.backends.mpi.route import Route
from redist.backends.mpi.streams import DEPTH, DONE, NOTHING, READY, SOURCE, TARGET, Streams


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
        self._direct = method == "direct"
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
            self._run(sends, kept, receives, scratch)
            kept = []

    def _run(
        self,
        sends: list[tuple[Array, list[int]]],
        kept: list[tuple[Array, Array]],
        receives: list[tuple[Array, int]],
        scratch: Array,
    ) -> None:
        link, rings = self._link, self._rings
        targets, sources = self._swap_places(sends, receives) if self._direct else ({}, {})
        out = {
            p: self._way(box, p, targets.get(p), sending=True)
            for box, peers in sends
            for p in peers
        }
        into = {p: self._way(box, p, sources.get(p), sending=False) for box, p in receives}
        slot_bytes, slot = rings.slot_bytes, scratch
        if self._direct and {*out.values(), *into.values()} <= {"push", "pull"}:
            # No peer depends on this rank's pieces, and its idle rings have room for larger ones.
            slot_bytes = max(min(rings.one_way_bytes, CACHE_BYTES), slot_bytes)
            slot = link.memory.bytes[link.memory.start :][:slot_bytes]
        streams = Streams(link, slot_bytes, adds=self._adds)
        public, private = (
            rings.slots(link.memory.start),
            rings.slots(rings.slot_bytes * self._direct),
        )

        running = []
        for box, peers in sends:
            if pushed := {peer: targets[peer] for peer in peers if out[peer] == "push"}:
                running.append(streams.push(box, pushed, slot))
            if near := [peer for peer in peers if out[peer] == "shared"]:
                running.append(streams.send_shared(box, near, next(public)))
            if far := [peer for peer in peers if out[peer] == "packed"]:
                running.append(streams.send_packed(box, far, scratch, next(private)))
        running += [streams.keep(*boxes) for boxes in kept]
        for box, peer in receives:
            if into[peer] == "pull":
                running.append(streams.pull(box, peer, sources[peer], slot))
            elif into[peer] == "shared":
                running.append(streams.receive_shared(box, peer))
            elif into[peer] == "packed":
                running.append(streams.receive_packed(box, peer, scratch, next(private)))
        deque(zip_longest(*running), maxlen=0)
        if self._direct:
            self._confirm(out, into)

    def _confirm(self, out: dict[int, str], into: dict[int, str]) -> None:
        """No rank goes on while another still reads or writes its tiles."""
        send, receive = self._link.comm.Isend, self._link.comm.Irecv
        requests = [send(NOTHING, peer, READY) for peer, way in out.items() if way == "push"]
        requests += [send(NOTHING, peer, DONE) for peer, way in into.items() if way == "pull"]
        requests += [receive(NOTHING, peer, READY) for peer, way in into.items() if way == "push"]
        requests += [receive(NOTHING, peer, DONE) for peer, way in out.items() if way == "pull"]
        self._link.wait(requests)

    def _way(self, box: Array, peer: int, there: Place | None, *, sending: bool) -> str:
        """How a message goes. Both ends agree, and the one with the shorter runs does the work."""
        if there is not None:
            ours, theirs = run_bytes(box), run(box.shape, there.strides, box.itemsize)[0]
            source, target = (ours, theirs) if sending else (theirs, ours)
            if target > source and target >= direct.REMOTE_RUN_BYTES and not self._adds:
                return "push"
            if source >= direct.REMOTE_RUN_BYTES:
                return "pull"
        return "shared" if peer in self._near else "packed"

    def _swap_places(
        self, sends: list[tuple[Array, list[int]]], receives: list[tuple[Array, int]]
    ) -> tuple[dict[int, Place], dict[int, Place]]:
        """Tell the neighbours where their boxes lie here, and hear where they lie there."""
        comm = self._link.comm
        requests: list[MPI.Request] = []

        def swap(box: Array, peer: int, ours: int, theirs: int) -> array[int]:
            here = array("q", (box.ctypes.data, *box.strides))
            there = here[:]
            requests.extend((comm.Irecv(there, peer, theirs), comm.Isend(here, peer, ours)))
            return there

        near = self._near
        outgoing = [(box, peer) for box, peers in sends for peer in peers]
        targets = {p: swap(box, p, SOURCE, TARGET) for box, p in outgoing if p in near and box.size}
        sources = {p: swap(box, p, TARGET, SOURCE) for box, p in receives if p in near and box.size}
        self._link.wait(requests)
        return _places(targets), _places(sources)


def _places(heard: dict[int, array[int]]) -> dict[int, Place]:
    return {peer: Place(words[0], tuple(words[1:])) for peer, words in heard.items()}
