"""Selects a method for each step and sets it up. All ranks select alike, from their common `Load`.

The figures are rounded from `python -m benchmarks.mpi methods --verbose`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from redist.backends.host import strided
from redist.backends.host.copy import CACHE_BYTES, Array
from redist.backends.mpi import halos
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.halos import WIDENING, Extras
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import Load, Messages, RankStep
from redist.backends.mpi.methods.binding import MOST_BOXES
from redist.backends.mpi.methods.datatypes import OPEN_MPI
from redist.backends.mpi.methods.pipeline import DEPTH, Pipeline, Rings
from redist.backends.mpi.methods.posted import Posted
from redist.backends.mpi.methods.sums import AllReduce
from redist.typesys.custom.layout import halo_of
from redist.typesys.steps import SUMMING, AnyStep

METHODS = ("datatypes", "packed", "shared")  # each needs more than the one before


class _Library(NamedTuple):
    """What an MPI library spends on a derived datatype, beyond the time of a stream."""

    long_run_bytes: int  # runs of this length cost nothing; the rest is for shorter ones
    run_seconds: float
    byte_seconds: float
    oversubscribed_byte_seconds: float  # where ranks share a core
    cached_bytes: int  # of traffic, up to which its small fragments beat a stream's segments


_OPEN_MPI = _Library(2**12, 8e-9, 0.15e-9, 0, 2**23)
_MPICH = _Library(2**14, 150e-9, 0.15e-9, 5e-9, 0)
_LIBRARY = _OPEN_MPI if OPEN_MPI else _MPICH
_STREAM_SECONDS, _SEGMENT_SECONDS = 140e-6, 10e-6  # of Python
_LARGE_BYTES = 3 * CACHE_BYTES  # a shorter message does not repay the words that its ends swap
_PACKED_BYTES = 6 * CACHE_BYTES  # of all a rank's messages, if they are posted at once
_SHORT_RUN_BYTES = 32  # NumPy packs such runs more quickly, even in cache
_FACE_RUN_BYTES = 1024  # a halo's faces with such runs need no packing
_WAVES = 8  # MPI may buffer addends that wait for their turn, so only so many rooms are posted

_MAX_LANES = 8
_RING_BYTES = 6 * CACHE_BYTES  # all of a rank's outgoing slots
_MIN_SLOT_BYTES = 64 * 1024  # rather fewer messages at a time than smaller segments


def _method(asked: str | None, step: AnyStep, load: Load, room: int, context: Context) -> str:
    """`asked`, or else the quickest method; in either case one that `context` and `room` allow."""
    streamed = "shared" if load.near else "packed"
    if step.kind == "reduce_scatter" and load.total_bytes > _WAVES * min(room, _PACKED_BYTES):
        return streamed
    if not load.peers or room <= min(load.message_bytes // 64, 4096):
        return "datatypes"  # there is nothing to pack, or the plan's bound leaves no room for it
    if asked in METHODS:
        return min(streamed, asked, key=METHODS.index)
    if load.far and load.message_bytes >= CACHE_BYTES:
        return streamed  # over TCP, one long message holds up the one in the other direction
    if _updates(step) and (load.total_bytes <= room or load.run_bytes >= _FACE_RUN_BYTES):
        return "datatypes"  # which alone wraps a tile first, and sends a face as one run
    copies = step.kind not in SUMMING
    if not copies and load.peers == 1 and load.message_bytes >= CACHE_BYTES:
        return streamed  # which adds each segment while it is in cache
    if copies and load.message_bytes >= _LARGE_BYTES * load.boxes:
        return streamed  # which alone follows the tiles' real strides; but see `_may_post`
    packs = load.total_bytes <= min(room, _PACKED_BYTES) and load.boxes <= MOST_BOXES
    if copies and (packs or load.run_bytes >= _LIBRARY.long_run_bytes):
        return "datatypes"
    byte_seconds = (
        _LIBRARY.oversubscribed_byte_seconds
        if copies and context.oversubscribed
        else _LIBRARY.byte_seconds
    )
    by_datatypes = load.runs * _LIBRARY.run_seconds + load.message_bytes * byte_seconds
    segments = load.boxes + load.message_bytes / _rings(streamed, step, load, room).slot_bytes
    return "datatypes" if by_datatypes < _STREAM_SECONDS + segments * _SEGMENT_SECONDS else streamed


def _may_post(load: Load, context: Context) -> bool:
    """Whether large messages are quicker by datatypes, as long as the tiles are in order."""
    if load.far or load.message_bytes < _LARGE_BYTES * load.boxes:
        return False
    if context.oversubscribed and _LIBRARY.oversubscribed_byte_seconds:
        return False
    if load.total_bytes <= _LIBRARY.cached_bytes:
        return load.run_bytes > _SHORT_RUN_BYTES
    return load.run_bytes >= _LIBRARY.long_run_bytes and not load.rereads


def _updates(step: AnyStep) -> bool:
    """Whether it only fills the ghost cells of a halo."""
    return step.kind == "exchange" and step.before == step.after and bool(halo_of(step.after))


def _rings(method: str, step: AnyStep, load: Load, room: int) -> Rings:
    """As many lanes as there are peers, and slots as large as is useful, within `room` in all."""
    if method == "packed":
        one_way = room * 3 // 7  # and one more slot
    elif load.far:
        one_way = room // 4  # private rings both ways, shared ones, and one more slot
    else:
        one_way = room * 2 // 3  # only senders have rings, but they show in the readers' RSS too
    one_way, itemsize = min(one_way, _RING_BYTES), step.dtype.itemsize
    wanted = min(max(load.message_bytes, itemsize), CACHE_BYTES)
    lanes = max(1, min(load.peers, _MAX_LANES, one_way // (DEPTH * min(wanted, _MIN_SLOT_BYTES))))
    slot_bytes = min(-(-wanted // 64), one_way // (DEPTH * lanes) // 64) * 64  # whole cache lines
    return Rings(lanes, max(slot_bytes, itemsize))


_Run = Callable[[Sequence[Array], Sequence[Array], Array], Work]


class Stage(NamedTuple):
    """A step, ready for the fields' sources and targets, and `scratch_bytes` for each field.

    `run` is the quickest way. `start` never waits inside MPI, and posts all that it can at once.
    If it `may_post`, `start` is quicker still where all ranks' tiles lie in the expected order.
    """

    run: _Run
    start: _Run
    scratch_bytes: int = 0
    may_post: bool = False


class Loaded(NamedTuple):
    part: RankStep
    own: Load
    largest: Load  # over all ranks


@dataclass
class StageMaker:
    """Sets up steps, by the method that is `asked` for if any. `owner` gets their MPI handles."""

    context: Context
    agreement: Agreement
    asked: str | None
    owner: Handles

    def stages(self, steps: Sequence[Loaded], room: int, spare: int) -> list[Stage]:
        """Collectively, within `room` bytes for buffers and `spare` ones for Python's objects."""
        ways = {(self._method(part, load, room), load.far) for part, _, load in steps}
        if len(ways) > 1 and any(method == "shared" for method, _ in ways):
            room = room * 3 // 5  # they take turns in scratch, but shared rings stay beside it
        return [self._stage(*each, room, spare // len(steps)) for each in steps]

    def posted(self, part: RankStep, messages: Messages, extras: Extras, spare: int) -> Posted:
        """The method "datatypes" for any step but an all-reduce. A rank sets it up alone."""
        return self.owner.own(Posted(self.context, part, messages, extras, spare))

    def _method(self, part: RankStep, load: Load, room: int) -> str:
        return _method(self.asked, part.step, load, room, self.context)

    def _stage(self, part: RankStep, own: Load, load: Load, room: int, spare: int) -> Stage:
        step, messages, extras = part.step, part.messages, Extras()
        if step.kind == "exchange_add":
            extras = halos.addends(part, room // 2)
            room = max(room - extras.piece, 0)
        method = self._method(part, load, room)
        if method != "datatypes":
            return self._streamed(part, extras, load, method, room, spare)
        room = min(room, _PACKED_BYTES) if step.kind in SUMMING else room
        if step.kind == "all_reduce":
            return self._all_reduce(part, room)
        if step.kind == "reduce_scatter":
            messages, extras = part.listed(part.copying), halos.addends(part, room * 3 // 4)
            room = max(room - extras.inbox, 0)
        elif step.kind == "unreduce":
            extras = Extras(zeros=halos.zeros(part))
        elif _updates(step) and load.total_bytes <= WIDENING * room:
            messages, extras = halos.widened(part)
            room -= extras.piece
        boxes = sum(len(m.boxes) for m in (*messages.sends, *messages.receives, *extras.sends))
        more = strided.size(box for m in extras.sends for box in m.boxes)
        more += 2 * strided.size(extras.blanks)  # sent and received
        aligned = own.total_bytes + more * step.dtype.itemsize + 64 * boxes
        packed_bytes = min(aligned, room, room if _updates(step) else _PACKED_BYTES)
        posted = self.posted(part, messages, extras, spare + room - packed_bytes)
        return Stage(posted, posted, extras.inbox + packed_bytes)

    def _streamed(
        self, part: RankStep, extras: Extras, load: Load, method: str, room: int, spare: int
    ) -> Stage:
        step, context = part.step, self.context
        rings = _rings(method, step, load, room)
        shared = method == "shared" and context.reserve_shared(self.agreement, rings.one_way_bytes)
        rings = rings if shared else _rings("packed", step, load, room)
        scratch_bytes = rings.slot_bytes + 2 * rings.one_way_bytes * (load.far or not shared)

        def pipeline(messages: Messages, *, adds: bool) -> Pipeline:
            addends, in_waves = part.places if adds else {}, load.peers > rings.lanes
            return Pipeline(context, messages, rings, addends, in_waves=in_waves, shared=shared)

        if step.kind == "all_reduce":
            addends, totals = part.all_reduce_messages()
            scatter, gather = pipeline(addends, adds=True), pipeline(totals, adds=False)
            run = _in_turn(lambda a, b, slots: chain(scatter(a, b, slots), gather(b, b, slots)))
        else:
            run = _in_turn(pipeline(part.messages, adds=step.kind in SUMMING))
        if step.kind in SUMMING:
            return Stage(run, run, scratch_bytes)
        start = self.posted(part, part.messages, extras, spare)
        if not extras.piece:
            may_post = self.asked not in METHODS and _may_post(load, context)
            return Stage(run, start, scratch_bytes, may_post)
        sums = self.posted(part, Messages([], []), extras, spare)
        return Stage(
            lambda *arrays: chain(run(*arrays), sums(*arrays)),
            start,
            max(scratch_bytes, extras.inbox),
        )

    def _all_reduce(self, part: RankStep, room: int) -> Stage:
        step, context = part.step, self.context
        comm = context.group(self.agreement, list(part.places), step.group_size, self.owner)
        if comm is None:
            return Stage(lambda *_: iter(()), lambda *_: iter(()))
        how = comm, step.dtype.itemsize, room
        run, start = (AllReduce(*how, blocking=b) for b in (not context.oversubscribed, False))
        return Stage(_in_turn(run), _in_turn(start), run.scratch_bytes)


def _in_turn(run: Callable[[Array, Array, Array], Work]) -> _Run:
    """`run` for one field after another."""

    def fields(sources: Sequence[Array], targets: Sequence[Array], scratch: Array) -> Work:
        for source, target in zip(sources, targets, strict=True):
            yield from run(source, target, scratch)

    return fields
