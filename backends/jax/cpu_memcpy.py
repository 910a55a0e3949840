"""An exchange between the CPU devices of one process, as plain copies from tile to tile.

Their buffers are all this process's memory. So each byte is copied once, straight to its place,
with nothing to compile, no temporaries, and no devices that wait for each other.
"""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from redist.backends import copy
from redist.backends.jax import compat
from redist.typesys import Plan, subaxes
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.strides import row_major
from redist.typesys.transfers import Transfers

_ALIGNMENT = 64  # XLA takes over memory that is aligned so, and copies any other

# A shape and an element; then the offset and the strides of the box in each buffer.
_Copy = tuple[Shape, np.dtype[np.void], tuple[int, Shape], tuple[int, Shape]]


class HostCopy:
    """A plan that is one exchange, ready to be called on arrays that lie as its source.

    The new tiles lie side by side in one buffer, so that one strided copy serves many receivers.
    Replicas share a tile, which is safe: XLA never writes to memory that it does not own.
    """

    def __init__(self, plan: Plan, aval: ShapedArray, dst: Sharding) -> None:
        [step], size, mesh = plan.steps, plan.dtype.itemsize, plan.dst.mesh
        self._type, self._dst = compat.array_type(aval, dst), dst
        self._devices, self._tile_shape = list(compat.device_order(dst)), plan.dst.tile_shape
        pitch = -(-plan.dst.tile_size * size // _ALIGNMENT) * _ALIGNMENT
        starts = pitch * subaxes.coordinate(sum(plan.dst.dims, ()), np.arange(mesh.size))
        self._starts, self._nbytes = starts.tolist(), int(starts.max()) + pitch

        table = Transfers.of(step)
        table = table.select(subaxes.coordinate(plan.dst.free, mesh.positions(table.receiver)) == 0)
        old, new = (row_major(end.tile_shape, size) for end in (plan.src, plan.dst))
        reads = table.source @ np.array(old, np.int64)
        writes = table.target @ np.array(new, np.int64) + starts[mesh.positions(table.receiver)]
        alike = defaultdict(list)
        for (sender, *_, extent), *offsets in zip(table.rows(), reads, writes, strict=True):
            alike[sender, tuple(extent)].append(offsets)
        self._copies = [
            (sender, *joined)
            for (sender, extent), offsets in alike.items()
            for joined in _joined(np.array(sorted(offsets)), extent, old, new, size)
        ]

    def __call__(self, x: jax.Array) -> Any:
        memory = np.empty(self._nbytes + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        old = {i: tile.ravel() for i, tile in compat.host_views(x).items()}
        pairs = [
            (np.ndarray(shape, run, old[i], *read), np.ndarray(shape, run, memory, *write))
            for i, shape, run, read, write in self._copies
        ]
        copy.copy_all(pairs, self._nbytes)
        shape, dtype = self._tile_shape, self._type.dtype
        tiles = [np.ndarray(shape, dtype, memory, start) for start in self._starts]
        return compat.from_host(self._type, self._dst, tiles, self._devices)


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
