"""`redistribute` inside `jit` and under JAX's transformations."""

import itertools
import re
import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import io_callback
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax_helpers import (
    TYPES,
    assert_holds,
    grid,
    noise,
    numbers,
    partial_sums,
    planned,
    put,
    traffic,
)

import redist
from redist import Layout, RedistError, estimate, redistribute
from redist._xla import hlo
from redist.backends.jax import compat, host_offload

# XLA's own reshard gathers the whole array for these.
SHAPE, SRC, DST = (8, 16, 16), P(None, "x", "y"), P(("x", "y"))
VALUE = numbers(*SHAPE)

every_mesh = pytest.mark.parametrize("kind", TYPES)


def problem(kind):
    mesh = grid(kind)
    return put(VALUE, mesh, SRC), NamedSharding(mesh, SRC), NamedSharding(mesh, DST)


def run(fun, *args):
    jitted = jax.jit(fun)
    compiled = jitted.lower(*args).compile()
    return jitted(*args), hlo.traffic_bytes(compiled.as_text())


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *itertools.product(
            ["auto", "explicit"], ["sharding", "spec", "spec in context", "src given"]
        ),
        *itertools.product(["mixed"], ["layout", "src given"]),
    ],
)
def test_the_program_receives_what_the_plan_says(kind, form):
    x, src, dst = problem(kind)
    target = {"sharding": dst, "layout": Layout.from_jax(dst, SHAPE)}.get(form, DST)
    given = SRC if form == "src given" else None
    with jax.set_mesh(dst.mesh) if form == "spec in context" else nullcontext():
        y, received = run(lambda x: redistribute(x * 1, target, src=given), x)
    assert_holds(y, VALUE, dst)
    assert received == planned(SHAPE, src, dst).traffic_bytes


def test_xla_alone_receives_more():
    x, src, dst = problem("auto")
    alone = traffic(lambda x: jax.lax.with_sharding_constraint(x, dst), x)
    assert alone > 2 * planned(SHAPE, src, dst).traffic_bytes


@every_mesh
def test_equal_layouts_cost_nothing(kind):
    x, src, _ = problem(kind)
    compiled = jax.jit(lambda x: redistribute(x, src) + 1).lower(x).compile()
    assert not hlo.collectives(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes == 0


def test_a_source_is_found_under_a_context_with_explicit_axes():
    mesh = grid("mixed")
    x, dst = put(numbers(8, 8), mesh, P("y")), NamedSharding(mesh, P("x", "y"))
    with jax.set_mesh(mesh):
        y = jax.jit(lambda x: redistribute(x, dst, strategy="exchange"))(x)
    assert_holds(y, numbers(8, 8), dst)


def test_a_source_that_only_in_shardings_tells():
    _, src, dst = problem("explicit")
    compiled = jax.jit(lambda x: redistribute(x, dst), in_shardings=src).lower(VALUE).compile()
    assert_holds(compiled(VALUE), VALUE, dst)
    assert hlo.traffic_bytes(compiled.as_text()) == planned(SHAPE, src, dst).traffic_bytes


def test_a_source_on_sub_axes_is_found():
    mesh = grid()
    x, dst = put(numbers(16, 8), mesh, P("x")), NamedSharding(mesh, P(None, None, ("x", "y")))
    y, received = run(lambda x: redistribute(x.reshape(2, 8, 8), dst), x)
    assert_holds(y, numbers(2, 8, 8), dst)
    assert received <= 2 * 8 * 1 * 4


@every_mesh
def test_a_value_made_inside_jit_lands_on_the_targets_devices(kind):
    dst = NamedSharding(grid(kind, ids=range(7, -1, -1)), P("y", "x"))
    y, received = run(lambda: redistribute(jnp.arange(64.0).reshape(8, 8), dst))
    assert_holds(y, numbers(8, 8), dst)
    assert received == 0


@pytest.mark.parametrize("there", ["auto", "explicit"])
@pytest.mark.parametrize("here", ["auto", "explicit"])
def test_another_mesh_shape(here, there):
    x, src, _ = problem(here)
    dst = NamedSharding(grid(there, (2, 4), ("a", "b")), P("b", None, "a"))
    y, received = run(lambda x: redistribute(x, dst), x)
    assert_holds(y, VALUE, dst)
    assert received == planned(SHAPE, src, dst).traffic_bytes


@pytest.mark.parametrize("ids", [range(4), range(7, -1, -1)])
def test_other_devices_are_refused_inside_jit(ids):
    x, src, _ = problem("auto")
    dst = NamedSharding(grid("auto", (len(ids),), ("z",), ids), P("z"))
    with pytest.raises(RedistError, match="call redistribute outside jit"):
        jax.jit(lambda x: redistribute(x, dst, src=src))(x)
    with pytest.raises(ValueError, match=r"incompatible devices|outside jit"):
        jax.jit(lambda x: redistribute(x, dst))(x)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("auto", "bool"),
        ("auto", "int4"),
        ("auto", "bfloat16"),
        ("explicit", "float8_e5m2"),
        ("explicit", "complex64"),
    ],
)
def test_every_bit_arrives(kind, dtype):
    _, src, dst = problem(kind)
    value = noise(SHAPE, jnp.dtype(dtype))
    y, received = run(lambda x: redistribute(x, dst), jax.device_put(value, src))
    assert_holds(y, value, dst)
    assert received == planned(SHAPE, src, dst, dtype).traffic_bytes


