"""Choosing the chunks that a plan runs in."""

import math

from redist.synthesis.route import Steps
from redist.synthesis.topology import Preset
from redist.typesys import Schedule, chunks, dtypes, scratch

_SLACK = 2**16


def schedule(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """The largest chunks within the user's budget and the preset's, else the smallest there are.

    With no budget at all, temporaries still keep to two of the larger tile.
    """
    if not steps:
        return Schedule()
    dtype, target = steps[0].dtype, steps[-1].after.tile_size
    tile = max(steps[0].before.tile_size, target) * dtype.itemsize
    limit = 2 * tile + _SLACK if budget is None else min(2 * tile + _SLACK, budget)
    wish = preset.scratch_bytes or limit
    if preset.recasts and dtypes.narrow(dtype):
        spare = within(steps, min(wish + target * dtype.itemsize, limit), recast=True)
        if scratch.temp_bytes(steps, spare) <= limit:
            return spare
    return within(steps, min(wish, limit))


def within(steps: Steps, budget: int, *, recast: bool = False) -> Schedule:
    """The schedule with the largest chunks whose temporaries fit, else the one that needs least."""
    elements = math.prod(chunks.cell_shape(steps))
    tried = [Schedule(recast=recast)]
    while scratch.temp_bytes(steps, tried[-1]) > budget:
        if elements <= 1:
            return min(tried, key=lambda one: scratch.temp_bytes(steps, one))
        elements //= 2
        tried.append(Schedule(chunks.window(steps, elements), recast=recast))
    return tried[-1]
