"""A cumulative operation along a split dimension, which sends only the totals of tiles.

A tile's own sum or product may overflow where no prefix does, so floats are accumulated with a
wider range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist._pass.line import Line, along
from redist._pass.linking import Kernel
from redist._pass.ops import combiners
from redist._pass.ops.combiners import COMBINERS
from redist._pass.planner import Planner
from redist._pass.strategies import Finders, Strategy
from redist._xla import mlir
from redist._xla.mlir import Op
from redist._xla.sdy import Sharding
from redist.typesys.dtypes import DType

_LOCAL = {"add": lax.cumsum, "multiply": lax.cumprod, "minimum": lax.cummin, "maximum": lax.cummax}

Pair = tuple[jax.Array, jax.Array]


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

    def may_overflow(self, dtype: DType) -> bool:
        return self.combiner in ("add", "multiply") and jnp.issubdtype(dtype, jnp.floating)

    def received_bytes(self, dtype: DType) -> int:
        """For each element of a total. That of a product is two numbers, and an index follows."""
        if not self.may_overflow(dtype):
            return len(self.distances) * dtype.itemsize
        rounds = len(self.distances)
        return (rounds if self.combiner == "add" else 2 * rounds + 2) * max(dtype.itemsize, 4)

    def turn(self) -> Any:
        """How many tiles come before this device's."""
        return self.line.size - 1 - self.line.place() if self.reverse else self.line.place()

    def carry(self, local: Any, combine: Callable[..., Any], neutral: Any, platform: str) -> Any:
        """The total of those tiles, from each one's `local` prefixes, an array or a pair."""

        def from_behind(total: Any, distance: int) -> Any:
            def part(x: jax.Array, neutral: Any) -> jax.Array:
                by = -distance if self.reverse else distance
                return self.line.shift(x, by, platform, jnp.asarray(neutral, x.dtype))

            return jax.tree.map(part, total, neutral)

        carry = from_behind(jax.tree.map(lambda x: lax.index_in_dim(x, -1, self.dim), local), 1)
        for distance in self.distances[1:]:
            carry = combine(from_behind(carry, distance), carry)
        return carry