@pytest.mark.parametrize(
    ("kind", "wrap"), [("auto", jax.jit), ("explicit", jax.jit), ("mixed", lambda f: f)]
)
def test_keys_and_weak_types_stay_what_they_are(kind, wrap):
    mesh = grid(kind)
    keys = jax.random.wrap_key_data(numbers(8, 8, 4, dtype=np.uint32), impl="rbg")
    tree = put((keys, jnp.full((8, 8), 2.0)), mesh, P("x", "y"))
    moved, weak = wrap(lambda t: redistribute(t, P("y", "x"), strategy="collectives"))(tree)
    assert moved.dtype == keys.dtype
    dst = NamedSharding(mesh, P("y", "x"))
    assert_holds(jax.random.key_data(moved), np.asarray(jax.random.key_data(keys)), dst)
    assert weak.weak_type


@pytest.mark.parametrize(("kind", "given"), [*((kind, None) for kind in TYPES), ("auto", SRC)])
def test_the_gradient_is_a_planned_move_back(kind, given):
    x, src, dst = problem(kind)

    def pull_back(x, cotangent):
        return jax.vjp(lambda x: redistribute(x, dst, src=given), x)[1](cotangent)[0]

    cotangent = jax.device_put(VALUE + 1, dst)
    gradient, received = run(pull_back, x, cotangent)
    assert_holds(gradient, VALUE + 1, src)
    assert received == planned(SHAPE, dst, src).traffic_bytes
    assert_holds(pull_back(x, cotangent), VALUE + 1, src)


def test_second_derivatives_in_a_narrow_type():
    _, src, dst = problem("auto")
    value = (VALUE % 5).astype(jnp.bfloat16)
    slope = jax.grad(lambda x: (redistribute(x, dst) ** 3).sum())
    x = jax.device_put(value, src)
    with jax.set_mesh(dst.mesh):
        assert_holds(jax.jit(jax.grad(lambda x: slope(x).sum()))(x), 6 * value, src)
        assert_holds(jax.jit(lambda x: jax.jvp(slope, (x,), (x,))[1])(x), 6 * value * value, src)


def test_an_eager_gradient_returns_to_other_devices():
    x, src, _ = problem("explicit")
    dst = NamedSharding(grid("explicit", (2,), ("z",), [6, 1]), P("z"))
    y, pull_back = jax.vjp(lambda x: redistribute(x, dst), x)
    assert_holds(y, VALUE, dst)
    assert_holds(pull_back(y)[0], VALUE, src)


@pytest.mark.parametrize(("kind", "jacobian"), [("explicit", jax.jacfwd), ("auto", jax.jacrev)])
def test_jacobians(kind, jacobian):
    x = put(numbers(8), grid(kind), P("x"))
    found = jacobian(lambda x: redistribute(x, P("y")) ** 2)
    with jax.set_mesh(x.sharding.mesh):
        for fun in (found, jax.jit(found)):
            np.testing.assert_array_equal(fun(x), np.diag(2 * numbers(8)))


@pytest.mark.parametrize(("kind", "dim"), [("auto", 1), ("explicit", 1), ("mixed", 0)])
def test_vmap_leaves_the_batch_split_as_it_is(kind, dim):
    mesh, value = grid(kind), numbers(8, 8, 8)
    src, dst = (P(*spec[:dim], "x", *spec[dim:]) for spec in (("y", None), (None, "y")))
    x, fun = put(value, mesh, src), jax.vmap(lambda x: redistribute(x, P(None, "y")), dim, dim)
    y, received = run(fun, x)
    assert_holds(y, value, NamedSharding(mesh, dst))
    assert received == 2 * 4 * 4 * 4
    assert_holds(fun(x), value, NamedSharding(mesh, dst))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("jit", [jax.jit, lambda fun: fun], ids=["jit", "eager"])
