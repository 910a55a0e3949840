"""Moves that the host makes with NumPy, tile by tile, with nothing to compile."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from redist._jax import compat, moves
from redist._jax.moves import Move
from redist.synthesis import Options
from redist.typesys import Layout, Step, dtypes
from redist.typesys.layout import Shape
from redist.typesys.messages import messages

Run = Callable[[Any], jax.Array]

_SMALL_BYTES = 2**20  # of all target tiles together
_COPIED_BYTES = 2**14  # a smaller tile is copied again sooner than it is aligned
_ALIGNMENT = 64


def place(aval: ShapedArray, dst: NamedSharding) -> Run:
    """From a value that every process has whole, send each local device its own tile."""
    boxes = dst.addressable_devices_indices_map(aval.shape)
    devices, result = list(boxes), compat.array_type(aval, dst)

    def run(value: Any) -> Any:
        whole = np.asarray(value)
        tiles = [np.asarray(whole[box], aval.dtype) for box in boxes.values()]
        return compat.from_host(result, dst, tiles, devices)

    return run


def copies(aval: ShapedArray, move: Move) -> bool:
    """Whether `copy` serves a move: one that is left to redist, between this process's CPUs."""
    src, dst = move.src, move.dst
    if move.plan or move.options != Options() or move.host_kind or src.spec.unreduced:
        return False
    local = all(
        s.is_fully_addressable and s.mesh.devices.flat[0].platform == "cpu" for s in (src, dst)
    )
    small = moves.tile_bytes(move, aval)[1] * dst.mesh.size <= _SMALL_BYTES
    return local and dtypes.bits(aval.dtype) >= 8 and (small or src.device_set != dst.device_set)


def copy(aval: ShapedArray, src: NamedSharding, dst: NamedSharding) -> Run:
    """The exchange between the CPU devices of one process, with each message one `memcpy`.

    Their buffers are this process's memory, so there is no need for a thread for each device to
    wake and meet the others, which takes longer than copying a small array.
    """
    before, after = Layout.from_jax(src, aval.shape), Layout.from_jax(dst, aval.shape)
    table = messages(Step("exchange", before, after, np.dtype(aval.dtype)))
    senders, receivers = before.mesh.positions(table.sender), after.mesh.positions(table.receiver)
    copies = [
        (int(receiver), _box(target, extent), int(sender), _box(source, extent))
        for sender, receiver, source, target, extent in zip(
            senders, receivers, table.source, table.target, table.extent, strict=True
        )
    ]
    devices, result = list(dst.mesh.devices.flat), compat.array_type(aval, dst)
    shape, dtype = after.tile_shape, aval.dtype
    empty: Any = _aligned if after.tile_size * dtype.itemsize > _COPIED_BYTES else np.empty

    def run(x: jax.Array) -> Any:
        old, new = compat.host_views(x), [empty(shape, dtype) for _ in devices]
        for receiver, target, sender, source in copies:
            new[receiver][target] = old[sender][source]
        return compat.from_host(result, dst, new, devices)

    return run


def _aligned(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array whose memory XLA takes over, where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def _box(start: Any, extent: Any) -> tuple[Any, ...]:
    return (*map(slice, start.tolist(), (start + extent).tolist()), ...)
