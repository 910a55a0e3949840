"""A plan compiled for one rank: its stages, its chunks and the memory between them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from redist.backends import copy
from redist.backends.copy import Array
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.comm import Context
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import RankStep, shape_on, view_on
from redist.backends.mpi.select import Stage, make_stage
from redist.typesys import Plan, memory
from redist.typesys.chunks import Box

_BOOKKEEPING_BYTES = 96 * 1024

# Peers may still write to the arrays of a call that was interrupted, so those are never freed.
_INTERRUPTED: list[object] = []


class RankProgram:
    """Runs `plan` on `context`. Making one and calling it are collective; neither checks its input.

    It holds no large memory: a call is given `scratch_bytes` of scratch, which starts with two
    buffers that take turns in holding the tiles between steps. They keep within `plan.temp_bytes`,
    and within the `budget` that the plan was made for.
    """

    def __init__(
        self, plan: Plan, context: Context, agreement: Agreement, budget: int | None = None
    ) -> None:
        self.plan, self._handles, rank = plan, Handles(), context.rank
        agreement.on_failure(self.free)
        self.source_shape, self.target_shape = shape_on(plan.src, rank), shape_on(plan.dst, rank)
        bound = plan.temp_bytes if budget is None else min(plan.temp_bytes, budget)
        fitted = plan.fitted(memory.MPI, bound // 2)  # the rest is for packing messages
        self._chunks = chunks = fitted.chunks
        self._shapes = [view_on(end, rank, chunks) for end in (plan.src, plan.dst)]

        even, odd = memory.mpi_buffers(plan.steps, fitted.schedule)
        self._between = [
            (view_on(step.after, rank, chunks, chunks.chunk), even * (number % 2))
            for number, step in enumerate(memory.between_steps(plan.steps))
        ]
        self._buffer_bytes = even + odd
        room = _packing_room(plan, bound, self._buffer_bytes)

        self._stages: list[tuple[list[Box], Stage]] = []
        slices: list[Box] = []
        arrays = pairwise([self._shapes[0], *(s for s, _ in self._between), self._shapes[1]])
        for number, step in enumerate(plan.steps, 1):
            part = RankStep(step, chunks, rank)
            if step.kind == "slice" and number < len(plan.steps):
                slices.append(part.kept[0] if part.kept else (slice(0),))
            else:
                load = part.load(context.hosts, *next(arrays))
                stage = make_stage(
                    context, agreement, part, load, plan.schedule.method, room, self._handles
                )
                self._stages.append((slices, stage))
                slices = []
        packing = max((stage.scratch_bytes for _, stage in self._stages), default=0)
        self.scratch_bytes = self._buffer_bytes + packing

    def __call__(self, tile: Array | None, out: Array | None, scratch: Array) -> None:
        try:
            self._move(tile, out, scratch)
        except BaseException as error:
            _INTERRUPTED.append((tile, out, scratch, error.__traceback__))
            error.add_note("This rank stopped in the middle of a move, so end the job.")
            raise

    def _move(self, tile: Array | None, out: Array | None, scratch: Array) -> None:
        (old, new), dtype, chunks = self._shapes, self.plan.dtype, self._chunks
        source = np.empty(old, dtype) if tile is None else tile.reshape(old)
        target = np.empty(new, dtype) if out is None else out.reshape(new)
        if not self._stages:
            copy.copy(source, target)
        elif not self._between:
            self._run(source, [target], scratch)
        else:
            buffers = [np.ndarray(shape, dtype, scratch, at) for shape, at in self._between]
            packing = scratch[self._buffer_bytes :]
            for start, extent in chunks:
                chunk, filled = chunks.index(start, extent), chunks.index((0,) * len(start), extent)
                targets = [buffer[filled] for buffer in buffers] + [target[chunk]]
                self._run(source[chunk], targets, packing)

    def _run(self, source: Array, targets: list[Array], scratch: Array) -> None:
        for (slices, stage), target in zip(self._stages, targets, strict=True):
            for box in slices:
                source = source[box]
            stage.run(source, target, scratch)
            source = target

    def free(self) -> None:
        self._handles.free()


def _packing_room(plan: Plan, bound: int, taken: int) -> int:
    """What the stages may use when `taken` bytes hold tiles, less a part for Python and NumPy."""
    room = max(min(bound, 2 * plan.peak_tile_bytes + _BOOKKEEPING_BYTES) - taken, 0)
    return room - max(room // 4, min(room // 2, _BOOKKEEPING_BYTES))
