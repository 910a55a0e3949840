"""Chunking, for every back end.

The cuts of a plan's layouts divide the array into *cells*, which no step takes apart. A chunk takes
the same window out of every cell. Those windows make up a smaller array with the same layouts, so
the same steps move it, with the same traffic in all, in temporaries of the chunk's size.

A plan that is one exchange needs no such array: each message is a cell, and goes window by window.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from redist.typesys.layout import Layout, Shape
from redist.typesys.partition import Partition
from redist.typesys.steps import Step


class Schedule(NamedTuple):
    """How a plan's steps are run.

    Attributes:
        chunk: the window's shape, or None to move whole tiles.
        method: a back end's own choice, such as MPI's way of sending; None leaves it to choose.
        recast: whether a spare target tile may be spent on building it as plain bits. XLA's CPU
            compiler needs that to write bfloat16 and the like both exactly and quickly.
        piece: the most elements that an exchange sends at once among steps on whole tiles.
    """

    chunk: Shape | None = None
    method: str | None = None
    recast: bool = False
    piece: int | None = None


class Sweep(NamedTuple):
    """`counts` windows of one `extent` along each dimension, side by side from `origin`."""

    origin: Shape
    extent: Shape
    counts: Shape


def lone_exchange(steps: Sequence[Step]) -> bool:
    return [step.kind for step in steps] == ["exchange"]


def block_shape(steps: Sequence[Step]) -> Shape:
    """The largest cell. A dimension that is not `divisible` counts as one cell."""
    return _cells(
        lone_exchange(steps), steps[0].before.partitions, *(s.after.partitions for s in steps)
    )[0]


def divisible(steps: Sequence[Step]) -> tuple[bool, ...]:
    """The dimensions along which a window may be shorter than a cell."""
    return _cells(
        lone_exchange(steps), steps[0].before.partitions, *(s.after.partitions for s in steps)
    )[1]


@functools.lru_cache(maxsize=256)
def _cells(by_message: bool, *layouts: tuple[Partition, ...]) -> tuple[Shape, tuple[bool, ...]]:
    lengths, may = [], []
    for partitions in zip(*layouts, strict=True):
        even = all(cut.even for cut in partitions)
        if even:
            lengths.append(partitions[0].size // math.lcm(*(cut.parts for cut in partitions)))
        else:
            lengths.append(
                min(cut.longest for cut in partitions) if by_message else partitions[0].size
            )
        may.append(even or by_message)
    return tuple(lengths), tuple(may)


def window(steps: Sequence[Step], elements: int) -> Shape:
    """The most contiguous window of at most `elements`, or else the smallest there is."""
    cell, may = block_shape(steps), divisible(steps)
    room = elements // math.prod(n for n, cut in zip(cell, may, strict=True) if not cut)
    shape = list(cell)
    for d in reversed(range(len(cell))):
        if may[d]:
            shape[d] = _even_length(cell[d], max(room, 1))
            room = room // cell[d]
    return tuple(shape)


def piece_window(exchange: Step, piece: int | None) -> Shape | None:
    """The window of an exchange that keeps to `piece` elements, or None if whole messages do."""
    if piece is None or math.prod(block_shape([exchange])) <= piece:
        return None
    return window([exchange], piece)


def _even_length(size: int, most: int) -> int:
    """A length of at most `most` that leaves little over; nothing, if a few more windows do it."""
    fewest = -(-size // most)
    tries = range(fewest, min(fewest + fewest // 2, fewest + 1024) + 1)
    return size // next((count for count in tries if size % count == 0), fewest)


def sweeps(cell: Shape, chunk: Shape) -> list[Sweep]:
    """The windows that cover a cell: whole ones, then what is left over."""
    if 0 in cell:
        return []
    runs = [
        [(0, length, size // length)]
        + [(size - size % length, size % length, 1)] * bool(size % length)
        for size, length in zip(cell, map(min, cell, chunk), strict=True)
    ]
    return [
        Sweep(*zip(*run, strict=True)) if run else Sweep((), (), ())
        for run in itertools.product(*runs)
    ]


def windows(cell: Shape, chunk: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The start and the extent of each window."""
    for origin, extent, counts in sweeps(cell, chunk):
        ranges = (range(o, o + n * c, n) for o, n, c in zip(origin, extent, counts, strict=True))
        for start in itertools.product(*ranges):
            yield start, extent


def count(cell: Shape, chunk: Shape) -> int:
    return math.prod(-(-size // length) for size, length in zip(cell, chunk, strict=True))


def by_cells(tile_shape: Shape, cell: Shape, extent: Shape) -> Shape:
    """A tile's shape with each dimension as (cells, length), so that a window is one slice of it.

    A dimension that `extent` takes whole stays in one piece, as (1, its length).
    """
    pairs = (
        (1, n) if length == size else (n // size, size)
        for n, size, length in zip(tile_shape, cell, extent, strict=True)
    )
    return sum(pairs, ())


def shrink(steps: Sequence[Step], extent: Shape) -> tuple[Step, ...]:
    """The same steps on the array made of one window of `extent` from every cell."""
    cell = block_shape(steps)

    def smaller(layout: Layout) -> Layout:
        partitions = [
            cut if length == size else Partition.ceil(cut.size // size * length, cut.parts)
            for cut, size, length in zip(layout.partitions, cell, extent, strict=True)
        ]
        shape = [cut.size for cut in partitions]
        return Layout(layout.mesh, shape, layout.axes, unreduced=layout.unreduced, split=partitions)

    return tuple(
        dataclasses.replace(step, before=smaller(step.before), after=smaller(step.after))
        for step in steps
    )
