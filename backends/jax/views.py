"""A piece's part of a tile, as a tile of the loops' indices.

A box of those lies in a *window* of the real tile, which one slice reads or writes. Reshapes and
crops lead from a window to its box, and XLA fuses them with the slice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import conversion, slices
from redist.backends.jax.compilers import platforms
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile
from redist.typesys.chunks import Chunks
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.via.pieces import Chain
from redist.typesys.via.views import PieceView


class _Stride(NamedTuple):
    number: int
    trips: int
    stride: int


class TileWindow(NamedTuple):
    """For each dimension of a tile, the loops of a box of `extent` there, from major to minor."""

    extent: Shape
    dims: list[list[_Stride]]

    @classmethod
    def of(cls, view: PieceView, extent: Sequence[int]) -> "TileWindow":
        dims: list[list[_Stride]] = [[] for _ in view.edges]
        for k in sorted(range(len(extent)), key=lambda k: -abs(view.strides[k])):
            if view.strides[k] and extent[k] > 1:
                dims[view.dims[k]].append(_Stride(k, extent[k], view.strides[k]))
        return cls(tuple(extent), dims)

    @property
    def shape(self) -> Shape:
        return tuple(map(_span, self.dims))

    @property
    def loops(self) -> list[_Stride]:
        return [loop for loops in self.dims for loop in loops]

    def box(self, x: jax.Array) -> jax.Array:
        """The elements of a window, with a length of 1 for each loop that does not move in it."""
        for d, loops in reversed(list(enumerate(self.dims))):
            for k, (_, trips, stride) in enumerate(loops, d):
                x = _resized(x, k, trips * abs(stride))
                x = x.reshape(*x.shape[:k], trips, abs(stride), *x.shape[k + 1 :])
                x = _resized(x, k + 1, _span(loops[k - d + 1 :]))
        loops, lengths = self.loops, [1] * len(self.extent)
        for k, trips, _ in loops:
            lengths[k] = trips
        x = self._mirrored(x.reshape([loop.trips for loop in loops]))
        return x.transpose(np.argsort([loop.number for loop in loops])).reshape(lengths)

    def framed(self, box: jax.Array) -> jax.Array:
        """The window that has `box`, and zeros between its elements."""
        numbers = [loop.number for loop in self.loops]
        x = jnp.broadcast_to(box, self.extent).reshape([self.extent[k] for k in sorted(numbers)])
        x = self._mirrored(x.transpose(np.argsort(np.argsort(numbers))))
        x = x.reshape([n for loops in self.dims for n in (*(each.trips for each in loops), 1)])
        for d, loops in enumerate(self.dims):
            for k in reversed(range(d, d + len(loops))):
                x = _resized(x, k + 1, abs(loops[k - d].stride))
                x = x.reshape(*x.shape[:k], -1, *x.shape[k + 2 :])
                x = _resized(x, k, _span(loops[k - d :]))
        return x

    def _mirrored(self, x: jax.Array) -> jax.Array:
        backwards = [k for k, loop in enumerate(self.loops) if loop.stride < 0]
        return lax.rev(x, backwards) if backwards else x


def _span(loops: Sequence[_Stride]) -> int:
    return 1 + sum((trips - 1) * abs(stride) for _, trips, stride in loops)


def _resized(x: jax.Array, d: int, size: int) -> jax.Array:
    return slices.resize(x, (*x.shape[:d], size, *x.shape[d + 1 :]))


def with_copies(view: PieceView, extent: Shape) -> Shape:
    """The trips at this end behind a box that travels: all copies, and one of the other end's."""
    dims = enumerate(zip(extent, view.strides, view.trips.tile_shape, strict=True))
    return tuple(own if k in view.copies else n if stride else 1 for k, (n, stride, own) in dims)


class Access(NamedTuple):
    """How a `ViewTile` reaches its elements.

    Attributes:
        types: those of the real tile and of the boxes, between which `chain` leads.
        room: the elements of a window, past which a box goes in several.
        adds: whether a write adds to what is there.
    """

    view: PieceView
    types: tuple[DType, DType]
    chain: Chain
    platform: str
    room: int
    adds: bool = False


