"""The traffic of stencils on padded arrays and of their gradients, compiled for absent devices.

python -m benchmarks.stencils h100:8x8
"""

import argparse
import functools
import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import redist
from redist._xla.figures import Figures


def shifted(p, width, offsets):
    return p[tuple(slice(width + k, n - width + k) for k, n in zip(offsets, p.shape, strict=True))]


def star(p, width):
    steps = itertools.product(np.eye(p.ndim, dtype=int), range(-width, width + 1))
    return sum(k * shifted(p, width, k * unit) for unit, k in steps if k)


def box(p, width):
    points = itertools.product(range(-width, width + 1), repeat=p.ndim)
    return sum((i % 3 + 1) * shifted(p, width, offsets) for i, offsets in enumerate(points))


def fluxes(p, width):
    """Burgers' equation: arithmetic on the padded array, and differences of differences."""
    flux = jnp.diff(p * p / 2, width, axis=0) - jnp.diff(p, width, axis=0)
    return jnp.diff(flux, width, axis=0)[(slice(None), *[slice(width, -width)] * (p.ndim - 1))]


def convolution(p, width):
    kernel = jnp.ones((1, 1, *[2 * width + 1] * p.ndim), p.dtype).cumsum(-1)
    return lax.conv(p[None, None], kernel, (1,) * p.ndim, "VALID")[0, 0]


def window_sum(p, width):
    return lax.reduce_window(p, 0.0, lax.add, (2 * width + 1,) * p.ndim, (1,) * p.ndim, "VALID")


def window_max(p, width):
    return lax.reduce_window(p, -jnp.inf, lax.max, (2 * width + 1,) * 2, (1, 1), "VALID")


def dynamic_slices(p, width):
    shape = [n - 2 * width for n in p.shape]
    return lax.dynamic_slice(p, (0, 0), shape) - lax.dynamic_slice(p, (2 * width,) * 2, shape)


CASES = [
    (star, (1024, 1024), 1, "wrap"),
    (star, (1024, 1024, 1024), 1, "wrap"),
    (star, (1024, 1024), 4, "wrap"),
    (box, (1024, 1024), 1, "wrap"),
    (fluxes, (1024, 1024), 1, "wrap"),
    (convolution, (1024, 1024), 1, "wrap"),
    (window_sum, (1024, 1024), 1, "wrap"),
    (star, (1024, 1024), 2, "constant"),
    (star, (1024, 1024), 2, "edge"),
    (star, (1024, 1024), 2, "reflect"),
    (window_max, (1024, 1024), 1, "wrap"),
    (dynamic_slices, (1024, 1024), 1, "wrap"),
]


def programs(stencil, width, mode):
    """The stencil, and a gradient that runs it forward and backward."""

    def forward(x):
        return stencil(jnp.pad(x, width, mode), width)

    return forward, jax.grad(lambda x: (forward(x) ** 2).sum())


def ghost_cells(sharding, shape, width):
    """Those of one tile in the dimensions that are split, corners too."""
    tile = sharding.shard_shape(shape)
    padded = (n + 2 * width * (n < size) for n, size in zip(tile, shape, strict=True))
    return math.prod(padded) - math.prod(tile)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="as for redist.target_devices, with a square number of them")
    devices = redist.target_devices(parser.parse_args().target)
    mesh = jax.sharding.Mesh(np.reshape(devices, (math.isqrt(len(devices)), -1)), ("x", "y"))
    tiles = jax.NamedSharding(mesh, jax.P("x", "y"))
    print("in tiles: ghost cells | traffic of jax.jit, redist.jit | their temporaries | seconds")
    for stencil, shape, width, mode in CASES:
        x = jax.ShapeDtypeStruct(shape, "float32", sharding=tiles)
        tile = 4 * math.prod(tiles.shard_shape(shape))
        for times, fun in enumerate(programs(stencil, width, mode), 1):
            jits = (functools.partial(jit, out_shardings=tiles) for jit in (jax.jit, redist.jit))
            figures, clock = [], [time.perf_counter()]
            for jit in jits:
                figures.append(Figures.of(jit(fun).lower(x).compile()))
                clock.append(time.perf_counter())
            print(
                f"{stencil.__name__} {len(shape)}-D, {width}, {mode}{', gradient' * (times - 1)}:",
                f"{4 * times * ghost_cells(tiles, shape, width) / tile:.3f} |",
                *(f"{each.traffic_bytes / tile:.3f}" for each in figures),
                "|",
                *(f"{each.temp_bytes / tile:.1f}" for each in figures),
                "|",
                *(f"{seconds:.1f}" for seconds in np.diff(clock)),
                flush=True,
            )


if __name__ == "__main__":
    main()
