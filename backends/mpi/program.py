"""A plan compiled for one rank: its stages, its windows and the memory between them."""

from __future__ import annotations

from itertools import pairwise
from math import prod

import numpy as np

from redist.backends import copy
from redist.backends.copy import Array
from redist.backends.mpi.comm import Context, Handles
from redist.backends.mpi.frame import Box, Frame, shape_on
from redist.backends.mpi.messages import RankStep
from redist.backends.mpi.select import Stage, make_stage
from redist.typesys import Plan, Step, chunks

# Between steps, tiles pass in windows of about this size, which stay in cache.
_WINDOW_BYTES = 4 * copy.CACHE_BYTES
_BOOKKEEPING_BYTES = 96 * 1024

# Peers may still write to the arrays of a call that was interrupted, so those are never freed.
_INTERRUPTED: list[object] = []


class RankProgram:
    """Runs `plan` on `link`. Making one and calling it are collective; neither checks its input.

    It holds no large memory: a call is given `scratch_bytes` of scratch, which starts with two
    buffers that take turns in holding the tiles between steps.
    """

    def __init__(self, plan: Plan, context: Context) -> None:
        self.plan, self._handles = plan, Handles()
        self.source_shape, self.target_shape = (
            shape_on(end, context.rank) for end in (plan.src, plan.dst)
        )
        # A slice that feeds another step is a view. Every other step writes a tile.
        writers = [step for step in plan.steps[:-1] if step.kind != "slice"]
        self._frame = frame = _frame(plan, writers)
        self._dtype = plan.dtype
        self._shapes = [frame.tile_shape(end, context.rank) for end in (plan.src, plan.dst)]

        even, odd = (_buffer_bytes(writers[parity::2], frame) for parity in (0, 1))
        self._between = [
            (frame.window_shape(step.after, context.rank), even * (number % 2))
            for number, step in enumerate(writers)
        ]
        self._buffer_bytes = even + odd
        room = _staging_room(plan, self._buffer_bytes)

        self._stages: list[tuple[list[Box], Stage]] = []
        views: list[Box] = []
        arrays = pairwise(
            [self._shapes[0], *(shape for shape, _ in self._between), self._shapes[1]]
        )
        for number, step in enumerate(plan.steps, 1):
            view = RankStep(step, frame, context.rank)
            if step.kind == "slice" and number < len(plan.steps):
                kept = view.messages().kept
                views.append(kept[0] if kept else (slice(0),))
            else:
                load = view.load(context.hosts, *next(arrays))
                stage = make_stage(context, view, load, plan.schedule.method, room, self._handles)
                self._stages.append((views, stage))
                views = []
        staging = max((stage.scratch_bytes for _, stage in self._stages), default=0)
        self.scratch_bytes = self._buffer_bytes + staging

    def __call__(self, tile: Array | None, out: Array | None, scratch: Array) -> None:
        try:
            self._move(tile, out, scratch)
        except BaseException as error:
            _INTERRUPTED.append((tile, out, scratch, error.__traceback__))
            raise

    def _move(self, tile: Array | None, out: Array | None, scratch: Array) -> None:
        source_shape, target_shape = self._shapes
        source = np.empty(source_shape, self._dtype) if tile is None else tile.reshape(source_shape)
        target = np.empty(target_shape, self._dtype) if out is None else out.reshape(target_shape)
        if not self._stages:
            copy.copy(source, target)
        elif not self._between:
            self._run(source, [target], scratch)
        else:
            buffers = [np.ndarray(shape, self._dtype, scratch, at) for shape, at in self._between]
            staging = scratch[self._buffer_bytes :]
            for window, message in self._frame.windows():
                targets = [buffer[message] for buffer in buffers] + [target[window]]
                self._run(source[window], targets, staging)

    def _run(self, source: Array, targets: list[Array], scratch: Array) -> None:
        for (views, stage), target in zip(self._stages, targets, strict=True):
            for view in views:
                source = source[view]
            stage.run(source, target, scratch)
            source = target

    def free(self) -> None:
        self._handles.free()


def _frame(plan: Plan, writers: list[Step]) -> Frame:
    """Windows only bound the tiles between steps. A lone step streams its messages instead.

    The plan's chunk allows for buffers that MPI does without, so windows may be larger than it.
    """
    if not writers or not plan.peak_tile_bytes:
        return Frame(plan.src.shape, plan.src.shape)
    cell = chunks.block_shape(plan.steps)
    largest = max(step.after.tile_size for step in writers) * plan.dtype.itemsize
    window_bytes = min(plan.temp_bytes // 2 // min(len(writers), 2), _WINDOW_BYTES)
    return Frame(cell, chunks.window(plan.steps, prod(cell) * window_bytes // largest))


def _staging_room(plan: Plan, taken: int) -> int:
    """What the stages may use when `taken` bytes hold tiles, less a part for Python and NumPy."""
    bound = min(plan.temp_bytes, 2 * plan.peak_tile_bytes + _BOOKKEEPING_BYTES)
    room = max(bound - taken, 0)
    return room - max(room // 4, min(room // 2, _BOOKKEEPING_BYTES))


def _buffer_bytes(steps: list[Step], frame: Frame) -> int:
    """Room for a window of any of these steps' results, on any rank, aligned for any dtype."""
    sizes = (prod(frame.in_window(step.after.tile_shape)) * step.dtype.itemsize for step in steps)
    return -(-max(sizes, default=0) // 64) * 64
