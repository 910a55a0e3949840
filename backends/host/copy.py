"""Copies of strided boxes on the host, bit for bit, for JAX and MPI alike.

A large box goes in cache-sized *segments*. They depend on the box's shape alone, so its sender and
its receiver cut alike whatever the strides of their tiles.
"""

import contextlib
import contextvars
import ctypes
import mmap
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import cache, lru_cache, partial
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from redist.typesys.layout import Shape
from redist.typesys.strides import grid, runs

Array = NDArray[Any]
Pair = tuple[Array, Array]  # a source, and its target

# Half of a core's L2 cache. glibc's memcpy is also a third faster below that cache's size.
CACHE_BYTES = 512 * 1024
# NumPy spends about 10 ns on starting each innermost loop. Past this run length that is noise.
_LONG_RUN_BYTES = 2048
_FEW_ROWS = 512  # and this many loops cost less than making the views that would save them
# A block that is transposed is this wide in the source. With an odd number of cache lines, its
# packed rows do not compete for the same few sets of the cache.
_BLOCK_ROW_BYTES = 17 * 64
_UNBUFFERED_BLOCK_BYTES = 64 * _BLOCK_ROW_BYTES  # a tile's own rows may, so it takes few at a time
INTERLEAVED_BYTES = 32 * 1024  # between boxes of one array, NumPy copies through a temporary
_FEW_VECTORS = 6
# NumPy adds what is swapped, unaligned or strided in three buffers, by default of 8,192 elements.
_BUFFERED_ELEMENTS = 512
_SHORT_LOOP = 8  # elements that cost less to add than their loop does to start

_HUGE_PAGE_BYTES = 2**21
_THREAD_BYTES = 2**20  # less is copied before another thread has woken
_THREADS = min(os.cpu_count() or 1, 8)


def copy(source: Array, target: Array) -> None:
    small = source.nbytes <= CACHE_BYTES and source.size <= _FEW_ROWS * source.shape[-1]
    if small and source.dtype.names is None and not np.may_share_memory(source, target):
        target[...] = source  # which would skip a record's padding
    else:
        assign(pairs(source, target))


def pairs(source: Array, target: Array) -> Iterator[Pair]:
    """The assignments that copy a box, in whichever orders its two ends lie; none onto itself."""
    if not target.size or coincide(source, target):
        return
    how, limit = (ranks(source), ranks(target), _UNBUFFERED_BLOCK_BYTES), CACHE_BYTES
    if np.may_share_memory(source, target):
        run, loops = runs(source.shape, source.strides, source.itemsize)
        few = prod(sorted(count for count, _ in loops)[:-1]) <= _FEW_VECTORS
        if loops and few and source.strides == target.strides and run <= CACHE_BYTES:
            yield from zip(_vectors(source), _vectors(target), strict=True)
            return
        limit = INTERLEAVED_BYTES
    for old, new in zip(blocks(source, *how), blocks(target, *how), strict=True):
        yield from paired(old, new, limit)


