"""`strategy="in_place"` on JAX."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding
from jax_helpers import assert_holds, grid, noise, numbers, planned, put, run_on_tiles

import redist
from benchmarks.in_place import compiled, peak_tiles
from benchmarks.problems import mesh_of, of_one_size, random_problems
from redist import RedistError
from redist._xla import hlo
from redist.backends.jax.compilers import cpu
from redist.testing._oracle import scatter

MESH = grid()
ROWS, COLUMNS = NamedSharding(MESH, P(("x", "y"))), NamedSharding(MESH, P(None, ("x", "y")))
move = functools.partial(redist.redistribute, strategy="in_place")


def own(value, sharding):
    """In memory that XLA may take over, which is not that of `device_put` on a CPU."""
    return jax.device_put(value, sharding).copy()


def addresses(x):
    return {shard.device: shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.mark.parametrize("number", range(12))
def test_random_problems_are_exact_in_a_sixteenth(number):
    problems = of_one_size(random_problems(mesh_of("2x2x2"), 999, 2**23, seed=1))
    each = next(itertools.islice(problems, number, None))
    program, src, dst = compiled(each, jax.devices(), strategy="in_place")
    assert peak_tiles(program, each) <= 1 + 1 / 16
    plan = redist.plan(each.src, each.dst, each.dtype, strategy="in_place")
    assert hlo.traffic_bytes(program.as_text()) == plan.traffic_bytes
    x = own(value := noise(each.src.shape, each.dtype), src)
    before = addresses(x)
    assert_holds(y := program(x), value, dst)
    assert addresses(y) == before


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "int4", "bool", "complex64"])
@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_every_bit_arrives_where_chunks_leave_a_rest(dtype, platform):
    value = noise((8 * 1009, 24), dtype)
    plan = planned(value.shape, ROWS, COLUMNS, dtype, strategy="in_place")
    plan = type(plan)(plan.src, plan.dst, dtype, plan.steps, plan.schedule._replace(chunk=(100, 3)))
    if platform != "cpu" and dtype != "int4":  # whose code the CPU's compiler would widen
        value = (numbers(*value.shape) % 7).astype(dtype)
    run_on_tiles(plan, scatter(plan.src, [value]), platform)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("shape", [(512, 1024), (8 * 8191, 8)])
def test_in_jit_an_intermediate_and_its_gradient_need_no_second_tile(kind, shape):
    mesh, value = grid(kind), numbers(*shape) % 9
    rows, columns = (side.update(mesh=mesh) for side in (ROWS, COLUMNS))
    forward = jax.jit(lambda x: move(x + 2, columns) - 1, donate_argnums=0, out_shardings=columns)
    _, back = jax.vjp(lambda x: move(x, columns, src=rows), own(value, rows))
    backward = jax.jit(lambda y: back(y + 1)[0], donate_argnums=0, out_shardings=rows)
    for f, src, dst in (forward, rows, columns), (backward, columns, rows):
        program = f.lower(x := own(value, src)).compile()
        memory = program.memory_analysis()
        assert memory.temp_size_in_bytes * 16 <= memory.alias_size_in_bytes == value.nbytes // 8
        assert_holds(program(x), value + 1, dst)


def test_a_source_that_is_still_used_stays_as_it_is():
    x = own(value := numbers(512, 64), ROWS)
    y, doubled = jax.jit(lambda x: (move(x, COLUMNS), 2 * x))(x)
    assert_holds(y, value, COLUMNS)
    assert_holds(doubled, 2 * value, ROWS)
    both = move([x, x], [COLUMNS, None], donate=True)
    assert_holds(both[0], value, COLUMNS)
    assert_holds(both[1], value, ROWS)


def test_eagerly_each_leaf_keeps_its_buffers():
    turned = NamedSharding(grid(shape=(8,), names=("z",), ids=range(7, -1, -1)), P(None, "z"))
    values = [numbers(512, 64), numbers(8, 8), numbers(8, 8), numbers(512, 64), numbers(0, 8)]
    targets, x = [COLUMNS, COLUMNS, ROWS, turned, COLUMNS], [own(v, ROWS) for v in values]
    before = list(map(addresses, x[:-1]))
    y = move(x, targets, donate=True)
    for each in zip(y, values, targets, strict=True):
        assert_holds(*each)
    assert list(map(addresses, y[:-1])) == before and x[0].is_deleted()


@pytest.mark.parametrize("given", [False, True])
def test_under_vmap_and_scan(given):
    value = numbers(3, 256, 64)
    options = {"strategy": "in_place", "src": ROWS}
    if given:
        options = {"plan": planned((256, 64), ROWS, COLUMNS, strategy="in_place")}
    one = functools.partial(redist.redistribute, dst=COLUMNS, **options)
    x = put(value, MESH, P(None, ("x", "y")))
    np.testing.assert_array_equal(jax.jit(jax.vmap(one, out_axes=1))(x), value.swapaxes(0, 1))
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(one, 2, 2))(x.transpose(1, 2, 0)), value.transpose(1, 2, 0)
    )
    np.testing.assert_array_equal(jax.jit(lambda x: jax.lax.map(one, x))(x), value)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX gathers for a partial shard_map")
def test_in_a_branch_of_a_shard_map_the_budget_holds():
    mesh = jax.make_mesh((2, 2, 2), ("x", "y", "z"))

    def swap(x):
        return move(x, P(("z", "y")), max_temp_bytes=2**16)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    def f(x):
        return jax.jit(swap)(x)

    with jax.set_mesh(mesh):
        x = own(value := numbers(2048, 1024), NamedSharding(mesh, P(("x", "y", "z"))))
        program = jax.jit(f, donate_argnums=0).lower(x).compile()
        assert program.memory_analysis().temp_size_in_bytes <= 2**16
        np.testing.assert_array_equal(program(x), value)


def test_a_budget_counts_the_tile_in_which_the_cpu_widens_a_type():
    x = own(noise((1024, 1024), "float8_e5m2"), ROWS)
    assert cpu.widens_to_write(x.dtype)
    with pytest.raises(RedistError, match=r"the least that can be met is 13\d{4}$"):
        move(x, COLUMNS, donate=True, max_temp_bytes=2**16)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"the least that can be met is 13\d{4}"):
        jax.jit(lambda x: move(x, COLUMNS, max_temp_bytes=2**16))(x)


def test_on_auto_axes_a_small_leaf_gets_enough_of_a_trees_budget():
    values = [numbers(512, 512), numbers(8, 8)]
    f = jax.jit(lambda x: move(x, COLUMNS, max_temp_bytes=2**16), donate_argnums=0)
    program = f.lower(x := [own(value, ROWS) for value in values]).compile()
    assert program.memory_analysis().temp_size_in_bytes <= 2**16
    for result, value in zip(program(x), values, strict=True):
        assert_holds(result, value, COLUMNS)


def test_scalars_and_empty_arrays_go_along_from_anywhere():
    whole, key = ROWS.update(spec=P()), jax.random.key(5)
    x = [own(numbers(8, 8), ROWS), own(numbers(0, 8), whole), jnp.int32(3), np.float32(2), key]
    y = move(x, [COLUMNS, COLUMNS, whole, whole, whole], donate=True)
    assert_holds(y[0], numbers(8, 8), COLUMNS)
    assert_holds(y[1], numbers(0, 8), COLUMNS)
    assert_holds(y[2], np.int32(3), whole)
    assert_holds(y[3], np.float32(2), whole)
    assert_holds(jax.random.key_data(y[4]), np.array([0, 5], "u4"), whole)
    assert jax.jit(lambda x: move(x, COLUMNS, src=whole))(numbers(0, 8)).shape == (0, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: move(x, COLUMNS), "outside jit it needs donate=True"),
        (lambda x: move(x, P("x"), donate=True), "needs tiles of one size"),
        (lambda x: jax.jit(lambda x: move(x, ROWS.update(spec=P())))(x), "needs tiles of one size"),
        (lambda x: jax.jit(lambda x: move(x[:9], COLUMNS, src=ROWS))(x), "needs even tiles on JAX"),
        (lambda x: move([x, numbers(8, 8)], COLUMNS, donate=True), "needs x to lie on devices"),
        (lambda x: move(x, jax.devices()[0], donate=True), "needs the same devices"),
        (
            lambda x: move(x, COLUMNS, donate=True, out=own(numbers(16, 8), COLUMNS)),
            "excludes out=",
        ),
        (lambda x: move(x, COLUMNS, donate=True, via=jnp.flip), "excludes via="),
        (lambda x: move(x, COLUMNS.with_memory_kind("pinned_host"), donate=True), "pinned_host"),
        (
            lambda x: move(x, jax.ShapeDtypeStruct(x.shape, "i4", sharding=COLUMNS), donate=True),
            "excludes a change of dtype",
        ),
        (lambda x: redist.jit(jnp.sin, strategy="in_place"), "excludes the compiler pass"),
        (lambda x: redist.enabled(strategy="in_place"), "excludes the compiler pass"),
        (lambda x: redist.load(numbers(8, 8), ROWS, strategy="in_place"), "excludes load"),
        (
            lambda x: redist.tune(
                *[redist.Layout.from_jax(ROWS, (8,))] * 2, "f4", strategy="in_place"
            ),
            "excludes tune",
        ),
    ],
)
def test_what_is_refused_touches_nothing(call, message):
    x = own(value := numbers(16, 8), ROWS)
    with pytest.raises((RedistError, jax.errors.JaxRuntimeError), match=message):
        call(x)
    assert_holds(x, value, ROWS)
