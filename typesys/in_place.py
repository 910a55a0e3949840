"""`strategy="in_place"`: a move that builds its result in the memory of its source.

A chunk has one index of a block's first dimensions, some of the next, and all of the rest. So it is
a few runs of memory in either tile. Each chunk takes the plan's steps, and the result goes where
chunks have been read. That leaves the target's *pages* in the wrong order, which local moves mend.
"""

import functools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from redist.typesys import chunks, limits
from redist.typesys.chunks import Chunks, Schedule
from redist.typesys.custom.layout import AnyLayout
from redist.typesys.errors import RedistError
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints
from redist.typesys.partition import Partition
from redist.typesys.steps import AnyStep, Steps, regular


def refusal(reason: str) -> RedistError:
    return RedistError(f'strategy="in_place" {reason}')


def check(src: AnyLayout, dst: AnyLayout) -> None:
    """Refuse two layouts of which neither can take the other's place."""
    instead = "; use another strategy, with max_temp_bytes"
    if not (isinstance(src, Layout) and isinstance(dst, Layout)):
        raise refusal(f"takes no custom layouts, but got {src} -> {dst}{instead}")
    if src.sums or dst.sums:
        raise refusal(f"takes no partial sums, but got {src} -> {dst}{instead}")
    if not src.mesh.same_devices(dst.mesh):
        raise refusal(f"needs the same devices, but src has {src.mesh} and dst {dst.mesh}{instead}")
    if not src.tile_size:
        return
    if math.prod(p.parts for p in src.partitions) != math.prod(p.parts for p in dst.partitions):
        raise refusal(
            f"needs tiles of one size, but {src} has tiles of shape {src.tile_shape}, and {dst} of "
            f"{dst.tile_shape}{instead}"
        )
    for d, (a, b) in enumerate(zip(src.partitions, dst.partitions, strict=True)):
        if not ((a.even and b.even) or a == b or 1 in (a.parts, b.parts)):
            raise refusal(
                f"needs an uneven dimension to be whole on one side, or split alike on both, but "
                f"{src} -> {dst} cuts dimension {d} in two ways{instead}"
            )


def check_run(steps: Sequence[AnyStep], schedule: Schedule) -> None:
    """Refuse steps and chunks that the planner would not have made, as a file may have."""
    evenly = all(step.before.even and step.after.even for step in steps)
    if not (regular(steps) and (evenly or chunks.lone_exchange(steps))) or schedule.host_copy:
        raise refusal("needs steps on even tiles, or one exchange")
    chunk = schedule.chunk or ()
    fits = steps and len(chunk) == len(steps[0].before.shape)  # or the plan refuses it
    if fits and any(n > 1 for n in chunk[: Pages.of(steps, chunk).dim]):
        raise refusal(f"needs a chunk that is contiguous in its block, but got {chunk}")


def even(steps: Steps) -> bool:
    """Whether all devices have the same `Pages`. If not, only MPI runs the steps."""
    return steps[0].before.even and steps[-1].after.even


