"""A change of dtype on the way: of whole tiles, or box by box as a tile is read or written."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from redist.backends.jax import compat, platforms
from redist.backends.jax.slices import Start, Tile
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    """`astype`. The gradient of a real array that was made complex is the real part."""
    if x.dtype == dtype:
        return x
    return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def eagerly(x: jax.Array, dtype: DType, sharding: Sharding) -> jax.Array:
    """By XLA, which treats NaNs, subnormals and overflow otherwise than NumPy."""
    with compat.no_context():
        converted: jax.Array = _compiled(dtype, sharding)(x)
    return converted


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
