"""An exchange between the CPU devices of one process, as plain copies from tile to tile.

Their buffers are all this process's memory. So bytes go straight to their place in the new tile,
with no collective to compile, and no devices that wait for each other.
"""

import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from redist.backends import copy
from redist.backends.jax import compat, cpu_buffers
from redist.typesys import Plan, subaxes
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.strides import row_major
from redist.typesys.transfers import Transfers

# A shape and an element; then the offset and the strides of the box in each buffer.
_Copy = tuple[Shape, np.dtype[np.void], tuple[int, Shape], tuple[int, Shape]]


class HostCopy:
    """A plan that is one exchange, ready to be called on arrays that lie as its source."""

    def __init__(self, plan: Plan, aval: ShapedArray, dst: Sharding, budget: int | None) -> None:
        [step], size, mesh = plan.steps, plan.dtype.itemsize, plan.dst.mesh
        self._memory = memory = cpu_buffers.memory_for(plan.dst, aval, dst, budget)
        self._nbytes = math.prod(plan.dst.shape) * size

        table = Transfers.of(step)
        table = table.select(subaxes.coordinate(plan.dst.free, mesh.positions(table.receiver)) == 0)
        old, new = (row_major(end.tile_shape, size) for end in (plan.src, plan.dst))
        receivers = mesh.positions(table.receiver)
        reads = table.source @ np.array(old, np.int64)
        writes = table.target @ np.array(new, np.int64) + memory.start[receivers]
        rows = zip(table.rows(), memory.buffer[receivers].tolist(), reads, writes, strict=True)
        alike = defaultdict(list)
        for (sender, *_, extent), buffer, *offsets in rows:
            alike[sender, buffer, tuple(extent)].append(offsets)
        self._copies = [
            (sender, buffer, *joined)
            for (sender, buffer, extent), offsets in alike.items()
            for joined in _joined(np.array(sorted(offsets)), extent, old, new, size)
        ]

    def __call__(self, x: jax.Array) -> jax.Array:
        old = {i: tile.ravel() for i, tile in compat.host_views(x).items()}

        def fill(new: list[Any]) -> None:
            pairs = [
                (np.ndarray(shape, run, old[i], *read), np.ndarray(shape, run, new[j], *write))
                for i, j, shape, run, read, write in self._copies
            ]
            copy.copy_all(pairs, self._nbytes)

        return self._memory.filled(fill)


def _joined(offsets: Ints, extent: Shape, old: Shape, new: Shape, itemsize: int) -> list[_Copy]:
    """Copies of boxes of `extent` between pairs of `offsets`: one, if those are evenly spaced."""
    dims: list[Shape] = list(zip(extent, old, new, strict=True))
    while len(offsets) > 1:
        steps = np.diff(offsets, axis=0)
        count = 1 + int(np.append((steps != steps[0]).any(axis=1), True).argmax())
        rows = offsets[: len(offsets) // count * count].reshape(-1, count, 2)
        if len(offsets) % count or (np.diff(rows, axis=1) != steps[0]).any():
            break
        dims.append((count, *steps[0].tolist()))
        offsets = rows[:, 0]
    # In the source's order, so that each of its cache lines is read once.
    dims = sorted((dim for dim in dims if dim[0] > 1), key=lambda dim: -dim[1]) or [(1, 0, 0)]
    shape, old, new = zip(*dims, strict=True)
    rank, run = copy.folded(shape, old, new, itemsize)
    return [(shape[:rank], run, (i, old[:rank]), (j, new[:rank])) for i, j in offsets.tolist()]
