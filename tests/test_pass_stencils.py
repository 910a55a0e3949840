"""Stencils on padded arrays under the pass, against one device and the ghost cells' bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import redist
from benchmarks import stencils
from tests.jax_helpers import noise
from tests.pass_helpers import array, on, strict, traffic  # noqa: F401

pytestmark = pytest.mark.usefixtures("strict")


def checked(fun, *args, **options):
    """The traffic of `fun`, whose results lie as its arguments and have one device's values."""
    shardings = [x.sharding for x in args]
    listed = lambda *args: jax.tree.leaves(fun(*args))  # noqa: E731
    expected = jax.jit(listed)(*map(np.asarray, args))
    ours = redist.jit(listed, out_shardings=shardings[: len(expected)], **options)
    compiled = ours.lower(*args).compile()
    for result, wanted in zip(compiled(*args), expected, strict=True):
        for shard in result.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(wanted)[shard.index])
    return traffic(compiled)


@pytest.mark.parametrize(
    ("stencil", "shape", "spec", "width", "mode"),
    [
        (stencils.star, (64, 32), ("x", "y"), 1, "wrap"),
        (stencils.star, (128,), (("y", "x"),), 4, "symmetric"),
        (stencils.star, (32, 128, 32), ("y", None, "x"), 1, "constant"),
        (stencils.box, (64, 32), ("x", "y"), 1, "reflect"),
        (stencils.fluxes, (64, 32), ("x", "y"), 2, "edge"),
        (stencils.convolution, (64, 32), ("y", "x"), 1, "wrap"),
    ],
)
def test_a_stencil_and_its_gradient_move_only_ghost_cells(stencil, shape, spec, width, mode):
    x = array(*spec, shape=shape)
    ghosts = 4 * stencils.ghost_cells(x.sharding, shape, width)
    for times, fun in enumerate(stencils.programs(stencil, width, mode), 1):
        assert checked(fun, x) <= 1.05 * times * ghosts


def test_a_strided_layer_with_circular_padding_sums_the_gradient_of_its_weights():
    def loss(x, kernel):
        padded = jnp.pad(x, [(0, 0), (0, 0), (1, 1)], "wrap")
        return (lax.conv(padded, kernel, (2,), "VALID") ** 2).sum()

    x, kernel = array("y", None, "x", shape=(4, 2, 64)), array(shape=(2, 2, 3))
    assert checked(jax.grad(loss, (0, 1)), x, kernel) <= 2 * 32 + 2 * kernel.nbytes


def test_steps_in_a_loop_exchange_once_each():
    step, _ = stencils.programs(stencils.star, 1, "wrap")
    x = array("x", "y", shape=(64, 32))
    moved = checked(lambda x: lax.fori_loop(0, 3, lambda _, x: step(x), x), x)
    assert moved == 3 * 4 * stencils.ghost_cells(x.sharding, x.shape, 1)


def random_stencil(rng, shape):
    """Pads, arithmetic and slices, of which the pass can keep some on tiles and others not."""
    modes = ["wrap", "wrap", "constant", "edge", "reflect", "symmetric", "maximum"]
    widths = rng.choice([0, 1, 1, 2, 3, 9], (len(shape), 2))
    (mode, other), form = rng.choice(modes, 2), rng.integers(6)
    named = {"constant_values": rng.integers(2)} if mode == "constant" else {}
    starts = rng.integers(widths.sum(1) + 1, size=(rng.integers(1, 4), len(shape)))

    def fun(x):
        p = jnp.pad(x, widths, mode, **named)
        p = [p, p * p, p + 1, jnp.where(p > 0, p, 0), p - 2 * jnp.pad(x, widths, other), p.T.T][
            form
        ]
        return sum(i * lax.slice(p, at, at + shape) for i, at in enumerate(starts, 1))

    exact = "maximum" not in (mode, other)  # whose gradient divides among ties
    return lambda x: jax.vjp(fun, x)[1](fun(x)) if exact else fun(x)


@pytest.mark.parametrize("seed", range(6))
def test_random_stencils_and_their_gradients_equal_one_devices(seed):
    rng = np.random.default_rng(seed)
    specs = [("x", "y"), (None, ("x", "y")), ("y",), ("x", None)]
    x = array(*specs[rng.integers(4)], shape=tuple(rng.choice([16, 32], 2)), seed=seed)
    checked(random_stencil(rng, x.shape), x, max_temp_bytes=2**20)  # then XLA's never runs


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "complex64"])
def test_what_one_end_of_the_array_holds_reaches_the_devices_that_need_it(dtype):
    def fun(x):
        first, joined = x[0], jnp.concatenate([x[:1] * 2, x, x[:1]])
        filled = lax.pad(x, first, [(1, 1, 0)])
        return (
            stencils.star(joined + first, 1) + stencils.star(filled, 1) + joined[2:] * joined[:-2]
        )

    checked(fun, array("x", shape=(32,), dtype=dtype), max_temp_bytes=2**20)


@pytest.mark.optimized
def test_ghost_cells_keep_the_bits_of_nans():
    x, tiles = noise((64, 32), "float8_e5m2"), on("x", "y")
    shifted = redist.jit(lambda x: jnp.pad(x, 2, "wrap")[4:, :-4], out_shardings=tiles)
    result = np.asarray(shifted(jax.device_put(x, tiles)))
    assert result.tobytes() == np.roll(x, (-2, 2), (0, 1)).tobytes()


def test_a_padded_array_that_is_also_a_result_keeps_its_values():
    def both(x):
        p = jnp.pad(x, 4, "wrap")
        return stencils.star(p, 4), p

    x = array("x", "y", shape=(32, 32))
    for ours, theirs in zip(
        redist.jit(both, out_shardings=on("x", "y"))(x), both(np.asarray(x)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_halos_are_given_up_where_they_would_move_more(monkeypatch):
    """The sorts move the split to the other dimension, where the stencil needs no ghost cells."""

    def fun(x):
        p = jnp.pad(jnp.sort(x, 0), [(4, 4), (0, 0)], "wrap")
        return jnp.sort(p[8:] - p[:-8], 0)

    x = array("x", shape=(32, 64))
    moved = checked(fun, x)
    monkeypatch.setattr("redist._pass.rewrite.stencils.find", lambda *_: [])
    assert moved == checked(fun, x)
