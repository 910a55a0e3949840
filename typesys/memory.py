"""The buffers that each way of running a plan needs, as data for the chunker.

`XLA_CPU` counts those of XLA's CPU compiler, the least frugal back end: a collective reads and
writes whole buffers only, so messages are packed before it and unpacked after it. That count, with
room for a GPU's scalars, is `plan.temp_bytes`. All keep within it, in smaller chunks if they must.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from redist.typesys import chunks, dtypes, in_place, indexing, strides, subaxes
from redist.typesys.chunks import Buffers, Chunks, Schedule
from redist.typesys.custom.layout import has_owners, without_halo
from redist.typesys.dtypes import DType
from redist.typesys.layout import Layout, Shape
from redist.typesys.steps import (
    POINT_TO_POINT,
    SUMMING,
    AnyStep,
    Step,
    Steps,
    around_crossing,
    regular,
)
from redist.typesys.subaxes import SubAxes

GRAIN = (32, 128)  # a TPU tiles memory by this, or by fewer rows for types wider than a byte

_SCALARS = 512  # loop counters and offsets
_WORDS = 16  # an address and a flag
_BUFFER = 96  # the alignment of a buffer, and its entry in a tuple
_ALIGNMENT = 256  # on a GPU
_DIRECT = ("permute", "all_gather")  # these need no offsets, and may need no buffer
_SUMMED_AS_THEY_ARE = ("bfloat16", "float16")  # an accelerator widens other small types to add


def temp_bytes(steps: Sequence[AnyStep], schedule: Schedule) -> int:
    if not steps or not steps[0].before.tile_size:
        return 0
    if not regular(steps):  # MPI holds the whole tiles between them, and packs a piece each way
        whole = Chunks.whole(steps[0].before.shape)
        return sum(mpi_buffers(steps, whole)) + 2 * (schedule.piece or 0) * steps[0].dtype.itemsize
    if schedule.in_place:
        return _in_place(steps, schedule)
    total = _on_cpu(steps, schedule)
    if not total or schedule.host_copy:
        return total
    sweeps = len(Chunks.of(steps, schedule.chunk).sweeps())
    more_scalars = max(_scalars(steps, sweeps) - sweeps * sum(map(_overhead, steps)), 0)
    return max(total + more_scalars, chunks.least_bytes(steps, schedule, ACCELERATOR))


def _on_cpu(steps: Steps, schedule: Schedule, *, gaps: bool = True) -> int:
    """With the `gaps` that XLA may leave between buffers, or only what is in use at once."""
    if not steps or not steps[0].before.tile_size:
        return 0
    dtype, first, last = steps[0].dtype, steps[0].before, steps[-1].after
    if packed := chunks.as_bytes(steps, schedule):
        ends = dtypes.nbytes(first.tile_size + last.tile_size, dtype) + _SCALARS
        return ends + _on_cpu(*packed, gaps=gaps)
    block, sweeps = chunks.block_shape(steps), Chunks.of(steps, schedule.chunk).sweeps()
    if chunks.lone_exchange(steps):
        total = _in_flight(steps[0], schedule.chunk) * dtype.itemsize
        if schedule.host_copy:  # only MPI packs messages
            return total + host_copy_bytes(first.mesh.size)
    else:
        alive = max(_alive(steps, schedule), _with_gaps(steps) if gaps and schedule.chunk else 0)
        total = sum(alive * math.prod(sweep.extent) // math.prod(block) for sweep in sweeps)
        if schedule.chunk:  # indices run along uneven dimensions, which no chunk shortens
            exchanges = (step for step in steps if step.kind == "exchange")
            total += len(sweeps) * sum(_index_bytes(s, chunks.block_shape((s,))) for s in exchanges)
    total += _whole_tiles(steps, schedule, dtype, dtype, by_message=chunks.lone_exchange(steps))
    return _with_overhead(total, steps, len(sweeps))


def _whole_tiles(
    steps: Steps, schedule: Schedule, source: DType, result: DType, *, by_message: bool
) -> int:
    """The copies of its ends that no chunk avoids. XLA unpacks elements of under a byte."""
    first, last = steps[0].before, steps[-1].after
    spare = _spare_tile(last, result, schedule, by_message=by_message) * result.itemsize
    old, new = (dtypes.bits(dtype) < 8 for dtype in (source, result))
    return old * first.tile_size + (2 if new else spare) * last.tile_size


def _in_place(steps: Steps, schedule: Schedule) -> int:
    """Both ends of a chunk, what its steps need or else MPI's spare pages, and the counters."""
    total = 0
    for part in _in_place_chunks(steps, schedule):
        ends = _ends(part) * steps[0].dtype.itemsize
        between = temp_bytes(part, Schedule()) if in_place.even(steps) else 0
        total += ends + max(between, ends) + 12 * _ALIGNMENT
    return total