def _strategy(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    x, initial = op.operands[:2]
    combiner, direction, dtype = combiners.of(op), _direction(op), mlir.dtype(x)
    if len(op.operands) > 2 or not combiner or not direction or dtype.kind == "b":
        return
    dim, reverse = direction
    start, neutral = mlir.uniform(initial), identity(combiner, dtype)
    if not sharding.dims[dim] or start != neutral or np.signbit(start) != np.signbit(neutral):
        return
    line, layout = planner.lines(x, sharding)[dim], planner.layout(x, sharding)
    scan = Scan(combiner, dim, layout.shape[dim], line, reverse)
    totals = scan.received_bytes(dtype) * layout.tile_size // layout.tile_shape[dim]
    yield Strategy([x, op.results[0]], [sharding] * 2, totals, Kernel(run, (scan,)))


def _direction(op: Op) -> tuple[int, bool] | None:
    """The dimension along which `op` accumulates, and whether it does so backwards."""
    attributes: Any = op.attributes
    if op.name == "chlo.scan":
        if mlir.users(op.results[1]) or not mlir.flag(op, "is_associative"):
            return None
        return int(attributes["dimension"]), mlir.flag(op, "is_reverse")
    steps = ("window_strides", "base_dilations", "window_dilations")
    strided = any(set(attributes[name]) - {1} for name in steps if name in attributes)
    if strided or "padding" not in attributes:
        return None
    shape, window = mlir.shape(op.operands[0]), mlir.integers(op, "window_dimensions")
    dim = int(np.argmax(window))
    padding = np.array(attributes["padding"]).reshape(-1, 2)
    spans = math.prod(window) == window[dim] == shape[dim] == np.abs(padding).sum() + 1
    return (dim, bool(padding[dim, 1])) if spans and shape[dim] - 1 in padding[dim] else None


STRATEGIES: Finders = {"chlo.scan": _strategy, "stablehlo.reduce_window": _strategy}


def run(scan: Scan, platform: str, tile: jax.Array) -> jax.Array:
    dim, extent, dtype = scan.dim, tile.shape[scan.dim], tile.dtype
    flipped = [dim] if scan.reverse else []
    tile, index = lax.rev(tile, flipped), scan.turn() * extent + jnp.arange(extent)
    index, padding = along(index, dim, tile.ndim), scan.line.size * extent - scan.size
    if scan.reverse and padding:  # it comes first
        tile = jnp.where(index >= padding, tile, jnp.asarray(identity(scan.combiner, dtype), dtype))
    if not scan.may_overflow(dtype):
        return lax.rev(_prefixes(scan, platform, tile), flipped)
    wide = tile.astype(jnp.float64 if dtype.itemsize > 4 else jnp.float32)
    if scan.combiner == "add":
        return lax.rev(_sums(scan, platform, wide).astype(dtype), flipped)

    # A product that has once become zero or infinite stays so, as when multiplied one by one.
    products, mantissas = _products(scan, platform, wide)
    products, index = products.astype(dtype), 2 * index.astype(f"uint{8 * index.dtype.itemsize}")
    outside, never = ~jnp.isfinite(products) | (products == 0), ~jnp.zeros_like(index)
    first = jnp.where(outside, index + (products == 0), never).min(dim, keepdims=True)
    first = scan.line.reduce(lax.pmin, first)  # odd for a zero
    stuck = mantissas * jnp.where(first % 2, 0, math.inf).astype(wide.dtype)
    return lax.rev(jnp.where(index >= first, stuck.astype(dtype), products), flipped)


def _prefixes(scan: Scan, platform: str, tile: jax.Array) -> jax.Array:
    local, combine = _LOCAL[scan.combiner](tile, scan.dim), COMBINERS[scan.combiner]
    return combine(scan.carry(local, combine, identity(scan.combiner, tile.dtype), platform), local)


def _sums(scan: Scan, platform: str, tile: jax.Array) -> jax.Array:
    """A partial sum is a difference of two prefixes, so a quarter of it is in range if they are."""
    dim, bound = scan.dim, float(np.finfo(tile.dtype).max) / (2 * tile.shape[scan.dim])
    large = (jnp.isfinite(tile) & (abs(tile) > bound)).any(dim, keepdims=True)
    share = jnp.where(large, 0.25, 1).astype(tile.dtype)  # scaling would lose the least numbers
    local = lax.cumsum(tile * share, dim)
    quarters = local * (0.25 / share)
    carry = scan.carry(quarters, jnp.add, 0, platform)
    sums = 4 * carry + local / share
    return jnp.where(jnp.isfinite(sums), sums, 4 * (carry + quarters))


def _products(scan: Scan, platform: str, tile: jax.Array) -> Pair:
    """The prefixes and their mantissas, which are scanned as bits, lest a zero lose its sign."""
    info, integer = np.finfo(tile.dtype), f"int{8 * tile.dtype.itemsize}"

    def multiply(a: Pair, b: Pair) -> Pair:
        product = a[0].view(tile.dtype) * b[0].view(tile.dtype)
        small = abs(product) < 0.5
        return jnp.where(small, 2 * product, product).view(integer), a[1] + b[1] - small

    def power(exponent: jax.Array) -> jax.Array:
        biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + info.maxexp - 1
        return (biased.astype(integer) << info.nmant).view(tile.dtype)

    lift = jnp.where(abs(tile) < info.tiny, info.nmant, 0).astype(jnp.int32)  # for subnormals
    mantissas, exponents = jnp.frexp(tile * power(lift))
    local = lax.associative_scan(
        multiply, (mantissas.view(integer), exponents - lift), axis=scan.dim
    )
    one = np.ones((), tile.dtype).view(integer), 0
    bits, exponents = multiply(scan.carry(local, multiply, one, platform), local)
    mantissas, half = bits.view(tile.dtype), exponents // 2
    return mantissas * power(half) * power(exponents - half), mantissas
