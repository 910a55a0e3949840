"""The source and target tiles of a plan that reads and writes them piece by piece."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import boxes, wire
from redist.typesys import dtypes
from redist.typesys.layout import Shape


@dataclass(frozen=True)
class Ends:
    """Pieces are bits. With `recast`, so is the target, until it is finished.

    That takes a spare tile on the CPU, which cannot reinterpret a buffer in place. Without it, the
    target keeps its type; the CPU then cannot write a box of narrow floats exactly, other than by
    passing over the whole tile, which is slow but takes no memory.
    """

    source: jax.Array
    recast: bool = True

    def viewed_as(self, shape: Shape) -> "Ends":
        return dataclasses.replace(self, source=self.source.reshape(shape))

    def read(self, start: boxes.Start, extent: Shape) -> jax.Array:
        return self.peek(self.source, start, extent)

    def peek(self, tile: jax.Array, start: boxes.Start, extent: Shape) -> jax.Array:
        return boxes.read(wire.to_bits(tile), start, extent)

    def blank(self, shape: Shape) -> jax.Array:
        zero = jnp.zeros((), self.source.dtype)
        return jnp.broadcast_to(wire.to_bits(zero) if self.recast else zero, shape)

    def write(self, out: jax.Array, start: boxes.Start, piece: jax.Array) -> jax.Array:
        if not dtypes.narrow(out.dtype):
            return boxes.write(out, start, piece)

        def box(out: jax.Array) -> jax.Array:
            return boxes.write(out, start, wire.from_bits(piece, out.dtype))

        def whole(out: jax.Array) -> jax.Array:
            return wire.from_bits(boxes.write(wire.to_bits(out), start, piece), out.dtype)

        written: jax.Array = lax.platform_dependent(out, cpu=whole, default=box)
        return written

    def finish(self, out: jax.Array) -> jax.Array:
        return wire.from_bits(out, self.source.dtype)
