"""Plans for `via=`, run by the reference back end. tests/on_mpi/via.py runs them on MPI."""

import dataclasses
from collections import Counter, UserDict

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import redist
from benchmarks.conversions_catalogue import SMALL
from redist import CustomLayout, Layout, Mesh, RedistError
from redist._verify import meaning
from redist.backends import reference
from redist.typesys.errors import OverBudget
from tests.host_conversions import MESH, Case, lacking_bytes, random_case, real_cases

MESHES = Mesh({"x": 2, "y": 3, "z": 2}), Mesh({"a": 4, "b": 2}, range(6, 14))
REAL = dict(real_cases(SMALL, MESH))
LINE = Mesh({"x": 4})
ROWS, COLUMNS = Layout(LINE, (8, 12), ["x"]), Layout(LINE, (8, 12), [None, "x"])


def assert_exact(case, **options):
    plan = redist.plan(case.src, case.dst, [x.dtype for x in case.arrays], via=case.via, **options)
    for got, wanted in zip(reference.run(plan, case.given()), case.wanted(), strict=True):
        assert got.keys() == wanted.keys()
        for device, tile in got.items():
            np.testing.assert_array_equal(tile, wanted[device], strict=True)
    return plan


@pytest.mark.parametrize("name", REAL)
def test_a_real_conversion_is_exact_and_at_the_bound(name):
    case, received = REAL[name], Counter()
    for _, _, move in assert_exact(case, topology="mpi").parts:
        for step in move.plan.steps:
            sizes = (step.received() * step.dtype.itemsize).tolist()
            received.update(dict(zip(step.after.mesh.order, sizes, strict=True)))
    assert max(received.values(), default=0) == max(lacking_bytes(case).values())


@pytest.mark.parametrize("custom", [False, True], ids=["meshes", "custom"])
@pytest.mark.parametrize("first", range(0, 200, 10))
def test_random_chains_are_exact(first, custom):
    for seed in range(first, first + 10):
        assert_exact(random_case(seed, MESHES[: 1 + seed % 2], custom=custom), topology="mpi")


def test_excerpts_have_the_tiles_that_they_mean():
    cases = [random_case(seed, MESHES, custom=True) for seed in range(8)]
    plans = [redist.plan(case.src, case.dst, "f4", via=case.via) for case in cases]
    ends = {end for plan in plans for *_, m in plan.parts for end in (m.plan.src, m.plan.dst)}
    excerpts = [end for end in ends if isinstance(end, CustomLayout)]
    assert len(excerpts) > 20
    for end in excerpts:
        for ghosts, tiling in (True, end.held), (False, end.read):
            for position, device in enumerate(end.mesh.order):
                meant = meaning.elements(end, device, ghosts=ghosts)
                assert tuple(map(len, meant)) == end.local_shape(device)
                for side, pairs in zip(meant, tiling.region(position), strict=True):
                    listed = [map(meaning.indices, ([a], [b])) for a, b in pairs]
                    places = {i: n for index, at in listed for n, i in zip(index, at, strict=True)}
                    assert all(side[i] == n for i, n in places.items())
                    assert {*places.values()} == {*side} - {meaning.NONE}
                    assert not ghosts or len(places) == (side != meaning.NONE).sum()


def test_a_submatrix_of_a_block_cyclic_matrix_is_one_part():
    src = CustomLayout.block_cyclic((90, 70), (4, 8), (2, 3))
    dst = CustomLayout.block_cyclic((41, 53), 5, (3, 2), first=(1, 1), order="F")
    whole = np.arange(6300.0).reshape(90, 70)
    case = Case([whole], lambda x: [x[0][7:60, 13:54].T], [src], [dst])
    [part] = assert_exact(case).parts
    assert part.move.plan.traffic_bytes == max(lacking_bytes(case).values())


def test_a_reshape_that_shatters_a_custom_layout_is_refused():
    src, dst = CustomLayout.block_cyclic([10**12], 64, 4), Layout(LINE, (10**6, 10**6), ["x"])
    with pytest.raises(RedistError, match=r"via\(x\) cannot be moved: .* more than 1,024 pieces"):
        redist.plan(src, dst, "f4", via=lambda x: x.reshape(dst.shape).T)


def test_trees_may_be_given_by_prefixes():
    def via(x):
        return {"pair": (x["w"][1], x["w"][0] > 3), "none": None, "again": x["w"][1]}

    src, whole = {"w": [ROWS, ROWS], "dropped": COLUMNS}, np.arange(96).reshape(8, 12)
    plan = redist.plan(src, COLUMNS, {"w": "int64", "dropped": "bool"}, via=via)
    rows = {d: whole[ROWS.index(d)] for d in range(4)}
    unused = {d: np.zeros((8, 3), bool) for d in range(4)}
    got = reference.run(plan, {"w": [rows, {d: rows[d] << 40 for d in rows}], "dropped": unused})
    assert got["none"] is None and type(got["pair"]) is tuple
    assert (got["pair"][1][0] == (whole > 3)[:, :3]).all()
    assert (got["again"][3] == whole[:, 9:] << 40).all() and not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", ["float64", "complex128", "uint64"])
