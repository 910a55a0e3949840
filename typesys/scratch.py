"""The bound on a plan's temporaries, which every back end keeps.

It counts the buffers of XLA's CPU compiler, the least frugal of the back ends: a collective reads
and writes whole buffers only, so pieces are packed before it and unpacked after it.
"""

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
    cell, chunk = chunks.cell_shape(steps), schedule.chunk
    sweeps = chunks.sweeps(cell, chunk or cell)
    if chunks.lone_exchange(steps):
        sizes = [_exchange(steps[0], sweep.extent, math.prod(sweep.counts) > 1) for sweep in sweeps]
    else:
        sizes = [_chain(steps, sweep.extent, whole=chunk is None) for sweep in sweeps]
    total = sum(sizes)
    if dtypes.bits(dtype) < 8:  # XLA unpacks whole tiles of these to a byte each
        total += first.tile_size + 2 * last.tile_size
    elif dtypes.narrow(dtype) and schedule.recast:
        total += last.tile_size * dtype.itemsize
    if not total and steps[0].kind in ("permute", "all_gather"):
        return 0
    return total + len(sweeps) * sum(map(_overhead, steps))


def _overhead(step: Step) -> int:
    if step.kind == "exchange":
        return _SCALARS + step.rounds * (len(step.after.shape) + 3) * _BUFFER
    pieces = len(step.factors) if step.kind in ("slice", "all_gather") else step.group_size
    return _SCALARS + 2 * _BUFFER * pieces


def _exchange(step: Step, window: Shape, looped: bool) -> int:
    """A window sent and one received. Outside a loop, all rounds may hold theirs at once."""
    even = step.before.even and step.after.even
    regular = even and step.before.mesh.size == step.after.mesh.size and not step.factors
    if not regular:  # what is received is masked, by way of what the target held
        count = 4
    elif dtypes.narrow(step.dtype):
        count = 2
    else:
        tiles = (step.before.tile_shape, step.after.tile_shape)
        count = sum(window != tile for tile in tiles) if step.most_received else 0
    return count * (1 if looped and even else step.rounds) * math.prod(window) * step.dtype.itemsize


def _chain(steps: Sequence[Step], window: Shape, *, whole: bool) -> int:
    """Each buffer is made from the one before, so two are alive at a time."""
    share, cell = math.prod(window), math.prod(chunks.cell_shape(steps))
    staged = [size * share // cell for size in buffers(steps, whole=whole)]
    largest = sorted(staged, reverse=True)
    if len(steps) > 1:
        largest.append(
            max(step.after.tile_size for step in steps[:-1])
            * steps[0].dtype.itemsize
            * share
            // cell
        )
    return sum(sorted(largest)[-2:])


def buffers(steps: Sequence[Step], *, whole: bool) -> list[int]:
    """The bytes of each copy that is made between the source and the target, over all chunks."""
    dtype = steps[0].dtype
    converted = dtypes.narrow(dtype)
    sizes = [steps[0].before.tile_size * dtype.itemsize] * (converted or not whole)
    for step in steps:
        width = max(dtype.itemsize, 4) if step.kind in SUMMING else dtype.itemsize
        sizes += [elements * width for elements in _copies(step)]
    return sizes if converted or not whole else sizes[:-1]


def _copies(step: Step) -> list[int]:
    """The buffers that a step fills, its result last."""
    before, after = step.before, step.after
    pieces = step.group_size * math.prod(map(min, before.tile_shape, after.tile_shape))
    even = before.even and after.even
    match step.kind:
        case "slice":
            return [after.tile_size] if even else [pieces, after.tile_size]
        case "permute":
            return [after.tile_size]
        case "all_gather":
            return [pieces] if even and _in_order(step) else [pieces, after.tile_size]
        case "all_to_all":
            return [pieces, pieces, after.tile_size]
        case "reduce_scatter":
            return [pieces, pieces, after.tile_size, after.tile_size]
        case "all_reduce":
            return [after.tile_size] * 3
        case "exchange":
            staged = _exchange(step, chunks.cell_shape([step]), False) // step.dtype.itemsize
            return [staged + before.tile_size, after.tile_size]


def _in_order(gather: Step) -> bool:
    """Whether the gathered tiles, one after another, are the new tile as it lies in memory."""
    last = max(d for d, lost in enumerate(gather.lost) if lost)
    return math.prod(gather.before.tile_shape[:last]) == 1


def copied_bytes(steps: Sequence[Step], schedule: Schedule) -> int:
    """The bytes that a device copies locally, besides those that it receives."""
    target = steps[-1].after.tile_size * steps[0].dtype.itemsize
    if chunks.lone_exchange(steps):
        return 2 * target + steps[0].traffic_bytes
    return sum(buffers(steps, whole=schedule.chunk is None)) + target * (1 + bool(schedule.chunk))