def _vectors(box: Array) -> Iterator[Array]:
    """A box along its longest loop, with each run as one element. They copy with no temporary."""
    run, loops = runs(box.shape, box.strides, box.itemsize)
    shape, strides = zip(*sorted(loops), (run // box.itemsize, box.itemsize), strict=True)
    whole: Any = as_strided(box.view((np.void, box.itemsize)), shape, strides).view((np.void, run))
    return (whole[*index, :, 0] for index in grid([*map(range, shape[:-2])]))


def coincide(a: Array, b: Array) -> bool:
    """Whether two boxes are the same elements, as in a halo that is updated in place."""
    alike = (a.shape, a.strides) == (b.shape, b.strides)
    return alike and np.may_share_memory(a, b) and a.ctypes.data == b.ctypes.data


def copy_all(boxes: Sequence[Pair], nbytes: int) -> None:
    """Copy `folded` boxes of `nbytes` in all, on as many threads as that repays."""
    threads = min(_THREADS, nbytes // _THREAD_BYTES)
    if threads < 2:
        assign(boxes)
        return
    if len(boxes) < threads:
        boxes = [segment for pair in boxes for segment in paired(*pair, CACHE_BYTES)]
    queue = iter(boxes)
    others: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # Python starts no thread once it is shutting down
        others += (_pool().submit(assign, queue) for _ in range(threads - 1))
    assign(queue)
    for other in others:
        if not other.cancel():
            other.result()


@cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # which fails once Python is shutting down

    return ThreadPoolExecutor(_THREADS, "redist")


def assign(boxes: Iterable[Pair]) -> None:
    for source, target in boxes:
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
        add(segment, packed)
    else:
        segment[...] = packed


@np.errstate(all="ignore")  # an overflow must not raise on one rank alone
def add(total: Array, *addends: Array, out: Array | None = None) -> None:
    """Add to `total` one after another. The last sum goes to `out`, if there is one."""
    if total.size > _BUFFERED_ELEMENTS:
        np.setbufsize(_BUFFERED_ELEMENTS)  # until `errstate` ends
    for addend in addends[:-1]:
        np.add(total, addend, out=total)
    np.add(total, addends[-1], out=total if out is None else out)


def quietly(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """`function` with the settings of `add`, which it then does not have to make at each call."""
    with np.errstate(all="ignore"):
        np.setbufsize(16)  # with less than a row, it does not copy rows
        run: Callable[..., None] = contextvars.copy_context().run
    return partial(run, function)


def addable(source: Array, target: Array) -> Iterator[Pair]:
    """A box in parts that NumPy adds with small temporaries, and in long loops if in C order."""
    if not target.size:
        return iter(())
    source, target = (np.atleast_1d(box.squeeze()) for box in (source, target))
    order = list(slowest_first(target.shape, ranks(target)))
    if target.shape[order[-1]] <= _SHORT_LOOP and (
        long := [d for d in order if target.shape[d] > _SHORT_LOOP]
    ):
        order.append(order.pop(order.index(long[-1])))
    limit = sys.maxsize
    try:
        np.shares_memory(source, target, 1)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:  # as for NumPy itself, which then copies
        limit = INTERLEAVED_BYTES
    return zip(*(typed(box.transpose(order), limit) for box in (source, target)), strict=True)


def folded(shape: Shape, old: Shape, new: Shape, itemsize: int) -> tuple[int, np.dtype[np.void]]:
    """The rank and the element with which a copy between two such strides is quickest."""
    how = min(_slicing(shape, strides, itemsize, sys.maxsize) for strides in (old, new))
    return len(shape) - how.folded, how.run


def run_bytes(box: Array) -> int:
    """The length of the contiguous runs that make up `box`."""
    return runs(box.shape, box.strides, box.itemsize)[0]


def ranks(array: Array) -> Shape:
    """For each dimension, its place from the slowest in memory to the fastest."""
    return _ranks(array.strides)


@lru_cache(maxsize=256)
def _ranks(strides: Shape) -> Shape:
    order = sorted(range(len(strides)), key=lambda d: -abs(strides[d]) or -sys.maxsize)
    return tuple(map(order.index, range(len(order))))


@lru_cache(maxsize=1024)
def slowest_first(shape: Shape, ranks: Shape) -> Shape:
    """The dimensions in the order of their `ranks`, after those of length 1."""
    return tuple(sorted(range(len(shape)), key=lambda d: ranks[d] if shape[d] > 1 else -1))


def blocks(box: Array, reading: Shape, writing: Shape, limit: int) -> Iterator[Array]:
    """One end of a copy between tiles with these `ranks`, its dimensions in the source's order.

    If the target's order differs, it comes in blocks of `limit` bytes that are long in both.
    """
    old, new = slowest_first(box.shape, reading), slowest_first(box.shape, writing)
    if old == new or box.nbytes <= limit:
        yield box.transpose(old)
        return
    extent = [1] * box.ndim
    for order, nbytes in ((old, min(_BLOCK_ROW_BYTES, isqrt(limit * box.itemsize))), (new, limit)):
        for d in reversed(order):
            room = nbytes // box.itemsize // (prod(extent) // extent[d])
            extent[d] = max(min(room, box.shape[d]), extent[d])
    box, extent = box.transpose(old), [extent[d] for d in old]
    for corner in grid([range(0, size, n) for size, n in zip(box.shape, extent, strict=True)]):
        yield box[*map(slice, corner, map(operator.add, corner, extent))]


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
    for index in grid([*map(range, box.shape[: how.dim])]):
        rows = box[index]
        for start in range(0, len(rows), how.rows):
            yield rows[start : start + how.rows]


def _fold(box: Array, how: _Slicing) -> Array:
    """Make each run one element. Runs of two floats then copy five times as fast."""
    return (box.reshape(*box.shape[: -how.folded], -1) if how.folded else box).view(how.run)
