"""Chunks, and the one chunker.

The partitions of a plan's layouts divide the array into *blocks*, which no step takes apart. A
chunk takes the same box out of every block. Those boxes make up a smaller array with the same
layouts, so the same steps move it, with the same traffic in all, in temporaries of its size.

A plan that is one exchange needs no such array: each message is a block, and goes chunk by chunk.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from redist.typesys import dtypes
from redist.typesys.layout import Layout, Shape
from redist.typesys.partition import Partition
from redist.typesys.steps import Step, Steps
from redist.typesys.strides import grid

Box = tuple[slice, ...]


class Schedule(NamedTuple):
    """How a plan's steps are run. The fields are named as in plan files.

    Attributes:
        chunk: the shape of a chunk in one block, or None to move whole tiles.
        method: a back end's own choice, such as MPI's way of sending; None leaves it to choose.
        recast: whether a spare target tile may be spent on building it as plain bits. XLA's CPU
            compiler needs that to write bfloat16 and the like both exactly and quickly. Elements
            of under a byte spend both tiles, packed, on moving `as_bytes`.
        piece: the most elements that an exchange sends at once among steps on whole tiles. In steps
            that are not `regular`, the most that a rank packs at once, each way.
        host_copy: whether JAX is to copy from tile to tile on the host: `strategy="direct"`.
        in_place: whether the result takes the memory of the source: `strategy="in_place"`.
    """

    chunk: Shape | None = None
    method: str | None = None
    recast: bool = False
    piece: int | None = None
    host_copy: bool = False
    in_place: bool = False


class Sweep(NamedTuple):
    """`counts` chunks of one `extent` along each dimension, side by side from `origin`."""

    origin: Shape
    extent: Shape
    counts: Shape


@dataclass(frozen=True)
class Chunks:
    """The chunks that cover a `block`. Iterating gives the start and the extent of each.

    In a tile's `view`, each dimension that chunks divide is two: the block, and the index in it.
    A chunk is then one slice of the second, and a message one of the first.
    """

    block: Shape
    chunk: Shape

    @classmethod
    def of(cls, steps: Steps, chunk: Shape | None) -> "Chunks":
        block = block_shape(steps)
        return cls(block, chunk or block)

    @classmethod
    def whole(cls, shape: Shape) -> "Chunks":
        return cls(shape, shape)

    def sweeps(self) -> list[Sweep]:
        """The whole chunks, then what is left over."""
        if 0 in self.block:
            return []
        spans = [
            [(0, n, size // n)] + [(size - size % n, size % n, 1)] * bool(size % n)
            for size, n in zip(self.block, map(min, self.block, self.chunk), strict=True)
        ]
        return [
            Sweep(*zip(*span, strict=True)) if span else Sweep((), (), ())
            for span in itertools.product(*spans)
        ]

    def __iter__(self) -> Iterator[tuple[Shape, Shape]]:
        for sweep in self.sweeps():
            ranges = [range(o, o + n * count, n) for o, n, count in zip(*sweep, strict=True)]
            yield from ((start, sweep.extent) for start in grid(ranges))

    @property
    def count(self) -> int:
        return math.prod(
            -(-size // max(n, 1)) for size, n in zip(self.block, self.chunk, strict=True)
        )

    def view(self, shape: Sequence[int], extent: Shape | None = None) -> Shape:
        """The view of a tile or box of `shape`; with `extent`, of such a chunk's part of it."""
        return self._in_view(self._in_blocks(shape), extent or self.block)

    def corner(self, start: Sequence[Any]) -> tuple[Any, ...]:
        """Where the chunk at `start` begins in a view."""
        return self._in_view([0] * len(start), start)

    def index(self, start: Shape, extent: Shape) -> Box:
        """The index of a chunk in a view."""
        return self._in_view([slice(None)] * len(start), box(start, extent))

    def box(self, start: Sequence[int], extent: Sequence[int]) -> Box:
        """The index of a box of whole blocks in a view, or in any chunk of one."""
        blocks = box(self._in_blocks(start), self._in_blocks(extent))
        return self._in_view(blocks, [slice(None)] * len(start))

    def _in_blocks(self, lengths: Sequence[int]) -> list[int]:
        dims = zip(lengths, self.block, self.chunk, strict=True)
        return [length // size if n < size else length for length, size, n in dims]

    def _in_view(self, blocks: Iterable[Any], within: Iterable[Any]) -> tuple[Any, ...]:
        dims = zip(blocks, within, self.block, self.chunk, strict=True)
        return sum(((a, b) if n < size else (a,) for a, b, size, n in dims), ())


def box(start: Iterable[int], extent: Iterable[int]) -> Box:
    return tuple(slice(i, i + n) for i, n in zip(start, extent, strict=True))


def lone_exchange(steps: Steps) -> bool:
    return len(steps) == 1 and steps[0].kind == "exchange"


def block_shape(steps: Steps) -> Shape:
    """The largest block. An uneven dimension is one block, unless in a lone exchange."""
    return _blocks(lone_exchange(steps), *_partitions(steps))[0]


def divisible(steps: Steps, *, by_message: bool = True) -> tuple[bool, ...]:
    """The dimensions that chunks may divide: the even ones, or `by_message` any."""
    return _blocks(by_message and lone_exchange(steps), *_partitions(steps))[1]


def _partitions(steps: Steps) -> list[tuple[Partition, ...]]:
    return [steps[0].before.partitions, *(step.after.partitions for step in steps)]


@functools.lru_cache(maxsize=256)
def _blocks(by_message: bool, *layouts: tuple[Partition, ...]) -> tuple[Shape, tuple[bool, ...]]:
    lengths, may = [], []
    for dim in zip(*layouts, strict=True):
        if even := all(p.even for p in dim):
            lengths.append(dim[0].size // math.lcm(*(p.parts for p in dim)))
        else:
            lengths.append(min(p.longest for p in dim) if by_message else dim[0].size)
        may.append(even or by_message)
    return tuple(lengths), tuple(may)


def shrink(steps: Steps, extent: Shape) -> Steps:
    """The same steps on the array that one chunk of `extent` makes up."""
    block = block_shape(steps)

    def smaller(layout: Layout) -> Layout:
        split = [
            p if n == size else Partition.ceil(p.size // size * n, p.parts)
            for p, size, n in zip(layout.partitions, block, extent, strict=True)
        ]
        shape = [p.size for p in split]
        return Layout(layout.mesh, shape, layout.axes, unreduced=layout.unreduced, split=split)

    return tuple(replace(s, before=smaller(s.before), after=smaller(s.after)) for s in steps)


def as_bytes(steps: Steps, schedule: Schedule) -> tuple[Steps, Schedule] | None:
    """The same move of the bytes that hold elements of under a byte, if the schedule may `recast`,
    nothing is added, and no block ends within a byte."""
    if not schedule.recast or (count := 8 // dtypes.bits(steps[0].dtype)) < 2:
        return None
    if not steps[0].before.shape or steps[0].before.sums or steps[-1].after.sums:
        return None
    (*rows, length), chunk = block_shape(steps), schedule.chunk
    if length % count or not divisible(steps, by_message=False)[-1]:
        return None
    fewer = shrink(steps, (*rows, length // count))
    return (
        tuple(replace(step, dtype=dtypes.as_dtype("uint8")) for step in fewer),
        Schedule(chunk and (*chunk[:-1], -(-chunk[-1] // count)), piece=schedule.piece),
    )


class Buffers(NamedTuple):
    """All that the chunker knows of a way of running steps. `memory` has one for each.

    Attributes:
        temp_bytes: what it needs besides the source and target tiles.
        good_bytes: the temporaries past which larger chunks gain nothing.
        by_message: whether it can divide an exchange's messages, and so uneven dimensions.
        grain: what a chunk's last dimensions are multiples of, if the block and the budget allow.
        column_major: whether tiles are contiguous along their first dimension.
    """

    temp_bytes: Callable[[Steps, Schedule], int]
    good_bytes: float = math.inf
    by_message: bool = True
    grain: Shape = ()
    column_major: bool = False


def fit(steps: Steps, schedule: Schedule, buffers: Buffers, budget: float) -> Schedule:
    """`schedule` with its chunks cut down until `buffers` fit the budget, or as far as they go."""
    block, may = block_shape(steps), divisible(steps, by_message=buffers.by_message)
    if buffers.column_major:  # a plan's own chunks are cut for rows
        schedule = schedule._replace(chunk=None)
    if schedule.chunk:
        dims = zip(schedule.chunk, block, may, strict=True)
        schedule = schedule._replace(chunk=tuple(n if ok else size for n, size, ok in dims))
    least = least_bytes(steps, schedule, buffers)
    goal, elements = max(min(budget, buffers.good_bytes), least), math.prod(schedule.chunk or block)
    while (needed := buffers.temp_bytes(steps, schedule)) > goal:
        # Temporaries follow the chunk, but for leftovers and for rounds outside a loop.
        elements = int(elements * max(min((goal - least) / (needed - least), 0.9), 0.5))
        chunk = chunk_shape(
            steps, elements, buffers.by_message, buffers.grain, buffers.column_major
        )
        schedule = schedule._replace(chunk=chunk)
    return schedule


def least_bytes(steps: Steps, schedule: Schedule, buffers: Buffers) -> int:
    """The least budget that `fit` can meet."""
    finest = schedule._replace(chunk=chunk_shape(steps, 1, buffers.by_message))
    return min(buffers.temp_bytes(steps, schedule), buffers.temp_bytes(steps, finest))


def chunk_shape(
    steps: Steps,
    elements: int,
    by_message: bool = True,
    grain: Shape = (),
    column_major: bool = False,
) -> Shape:
    """The most contiguous chunk of at most `elements` in a block, or else the smallest there is."""
    block, may = block_shape(steps), divisible(steps, by_message=by_message)
    padded = (*[1] * len(block), *grain)[len(grain) :]
    units = [math.gcd(n, g) if ok else n for n, g, ok in zip(block, padded, may, strict=True)]
    if grain and elements < math.prod(units):
        return chunk_shape(steps, elements, by_message)
    shape, room = list(block), elements // math.prod(units)
    for d in range(len(block))[:: 1 if column_major else -1]:
        count = block[d] // units[d]
        shape[d] = _even_length(count, max(room, 1)) * units[d]
        room //= count
    return tuple(shape)


def message_chunk(step: Step, schedule: Schedule, steps: Steps) -> Shape | None:
    """How `schedule` divides the messages of one of `steps`, if it does. That is an exchange."""
    if lone_exchange(steps):
        return schedule.chunk
    piece = schedule.piece if step.kind == "exchange" and not schedule.chunk else None
    if piece is None or math.prod(block_shape((step,))) <= piece:
        return None
    return chunk_shape((step,), piece)


def _even_length(size: int, most: int) -> int:
    """A length of at most `most` that leaves little over; nothing, if a few more chunks do it."""
    fewest = -(-size // most)
    tries = range(fewest, min(fewest + fewest // 2, fewest + 1024) + 1)
    return size // next((count for count in tries if size % count == 0), fewest)
