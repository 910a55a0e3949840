"""Bad input to `redistribute` on JAX is refused by name, eagerly and inside `jit` alike."""

import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, NamedSharding
from jax_helpers import grid, numbers, put

import redist
from redist import Layout, RedistError, redistribute

MESH = redist.Mesh({"x": 4, "y": 2})


def plan(src="[8@x, 6]", dst="[8@y, 6]", dtype="float32"):
    return redist.plan(Layout.parse(src, MESH), Layout.parse(dst, MESH), dtype)


CASES = {
    "unknown mesh axis 'z'": (P("z"), {}),
    "mesh axis 'x' is used more than once": (P("x", "x"), {}),
    "has 3 entries, but shape (8, 6) has rank 2": (P(None, None, "x"), {}),
    "dimension 1 has size 6, which the 4 tiles of x do not divide": (P(None, "x"), {}),
    "UNCONSTRAINED names no layout": (P(P.UNCONSTRAINED), {}),
    "dst must be a NamedSharding, a PartitionSpec, a redist.Layout, a JAX array, a Shape": (
        "x",
        {},
    ),
    "x is one array, but dst is the tuple ('x', None)": (("x", None), {}),
    "it has shape (8, 8), but x has shape (8, 6)": (Layout(MESH, (8, 8)), {}),
    "it has only split='ceil'": (Layout(MESH, (8, 6), ["y"], split=[(3, 5), "ceil"]), {}),
    "the mesh names devices [8, 9]": (Layout(redist.Mesh({"x": 10}), (8, 6)), {}),
    "leave out src": (P(), {"src": P("y")}),
    "unknown option 'stratgy'": (P(), {"stratgy": "auto"}),
    "the least that can be met is": (P("y"), {"max_temp_bytes": 1}),
    "donate must be True or False, got 'yes'": (P(), {"donate": "yes"}),
    "plan must be a redist.Plan": (P("y"), {"plan": "plan.json"}),
    "excludes the options": (P("y"), {"plan": plan(), "strategy": "auto"}),
    "plan is for int32, but x is float32": (P("y"), {"plan": plan(dtype="int32")}),
    "has dst [8@y, 6] on x=4, y=2, but here dst is [8, 6@y]": (P(None, "y"), {"plan": plan()}),
    "8@x,": (P("y"), {"plan": plan("[8, 6@y]")}),
}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("message", CASES)
def test_bad_arguments(message, wrap):
    (dst, arguments), x = CASES[message], put(numbers(8, 6), grid("explicit"), P("x"))
    with pytest.raises(RedistError, match=re.escape(message)):
        wrap(lambda x: redistribute(x, dst, **arguments))(x)


@pytest.mark.parametrize(
    ("dst", "message"),
    [
        ({"a": {"w": P()}}, "x['b'] has no entry in dst"),
        ({"a": {"w": P(), "v": P()}, "b": None}, "dst['a']['v'] has no counterpart in x"),
        ({"a": None, "b": [P()]}, "x['b'][1] has no entry in dst"),
        (
            {"a": None, "b": (P(), P())},
            "x['b'] is PyTreeDef([*, *]), but dst['b'] is PyTreeDef((*, *))",
        ),
        ({"a": {"w": [P()]}, "b": None}, "x['a']['w'] is one array"),
        ({"a": None, "b": P()}, "x['b'][1]: x must be an array, got 'text'"),
    ],
)
def test_trees_that_do_not_match(dst, message):
    x = put(numbers(8), grid(), P("x"))
    with pytest.raises(RedistError, match=re.escape(message)):
        redistribute({"a": {"w": x}, "b": [x, "text"]}, dst)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_least_budget_named_is_that_of_the_whole_tree(wrap):
    tree = [put(numbers(64, 64), grid("explicit"), spec) for spec in (P("y"), P("x", "y"), P("x"))]

    def move(budget):
        return wrap(lambda t: redistribute(t, P(None, ("x", "y")), max_temp_bytes=budget))(tree)

    with pytest.raises(RedistError, match="max_temp_bytes=10 is too little") as refusal:
        move(10)
    least = int(str(refusal.value).split()[-1])
    with pytest.raises(RedistError, match=f"the least that can be met is {least}"):
        move(least - 1)
    np.testing.assert_array_equal(move(least), [numbers(64, 64)] * 3)


def test_a_deleted_array_even_when_the_call_is_cached():
    x = put(numbers(8), grid(), P("x"))
    for tree, name in [(x + 0, "x, of type"), ({"w": x + 0}, r"x\['w'\]: x, of type")]:
        redistribute(tree, P("y"), donate=True)
        with pytest.raises(RedistError, match=f"^{name} float32.8., has been deleted"):
            redistribute(tree, P("y"))


def test_what_has_no_mesh_or_no_devices():
    with pytest.raises(RedistError, match="a PartitionSpec needs a mesh"):
        redistribute(numbers(8), P("x"))
    with pytest.raises(RedistError, match="its mesh is abstract"):
        redistribute(numbers(8), NamedSharding(AbstractMesh((8,), ("z",)), P("z")))
    with pytest.raises(RedistError, match="JAX cannot hold x"):
        redistribute(np.array(["a"]), NamedSharding(grid(), P()))


def test_an_uneven_array_on_an_auto_mesh():
    with pytest.raises(RedistError, match="only inside jit, on Auto axes; pad it to 8"):
        redistribute(put(numbers(6), grid(), P()), P("x"))


def test_a_spec_may_not_reach_into_a_keys_data():
    keys = put(jax.random.split(jax.random.key(0), 8), grid(), P("x"))
    with pytest.raises(RedistError, match=r"shape \(8,\) has rank 1"):
        redistribute(keys, P("x", "y"))


@pytest.mark.parametrize(
    ("kind", "dst", "message"),
    [
        (
            "explicit",
            P("x"),
            r"inside a shard_map over \('x',\), so dst can only use the other axes",
        ),
        ("explicit", jax.NamedSharding(grid("explicit", (8,), ("z",)), P("z")), "the other axes"),
        ("auto", P(None, "y"), "inside a shard_map, pass src="),
    ],
)
def test_inside_a_shard_map(kind, dst, message):
    mesh = grid(kind)
    move = jax.shard_map(
        lambda x: redistribute(x, dst),
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P("x"),
        axis_names={"x"},
    )
    with pytest.raises(RedistError, match=message):
        jax.jit(move)(put(numbers(32, 8), mesh, P("x")))


def test_inside_a_shard_map_over_all_axes():
    mesh, spec = grid("explicit"), P(("x", "y"))
    move = jax.shard_map(lambda x: redistribute(x, P()), mesh=mesh, in_specs=spec, out_specs=spec)
    with pytest.raises(RedistError, match="redistribute the whole array, outside it"):
        jax.jit(move)(put(numbers(32, 8), mesh, spec))
