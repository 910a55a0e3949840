"""Between the slices that users write, their text in plan files, and strided slices."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from redist.typesys import limits, strided
from redist.typesys.errors import RedistError, show
from redist.typesys.mesh import Ints
from redist.typesys.strided import SlicePair, SlicePairs, StridedSlice
from redist.typesys.tiling import Region

Index = tuple[slice | list[slice], ...]


def entries(index: Any, rank: int) -> list[list[Any]]:
    """For each dimension a list of slices. As in NumPy, whole dimensions may be left out."""
    given = list(index) if isinstance(index, tuple | list) else [index]
    # Either could be meant as several boxes, which would be other elements.
    nested = any(isinstance(each, tuple) for each in given)
    if nested or (isinstance(index, list) and (given[1:] or list in map(type, given))):
        raise RedistError(
            "an index is one tuple, with a slice or a list of slices for each dimension, as in "
            "([slice(0, 2), slice(6, 8)], slice(0, 4)). It cannot list boxes: for a device with "
            "several, make a layout for each, and move them as the leaves of a tree"
        )
    gap = next((d for d, entry in enumerate(given) if entry is ...), len(given))
    before, after = given[:gap], given[gap + 1 :]
    if len(before) + len(after) > rank:
        raise RedistError(
            f"it has {len(given)} entries, but the array has rank {rank}; several slices of one "
            "dimension go in one list, as in ([slice(0, 2), slice(6, 8)],)"
        )
    whole = [slice(None)] * (rank - len(before) - len(after))
    return [each if isinstance(each, list) else [each] for each in (*before, *whole, *after)]


def to_pairs(slices: Sequence[Any], size: int) -> SlicePairs:
    """The slices of a dimension of `size`, end to end. An empty tile keeps its place."""
    found, at = [], 0
    cuts = [_span(each, size) for each in slices]
    for cut in cuts:
        if cut.length:
            found.append(SlicePair(cut, StridedSlice(at, cut.length, cut.runs, int(cut.runs > 1))))
            at += cut.size
    pairs = strided.joined(found) or (
        SlicePair(cuts[0] if cuts else StridedSlice(0, 0), StridedSlice(0, 0)),
    )
    return tuple(strided.reverse(s) if s.source.stride < 0 else s for s in pairs)


def _span(given: Any, size: int) -> StridedSlice:
    try:
        start, stop, step = slice.indices(given, size)
    except (TypeError, ValueError):
        raise RedistError(
            f"{show(given)} is not a slice of integers, such as slice(0, 8) or slice(1, None, 4)"
        ) from None
    if (stop - start) * step < 0:
        raise RedistError(
            f"{given} ends before it starts in a dimension of {size}; for ghost cells past an "
            "edge, use CustomLayout.with_halo"
        )
    count = len(range(start, stop, step))
    return (
        StridedSlice(max(start, 0), count)
        if step == 1 or count < 2
        else StridedSlice(start, 1, count, step)
    )


def from_pairs(pairs: SlicePairs) -> list[slice]:
    """The fewest slices that give a tile's indices in order."""
    slices = []
    forwards = (strided.reverse(s) if s.target.stride < 0 else s for s in pairs)
    for cut, _ in sorted(forwards, key=operator.attrgetter("target")):
        if cut.length == 1 and cut.runs > 1:
            stop = cut.stop if cut.stride > 0 else cut.stop - 2
            slices.append(slice(cut.start, stop if stop >= 0 else None, cut.stride))
        else:
            limits.check(len(slices) + cut.runs, limits.SLICES, "the number of slices")
            starts = (cut.start + run * cut.stride for run in range(cut.runs))
            slices += [slice(start, start + cut.length) for start in starts]
    return slices


class Slices(list[slice]):
    """Slices laid end to end. NumPy indexes by them as by an array from `numpy.ix_`."""

    def __init__(self, slices: list[slice], size: int, later: int) -> None:
        super().__init__(slices)
        self._size, self._later = size, later

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Ints:
        indices = np.concatenate([np.arange(*each.indices(self._size)) for each in self])
        return indices.reshape(-1, *[1] * self._later)


def to_index(region: Region, shape: Sequence[int]) -> Index:
    lists = [from_pairs(pairs) or [slice(0, 0)] for pairs in region]
    # NumPy keeps the order of dimensions only if no plain slice parts two arrays.
    several = [d for d, slices in enumerate(lists) if len(slices) > 1]
    arrays = range(several[0], several[-1] + 1) if several else range(0)
    return tuple(
        Slices(slices, shape[d], arrays[-1] - d) if d in arrays else slices[0]
        for d, slices in enumerate(lists)
    )


def to_text(region: Region) -> str:
    """Such as "0:4, 0:2 6:8": commas part the dimensions, and spaces their slices."""

    def text(each: slice) -> str:
        bounds = f"{each.start}:{'' if each.stop is None else each.stop}"
        return f"{bounds}:{each.step}" if each.step else bounds

    return ", ".join(" ".join(map(text, from_pairs(pairs))) for pairs in region)


def from_text(text: str) -> tuple[list[slice], ...]:
    limits.check(text.count(",") + 1, limits.RANK, "the rank")

    def parse(word: str) -> slice:
        match = re.fullmatch(r"([0-9]{1,19}):([0-9]{0,19})(?::(-?[0-9]{1,19}))?", word)
        if not match:
            raise RedistError(f"expected a slice such as 0:8 or 1:9:4, got {show(word)}")
        return slice(*(int(number) if number else None for number in match.groups()))

    dims = text.split(",") if text else []
    return tuple([parse(word[0]) for word in re.finditer(r"\S+", dim)] for dim in dims)
