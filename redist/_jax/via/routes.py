"""Plans each piece between two of JAX's shardings, and fits it to the memory that it may take."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from redist._jax import across, request, shardings
from redist.backends.jax import exchange, pieces
from redist.backends.jax.pieces import Origins, PieceRun, Sharded
from redist.backends.jax.program import Spec
from redist.backends.jax.views import TileWindow, with_copies
from redist.synthesis import Options
from redist.typesys import Layout, Plan, Schedule, chunks, dtypes, limits, memory
from redist.typesys.chunks import Buffers, Chunks
from redist.typesys.dtypes import DType
from redist.typesys.steps import Steps, around_crossing, regular
from redist.typesys.transfers import Transfers
from redist.typesys.via import views
from redist.typesys.via.arrays import at_most
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Piece

_WINDOWS = 4  # alive at once: the new elements, the old ones, a mask, and what is written
_MASK_BYTES = 6  # for each element of an uneven box: its masks and its index
_WINDOW_SCALARS = 4096
_NO_SPARE = np.dtype(np.uint8)  # as an end's dtype, for its whole tile is counted apart


def planned(
    piece: Piece, src: Sharded, dst: Sharded, options: Options, platform: str
) -> Iterator[tuple[PieceMove, Origins]]:
    """The move of each part of a piece, with no budget, and where that part starts."""
    old, new, (senders, order) = _ends(src, dst)
    free = replace(options, max_temp_bytes=None)

    def planner(a: Layout, b: Layout, dtype: DType) -> Plan:
        receivers = order and tuple(order[i] for i in new.layout.mesh.positions(b.mesh.ids))
        return _plan(a, b, dtype, free, platform, senders, receivers)

    for part in at_most(views.fitted(piece, old.layout, new.layout), limits.COMPILED_PARTS):
        move = PieceMove.of(part, old, new, planner)
        yield move, move.origins(part)


@functools.lru_cache(maxsize=1024)
def _ends(src: Sharded, dst: Sharded) -> tuple[Typed, Typed, list[shardings.Devices | None]]:
    here, there = src.sharding, dst.sharding
    old, _ = shardings.layouts(here, here, src.aval.shape)
    _, new = shardings.layouts(NamedSharding(here.mesh, Spec()), there, dst.aval.shape)
    devices = [shardings.devices(side.mesh) for side in (here, there)]
    return Typed(old, src.aval.dtype), Typed(new, dst.aval.dtype), devices


@functools.lru_cache(maxsize=1024)
def _plan(
    src: Layout, dst: Layout, dtype: DType, options: Options, platform: str, *devices: Any
) -> Plan:
    """A collective would pad the tiles that have little or nothing of a piece, and so send to
    devices that other pieces fill. An exchange sends them nothing."""
    plan = None
    if (src.even and dst.even) or not src.mesh.same_devices(dst.mesh):
        plan = request.plan_on(src, dst, dtype, options, platform, *devices)
    if plan is None or not regular(plan.steps):
        options = replace(options, strategy="exchange")
        plan = request.plan_on(src, dst, dtype, options, platform, *devices)
    if not plan.traffic_bytes and not src.sums:  # so that only what is kept is read
        return plan.as_exchange()
    return replace(plan, schedule=Schedule(plan.schedule.chunk)) if plan.steps else plan


def in_a_program(move: PieceMove, platform: str, adds: bool) -> Buffers:
    """Each box also exists as its window and in each dtype of its chain."""
    plain = memory.compiled_for(platform)
    widest = move.widest if move.widest.itemsize > 1 else _NO_SPARE
    staged = memory.converting(plain, widest, _NO_SPARE)
    # An exchange's chunk is sent and received. It may be converted, and merged with old elements.
    element = 2 * move.plan.dtype.itemsize + move.widest.itemsize * bool(move.before or move.after)
    if adds or not (move.plan.src.even and move.plan.dst.even):
        element += move.widest.itemsize + _MASK_BYTES

    def needed(steps: Steps, schedule: Schedule) -> int:
        if not chunks.lone_exchange(steps):
            return staged.temp_bytes(steps, schedule)
        looped, bare = _extents(steps, schedule)
        # XLA's CPU compiler may keep all boxes that are outside loops at once.
        boxes = max(looped) + sum(bare) if platform == "cpu" else max(looped + bare)
        finest = Schedule(chunks.chunk_shape(steps, 1))
        times = -(-len(exchange.rounds(steps[0], True)) // (steps[0].rounds + 1))
        scalars = times * plain.temp_bytes(steps, finest) + _WINDOW_SCALARS
        return boxes * element + scalars

    return plain._replace(temp_bytes=needed)


def _extents(steps: Steps, schedule: Schedule) -> tuple[list[int], list[int]]:
    """The elements of the chunk of each sweep: of those that are loops, and of the others."""
    if chunks.lone_exchange(steps):
        boxes = [
            tuple(turn.extent.max(axis=0).tolist()) for turn in exchange.rounds(steps[0], True)
        ]
    else:
        boxes = [chunks.block_shape(steps)]
    found: tuple[list[int], list[int]] = [0], []
    for box, rounds in Counter(boxes).items():
        for _, extent, counts in Chunks(box, schedule.chunk or box).sweeps():
            found[math.prod(counts) == 1].extend([math.prod(extent)] * rounds)
    return found


def is_looped(run: PieceRun) -> bool:
    """Whether all its buffers are inside loops, and so are never alive beside another piece's."""
    return not (run.room or _extents(run.move.plan.steps, run.move.plan.schedule)[1])


