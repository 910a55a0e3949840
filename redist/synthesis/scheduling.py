"""Choosing the chunks that a plan runs in."""

import math

from redist.synthesis.route import Steps
from redist.synthesis.topology import Preset
from redist.typesys import Schedule, chunks, dtypes, scratch

_SLACK = 2**16


def choices(steps: Steps, preset: Preset, budget: int | None) -> list[Schedule]:
    """Schedules worth costing: chunks that stay in cache, and those that fit in one more tile."""
    cached = schedule(steps, preset, budget)
    if cached.chunk is None or preset.scratch_bytes is None:
        return [cached]
    one_tile = max(_larger_tile(steps), preset.scratch_bytes)
    found = [cached, schedule(steps, preset._replace(scratch_bytes=one_tile), budget)]
    piece = max(preset.scratch_bytes // 2 // steps[0].dtype.itemsize, 1)
    exchanges = [step for step in steps if step.kind == "exchange"]
    if steps[1:] and any(chunks.piece_window(step, piece) for step in exchanges):
        pieced = Schedule(recast=cached.recast, piece=piece)
        if scratch.temp_bytes(steps, pieced) <= _limit(steps, budget):
            found.append(pieced)
    return list(dict.fromkeys(found))


def _larger_tile(steps: Steps) -> int:
    return max(steps[0].before.tile_size, steps[-1].after.tile_size) * steps[0].dtype.itemsize


def _limit(steps: Steps, budget: int | None) -> int:
    usual = 2 * _larger_tile(steps) + _SLACK
    return usual if budget is None else min(usual, budget)


def schedule(steps: Steps, preset: Preset, budget: int | None) -> Schedule:
    """The largest chunks that suit the preset and keep the budget, else the smallest there are.

    With no budget, temporaries still keep to two of the larger tile, where chunks can see to that.
    """
    if not steps or not steps[0].before.tile_size:
        return Schedule()
    dtype, limit = steps[0].dtype, _limit(steps, budget)
    wish = preset.scratch_bytes or _limit(steps, None)
    for recast in (True, False) if preset.xla_cpu and dtypes.narrow(dtype) else (False,):
        if scratch.temp_bytes(steps, Schedule(recast=recast)) <= min(wish, limit):
            return Schedule(recast=recast)
        least = _least(steps, recast)
        if least < limit:
            return within(steps, min(least + wish, limit), recast=recast)
    recast = budget is None and preset.xla_cpu and dtypes.narrow(dtype)
    return within(steps, min(least + wish, math.inf if budget is None else budget), recast=recast)


def within(steps: Steps, budget: float, *, recast: bool = False) -> Schedule:
    """The schedule with the largest chunks whose temporaries fit, else the one that needs least."""
    least = _least(steps, recast)
    goal, elements = max(budget, least), math.prod(chunks.cell_shape(steps))
    found = Schedule(recast=recast)
    while (needed := scratch.temp_bytes(steps, found)) > goal:
        # Temporaries follow the window, but for leftovers and for rounds outside a loop.
        elements = int(elements * max(min((goal - least) / (needed - least), 0.9), 0.5))
        found = Schedule(chunks.window(steps, elements), recast=recast)
    return found


def _least(steps: Steps, recast: bool) -> int:
    ends = (Schedule(recast=recast), Schedule(chunks.window(steps, 1), recast=recast))
    return min(scratch.temp_bytes(steps, one) for one in ends)