@dataclass(frozen=True)
class ViewTile(Tile):
    """`form` is the real tile. In it this device's part starts at `corner`, with `counts` trips."""

    form: Tile
    access: Access
    corner: Start
    counts: Start

    @classmethod
    def of(
        cls, x: jax.Array, shape: Shape, access: Access, origin: Start, devices: Devices
    ) -> Self:
        """The tile of `shape` that `x` holds of a piece that starts at `origin`."""
        view, ids = access.view, devices.mesh.ids
        lowering = platforms.lowering_for(access.platform, access.types[0])
        form = lowering.tile(x.reshape(view.merged(x.shape)))
        offsets = (devices.own(np.asarray(_wrapped(each))) for each in view.offsets(ids))
        corner = [_wrapped(a) + b for a, b in zip(origin, offsets, strict=True)]
        counts = list(map(devices.own, view.counts(ids)))
        return cls(form.array, shape, form, access, corner, counts)

    @property
    def _own(self) -> Tile:
        return replace(self.form, array=self.array)

    def read(self, start: Start, extent: Shape) -> jax.Array:
        view, (held, sent), chain, platform, *_ = self.access
        stored, lowering = (platforms.lowering_for(platform, dtype) for dtype in (held, sent))

        def box(window: TileWindow, at: Start, source: Self) -> jax.Array:
            first, lags = source._located(window, at)
            x = stored.pinned(source._own.read(first, window.shape))
            for d, lag in lags.items():
                x = jnp.take(x, jnp.arange(x.shape[d]) + lag, axis=d, mode="clip")
            if not (chain or view.copies):
                return window.box(x)
            x = conversion.apply(chain, stored.decode(window.box(x), held))
            return lowering.encode(
                _summed(x, self._real(window, at), view.copies) if view.copies else x
            )

        def move(window: TileWindow, at: Start, source: Self, part: Tile) -> Tile:
            x, at = box(window, _plus(start, at), source), self._collapsed(at, 0)
            if view.copies:
                earlier = lowering.decode(part.read(at, x.shape), sent)
                x = lowering.encode(earlier + lowering.decode(x, sent))
            return part.write(at, x)

        if (windows := self._windows(extent)).count == 1:
            return jnp.broadcast_to(box(TileWindow.of(view, windows.block), start, self), extent)
        shape = self._collapsed(windows.block, 1)
        part = Tile(lowering.encode(jnp.zeros(shape, sent)), shape)
        return jnp.broadcast_to(self._each(windows, self, part, move).array, extent)

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> Self:
        view, (held, sent), chain, platform, _, adds = self.access
        stored, lowering = (platforms.lowering_for(platform, dtype) for dtype in (held, sent))
        windows = self._windows(box.shape)
        if adds:
            addends = [k for k, stride in enumerate(view.strides) if not stride]
            box, wanted = _summed(lowering.decode(box, sent), wanted, addends), True
            box = stored.encode(conversion.apply(chain, box))
        elif chain:
            box = stored.encode(conversion.apply(chain, lowering.decode(box, sent)))

        def move(window: TileWindow, at: Start, source: Tile, target: Self) -> Self:
            inner = self._collapsed(at, 0), self._collapsed(window.extent, 1)
            mask = self._real(window, _plus(start, at))
            if wanted is not True:
                mask &= Tile(jnp.broadcast_to(wanted, box.shape), box.shape).read(*inner)
            return target._written(window, _plus(start, at), source.read(*inner), mask)

        written: Self = self._each(windows, Tile(box, box.shape), self, move)
        return written

    def _written(self, window: TileWindow, start: Start, box: jax.Array, mask: Any) -> Self:
        first, lags = self._located(window, start)
        new, held = window.framed(box), self.access.types[0]
        if mask is not True or new.size > math.prod(window.extent):
            mask = window.framed(jnp.asarray(mask))
        for d, lag in lags.items():
            index = jnp.arange(new.shape[d]) - lag
            inside = lax.broadcast_in_dim((index >= 0) & (index < new.shape[d]), new.shape, (d,))
            new, mask = (jnp.take(y, index, axis=d, mode="clip") for y in (new, mask))
            mask &= inside
        stored = platforms.lowering_for(self.access.platform, held)
        if mask is not True or self.access.adds:
            old = stored.pinned(self._own.read(first, new.shape))
            if self.access.adds:
                new = stored.encode(stored.decode(old, held) + stored.decode(new, held))
            new = lax.optimization_barrier(jnp.where(mask, new, old))  # as in `Tile.write`
        return replace(self, array=self._own.write(first, stored.pinned(new)).array)

    def in_loop(self, trip: jax.Array) -> tuple[Self, jax.Array]:
        own, trip = self._own.in_loop(trip)
        return replace(self, array=own.array), trip

    def finished(self, shape: Shape) -> jax.Array:
        return self._own.finished(shape)

    def _windows(self, extent: Shape) -> Chunks:
        """Those of a box. Copies and gaps make a window larger than its box."""
        view = self.access.view
        whole, room = with_copies(view, extent), max(self.access.room, math.prod(extent))
        chunk = list(whole)
        for k, _, _ in TileWindow.of(view, whole).loops:
            while chunk[k] > 1 and math.prod(TileWindow.of(view, chunk).shape) > room:
                chunk[k] = -(-chunk[k] // 2)
        return Chunks(whole, tuple(chunk))

    def _each(self, windows: Chunks, source: Tile, target: Tile, move: Callable[..., Any]) -> Any:
        for sweep in reversed(windows.sweeps()):
            each = functools.partial(move, TileWindow.of(self.access.view, sweep.extent))
            target = slices.fill(source, target, sweep, each)
        return target

    def _collapsed(self, index: Sequence[Any], value: int) -> tuple[Any, ...]:
        """With `value` for the loops over copies, which have one trip on the way."""
        return tuple(value if k in self.access.view.copies else n for k, n in enumerate(index))

    def _located(self, window: TileWindow, start: Start) -> tuple[list[Any], dict[int, Any]]:
        """Where a window starts, moved into the tile if padding would leave it, and by how much."""
        view, first, ragged = self.access.view, list(self.corner), set()
        for k, (d, stride) in enumerate(zip(view.dims, view.strides, strict=True)):
            if stride:
                first[d] += (start[k] + (window.extent[k] - 1) * (stride < 0)) * _wrapped(stride)
                lengths = set(view.trips.partitions[k].lengths()) - {0}
                ragged |= {d} if len(lengths) > 1 and window.extent[k] > 1 else set()
        lags = {}
        for d in sorted(ragged):
            inside = jnp.clip(first[d], 0, self.form.shape[d] - window.shape[d])
            first[d], lags[d] = inside, first[d] - inside
        return first, lags

    def _real(self, window: TileWindow, start: Start) -> Any:
        """Which trips of a window's box are this device's, and not padding."""
        real: Any = True
        for k, partition in enumerate(self.access.view.trips.partitions):
            if not partition.even:
                index = start[k] + lax.broadcasted_iota(np.int32, window.extent, k)
                real &= index < self.counts[k]
        return real


def _wrapped(index: Any) -> Any:
    """Indices of a whole array may exceed 32 bits. They wrap, and add up to one inside a tile."""
    if isinstance(index, jax.Array):
        return index
    return np.asarray(index).astype(jax.dtypes.canonicalize_dtype(int)).tolist()


def _plus(start: Start, at: Start) -> list[Any]:
    return [a + b for a, b in zip(start, at, strict=True)]


def _summed(x: jax.Array, real: Any, dims: Sequence[int]) -> jax.Array:
    return jnp.where(real, x, 0).sum(tuple(dims), x.dtype, keepdims=True)
