"""Sorting, and picking the largest, along a split dimension with none to spare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from redist._pass.line import Line
from redist._pass.linking import Kernel
from redist._pass.ops import comparator
from redist._pass.ops.comparator import Comparator
from redist._pass.planner import Planner
from redist._pass.strategies import Finders, Strategy, whole
from redist._xla import mlir
from redist._xla.mlir import Op
from redist._xla.sdy import Sharding

Arrays = Sequence[jax.Array]


@dataclass(frozen=True)
class Columnsort:
    """Leighton's sort, whose messages have fixed sizes. Each tile along `dim` is a column.

    Sorted columns are dealt out like cards, sorted, and sent back in blocks. Every element is then
    within `halo` of its place, so neighbours can settle the rest. This needs tiles of at least two
    halos, which the number of devices divides.

    Attributes:
        stable: whether ranks must travel with the elements, to keep ties in order.
    """

    dim: int
    line: Line
    order: Comparator
    stable: bool

    @property
    def halo(self) -> int:
        return (self.line.size - 1) ** 2


def _sort_strategy(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    if (order := comparator.of(op)) is None:
        return
    x = op.operands[0]
    dim = int(mlir.attributes(op).get("dimension", -1)) % len(mlir.shape(x))
    stable = mlir.flag(op, "is_stable") and not comparator.ties_are_equal(op)
    how = Columnsort(dim, planner.lines(x, sharding)[dim], order, stable)
    layout, n = planner.layout(x, sharding), how.line.size
    if n == 1 or layout.shape[dim] % n**2 or layout.tile_shape[dim] < 2 * how.halo:
        return
    swapped, halos = (n - 1) / n, 2 * how.halo / layout.tile_shape[dim]
    sizes = sum(mlir.dtype(value).itemsize for value in op.operands)
    traffic = layout.tile_size * (sizes * swapped + (sizes + 4 * stable) * (swapped + halos))
    values = mlir.values(op)
    yield Strategy(values, [sharding] * len(values), traffic, Kernel(sort, (how,)))


def _top_k_strategy(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    x, k = op.operands[0], mlir.shape(op.results[0])[-1]
    line, layout = planner.lines(x, sharding)[-1], planner.layout(x, sharding)
    if line.size == 1 or layout.shape[-1] % line.size:
        return
    made = whole(sharding, [len(layout.shape) - 1])
    traffic = (line.size - 1) * sum(planner.tile_bytes(value, made) for value in op.results)
    yield Strategy(mlir.values(op), [sharding, made, made], traffic, Kernel(top_k, (line, k)))


STRATEGIES: Finders = {"chlo.top_k": _top_k_strategy, "stablehlo.sort": _sort_strategy}


def sort(how: Columnsort, platform: str, *tiles: jax.Array) -> Arrays:
    line, n, halo = how.line, how.line.size, how.halo
    columns: Arrays = [jnp.moveaxis(tile, how.dim, -1) for tile in tiles]
    *batch, length = shape = columns[0].shape

    def swap(x: jax.Array) -> jax.Array:
        blocks = x.reshape(*batch, n, -1)
        return line.swap(blocks, len(batch), platform).reshape(shape)

    columns = comparator.sort(columns, how.order, how.stable)
    columns = [swap(x.reshape(*batch, -1, n).mT) for x in columns]
    if how.stable:  # an element's rank so far follows from where it has been dealt
        ranks = jnp.arange(length) * n + line.place()
        ranks = jnp.broadcast_to(ranks.astype(jnp.int32 if length * n < 2**31 else int), shape)
        columns = [*columns, ranks]

    def ordered(arrays: Arrays, stable: bool = False) -> Arrays:
        return comparator.sort(arrays, how.order, stable, ranked=how.stable)

    def merged(own: slice, theirs: slice, step: int) -> Arrays:
        """One end of this column, sorted together with the neighbour's end that touches it."""
        sent = [line.shift(x[..., theirs], step, platform) for x in columns]
        # Both neighbours must order ties alike, or one element is kept twice and another lost.
        ends = [[y, x[..., own]][::step] for x, y in zip(columns, sent, strict=True)]
        return [x[..., theirs] for x in ordered([jnp.concatenate(e, -1) for e in ends], True)]

    columns = ordered([swap(x) for x in ordered(columns)])
    head, tail, place = slice(halo), slice(-halo, None), line.place()
    settled = []
    for x, first, last in zip(columns, merged(head, tail, 1), merged(tail, head, -1), strict=True):
        first = jnp.where(place > 0, first, x[..., head])
        last = jnp.where(place < n - 1, last, x[..., tail])
        column = jnp.concatenate([first, x[..., halo:-halo], last], -1)
        settled.append(jnp.moveaxis(column, -1, how.dim))
    return settled[: len(tiles)]


def top_k(line: Line, k: int, platform: str, tile: jax.Array) -> Arrays:
    """Along the last dimension: the best of each tile's best, on every device of the line."""
    last = tile.ndim - 1
    values, indices = lax.top_k(tile, min(k, tile.shape[-1]))
    indices += (line.place() * tile.shape[-1]).astype(indices.dtype)
    values, chosen = lax.top_k(line.gather(values, last, platform), k)
    return values, jnp.take_along_axis(line.gather(indices, last, platform), chosen, last)
