"""Copies between slabs and the tiles that a process has on its host. No device takes part, and
only a conversion is compiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from redist._storage import links
from redist._storage.links import Linked
from redist._storage.pipeline import Budget, Task
from redist.backends.host import copy
from redist.backends.host.copy import Array
from redist.backends.jax import compat, conversion
from redist.backends.jax.pieces import Sharded
from redist.typesys import strides
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.via import slabs
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Chain, Piece, separated_at
from redist.typesys.via.slabs import Ranges

Tiles = Mapping[Ranges, Array]  # of one array, by their boxes
_Key = TypeVar("_Key")

_ALIGNMENT = 64  # a CPU device takes over memory that is aligned so
_SEGMENT = 2**17  # elements that are converted at once


def empty(keys: Iterable[_Key], dtype: DType, shape: Shape) -> dict[_Key, Array]:
    """A tile for each distinct key, side by side."""
    keys = dict.fromkeys(keys)
    pitch = -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    memory = np.empty(pitch * len(keys) + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return {key: np.ndarray(shape, dtype, memory, start + k * pitch) for k, key in enumerate(keys)}


def fill(result: Pieced, tiles: Tiles) -> None:
    """Write its constants."""
    for piece in links.constants(result):
        for box, tile in tiles.items():
            for part in slabs.cropped(piece, result.shape, box, 1):
                run(part, None, tile)


def put(side: Sharded, tiles: list[Array], devices: list[Any]) -> Any:
    """The array of which these devices have these tiles. An accelerator has them on return."""
    if not devices:
        return compat.assemble(*side, [])
    array = compat.from_host(compat.array_type(*side), side.sharding, tiles, devices)
    return array.block_until_ready()


class _Copy(NamedTuple):
    """A piece between a store and the tile of an array that has this `box`."""

    array: int | None
    box: Ranges
    piece: Piece
    in_store: Ranges


class OwnShare:
    """What a process's own tiles need of a store, or have for it."""

    def __init__(
        self, linked: Linked, arrays: Mapping[int | None, tuple[Shape, Iterable[Ranges]]]
    ) -> None:
        self._store, self._end = store, end = linked.store, linked.end
        self._copies = [
            _Copy(i, box, part, slabs.bounds(part, store.storage.shape, end))
            for i, pieces in linked.pieces.items()
            for box in arrays[i][1]
            for piece in pieces
            for part in slabs.cropped(piece, arrays[i][0], box, 1 - end)
        ]
        self._box, self.nbytes = slabs.hull(each.in_store for each in self._copies), 0
        if self._copies:
            self._box = store.storage.widened(self._box)
            self.nbytes = store.storage.nbytes(slabs.extent(self._box))

    @property
    def is_full(self) -> bool:
        """Whether its pieces write all of its slabs."""
        return sum(self._store.storage.nbytes(c.piece.shape) for c in self._copies) == self.nbytes

    def tasks(self, tiles: Mapping[Any, Tiles], budget: Budget, device: Any) -> Iterator[Task]:
        most = min(budget.slab, self._store.ample_bytes)
        convert = functools.partial(_convert, device, min(_SEGMENT, budget.slab // 64) or 1)
        for box in self._store.storage.slabs(self._box, most) if self._copies else ():
            yield functools.partial(self._run, box, tiles, convert)

    def _run(self, box: Ranges, tiles: Mapping[Any, Tiles], convert: Callable[..., None]) -> None:
        store, writes = self._store, self._end == links.WRITE
        parts = [
            (part, None if each.array is None else tiles[each.array][each.box])
            for each in self._copies
            if slabs.meet(each.in_store, box)
            for part in slabs.cropped(each.piece, store.storage.shape, box, self._end)
        ]
        if parts:
            slab = np.empty(slabs.extent(box), store.dtype) if writes else store.read(box)
            for part, tile in parts:
                run(part, tile if writes else slab, slab if writes else tile, convert)
            if writes:
                store.write(box, slab)


def run(piece: Piece, source: Any, target: Any, convert: Any = None) -> None:
    if isinstance(piece.source, bytes):
        source = np.frombuffer(piece.source, target.dtype)
    ends = [a.reshape(-1) if a.flags.c_contiguous else a for a in (source, target)]
    cuts = [(end, unit) for end, a in enumerate(ends) for unit in strides.row_major(a.shape)[:-1]]
    for part in separated_at([piece], cuts):
        old, new = (_view(part.seen_from(end), array) for end, array in enumerate(ends))
        if part.chain:
            convert(part.chain, old.view(source.dtype), new.view(target.dtype))
        else:
            copy.copy(old, new)


def _view(piece: Piece, array: Array) -> Array:
    """The elements that it writes, as bytes. Each loop must run along one dimension."""
    units = list(zip(strides.row_major(array.shape), array.strides, strict=True))
    first = array[tuple(slice(i, None) for i in np.unravel_index(piece.write, array.shape))]
    steps = [
        next((step // unit * stride for unit, stride in units if unit <= abs(step)), 0)
        for _, _, step in piece.loops
    ]
    return as_strided(first.view((np.void, array.itemsize)), piece.shape or (1,), steps or (0,))


def _convert(device: Any, segment: int, chain: Chain, source: Array, target: Array) -> None:
    """By XLA, whose casts differ from NumPy's, and in segments of one size, which compile once."""
    flat = empty([0], source.dtype, (segment,))[0]
    old, new = (copy.typed(each, segment * each.itemsize) for each in (source, target))
    with compat.no_context(), jax.enable_x64(), jax.transfer_guard("allow"):
        for given, made in zip(old, new, strict=True):
            copy.copy(given, flat[: given.size].reshape(given.shape))
            converted = np.asarray(_compiled(chain, device)(flat))
            copy.copy(converted[: made.size].reshape(made.shape), made)


@functools.lru_cache(maxsize=64)
def _compiled(chain: Chain, device: Any) -> Any:
    there = jax.sharding.make_single_device_sharding(device)
    return jax.jit(functools.partial(conversion.apply, chain), out_shardings=there)