def _in_place_chunks(steps: Steps, schedule: Schedule) -> list[Steps]:
    pages, origin = in_place.Pages.of(steps, schedule.chunk), (0,) * len(steps[0].before.shape)
    rest = pages.rest if in_place.even(steps) else None  # MPI holds none aside
    return [in_place.on_chunk(steps, origin, e) for e in (pages.chunks.chunk, rest) if e]


def host_copy_bytes(devices: int) -> int:
    """XLA holds a few words of each device."""
    return _SCALARS + _WORDS * devices


def _with_overhead(total: int, steps: Steps, sweeps: int) -> int:
    if not total and steps[0].kind in _DIRECT:
        return 0
    return total + sweeps * sum(map(_overhead, steps))


def _spare_tile(target: Layout, dtype: DType, schedule: Schedule, *, by_message: bool) -> bool:
    """Whether the target is put together in a buffer of its own, and then copied.

    Besides for `recast`, XLA copies a tile to give it inner dimensions of size 1: if its chunks are
    narrow floats, or if it is a partial sum, to which JAX 0.12 adds a leading dimension.
    """
    if not by_message and schedule.chunk is None:
        return False
    ones = 1 in itertools.dropwhile(lambda size: size == 1, target.tile_shape)
    as_bits = dtypes.narrow(dtype) and (schedule.recast or (ones and not by_message))
    return as_bits or (ones and bool(target.unreduced))


def _overhead(step: Step) -> int:
    if step.kind == "exchange":
        return _SCALARS + step.rounds * (len(step.after.shape) + 3) * _BUFFER
    buffers = len(step.subaxes) if step.local or step.kind == "all_gather" else step.group_size
    return _SCALARS + 2 * _BUFFER * buffers


def _masked(exchange: Step) -> bool:
    """Whether some device may receive less in a round than another, and so writes by a mask."""
    before, after = exchange.before, exchange.after
    regular = before.even and after.even and before.mesh.size == after.mesh.size
    return bool(exchange.subaxes) or not regular


def _own_buffers(exchange: Step, extent: Shape) -> int:
    """One to send from and one to receive into, but for a chunk that is the whole tile."""
    whole = (exchange.before.tile_shape, exchange.after.tile_shape).count(extent)
    return 2 - whole if exchange.most_received else 0


def _in_flight(exchange: Step, chunk: Shape | None) -> int:
    """The elements of a chunk sent and one received. Outside a loop, all rounds hold theirs."""
    before, after = exchange.before, exchange.after
    total, even = 0, before.even and after.even
    for _, extent, counts in Chunks.of((exchange,), chunk).sweeps():
        if _masked(exchange):
            buffers = 4  # by way of what the target held
        else:
            buffers = 2 if dtypes.narrow(exchange.dtype) else _own_buffers(exchange, extent)
        looped = even and math.prod(counts) > 1
        rounds = 1 if looped else exchange.rounds
        total += max(buffers * math.prod(extent) * rounds, _shifted(exchange, extent))
    return total


