"""`via` as pieces, against NumPy on arrays of distinct numbers. Nothing here needs devices."""

import functools
import inspect
import itertools
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.conversions_random import conversion, namespace
from redist import RedistError
from redist._via import tracing
from redist.backends.jax.conversion import apply
from redist.typesys.shifts import Run
from redist.typesys.via import footprints
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Cast, Loop, Piece, clipped, separated


def numbers(*shape, dtype="float32"):
    return (np.arange(math.prod(shape)) + 1).reshape(shape).astype(dtype)


def traced(via, *xs, x64=False):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]
    with jax.enable_x64(x64):
        return tracing.trace(lambda x: via(*x), jax.tree.structure(shapes), shapes).results


def addresses(piece):
    steps = np.ix_(*(np.arange(n) * step for n, _, step in piece.loops))
    return np.ravel(sum(steps, piece.write))


def pairs(*pieces):
    return sorted(
        pair for p in pieces for pair in zip(addresses(p.reverse), addresses(p), strict=True)
    )


def built(array, xs):
    """What the pieces make. They must be merged, nest at both ends, and write each element once."""
    made = np.zeros(math.prod(array.shape), array.dtype)
    assert [write for _, write in sorted(pairs(*array.pieces), key=lambda p: p[1])] == [
        *range(made.size)
    ]
    for piece in array.pieces:
        leaf = piece.source
        x = xs[leaf].ravel() if isinstance(leaf, int) else np.frombuffer(leaf, array.dtype)
        assert piece == piece.merged()
        footprints.check_inside(piece, made.size, "result")
        footprints.check_inside(piece.reverse, x.size, "source")
        values = x[addresses(piece.reverse)]
        if all(isinstance(stage, Cast) for stage in piece.chain):
            for stage in piece.chain:
                values = values.astype(stage.dtype)
        else:
            values = apply(piece.chain, jnp.asarray(values))
        assert values.dtype == array.dtype
        made[addresses(piece)] = values
    return made.reshape(array.shape)


def check(via, *xs, expected=None, x64=False):
    results = traced(via, *xs, x64=x64)
    wanted = jax.tree.leaves(via(*xs) if expected is None else expected)
    for array, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(built(array, xs), np.asarray(want), strict=True)
    return results


ON_EITHER = {
    "reshape": lambda xp, x: x.reshape(-1),
    "reshape F": lambda xp, x: x.reshape(x.shape[::-1], order="F"),
    "ravel F": lambda xp, x: x.ravel(order="F"),
    "transpose": lambda xp, x: x.transpose(1, 2, 0),
    "reshape and transpose": lambda xp, x: x.reshape(x.shape[::-1]).T.reshape(x.shape).T,
    "squeeze": lambda xp, x: x[None, :, None].squeeze(),
    "slice": lambda xp, x: x[1:, :2, 1:-1],
    "steps": lambda xp, x: x[::2, ::-1, 4::-3],
    "empty slice": lambda xp, x: x[:, 2:2],
    "index": lambda xp, x: x[-1, :, 0],
    "split": lambda xp, x: xp.split(x, [0, 1], axis=2),
    "unstack": lambda xp, x: list(xp.unstack(x, axis=1)),
    "stack": lambda xp, x: xp.stack([x, x[::-1], x], axis=2),
    "concatenate": lambda xp, x: xp.concatenate([x, x[:, :0], x[:, 1:]], axis=1),
    "broadcast": lambda xp, x: xp.broadcast_to(x[:, None], (2, len(x), 3, *x.shape[1:])),
    "repeat": lambda xp, x: xp.repeat(x, 3, axis=1),
    "repeat never": lambda xp, x: xp.repeat(x, 0, axis=2),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 3, 2)),
    "flip": lambda xp, x: xp.flip(x),
    "rot90": lambda xp, x: xp.rot90(x),
    "roll": lambda xp, x: xp.roll(x, (1, -2), (0, 2)),
    "roll flat": lambda xp, x: xp.roll(x, 7),
    "fftshift": lambda xp, x: [xp.fft.fftshift(x), xp.fft.ifftshift(x, 2)],
    "pad": lambda xp, x: xp.pad(x, [(1, 0), (0, 0), (2, 3)], constant_values=7),
    "pad two values": lambda xp, x: xp.pad(x, 1, constant_values=(7, 8)),
    "pad edge": lambda xp, x: xp.pad(x, [(2, 1), (0, 0), (1, 3)], "edge"),
    "pad wrap": lambda xp, x: xp.pad(x, [(2, 1), (0, 0), (1, 7)], "wrap"),
    "pad reflect": lambda xp, x: xp.pad(x, [(2, 1), (0, 0), (1, 7)], "reflect"),
    "pad symmetric": lambda xp, x: xp.pad(x, [(2, 1), (0, 0), (1, 7)], "symmetric"),
    "cast": lambda xp, x: x.astype("float16").T.astype("int8"),
    "copy": lambda xp, x: xp.copy(x),
    "full": lambda xp, x: [xp.zeros_like(x), xp.full(x.shape, 3, "int8")],
    "closed over": lambda xp, x: xp.concatenate([x, np.full(x.shape, 2, "f4")]),
}


