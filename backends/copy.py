"""Copies of strided boxes on the host, bit for bit, for JAX and MPI alike.

A large box goes in cache-sized *segments*. They depend on the box's shape alone, so its sender and
its receiver cut alike whatever the strides of their tiles.
"""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redist.typesys.layout import Shape
from redist.typesys.strides import runs

Array = NDArray[Any]
Pair = tuple[Array, Array]  # a source, and its target

# Half of a core's L2 cache. glibc's memcpy is also a third faster below that cache's size.
CACHE_BYTES = 512 * 1024
# NumPy spends about 10 ns on starting each innermost loop. Past this run length that is noise.
_LONG_RUN_BYTES = 2048
_FEW_ROWS = 512  # and this many loops cost less than making the views that would save them

_HUGE_PAGE_BYTES = 2**21
_THREAD_BYTES = 2**20  # less is copied before another thread has woken
_THREADS = min(os.cpu_count() or 1, 8)
_POOL = ThreadPoolExecutor(_THREADS, "redist")  # it starts them on first use


def copy(source: Array, target: Array) -> None:
    small = source.nbytes <= CACHE_BYTES and source.size <= _FEW_ROWS * source.shape[-1]
    if small and source.dtype.names is None:  # NumPy would skip a record's padding
        target[...] = source
    else:
        assign(paired(source, target, CACHE_BYTES))


def copy_all(pairs: Sequence[Pair], nbytes: int) -> None:
    """Copy `folded` boxes of `nbytes` in all, on as many threads as that repays."""
    threads = min(_THREADS, nbytes // _THREAD_BYTES)
    if threads < 2:
        assign(pairs)
        return
    if len(pairs) < threads:
        pairs = [segment for pair in pairs for segment in paired(*pair, CACHE_BYTES)]
    queue = iter(pairs)
    others: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # Python starts no thread once it is shutting down
        others += (_POOL.submit(assign, queue) for _ in range(threads - 1))
    assign(queue)
    for other in others:
        if not other.cancel():
            other.result()


def assign(pairs: Iterable[Pair]) -> None:
    for source, target in pairs:
        target[...] = source


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """As NumPy does for its own memory. Faults on small pages take longer than the copy."""
    if nbytes >= _HUGE_PAGE_BYTES and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, advice)


def pack(segment: Array, memory: Array, offset: int) -> Array:
    packed: Array = np.ndarray(segment.shape, segment.dtype, memory, offset)
    packed[...] = segment
    return packed


def unpack(segment: Array, memory: Array, offset: int, *, adds: bool = False) -> None:
    packed = np.ndarray(segment.shape, segment.dtype, memory, offset)
    if adds:
        with np.errstate(all="ignore"):  # an overflow must not raise on one rank alone
            np.add(segment, packed, out=segment)
    else:
        segment[...] = packed


def folded(shape: Shape, old: Shape, new: Shape, itemsize: int) -> tuple[int, np.dtype[np.void]]:
    """The rank and the element with which a copy between two such strides is quickest."""
    how = min(_slicing(shape, strides, itemsize, sys.maxsize) for strides in (old, new))
    return len(shape) - how.folded, how.run


def run_bytes(box: Array) -> int:
    """The length of the contiguous runs that make up `box`."""
    return runs(box.shape, box.strides, box.itemsize)[0]


def typed(box: Array, limit: int) -> Iterator[Array]:
    """Views of the fewest equal segments of at most `limit` bytes, or of one element, in order."""
    if not box.size:
        return iter(())
    return _cut(box, _slicing(box.shape, box.strides, box.itemsize, limit))


def opaque(box: Array, limit: int) -> Iterator[Array]:
    """The same segments as bytes with no meaning, to be copied to or from contiguous memory."""
    if not box.size:
        return iter(())
    how = _slicing(box.shape, box.strides, box.itemsize, limit)
    return _cut(_fold(box, how), how)


def paired(source: Array, target: Array, limit: int) -> Iterator[Pair]:
    """Matching opaque segments of two boxes of one shape."""
    if not source.size:
        return iter(())
    how = min(
        _slicing(source.shape, source.strides, source.itemsize, limit),
        _slicing(target.shape, target.strides, target.itemsize, limit),
    )
    return zip(_cut(_fold(source, how), how), _cut(_fold(target, how), how), strict=True)


def spans(shape: Shape, strides: Shape, itemsize: int, limit: int) -> Iterator[tuple[int, Shape]]:
    """The same segments of a box that need not be in this process: each one's offset and shape."""
    dim, rows, _, _ = _slicing(shape, strides, itemsize, limit)
    starts, rest = range(0, shape[dim], rows), shape[dim + 1 :]
    full, last = (rows, *rest), (shape[dim] - starts[-1], *rest)
    for index in product(*map(range, shape[:dim])):
        offset = sum(map(mul, index, strides))
        for start in starts[:-1]:
            yield offset + start * strides[dim], full
        yield offset + starts[-1] * strides[dim], last


class _Slicing(NamedTuple):
    """A segment is one index of each dimension before `dim`, `rows` of `dim`, and all the rest."""

    dim: int
    rows: int
    folded: int  # how many trailing dimensions, all after `dim`, make one short contiguous run
    run: np.dtype[np.void]  # such a run as one element, which copies with its padding


@lru_cache(maxsize=1024)
def _slicing(shape: Shape, strides: Shape, itemsize: int, limit: int) -> _Slicing:
    rest = [prod(shape[d + 1 :]) * itemsize for d in range(len(shape))]
    dim = next((d for d, size in enumerate(rest) if size <= limit), len(shape) - 1)
    count = -(-shape[dim] // max(1, limit // rest[dim]))
    longest = min(runs(shape, strides, itemsize)[0], max(_LONG_RUN_BYTES, itemsize))
    last = next(d for d in range(dim, len(shape)) if rest[d] <= longest)
    run = np.dtype((np.void, rest[last]))
    return _Slicing(dim, -(-shape[dim] // count), len(shape) - 1 - last, run)


def _cut(box: Array, how: _Slicing) -> Iterator[Array]:
    for index in product(*map(range, box.shape[: how.dim])):
        rows = box[index]
        for start in range(0, len(rows), how.rows):
            yield rows[start : start + how.rows]


def _fold(box: Array, how: _Slicing) -> Array:
    """Make each run one element. Runs of two floats then copy five times as fast."""
    return (box.reshape(*box.shape[: -how.folded], -1) if how.folded else box).view(how.run)
