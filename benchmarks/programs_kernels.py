"""Small programs: those on which XLA gathers the array, and those where it is already good."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs_models import Example, Grid

TILES, BATCHES = (None, "x", "y"), (("x", "y"),)


def rematerializing(scale: int) -> dict[str, Callable[[], Example]]:
    """The same reshard, between matrix tiles and batches, as it comes up in five ways."""
    on = Grid(x=4, y=2)
    array = partial(on.normal, (16 * scale, 32 * scale, 32 * scale))

    def constraint(x):
        return on.hold(on.hold(jnp.sin(x), *TILES), *BATCHES) + 1

    def scan(x):
        def turn(x, _):
            x = on.hold(jnp.flip(on.hold(x, *BATCHES), 1), *BATCHES)
            return on.hold(jnp.flip(on.hold(x, *TILES), 0), *TILES), None

        return lax.scan(turn, x, length=4)[0]

    def loss(x):
        return jnp.sum(jnp.flip(on.hold(x, *BATCHES), 1) * on.hold(x, *BATCHES))

    return {
        "constraint": lambda: Example(constraint, (array(*TILES),), exact=True),
        "mixed operands": lambda: Example(
            jnp.multiply, (array(*TILES), array(*BATCHES)), on(*BATCHES), exact=True
        ),
        "output": lambda: Example(jnp.negative, (array(*BATCHES),), on(*TILES), exact=True),
        "scan": lambda: Example(scan, (array(*TILES),), exact=True),
        "gradient": lambda: Example(jax.grad(loss), (array(*TILES),), on(*TILES), exact=True),
    }


def gathering(scale: int) -> dict[str, Callable[[], Example]]:
    """Operations for which XLA may gather the whole array, though only their batch is split."""
    on = Grid(x=4, y=2)
    n = 32 * scale

    def fft(x):
        x = on.hold(jnp.fft.fft2(x), *BATCHES)
        return jnp.fft.fft(on.hold(x.T, *BATCHES))

    return {
        "3-D FFT": lambda: Example(fft, (on.normal((n, n, n), *BATCHES),)),
        "top k": lambda: Example(
            lambda x: lax.top_k(x, 8), (on.normal((n, 64 * n), *BATCHES),), exact=True
        ),
    }


def already_good(scale: int) -> dict[str, Callable[[], Example]]:
    """Where XLA uses halo exchanges, masks or all-to-alls. Two sit beside a bad reshard."""
    on = Grid(x=4, y=2)
    n = 512 * scale
    matrix = partial(on.normal, (n, n), "x", "y")

    def stencil(u):
        inner = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return jnp.pad(inner / 4, 1)

    def convolution(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    def images():
        return on.normal((4, n // 8, n // 8, 16), "y", "x"), on.normal((3, 3, 16, 16))

    def lookup():
        return matrix(), on.integers(n, (n // 8,))

    def four_bits(x):
        return on.hold((2 * x).astype(jnp.int4), "y", None, "x").astype(x.dtype)

    def beside_a_reshard(fun):
        cube = on.normal((16 * scale, 32 * scale, 32 * scale), *TILES)
        return Example(lambda x, *a: (on.hold(x, *BATCHES), fun(*a)), (cube, *lookup()))

    return {
        "stencil": lambda: Example(stencil, (matrix(),), exact=True),
        "slice": lambda: Example(lambda x: x[3:-5:2, 8:], (matrix(),), exact=True),
        "pad": lambda: Example(lambda x: jnp.pad(x[2:] + x[:-2], ((1, 1), (0, 0))), (matrix(),)),
        "roll": lambda: Example(lambda x: jnp.roll(x, (3, -1), (0, 1)), (matrix(),), exact=True),
        "concatenate": lambda: Example(lambda x: jnp.vstack([x, x[:8]]), (matrix(),), exact=True),
        "convolution": lambda: Example(convolution, images()),
        "gather": lambda: Example(lambda x, rows: x[rows], lookup(), exact=True),
        "scatter": lambda: Example(lambda x, rows: x.at[rows].add(1.0), lookup()),
        "int4": lambda: Example(four_bits, (on.normal((24 * scale,) * 3, "x", "y"),), exact=True),
        "stencil + reshard": lambda: beside_a_reshard(lambda x, _: stencil(x)),
        "gather + reshard": lambda: beside_a_reshard(lambda x, rows: x[rows]),
    }
