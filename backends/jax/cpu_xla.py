"""Elements in transit. Narrow types travel as plain bits.

XLA's CPU compiler widens a narrow float to move it, in collectives and even in slices, which
doubles the traffic and can change a NaN's payload. It leaves unsigned integers alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import mlir

from redist.typesys import dtypes
from redist.typesys.dtypes import DType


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
        x = lax.platform_dependent(x, cpu=lambda x: x ^ hidden_zero(x), default=lambda x: x)
    bits = x.astype(f"uint{dtypes.bits(dtype)}")
    return lax.bitcast_convert_type(bits, _castable(dtype)).astype(dtype)


def _castable(dtype: DType) -> DType:
    """No integer has 6 bits. Those floats have no NaN, and this float8 holds each one exactly."""
    return jnp.dtype("float8_e4m3fn") if dtype.name.startswith("float6") else dtype


def zero_bits(shape: tuple[int, ...], dtype: DType) -> jax.Array:
    """An array with no bit set. That is not `zeros`: float8_e8m0fnu has no 0, and makes it NaN."""
    bits = jax.eval_shape(to_bits, jax.ShapeDtypeStruct(shape, dtype))
    return from_bits(jnp.zeros(shape, bits.dtype), dtype, computed=True)


def hidden_zero(bits: jax.Array) -> jax.Array:
    """A zero that compilers cannot see: 3 divides n^3 - n."""
    n = bits & 3
    return (n * n * n - n) % 3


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
