"""The schedules that are worth costing for a sequence of steps.

The preset says which chunks are quick, and the buffers of the platform what they take.
"""

import math
from collections.abc import Sequence

from redist.synthesis.options import Options
from redist.synthesis.topology import Preset
from redist.typesys import AnyStep, Schedule, chunks, dtypes, memory
from redist.typesys.in_place import Pages, even
from redist.typesys.steps import Steps

_SLACK = 2**16
_MOST_TRIED = 2**12


def schedules(steps: Steps, preset: Preset, options: Options) -> list[Schedule]:
    """Schedules worth costing: chunks that stay in cache, and those that fit in one more tile."""
    cached = schedule(steps, preset, options)
    if cached.chunk is None or preset.scratch_bytes is None or cached.host_copy:
        return [cached]
    one_tile = max(_larger_tile(steps), preset.scratch_bytes)
    found = [cached, schedule(steps, preset._replace(scratch_bytes=one_tile), options)]
    piece = max(preset.scratch_bytes // 2 // steps[0].dtype.itemsize, 1)
    pieced = Schedule(recast=cached.recast, piece=piece)
    divides = any(chunks.message_chunk(s, pieced, steps) for s in steps)
    limit = most_bytes(steps, options.max_temp_bytes)
    if divides and options.buffers.temp_bytes(steps, pieced) <= limit:
        found.append(pieced)
    return list(dict.fromkeys(found))


def schedule(steps: Steps, preset: Preset, options: Options) -> Schedule:
    """The largest chunks that suit the preset and keep the budget, else the smallest there are.

    With no budget, temporaries still keep to two of the larger tile, where chunks can see to that.
    """
    if not steps or not steps[0].before.tile_size:
        return Schedule()
    buffers, budget = options.buffers, options.max_temp_bytes
    plain = Schedule(host_copy=options.direct)
    for_cpu = buffers in (memory.XLA_CPU, memory.ANYWHERE)
    in_use = memory.IN_USE if for_cpu else buffers
    if preset.kind == "accelerator":
        buffers, in_use = (each._replace(grain=memory.GRAIN) for each in (buffers, in_use))
    limit, wish = most_bytes(steps, budget), preset.scratch_bytes or most_bytes(steps, None)
    compiled_for_cpu = preset.kind == "cpu" and for_cpu and not plain.host_copy
    may_recast = compiled_for_cpu and dtypes.narrow(steps[0].dtype)

    def fit(whole: Schedule, most: float) -> Schedule:
        quick = min(chunks.least_bytes(steps, whole, in_use) + wish, most)
        return chunks.fit(steps, chunks.fit(steps, whole, in_use, quick), buffers, most)

    wholes = [Schedule(recast=True)] * may_recast + [plain]
    for whole in wholes:
        if in_use.temp_bytes(steps, whole) <= wish and buffers.temp_bytes(steps, whole) <= limit:
            return whole
        if chunks.least_bytes(steps, whole, buffers) < limit:
            return fit(whole, limit)
    if budget is None:
        return fit(plain._replace(recast=may_recast), math.inf)
    return fit(min(wholes[::-1], key=lambda w: chunks.least_bytes(steps, w, buffers)), budget)


def in_place(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """By default within a sixteenth of a tile, unless counters would take most of that."""
    fitted, tile = Schedule(in_place=True), _larger_tile(steps)
    if not tile:
        return fitted
    if budget is None:
        budget = max(tile // 16, 3 * chunks.least_bytes(steps, fitted, memory.ANYWHERE))
    # In small steps, since a smaller chunk may leave a larger rest. It takes four chunks at least.
    elements = math.prod(chunks.block_shape(steps)) * min(budget, 4 * tile) // (4 * tile) + 1
    while elements and memory.temp_bytes(steps, fitted) > budget:
        fitted = fitted._replace(chunk=chunks.chunk_shape(steps, elements))
        elements = elements * 7 // 8
    pages = Pages.of(steps, fitted.chunk)
    if not (pages.rest and even(steps)) or preset.kind == "mpi":  # which cuts its own
        return fitted
    # Chunks that leave no rest save a pass over the tile, which is worth twice as many of them.
    chunk, length = list(pages.chunks.chunk), pages.chunks.block[pages.dim]
    counts = range(length // pages.rows + 1, 2 * length // pages.rows + 1)[:_MOST_TRIED]
    chunk[pages.dim] = next((length // n for n in counts if length % n == 0), pages.rows)
    return fitted._replace(chunk=tuple(chunk))


def _larger_tile(steps: Sequence[AnyStep]) -> int:
    return max(steps[0].before.tile_size, steps[-1].after.tile_size) * steps[0].dtype.itemsize


def most_bytes(steps: Sequence[AnyStep], budget: int | None) -> int:
    usual = 2 * _larger_tile(steps) + _SLACK
    return usual if budget is None else min(usual, budget)