@pytest.mark.parametrize("in_mesh", [False, True])
def test_vmap_with_an_axis_name(kind, jit, in_mesh):
    compat.device_witness.cache_clear()
    mesh, value = grid(kind), numbers(2, 8, 8)
    x, dst = put(value, mesh, P(None, "x")), NamedSharding(mesh, P(None, "y"))
    with jax.set_mesh(mesh if in_mesh else None):
        y = jit(jax.vmap(lambda x: redistribute(x, dst), axis_name="i"))(x)
    assert_holds(y, value, NamedSharding(mesh, P(None, None, "y")))


def test_a_move_is_one_short_equation_in_a_jaxpr():
    x, _, dst = problem("explicit")
    assert "device_put" not in str(jax.make_jaxpr(lambda x: redistribute(x, dst))(x))


def test_vmap_over_a_named_axis():
    mesh, value = grid(), numbers(8, 8, 8)
    x = put(value, mesh, P("x", "y"))

    def over_x(dst):
        return jax.vmap(lambda x: redistribute(x, dst, src=P("y")), spmd_axis_name="x")

    y, received = run(over_x(P(None, "y")), x)
    assert_holds(y, value, NamedSharding(mesh, P("x", None, "y")))
    assert received == 2 * 4 * 4 * 4
    with pytest.raises(RedistError, match="vmap splits its batch over mesh axis 'x'"):
        run(over_x(P("x")), x)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_gradient_of_a_checkpointed_scan(kind):
    x, src, dst = problem(kind)

    @jax.checkpoint
    def layer(x, scale):
        return redistribute(redistribute(x, dst) * scale, src), None

    def pull_back(x):
        y, back = jax.vjp(lambda x: jax.lax.scan(layer, x, jnp.array([2.0, 3.0, 4.0]))[0], x)
        return back(y)[0]

    gradient, received = run(pull_back, x)
    assert_holds(gradient, VALUE * 24 * 24, src)
    both_ways = planned(SHAPE, src, dst).traffic_bytes + planned(SHAPE, dst, src).traffic_bytes
    assert received == 2 * 3 * both_ways


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_given_plan_is_the_one_that_runs(kind):
    x, src, dst = problem(kind)
    plan = planned(SHAPE, src, dst, strategy="exchange")
    compiled = jax.jit(lambda x: redistribute(x, dst, plan=plan)).lower(x).compile()
    assert {c.kind for c in hlo.collectives(compiled.as_text())} == {"collective-permute"}
    assert_holds(compiled(x), VALUE, dst)
    batch = put(np.stack([VALUE, -VALUE]), src.mesh, P(None, *SRC))
    mapped = jax.jit(jax.vmap(lambda x: redistribute(x, dst, plan=plan)))(batch)
    assert_holds(mapped, np.stack([VALUE, -VALUE]), NamedSharding(dst.mesh, P(None, *DST)))


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16"][: 1 + (jax.__version_info__ >= (0, 12, 2))]
)
def test_a_batch_by_a_given_plan_keeps_to_one_members_memory(dtype):
    _, src, dst = problem("auto")
    plan = planned((64, 64, 64), src, dst, dtype, max_temp_bytes=2**18)
    value = noise((16, 64, 64, 64), jnp.dtype(dtype))
    x = put(value, src.mesh, P(None, *SRC))
    compiled = jax.jit(jax.vmap(lambda x: redistribute(x, dst, plan=plan))).lower(x).compile()
    assert_holds(compiled(x), value, NamedSharding(dst.mesh, P(None, *DST)))
    assert compiled.memory_analysis().temp_size_in_bytes <= plan.temp_bytes


