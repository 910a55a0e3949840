"""The buffers that each way of running a plan needs, as data for the chunker.

`XLA` counts those of XLA's CPU compiler, the least frugal back end: a collective reads and writes
whole buffers only, so messages are packed before it and unpacked after it. That count is
`plan.temp_bytes`, and the others have their chunks fitted to keep within it.
"""

import itertools
import math

from redist.typesys import chunks, dtypes, indexing, strides
from redist.typesys.chunks import Buffers, Chunks, Schedule
from redist.typesys.layout import Shape
from redist.typesys.steps import SUMMING, Step, Steps

_SCALARS = 512  # loop counters and offsets
_BUFFER = 96  # the alignment of a buffer, and its entry in a tuple


def temp_bytes(steps: Steps, schedule: Schedule) -> int:
    if not steps or not steps[0].before.tile_size:
        return 0
    dtype, first, last = steps[0].dtype, steps[0].before, steps[-1].after
    block, sweeps = chunks.block_shape(steps), Chunks.of(steps, schedule.chunk).sweeps()
    if chunks.lone_exchange(steps):
        total = _in_flight(steps[0], schedule.chunk) * dtype.itemsize
    else:
        alive = _alive(steps, schedule)
        total = sum(alive * math.prod(sweep.extent) // math.prod(block) for sweep in sweeps)
    if dtypes.bits(dtype) < 8:  # XLA unpacks whole tiles of these to a byte each
        total += first.tile_size + 2 * last.tile_size
    elif dtypes.narrow(dtype) and _spare_tile(steps, schedule):
        total += last.tile_size * dtype.itemsize
    if not total and steps[0].kind in ("permute", "all_gather"):
        return 0
    return total + len(sweeps) * sum(map(_overhead, steps))


def _spare_tile(steps: Steps, schedule: Schedule) -> bool:
    """Whether a target of narrow floats is built in a buffer of its own, and then copied."""
    if chunks.lone_exchange(steps):
        return schedule.recast
    # Even without `recast`, XLA copies such a tile to give it inner dimensions of size 1.
    inner = itertools.dropwhile(lambda size: size == 1, steps[-1].after.tile_shape)
    return schedule.chunk is not None and (schedule.recast or 1 in inner)


def _overhead(step: Step) -> int:
    if step.kind == "exchange":
        return _SCALARS + step.rounds * (len(step.after.shape) + 3) * _BUFFER
    buffers = len(step.subaxes) if step.kind in ("slice", "all_gather") else step.group_size
    return _SCALARS + 2 * _BUFFER * buffers


def _in_flight(exchange: Step, chunk: Shape | None) -> int:
    """The elements of a chunk sent and one received. Outside a loop, all rounds hold theirs."""
    before, after = exchange.before, exchange.after
    total, even = 0, before.even and after.even
    for _, extent, counts in Chunks.of((exchange,), chunk).sweeps():
        if not even or before.mesh.size != after.mesh.size or exchange.subaxes:
            buffers = 4  # what is received is masked, by way of what the target held
        elif dtypes.narrow(exchange.dtype):
            buffers = 2
        else:
            whole = (before.tile_shape, after.tile_shape).count(extent)
            buffers = 2 - whole if exchange.most_received else 0
        looped = even and math.prod(counts) > 1
        total += buffers * math.prod(extent) * (1 if looped else exchange.rounds)
    return total


def _alive(steps: Steps, schedule: Schedule) -> int:
    """The bytes alive at once if one chunk were all. Each buffer is made from the one before."""
    itemsize = steps[0].dtype.itemsize
    ends = schedule.chunk is not None or dtypes.narrow(steps[0].dtype)  # are the ends copied too?
    sizes, beside = [steps[0].before.tile_size * itemsize] * ends, 0
    for step in steps:
        width = max(itemsize, 4) if step.kind in SUMMING else itemsize
        sizes += [elements * width for elements in copies(step)]
        if step.kind == "exchange":
            beside += _in_flight(step, chunks.message_chunk(step, schedule, steps)) * itemsize
    if not ends:
        sizes.pop()
    if not beside:  # MPI keeps a tile between two steps, and packs its messages besides
        sizes += [step.after.tile_size * itemsize for step in steps[:-1]]
    # One all-to-all's many small buffers leave gaps that those of the next do not fit.
    alive = 3 if sum(step.kind == "all_to_all" for step in steps) > 1 else 2
    return sum(sorted(sizes)[-alive:]) + beside


def copies(step: Step) -> list[int]:
    """The elements of each whole buffer that a step fills, its result last."""
    before, after = step.before, step.after
    packed = step.group_size * math.prod(indexing.message_shape(step))
    even = before.even and after.even
    match step.kind:
        case "slice":
            return [after.tile_size] if even else [packed, after.tile_size]
        case "permute" | "exchange":
            return [after.tile_size]
        case "all_gather":
            in_order = strides.run_length(before.tile_shape, after.tile_shape) == before.tile_size
            return [packed] if even and in_order else [packed, after.tile_size]
        case "all_to_all":
            return [packed, packed, after.tile_size]
        case "reduce_scatter":
            return [packed, packed, after.tile_size, after.tile_size]
        case "all_reduce":
            return [after.tile_size] * 3


def _offloaded(steps: Steps, schedule: Schedule) -> int:
    """Both ends of a chunk are in device memory too. The compiler may overlap the sweeps."""
    parts = (chunks.shrink(steps, s.extent) for s in Chunks.of(steps, schedule.chunk).sweeps())
    return sum(
        (part[0].before.tile_size + part[-1].after.tile_size) * part[0].dtype.itemsize
        + temp_bytes(part, Schedule())
        for part in parts
    )


def _across_meshes(steps: Steps, schedule: Schedule) -> int:
    block, itemsize = chunks.block_shape(steps), steps[0].dtype.itemsize
    elements = math.prod(schedule.chunk or block)
    if len(steps) == 1:  # a chunk that leaves, one that arrives, and one that stands in
        return 3 * elements * itemsize
    # Each step is a program with an operand, a result and temporaries of its own.
    tile = max(steps[0].before.tile_size, steps[-1].after.tile_size) * max(itemsize, 4)
    return elements and -(-5 * tile // math.prod(block)) * elements


def between_steps(steps: Steps) -> list[Step]:
    """The steps whose results MPI holds. A slice that feeds another step is only a view."""
    return [step for step in steps[:-1] if step.kind != "slice"]


def mpi_buffers(steps: Steps, schedule: Schedule) -> list[int]:
    """The bytes of the two buffers that take turns in holding those, aligned for any dtype."""
    held, sizes = between_steps(steps), [0, 0]
    for number, step in enumerate(held):
        each = Chunks.of(steps, schedule.chunk)
        size = math.prod(each.view(step.after.tile_shape, each.chunk)) * step.dtype.itemsize
        sizes[number % 2] = max(sizes[number % 2], size + -size % 64)
    return sizes


XLA = Buffers(temp_bytes)  # its good size depends on the platform, and is the planner's to know
HOST_OFFLOAD = Buffers(_offloaded, 2**26, by_message=False)
CROSS_MESH = Buffers(_across_meshes, 2**24)  # chunks that large hide the cost of dispatching them
MPI = Buffers(lambda steps, schedule: sum(mpi_buffers(steps, schedule)), 2**21)  # to stay in cache
