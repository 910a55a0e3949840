"""A mesh as the target."""

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P
from jax_helpers import assert_holds, grid, numbers, partial_sums, put

import redist
from redist import RedistError, redistribute

VALUE, SPECS = numbers(8, 16), [P("x", "y"), P(None, ("y", "x")), P()]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_each_leaf_keeps_its_spec_and_its_memory(kind):
    new = grid(kind, (1, 2), ids=[5, 2])
    tree = [put(VALUE, grid(kind), spec) for spec in SPECS]
    tree.append(put(VALUE, grid(kind), P("y"), memory_kind="pinned_host"))
    wanted = [NamedSharding(new, x.sharding.spec, memory_kind=x.sharding.memory_kind) for x in tree]
    for y, sharding in zip(redistribute(tree, new, donate=True), wanted, strict=True):
        assert y.sharding == sharding
        assert_holds(y, VALUE, sharding)


def test_a_whole_leaf_without_a_spec_is_replicated_unless_src_gives_one():
    new = grid("auto", (2, 2))
    moved = redistribute([VALUE, jnp.asarray(VALUE), 3, jax.random.key(0)], new)
    assert {y.sharding for y in moved} == {NamedSharding(new, P())}
    assert_holds(redistribute(VALUE, new, src=P("y")), VALUE, NamedSharding(new, P("y")))


def test_redists_mesh_and_partial_sums():
    x, value = partial_sums(grid("explicit"), P("y", unreduced={"x"}))
    y = redistribute(x, redist.Mesh({"x": 4, "y": 2}))
    assert y.sharding.spec.unreduced == {"x"}
    there = redist.Mesh({"y": 2}, [6, 1])
    y = redistribute(redistribute(y, P("y")), there)
    assert_holds(y, value, NamedSharding(grid("auto", (2,), ("y",), [6, 1]), P("y")))


@pytest.mark.parametrize(("kind", "src"), [("explicit", None), ("auto", P("x", "y"))])
def test_inside_jit_the_type_or_src_tells_the_spec(kind, src):
    new, x = grid(kind, (2, 4)), put(VALUE, grid(kind), P("x", "y"))
    src = src and NamedSharding(grid(kind), src)
    y = jax.jit(lambda x: redistribute(x, new, src=src))(x)
    assert_holds(y, VALUE, NamedSharding(new, P("x", "y")))


def test_a_missing_axis_and_a_hidden_spec_are_refused():
    x = put(VALUE, grid(), P("x", "y"))
    with pytest.raises(RedistError, match=r"^x\['w'\]: dst is a mesh.* no axis 'y' among {'x': 2}"):
        redistribute({"w": x}, grid("auto", (2,), ("x",)))
    with pytest.raises(RedistError, match="shows none on Auto axes inside jit; pass src"):
        jax.jit(lambda x: redistribute(x, grid("auto", (2, 4))))(x)
    with pytest.raises(RedistError, match="which the 3 tiles of x do not divide"):
        redistribute(x, grid("auto", (3, 2)))
    with pytest.raises(RedistError, match="x must be an array"):
        redistribute("name", grid())
