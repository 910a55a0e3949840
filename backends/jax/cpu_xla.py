"""Workarounds for XLA's CPU compiler. Every platform gets them, unless a function says not.

It widens a narrow float to move it, in collectives and even in slices, which doubles the traffic
and can change a NaN's payload. It leaves unsigned integers alone, so narrow types travel as bits.

It also copies a whole tile if a write is followed by a reshape, if it finds a dimension of size 1
to transpose, or to save the transpose of a small box. So a tile keeps one shape for as long as it
is being written, with no such dimension, and the last write is that of a loop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import mlir

from redist.backends.jax import compat
from redist.backends.jax.slices import Start, Tile
from redist.typesys import dtypes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape


def to_bits(x: jax.Array) -> jax.Array:
    """`x` with each narrow element in an unsigned integer of at least a byte."""
    if not dtypes.narrow(x.dtype):
        return x
    x = x.astype(_castable(x.dtype))
    width = dtypes.bits(x.dtype)
    return lax.bitcast_convert_type(x, f"uint{width}").astype(f"uint{max(width, 8)}")


def from_bits(x: jax.Array, dtype: DType, *, computed: bool = False) -> jax.Array:
    """The inverse of `to_bits`.

    LLVM undoes a pair of bitcasts around a choice, and x86 chooses between two bfloat16 as float32,
    which flushes subnormals and quiets NaNs. So unless `x` is `computed` by an integer operation,
    it goes through one here.
    """
    if x.dtype == dtype:
        return x
    if dtype == jnp.bfloat16 and not computed:
        x = lax.platform_dependent(x, cpu=lambda x: x ^ _hidden_zero(x), default=lambda x: x)
    bits = x.astype(f"uint{dtypes.bits(dtype)}")
    return lax.bitcast_convert_type(bits, _castable(dtype)).astype(dtype)


def _castable(dtype: DType) -> DType:
    """No integer has 6 bits. Those floats have no NaN, and this float8 holds each one exactly."""
    return jnp.dtype("float8_e4m3fn") if dtype.name.startswith("float6") else dtype


def _hidden_zero(bits: jax.Array) -> jax.Array:
    """A zero that compilers cannot see: 3 divides n^3 - n."""
    n = bits & 3
    return (n * n * n - n) % 3


def widens_to_write(dtype: DType) -> bool:
    return dtypes.narrow(dtype) and not (dtype == jnp.bfloat16 and compat.CPU_WRITES_BFLOAT16)


def blank(shape: Shape, like: jax.Array, *, recast: bool) -> jax.Array:
    """A tile to write into: of `like`'s type, or with `recast` of its bits."""
    # It depends on `like`, or XLA shares one blank among several moves and copies it for each.
    filler = to_bits(like)[(0,) * like.ndim]
    if dtypes.narrow(like.dtype) and not recast:
        filler = from_bits(_hidden_zero(filler), like.dtype, computed=True)
    return jnp.broadcast_to(filler, shape)


def zero_bits(shape: Shape, dtype: DType) -> jax.Array:
    """A blank tile from nothing. Not `zeros`: float8_e8m0fnu has no 0, and makes it NaN."""
    bits = jax.eval_shape(to_bits, jax.ShapeDtypeStruct(shape, dtype))
    return from_bits(jnp.zeros(shape, bits.dtype), dtype, computed=True)


def send(
    collective: Callable[[jax.Array], jax.Array], x: jax.Array, dtype: DType, rank: int
) -> jax.Array:
    """Apply `collective` to messages of bits, which make up the last `rank` dimensions of `x`.

    Elements of less than a byte are packed on the way.
    """
    width = dtypes.bits(dtype)
    if width >= 8:
        return collective(x)
    leading, message = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
    flat = x.reshape(*leading, -1)
    count = flat.shape[-1]
    shifts = range(0, 8, width)
    flat = jnp.pad(flat, [(0, 0)] * len(leading) + [(0, -count % len(shifts))])
    fields = jnp.split(flat, len(shifts), axis=-1)
    packed = collective(
        sum((f << s for f, s in zip(fields[1:], shifts[1:], strict=True)), fields[0])
    )
    flat = jnp.concatenate([packed >> shift & (2**width - 1) for shift in shifts], axis=-1)
    return flat[..., :count].reshape(*packed.shape[:-1], *message)


