"""Selects a method for each step and sets it up. All ranks select alike, from their common `Load`.

The figures are rounded from `python -m benchmarks.mpi methods --verbose`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from redist.backends.copy import CACHE_BYTES, Array, copy
from redist.backends.mpi import datatypes
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context, Group
from redist.backends.mpi.direct import Direct
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import Load, Messages, RankStep
from redist.backends.mpi.pipeline import DEPTH, Pipeline, Rings
from redist.typesys.steps import POINT_TO_POINT, SUMMING, Step

METHODS = ("datatypes", "packed", "shared", "direct")  # each needs more than the one before


class _Library(NamedTuple):
    """What an MPI library spends on a derived datatype, beyond the time of a stream."""

    long_run_bytes: int  # runs of this length cost nothing; the rest is for shorter ones
    run_seconds: float
    byte_seconds: float
    oversubscribed_byte_seconds: float  # where ranks share a core


_OPEN_MPI, _MPICH = _Library(2**12, 8e-9, 0.15e-9, 0), _Library(2**14, 150e-9, 0.15e-9, 5e-9)
_LIBRARY = _OPEN_MPI if MPI.get_vendor()[0] == "Open MPI" else _MPICH
_STREAM_SECONDS, _SEGMENT_SECONDS = 140e-6, 10e-6  # of Python
_DIRECT_BYTES = 3 * CACHE_BYTES  # a shorter message does not repay the words that its ends swap

_MAX_LANES = 8
_RING_BYTES = 6 * CACHE_BYTES  # all of a rank's outgoing slots
_MIN_SLOT_BYTES = 64 * 1024  # rather fewer messages at a time than smaller segments


def _method(asked: str | None, step: Step, load: Load, room: int, context: Context) -> str:
    """`asked`, or else the quickest method; in either case one that `context` and `room` allow."""
    if room <= min(load.message_bytes // 64, 4096):
        return "datatypes"  # the plan's bound leaves nothing to pack into
    allowed = "packed" if not load.near else "direct" if context.pids else "shared"
    if asked is not None:
        return _at_most(allowed, asked)
    streamed = _at_most(allowed, "direct" if load.message_bytes >= _DIRECT_BYTES else "shared")
    if load.far and load.message_bytes >= CACHE_BYTES:
        return streamed  # over TCP, one long message holds up the one in the other direction
    copies = step.kind not in SUMMING
    unbeaten = load.runs == 1 or streamed != "direct"  # MPI too copies one run only once
    if copies and unbeaten and load.run_bytes >= _LIBRARY.long_run_bytes:
        return "datatypes"
    byte_seconds = (
        _LIBRARY.oversubscribed_byte_seconds
        if copies and context.oversubscribed
        else _LIBRARY.byte_seconds
    )
    by_datatypes = load.runs * _LIBRARY.run_seconds + load.message_bytes * byte_seconds
    segments = load.message_bytes / _rings(streamed, step, load, room).slot_bytes
    return "datatypes" if by_datatypes < _STREAM_SECONDS + segments * _SEGMENT_SECONDS else streamed


def _at_most(allowed: str, wanted: str) -> str:
    return min(allowed, wanted, key=METHODS.index)


def _rings(method: str, step: Step, load: Load, room: int) -> Rings:
    """As many lanes as there are peers, and slots as large as is useful, within `room` in all."""
    if method == "packed":
        one_way = room // 2
    elif load.far:
        one_way = room // 4  # private rings both ways, shared ones, and the slot of "direct"
    else:
        one_way = room * 2 // 3  # only senders have rings, but they show in the readers' RSS too
    one_way, itemsize = min(one_way, _RING_BYTES), step.dtype.itemsize
    wanted = min(max(load.message_bytes, itemsize), CACHE_BYTES)
    lanes = max(1, min(load.peers, _MAX_LANES, one_way // (DEPTH * min(wanted, _MIN_SLOT_BYTES))))
    slot_bytes = min(-(-wanted // 64), one_way // (DEPTH * lanes) // 64) * 64  # whole cache lines
    return Rings(lanes, max(slot_bytes, itemsize))


_REDUCTION_BYTES = 6 * CACHE_BYTES  # handed to MPI at a time


class Stage(NamedTuple):
    """A step, ready to run as `run(source, target, scratch)`."""

    run: Callable[[Array, Array, Array], None]
    scratch_bytes: int = 0


def make_stage(
    context: Context,
    agreement: Agreement,
    part: RankStep,
    own: Load,
    method: str | None,
    room: int,
    owner: Handles,
) -> Stage:
    """Collectively set up a step that may use `room` bytes. `owner` gets its MPI handles."""
    load, step = Load(*agreement.largest(*own)), part.step
    if not load.peers:
        return _local(part)
    chosen = _method(method, step, load, room, context)
    if chosen == "datatypes" and step.kind not in SUMMING:
        fits = load.message_bytes <= datatypes.MAX_MESSAGE_BYTES
        collective = fits and step.kind not in POINT_TO_POINT
        group = context.group(agreement, part.group, step.group_size, owner) if collective else None
        return Stage(datatypes.Datatypes(context, part.messages(), group, owner))
    if chosen == "datatypes" and step.dtype in datatypes.DTYPES:
        group = context.group(agreement, part.group, step.group_size, owner)
        return _reduction(context, part, group, room)
    if chosen in ("shared", "direct"):
        rings = _rings(chosen, step, load, room)
        if context.reserve_shared(agreement, rings.one_way_bytes):
            return _pipelined(context, part, load, chosen, rings)
    return _pipelined(context, part, load, "packed", _rings("packed", step, load, room))


def _local(part: RankStep) -> Stage:
    kept, step = part.kept, part.step
    zeros = step.kind == "unreduce" and (any(step.lost) or not kept)

    def run(source: Array, target: Array, scratch: Array) -> None:
        if zeros:
            target[...] = 0
        if kept:
            copy(source[kept[0]], target[kept[1]])

    return Stage(run)


def _pipelined(context: Context, part: RankStep, load: Load, method: str, rings: Rings) -> Stage:
    scratch_bytes = 2 * rings.one_way_bytes if load.far or method == "packed" else 0
    scratch_bytes += rings.slot_bytes if method == "direct" else 0

    def pipeline(messages: Messages, *, adds: bool) -> Pipeline:
        kind = Direct if method == "direct" and not adds else Pipeline  # a sum cannot be retried
        return kind(context, messages, rings, shared=method != "packed", adds=adds)

    if part.step.kind != "all_reduce":
        messages = part.messages(in_turns=load.peers > rings.lanes)
        return Stage(pipeline(messages, adds=part.step.kind == "reduce_scatter"), scratch_bytes)
    addends, sums = part.all_reduce_messages()
    scatter, gather = pipeline(addends, adds=True), pipeline(sums, adds=False)

    def run(source: Array, target: Array, scratch: Array) -> None:
        scatter(source, target, scratch)
        gather(target, target, scratch)

    return Stage(run, scratch_bytes)


def _reduction(context: Context, part: RankStep, group: Group | None, room: int) -> Stage:
    if group is None:
        return Stage(lambda source, target, scratch: None)
    step = part.step
    room = min(room // 4, _REDUCTION_BYTES)  # MPI takes a few times as much again
    if step.kind == "all_reduce":
        segment_bytes = max(room, step.dtype.itemsize)
        return Stage(datatypes.AllReduce(context, group, segment_bytes), segment_bytes)
    segment_bytes = max(room // step.group_size, step.dtype.itemsize)
    run = datatypes.ReduceScatter(context, group, part.messages(), segment_bytes)
    return Stage(run, segment_bytes * step.group_size)