@pytest.mark.parametrize("shape", [(4, 3, 5), (1, 3, 1), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("name", ON_EITHER)
def test_each_operation(name, shape):
    check(lambda x: ON_EITHER[name](namespace(x), x), numbers(*shape))


@pytest.mark.parametrize("name", ["reshape", "ravel F", "flip", "tile", "cast", "copy", "full"])
def test_scalars(name):
    check(lambda x: ON_EITHER[name](namespace(x), x), numbers())


X = numbers(4, 6)


@pytest.mark.parametrize(
    ("via", "expected"),
    [
        (lambda x: lax.dynamic_slice(x, (1, 2), (2, 3)), X[1:3, 2:5]),
        (lambda x: lax.dynamic_slice(x, (9, -2), (2, 3)), X[2:, 3:]),
        (lambda x: lax.dynamic_slice(x[0, 0], (), ()), X[0, 0]),
        (lambda x: lax.slice(x, (0, 1), (4, 6), (3, 2)), X[::3, 1::2]),
        (lambda x: lax.reshape(x, (3, 8), (1, 0)), X.T.reshape(3, 8)),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 1, 0)]), np.pad(X[:, 1:], [(0, 0), (0, 1)])),
        (lambda x: lax.pad(x[0, :2], 9.0, [(1, 0, 2)]), np.float32([9, 1, 9, 9, 2])),
        (lambda x: lax.pad(x[0, 0], 9.0, []), X[0, 0]),
        (lambda x: lax.bitcast_convert_type(x, "int32"), X.view("int32")),
        (lambda x: checkpoint_name(lax.stop_gradient(x), "x").T, X.T),
        (jax.jit(lambda x: jax.checkpoint(jnp.transpose)(x)[1:]), X.T[1:]),
        (lambda x: [x.sum(), x.T][1], X.T),
        (lambda x: 3, np.int32(3)),
    ],
)
def test_what_only_jax_has(via, expected):
    check(via, X, expected=expected)


def test_every_small_padding():
    nine = np.float32(9).tobytes()
    for size, low, high, between in itertools.product(range(4), *[range(-5, 3)] * 2, range(3)):
        x, inner = numbers(2, size, 2), max(size * (between + 1) - between, 0)
        if low + inner + high >= 0:
            wide = np.full((2, inner + 20, 2), 9, "f4")
            wide[:, 10 : 10 + inner : between + 1] = x
            padded = Pieced.whole(0, x.shape, x.dtype).padded(1, low, high, between, nine)
            expected = wide[:, 10 - low : 10 + inner + high]
            np.testing.assert_array_equal(built(padded, [x]), expected, strict=True)


@pytest.mark.parametrize("seed", range(100))
def test_random_chains(seed):
    xs, via = conversion(seed, length=6)
    check(lambda *x: via(list(x)), *xs)


def random_piece(random):
    loops, reach = [], 0
    for _ in range(random.integers(4)):
        trips, step = int(random.integers(2, 7)), reach + int(random.integers(1, 5))
        loops, reach = [Loop(trips, 7 ** len(loops), step), *loops], reach + (trips - 1) * step
    return Piece(0, 0, int(random.integers(20)), tuple(loops))


def test_cuts_keep_exactly_the_elements_that_they_should():
    random = np.random.default_rng(0)
    for _ in range(200):
        piece, unit = random_piece(random), int(random.integers(1, 30))
        parts = list(separated(piece, unit))
        assert pairs(*parts) == pairs(piece) == pairs(piece.merged())
        low, high = sorted(random.integers(unit + 1, size=2).tolist())
        kept = [each for part in parts for each in clipped(part, 1, unit, low, high)]
        assert pairs(*kept) == [pair for pair in pairs(piece) if low <= pair[1] % unit < high]


def test_a_run_may_step_at_both_ends():
    x = numbers(2, 9)
    moved = Pieced.whole(0, x.shape, x.dtype).shifted(1, Run(3, 7, -3, 1, 2), 6)
    assert pairs(*moved.pieces) == [(1, 5), (4, 3), (7, 1), (10, 11), (13, 9), (16, 7)]


def test_operations_that_cancel_leave_the_source_unchanged():
    def via(x, y):
        back = x.reshape(2, 2, 6).transpose(2, 0, 1)[::-1].transpose(1, 2, 0)[..., ::-1]
        return back, y.astype("bfloat16"), x.T, x[1:], x * 2, jnp.zeros_like(x)

    assert [array.unchanged for array in traced(via, X, X)] == [0, 1, None, None, None, None]


