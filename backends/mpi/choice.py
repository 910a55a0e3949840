"""Which method suits a step, and in what pieces. All ranks choose alike, from their common `Load`.

The figures are rounded from `python -m benchmarks.mpi methods --verbose`.
"""

from __future__ import annotations

from typing import NamedTuple

from mpi4py import MPI

from redist.backends.mpi.link import Link
from redist.backends.mpi.pieces import CACHE_BYTES
from redist.backends.mpi.route import Load
from redist.backends.mpi.streams import DEPTH
from redist.backends.mpi.waves import Rings
from redist.typesys.steps import SUMMING, Step

METHODS = ("datatypes", "packed", "shared", "direct")  # each needs more than the one before


class _Library(NamedTuple):
    """What an MPI library spends on a derived datatype, beyond the time of a stream."""

    long_run_bytes: int  # runs of this length cost nothing; the rest is for shorter ones
    run_seconds: float
    byte_seconds: float
    crowded_byte_seconds: float  # where ranks share a core


_OPEN_MPI, _MPICH = _Library(2**12, 8e-9, 0.15e-9, 0), _Library(2**14, 150e-9, 0.15e-9, 5e-9)
_LIBRARY = _OPEN_MPI if MPI.get_vendor()[0] == "Open MPI" else _MPICH
_STREAM_SECONDS, _PIECE_SECONDS = 140e-6, 10e-6  # of Python
_DIRECT_BYTES = 3 * CACHE_BYTES  # a shorter message does not repay the words that its ends swap

_MAX_LANES = 8
_RING_BYTES = 6 * CACHE_BYTES  # all of a rank's outgoing slots
_MIN_SLOT_BYTES = 64 * 1024  # rather fewer messages at a time than smaller pieces


def method(asked: str | None, step: Step, load: Load, room: int, link: Link) -> str:
    """`asked`, or else the quickest method; in either case one that `link` and `room` allow."""
    if room <= min(load.message_bytes // 64, 4096):
        return "datatypes"  # the plan's bound leaves nothing to stage in
    allowed = "packed" if not load.near else "direct" if link.pids else "shared"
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
        _LIBRARY.crowded_byte_seconds if copies and link.crowded else _LIBRARY.byte_seconds
    )
    by_datatypes = load.runs * _LIBRARY.run_seconds + load.message_bytes * byte_seconds
    pieces = load.message_bytes / rings(streamed, step, load, room).slot_bytes
    return "datatypes" if by_datatypes < _STREAM_SECONDS + pieces * _PIECE_SECONDS else streamed


def _at_most(allowed: str, wanted: str) -> str:
    return min(allowed, wanted, key=METHODS.index)


def rings(method: str, step: Step, load: Load, room: int) -> Rings:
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