def test_loading_redist_inside_a_trace_costs_no_second_trace():
    code = """
import jax, redist
traces, mesh = [], jax.make_mesh((4, 2), ("x", "y"))
x = jax.device_put(jax.numpy.ones((8, 8)), jax.NamedSharding(mesh, jax.P("x", "y")))
step = jax.jit(lambda x: traces.append(1) or redist.redistribute(x, jax.P("y", "x")))
step(x), step(x)
print(len(traces))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"1"]


@pytest.mark.parametrize("callback", [io_callback, jax.pure_callback])
def test_a_callbacks_result_lies_on_one_device(callback):
    x, src, dst = problem("auto")

    def load(x):
        return x + redistribute(callback(lambda: VALUE, jax.typeof(VALUE)), src)

    assert_holds(jax.jit(load, out_shardings=dst)(x), 2 * VALUE, dst)


def test_the_budget_holds_forwards_and_backwards():
    _, src, dst = problem("auto")
    value = numbers(64, 128, 128)
    x, budget = jax.device_put(value, src), value.nbytes // 8 // 16

    def move(x):
        return redistribute(x, dst, max_temp_bytes=budget)

    backwards = (lambda x, y: jax.vjp(move, x)[1](y)[0], (x, jax.device_put(value, dst)), src)
    for fun, args, sharding in [(move, (x,), dst), backwards]:
        compiled = jax.jit(fun).lower(*args).compile()
        assert compiled.memory_analysis().temp_size_in_bytes <= budget
        assert_holds(compiled(*args), value, sharding)


def test_the_leaves_of_a_tree_share_the_budget():
    _, src, dst = problem("explicit")
    values = [numbers(64, 128, 128) + i for i in range(2)] + [VALUE]
    tree, budget = jax.device_put(values, src), 2**17
    compiled = jax.jit(lambda t: redistribute(t, dst, max_temp_bytes=budget)).lower(tree).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    for y, value in zip(compiled(tree), values, strict=True):
        assert_holds(y, value, dst)


@pytest.mark.parametrize(("shape", "given"), [((17, 6), False), ((3, 5), True)])
def test_uneven_intermediates_on_an_auto_mesh(shape, given):
    mesh, value, specs = grid(), numbers(*shape), [P(), P(("x", "y")), P("y", "x"), P()]

    def tour(x):
        for src, dst in itertools.pairwise(specs):
            x = redistribute(x, dst, src=src if given else None) * 2
        return x

    x = put(value, mesh, P())
    compiled = jax.jit(tour).lower(x).compile()
    assert_holds(compiled(x), 8 * value, NamedSharding(mesh, P()))
    assert all("redistribute" in c.op_name for c in hlo.collectives(compiled.as_text()))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("spec", [P("x", "y"), P(None, ("y", "x")), P()])
def test_partial_sums(wrap, spec):
    mesh = grid("explicit")
    x, value = partial_sums(mesh, P("y", None, unreduced={"x"}))
    assert_holds(wrap(lambda x: redistribute(x, spec))(x), value, NamedSharding(mesh, spec))


def test_partial_sums_are_scattered_and_may_stay_partial():
    mesh = grid("explicit")
    x, value = partial_sums(mesh, P("y", None, unreduced={"x"}))
    assert traffic(lambda x: redistribute(x, P("y", "x")), x) == 3 * 4 * 4 * 4
    for wrap in (jax.jit, lambda f: f):
        y = wrap(lambda x: redistribute(x, P(None, "y", unreduced={"x"})))(x)
        assert y.sharding.spec.unreduced == {"x"}
        np.testing.assert_array_equal(jax.reshard(y, NamedSharding(mesh, P())), value)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_gradients_through_unreduced_and_reduced_axes(wrap):
    mesh, a, b = grid("explicit"), numbers(8, 4) % 5, numbers(4, 16) % 7

    def summed(a, b):
        return redistribute(jnp.dot(a, b, out_sharding=P(unreduced={"x"})), P("x", "y"))

    def gathered(a, b):
        return jnp.dot(a, redistribute(b, P(reduced={"x"})))

    with jax.set_mesh(mesh):
        for product, spec in [(summed, P(None, "x")), (gathered, P("x"))]:
            slope = wrap(jax.grad(lambda a, b, f=product: (f(a, b) ** 2).sum() / 2, argnums=1))
            gradient = slope(put(a, mesh, spec), put(b, mesh, P("x")))
            assert_holds(gradient, a.T @ (a @ b), NamedSharding(mesh, P("x")))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("spec", [P("x"), P(reduced={"x"}), P(unreduced={"x"}, reduced={"y"})])
def test_an_array_may_have_unreduced_and_reduced_axes_at_once(wrap, spec):
    mesh = grid("explicit")
    x, value = partial_sums(mesh, P(unreduced={"x"}))
    with jax.set_mesh(mesh):
        x = wrap(lambda x: redistribute(x, P(unreduced={"x"}, reduced={"y"})))(x)
        y = wrap(lambda x: redistribute(x, spec))(x)
        assert (y.sharding.spec.unreduced, y.sharding.spec.reduced) == (
            spec.unreduced,
            spec.reduced,
        )
        assert_holds(redistribute(y, P()), value, NamedSharding(mesh, P()))


@pytest.mark.parametrize(("sizes", "names"), [((2, 4), "xy"), ((4, 2), "ab"), ((8,), "a")])
def test_an_abstract_mesh_may_rename_the_callers(sizes, names):
    x, src, _ = problem("explicit")
    renamed = AbstractMesh(sizes, tuple(names), axis_types=(AxisType.Explicit,) * len(sizes))

    def move(x):
        with jax.sharding.use_abstract_mesh(renamed):
            return redistribute(x, P(names[-1]))

    with jax.set_mesh(src.mesh):
        y = jax.jit(move)(x)
    assert_holds(y, VALUE, NamedSharding(grid("explicit", sizes, tuple(names)), P(names[-1])))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("manual", "xyz")
@pytest.mark.parametrize("options", [{}, {"strategy": "exchange", "max_temp_bytes": 8000}])
def test_inside_a_shard_map_on_the_axes_that_it_leaves_open(kind, manual, options):
    mesh = jax.make_mesh((2, 2, 2), ("x", "y", "z"), (kind,) * 3)
    a, b = (axis for axis in "xyz" if axis != manual)
    value = numbers(4, 32, 48)
    x, dst = put(value, mesh, P(manual, a, b)), NamedSharding(mesh, P(manual, None, (b, a)))

    @jax.shard_map(mesh=mesh, in_specs=P(manual), out_specs=P(manual), axis_names={manual})
    def move(block):
        src = P(None, a, b) if kind == AxisType.Auto else None
        return redistribute(block, P(None, None, (b, a)), src=src, **options)

    compiled = jax.jit(move, out_shardings=dst).lower(x).compile()
    assert_holds(compiled(x), value, dst)
    ours = ["redistribute" in c.op_name for c in hlo.collectives(compiled.as_text())]
    # JAX 0.10 gathers the Explicit axes at the edge of any such shard_map.
    assert any(ours) and (all(ours) or (kind, jax.__version_info__[1]) == (AxisType.Explicit, 10))
    with jax.set_mesh(mesh):
        slope = jax.jit(jax.grad(lambda x: (move(x) ** 2).sum() / 2), out_shardings=x.sharding)
        assert_holds(slope(x), value, x.sharding)


memories = pytest.mark.parametrize(
    ("kind", "kinds"),
    [
        ("auto", ("pinned_host", "device")),
        ("explicit", ("device", "pinned_host")),
        ("auto", ("pinned_host", "pinned_host")),
    ],
)


@memories
def test_on_a_cpu_host_memory_is_like_any_other(kind, kinds):
    src, dst = map(NamedSharding.with_memory_kind, problem(kind)[1:], kinds)
    value = noise((64, 128, 101 * 2), jnp.bfloat16)
    x, budget = jax.device_put(value, src), value.nbytes // 8 // 8
    compiled = jax.jit(lambda x: redistribute(x, dst, max_temp_bytes=budget)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget
    for y in (compiled(x), redistribute(x, dst, max_temp_bytes=budget)):
        assert y.sharding.memory_kind == kinds[1]
        assert_holds(y, value, dst)


@memories
@pytest.mark.parametrize("strategy", ["collectives", "exchange"])
def test_host_offload_goes_through_device_memory_in_chunks(monkeypatch, kind, kinds, strategy):
    """An accelerator's way, forced on the CPU."""
    src, dst = map(NamedSharding.with_memory_kind, problem(kind)[1:], kinds)
    value, budget, boxes = numbers(24, 20, 62), 20000, []
    x, put = jax.device_put(value, src), host_offload.put

    def watched(array, space):
        if jax.typeof(array).memory_space != space:
            boxes.append(array.size * array.dtype.itemsize)
        return put(array, space)

    def move(budget):
        options = {"src": src, "strategy": strategy, "max_temp_bytes": budget}
        return jax.jit(lambda x: redistribute(x, dst, **options), out_shardings=dst)

    monkeypatch.setattr(host_offload, "has_device_memory", lambda platform: True)
    monkeypatch.setattr(host_offload, "put", watched)
    assert_holds(move(budget)(x), value, dst)
    tile_bytes = value.nbytes // 8
    if kinds[1] == "pinned_host":
        boxes.remove(tile_bytes)  # the blank result
    assert 0 < max(boxes) <= budget // 2 < tile_bytes
    with pytest.raises(RedistError, match="through device memory; the least that can be met"):
        move(100)(x)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("call", [redistribute, estimate])
