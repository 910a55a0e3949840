"""Reading and writing boxes of a tile, in the forms that XLA copies fastest."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from redist.typesys.chunks import Sweep
from redist.typesys.layout import Shape

Start = Sequence[Any]  # integers, traced or not


def _merged(shape: Shape, start: Start, extent: Shape) -> tuple[list[int], list[Any], list[int]]:
    """The same box in as few dimensions as possible, so that the innermost copy is a long one."""
    sizes: list[int] = []
    firsts: list[Any] = []
    lengths: list[int] = []
    for size, first, length in zip(shape, start, extent, strict=True):
        first = first if length < size else 0
        if sizes and (length == size or lengths[-1] == 1) and sizes[-1] * size < 2**31:
            sizes[-1] *= size
            firsts[-1] = firsts[-1] * size + first
            lengths[-1] *= length
        else:
            sizes.append(size)
            firsts.append(first)
            lengths.append(length)
    index = jnp.result_type(int) if max(sizes, default=0) >= 2**31 else jnp.int32
    return sizes, [jnp.asarray(first, index) for first in firsts], lengths


def read(x: jax.Array, start: Start, extent: Shape) -> jax.Array:
    sizes, firsts, lengths = _merged(x.shape, start, extent)
    box = lax.dynamic_slice(x.reshape(sizes), firsts, lengths, allow_negative_indices=False)
    return box.reshape(extent)


def write(x: jax.Array, start: Start, box: jax.Array) -> jax.Array:
    sizes, firsts, lengths = _merged(x.shape, start, box.shape)
    updated = lax.dynamic_update_slice(
        x.reshape(sizes), box.reshape(lengths), firsts, allow_negative_indices=False
    )
    return updated.reshape(x.shape)


def resize(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` cropped, or padded with zeros, at the far end of each dimension."""
    if x.shape == tuple(shape):
        return x
    edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def for_each_window(
    sweep: Sweep, visit: Callable[[Start, jax.Array], jax.Array], out: jax.Array
) -> jax.Array:
    """Fold `visit` over the starts of a sweep's windows. A loop reuses one window's buffers."""

    def body(number: Any, out: jax.Array) -> jax.Array:
        start: list[Any] = []
        for origin, length, count in reversed(list(zip(*sweep, strict=True))):
            start.insert(
                0,
                origin
                if count == 1
                else origin + lax.rem(number, jnp.asarray(count, number.dtype)) * length,
            )
            number = number if count == 1 else lax.div(number, jnp.asarray(count, number.dtype))
        return visit(start, out)

    trips = math.prod(sweep.counts)
    result: jax.Array = body(0, out) if trips == 1 else lax.fori_loop(0, trips, body, out)
    return result
