"""Reading and writing boxes of a tile, in the forms that XLA copies fastest and in place.

XLA's CPU compiler copies a whole tile if a write is followed by a reshape, or if it finds a
dimension of size 1 to transpose. So a tile keeps one shape for as long as it is being written, with
no such dimension, and the last write is that of a loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import cpu_xla
from redist.backends.jax.cpu_xla import row_major
from redist.typesys import dtypes
from redist.typesys.chunks import Sweep
from redist.typesys.layout import Shape

Start = Sequence[Any]  # integers, traced or not


class Tile(NamedTuple):
    """A tile of `shape`, whose boxes are read and written as bits.

    In `array`, each of the `runs` of dimensions is merged into one.
    """

    array: jax.Array
    shape: Shape
    runs: tuple[range, ...]

    @classmethod
    def of(cls, x: jax.Array, smallest: Shape | None = None) -> "Tile":
        """`x`, with the dimensions that even the `smallest` box takes whole merged into the one
        before, so that the innermost copy is a long one."""
        runs: list[range] = []
        for d, size in enumerate(x.shape):
            before = math.prod(x.shape[runs[-1].start : d]) if runs else 0
            whole = smallest is not None and runs and (smallest[d] == size or before == 1)
            if whole and before * size < 2**31:
                runs[-1] = range(runs[-1].start, d + 1)
            else:
                runs.append(range(d, d + 1))
        return cls(x.reshape(_merge(x.shape, runs)), x.shape, tuple(runs))

    def as_array(self, shape: Shape) -> jax.Array:
        """The finished tile. XLA's CPU compiler would copy it to add inner dimensions of size 1."""
        array = self.array.reshape(shape)
        return row_major(array) if 1 in shape else array

    def read(self, start: Start, extent: Shape) -> jax.Array:
        firsts, lengths = self._firsts(start, extent), _merge(extent, self.runs)
        bits = cpu_xla.to_bits(self.array)
        return lax.dynamic_slice(bits, firsts, lengths, allow_negative_indices=False).reshape(
            extent
        )

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> "Tile":
        """The tile with `box` written where `wanted` holds, over what was blank."""
        firsts, dtype, extent = self._firsts(start, box.shape), self.array.dtype, box.shape
        lengths = _merge(extent, self.runs)

        def by_box(array: jax.Array) -> jax.Array:
            new = box if wanted is True else jnp.where(wanted, box, self.read(start, extent))
            new = cpu_xla.from_bits(new, dtype).reshape(lengths)
            return lax.dynamic_update_slice(array, new, firsts, allow_negative_indices=False)

        def by_pass(array: jax.Array) -> jax.Array:
            margins = [size - length for size, length in zip(array.shape, lengths, strict=True)]
            new = jnp.where(wanted, box, 0).reshape(lengths)
            framed = lax.pad(new, jnp.zeros((), new.dtype), [(m, m, 0) for m in margins])
            corner = [margin - first for margin, first in zip(margins, firsts, strict=True)]
            placed = lax.dynamic_slice(framed, corner, array.shape, allow_negative_indices=False)
            return cpu_xla.from_bits(cpu_xla.to_bits(array) | placed, dtype, computed=True)

        if not dtypes.narrow(dtype):
            return self._replace(array=by_box(self.array))
        # The CPU writes narrow floats exactly only by a pass over the whole tile: slow, but in
        # place. A schedule that can afford it builds the tile as bits instead.
        return self._replace(array=lax.platform_dependent(self.array, cpu=by_pass, default=by_box))

    def _firsts(self, start: Start, extent: Shape) -> list[jax.Array]:
        index = jnp.result_type(int) if max(self.array.shape, default=0) >= 2**31 else jnp.int32

        def first(run: range) -> jax.Array:
            cut = (d for d in run if extent[d] < self.shape[d])
            return jnp.asarray(
                sum(start[d] * math.prod(self.shape[d + 1 : run.stop]) for d in cut), index
            )

        return list(map(first, self.runs))


def _merge(shape: Shape, runs: Sequence[range]) -> list[int]:
    return [math.prod(shape[run.start : run.stop]) for run in runs]


def blank(shape: Shape, like: jax.Array, *, recast: bool) -> jax.Array:
    """A tile to write into: of `like`'s type, or with `recast` of its bits."""
    # It depends on `like`, or XLA shares one blank among several moves and copies it for each.
    filler = cpu_xla.to_bits(like)[(0,) * like.ndim]
    if dtypes.narrow(like.dtype) and not recast:
        filler = cpu_xla.from_bits(cpu_xla.hidden_zero(filler), like.dtype, computed=True)
    return jnp.broadcast_to(filler, shape)


def resize(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`x` cropped, or padded with zeros, at the far end of each dimension."""
    if x.shape == tuple(shape):
        return x
    edges = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def fill(
    source: Tile, target: Tile, sweep: Sweep, move: Callable[[Start, Tile, Tile], Tile]
) -> Tile:
    """`target` after a `move` for each window of `sweep`. The loop reuses one window's buffers."""

    def body(number: Any, written: jax.Array) -> jax.Array:
        array = source.array
        if dtypes.narrow(array.dtype):  # or XLA turns all of it into bits ahead of the loop
            array, number = lax.optimization_barrier((array, number))
        start: list[Any] = []
        for origin, length, count in reversed(list(zip(*sweep, strict=True))):
            ways = jnp.asarray(count, number.dtype)
            start.insert(0, origin if count == 1 else origin + lax.rem(number, ways) * length)
            number = number if count == 1 else lax.div(number, ways)
        return move(start, source._replace(array=array), target._replace(array=written)).array

    trips = math.prod(sweep.counts)
    if trips == 1:
        return move(sweep.origin, source, target)
    return target._replace(array=lax.fori_loop(0, trips, body, target.array))
