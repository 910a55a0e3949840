"""The bound on a plan's temporaries, which every back end keeps.

It counts the buffers of XLA's CPU compiler, the least frugal of the back ends: a collective reads
and writes whole buffers only, so pieces are packed before it and unpacked after it.
"""

import itertools
import math
from collections.abc import Sequence

from redist.typesys import chunks, dtypes
from redist.typesys.chunks import Schedule
from redist.typesys.layout import Shape
from redist.typesys.steps import SUMMING, Step

_SCALARS = 512  # loop counters and offsets
_BUFFER = 96  # the alignment of a buffer, and its entry in a tuple


def temp_bytes(steps: Sequence[Step], schedule: Schedule) -> int:
    if not steps or not steps[0].before.tile_size:
        return 0
    dtype, first, last = steps[0].dtype, steps[0].before, steps[-1].after
    cell, chunk = chunks.block_shape(steps), schedule.chunk
    sweeps = chunks.sweeps(cell, chunk or cell)
    if chunks.lone_exchange(steps):
        total = _in_flight(steps[0], chunk) * dtype.itemsize
    else:
        alive = _alive(steps, schedule)
        total = sum(alive * math.prod(sweep.extent) // math.prod(cell) for sweep in sweeps)
    if dtypes.bits(dtype) < 8:  # XLA unpacks whole tiles of these to a byte each
        total += first.tile_size + 2 * last.tile_size
    elif dtypes.narrow(dtype) and _spare_tile(steps, schedule):
        total += last.tile_size * dtype.itemsize
    if not total and steps[0].kind in ("permute", "all_gather"):
        return 0
    return total + len(sweeps) * sum(map(_overhead, steps))


def _spare_tile(steps: Sequence[Step], schedule: Schedule) -> bool:
    """Whether a target of narrow floats is built in a buffer of its own, and then copied."""
    if chunks.lone_exchange(steps):
        return schedule.recast
    # Even without `recast`, XLA copies such a tile to give it inner dimensions of size 1.
    inner = itertools.dropwhile(lambda size: size == 1, steps[-1].after.tile_shape)
    return schedule.chunk is not None and (schedule.recast or 1 in inner)


def _overhead(step: Step) -> int:
    if step.kind == "exchange":
        return _SCALARS + step.rounds * (len(step.after.shape) + 3) * _BUFFER
    pieces = len(step.subaxes) if step.kind in ("slice", "all_gather") else step.group_size
    return _SCALARS + 2 * _BUFFER * pieces


def _in_flight(exchange: Step, chunk: Shape | None) -> int:
    """The elements of a window sent and one received. Outside a loop, all rounds hold theirs."""
    before, after = exchange.before, exchange.after
    cell, even = chunks.block_shape([exchange]), before.even and after.even
    total = 0
    for _, window, counts in chunks.sweeps(cell, chunk or cell):
        if not even or before.mesh.size != after.mesh.size or exchange.subaxes:
            buffers = 4  # what is received is masked, by way of what the target held
        elif dtypes.narrow(exchange.dtype):
            buffers = 2
        else:
            whole = (before.tile_shape, after.tile_shape).count(window)
            buffers = 2 - whole if exchange.most_received else 0
        looped = even and math.prod(counts) > 1
        total += buffers * math.prod(window) * (1 if looped else exchange.rounds)
    return total


def _alive(steps: Sequence[Step], schedule: Schedule) -> int:
    """The bytes alive at once if one chunk were all. Each buffer is made from the one before."""
    itemsize = steps[0].dtype.itemsize
    ends = schedule.chunk is not None or dtypes.narrow(steps[0].dtype)  # are the ends copied too?
    sizes, beside = [steps[0].before.tile_size * itemsize] * ends, 0
    for step in steps:
        width = max(itemsize, 4) if step.kind in SUMMING else itemsize
        sizes += [elements * width for elements in copies(step)]
        if step.kind == "exchange":
            window = None if schedule.chunk else chunks.piece_window(step, schedule.piece)
            beside += _in_flight(step, window) * itemsize
    if not ends:
        sizes.pop()
    if not beside:  # MPI keeps a tile between two steps, and stages its messages besides
        sizes += [step.after.tile_size * itemsize for step in steps[:-1]]
    # One all-to-all's many small buffers leave gaps that those of the next do not fit.
    alive = 3 if sum(step.kind == "all_to_all" for step in steps) > 1 else 2
    return sum(sorted(sizes)[-alive:]) + beside


def copies(step: Step) -> list[int]:
    """The elements of each whole buffer that a step fills, its result last."""
    before, after = step.before, step.after
    pieces = step.group_size * math.prod(map(min, before.tile_shape, after.tile_shape))
    even = before.even and after.even
    match step.kind:
        case "slice":
            return [after.tile_size] if even else [pieces, after.tile_size]
        case "permute" | "exchange":
            return [after.tile_size]
        case "all_gather":
            return [pieces] if even and _in_order(step) else [pieces, after.tile_size]
        case "all_to_all":
            return [pieces, pieces, after.tile_size]
        case "reduce_scatter":
            return [pieces, pieces, after.tile_size, after.tile_size]
        case "all_reduce":
            return [after.tile_size] * 3


def _in_order(gather: Step) -> bool:
    """Whether the gathered tiles, one after another, are the new tile as it lies in memory."""
    last = max(d for d, lost in enumerate(gather.lost) if lost)
    return math.prod(gather.before.tile_shape[:last]) == 1