@dataclass(frozen=True)
class FlatTile(Tile):
    """A tile whose boxes are read and written as bits. In `array`, each of `groups` is merged."""

    groups: tuple[range, ...] = ()

    @classmethod
    def of(cls, x: jax.Array, smallest: Shape | None = None) -> Self:
        """A dimension that all boxes take whole joins the one before, for a long innermost copy."""
        groups: list[range] = []
        for d, size in enumerate(x.shape):
            before = math.prod(x.shape[groups[-1].start : d]) if groups else 0
            whole = smallest is not None and groups and (smallest[d] == size or before == 1)
            if whole and before * size < 2**31:
                groups[-1] = range(groups[-1].start, d + 1)
            else:
                groups.append(range(d, d + 1))
        return cls(x.reshape(_merged(x.shape, groups)), x.shape, tuple(groups))

    def read(self, start: Start, extent: Shape) -> jax.Array:
        bits = Tile.of(to_bits(self.array))
        return bits.read(self._flat(start, extent), _merged(extent, self.groups)).reshape(extent)

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> Self:
        """The tile with `box` written where `wanted` holds, over what was blank."""
        firsts, dtype = self._indices(self._flat(start, box.shape)), self.array.dtype
        lengths = _merged(box.shape, self.groups)

        def by_box(array: jax.Array) -> jax.Array:
            new = box if wanted is True else jnp.where(wanted, box, self.read(start, box.shape))
            return Tile.of(array).write(firsts, from_bits(new, dtype).reshape(lengths)).array

        def by_pass(array: jax.Array) -> jax.Array:
            margins = [size - length for size, length in zip(array.shape, lengths, strict=True)]
            new = jnp.where(wanted, box, 0).reshape(lengths)
            framed = lax.pad(new, jnp.zeros((), new.dtype), [(m, m, 0) for m in margins])
            corner = [margin - first for margin, first in zip(margins, firsts, strict=True)]
            placed = Tile.of(framed).read(corner, array.shape)
            return from_bits(to_bits(array) | placed, dtype, computed=True)

        if not dtypes.narrow(dtype) or (wanted is True and not widens_to_write(dtype)):
            return replace(self, array=by_box(self.array))
        # The CPU writes the rest exactly and in place only by a pass over the whole tile, which is
        # slow. A schedule that can afford it builds the tile as bits instead.
        return replace(self, array=lax.platform_dependent(self.array, cpu=by_pass, default=by_box))

    def in_loop(self, trip: jax.Array) -> tuple[Self, jax.Array]:
        if not dtypes.narrow(self.array.dtype):
            return self, trip
        array, trip = lax.optimization_barrier((self.array, trip))  # or all turns to bits before it
        return replace(self, array=array), trip

    def finished(self, shape: Shape) -> jax.Array:
        array = self.array.reshape(shape)
        return row_major(array) if 1 in shape else array

    def _flat(self, start: Start, extent: Shape) -> list[Any]:
        return [
            sum(
                start[d] * math.prod(self.shape[d + 1 : group.stop])
                for d in group
                if extent[d] < self.shape[d]
            )
            for group in self.groups
        ]


def _merged(shape: Shape, groups: Sequence[range]) -> Shape:
    return tuple(math.prod(shape[group.start : group.stop]) for group in groups)


_row_major_p = Primitive("row_major")


def row_major(x: jax.Array) -> jax.Array:
    """`x`, which on a CPU lies in row-major order. Elsewhere the compiler's choice stands."""
    result: jax.Array = _row_major_p.bind(x) if x.ndim > 1 else x
    return result


def _constrained(ctx: Any, x: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:  # JAX does not export the constraint
        return [x]
    layout = Layout(tuple(range(ctx.avals_in[0].ndim)))
    return mlir.lower_fun(lambda x: with_layout_constraint(x, layout), multiple_results=False)(
        ctx, x
    )


_row_major_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_row_major_p, lambda ctx, x: [x])
mlir.register_lowering(_row_major_p, _constrained, platform="cpu")
