"""Eager moves between the CPU devices of one process, as plain copies from tile to tile.

Their buffers are all this process's memory. So each byte is copied once, straight to its place,
with nothing to compile, no temporaries, and no devices that wait for each other.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding
from numpy.typing import NDArray

from redist._jax.request import Request
from redist.backends.jax import compat
from redist.typesys import dtypes
from redist.typesys.layout import Shape

_ALIGNMENT = 64  # XLA takes over memory that is aligned so, and copies any other
_GRAIN_BYTES = 2**16
_THREAD_BYTES = 2**20  # less is copied before another thread has woken
_THREADS = min(os.cpu_count() or 1, 8)

Pair = tuple[NDArray[Any], NDArray[Any]]  # a target, and its source


def serve(aval: ShapedArray, move: Request) -> bool:
    """Whether copies can make a move, and the caller has not asked for another way."""
    chosen = move.plan or move.options.strategy != "auto" or move.options.topology
    if chosen or move.host_kind or move.src.spec.unreduced or dtypes.bits(aval.dtype) < 8:
        return False
    return all(
        side.is_fully_addressable and compat.device_order(side)[0].platform == "cpu"
        for side in (move.src, move.dst)
    )


class HostCopy:
    """A move from `src` to `dst`, ready to be called on arrays.

    The new tiles lie side by side in one block, so that one strided copy serves all receivers of a
    source tile. Replicas share a tile, which is safe: XLA never writes to memory it does not own.
    """

    def __init__(self, aval: ShapedArray, src: Sharding, dst: Sharding) -> None:
        self.type, self.dst = compat.array_type(aval, dst), dst
        self.devices, self.places = list(compat.device_order(dst)), _places(dst, aval.shape)
        self.tile_shape = dst.shard_shape(aval.shape)
        self.grid = [n // length for n, length in zip(aval.shape, self.tile_shape, strict=True)]
        self.grain, self.old, self.new = _in_grains(aval, src, dst)
        self.order = [axis for d in range(aval.ndim) for axis in (d, aval.ndim + d)]
        self.threads = min(_THREADS, aval.size * aval.dtype.itemsize // _THREAD_BYTES)
        holders = {place: i for i, place in enumerate(_places(src, aval.shape))}
        self.copies = [
            (holder, *_boxes(spans))
            for place, holder in holders.items()
            for spans in itertools.product(*map(_spans, place, self.old, self.new))
        ]

    def __call__(self, x: jax.Array) -> Any:
        block = _aligned(math.prod(self.grid), math.prod(self.new) * self.grain.itemsize)
        old = [np.ndarray(self.old, self.grain, tile.ravel()) for tile in compat.host_views(x)]
        new = block.view(self.grain).reshape([*self.grid, *self.new]).transpose(self.order)
        pairs = [(new[to], old[i][box].reshape(shape)) for i, box, to, shape in self.copies]
        if self.threads > 1:
            _copy_in_threads(pairs, self.threads)
        else:
            _copy(pairs)
        by_place = block.view(self.type.dtype).reshape([*self.grid, *self.tile_shape])
        tiles = [by_place[*place, ...] for place in self.places]
        return compat.from_host(self.type, self.dst, tiles, self.devices)


def _places(sharding: Sharding, shape: Shape) -> list[Shape]:
    """For each device in order, the number of its tile along each dimension."""
    boxes, tile = sharding.devices_indices_map(shape), sharding.shard_shape(shape)
    return [
        tuple((span.start or 0) // length for span, length in zip(boxes[device], tile, strict=True))
        for device in compat.device_order(sharding)
    ]


def _in_grains(aval: ShapedArray, src: Sharding, dst: Sharding) -> tuple[Any, Shape, Shape]:
    """The run of elements that neither side takes apart, as one dtype, and the tiles' shapes in it.

    NumPy is slow to copy short rows of elements, but quick with a column of such runs.
    """
    size = aval.dtype.itemsize
    old, new = (list(side.shard_shape(aval.shape)) for side in (src, dst))
    for d in reversed(range(aval.ndim)):
        common = math.gcd(old[d], new[d])
        if size * common > _GRAIN_BYTES:
            break
        size, old[d], new[d] = size * common, old[d] // common, new[d] // common
        if common < aval.shape[d]:
            break
    return np.dtype((np.void, size)), tuple(old), tuple(new)


class _Span(NamedTuple):
    """Along one dimension: a part of a source tile, the new tiles it goes to, and where in them."""

    source: slice
    tiles: slice
    target: slice


def _spans(number: int, old: int, new: int) -> Iterator[_Span]:
    """The parts of the tile with that `number`, where tiles of length `old` become `new`."""
    start, stop = number * old, (number + 1) * old
    if old % new == 0:
        yield _Span(slice(0, old), slice(start // new, stop // new), slice(0, new))
        return
    for tile in range(start // new, -(-stop // new)):
        low, high = max(start, tile * new), min(stop, (tile + 1) * new)
        source, target = (slice(low - origin, high - origin) for origin in (start, tile * new))
        yield _Span(source, slice(tile, tile + 1), target)


def _boxes(spans: Sequence[_Span]) -> tuple[Any, Any, list[int]]:
    """A copy's index into the source tile, its index into the block, and its shape there."""
    target = [part for span in spans for part in (span.tiles, span.target)]
    shape = [part.stop - part.start for part in target]
    return (*(span.source for span in spans), ...), (*target, ...), shape


def _aligned(count: int, size: int) -> NDArray[np.uint8]:
    """Room for `count` tiles of `size` bytes."""
    pitch = size + -size % _ALIGNMENT
    memory = np.empty(count * pitch + _ALIGNMENT, np.uint8)
    return np.ndarray((count, size), np.uint8, memory, -memory.ctypes.data % _ALIGNMENT, (pitch, 1))


def _copy(pairs: Iterable[Pair]) -> None:
    for target, source in pairs:
        target[...] = source


def _copy_in_threads(pairs: list[Pair], threads: int) -> None:
    if len(pairs) < threads:
        axis = int(np.argmax(np.minimum(pairs[0][0].shape, threads)))
        cut = functools.partial(np.array_split, indices_or_sections=threads, axis=axis)
        pairs = [part for to, source in pairs for part in zip(cut(to), cut(source), strict=True)]
    queue = iter(pairs)
    others: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # Python starts no thread once it is shutting down
        others += (_pool().submit(_copy, queue) for _ in range(threads - 1))
    _copy(queue)
    for other in others:
        if not other.cancel():
            other.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "redist")