def between_meshes(move: PieceMove, src: Sharded, dst: Sharded) -> tuple[PieceMove, Buffers]:
    """Each size of message has buffers of its own, and a receiver joins them in one more box."""
    ends = zip(move.dtypes, (move.before, move.after), strict=True)
    widths = [max(each.itemsize for each in (end, *(s.dtype for s in own))) for end, own in ends]
    plain = across.buffers_between(src.sharding, dst.sharding, (widths[0], widths[1]))
    _, step, _ = around_crossing(move.plan.steps)
    sizes = [int(table.size.max()) for table in Transfers.of(step, equal=True).by_size()]

    def needed(steps: Steps, schedule: Schedule) -> int:
        part = chunks.shrink(steps, schedule.chunk or chunks.block_shape(steps))
        messages = plain.temp_bytes(steps, schedule) * sum(sizes) // max(sizes)
        return messages + 2 * part[-1].after.tile_size * widths[1] + _WINDOW_SCALARS

    whole = replace(move.plan, schedule=Schedule())
    return move._replace(plan=whole), plain._replace(temp_bytes=needed)


def spare_bytes(dst: Sharded, platform: str) -> int:
    """What a result takes besides its own tile, whatever the budget."""
    return dst.tile_bytes * pieces.is_recast(dst.aval.dtype, platform)


def unpacked_bytes(src: Sharded, platform: str) -> int:
    """The same for a source. XLA's CPU compiler unpacks all elements of under a byte."""
    return src.tile_bytes * (platform == "cpu" and dtypes.bits(src.aval.dtype) < 8)


def least_bytes(move: PieceMove, buffers: Buffers) -> int:
    plan = move.plan
    return chunks.least_bytes(plan.steps, Schedule(), buffers) + _window_bytes(move, 1)


def ample_bytes(move: PieceMove, buffers: Buffers) -> int:
    """More than this would not be used."""
    return buffers.temp_bytes(move.plan.steps, move.plan.schedule) + _window_bytes(move)


def usual_bytes(move: PieceMove) -> int:
    """Two of the larger tile, of what it reads and of its result."""
    result = move.target.array.tile_size * move.dtypes[1].itemsize
    return 2 * max(move.plan.src.tile_size * move.dtypes[0].itemsize, result) + 2**16


def fitted(move: PieceMove, buffers: Buffers, limit: int, adds: bool) -> tuple[PieceRun, int]:
    """The move within `limit` bytes, or in as few as it can be, and the bytes that it takes."""
    spare = max(limit - least_bytes(move, buffers), 0)
    room = spare // 2 // (_WINDOWS * move.widest.itemsize) + 1
    windows = _window_bytes(move, room)
    plan = move.plan.fitted(buffers, max(limit - windows, 0))
    taken = buffers.temp_bytes(plan.steps, plan.schedule) + windows
    return PieceRun(move._replace(plan=plan), 0, 0, room if windows else 0, adds), taken


def _window_bytes(move: PieceMove, room: float = math.inf) -> int:
    """Those of windows of at most `room` elements, if copies or gaps make any exceed its box."""
    largest = 0
    for view, end in ((move.source, move.plan.src), (move.target, move.plan.dst)):
        window = TileWindow.of(view, with_copies(view, end.tile_shape))
        if (size := math.prod(window.shape)) > end.tile_size:
            largest = max(largest, size)
    return largest and int(min(largest, room)) * _WINDOWS * move.widest.itemsize + _WINDOW_SCALARS