@pytest.mark.parametrize(
    "via",
    [
        lambda xp, x: x * x - x,
        lambda xp, x: xp.where(x > 5, x, -1),
        lambda xp, x: xp.where(x > 5, x * 2, x / 4).T,
        lambda xp, x: xp.clip(x, 3, 9),
        lambda xp, x: x**2 + xp.abs(-x),
        lambda xp, x: (x * 2).T + x.T,
        lambda xp, x: (x.astype("int8") & 3) == 1,
        lambda xp, x: xp.pad(x, 1, constant_values=2) * 3,
        lambda xp, x: (y := xp.pad(x, 1, constant_values=2)) * (y + 1),
        lambda xp, x: xp.pad(x, 1, constant_values=2) - xp.pad(x, 1, constant_values=5),
        lambda xp, x: xp.concatenate([x * 2, x]) + 1,
        lambda xp, x: x[0] + np.full((3, 6), 2, "f4"),
        lambda xp, x: x[:, :1] * xp.ones_like(x),
        lambda xp, x: x[0, 0] * 2,
        lambda xp, x: x[:0] * 2,
        lambda xp, x: xp.ones_like(x) * 2 + 1,
        lambda xp, x: xp.concatenate([xp.ones_like(x), xp.zeros_like(x)]) + 1,
        lambda xp, x: (x * 1j + 2).conj().imag,
    ],
)
def test_arithmetic(via):
    [array] = check(lambda x: via(namespace(x), x), X)
    assert pickle.loads(pickle.dumps(array)) == array


def test_constants_are_computed_at_once_and_keep_their_bits():
    [array] = traced(lambda x: (jnp.pad(x[0], (0, 1), constant_values=-0.0) * 2).astype("f2"), X)
    assert [piece[::4] for piece in array.pieces][1] == (np.float16(-0.0).tobytes(), ())


def test_64_bit_types_stay_so():
    x = numbers(3, dtype="int64") + 2**60
    check(lambda x: namespace(x).pad(x, 1, constant_values=2**61 + 1), x, x64=True)


WEIGHTS = np.arange(6, dtype="f4")


@pytest.mark.parametrize(
    ("via", "operation", "reason"),
    [
        (lambda x: x.sum(0), "reduce_sum", "a move can only reshape"),
        (lambda x: (x @ x.T).T * 2, "dot_general", "a move can only reshape"),
        (lambda x: jnp.sort(x), "sort", "a move can only reshape"),
        (lambda x: x + jnp.arange(6.0), "iota", "a move can only reshape"),
        (lambda x: x + x[::-1], "add", "it combines different elements of x"),
        (lambda x: x[0] * jnp.pad(jnp.ones(4), 1), "mul", "were put together differently"),
        (lambda x: x / x[0, 0], "div", "it combines different elements of x"),
        (lambda x: x * WEIGHTS, "broadcast_in_dim", "an array of shape (6,) whose elements differ"),
        (lambda x: lax.pad(x, x[0, 0], [(1, 0, 0)] * 2), "pad", "its padding depends on x"),
        (lambda x: lax.dynamic_slice(x[0], [x[0, 0].astype("u4")], [2]), "dynamic_slice", "start"),
        (lambda x: lax.bitcast_convert_type(x, "int8"), "bitcast_convert_type", "the width"),
        (lambda x: lax.bitcast_convert_type(x.astype("i1"), "int4"), "bitcast_convert_type", "wid"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(via, operation, reason):
    with pytest.raises(RedistError) as caught:
        traced(via, X)
    line = via.__code__.co_firstlineno
    assert str(caught.value).startswith(f"via cannot run {operation}, at {__file__}:{line}: ")
    assert reason in str(caught.value)


def test_a_refusal_in_a_jitted_helper_names_the_line_of_the_operation():
    @jax.jit
    def centred(x):
        return x - x.max()

    jax.eval_shape(lambda x: centred(x), X)
    with pytest.raises(RedistError) as caught:
        traced(lambda x: centred(x).T, X)
    line = inspect.currentframe().f_lineno - 5
    assert f"reduce_max, at {__file__}:{line}: " in str(caught.value)


def test_other_refusals():
    with pytest.raises(RedistError, match="via must be a function"):
        tracing.trace("T", jax.tree.structure(0), [X])
    with pytest.raises(
        RedistError, match="via failed on arrays of the shapes of x, with TypeError"
    ):
        traced(lambda x: x.reshape(5), X)
    with pytest.raises(RedistError, match=r"cannot run mul, at .* closes over a traced value"):
        jax.eval_shape(lambda scale: traced(lambda x: x * scale, X), X[0, 0])
    with pytest.raises(RedistError, match="closes over an array of shape"):
        traced(lambda x: WEIGHTS, X)


def test_the_limits_refuse_what_could_never_be_listed():
    x = jax.ShapeDtypeStruct((2**27 - 1, 2**27 + 1), "int8")
    with pytest.raises(RedistError, match=r"cannot run transpose, .* more than 4,096 pieces"):
        traced(lambda x: x.T.reshape(x.shape).T, x, x64=True)

    def doubled(x):
        for _ in range(40):
            x = jnp.concatenate([x, x + 1])
        return x

    with pytest.raises(RedistError, match="pieces of one array is 4408, and redist's limit"):
        traced(doubled, numbers(2), x64=True)


@pytest.mark.parametrize("step", [lambda x, y: (y + x / y) / 2, lambda x, y: y * 3 + x])
def test_arithmetic_that_doubles_or_nests_without_end_is_refused(step):
    with pytest.raises(RedistError, match="the number of operations on one element is"):
        traced(lambda x: functools.reduce(lambda y, _: step(x, y), range(400), x), X)
