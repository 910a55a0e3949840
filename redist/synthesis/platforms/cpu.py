"""What the planner knows of XLA's CPU compiler and of a CPU's memory, beyond the presets."""

import math

from redist.synthesis.problem import Stacks, prime_subaxes, take
from redist.typesys import Layout, Plan, Step, chunks, memory, strides, subaxes

# The cost of a byte, in local copies from memory to memory, as measured.
_CLEARED = 0.6  # a result is filled before messages are written into it
_HALF_CACHED = 0.7  # from memory into a temporary in cache, or back
_CACHED = 0.3
_FRESH = 1.1  # into a large temporary
_MAPPED = 3.0  # in a temporary whose pages are faulted in on every call
_MAPPED_BYTES = 2**25  # from this size on, malloc gives memory back to the system when it is freed
_SCATTERED = 1.0  # a round that writes short runs draws in what lies between them too
_SHORT_RUN_BYTES = 256


def copied_bytes(plan: Plan, cache_bytes: int | None) -> float:
    return _copies(plan, cache_bytes) * plan.dtype.itemsize + _memory_penalty(plan)


def _weights(plan: Plan, cache_bytes: int | None) -> tuple[float, float]:
    """Those of a copy between a tile and a temporary, and between two temporaries."""
    scratch_bytes = memory.IN_USE.temp_bytes(plan.steps, plan.schedule._replace(recast=False))
    cached = cache_bytes is not None and scratch_bytes <= 1.25 * cache_bytes
    return (_HALF_CACHED, _CACHED) if cached else (1.0, _FRESH)


def _copies(plan: Plan, cache_bytes: int | None) -> float:
    """The elements that a device writes, weighted by where they come from and go to."""
    steps, schedule = plan.steps, plan.schedule
    edge, inner = _weights(plan, cache_bytes)
    cached = inner == _CACHED
    if chunks.lone_exchange(steps):
        return _exchange_copies(steps[0], cached)
    total, buffers = 0.0, []
    for step in steps:
        if step.kind == "exchange":
            total += _exchange_copies(step, cached or schedule.piece is not None)
        else:
            buffers += memory.copies(step)
    if schedule.chunk is None:
        return total + inner * sum(buffers[:-1]) + edge * sum(buffers[-1:])
    taken = min(plan.src.tile_size, steps[0].after.tile_size)
    return total + edge * taken + inner * sum(buffers) + (_CLEARED + edge) * plan.dst.tile_size


def _exchange_copies(step: Step, cached: bool) -> float:
    """Each block that travels is packed, sent and unpacked; each that stays is copied once."""
    tile, sent = step.after.tile_size, step.most_received
    trip = 2 * _HALF_CACHED + _CACHED if cached else 2 * _FRESH + 1
    return _CLEARED * tile + trip * sent + (tile - sent)


def _memory_penalty(plan: Plan) -> float:
    """What a CPU spends besides the copies, on page faults and idle cache lines, in bytes."""
    touched = memory.IN_USE.temp_bytes(plan.steps, plan.schedule)
    penalty = _MAPPED * touched if touched >= _MAPPED_BYTES else 0.0
    if chunks.lone_exchange(plan.steps):
        block, size = chunks.block_shape(plan.steps), plan.dtype.itemsize
        run = strides.run_length(block, plan.dst.tile_shape)
        if run < math.prod(block) and run * size <= _SHORT_RUN_BYTES:
            penalty += _SCATTERED * plan.dst.tile_size * size
    return penalty


def leading(layout: Layout) -> Stacks:
    """Free sub-axes that split the tile into runs of memory, by using up one dimension at a time.

    A gather over them writes straight into the result, which spares XLA two passes over it.
    """
    spare, gained = list(prime_subaxes(layout.free)), []
    for length in layout.tile_shape:
        gained.append(take(spare, length))
        if length > subaxes.size(gained[-1]):
            spare = []
    return tuple(gained)
