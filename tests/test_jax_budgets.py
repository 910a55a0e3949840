"""Compiled temporaries against the budget and `temp_bytes`, with no slack."""

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax_helpers import assert_holds, grid, noise

import redist
from benchmarks.problems import random_problems
from redist import Layout, Mesh
from redist.backends.jax.program import line, run_stack
from redist.synthesis import Options, synthesize
from redist.typesys import dtypes
from redist.typesys.errors import OverBudget

DTYPES = ["bfloat16", "float16", "int8", "float8_e4m3fn", "int4", "complex64"]


def temporaries(fun, x):
    return fun.lower(x).compile().memory_analysis().temp_size_in_bytes


def temporaries_of(plan):
    count, (rows, *rest) = plan.src.mesh.size, plan.src.tile_shape
    where = line(jax.devices()[:count])
    x = jax.ShapeDtypeStruct((count * rows, *rest), plan.dtype, sharding=where)
    return temporaries(jax.jit(lambda x: run_stack(plan, x, where)), x)


def met(attempt, budget):
    """The result for `budget` or, if that is refused, for the least; and which that was."""
    try:
        return attempt(budget), budget
    except OverBudget as refusal:
        return attempt(refusal.least), refusal.least


def assert_kept(src, dst, dtype, budget, strategy="auto"):
    """By the plan for the CPU, and by that for any platform."""
    plan, most = met(lambda n: synthesize(src, dst, dtype, Options(strategy, n)), budget)
    assert temporaries_of(plan) <= (most or plan.temp_bytes), plan
    plan, most = met(
        lambda n: redist.plan(src, dst, dtype, strategy=strategy, max_temp_bytes=n), budget
    )
    assert temporaries_of(plan) <= plan.temp_bytes <= (most or plan.temp_bytes), plan


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_seeded_sample(dtype):
    mesh = Mesh({"a": 2, "b": 2, "c": 2})
    problems = random_problems(mesh, 3, 2**22, seed=DTYPES.index(dtype), dtype=dtype)
    ways = [("collectives", 2**16), ("auto", None), ("auto", 0)]
    for problem, (strategy, budget) in zip(problems, ways, strict=True):
        assert_kept(problem.src, problem.dst, dtype, budget, strategy)


@pytest.mark.parametrize(
    ("sizes", "dtype", "src", "dst", "budget"),
    [
        # XLA leaves gaps between the buffers of a loop.
        ((4, 2), "bfloat16", "[6, 5461, 32@y]", "[6@y, 5461, 32]", 2**18),
        ((2, 4), "float16", "[699050, 2, 24@(y,x)]", "[699050, 2@x, 24@y]", None),
        # The indices of uneven messages outweigh their elements.
        ((2, 3), "int8", "[9, 42@x, 169345@y]", "[9, 42@y, 169345@x]", 1_400_000),
        ((2, 4), "float8_e4m3fn", "[10, 27745@y/balanced]", "[10, 27745]{U:y}", 0),
    ],
)
def test_buffers_besides_the_messages(sizes, dtype, src, dst, budget):
    mesh = Mesh(dict(zip("xy", sizes, strict=True)))
    assert_kept(Layout.parse(src, mesh), Layout.parse(dst, mesh), dtype, budget)


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float4_e2m1fn"])
@pytest.mark.parametrize("strategy", ["collectives", "exchange"])
@pytest.mark.parametrize("columns", [2048, 2056])  # whose blocks end with a byte, and within one
def test_elements_of_under_a_byte_stay_packed_where_blocks_allow(dtype, strategy, columns):
    whole, mesh = noise((1024, columns), dtype), grid()
    src, dst = NamedSharding(mesh, P("x", "y")), NamedSharding(mesh, P(None, ("y", "x")))
    x = jax.device_put(whole, src)

    def move(budget):
        options = {"src": src, "strategy": strategy, "max_temp_bytes": budget}
        return jax.jit(lambda x: redist.redistribute(x, dst, **options))

    taken, least = met(lambda budget: temporaries(move(budget), x), 0)
    assert taken <= least
    assert_holds(move(least + 2**14)(x), whole, dst)  # the least would go element by element
    assert (least < 1.1 * whole.size / 8) == (columns == 2048)


