"""`strategy="in_place"` for one rank. Each chunk is a small array, with a program of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from redist.backends.host.copy import Array
from redist.backends.host.paging import PageTable, Runs
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.program import Fields, Order, RankProgram, complete
from redist.typesys import Layout, Plan, Schedule, chunks, in_place, strides
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.steps import Steps

_CACHED_BYTES = 2**19  # a chunk of this size stays in cache
_MESSAGE_BYTES = 2**16  # but is larger if its messages would be shorter than this


class _Kind(NamedTuple):
    """Chunks of one shape. For each tile: where each of them starts, and the first one's runs."""

    steps: Steps
    offsets: list[Ints]
    runs: list[Ints]

    @property
    def returns(self) -> bool:
        """Whether each chunk is written just where it was read, as those of a permute are."""
        return all(np.array_equal(read, written) for read, written in (self.offsets, self.runs))


class InPlaceProgram:
    """As a `RankProgram`, for a tile and a result that start at one address."""

    run_posts = start_posts = False

    def __init__(
        self, plan: Plan, context: Context, agreement: Agreement, order: Order = "C"
    ) -> None:
        self.plan, self._context, self.order = plan, context, order
        self.source_shape = shape_on(plan.src, context.rank)
        self.target_shape = shape_on(plan.dst, context.rank)
        self._programs, self.scratch_bytes, self._stays = list[RankProgram](), 0, True
        if not (plan.steps and plan.src.tile_size):
            return
        # A fifth of the budget for each end of a chunk and for its steps, and the rest to spare.
        fifth, block = plan.temp_bytes // 5, math.prod(chunks.block_shape(plan.steps))
        size, count = plan.dtype.itemsize, -(-plan.src.tile_size // block)
        elements = min(fifth // count, max(_CACHED_BYTES // count, _MESSAGE_BYTES)) // size
        while agreement.largest(self._cut(elements))[0] > 4 * fifth and elements > 1:
            elements //= 2
        schedule = Schedule(method=plan.schedule.method)
        for steps, *_ in self._kinds:
            part = Plan(steps[0].before, steps[-1].after, plan.dtype, steps, schedule)
            self._programs.append(RankProgram(part, context, agreement, fifth, order))
        self.scratch_bytes = sum(self._sizes) + max(p.scratch_bytes for p in self._programs)
        pairs = zip(self._kinds, self._programs, strict=True)
        self._stays = all(kind.returns and not program.has_peers for kind, program in pairs)

    def _cut(self, elements: int) -> int:
        """Take chunks with so many elements of each block, and say what memory that needs."""
        plan, rank, size = self.plan, self._context.rank, self.plan.dtype.itemsize
        chunk = chunks.chunk_shape(plan.steps, max(elements, 1), column_major=self.order == "F")
        self._kinds = kinds = list(_kinds(plan, chunk, rank, self.order))
        # Each kind is spread over the whole time, or the target might outgrow the source's room.
        counts = [len(kind.offsets[0]) for kind in kinds]
        times = np.concatenate([(np.arange(n) + 0.5) / n for n in counts])
        self._turns = np.repeat(range(len(kinds)), counts)[np.argsort(times, kind="stable")]
        lengths = [[kind.runs[end][:, 1] for kind in kinds] for end in (0, 1)]
        page = min((max(each.max(initial=0) for each in end) or math.inf) for end in lengths)
        old, new = (math.prod(s or (0,)) * size for s in (self.source_shape, self.target_shape))
        page = int(min(page, max(old, new)) // 2 or 1)
        rounds: Iterable[Any] = (runs for _, *runs in self._rounds())
        if all(kind.returns for kind in kinds):  # then no page need leave home
            rounds = [([(0, old)], [(0, new)])]
        self._table = PageTable(old, new, page, rounds)
        ends = (max(int(each.sum()) for each in end) for end in lengths)
        self._sizes = [n + -n % 64 for n in (*ends, self._table.spare_bytes)]
        return sum(self._sizes)

    def _rounds(self) -> Iterator[Any]:
        """The kind of each chunk in turn, and its runs in both tiles."""
        left = [zip(*kind.offsets, strict=True) for kind in self._kinds]
        for k in self._turns:
            ends = zip(self._kinds[k].runs, next(left[k]), strict=True)
            yield k, *((runs + np.array([offset, 0])).tolist() for runs, offset in ends)

    def new_tile(self) -> None:
        """Only a rank without a tile has no result yet."""

    def __call__(self, tiles: Fields, outs: Fields, scratch: Array) -> None:
        work = self.work(tiles, outs, scratch, at_once=False)
        complete(work, self._context, tiles, outs, scratch)

    def work(self, tiles: Fields, outs: Fields, scratch: Array, *, at_once: bool) -> Work:
        if self._stays:
            return
        *parts, rest = np.split(scratch, np.cumsum(self._sizes))
        leaving, arriving, spare = (part.data for part in parts)
        moves: list[Callable[[], Work]] = []  # of a chunk of each kind
        for program in self._programs:
            ends = zip((program.source_shape, program.target_shape), parts, strict=False)
            old, new = (
                [None if s is None else np.ndarray(s, self.plan.dtype, part, order=self.order)]
                for s, part in ends
            )
            stages = partial(program.work, old, new, rest, at_once=at_once)
            moves.append(program.bind(old, new, rest).work if program.run_posts else stages)
        for pair in zip(tiles, outs, strict=True):
            larger = max((a for a in pair if a is not None), key=np.size, default=scratch[:0])
            buffer = larger.reshape(-1, order=self.order).view(np.uint8).data
            for k, read, written in self._rounds():
                _gather(buffer, read, leaving)
                yield from moves[k]()
                self._table.write(arriving, written, buffer, spare)
            self._table.finish(buffer, spare)

    def free(self) -> None:
        for program in self._programs:
            program.free()


def _gather(buffer: memoryview, runs: Runs, chunk: memoryview) -> None:
    done = 0
    for start, length in runs:
        chunk[done : done + length] = buffer[start : start + length]
        done += length


def _kinds(plan: Plan, chunk: Shape, rank: int, order: Order) -> Iterator[_Kind]:
    """Those that start in the same stretch of each dimension, in which no block ends."""
    dims = []
    for blocks, n in zip(in_place.blocks(plan.steps), chunk, strict=True):
        ends = np.unique(blocks.length(np.arange(blocks.parts))).tolist()
        edges = sorted({0, *(end // n * n for end in ends), *(-(-end // n) * n for end in ends)})
        dims.append([range(*pair, n) for pair in itertools.pairwise(edges)])
    major_first = slice(None, None, 1 if order == "C" else -1)
    for starts in itertools.product(*dims):
        steps = in_place.on_chunk(plan.steps, tuple(each.start for each in starts), chunk)
        ends = (_place(plan, end, rank, starts, chunk, major_first) for end in (plan.src, plan.dst))
        yield _Kind(steps, *map(list, zip(*ends, strict=True)))


def _place(
    plan: Plan, layout: Layout, rank: int, starts: Any, chunk: Shape, major_first: slice
) -> tuple[Ints, Ints]:
    """Where in a tile each of the chunks at `starts` begins, and the runs of one at 0, in bytes."""
    box = layout.index(rank) if rank in layout.mesh else (slice(0, 0),) * len(chunk)
    dims = list(zip(in_place.blocks(plan.steps), box, starts, chunk, strict=True))[major_first]
    shape = tuple(held.stop - held.start for _, held, _, _ in dims)
    last = max((d for d, (blocks, *_, n) in enumerate(dims) if n < blocks.longest), default=0)
    offsets = first = lengths = np.zeros(1, np.int64)
    units = strides.row_major(shape, plan.dtype.itemsize)
    for (blocks, held, each, n), unit in zip(dims[: last + 1], units, strict=False):
        edges = blocks.start(np.arange(blocks.parts + 1))
        taken = (np.diff(edges) - each.start).clip(0, n)
        own = (taken > 0) & (held.start <= edges[:-1]) & (edges[:-1] < held.stop)
        offsets = np.add.outer(offsets, np.array(each) * unit).ravel()
        lengths = np.tile(taken[own] * unit, len(first))
        first = np.add.outer(first, (edges[:-1][own] - held.start) * unit).ravel()
    return offsets, np.column_stack([first, lengths])
