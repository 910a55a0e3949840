import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redist import Layout, Mesh, RedistError
from redist.testing import layouts
from redist.typesys import Partition, SubAxis, subaxes

MESH = Mesh({"x": 4, "y": 2})


@given(layouts(max_devices=8))
def test_boxes_are_those_of_jax(layout):
    for device, box in layout.to_jax().devices_indices_map(layout.shape).items():
        bounds = [part.indices(n)[:2] for part, n in zip(box, layout.shape, strict=True)]
        assert [(part.start, part.stop) for part in layout.index(device.id)] == bounds


@given(layouts(max_devices=8))
def test_layouts_survive_a_trip_through_jax(layout):
    assert Layout.from_jax(layout.to_jax(), layout.shape) == layout


@given(layouts(max_devices=48, uneven=True, unreduced=True))
def test_notation_round_trips(layout):
    assert Layout.parse(str(layout), layout.mesh) == layout
    assert eval(repr(layout)) == layout
    rebuilt = Layout(
        layout.mesh, layout.shape, layout.spec, unreduced=layout.unreduced, split=layout.split
    )
    assert rebuilt == layout


@pytest.mark.parametrize(
    "spec",
    [jax.P(), jax.P(None, ("y", "x")), jax.P("x", unreduced={"y"}), jax.P("x", reduced={"y"})],
)
def test_parse_reads_what_jax_prints(spec):
    sharding = jax.NamedSharding(jax.make_mesh((4, 2), ("x", "y")), spec)
    aval = jax.typeof(jax.ShapeDtypeStruct((8, 16), "bfloat16", sharding=sharding))
    for text in (str(aval), repr(aval), aval.str_short(short_dtypes=True)):
        assert Layout.parse(text, MESH) == Layout.from_jax(sharding, (8, 16))


@given(st.integers(0, 40), st.integers(1, 12))
def test_cuts_are_those_of_numpy(size, parts):
    pieces = np.array_split(np.arange(size), parts)
    cut = Partition.balanced(size, parts)
    assert cut.lengths() == tuple(map(len, pieces))
    assert Partition.listed(cut.lengths()) == cut


def test_uneven_tiles():
    mesh = Mesh({"x": 4})
    sizes = {
        "ceil": [2, 2, 2, 0],
        "balanced": [2, 2, 1, 1],
        ((0, 5, 0, 1),): [0, 5, 0, 1],
    }
    for split, expected in sizes.items():
        layout = Layout(mesh, (6,), ["x"], split=split)
        assert [layout.local_shape(device)[0] for device in range(4)] == expected
        assert layout.tile_shape == (max(expected),)
        assert layout.split == split


def test_sub_axes_are_parts_of_their_axis():
    layout = Layout.parse("[2@x:(1)2, 3@x:(2)3]", Mesh({"x": 6}))
    corners = [tuple(part.start for part in layout.index(device)) for device in range(6)]
    assert corners == list(itertools.product(range(2), range(3)))
    assert str(Layout.parse("[6@(x:(1)3, x:(3)2)]", Mesh({"x": 6}))) == "[6@x]"


@given(st.permutations([SubAxis(1, 2), SubAxis(2, 3), SubAxis(6, 5), SubAxis(30, 2)]), st.data())
def test_a_list_of_sub_axes_splits_anywhere(axes, data):
    number, everyone = subaxes.canonical(axes), np.arange(60)
    minor_size = data.draw(st.sampled_from([n for n in range(1, 61) if 60 % n == 0]))
    major, minor = subaxes.split(number, minor_size)
    high, low = np.divmod(subaxes.coordinate(number, everyone), minor_size)
    assert (subaxes.coordinate(major, everyone) == high).all()
    assert (subaxes.coordinate(minor, everyone) == low).all()
    assert (subaxes.position([(major, high), (minor, low)]) == everyone).all()
    assert subaxes.canonical(major + minor) == number


def test_a_mesh_takes_ids_as_people_have_them():
    expected = Mesh({"x": 2, "y": 2}, [0, 2, 1, 3])
    devices = np.array(jax.devices()[:4]).reshape(2, 2).T
    assert Mesh({"x": np.int64(2), "y": 2}, np.array([[0, 2], [1, 3]])) == expected
    assert Mesh(expected.shape, devices) == expected
    assert Mesh({"x": 2}, [0, 1]) == Mesh({"x": 2})
    assert Mesh({"y": 2, "x": 4}) != MESH


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Mesh({"x": 0}), "size of mesh axis 'x' must be an integer of at least 1, got 0"),
        (lambda: Mesh({"x": 2.5}), "got 2.5"),
        (lambda: Mesh((4, 2)), "must map axis names to sizes"),
        (lambda: Mesh({1: 2}), "named by a string, got 1"),
        (lambda: Mesh({"x": 2}, [0]), "has 2 places, but devices lists 1"),
        (lambda: Mesh({"x": 2}, [1, 1]), "device 1 2 times"),
        (lambda: Mesh({"x": 2**61 - 1}), "limit is 1,048,576"),
        (lambda: Mesh({"x": 2}, itertools.count()), "has 2 places, but devices lists"),
        (lambda: Layout({"x": 2}, (4,)), "mesh must be a redist.Mesh"),
        (lambda: Layout(MESH, 8, ["x"]), r"shape must be a sequence such as \(16, 8\), got 8"),
        (lambda: Layout(MESH, (-1,)), "dimension 0 of the shape"),
        (lambda: Layout(MESH, (1,) * 33), "the rank is 33"),
        (lambda: Layout(MESH, (2**40, 2**40)), "the number of elements"),
        (lambda: Layout(MESH, (8,), ["z"]), "unknown mesh axis 'z': the mesh has {'x': 4, 'y': 2}"),
        (lambda: Layout(MESH, (8, 8), ["x", ("y", "x")]), "'x' is used more than once"),
        (lambda: Layout(Mesh({"x": 1}), (8, 8), ["x", "x"]), "'x' is used more than once"),
        (lambda: Layout(MESH, (8,), ["x"], unreduced=["x"]), "'x' is used more than once"),
        (lambda: Layout(MESH, (8,), ["x", "y"]), "has 2 entries, but shape .8,. has rank 1"),
        (lambda: Layout(MESH, (8,), jax.P(jax.P.UNCONSTRAINED)), "entry 0 of the spec"),
        (lambda: Layout(MESH, (8,), ["x"], split="floor"), "unknown split 'floor'"),
        (lambda: Layout(MESH, (8,), ["y"], split=[(3, 4)]), "2 tile sizes that add up to 8"),
        (lambda: Layout(MESH, (8,), ["y"], split=(3, 5)), "one entry for each of 1 dimensions"),
        (lambda: Layout(MESH, (8,)).index(8), "device 8 is not in the mesh"),
        (lambda: Layout(MESH, (10,), ["x"], split="balanced").to_jax(), "only split='ceil'"),
        (lambda: Layout(Mesh({"x": 64}), ()).to_jax(), "but JAX has"),
        (lambda: Layout.parse("[8@x:(1)2, 8@x]", MESH), "overlap"),
        (lambda: Layout.from_jax(jax.P("x"), (8,)), "must be a NamedSharding"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, cause):
    with pytest.raises(RedistError, match=cause):
        build()


def test_a_large_mesh_is_not_listed():
    layout = Layout(Mesh({"x": 1024, "y": 1024}), (2**20, 3), [("y", "x")])
    assert layout.index(1025) == (slice(1025, 1026), slice(0, 3))
    assert math.prod(layout.tile_shape) == 3
    assert "devices" not in vars(layout.mesh)
