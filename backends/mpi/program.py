"""A plan compiled for one rank: its stages, its chunks and the memory between them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal, cast

import numpy as np

from redist.backends.host import copy, strided
from redist.backends.host.copy import Array
from redist.backends.host.strided import StridedBoxes
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.halos import Extras
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import Load, RankStep, shape_on, view_on
from redist.backends.mpi.methods.binding import Binding
from redist.backends.mpi.methods.posted import Posted
from redist.backends.mpi.methods.select import Loaded, StageMaker
from redist.typesys import AnyPlan, memory
from redist.typesys.chunks import Chunks
from redist.typesys.custom.layout import has_blanks
from redist.typesys.layout import Shape

Order = Literal["C", "F"]
Fields = Sequence[Array | None]  # None where the rank has no tile
Convert = Callable[[Array, Array], None]  # from one array into another

BOOKKEEPING_BYTES = 96 * 1024

# Peers may still write to the arrays of a call that was interrupted, so those are never freed.
_INTERRUPTED: list[object] = []


def abandon(error: BaseException, *in_use: object) -> None:
    _INTERRUPTED.append((in_use, error.__traceback__))
    error.add_note("This rank stopped in the middle of a move, so end the job.")


def complete(work: Work, context: Context, *in_use: object) -> None:
    try:
        for requests in work:
            context.wait(requests)
    except BaseException as error:
        abandon(error, *in_use)
        raise


class RankProgram:
    """Runs `plan` on `context`. Making one and calling it are collective; neither checks its input.

    It holds no large memory: a call is given `scratch_bytes` of scratch for each field. That starts
    with two buffers that take turns in holding the tiles between steps. They keep within
    `plan.temp_bytes`, and within the `budget` that the plan was made for.

    Tiles may have any strides, but those in `order` are what it expects, and what it makes.

    A tile may have another dtype than the plan, if that end `converts` its chunks to or from a
    buffer of its own. Those are beyond the budget, and the plan's chunks must allow for them.
    `most_room` limits what it takes besides its buffers.
    """

    def __init__(
        self,
        plan: AnyPlan,
        context: Context,
        agreement: Agreement,
        budget: int | None = None,
        order: Order = "C",
        converts: tuple[Convert | None, Convert | None] = (None, None),
        most_room: int | None = None,
    ) -> None:
        self.plan, self._handles, rank = plan, Handles(), context.rank
        agreement.on_failure(self.free)
        self._context, self._order, self._converts = context, order, converts
        self._allocate = np.zeros if has_blanks(plan.dst) else np.empty
        self.source_shape, self.target_shape = shape_on(plan.src, rank), shape_on(plan.dst, rank)
        bound = plan.temp_bytes if budget is None else min(plan.temp_bytes, budget)
        buffers = memory.MPI._replace(column_major=order == "F")
        fitted = plan if any(converts) else plan.fitted(buffers, bound // 2)  # the rest packs
        self._chunks = chunks = fitted.chunks
        self._shapes = [view_on(end, rank, chunks) for end in (plan.src, plan.dst)]

        even, odd = memory.mpi_buffers(plan.steps, chunks)
        self._between = [
            (view_on(step.after, rank, chunks, chunks.chunk), even * (number % 2))
            for number, step in enumerate(memory.between_steps(plan.steps))
        ]
        self._buffer_bytes = even + odd
        bound = bound if most_room is None else min(bound, even + odd + most_room)
        room, self._spare = _room(plan, bound, self._buffer_bytes)
        dense = [self._shapes[0], *(shape for shape, _ in self._between), self._shapes[1]]
        for side, end in (0, plan.src), (-1, plan.dst):
            if converts[side]:
                dense[side] = view_on(end, rank, chunks, chunks.chunk)
                place = len(self._between) if side else 0
                self._between.insert(place, (dense[side], self._buffer_bytes))
                self._buffer_bytes += -(-math.prod(dense[side]) * plan.dtype.itemsize // 64) * 64

        loaded: list[Loaded] = []
        slices: list[list[StridedBoxes]] = [[]]  # before each stage
        arrays = pairwise(dense)
        for number, step in enumerate(plan.steps, 1):
            part = RankStep(step, chunks, rank, order)
            if step.kind == "slice" and number < len(plan.steps):
                slices[-1].append(part.messages.kept[0])
            else:
                own = part.load(context.hosts, *next(arrays))
                loaded.append(Loaded(part, own, Load(*agreement.largest(*own))))
                slices.append([])
        self.has_peers = any(each.own.peers for each in loaded)
        self._maker = StageMaker(context, agreement, plan.schedule.method, self._handles)
        self._stages = list(
            zip(slices, self._maker.stages(loaded, room, self._spare), strict=False)
        )
        packing = max((stage.scratch_bytes for _, stage in self._stages), default=0)
        self.scratch_bytes = self._buffer_bytes + packing
        # Whether each way of moving is one posting of messages, which can be bound to its arrays.
        self.run_posts = len(self._stages) == 1 and isinstance(self._stages[0][1].run, Posted)
        self.may_post = not self._between and any(stage.may_post for _, stage in self._stages)
        self._maximize = context.agreement().maximize
        starts = [stage.start for _, stage in self._stages]
        at_once = all(start.at_once for start in starts if isinstance(start, Posted))
        self.start_posts = bool(starts) and at_once and plan.src.sums == plan.dst.sums

    def new_tile(self) -> Array | None:
        shape = self.target_shape
        return None if shape is None else self._allocate(shape, self.plan.dtype, order=self._order)

    def in_order(self, tiles: Fields, outs: Fields) -> bool:
        """Collectively, whether all ranks' arrays lie in `order`, if with gaps between rows."""
        astray = array("q", (0,))
        for tile in (*tiles, *outs):
            if tile is not None and not _row_major(tile.T if self._order == "F" else tile):
                astray[0] = 1
        self._maximize(astray)
        return not astray[0]

    def __call__(self, tiles: Fields, outs: Fields, scratch: Array) -> None:
        try:
            if self.run_posts or (self.may_post and self.in_order(tiles, outs)):
                self.bind(tiles, outs, scratch).run(self._context.wait)
                return
        except BaseException as error:
            abandon(error, tiles, outs, scratch)
            raise
        self.in_stages(tiles, outs, scratch)

    def in_stages(self, tiles: Fields, outs: Fields, scratch: Array) -> None:
        """A call whose messages are not to be posted at once."""
        work = self.work(tiles, outs, scratch, at_once=False)
        complete(work, self._context, tiles, outs, scratch)

    def work(self, tiles: Fields, outs: Fields, scratch: Array, *, at_once: bool) -> Work:
        """The move. `at_once`, it never waits inside MPI, and posts a step's messages together."""
        sources, targets = self._ends(self._shapes, tiles, outs)
        if not self._stages:
            for pair in zip(sources, targets, strict=True):
                copy.copy(*pair)
            return
        chunks, dtype, size = self._chunks, self.plan.dtype, self._buffer_bytes
        buffers = [
            [
                np.ndarray(shape, dtype, scratch, at + k * size, order=self._order)
                for k in range(len(tiles))
            ]
            for shape, at in self._between
        ]
        packing = scratch[len(tiles) * size : len(tiles) * self.scratch_bytes]
        if not buffers:
            yield from self._run(sources, [targets], packing, at_once)
            return
        before, after = self._converts
        for start, extent in chunks:
            chunk, filled = chunks.index(start, extent), chunks.index((0,) * len(start), extent)
            results = [[buffer[filled] for buffer in each] for each in buffers]
            old, new = ([tile[chunk] for tile in side] for side in (sources, targets))
            if before:
                for pair in zip(old, results[0], strict=True):
                    before(*pair)
                old = results.pop(0)
            yield from self._run(old, results if after else [*results, new], packing, at_once)
            if after:
                for pair in zip(results[-1], new, strict=True):
                    after(*pair)

    def _run(
        self, sources: list[Array], results: list[list[Array]], scratch: Array, at_once: bool
    ) -> Work:
        sources = self._oriented(sources)
        for (slices, stage), targets in zip(self._stages, results, strict=True):
            sources, targets = _sliced(sources, slices), self._oriented(targets)
            yield from (stage.start if at_once else stage.run)(sources, targets, scratch)
            sources = targets

    def bind(self, tiles: Fields, outs: Fields, scratch: Array) -> Binding:
        shapes, slices, posted = self._posting
        sources, targets = map(self._oriented, self._ends(shapes, tiles, outs))
        scratch = scratch[: len(tiles) * self.scratch_bytes]
        return posted.bind(_sliced(sources, slices), targets, scratch)

    @cached_property
    def _posting(self) -> tuple[list[Shape], list[StridedBoxes], Posted]:
        """The lone stage. Several could not be posted at once, so one exchange stands for them."""
        if len(self._stages) == 1:
            [(slices, stage)] = self._stages
            return self._shapes, slices, cast(Posted, stage.start)
        plan, rank, whole = self.plan, self._context.rank, Chunks.whole(self.plan.src.shape)
        part = RankStep(plan.as_exchange().steps[0], whole, rank, self._order)
        shapes = [view_on(end, rank, whole) for end in (plan.src, plan.dst)]
        return shapes, [], self._maker.posted(part, part.messages, Extras(), self._spare)

    def _ends(self, shapes: list[Shape], *sides: Fields) -> list[list[Array]]:
        return [
            [np.empty(shape, self.plan.dtype) if a is None else a.reshape(shape) for a in side]
            for side, shape in zip(sides, shapes, strict=True)
        ]

    def _oriented(self, arrays: list[Array]) -> list[Array]:
        return [tile.T for tile in arrays] if self._order == "F" else arrays

    def free(self) -> None:
        self._handles.free()


def _row_major(tile: Array) -> bool:
    if tile.flags.c_contiguous:
        return True
    strides = [stride for stride, size in zip(tile.strides, tile.shape, strict=True) if size > 1]
    return strides[-1] == tile.itemsize and strides == sorted(strides, reverse=True)


def _sliced(arrays: list[Array], slices: list[StridedBoxes]) -> list[Array]:
    for kept in slices:
        arrays = [next(strided.views(tile, kept), tile[:0]) for tile in arrays]
    return arrays


def _room(plan: AnyPlan, bound: int, taken: int) -> tuple[int, int]:
    """What is left when `taken` bytes hold tiles: a part for packing, and one for Python."""
    left = max(min(bound, 2 * plan.peak_tile_bytes + BOOKKEEPING_BYTES) - taken, 0)
    spare = max(left // 4, min(left // 2, BOOKKEEPING_BYTES))
    return left - spare, spare
