"""Whether arrays share memory. The answers are exact, so interleaved views pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

Array = NDArray[Any]


def itself(array: Array) -> bool:
    """Whether two of its elements share a byte."""
    if array.flags.forc:
        return False
    reach, nested = array.itemsize, True
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        nested &= size == 1 or stride >= reach
        reach += (size - 1) * stride
    # Any two that do can be shifted to start at 0, up to the first dimension in which they differ.
    rests = (array[(0,) * d] for d in range(array.ndim))
    return not nested and any(share(rest[:1], rest[1:]) for rest in rests)


def find(written: Mapping[str, Array], read: Mapping[str, Array]) -> tuple[str, str] | None:
    """The names of a written array and of another that it overlaps, if there are such."""
    arrays = {name: array for name, array in {**read, **written}.items() if array.size}
    for names in crowds(arrays, list(arrays)):
        others = [name for name in names if name not in written]
        for name in filter(written.__contains__, names):
            for other in others:
                if share(arrays[name], arrays[other]):
                    return name, other
            others.append(name)
    return None


def crowds(
    arrays: Mapping[str, Array], names: list[str], period: int | None = None
) -> Iterator[list[str]]:
    """Groups such that no array overlaps one of another group, without looking at all pairs.

    Arrays are parted by their ranges of addresses. Those that interleave, as the fields of one
    array do, are then parted by their addresses modulo one stride after another.
    """
    if len(names) <= 2:  # ranges take longer to find than one pair takes to test
        yield names
        return
    for crowd in _parted([(*_range(arrays[name], period), name) for name in names], period):
        strides = (abs(stride) for name in crowd for stride in arrays[name].strides)
        shorter = max((s for s in strides if period is None or s < period), default=0)
        yield from crowds(arrays, crowd, shorter) if shorter else [crowd]


def _range(array: Array, period: int | None) -> tuple[int, int]:
    """Its lowest address and the bytes from there to its end, modulo any `period`."""
    low, high = byte_bounds(array)
    if period is None:
        return low, high - low
    dims = zip(array.shape, array.strides, strict=True)
    return low % period, array.itemsize + sum((n - 1) * (abs(s) % period) for n, s in dims)


def _parted(ranges: Sequence[tuple[int, int, str]], period: int | None) -> list[list[str]]:
    """The names of ranges that hang together, on a line or on a circle of `period`."""
    found: list[list[str]] = [[]]  # the first is for those that the last reaches round to
    reach = max(start + length for start, length, _ in ranges) - period if period else 0
    for start, length, name in sorted(ranges):
        if start >= reach:
            found.append([])
        found[-1].append(name)
        reach = max(reach, start + length)
    wrapped = found.pop(0)
    return [*found[:-1], found[-1] + wrapped] if found else [wrapped]


def share(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, 100_000 + a.size + b.size))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:  # its search can take exponential time, and sorting cannot
        ours, theirs = _addresses(a), _addresses(b)
        before = np.searchsorted(theirs, ours - b.itemsize, side="right")
        return bool((before < np.searchsorted(theirs, ours + a.itemsize)).any())


def _addresses(array: Array) -> Array:
    offsets = (np.arange(n) * stride for n, stride in zip(array.shape, array.strides, strict=True))
    return np.sort(sum(np.ix_(*offsets), np.array(array.ctypes.data)), axis=None)
