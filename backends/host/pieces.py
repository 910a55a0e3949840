"""The parts of a plan for `via=` on the host: views of a device's tiles, and conversions."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from redist.backends.host import copy, strided
from redist.backends.host.copy import Array
from redist.backends.host.strided import StridedBoxes
from redist.typesys import AnyLayout, Layout
from redist.typesys.layout import Shape
from redist.typesys.via import memory
from redist.typesys.via.moves import PieceMove
from redist.typesys.via.pieces import Cast, Chain
from redist.typesys.via.plan import PlanPart
from redist.typesys.via.views import PieceView


class Converter(NamedTuple):
    """Runs a chain from one array into another, by segments: on all of them, or on some boxes."""

    chain: Chain
    segment: int
    boxes: StridedBoxes

    @classmethod
    def of(cls, chain: Chain, move: PieceMove, device: int, *, target: bool) -> Converter:
        """The tiles of a custom layout's trips have gaps, which belong to other parts."""
        end: AnyLayout = move.plan.dst if target else move.plan.src
        boxes: StridedBoxes = ()
        if not isinstance(end, Layout) and device in end.mesh:
            region = (end.held if target else end.read).region(end.mesh.position(device))
            boxes = (tuple(tuple(pair.target for pair in pairs) for pairs in region),)
        return cls(chain, memory.segment(move, move.plan.schedule), boxes)

    @np.errstate(all="ignore")  # an overflow must not raise on one rank alone
    def run(self, source: Array, target: Array) -> None:
        for old, new in zip(self._segments(source), self._segments(target), strict=True):
            for number, stage in enumerate(self.chain, 1):
                if not isinstance(stage, Cast):
                    old = cast(Any, stage).on_host(old)
                    continue
                old = old if stage.dtype.kind in "bc" else old.real  # or NumPy would warn
                old = old.astype(stage.dtype) if number < len(self.chain) else old
            new[...] = old

    def _segments(self, array: Array) -> Iterator[Array]:
        for box in strided.views(array, self.boxes) if self.boxes else [array]:
            yield from copy.typed(np.atleast_1d(box), self.segment * box.itemsize)


class ViewAt(NamedTuple):
    """Where a view of `shape` starts in one device's tile."""

    view: PieceView
    start: Shape
    shape: Shape

    @classmethod
    def of(cls, view: PieceView, origin: Shape, layout: AnyLayout, device: int) -> ViewAt | None:
        if device not in layout.mesh:
            return None
        offsets = zip(origin, view.offsets(np.array([device])), strict=True)
        start = tuple(first + np.asarray(offset).item() for first, offset in offsets)
        return cls(view, start, layout.local_shape(device))

    def copied(self, tile: Array) -> bool:
        """Whether the view takes dimensions as one that the tile's strides keep apart."""
        return 0 not in self.shape and any(
            tile.strides[d] != tile.shape[e] * tile.strides[e]
            for run in self.view.runs
            for d, e in itertools.pairwise(d for d in range(*run) if tile.shape[d] > 1)
        )

    def within(self, tile: Array) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, tile.dtype)
        merged = tile.reshape(self.view.merged(tile.shape))
        first = merged[tuple(slice(index, None) for index in self.start) or ...]
        loops = zip(self.view.dims, self.view.strides, strict=True)
        strides = [stride and stride * merged.strides[d] for d, stride in loops]
        opaque = first.view((np.void, tile.itemsize))  # as_strided knows only NumPy's own types
        return as_strided(opaque, self.shape, strides).view(tile.dtype)


class DevicePart:
    """One device's two ends of a part. It has None for a tile outside that end's mesh."""

    def __init__(self, part: PlanPart, device: int) -> None:
        self.result, piece, move = part
        self.leaf, self._move, (read, write) = piece.source, move, move.origins(piece)
        self._source = ViewAt.of(move.source, read, move.plan.src, device)
        self._target = ViewAt.of(move.target, write, move.target.trips, device)
        self.before = Converter.of(move.before, move, device, target=False)
        self.after = Converter.of(move.after, move, device, target=True)
        self.local = isinstance(self.leaf, bytes) or not move.plan.steps

    def copies_a_tile(self, tile: Array | None, out: Array | None) -> bool:
        ends = (self._source, tile), (self._target, out)
        return any(place.copied(array) for place, array in ends if place and array is not None)

    def source(self, tile: Array | None) -> Array | None:
        return None if self._source is None or tile is None else self._source.within(tile)

    @contextlib.contextmanager
    def target(self, out: Array | None) -> Iterator[Array | None]:
        """Where the elements arrive. Their other copies are made from them at the end."""
        if self._target is None or out is None:
            yield None
            return
        dense = np.ascontiguousarray(out) if self._target.copied(out) else out
        whole = self._target.within(dense)
        copies = self._move.target.copies if isinstance(self.leaf, int) else ()
        index = [slice(1 if k in copies else None) for k in range(whole.ndim)]
        yield whole[tuple(index) or ...]
        for k in copies if whole.size else ():
            first, index[k] = whole[tuple(index)], slice(1, None)
            rest, index[k] = whole[tuple(index)], slice(None)
            copy.copy(np.broadcast_to(first, rest.shape), rest)
        if dense is not out:
            out[...] = dense

    def run_locally(self, tile: Array | None, target: Array | None) -> None:
        """All of a part that is `local`."""
        if target is None:
            return
        if isinstance(self.leaf, bytes):
            value = np.frombuffer(self.leaf, target.dtype).reshape(())
            self.after._replace(segment=target.size).run(
                np.broadcast_to(value, target.shape), target
            )
            return
        source, chain = cast(Array, self.source(tile)), self._move.before + self._move.after
        if chain:
            self.after._replace(chain=chain).run(source, target)
        else:
            copy.copy(np.atleast_1d(source), np.atleast_1d(target))
