"""A cumulative operation along a split dimension, which sends only the totals of tiles."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax.line import Line, along
from redist.backends.jax.windows import COMBINERS
from redist.typesys.dtypes import DType

_LOCAL = {"add": lax.cumsum, "multiply": lax.cumprod, "minimum": lax.cummin, "maximum": lax.cummax}


def identity(combiner: str, dtype: DType) -> float:
    low, high = -math.inf, math.inf
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"add": 0, "multiply": 1, "minimum": high, "maximum": low}[combiner]


@dataclass(frozen=True)
class Scan:
    """Along dimension `dim`, which has `size` elements and is split along `line`."""

    combiner: str
    dim: int
    size: int
    line: Line
    reverse: bool

    @property
    def distances(self) -> list[int]:
        """How far a total goes in each round: to the next device, and then by doubling."""
        return [1, *(2**k for k in range((self.line.size - 2).bit_length()))]


def run(scan: Scan, platform: str, tile: jax.Array) -> jax.Array:
    dim, n, combine = scan.dim, scan.line.size, COMBINERS[scan.combiner]
    neutral = jnp.asarray(identity(scan.combiner, tile.dtype), tile.dtype)
    place = scan.line.place()
    if scan.reverse and scan.size % n:  # the padding of uneven tiles comes first
        real = place * tile.shape[dim] + jnp.arange(tile.shape[dim]) < scan.size
        tile = jnp.where(along(real, dim, tile.ndim), tile, neutral)
    local = _LOCAL[scan.combiner](tile, dim, scan.reverse)
    order = range(n)[:: -1 if scan.reverse else 1]
    behind = n - 1 - place if scan.reverse else place

    def from_behind(x: jax.Array, distance: int) -> jax.Array:
        sent = scan.line.send(x, zip(order, order[distance:], strict=False), platform)
        return jnp.where(behind >= distance, sent, neutral)

    carry = from_behind(lax.index_in_dim(local, 0 if scan.reverse else -1, dim), 1)
    for distance in scan.distances[1:]:
        carry = combine(from_behind(carry, distance), carry)
    return combine(carry, local)
