"""Everyday operations along a split dimension, as users write them.

Each function's parameters name its arguments in `arguments`. Arrays are split by rows.
"""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax


def arguments(rows: int, columns: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Those that are split, and those that every device holds."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    side = round((rows * columns) ** (1 / 3) / 64) * 64 or 16
    split = {
        "x": normal(rows, columns),
        "y": normal(rows, columns),
        "half": normal(rows // 2, columns),
        "z": normal(rows, columns) + 1j * normal(rows, columns),
        "cube": normal(side, side, side) + 1j * normal(side, side, side),
        "v": normal(rows * columns),
        "picks": rng.integers(rows, size=(rows, columns), dtype=np.int32),
    }
    whole = {
        "order": rng.permutation(rows).astype(np.int32),
        "at": np.int32(rows // 3),
        "patch": normal(3, columns),
        "taps": normal(9),
        "lower": np.tril(normal(rows, rows)) / rows + np.eye(rows, dtype=np.float32),
        "weights": normal(columns, columns) / columns**0.5,
    }
    return split, whole


def _moving_average(x):
    return lax.scan(lambda mean, row: (0.9 * mean + 0.1 * row,) * 2, jnp.zeros(x.shape[1]), x)[1]


def _recurrent_net(x, weights):
    return lax.scan(lambda h, row: (jnp.tanh(h @ weights + row),) * 2, jnp.zeros(x.shape[1]), x)[1]


def _recurrence(x, y):
    def combine(a, b):
        return a[0] * b[0], b[0] * a[1] + b[1]

    return lax.associative_scan(combine, (jax.nn.sigmoid(x), y))[1]


OPERATIONS = {
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "cumsum of a vector": lambda v: jnp.cumsum(v),
    "cumprod": lambda x: jnp.cumprod(1 + x / 100, 0),
    "cummax, reversed": lambda x: lax.cummax(x, 0, reverse=True),
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 0),
    "associative_scan": _recurrence,
    "scan over rows": _moving_average,
    "recurrent net": _recurrent_net,
    "sort": lambda x: jnp.sort(x, 0),
    "argsort": lambda x: jnp.argsort(x, 0),
    "sort of a vector": lambda v: jnp.sort(v),
    "median": lambda x: jnp.median(x, 0),
    "quantile": lambda x: jnp.quantile(x, jnp.array([0.1, 0.9]), 0),
    "top_k": lambda x: lax.top_k(x.T, 4)[0],
    "top_k of a vector": lambda v: lax.top_k(v, 4)[0],
    "argmax": lambda x: jnp.argmax(x, 0),
    "prod": lambda x: jnp.prod(1 + x / 100, 0),
    "logsumexp": lambda x: jsp.special.logsumexp(x, 0),
    "fft": lambda z: jnp.fft.fft(z, axis=0),
    "fft of a vector": lambda v: jnp.fft.fft(v),
    "fft2": lambda z: jnp.fft.fft2(z),
    "ifftn": lambda cube: jnp.fft.ifftn(cube),
    "rfft2 and back": lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2),
    "fftshift": lambda x: jnp.fft.fftshift(x),
    "dct": lambda x: jsp.fft.dct(x, axis=0),
    "take": lambda x, order: jnp.take(x, order, 0),
    "take_along_axis": lambda x, picks: jnp.take_along_axis(x, picks, 0),
    "scatter-add of rows": lambda x, y, order: x.at[order].add(y),
    "segment_sum": lambda x, order: jax.ops.segment_sum(x, order // 2, len(x) // 2),
    "set three rows": lambda x: x.at[127:130].set(1.0),
    "set half the rows": lambda x, half: x.at[5 : 5 + len(half)].set(half),
    "add to a computed row": lambda x, at: x.at[at].add(1.0),
    "dynamic_update_slice": lambda x, patch, at: lax.dynamic_update_slice(x, patch, (at, 0)),
    "dynamic_slice of 3 rows": lambda x, at: lax.dynamic_slice_in_dim(x, at, 3),
    "dynamic_slice of half": lambda x, at: lax.dynamic_slice_in_dim(x, at, len(x) // 2),
    "dynamic_slice of a vector": lambda v, at: lax.dynamic_slice_in_dim(v, at, len(v) // 2),
    "first half": lambda x: x[: len(x) // 2],
    "every other row": lambda x: x[1::2],
    "concatenate": lambda x, half: jnp.concatenate([x, half]),
    "concatenate vectors": lambda v: jnp.concatenate([v, -v, v]),
    "pad": lambda x: jnp.pad(x, ((len(x) // 2, 0), (0, 0))),
    "pad by reflection": lambda x: jnp.pad(x, ((32, 32), (0, 0)), "reflect"),
    "pad by the edge": lambda x: jnp.pad(x, ((32, 32), (0, 0)), "edge"),
    "roll": lambda x: jnp.roll(x, 100, 0),
    "roll by a computed amount": lambda x, at: jnp.roll(x, at, 0),
    "flip": lambda x: jnp.flip(x, 0),
    "tile": lambda x: jnp.tile(x, (2, 1)),
    "repeat": lambda x: jnp.repeat(x, 2, 0),
    "diff": lambda x: jnp.diff(x, axis=0, prepend=0.0),
    "gradient": lambda x: jnp.gradient(x, axis=0),
    "unwrap": lambda x: jnp.unwrap(3 * x, axis=0),
    "convolve": lambda v, taps: jnp.convolve(v, taps, "same"),
    "max pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (5, 1), (1, 1), "SAME"),
    "matrix product": lambda x, lower: lower @ x,
    "solve_triangular": lambda x, lower: jsp.linalg.solve_triangular(lower, x, lower=True),
    "rankdata": lambda x: jsp.stats.rankdata(x, axis=0),
}
