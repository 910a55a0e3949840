"""What the planner knows of XLA's CPU compiler and of a CPU's memory, beyond the presets."""

import math

from redist.synthesis.problem import Stacks, prime_subaxes
from redist.typesys import Layout, Plan, chunks, strides

# The cost of a byte, in local copies from memory to memory.
_MAPPED = 3.0  # in a temporary whose pages are faulted in on every call
_MAPPED_BYTES = 2**25  # from this size on, malloc gives memory back to the system when it is freed
_SCATTERED = 1.0  # a round that writes short runs draws in what lies between them too
_SHORT_RUN_BYTES = 256


def memory_penalty(plan: Plan) -> float:
    """What a CPU spends besides the copies, on page faults and idle cache lines, in bytes."""
    penalty = _MAPPED * plan.temp_bytes if plan.temp_bytes >= _MAPPED_BYTES else 0.0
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
        taken = []
        for axis in list(spare):
            if length % axis.size == 0:
                length //= axis.size
                taken.append(axis)
                spare.remove(axis)
        gained.append(tuple(taken))
        if length > 1:
            spare = []
    return tuple(gained)