def blocks(steps: Steps) -> list[Partition]:
    """How each dimension is cut into blocks."""
    ends = zip(steps[0].before.partitions, steps[-1].after.partitions, strict=True)
    return [
        Partition.ceil(a.size, a.size // n) if a.even and b.even else max(a, b)
        for (a, b), n in zip(ends, chunks.block_shape(steps), strict=True)
    ]


def on_chunk(steps: Steps, start: Shape, extent: Shape) -> Steps:
    """As `chunks.shrink`, but of an uneven dimension's shorter blocks a chunk may hold less."""
    if even(steps):
        left = np.subtract(chunks.block_shape(steps), start)
        return chunks.shrink(steps, tuple(np.minimum(extent, left).tolist()))
    cuts = [
        Partition.listed((p.length(np.arange(p.parts)) - first).clip(0, n).tolist())
        for p, first, n in zip(blocks(steps), start, extent, strict=True)
    ]

    def smaller(layout: Layout) -> Layout:
        dims = zip(layout.partitions, cuts, strict=True)
        split = [
            cut if p.parts == cut.parts else Partition.ceil(cut.size, p.parts) for p, cut in dims
        ]
        return Layout(layout.mesh, [cut.size for cut in cuts], layout.axes, split=split)

    return (replace(steps[0], before=smaller(steps[0].before), after=smaller(steps[0].after)),)


def chains(where: Sequence[int]) -> Iterator[Sequence[int]]:
    """The pages that lie `where` they should not, each followed by the one in whose place it lies.

    The place of a chain's first page is free, or else has its last.
    """
    taken, done = np.isin(np.arange(len(where)), where), bytearray(len(where))
    for first in np.argsort(taken, kind="stable"):
        chain, page = array("i"), int(first)
        while page < len(where) and not done[page] and where[page] != page:
            chain.append(page)
            done[page], page = True, where[page]
        if chain:
            yield chain


@dataclass(frozen=True)
class Pages:
    """Those of even tiles, which are alike on all devices. A tile is seen as rows of `width`.

    The result of a chunk takes that chunk's place, page for page. If chunks leave a `rest` of each
    block, its result is held aside until the pages have moved, as they need its room to shift in.
    """

    chunks: Chunks
    old: Shape
    new: Shape

    @classmethod
    def of(cls, steps: Steps, chunk: Shape | None) -> "Pages":
        return cls(Chunks.of(steps, chunk), steps[0].before.tile_shape, steps[-1].after.tile_shape)

    @functools.cached_property
    def dim(self) -> int:
        """The last that chunks divide."""
        divided = np.flatnonzero(np.less(self.chunks.chunk, self.chunks.block))
        return int(divided.max(initial=0))

    @property
    def width(self) -> int:
        return math.gcd(*(math.prod(shape[self.dim + 1 :]) for shape in (self.old, self.new)))

    @property
    def rows(self) -> int:
        """Of one page."""
        return self.chunks.chunk[self.dim]

    @property
    def rest(self) -> Shape | None:
        block, d = self.chunks.block, self.dim
        return (*block[:d], left, *block[d + 1 :]) if (left := block[d] % self.rows) else None

    @property
    def count(self) -> int:
        length = self.chunks.block[self.dim]
        return math.prod(self.old) // self.width // length * (length // self.rows)

    def check_count(self) -> None:
        limits.check(self.count, limits.PAGES, "the number of pages under this max_temp_bytes")

    def moves(self) -> list[Ints]:
        """Tables of the rows from which and to which pages go, in turn. A table first puts them in
        order, and another then shifts them. Each page is read before the last is written."""
        old, new = map(self._starts, (self.old, self.new))
        slots, homes = np.sort(old), np.sort(new)
        where = np.searchsorted(slots, old[np.argsort(new)])
        order = [page for chain in chains(where.tolist()) for page in reversed(chain)]
        shifts = np.column_stack([slots, homes])
        tables = [
            slots[np.column_stack([where[order], np.array(order, int)])],
            np.concatenate([shifts[homes < slots], shifts[homes > slots][::-1]]),
        ]
        return [table for table in tables if len(table)]

    def _starts(self, shape: Shape) -> Ints:
        """The first row of each page of a tile, chunk by chunk."""
        block, d = self.chunks.block, self.dim
        each = math.prod(shape[d + 1 :]) // self.width  # pages in a run
        grid: list[Any] = [n for i in range(d) for n in (shape[i] // block[i], block[i])]
        grid.append(shape[d] // block[d])
        first = np.arange(math.prod(grid)).reshape(*grid, 1, 1) * block[d] * each
        within = np.arange(block[d] // self.rows * each).reshape(-1, each) * self.rows
        chunks_first = [*range(1, 2 * d + 2, 2), *range(0, 2 * d + 3, 2)]
        return np.asarray((first + within).transpose(chunks_first).ravel())
