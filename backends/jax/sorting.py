"""Sorting, and picking the largest, along a split dimension with none to spare."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax.line import Line

Arrays = Sequence[jax.Array]


@dataclass(frozen=True)
class Columnsort:
    """Leighton's sort, whose messages have fixed sizes. Each tile along `dim` is a column.

    Sorted columns are dealt out like cards, sorted, and sent back in blocks. Every element is then
    within `halo` of its place, so neighbours can settle the rest. This needs tiles of at least two
    halos, which the number of devices divides.

    Attributes:
        keys: how many of the operands are compared, as by `lax.sort`.
        stable: whether ranks must travel with the elements, to keep ties in order.
    """

    dim: int
    line: Line
    keys: int
    stable: bool

    @property
    def halo(self) -> int:
        return (self.line.size - 1) ** 2


def sort(how: Columnsort, platform: str, *tiles: jax.Array) -> Arrays:
    line, n, halo = how.line, how.line.size, how.halo
    columns: Arrays = [jnp.moveaxis(tile, how.dim, -1) for tile in tiles]
    *batch, length = shape = columns[0].shape

    def swap(x: jax.Array) -> jax.Array:
        blocks = x.reshape(*batch, n, -1)
        return line.swap(blocks, len(batch), platform).reshape(shape)

    columns = lax.sort(tuple(columns), is_stable=how.stable, num_keys=how.keys)
    columns = [swap(x.reshape(*batch, -1, n).mT) for x in columns]
    keys = how.keys + how.stable
    if how.stable:  # an element's rank so far follows from where it has been dealt
        ranks = jnp.arange(length) * n + line.place()
        ranks = jnp.broadcast_to(ranks.astype(jnp.int32 if length * n < 2**31 else int), shape)
        columns = [*columns[: how.keys], ranks, *columns[how.keys :]]

    def ordered(arrays: Arrays, stable: bool = False) -> Arrays:
        return lax.sort(tuple(arrays), is_stable=stable, num_keys=keys)

    def merged(own: slice, theirs: slice, step: int) -> Arrays:
        """One end of this column, sorted together with the neighbour's end that touches it."""
        pairs = [(p - step, p) for p in range(n) if 0 <= p - step < n]
        sent = [line.send(x[..., theirs], pairs, platform) for x in columns]
        # Both neighbours must order ties alike, or one element is kept twice and another lost.
        ends = [[y, x[..., own]][::step] for x, y in zip(columns, sent, strict=True)]
        return [x[..., theirs] for x in ordered([jnp.concatenate(e, -1) for e in ends], True)]

    columns = ordered([swap(x) for x in ordered(columns)])
    head, tail, place = slice(halo), slice(-halo, None), line.place()
    settled = []
    for x, first, last in zip(columns, merged(head, tail, 1), merged(tail, head, -1), strict=True):
        first = jnp.where(place > 0, first, x[..., head])
        last = jnp.where(place < n - 1, last, x[..., tail])
        whole = jnp.concatenate([first, x[..., halo:-halo], last], -1)
        settled.append(jnp.moveaxis(whole, -1, how.dim))
    return [*settled[: how.keys], *settled[keys:]]


def top_k(line: Line, k: int, platform: str, tile: jax.Array) -> Arrays:
    """Along the last dimension: the best of each tile's best, on every device of the line."""
    last = tile.ndim - 1
    values, indices = lax.top_k(tile, min(k, tile.shape[-1]))
    indices += (line.place() * tile.shape[-1]).astype(indices.dtype)
    values, chosen = lax.top_k(line.gather(values, last, platform), k)
    return values, jnp.take_along_axis(line.gather(indices, last, platform), chosen, last)
