"""`via=` on JAX. The oracles are NumPy, JAX's own gradients and the compiled program."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental.layout import Format, Layout

from benchmarks.conversions_catalogue import MEDIUM, SMALL, conversions
from benchmarks.conversions_random import conversion, spec
from redist import RedistError, estimate, redistribute
from redist._jax.via import eager, itinerary
from tests.jax_helpers import assert_holds, grid, noise, numbers, put, traffic

MESH = grid()
ROWS, COLUMNS = NamedSharding(MESH, P(("x", "y"))), NamedSharding(MESH, P(None, ("x", "y")))
# The meshes of the sources and of the results.
WAYS = {
    "eager": (MESH, MESH),
    "other order": (MESH, grid("auto", (2, 4), ids=[3, 1, 2, 0, 7, 5, 6, 4])),
    "other devices": (MESH, grid("auto", (3, 2), ids=range(2, 8))),
    "from NumPy": (MESH, MESH),
    "jit with src": (MESH, grid("auto", (2, 4))),
    "jit on meshes that do not nest": (grid("auto", (2, 3)), grid("auto", (3, 2))),
    "jit on Auto axes": (MESH, MESH),
    "jit on Explicit axes": (grid("explicit"), grid("explicit")),
}


def problem(way, seed):
    (values, via), random = conversion(seed), np.random.default_rng(seed)
    src, dst = (
        [NamedSharding(mesh, P(*spec(random, x.shape, mesh.shape))) for x in arrays]
        for mesh, arrays in zip(WAYS[way], (values, via(values)), strict=True)
    )
    given = src if "src" in way or "nest" in way else None
    x = values if way == "from NumPy" else jax.device_put(values, src)
    return values, via, x, src, dst, lambda x: redistribute(x, dst, src=given, via=via)


def assert_all_hold(results, expected, dst):
    for each in zip(results, expected, dst, strict=True):
        assert_holds(*each)


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("way", WAYS)
def test_random_chains_equal_numpy(way, number):
    values, via, x, _, dst, move = problem(way, 10 * list(WAYS).index(way) + number)
    assert_all_hold((jax.jit(move) if "jit" in way else move)(x), via(values), dst)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("way", ["eager", "other devices", "jit on Auto axes", "jit with src"])
def test_random_gradients_equal_jaxs_and_lie_as_their_sources(way, number):
    values, via, x, src, _, move = problem(way, 100 + 10 * list(WAYS).index(way) + number)
    weights = [numbers(*y.shape) % 3 for y in via(values)]

    def gradient(f, x):
        return jax.vjp(lambda x: [y.astype("float32") for y in f(x)], x)[1](weights)[0]

    ours = functools.partial(gradient, move)
    expected = jax.jit(functools.partial(gradient, via))(values)
    for g, e, lies in zip((jax.jit(ours) if "jit" in way else ours)(x), expected, src, strict=True):
        np.testing.assert_array_equal(g, e)
        assert not np.any(e) or g.sharding.is_equivalent_to(lies, g.ndim)


def catalogued(name, sizes, ids=None):
    via, sources, targets = conversions(sizes)[name]
    here, there = grid("auto", names=("a", "b")), grid("auto", names=("a", "b"), ids=ids)
    src = [NamedSharding(here, P(*entries)) for _, entries in sources]
    return via, [shape for shape, _ in sources], src, [NamedSharding(there, P(*e)) for e in targets]


@pytest.mark.parametrize("name", conversions(SMALL))
def test_ten_conversions_are_exact(name):
    via, shapes, src, dst = catalogued(name, SMALL)
    values = list(map(np.random.default_rng(0).standard_normal, shapes))
    values = [v.astype("float32") for v in values]
    x = jax.device_put(values, src)
    assert_all_hold(redistribute(x, dst, via=via), via(values), dst)
    assert_all_hold(jax.jit(lambda x: redistribute(x, dst, via=via))(x), via(values), dst)
    fewer = [NamedSharding(grid("auto", (2, 2), ("a", "b"), [6, 4, 5, 7]), d.spec) for d in dst]
    assert_all_hold(redistribute(x, fewer, via=via), via(values), fewer)


class Numbered(np.ndarray):
    """Element numbers, which casts and scales leave alone."""

    def astype(self, dtype):
        return self

    def __mul__(self, scale):
        return self


def lacking_bytes(via, shapes, src, dst, itemsize):
    """What the busiest device needs and does not hold, element by element."""
    starts = np.cumsum([1, *map(np.prod, shapes)])
    ids = [np.arange(a, b).reshape(s) for a, b, s in zip(starts, starts[1:], shapes, strict=False)]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("pad", "stack", "concatenate"):
            plain = getattr(np, name)
            patch.setattr(np, name, lambda *a, f=plain, **k: f(*a, **k).view(Numbered))
        made = via([each.view(Numbered) for each in ids])

    def held(arrays, shardings, device):
        found = np.zeros(starts[-1], bool)
        for array, sharding in zip(arrays, shardings, strict=True):
            found[np.asarray(array[sharding.devices_indices_map(array.shape)[device]])] = True
        return found[1:]

    return itemsize * max((held(made, dst, d) & ~held(ids, src, d)).sum() for d in jax.devices())


@pytest.mark.parametrize("name", conversions(MEDIUM))
def test_ten_conversions_meet_the_bound_within_their_memory(name):
    via, shapes, src, dst = catalogued(name, MEDIUM._replace(width=512))
    x = [jax.ShapeDtypeStruct(s, "float32", sharding=at) for s, at in zip(shapes, src, strict=True)]
    made = jax.eval_shape(via, [each.update(sharding=None) for each in x])
    bound = lacking_bytes(via, shapes, src, dst, made[0].dtype.itemsize)
    tile = max(sum(a.size * a.dtype.itemsize for a in end) for end in (x, made)) // 8
    for budget in (None, 3 * tile // 4 + 2**19):
        move = functools.partial(redistribute, dst=dst, src=src, via=via, max_temp_bytes=budget)
        assert bound <= traffic(move, x) <= 1.05 * bound
        memory = jax.jit(move).lower(x).compile().memory_analysis()
        assert memory.temp_size_in_bytes <= (budget or 2 * tile)
    assert estimate(x, dst, via=via).traffic_bytes == bound


@pytest.mark.parametrize("join", [jnp.stack, jnp.concatenate])
def test_copies_in_one_result_travel_once(join):
    x, dst = jax.device_put(numbers(8, 64), ROWS), NamedSharding(MESH, P())

    def move(x):
        return redistribute(x, dst, src=ROWS, via=lambda x: join([x, x, x]))

    assert traffic(move, x) == 7 * 64 * 4
    assert_holds(move(x), np.asarray(join([numbers(8, 64)] * 3)), dst)


def least_budget(call):
    with pytest.raises(RedistError, match="max_temp_bytes=1 is too little") as refusal:
        call(1)
    return int(str(refusal.value).split()[-1])


def padded_and_repeated(x):
    xp = x.__array_namespace__()
    return [xp.pad(x.T, [(3, 5), (0, 0)], constant_values=7), xp.repeat(x[:, ::4], 16, axis=1), x]


@pytest.mark.parametrize("way", ["eager", "other devices", "from NumPy", "jit"])
def test_the_least_budget_is_met(way):
    value = numbers(64, 128)
    dst = NamedSharding(grid("auto", (2, 2)), P("x", "y")) if way == "other devices" else COLUMNS
    x = value if way == "from NumPy" else jax.device_put(value, ROWS)

    def move(budget, x=x):
        return redistribute(x, dst, src=ROWS, via=padded_and_repeated, max_temp_bytes=budget)

    def call(budget):
        return jax.jit(move, static_argnums=0)(budget, x) if way == "jit" else move(budget)

    budget = least_budget(call) * (1 if way == "jit" else 2)
    assert_all_hold(call(budget), padded_and_repeated(value), [dst] * 3)
    if way == "jit":
        program = jax.jit(move, static_argnums=0).lower(budget, x).compile()
        assert program.memory_analysis().temp_size_in_bytes <= budget


def test_the_gradient_of_a_scaled_repeat_keeps_the_budget():
    x, budget = jax.device_put(numbers(512, 256) % 7, ROWS), 2**16

    def move(x):
        via = lambda x: (jnp.repeat(x.T, 8, axis=0) * 2 + 1).astype("float16")  # noqa: E731
        return redistribute(x, ROWS, src=ROWS, via=via, max_temp_bytes=budget)

    back = jax.jit(lambda x, g: jax.vjp(move, x)[1](g)[0])
    g = jax.device_put(numbers(2048, 512, dtype="int32") % 5, ROWS).astype("float16")
    expected = 2 * np.asarray(g, "float32").reshape(256, 8, 512).sum(1).T
    assert_holds(back(x, g), expected, ROWS)
    assert back.lower(x, g).compile().memory_analysis().temp_size_in_bytes <= budget


def test_the_gradient_of_a_flip_keeps_the_budget():
    src, dst = NamedSharding(MESH, P("y", "x")), NamedSharding(MESH, P(("y", "x")))
    x, budget = jax.ShapeDtypeStruct((96, 48, 48), "float32", sharding=src), 27 * 1024

    def move(x):
        via = lambda x: x[:, ::-1].mT.ravel()  # noqa: E731
        return redistribute(x, dst, src=src, via=via, max_temp_bytes=budget)

    g = jax.ShapeDtypeStruct((x.size,), "float32", sharding=dst)
    back = jax.jit(lambda x, g: jax.vjp(move, x)[1](g)[0]).lower(x, g).compile()
    assert back.memory_analysis().temp_size_in_bytes <= budget


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4", "bool", "complex64"])
@pytest.mark.parametrize("dst", [COLUMNS, NamedSharding(grid("auto", (2, 2)), P("x", "y"))])
def test_every_bit_arrives_also_in_old_arrays(dtype, dst):
    def via(x):
        return x.__array_namespace__().concatenate([x[::-1], x[:, :8]], axis=1).T

    value = noise((16, 16), dtype)
    old = jax.device_put(noise((16, 24), dtype).reshape(24, 16), dst)
    y = redistribute(jax.device_put(value, ROWS), dst, via=via, out=old)
    assert_holds(y, via(value), dst)
    assert old.is_deleted()


@pytest.mark.optimized
@pytest.mark.parametrize("dst", [ROWS, COLUMNS])
def test_each_stage_rounds(dst):
    def via(x):
        narrow = x.astype(jnp.bfloat16)
        return [narrow.astype("float32")[:, ::-1], narrow * narrow + narrow]

    value = np.random.default_rng(0).standard_normal((16, 16), np.float32)
    assert_all_hold(redistribute(jax.device_put(value, ROWS), dst, via=via), via(value), [dst] * 2)


@pytest.mark.parametrize(("old", "new"), [("float32", "int8"), ("int8", "float32")])
def test_arithmetic_runs_where_fewer_bytes_travel(old, new):
    def move(x):
        return redistribute(x, ROWS, src=ROWS, via=lambda x: (x.T * 2.0).astype(new))

    x = jax.device_put(numbers(64, 64, dtype=old) % 50, ROWS)
    assert traffic(move, x) == 7 * 64
    assert_holds(move(x), (np.asarray(x).T * 2).astype(new), ROWS)


@pytest.mark.parametrize("how", [lambda f: f, jax.jit])
def test_other_arithmetic_has_jaxs_derivatives_even_beside_elements_without_one(how):
    def via(x):
        return jnp.pad(jnp.sqrt(x[8:]).T, [(0, 0), (0, 8)])

    def loss(f):
        return lambda x: (f(x) ** 3).sum()

    value = numbers(16, 8) - 60
    x, move = jax.device_put(value, ROWS), lambda x: redistribute(x, COLUMNS, via=via)
    for derivative in (jax.grad, lambda f: jax.grad(lambda x: jax.grad(f)(x)[9:].sum())):
        expected = derivative(loss(via))(value)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(how(derivative(loss(move)))(x), expected, rtol=1e-5)


def test_vmap_and_scan():
    def move(x, y):
        return redistribute((x, y), ROWS, via=lambda t: jnp.concatenate([t[0].T, t[1]]))

    xs, y = numbers(3, 8, 16), -numbers(8, 8)
    expected = np.stack([np.concatenate([x.T, y]) for x in xs])
    given = put(xs, MESH, P(None, "x")), put(y, MESH, P("y"))
    batched = jax.vmap(move, (0, None))
    scanned = jax.jit(lambda xs, y: jax.lax.map(lambda x: move(x, y), xs))
    for f in (batched, jax.jit(batched), scanned):
        np.testing.assert_array_equal(f(*given), expected)


def test_uneven_tiles_inside_jit():
    def cropped(x):
        return redistribute(x[:13], COLUMNS, src=ROWS, via=lambda x: jnp.roll(x, 5, 0)[:, 1:])

    result = jax.jit(cropped)(jax.device_put(numbers(16, 12), ROWS))
    np.testing.assert_array_equal(result, np.roll(numbers(13, 12), 5, 0)[:, 1:])


@pytest.mark.parametrize("way", ["eager", "from NumPy", "jit"])
def test_indices_of_a_whole_array_may_exceed_32_bits(way):
    """No page of zeros is touched, and all devices share one tile."""
    memory = np.zeros(2**32 + 64, "int8")
    x = memory[-memory.ctypes.data % 64 :][: 2**32]
    tile, start = x[5 * 2**29 :][: 2**29], 5 * 2**29 + 8
    tile[8:24] = expected = np.arange(1, 17, dtype="int8")
    if way != "from NumPy":
        tiles = [jax.device_put(tile, device) for device in jax.devices()]
        x = jax.make_array_from_single_device_arrays(x.shape, ROWS, tiles)

    def move(x):
        return redistribute(
            x, ROWS, src=ROWS, via=lambda x: jax.lax.slice(x, [start], [start + 16])
        )

    assert_holds((jax.jit(move) if way == "jit" else move)(x), expected, ROWS)


def test_leaves_may_be_renamed_dropped_repeated_or_left_alone():
    w, key = jax.device_put(numbers(8, 8), ROWS), jax.random.key(1)
    x = {
        "w": w,
        "key": key,
        "dropped": w + 1,
        "name": "run 7",
        "same": w + 2,
        "empty": numbers(0, 8),
    }

    def via(t):
        assert t["name"] == "run 7"
        return {
            "a": t["w"],
            "b": t["w"].T,
            "k": t["key"],
            "s": t["same"],
            "e": t["empty"].T,
            "c": jnp.ones(8),
            "n": t["name"],
        }

    dst = {
        "a": grid("auto", (2, 2)),
        "b": P("y"),
        "k": P(),
        "s": None,
        "e": ROWS,
        "c": ROWS,
        "n": None,
    }
    y = redistribute(x, dst | {"k": NamedSharding(MESH, P())}, via=via, donate=True)
    assert_holds(y["a"], numbers(8, 8), NamedSharding(dst["a"], ROWS.spec))
    assert_holds(y["b"], numbers(8, 8).T, NamedSharding(MESH, P("y")))
    assert_holds(y["c"], np.ones(8, "float32"), ROWS)
    assert y["k"] == jax.random.key(1) and y["s"] is x["same"] and y["e"].shape == (8, 0)
    assert y["n"] == "run 7"
    assert w.is_deleted() and not x["dropped"].is_deleted() and not x["same"].is_deleted()


def test_an_array_as_dst_gives_its_dtype_and_its_device_layout():
    by_columns = Format(Layout((1, 0)), COLUMNS)
    like = jax.device_put(np.zeros((16, 16), jnp.bfloat16), by_columns)
    via = lambda x: jnp.pad(x, [(0, 8), (0, 0)], constant_values=0.1)  # noqa: E731
    y = redistribute(jax.device_put(numbers(8, 16), ROWS), like, via=via)
    assert_holds(y, np.asarray(via(numbers(8, 16))).astype(jnp.bfloat16), COLUMNS)
    assert y.format.layout.major_to_minor == (1, 0)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")
def test_dtypes_are_those_that_f_gives():
    weak, narrow = jnp.full((8, 8), 1.001), jnp.ones((8, 8), jnp.bfloat16)
    x = jax.device_put([weak, narrow], ROWS)
    assert_holds(redistribute(x, ROWS, via=jnp.concatenate), np.asarray(jnp.concatenate(x)), ROWS)
    with jax.enable_x64():
        wide = jax.device_put(numbers(8, 8, dtype="int64") + 2**40, ROWS)
        assert_holds(redistribute(wide, ROWS, via=jnp.transpose), np.asarray(wide).T, ROWS)
    with pytest.raises(RedistError, match="an array of int64; set jax_enable_x64"):
        redistribute(wide, ROWS, via=jnp.transpose)


def test_take_of_one_index_and_a_cast_pad_under_a_transfer_guard():
    def via(x):
        return jnp.pad(jnp.take(x, -2, axis=1), 2, constant_values=0.1).astype(jnp.bfloat16)

    x = jax.device_put(numbers(8, 3, 4), ROWS)
    with jax.transfer_guard("disallow"):
        y = redistribute(x, COLUMNS, via=via)
    assert_holds(y, np.asarray(via(numbers(8, 3, 4))), COLUMNS)
    with pytest.raises(RedistError, match="index 3 lies outside a dimension of 3"):
        redistribute(x, COLUMNS, via=lambda x: jnp.take(x, 3, axis=1))


def test_a_reshape_that_would_compile_for_minutes_is_refused():
    x = jax.device_put(np.zeros((1000, 1024), "int8"), COLUMNS)
    with pytest.raises(RedistError, match=r"more than 256 pieces.* redist.jit"):
        redistribute(x, COLUMNS, via=lambda x: x.reshape(1024, 1000))


def test_a_function_sees_its_variables_as_they_are_now():
    x, chosen = put(numbers(2, 8, 8), MESH, P(None, "x")), {}

    def layer(x):
        return x[chosen["layer"]]

    for chosen["layer"] in range(2):
        assert_holds(redistribute(x, ROWS, via=layer), numbers(2, 8, 8)[chosen["layer"]], ROWS)


def unstacked(t):
    return {name: [layer.T for layer in stack] for name, stack in t.items()}


def stacks(layers=2):
    return {
        "a": put(numbers(layers, 8, 16), MESH, P(None, "x")),
        "b": put(numbers(layers, 8, 8), MESH, P(None, "y")),
    }


def test_a_failure_leaves_each_source_or_all_its_results(monkeypatch):
    x, runs = stacks(), []
    monkeypatch.setattr(itinerary, "_SMALL_BYTES", 0)

    def failing(legs, real=eager._runner):
        def run(*arguments):
            runs.append([x[name].is_deleted() for name in "ab"])
            if len(runs) == 4:
                raise MemoryError("no room")
            return real(legs)(*arguments)

        return run

    monkeypatch.setattr(eager, "_runner", failing)
    eager._prepare.cache_clear()
    with pytest.raises(MemoryError, match="a pair of trees") as failure:
        redistribute(x, COLUMNS, via=unstacked, donate=True)
    eager._prepare.cache_clear()
    sources, results = failure.value.partial
    assert runs == [[False, False]] * 2 + [[True, False]] * 2
    assert sources["a"] is None and sources["b"] is x["b"] and results["b"][1] is None
    assert_all_hold(results["a"], numbers(2, 8, 16).mT, [COLUMNS] * 2)
    assert_holds(results["b"][0], numbers(8, 8).T, COLUMNS)


@pytest.mark.parametrize("dst", [COLUMNS, NamedSharding(grid("auto", (2, 2)), P("x", "y"))])
def test_more_layers_need_no_more_programs(dst, caplog):
    def compilations(via, x):
        caplog.clear()
        with jax.log_compiles():
            redistribute(x, dst, via=via)
        return caplog.text.count("Compiling ")

    few, many = stacks(2), stacks(12)
    assert 0 < compilations(unstacked, many) <= compilations(unstacked, few) <= 2


def test_what_is_no_move_is_refused_with_its_line_and_nothing_is_deleted():
    x = stacks()
    message = rf"via cannot run reduce_sum, at .*via.py:{inspect.currentframe().f_lineno + 2}:"
    with pytest.raises(RedistError, match=message):
        redistribute(x, ROWS, via=lambda t: [t["a"][0], t["b"].sum(0)], donate=True)
    assert not any(leaf.is_deleted() for leaf in x.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dst": {"a": ROWS}}, r"via\(x\)\['b'\] has no entry in dst"),
        ({"dst": None}, r"via\(x\)\['a'\]\[0\]: via changes it, so dst must say"),
        ({"dst": MESH}, "dst must say how it lies"),
        ({"dst": jax.ShapeDtypeStruct((8, 16), "f4", sharding=ROWS)}, r"but via gives \(16, 8\)"),
        ({"dst": NamedSharding(grid("auto", (3,), ("z",)), P("z"))}, "do not divide"),
        ({"dst": ROWS.with_memory_kind("pinned_host")}, "pinned_host memory"),
        ({"src": ROWS.update(spec=P())}, r"x\['a'\]: src is"),
        ({"out": {"a": [], "b": []}}, r"out does not match via\(x\)"),
        ({"via": lambda t: t["c"]}, "via failed .* KeyError"),
        ({"via": "T"}, "via must be a function"),
        ({"strategy": "direct"}, "excludes via"),
        ({"plan": 1}, "leave out plan"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(RedistError, match=message):
        redistribute(stacks(), **{"dst": COLUMNS, "via": unstacked} | changes)