def _shifted(exchange: Step, extent: Shape) -> int:
    """The same where messages differ in size. Every round, the local one too, then has a mask and
    indices, and XLA makes them all before the first."""
    size, indices = math.prod(extent), _index_bytes(exchange, extent)
    ahead = (exchange.rounds + 1) * size + indices
    return indices and -(-ahead // exchange.dtype.itemsize) + 2 * exchange.rounds * size


def _index_bytes(exchange: Step, extent: Shape) -> int:
    dims = zip(extent, exchange.before.partitions, exchange.after.partitions, strict=True)
    return 4 * (exchange.rounds + 1) * sum(n for n, a, b in dims if not (a.even and b.even))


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


def _with_gaps(steps: Steps) -> int:
    """The bytes that those buffers may span in a loop, where none can use the result's memory.

    XLA places the largest first. Of four in a row, one may then find its two neighbours placed
    apart, and go beyond both: the messages of an all-to-all, between two whole chunks.
    """
    read = [steps[0].before.tile_size] * (steps[0].kind != "slice")  # a slice is part of the read
    sizes = read + [elements for step in steps for elements in copies(step)]
    if len(sizes) < 4:
        return 0
    in_flight = sum(_in_flight(step, None) for step in steps if step.kind == "exchange")
    return (sum(sorted(sizes)[-3:]) + in_flight) * steps[0].dtype.itemsize


def copies(step: Step) -> list[int]:
    """The elements of each whole buffer that a step fills, its result last."""
    before, after = step.before, step.after
    packed = step.group_size * math.prod(indexing.message_shape(step))
    even = before.even and after.even
    match step.kind:
        case "slice":
            return [after.tile_size] if even else [packed, after.tile_size]
        case "unreduce":
            framed = packed // subaxes.size(step.emptied)
            return [after.tile_size] if even else [framed, after.tile_size]
        case "permute" | "exchange" | "exchange_add":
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


def filled(steps: Steps, *, chunked: bool) -> list[tuple[int, bool]]:
    """The bytes of each buffer that an accelerator fills, the result last, and whether by a copy.

    Its collectives take messages that lie end to end as they are. Whatever else happens between
    two of them is one copy: unpacking, slicing, padding and packing.
    """
    dtype, buffers = steps[0].dtype, []
    pending = chunked and not chunks.lone_exchange(steps)
    for step in steps:
        before, after = step.before, step.after
        if step.local:
            pending = True
            continue
        stack = step.group_size * math.prod(indexing.message_shape(step))
        sent = stack if any(step.gained) else before.tile_size
        received = stack if any(step.lost) else after.tile_size
        converts = dtypes.bits(dtype) < 8 and step.kind != "exchange"
        if pending or converts or not _end_to_end(step, step.gained, before):
            buffers.append((sent * dtype.itemsize, True))
        if step.kind in SUMMING and dtype.itemsize < 4 and dtype.name not in _SUMMED_AS_THEY_ARE:
            buffers += [(4 * sent, True), (4 * sent, False)]
            converts = True
        buffers.append((received * dtype.itemsize, step.kind == "exchange"))
        pending = converts or not _end_to_end(step, step.lost, after)
    if pending or (chunked and not chunks.lone_exchange(steps)):
        buffers.append((steps[-1].after.tile_size * dtype.itemsize, True))
    return buffers


def _end_to_end(step: Step, moved: Sequence[SubAxes], whole: Layout) -> bool:
    """Whether a tile of `whole` is the step's messages, end to end in the members' order."""
    if not any(moved):
        return True
    message = indexing.message_shape(step)
    run = strides.run_length(message, whole.tile_shape)
    return sum(moved, ()) == step.subaxes and run * step.group_size == whole.tile_size


def _on_accelerator(steps: Steps, schedule: Schedule) -> int:
    if not steps or not steps[0].before.tile_size:
        return 0
    block, sweeps = chunks.block_shape(steps), Chunks.of(steps, schedule.chunk).sweeps()
    if chunks.lone_exchange(steps):
        total = _one_round(steps[0], schedule.chunk)
    else:
        chunked = schedule.chunk is not None
        sizes = sorted(size for size, _ in filled(steps, chunked=chunked)[:-1])
        alive = sum(sizes[-3 if chunked else -2 :])  # in a loop, gaps are not closed by the result
        exchanges = (step for step in steps if step.kind == "exchange")
        alive += sum(_one_round(s, chunks.message_chunk(s, schedule, steps)) for s in exchanges)
        total = sum(alive * math.prod(sweep.extent) // math.prod(block) for sweep in sweeps)
    if not total and schedule.chunk is None and all(s.kind in _DIRECT for s in steps):
        return 0
    return total + _scalars(steps, len(sweeps))


def _scalars(steps: Steps, sweeps: int) -> int:
    """Each offset and counter has an aligned buffer, and all of an exchange's may come first."""
    rounds = sum(step.rounds for step in steps if step.kind == "exchange")
    cut = sum(any(dims) for dims in zip(steps[0].before.dims, steps[-1].after.dims, strict=True))
    each = 6 + 2 * len(steps) + len(steps[0].before.shape) + rounds * (2 * cut + 1)
    return sweeps * each * _ALIGNMENT


def _one_round(exchange: Step, chunk: Shape | None) -> int:
    """The bytes of a chunk sent, of one received, and of one that is masked or packed."""
    itemsize = exchange.dtype.itemsize
    extent = chunk or chunks.block_shape((exchange,))
    if _masked(exchange) or dtypes.bits(exchange.dtype) < 8:
        return 3 * math.prod(extent) * itemsize
    return _own_buffers(exchange, extent) * math.prod(extent) * itemsize


def _offloaded(steps: Steps, schedule: Schedule) -> int:
    """Both ends of a chunk are in device memory too. The compiler may overlap the sweeps."""
    dtype = steps[0].dtype
    width = 2 if dtypes.narrow(dtype) else dtype.itemsize  # some travel to the host as float16
    return sum(
        _ends(part) * width + max(_on_accelerator(part, Schedule()), _scalars(part, 1))
        for part in _chunked(steps, schedule)
    )


def _ends(steps: Steps) -> int:
    """The elements of the first tile and the last."""
    return steps[0].before.tile_size + steps[-1].after.tile_size


def _chunked(steps: Steps, schedule: Schedule) -> list[Steps]:
    """The steps on one chunk of each shape that `schedule` has."""
    return [chunks.shrink(steps, s.extent) for s in Chunks.of(steps, schedule.chunk).sweeps()]


def converting(buffers: Buffers, source: DType, result: DType) -> Buffers:
    """`buffers`, where both ends of a chunk also exist in the wider of these types."""
    on_cpu = buffers is XLA_CPU

    def needed(steps: Steps, schedule: Schedule) -> int:
        if on_cpu and chunks.as_bytes(steps, schedule):  # converted as they are packed or unpacked
            return buffers.temp_bytes(steps, schedule)
        width = max(source.itemsize, result.itemsize) + steps[0].dtype.itemsize
        return on_cpu * _whole_tiles(steps, schedule, source, result, by_message=False) + sum(
            _ends(part) * width
            + max(buffers.temp_bytes(part, Schedule()), 0 if on_cpu else _scalars(part, 1))
            + 2 * _SCALARS
            for part in _chunked(steps, schedule)
        )

    return buffers._replace(temp_bytes=needed, by_message=False)


def swapped(steps: Steps, schedule: Schedule) -> int:
    """What permutes add if they run as swaps: a pair's sum, and a message between its two swaps."""
    if not any(step.kind in POINT_TO_POINT and step.after.tile_size for step in steps):
        return 0
    if schedule.in_place:
        return sum(swapped(part, Schedule()) for part in _in_place_chunks(steps, schedule))
    if chunks.lone_exchange(steps):
        elements = sum(math.prod(s.extent) for s in Chunks.of(steps, schedule.chunk).sweeps())
    else:
        parts = (step for part in _chunked(steps, schedule) for step in part)
        elements = sum(step.after.tile_size for step in parts if step.kind in POINT_TO_POINT)
    return 2 * elements * steps[0].dtype.itemsize


def behind_barriers(steps: Steps, schedule: Schedule) -> int:
    """JAX exports no layout constraint, and the barriers in its place hold a chunk's two ends."""
    if schedule.chunk is None or schedule.in_place or chunks.lone_exchange(steps):
        return 0
    return sum(map(_ends, _chunked(steps, schedule))) * steps[0].dtype.itemsize


def across_meshes(
    itemsizes: tuple[int, int], *, far: bool, offloaded: bool, on_cpu: bool
) -> Buffers:
    """For tiles with elements of these sizes, and messages that go between processes if `far`."""

    def needed(steps: Steps, schedule: Schedule) -> int:
        extent, itemsize = schedule.chunk or chunks.block_shape(steps), steps[0].dtype.itemsize
        part = chunks.shrink(steps, extent)
        before, step, after = around_crossing(part)
        old, new, message = step.before, step.after, chunks.block_shape((step,))
        sends = np.isin(new.mesh.ids, old.mesh.ids)
        held = max(old.tile_size, int((sends * old.tile_size + step.received()).max()))
        held += far * (step.rounds + 1) * math.prod(message)  # all devices take part in each round

        # A whole tile is cut straight into messages, and joined in a pass for each dimension.
        staged = 3 * bool(schedule.chunk or before or after or offloaded)
        passes = max(sum(n < size for n, size in zip(message, new.tile_shape, strict=True)), 1)
        ends = (
            max(part[0].before.tile_size, old.tile_size),
            max(part[-1].after.tile_size, new.tile_size),
        )
        source, target = (n * max(size, itemsize) for n, size in zip(ends, itemsizes, strict=True))
        cutting = staged * source + _on_cpu(before, Schedule())
        joining = (staged + passes) * target + _on_cpu(after, Schedule())
        total = max(held * itemsize + cutting, new.tile_size * itemsize + joining)
        return total and total + (_SCALARS if on_cpu else _scalars(part, 1))

    return Buffers(needed, by_message=False)


def between_steps(steps: Sequence[AnyStep]) -> list[AnyStep]:
    """The steps whose results MPI holds. A slice that feeds another step is only a view."""
    return [step for step in steps[:-1] if step.kind != "slice"]


def mpi_buffers(steps: Sequence[AnyStep], each: Chunks) -> list[int]:
    """The bytes of the two buffers that take turns in holding those, aligned for any dtype."""
    held, sizes = between_steps(steps), [0, 0]
    for number, step in enumerate(held):
        size = math.prod(each.view(step.after.tile_shape, each.chunk)) * step.dtype.itemsize
        sizes[number % 2] = max(sizes[number % 2], size + -size % 64)
    return sizes


def least_piece(step: AnyStep) -> int:
    """The elements that MPI needs room for, so that a tile's addends go in few enough messages."""
    if step.kind != "exchange_add":
        return 0
    owned = has_owners(step.before) * without_halo(step.before).tile_size
    return max(step.before.tile_size - owned, 0) // 32 + 1


def _between(steps: Steps, schedule: Schedule) -> int:
    return sum(mpi_buffers(steps, Chunks.of(steps, schedule.chunk)))


def _on_mpi(steps: Steps, schedule: Schedule) -> int:
    """A rank packs its messages in as much again as its buffers take, or sends them as they lie."""
    if not steps or not steps[0].before.tile_size:
        return 0
    own = _with_overhead(2 * _between(steps, schedule), steps, 1)
    return min(own, _on_cpu(steps, schedule, gaps=False))


# What a budget is for on each platform. A good size is then the planner's to know.
ANYWHERE = Buffers(temp_bytes)
XLA_CPU = Buffers(_on_cpu)
ACCELERATOR = Buffers(_on_accelerator, grain=GRAIN)
MPI_AND_PACKING = Buffers(_on_mpi)

IN_USE = Buffers(functools.partial(_on_cpu, gaps=False))  # what a CPU's speed depends on
HOST_OFFLOAD = Buffers(_offloaded, 2**26, by_message=False, grain=GRAIN)
MPI = Buffers(_between, 2**21)  # to stay in cache


def compiled_for(platform: str) -> Buffers:
    """Those of a program on one of JAX's platforms."""
    return XLA_CPU if platform == "cpu" else ACCELERATOR
