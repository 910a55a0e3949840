"""A 3-D FFT by pencils on JAX, checked against `numpy.fft.fftn`.

Each device holds a pencil: all of one dimension and a part of the other two. It transforms along
the dimension that it has whole, and a redistribution turns the pencils for the next.

    python examples/fft_jax.py [--size 128]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import redist

jax.config.update("jax_num_cpu_devices", 8)

PENCILS = {2: P("rows", "cols", None), 1: P("rows", None, "cols"), 0: P(None, "rows", "cols")}


@jax.jit
def fft3(x: jax.Array) -> jax.Array:
    for dim, pencils in PENCILS.items():
        x = redist.redistribute(x, pencils)
        x = jax.shard_map(lambda tile, dim=dim: jnp.fft.fft(tile, axis=dim), out_specs=pencils)(x)
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description="A 3-D FFT by pencils on 8 devices.")
    parser.add_argument("--size", type=int, default=128, help="points a side; a multiple of 4")
    shape = (parser.parse_args().size,) * 3

    random = np.random.default_rng(0)
    signal = (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(np.complex64)
    with jax.set_mesh(jax.make_mesh((4, 2), ("rows", "cols"))):
        x = redist.redistribute(signal, PENCILS[2])
        spectrum = fft3(x)

    expected = np.fft.fftn(signal)
    np.testing.assert_allclose(spectrum, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    print(f"{jax.typeof(x)} -> {jax.typeof(spectrum)}: equal to numpy.fft.fftn")


if __name__ == "__main__":
    main()