@pytest.mark.parametrize("budget", [0, 2**16])
@pytest.mark.parametrize("types", [("float32", "bfloat16"), ("int8", "float8_e5m2")])
@pytest.mark.parametrize("rows", [4, 64])
def test_a_change_of_dtype(rows, types, budget):
    src, dst = (NamedSharding(grid("explicit"), s) for s in (P(None, None, "x"), P(None, "x")))
    x, like = (
        jax.ShapeDtypeStruct((96, rows, 1024), dtype, sharding=side)
        for dtype, side in zip(types, (src, dst), strict=True)
    )

    def attempt(most):
        return temporaries(jax.jit(lambda x: redist.redistribute(x, like, max_temp_bytes=most)), x)

    taken, most = met(attempt, budget)
    assert taken <= most


@pytest.mark.parametrize("types", [("int4", "float32"), ("int8", "int4"), ("int4", "uint2")])
@pytest.mark.parametrize("way", ["cast", "plan", "via"])
def test_a_change_from_or_to_elements_of_under_a_byte(way, types):
    whole = (noise((512, 512), "uint8") % 4).astype(types[0])
    src, dst = NamedSharding(grid(), P("x", "y")), NamedSharding(grid(), P(None, ("y", "x")))
    x, like = jax.device_put(whole, src), jax.ShapeDtypeStruct(whole.shape, types[1], sharding=dst)
    ends = [Layout.from_jax(side, whole.shape) for side in (src, dst)]
    sent = min(x.dtype, like.dtype, key=dtypes.bits)

    def move(most):
        options = {"max_temp_bytes": most}
        if way == "plan":
            options = {"plan": redist.plan(*ends, sent, **options)}
        elif way == "via":
            options["via"] = lambda x: x[::-1]
        return jax.jit(lambda x: redist.redistribute(x, like, src=src, **options))

    most = met(lambda most: move(most).lower(x), 0)[1] + 2**13
    assert temporaries(move(most), x) <= most
    assert_holds(move(most)(x), whole[:: -1 if way == "via" else 1].astype(like.dtype), dst)


@pytest.mark.parametrize("strategy", ["collectives", "exchange"])
def test_a_target_of_partial_sums_with_a_dimension_of_size_one(strategy):
    specs = P("y", unreduced={"x"}), P(None, None, "y", unreduced={"x"})
    src, dst = (NamedSharding(grid("explicit"), spec) for spec in specs)
    x = jax.ShapeDtypeStruct((2200, 1, 70), "float32", sharding=src)

    def attempt(most):
        options = {"strategy": strategy, "max_temp_bytes": most}
        return temporaries(jax.jit(lambda x: redist.redistribute(x, dst, **options)), x)

    taken, most = met(attempt, 2**14)
    assert taken <= most


@pytest.mark.parametrize("strategy", ["collectives", "exchange"])
def test_an_exported_program_copies_no_tile_with_a_dimension_of_size_one(strategy):
    src, dst = (NamedSharding(grid(), spec) for spec in (P("x"), P(None, None, "x")))
    value = np.arange(28 * 1440, dtype="float32").reshape(28, 1, 1440)
    x, options = jax.device_put(value, src), {"strategy": strategy, "max_temp_bytes": 2**13}
    move = jax.jit(lambda x: redist.redistribute(x, dst, src=src, **options), out_shardings=dst)
    loaded = jax.jit(jax.export.export(move)(x).call, out_shardings=dst)
    assert temporaries(loaded, x) <= 2**13
    np.testing.assert_array_equal(loaded(x), value)
