"""Choosing the chunks that a plan runs in."""

import bisect
import math

from redist.synthesis.route import Steps
from redist.synthesis.topology import Preset
from redist.typesys import Schedule, chunks, scratch

_SLACK = 2**16


def schedule(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """The largest chunks within the user's budget and the preset's, else the smallest there are.

    With no budget at all, temporaries still keep to two of the larger tile.
    """
    if not steps:
        return Schedule()
    tile = max(steps[0].before.tile_size, steps[-1].after.tile_size) * steps[0].dtype.itemsize
    limits = (budget, preset.scratch_bytes, 2 * tile + _SLACK)
    return within(steps, min(limit for limit in limits if limit is not None))


def within(steps: Steps, budget: int) -> Schedule:
    whole = scratch.temp_bytes(steps, None)
    if whole <= budget:
        return Schedule()

    def temp_bytes(elements: int) -> int:
        return scratch.temp_bytes(steps, chunks.window(steps, elements))

    cell = chunks.cell_shape(steps)
    sizes = [
        math.prod(cell) >> halvings for halvings in reversed(range(1, math.prod(cell).bit_length()))
    ]
    if not sizes or temp_bytes(1) >= whole:
        return Schedule()
    fitting = max(bisect.bisect_right(sizes, budget, key=temp_bytes) - 1, 0)
    return Schedule(chunks.window(steps, sizes[fitting]))
