"""A Fourier transform along a split dimension with none to spare: Bailey's four steps.

The vector is read as a matrix with a row on each device. Its columns are transformed, then
multiplied by twiddle factors, and then its rows. A last transpose restores the natural order.
"""

import jax
import jax.numpy as jnp

from redist.backends.jax.line import Line


def transform(line: Line, inverse: bool, platform: str, tile: jax.Array) -> jax.Array:
    """Along the last dimension, whose tiles the number of devices divides."""
    n, length = line.size, line.size * tile.shape[-1]
    fft, sign = (jnp.fft.ifft, 1) if inverse else (jnp.fft.fft, -1)

    def transpose(x: jax.Array) -> jax.Array:
        return line.swap(x.reshape(*tile.shape[:-1], n, -1), tile.ndim - 1, platform)

    columns = fft(transpose(tile), axis=-2)
    width = columns.shape[-1]
    exponents = jnp.outer(jnp.arange(n), line.place() * width + jnp.arange(width))
    angles = exponents.astype(tile.real.dtype) * (sign * 2 * jnp.pi / length)
    row = transpose(columns * jax.lax.complex(jnp.cos(angles), jnp.sin(angles)))
    return transpose(fft(row.reshape(tile.shape))).mT.reshape(tile.shape)