def test_arithmetic_keeps_64_bits(dtype):
    whole = (2**50 + np.arange(96).reshape(8, 12)).astype(dtype)
    assert_exact(Case([whole], lambda x: [x[0] * 3 + 1], [ROWS], [COLUMNS]))


@pytest.mark.filterwarnings("error")
def test_casts_neither_warn_nor_skip_a_step():
    whole = (np.arange(96).reshape(8, 12) + 0.3) * 1000
    plan = redist.plan(ROWS, COLUMNS, "f8", via=lambda x: x.astype("f2").astype("f8"))
    got = reference.run(plan, {d: whole[ROWS.index(d)] for d in range(4)})
    with np.errstate(over="ignore"):
        assert (got[1] == whole.astype("f2")[:, 3:6]).all() and np.isinf(got[1][-1]).all()


@pytest.mark.parametrize("shape", [(256, 512), (255, 509)], ids=["in chunks", "in halves"])
@pytest.mark.parametrize("scale", [False, True])
def test_a_conversion_meets_the_least_budget_that_a_refusal_names(shape, scale):
    def via(x):
        return [(x[0] * 2 if scale else x[0]).astype(ml_dtypes.bfloat16)]

    whole = np.random.default_rng(0).normal(size=shape).astype("f4")
    case = Case([whole], via, [Layout(LINE, shape, ["x"])], [Layout(LINE, shape, [None, "x"])])
    with pytest.raises(OverBudget, match="max_temp_bytes=0 is too little for via") as refusal:
        redist.plan(case.src, case.dst, "f4", via=via, max_temp_bytes=0)
    least = refusal.value.least
    assert redist.plan(case.src, case.dst, "f4", via=via, max_temp_bytes=least).temp_bytes == least
    plan = assert_exact(case, max_temp_bytes=whole.nbytes // 8)
    assert least < plan.temp_bytes <= whole.nbytes // 8 < assert_exact(case).temp_bytes
    assert (len(plan.parts) == 1) == (shape == (256, 512))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Weights:
    w: object


PARTIAL = Layout(LINE, (8, 12), unreduced=["x"])


@pytest.mark.parametrize(
    ("src", "dst", "dtype", "via", "message"),
    [
        (ROWS, COLUMNS, None, jnp.copy, "dtype is required"),
        (ROWS, COLUMNS, "f4", jnp.transpose, r"dst has shape \(8, 12\), but via\(x\) has .*12, 8"),
        (ROWS, [ROWS], "f4", lambda x: [x, x], r"length 1, but via\(x\) is a list with length 2"),
        (ROWS, [ROWS, None], "f4", lambda x: [x, x], r"dst\[1\] must be a redist.Layout"),
        ([ROWS], ROWS, ["f4"] * 2, sum, "dtype is a list with length 2, but src is a list"),
        ({"w": "x"}, ROWS, "f4", jnp.copy, r"src\['w'\] must be a redist.Layout .* got 'x'"),
        (PARTIAL, ROWS, "f4", jnp.copy, "src is .* via takes no unreduced layout"),
        (ROWS, PARTIAL, "f4", jnp.copy, "dst is .* via takes no unreduced layout"),
        (ROWS, ROWS, ">f4", jnp.copy, "x has dtype >f4, which JAX lacks"),
        (ROWS, ROWS, "i4,f4", jnp.copy, "which JAX lacks.* each field of a record"),
        (ROWS, ROWS, "f4", Weights, r"via\(x\) is a Weights, but off JAX a tree has only"),
        ({1: ROWS, "w": ROWS}, ROWS, "f4", len, "cannot take the tree of sources apart.* keys"),
        ([UserDict(w=ROWS)], ROWS, "f4", len, "has a UserDict, which JAX takes for a leaf"),
        (ROWS, ROWS, "f4", jnp.sort, "via cannot run sort"),
    ],
)
def test_refusals(src, dst, dtype, via, message):
    with pytest.raises(RedistError, match=message):
        redist.plan(src, dst, dtype, via=via)


def test_the_reference_names_a_wrong_tile():
    plan = redist.plan({"w": ROWS}, COLUMNS, "f4", via=lambda x: x["w"])
    with pytest.raises(RedistError, match=r"device 0 in tiles\['w'\] is float64"):
        reference.run(plan, {"w": {d: np.zeros((2, 12)) for d in range(4)}})
