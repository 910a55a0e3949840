"""Reading and writing boxes of a tile, and the loop over chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from redist.typesys.chunks import Sweep
from redist.typesys.layout import Shape

Start = Sequence[Any]  # integers, traced or not


@dataclass(frozen=True)
class Tile:
    """A tile of `shape`, as it is. `cpu_xla` and `host_offload` each have a form of their own."""

    array: jax.Array
    shape: Shape

    @classmethod
    def of(cls, x: jax.Array, smallest: Shape | None = None) -> Self:
        """`x`, of which no box smaller than `smallest` will be taken."""
        return cls(x, x.shape)

    def read(self, start: Start, extent: Shape) -> jax.Array:
        indices = self._indices(start)
        return lax.dynamic_slice(self.array, indices, extent, allow_negative_indices=False)

    def write(self, start: Start, box: jax.Array) -> Self:
        indices = self._indices(start)
        array = lax.dynamic_update_slice(self.array, box, indices, allow_negative_indices=False)
        return replace(self, array=array)

    def in_loop(self, trip: jax.Array) -> tuple[Self, jax.Array]:
        """The tile and the counter as a loop's body is to see them."""
        return self, trip

    def finished(self, shape: Shape) -> jax.Array:
        return self.array.reshape(shape)

    def _indices(self, start: Start) -> list[jax.Array]:
        index = jnp.result_type(int) if max(self.array.shape, default=0) >= 2**31 else jnp.int32
        return [jnp.asarray(first, index) for first in start]


def resize(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` cropped, or padded with zeros, at the far end of each dimension."""
    if x.shape == tuple(shape):
        return x
    edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


AnyTile = TypeVar("AnyTile", bound=Tile)


def fill(
    source: AnyTile,
    target: AnyTile,
    sweep: Sweep,
    move: Callable[[Start, AnyTile, AnyTile], AnyTile],
) -> AnyTile:
    """`target` after a `move` for each chunk of `sweep`. The loop reuses one chunk's buffers."""

    def body(trip: Any, written: jax.Array) -> jax.Array:
        tile, trip = source.in_loop(trip)
        start: list[Any] = []
        for origin, length, count in reversed(list(zip(*sweep, strict=True))):
            radix = jnp.asarray(count, trip.dtype)
            start.insert(0, origin if count == 1 else origin + lax.rem(trip, radix) * length)
            trip = trip if count == 1 else lax.div(trip, radix)
        return move(start, tile, replace(target, array=written)).array

    trips = math.prod(sweep.counts)
    if trips == 1:
        return move(sweep.origin, source, target)
    return replace(target, array=lax.fori_loop(0, trips, body, target.array))
