"""The lowering for a narrow type that a compiler would widen, or refuse, to move it.

Widening doubles the traffic and can change a NaN's payload. Compilers leave unsigned integers
alone, so such a type travels as its bits, which are packed if they do not fill a byte.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax.compilers.plain import Collective, Lowering
from redist.backends.jax.devices import Devices
from redist.typesys import Step, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.subaxes import SubAxes


class BitsLowering(Lowering):
    def encode(self, x: jax.Array) -> jax.Array:
        if not dtypes.narrow(x.dtype):
            return x
        x = x.astype(_castable(x.dtype))
        return lax.bitcast_convert_type(x, f"uint{dtypes.bits(x.dtype)}")

    def decode(self, x: jax.Array, dtype: DType) -> jax.Array:
        if x.dtype == dtype:
            return x
        bits = x.astype(f"uint{dtypes.bits(dtype)}")
        return lax.bitcast_convert_type(bits, _castable(dtype)).astype(dtype)

    def send(self, collective: Collective, x: jax.Array, dtype: DType, rank: int) -> jax.Array:
        width = dtypes.bits(dtype)
        if width >= 8:
            return collective(x)
        leading, message = x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]
        flat = x.astype(jnp.uint8).reshape(*leading, -1)
        count = flat.shape[-1]
        shifts = range(0, 8, width)
        flat = jnp.pad(flat, [(0, 0)] * len(leading) + [(0, -count % len(shifts))])
        fields = jnp.split(flat, len(shifts), axis=-1)
        packed = collective(
            sum((f << s for f, s in zip(fields[1:], shifts[1:], strict=True)), fields[0])
        )
        # Fused with a write, a concatenation would be made element by element.
        shifted = packed[..., None, :] >> jnp.array(shifts, jnp.uint8)[:, None]
        each: jax.Array = shifted & (2**width - 1)
        flat = each.reshape(*packed.shape[:-1], -1)
        return flat[..., :count].reshape(*packed.shape[:-1], *message).astype(x.dtype)

    def adds(self, dtype: DType) -> bool:
        return not dtypes.narrow(dtype)

    def tiled(self, step: Step, moved: Sequence[SubAxes]) -> None:
        """Only a stack of messages can be packed."""

    def gathered(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        def gather(x: jax.Array) -> jax.Array:  # flat, which leaves XLA no layout to change
            flat = lax.all_gather(x.ravel(), tiled=True, **devices.among(step))
            return jnp.reshape(flat, (step.group_size, *x.shape))

        return self.send(gather, tile, step.dtype, tile.ndim)


def hidden_zero(bits: jax.Array) -> jax.Array:
    """A zero that compilers cannot see: 3 divides n^3 - n."""
    n = bits & 3
    return (n * n * n - n) % 3


def _castable(dtype: DType) -> DType:
    """No integer has 6 bits. Those floats have no NaN, and this float8 holds each one exactly."""
    return jnp.dtype("float8_e4m3fn") if dtype.name.startswith("float6") else dtype
