"""Partition a box into pieces, and view them so that NumPy copies them fast. No MPI here.

The cut depends on the box's shape alone, so its sender and its receiver cut alike whatever the
strides of their tiles.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import inf, prod
from operator import mul
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from redist.typesys.layout import Shape

Array: TypeAlias = NDArray[Any]

# Half of a core's L2 cache. glibc's memcpy is also a third faster below that cache's size.
CACHE_BYTES = 512 * 1024
# NumPy spends about 10 ns on starting each innermost loop. Past this run length that is noise.
_LONG_RUN_BYTES = 2048
_FEW_ROWS = 512  # and this many loops cost less than making the views that would save them


class _Slicing(NamedTuple):
    """A piece is one index of each dimension before `dim`, `rows` of `dim`, and all of the rest."""

    dim: int
    rows: int
    foldable: int  # how many trailing dimensions, all after `dim`, make one short contiguous run


def typed(box: Array, limit: int) -> Iterator[Array]:
    """Views of the fewest equal pieces of at most `limit` bytes, or of one element, in order."""
    if not box.size:
        return iter(())
    return _cut(box, _slicing(box.shape, box.strides, box.itemsize, limit))


def opaque(box: Array, limit: int) -> Iterator[Array]:
    """The same pieces as bytes with no meaning, to be copied to or from contiguous memory."""
    if not box.size:
        return iter(())
    how = _slicing(box.shape, box.strides, box.itemsize, limit)
    return _cut(_fold(box, how.foldable), how)


def paired(source: Array, target: Array, limit: int) -> Iterator[tuple[Array, Array]]:
    """Matching opaque pieces of two boxes of one shape."""
    if not source.size:
        return iter(())
    how = min(
        _slicing(source.shape, source.strides, source.itemsize, limit),
        _slicing(target.shape, target.strides, target.itemsize, limit),
    )
    old, new = _fold(source, how.foldable), _fold(target, how.foldable)
    return zip(_cut(old, how), _cut(new, how), strict=True)


def copy(source: Array, target: Array) -> None:
    small = source.nbytes <= CACHE_BYTES and source.size <= _FEW_ROWS * source.shape[-1]
    if small and source.dtype.names is None:  # NumPy would skip a record's padding
        target[...] = source
        return
    for old, new in paired(source, target, CACHE_BYTES):
        new[...] = old


def spans(shape: Shape, strides: Shape, itemsize: int, limit: int) -> Iterator[tuple[int, Shape]]:
    """The same pieces of a box that need not be in this process: each one's offset and shape."""
    dim, rows, _ = _slicing(shape, strides, itemsize, limit)
    rest = shape[dim + 1 :]
    starts = range(0, shape[dim], rows)
    full, last = (rows, *rest), (shape[dim] - starts[-1], *rest)
    for index in product(*map(range, shape[:dim])):
        offset = sum(map(mul, index, strides))
        for start in starts[:-1]:
            yield offset + start * strides[dim], full
        yield offset + starts[-1] * strides[dim], last


def run_bytes(box: Array) -> int:
    """The length of the contiguous runs that make up `box`."""
    return run(box.shape, box.strides, box.itemsize)[0]


@lru_cache(maxsize=1024)
def run(shape: Shape, strides: Shape, itemsize: int, limit: float = inf) -> tuple[int, int]:
    """The bytes of the longest trailing run within `limit`, and how many dimensions it spans."""
    length, dims = itemsize, 0
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if (size > 1 and stride != length) or length * size > limit:
            break
        length, dims = length * size, dims + 1
    return length, dims


@lru_cache(maxsize=1024)
def _slicing(shape: Shape, strides: Shape, itemsize: int, limit: int) -> _Slicing:
    dim = 0
    while dim < len(shape) - 1 and prod(shape[dim + 1 :]) * itemsize > limit:
        dim += 1
    most = max(1, limit // (prod(shape[dim + 1 :]) * itemsize))
    count = -(-shape[dim] // most)
    _, foldable = run(shape[dim + 1 :], strides[dim + 1 :], itemsize, _LONG_RUN_BYTES)
    return _Slicing(dim, -(-shape[dim] // count), foldable)


def _cut(box: Array, how: _Slicing) -> Iterator[Array]:
    for index in product(*map(range, box.shape[: how.dim])):
        block = box[index]
        for start in range(0, len(block), how.rows):
            yield block[start : start + how.rows]


def _fold(box: Array, dims: int) -> Array:
    """Make each run one element. Runs of two floats then copy five times as fast."""
    if dims == 0:
        return box.view(_void(box.itemsize))
    runs = box.reshape(*box.shape[:-dims], -1)
    return runs.view(_void(runs.shape[-1] * box.itemsize))


@lru_cache(maxsize=1024)
def _void(itemsize: int) -> np.dtype[np.void]:
    """A dtype that copies bit for bit, padding included, and that any buffer consumer accepts."""
    return np.dtype((np.void, itemsize))