def test_the_least_budget_for_host_memory_is_met(monkeypatch, call, offloads):
    monkeypatch.setattr(host_offload, "has_device_memory", lambda platform: offloads)
    value, mesh = numbers(8 + 2 * offloads, 4), grid("auto", (2, 1), ids=[0, 1])  # not cached
    x, dst = put(value, mesh, P(None, "x")), NamedSharding(mesh, P(), memory_kind="pinned_host")
    with pytest.raises(RedistError, match="the least that can be met") as refusal:
        call(x, dst, max_temp_bytes=0)
    assert ("through device memory" in str(refusal.value)) == offloads
    result = call(x, dst, max_temp_bytes=(least := int(str(refusal.value).split()[-1])))
    if call is estimate:
        assert result.temp_bytes == least
    else:
        assert_holds(result, value, dst)


def exported(platform, sizes, src, dst, kind=AxisType.Explicit, **arguments):
    mesh = AbstractMesh(sizes, ("x", "y"), axis_types=(kind, kind))
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.float32, sharding=NamedSharding(mesh, src))
    fun = jax.jit(lambda x: redistribute(x, dst, src=src, **arguments))
    return jax.export.export(fun, platforms=platform.split())(x).mlir_module()


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_the_program_does_not_grow_as_devices_squared(platform, kind):
    small, large = (
        len(exported(platform, sizes, P("x", "y"), P(None, ("y", "x")), kind))
        for sizes in [(8, 8), (32, 32)]
    )
    assert large < 16 * small


