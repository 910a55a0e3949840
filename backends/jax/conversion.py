"""A change of dtype on the way: of whole tiles, or box by box as a tile is read or written."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from redist.backends.host import copy
from redist.backends.jax import compat
from redist.backends.jax.compilers import platforms
from redist.backends.jax.slices import Start, Tile
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.via.pieces import Chain

_SEGMENT_BYTES = 2**24


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    """`astype`. The gradient of a real array that was made complex is the real part."""
    if x.dtype == dtype:
        return x
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def apply(chain: Chain, x: jax.Array) -> jax.Array:
    """The stages of a piece. XLA would skip the rounding between two of them, if it saw both."""
    for number, stage in enumerate(chain):
        if number and x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating):
            x = jax.lax.optimization_barrier(x)
        x = stage(x) if callable(stage) else convert(x, stage.dtype)
    return x


def eagerly(x: jax.Array, dtype: DType, sharding: Sharding) -> jax.Array:
    """By XLA, which treats NaNs, subnormals and overflow otherwise than NumPy."""
    with compat.no_context():
        converted: jax.Array = _compiled(dtype, sharding)(x)
    return converted


def on_host(
    tile: copy.Array, held: DType, dtype: DType, device: Any, budget: int | None
) -> copy.Array:
    """The same for a NumPy array, taken to be of the type `held`, a segment at a time."""
    count = min(_SEGMENT_BYTES, _SEGMENT_BYTES if budget is None else budget)
    count = max(count // element_bytes(held, dtype), 1)
    result, there = np.empty(tile.shape, dtype), jax.sharding.make_single_device_sharding(device)
    old, new = (copy.typed(np.atleast_1d(a), count * a.itemsize) for a in (tile, result))
    with compat.no_context(), jax.enable_x64(), jax.transfer_guard("allow"):
        for source, target in zip(old, new, strict=True):
            segment = jax.device_put(np.asarray(source, held, order="C").ravel(), there)
            target[...] = np.asarray(_compiled(dtype, there)(segment)).reshape(target.shape)
    return result


def element_bytes(held: DType, dtype: DType) -> int:
    """What `on_host` takes for an element: both types, on the host and on the device."""
    return 2 * (held.itemsize + dtype.itemsize)


@functools.lru_cache(maxsize=256)
def _compiled(dtype: DType, sharding: Sharding) -> Any:
    return jax.jit(lambda x: convert(x, dtype), out_shardings=sharding)


def _recoded(box: jax.Array, old: DType, new: DType, platform: str) -> jax.Array:
    """An encoded box of `old` as one of `new`."""
    if old == new:
        return box
    decoded = platforms.lowering_for(platform, old).decode(box, old)
    return platforms.lowering_for(platform, new).encode(convert(decoded, new))


def sent_as(form: Tile, held: DType, sent: DType, platform: str) -> Tile:
    """A tile that holds one dtype, and whose boxes come and go as another."""
    if held == sent:
        return form
    return _ConvertedTile(form.array, form.shape, form, held, sent, platform)


@dataclass(frozen=True)
class _ConvertedTile(Tile):
    form: Tile
    held: DType
    sent: DType
    platform: str

    @property
    def _own(self) -> Tile:
        return replace(self.form, array=self.array)

    def read(self, start: Start, extent: Shape) -> jax.Array:
        return _recoded(self._own.read(start, extent), self.held, self.sent, self.platform)

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> Self:
        box = _recoded(box, self.sent, self.held, self.platform)
        return replace(self, array=self._own.write(start, box, wanted).array)

    def in_loop(self, trip: jax.Array) -> tuple[Self, jax.Array]:
        own, trip = self._own.in_loop(trip)
        return replace(self, array=own.array), trip

    def finished(self, shape: Shape) -> jax.Array:
        return self._own.finished(shape)
