"""The lowering for XLA's CPU compiler.

It widens a narrow float to move it, in collectives and even in slices, so narrow types go as bits.

It also copies a whole tile if a write is followed by a reshape, if it finds a dimension of size 1
to transpose, or to save the transpose of a small box. So a tile keeps one shape for as long as it
is being written, with no such dimension, and the last write is that of a loop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import compat, slices
from redist.backends.jax.compilers.bits import BitsLowering, hidden_zero
from redist.backends.jax.slices import Start, Tile
from redist.typesys import dtypes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape


class CpuLowering(BitsLowering):
    def encode(self, x: jax.Array) -> jax.Array:
        return _to_bits(x)

    def decode(self, x: jax.Array, dtype: DType) -> jax.Array:
        return _from_bits(x, dtype)

    def tile(self, x: jax.Array, smallest: Shape | None = None) -> Tile:
        """Elements of under a byte are unpacked first, or each box would be read one by one."""
        return FlatTile.of(_to_bits(x) if dtypes.bits(x.dtype) < 8 else x, smallest)

    def writable(self, x: jax.Array) -> jax.Array:
        return _to_bits(x) if widens_to_write(x.dtype) else x

    def blank(self, shape: Shape, like: jax.Array, *, recast: bool = False) -> jax.Array:
        """It is of `like`'s type, or with `recast` of its bits."""
        # It depends on `like`, or XLA shares one blank among several moves and copies it for each.
        filler = _to_bits(like)[(0,) * like.ndim]
        if dtypes.narrow(like.dtype) and not recast:
            filler = _from_computed_bits(hidden_zero(filler), like.dtype)
        return jnp.broadcast_to(filler, shape)

    def empty(self, shape: Shape, dtype: DType) -> jax.Array:
        """Bits of 0. Not `zeros`: float8_e8m0fnu has no 0, and makes it NaN."""
        bits = jax.eval_shape(_to_bits, jax.ShapeDtypeStruct(shape, dtype))
        return _from_computed_bits(jnp.zeros(shape, bits.dtype), dtype)

    def in_turn(self, source: Tile, target: Tile) -> tuple[Tile, Tile]:
        """It drops barriers before it schedules, so each round has buffers of its own."""
        return source, target

    def apart(self, values: Any) -> Any:
        return _lasting_barrier(values)


def _to_bits(x: jax.Array) -> jax.Array:
    """`x` with each narrow element in an unsigned integer of at least a byte."""
    bits = BitsLowering().encode(x)
    return bits.astype(jnp.uint8) if dtypes.bits(bits.dtype) < 8 else bits


_from_computed_bits = BitsLowering().decode


def _from_bits(x: jax.Array, dtype: DType) -> jax.Array:
    """LLVM undoes a pair of bitcasts around a choice, and x86 chooses between two bfloat16 as
    float32, which flushes subnormals and quiets NaNs. An integer operation stands in its way."""
    if dtype == jnp.bfloat16 and x.dtype != dtype:
        x = x ^ hidden_zero(x)
    return _from_computed_bits(x, dtype)


def packed(x: jax.Array) -> jax.Array:
    """The bytes that hold elements of under a byte. This and its inverse are each one flat loop:
    fused with a box's offsets, they would go element by element."""
    neighbours = BitsLowering().encode(x).reshape(-1, 8 // dtypes.bits(x.dtype))
    flat: jax.Array = _lasting_barrier(lax.bitcast_convert_type(neighbours, jnp.uint8))
    return flat.reshape(*x.shape[:-1], -1)


def unpacked(x: jax.Array, dtype: DType) -> jax.Array:
    flat = _lasting_barrier(x.ravel())
    neighbours = jnp.stack([flat >> shift for shift in range(0, 8, dtypes.bits(dtype))], axis=-1)
    return _from_computed_bits(neighbours, dtype).reshape(*x.shape[:-1], -1)


def widens_to_write(dtype: DType) -> bool:
    return dtypes.narrow(dtype) and not (dtype == jnp.bfloat16 and compat.CPU_WRITES_BFLOAT16)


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
        bits = Tile(_to_bits(self.array), self.array.shape)
        return bits.read(self._flat(start, extent), _merged(extent, self.groups)).reshape(extent)

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> Self:
        array, dtype, lengths = self.array, self.array.dtype, _merged(box.shape, self.groups)
        firsts = self._indices(self._flat(start, box.shape), lengths)
        if not dtypes.narrow(dtype) or (wanted is True and not widens_to_write(dtype)):
            new = box if wanted is True else jnp.where(wanted, box, self.read(start, box.shape))
            flat = Tile(array, array.shape).write(firsts, _from_bits(new, dtype).reshape(lengths))
            return replace(self, array=flat.array)
        # The rest is written exactly and in place only by a pass over the whole tile, which is
        # slow. A schedule that can afford it builds the tile as bits instead.
        margins = [size - length for size, length in zip(array.shape, lengths, strict=True)]
        new = jnp.where(wanted, box, 0).reshape(lengths)
        framed = lax.pad(new, jnp.zeros((), new.dtype), [(m, m, 0) for m in margins])
        corner = [margin - first for margin, first in zip(margins, firsts, strict=True)]
        placed = Tile(framed, framed.shape).read(corner, array.shape)
        return replace(self, array=_from_computed_bits(_to_bits(array) | placed, dtype))

    def in_loop(self, trip: jax.Array) -> tuple[Self, jax.Array]:
        if not dtypes.narrow(self.array.dtype):
            return self, trip
        array, trip = lax.optimization_barrier((self.array, trip))  # or all turns to bits before it
        return replace(self, array=array), trip

    def finished(self, shape: Shape) -> jax.Array:
        array = self.array.reshape(shape)
        return slices.row_major(array, _lasting_barrier) if 1 in shape else array

    def _flat(self, start: Start, extent: Shape) -> list[Any]:
        return [
            sum(
                start[d] * math.prod(self.shape[d + 1 : group.stop])
                for d in group
                if extent[d] < self.shape[d]
            )
            for group in self.groups
        ]


def _lasting_barrier(x: Any) -> Any:
    """A loop of no trips. XLA drops a plain barrier, and fuses the reshapes around it as a copy."""
    state = lax.optimization_barrier((False, x))
    return lax.while_loop(lambda state: state[0], lax.optimization_barrier, state)[1]


def _merged(shape: Shape, groups: Sequence[range]) -> Shape:
    return tuple(math.prod(shape[group.start : group.stop]) for group in groups)
