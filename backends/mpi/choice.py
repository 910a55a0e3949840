"""Which method suits a step, and in what pieces. All ranks choose alike, from their common `Load`.

The figures are rounded from the table of methods in docs/performance/mpi.md.
"""

from __future__ import annotations

from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi import datatypes
from redist.backends.mpi.pieces import CACHE_BYTES
from redist.backends.mpi.route import Load
from redist.backends.mpi.streams import DEPTH, Rings
from redist.typesys.steps import SUMMING, Step

METHODS = ("datatypes", "packed", "shared")


class _Library(NamedTuple):
    """How an MPI library fares with derived datatypes."""

    run_seconds: float  # spent on each contiguous run
    long_run_bytes: int  # from this length on, it copies runs at least as fast as a stream
    lone_run_bytes: int | None  # from this length on, a run is copied once only if sent by itself


_OPEN_MPI, _MPICH = _Library(8e-9, 2**12, 2**17), _Library(150e-9, 2**14, None)
_LIBRARY = _OPEN_MPI if MPI.get_vendor()[0] == "Open MPI" else _MPICH

_DATATYPE_BYTE_SECONDS = 0.15e-9  # in shorter runs, beyond the time that a stream would take
_STREAM_SECONDS, _PIECE_SECONDS = 40e-6, 12e-6  # of Python
_MAX_LONE_RUNS = 4096

_MAX_LANES = 8
_RING_BYTES = 6 * CACHE_BYTES  # all of a rank's outgoing slots
_MIN_SLOT_BYTES = 64 * 1024  # rather fewer messages at a time than smaller pieces


def method(asked: str | None, step: Step, load: Load, room: int) -> str:
    if room <= min(load.message_bytes // 64, 4096):
        return "datatypes"  # the plan's bound leaves nothing to stage in
    if asked is not None:
        return asked
    if load.run_bytes >= _LIBRARY.long_run_bytes and step.kind not in SUMMING:
        return "datatypes"
    pieces = load.message_bytes / rings(step, load, room, shared=True).slot_bytes
    by_datatypes = load.runs * _LIBRARY.run_seconds + load.message_bytes * _DATATYPE_BYTE_SECONDS
    return "datatypes" if by_datatypes < _STREAM_SECONDS + pieces * _PIECE_SECONDS else "shared"


def message_limit(load: Load) -> int:
    """The most bytes that one derived datatype should describe."""
    lone = _LIBRARY.lone_run_bytes
    apart = lone and load.run_bytes >= lone and load.runs * load.peers <= _MAX_LONE_RUNS
    if apart and not load.far:
        return min(load.run_bytes, datatypes.MAX_MESSAGE_BYTES)
    return datatypes.MAX_MESSAGE_BYTES


def rings(step: Step, load: Load, room: int, *, shared: bool) -> Rings:
    """As many lanes as there are peers, and slots as large as is useful, within `room` in all."""
    if not shared:
        one_way = room // 2
    elif load.far:
        one_way = room // 3  # private rings both ways, and shared ones
    else:
        one_way = room * 2 // 3  # only senders have rings, but they show in the readers' RSS too
    one_way, itemsize = min(one_way, _RING_BYTES), step.dtype.itemsize
    wanted = min(max(load.message_bytes, itemsize), CACHE_BYTES)
    lanes = max(1, min(load.peers, _MAX_LANES, one_way // (DEPTH * min(wanted, _MIN_SLOT_BYTES))))
    slot_bytes = min(-(-wanted // 64), one_way // (DEPTH * lanes) // 64) * 64  # whole cache lines
    return Rings(lanes, max(slot_bytes, itemsize))
