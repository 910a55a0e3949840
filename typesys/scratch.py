"""The bound on a plan's temporaries, which every back end keeps."""

import math
from collections.abc import Sequence

from redist.typesys import chunks
from redist.typesys.layout import Shape
from redist.typesys.steps import SUMMING, Step

_OVERHEAD = 1024  # loop counters, offsets and the alignment of buffers


def temp_bytes(steps: Sequence[Step], chunk: Shape | None) -> int:
    if not steps or not steps[0].before.tile_size:
        return 0
    cell = chunks.cell_shape(steps)
    chunk = chunk or cell
    itemsize = steps[0].dtype.itemsize
    if chunks.lone_exchange(steps):
        return 3 * math.prod(chunk) * itemsize + _OVERHEAD
    if any(step.kind in SUMMING for step in steps):
        itemsize = max(itemsize, 4)
    tile = max(layout.tile_size for step in steps for layout in (step.before, step.after))
    return 3 * tile * math.prod(chunk) // math.prod(cell) * itemsize + _OVERHEAD


def copied_bytes(steps: Sequence[Step], chunk: Shape | None) -> int:
    """The bytes that a device copies locally, besides those that it receives."""
    return sum(2 * step.after.tile_size for step in steps) * steps[0].dtype.itemsize