@pytest.mark.parametrize("strategy", ["collectives", "exchange"])
@pytest.mark.parametrize(("src", "dst"), [(P("x"), P()), (P(), P("x"))])
def test_offsets_past_32_bits_are_wide_or_refused(src, dst, strategy):
    x = jax.ShapeDtypeStruct((2**32,), "int8", sharding=NamedSharding(grid("explicit"), src))
    options = {"strategy": strategy, "topology": "gpu"}

    def lowered():
        return jax.jit(lambda x: redistribute(x, dst, **options)).lower(x).as_text()

    if (strategy, dst) == ("collectives", P()):  # a gather has no offsets
        assert "dynamic" not in lowered()
        return
    with pytest.raises(RedistError, match="do not fit 32 bits; set jax_enable_x64"):
        lowered()
    with jax.enable_x64(True):
        large = re.findall(r"dense<[^>]*\d{10}[^>]*> : tensor<(?:\d+x)?(i\d+)>", lowered())
    assert set(large) == {"i64"}


def test_an_unknown_source_cannot_be_exported():
    x, _, dst = problem("auto")
    with pytest.raises(RedistError, match="to export the program, pass src="):
        jax.export.export(jax.jit(lambda x: redistribute(x, dst)))(x)


def test_the_preset_follows_the_platform():
    arguments = (4, 2), P(("x", "y")), P(None, ("x", "y"))
    # On CPU a tile of 8 MiB goes in cache-sized chunks; on a TPU, in one collective.
    assert "stablehlo.while" in exported("cpu", *arguments)
    assert "stablehlo.while" not in exported("tpu", *arguments)
    assert "stablehlo.while" in exported("tpu", *arguments, topology="cpu")
    assert "stablehlo.case" in exported("cpu tpu", *arguments)


def test_a_plan_is_lowered_for_devices_that_are_not_here():
    mesh = redist.Mesh({"x": 32, "y": 32})
    src, dst = (Layout(mesh, (4096, 4096), spec) for spec in (("x", "y"), ("y", "x")))
    plan = redist.plan(src, dst, "float32", topology="tpu")
    assert "collective_permute" in exported("tpu", (32, 32), P("x", "y"), dst, plan=plan)


def test_host_memory_is_lowered_with_its_transfers():
    _, src, dst = problem("explicit")
    x = jax.ShapeDtypeStruct(
        (64, 128, 128), jnp.float32, sharding=src.with_memory_kind("pinned_host")
    )
    fun = jax.jit(lambda x: redistribute(x, dst, max_temp_bytes=2**16))
    text = jax.export.export(fun, platforms=["tpu"])(x).mlir_module()
    assert "annotate_device_placement" in text[text.index("stablehlo.while") :]
