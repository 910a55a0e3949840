import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import z3
from brute_force import least_traffic
from hypothesis import given
from hypothesis import strategies as st

import redist
from benchmarks.problems import mesh_of, random_problems
from redist import Layout, Mesh, Plan, RedistError
from redist.backends import reference
from redist.synthesis import Options, planner, search, solver, synthesize
from redist.synthesis.problem import Problem
from redist.testing import assert_redistributes, problems
from redist.testing._strategies import SPLITS, problems_across
from redist.typesys import subaxes
from redist.typesys.errors import OverBudget
from tests.budget import examples

STRATEGIES = ("auto", "collectives", "exchange")


def plan(mesh, src, dst, dtype="float32", **options):
    mesh = Mesh(mesh)
    return redist.plan(Layout.parse(src, mesh), Layout.parse(dst, mesh), dtype, **options)


def kinds(found):
    return [step.kind for step in found.steps]


def check(found):
    assert_redistributes(
        lambda tiles, *_: reference.run(found, tiles), found.src, found.dst, dtype=found.dtype
    )
    assert (
        found.peak_tile_bytes
        == max(found.src.tile_size, found.dst.tile_size) * found.dtype.itemsize
    )
    assert found.traffic_bytes >= found.lower_bound_bytes


def test_slice_permute_gather():
    found = plan({"x": 2, "y": 3}, "f32[6@x]", "f32[6@y]", strategy="collectives")
    assert str(found) == (
        "f32[6@x] -> f32[6@y]  on x=2, y=3\n"
        "\n"
        "step          type          tile        receives\n"
        "source        f32[6@x]      3     12 B\n"
        "slice y       f32[6@(x,y)]  1      4 B       0 B\n"
        "permute       f32[6@(y,x)]  1      4 B       4 B\n"
        "all_gather x  f32[6@y]      2      8 B       4 B\n"
        "\n"
        "traffic      8 B a device, lower bound 8 B (1.00x)\n"
        "sent         8 B a device\n"
        "peak tile    12 B\n"
        f"temporaries  at most {found.temp_bytes / 1024:.2f} KiB\n"
        "optimal      yes: it meets the lower bound on bytes received"
    )


def test_a_transpose_that_needs_sub_axes():
    found = plan({"x": 4, "y": 6}, "[12@x, 12@y]", "[12@y, 12@x]", strategy="collectives")
    assert sorted(kinds(found)) == ["all_to_all", "all_to_all", "permute"]
    assert [step.after.tile_size for step in found.steps] == [6, 6, 6]
    assert found.traffic_bytes == 4 * (3 + 4 + 6)
    assert "Z3 refutes" in str(found)
    check(found)


def test_collectives_run_on_relabelled_groups_where_no_factor_is_minor():
    found = plan({"a": 2, "b": 3, "c": 3}, "[6@b, 6@a]", "[6@a, 6@b]", strategy="collectives")
    assert kinds(found).count("permute") == 1
    assert any(factor.base for step in found.steps for factor in step.subaxes)
    check(found)


@given(problems(max_devices=8), st.sampled_from(STRATEGIES))
def test_every_device_gets_the_box_that_jax_names(problem, strategy):
    src, dst = problem
    whole = np.arange(math.prod(src.shape)).reshape(src.shape)
    given, wanted = (
        {d.id: whole[box] for d, box in end.to_jax().devices_indices_map(end.shape).items()}
        for end in problem
    )
    result = reference.run(redist.plan(src, dst, whole.dtype, strategy=strategy), given)
    np.testing.assert_equal(result, wanted)


@examples(120)
@given(problems(max_devices=72))
def test_collectives_are_in_normal_form(problem):
    found = redist.plan(*problem, "float32", strategy="collectives")
    phase = {"slice": 0, "all_to_all": 1, "permute": 1, "all_gather": 2}
    assert kinds(found) == sorted(kinds(found), key=phase.get)
    assert kinds(found).count("permute") <= 1
    assert found.optimal
    check(found)


@examples(200)
@given(problems_across(splits=SPLITS, max_devices=12), st.sampled_from(STRATEGIES))
def test_uneven_tiles_sums_and_other_meshes(problem, strategy):
    found = redist.plan(*problem, "float32", strategy=strategy)
    check(found)
    if "all_reduce" in kinds(found):
        assert found.dst.free or not any(found.dst.dims)


@given(problems_across(splits=SPLITS, max_devices=12, unreduced=False))
def test_the_exchange_meets_the_bound_which_is_what_devices_lack(problem):
    src, dst = problem

    def lacks(device):
        lacking = np.ones(src.shape, bool)
        if device in src.mesh.devices:
            lacking[src.index(device)] = False
        return lacking[dst.index(device)].sum()

    found = redist.plan(src, dst, "float32", strategy="exchange")
    assert found.traffic_bytes == found.lower_bound_bytes == 4 * max(map(lacks, dst.mesh.devices))


@pytest.mark.parametrize("mesh", ["2x2", "2x3", "2x2x2", "4x2", "6x2", "4x3"])
def test_no_normal_form_plan_is_cheaper(mesh):
    sizes = (1, 2**9)  # the first leaves a dimension no room beyond what its two ends need
    for nbytes in sizes:
        for _, src, dst, _, _ in random_problems(mesh_of(mesh), 12, nbytes, ranks=(2, 3)):
            found = redist.plan(src, dst, "uint8", strategy="collectives")
            assert found.traffic_bytes <= least_traffic(src, dst), found


def test_z3_saves_a_permute_and_refutes_only_what_is_cheapest():
    best = plan({"x": 2, "y": 2}, "[4@x, 4@y, 4]", "[4, 4, 4@(y,x)]", strategy="collectives")
    assert kinds(best) == ["all_to_all"]
    best = plan({"x": 4, "y": 2}, "[8@x, 8@y, 8]", "[8, 8@x, 8@y]", strategy="collectives")
    assert kinds(best) == ["all_to_all", "all_to_all"]
    assert best.optimal and best.traffic_bytes > best.lower_bound_bytes

    cheap = search.search(Problem.of(best.src, best.dst), best.dtype, use_solver=False)
    worse = Plan(best.src, best.dst, best.dtype, cheap)
    assert "permute" in kinds(worse) and worse.traffic_bytes > best.traffic_bytes
    assert not worse.optimal and "not proved" in str(worse)


def test_z3_spends_no_traffic_on_an_accelerator_but_where_latency_rules():
    def extra(nbytes):
        for _, src, dst, dtype, _ in random_problems(mesh_of("4x4x4"), 25, nbytes, ranks=(2, 3)):
            least = redist.plan(src, dst, dtype, strategy="collectives").traffic_bytes
            yield synthesize(src, dst, dtype, Options(platform="gpu")).traffic_bytes > least

    assert not any(extra(2**36))
    assert any(extra(2**20))


@pytest.mark.parametrize("platform", ["gpu", "tpu", "mpi"])
@pytest.mark.parametrize("topology", [None, "cpu"])
def test_only_the_cpu_pays_for_unpacking_small_integers(platform, topology):
    src, dst = (Layout(Mesh({"x": 4}), (4096, 4096), spec) for spec in (["x"], [None, "x"]))
    budget = src.tile_size // 32
    found = synthesize(src, dst, "int4", Options("auto", budget, topology, platform))
    assert found.traffic_bytes == found.lower_bound_bytes
    with pytest.raises(RedistError, match="the least that can be met"):
        synthesize(src, dst, "int4", Options("auto", budget, topology, "cpu"))


@given(problems(max_devices=12, uneven=True, unreduced=True), st.sampled_from(["gpu", "mpi"]))
def test_no_platform_refuses_a_budget_that_plan_takes(problem, platform):
    least = 0
    try:
        redist.plan(*problem, "bf16", max_temp_bytes=0, topology=platform)
    except OverBudget as refusal:
        least = refusal.least
    check(synthesize(*problem, "bf16", Options("auto", least, platform, platform)))


def test_out_of_solver_budget_a_plan_is_valid_and_claims_no_proof(monkeypatch):
    monkeypatch.setattr(solver, "SEARCH_BUDGET", 1)
    monkeypatch.setattr(solver, "PROOF_BUDGET", 1)
    found = plan({"p": 4, "q": 6}, "[12@p, 12@q]", "[12@q, 12@p]", "int32", strategy="collectives")
    assert not found.optimal
    check(found)


@pytest.mark.parametrize(
    ("src", "dst", "steps", "elements"),
    [
        ("[64]{U:x}", "[64@x]", ["reduce_scatter"], 48),
        ("[64@y]{U:x}", "[64@(y,x)]", ["reduce_scatter"], 24),
        ("[64]{U:(x,y)}", "[64]", ["all_reduce"], 112),
        ("[]{U:x}", "[]", ["all_reduce"], 2),
        ("[64]{U:(x,y)}", "[64@x]{U:y}", ["reduce_scatter"], 48),
    ],
)
def test_sums(src, dst, steps, elements):
    found = plan({"x": 4, "y": 2}, src, dst, strategy="collectives")
    assert (kinds(found), found.traffic_bytes) == (steps, 4 * elements)
    check(found)


def test_padded_collectives_serve_an_uneven_vocabulary():
    found = plan({"x": 1024}, "[50257@x, 2048]", "[50257, 2048@x]")
    assert kinds(found) == ["all_to_all"]
    assert found.traffic_bytes == found.lower_bound_bytes


def test_auto_does_not_save_latency_at_thrice_the_traffic():
    problem = ({"a": 2, "b": 4}, "[40, 6@a]", "[40@(a,b), 6]")
    assert plan(*problem, strategy="collectives").traffic_bytes == 3 * plan(*problem).traffic_bytes


def test_equal_tiles_take_no_step():
    assert plan({"x": 2, "one": 1}, "[4@(x,one)]", "[4@x]").steps == ()
    src, dst = (Layout(Mesh({"x": 2}, ids), (4,)) for ids in ([0, 1], [1, 0]))
    assert redist.plan(src, dst, "float32").steps == ()


@given(problems(max_devices=8), st.sampled_from(STRATEGIES), st.sampled_from([2, 5, 16]))
def test_a_budget_is_kept_at_no_cost_in_traffic(problem, strategy, share):
    shape = [n * (2**18 if d == 0 else 3) for d, n in enumerate(problem[0].shape)]
    src, dst = (Layout(end.mesh, shape, end.spec) for end in problem)
    free = redist.plan(src, dst, "float32", strategy=strategy)
    budget = free.peak_tile_bytes // share
    tight = redist.plan(src, dst, "float32", strategy=strategy, max_temp_bytes=budget)
    assert tight.temp_bytes <= budget
    assert tight.traffic_bytes <= free.traffic_bytes
    assert free.temp_bytes <= 2 * free.peak_tile_bytes + 2**16


@pytest.mark.parametrize("preset", ["cpu", "gpu", "tpu", "mpi"])
def test_auto_takes_the_exchange_where_only_that_keeps_the_budget(preset):
    problem = ({"x": 8}, "[64@x, 1, 65536]", "[64, 1, 65536@x]", "bfloat16")
    assert plan(*problem, topology=preset, max_temp_bytes=2**16).temp_bytes <= 2**16


def test_a_budget_that_cannot_be_met_names_the_least_that_can():
    problem = ({"x": 4}, "[36@x, 28]", "[36, 28@x]")
    with pytest.raises(RedistError, match="max_temp_bytes=10 is too little") as refusal:
        plan(*problem, max_temp_bytes=10)
    least = int(str(refusal.value).split()[-1])
    found = plan(*problem, max_temp_bytes=least)
    assert found.temp_bytes == least
    check(found)
    with pytest.raises(RedistError):
        plan(*problem, max_temp_bytes=least - 1)


def test_a_plan_does_not_grow_with_the_devices():
    def size(n):
        found = plan(
            {"x": n, "y": n}, "[65536@x, 65536@y]", "[65536@(y,x), 65536]", strategy="collectives"
        )
        return len(found.to_json()) / len(subaxes.primes(n))

    assert size(256) < size(16)
    assert kinds(plan({"x": 999_983}, "[999983@x, 999983]", "[999983, 999983@x]")) == ["all_to_all"]


FINGERPRINT = """
import hashlib, redist
from benchmarks.problems import mesh_of, random_problems
problems = list(random_problems(mesh_of("4x6x2"), 20, 2**26))[::{order}]
plans = [redist.plan(*p[1:4], strategy=s) for p in problems for s in ("auto", "collectives")]
print(hashlib.sha256("".join(sorted(plan.to_json() for plan in plans)).encode()).hexdigest())
"""


def test_every_process_finds_the_same_plans_in_any_order():
    def fingerprint(seed, order):
        command = [sys.executable, "-c", FINGERPRINT.format(order=order)]
        return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed})

    assert fingerprint("1", 1) == fingerprint("2", -1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("smt.random_seed", 7), ("smt.arith.solver", 2), ("timeout", 1), ("proof", True)],
)
def test_a_users_settings_of_z3_change_no_plan(name, value):
    def plans():
        planner._ranked.cache_clear()
        work = random_problems(mesh_of("4x6x2"), 25, 2**30)
        return [redist.plan(*problem[1:4], topology="gpu") for problem in work]

    before = plans()
    z3.set_param(name, value)
    try:
        assert plans() == before
        assert z3.get_param(name) == str(value).lower()
    finally:
        z3.reset_params()


def test_threads_find_the_same_plans():
    def solve(problem):
        return redist.plan(*problem[1:4], strategy="collectives")

    work = list(random_problems(mesh_of("4x6"), 30, 2**20, seed=5))
    alone = list(map(solve, work))
    assert solve(work[0]) is alone[0]
    planner._ranked.cache_clear()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(solve, work)) == alone


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        ("f32", 32),
        ("bf16", 16),
        (jax.numpy.float8_e4m3fn, 8),
        ("int4", 4),
        (complex, 128),
        (">i2", 16),
    ],
)
def test_traffic_counts_the_width_of_the_dtype(dtype, bits):
    assert plan({"x": 2}, "[16@x]", "[16]", dtype).traffic_bytes == bits


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dst": "[8, 4]"}, r"src has shape \(8, 8\) and dst has shape \(8, 4\)"),
        ({"dst": "[8, 8]{U:x}", "dtype": bool}, "bool has no zero to add"),
        ({"src": "[8, 8]{U:x}", "dtype": bool}, "bool cannot be summed"),
        ({"dtype": None}, "dtype is required"),
        ({"dtype": "float31"}, "'float31' is not an element type"),
        ({"dtype": object}, "not a single element of a fixed size"),
        ({"stratgy": "auto"}, "unknown option 'stratgy'; the options are strategy"),
        ({"strategy": "fast"}, "strategy must be one of .* got 'fast'"),
        ({"topology": "ring"}, "topology must be .* got 'ring'"),
        ({"topology": redist.Topology({"z": (1, 0)})}, "topology names the axis 'z'"),
        ({"max_temp_bytes": -1}, "max_temp_bytes must be a number of bytes"),
        ({"max_temp_bytes": math.nan}, "max_temp_bytes must be a number of bytes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, cause):
    with pytest.raises(RedistError, match=cause):
        plan(**{"mesh": {"x": 2}, "src": "[8@x, 8]", "dst": "[8, 8@x]", **changes})


def test_the_reference_refuses_tiles_that_do_not_fit():
    found = plan({"x": 2}, "[4@x]", "[4]")
    good = np.zeros(2, "float32")
    with pytest.raises(RedistError, match=r"each of the devices \(0, 1\)"):
        reference.run(found, {0: good})
    with pytest.raises(RedistError, match=r"device 1 is float32 of shape \(3,\)"):
        reference.run(found, {0: good, 1: np.zeros(3, "float32")})


@pytest.mark.parametrize("budget", [None, 4000])
def test_the_reference_keeps_the_padding_of_a_record(budget):
    record = np.dtype([("tag", "u1"), ("value", "f8")], align=True)
    whole = np.random.default_rng(0).integers(1, 256, (16, 32, 16), "u1")
    found = plan({"x": 2}, "[16@x, 32]", "[16, 32@x]", record, max_temp_bytes=budget)
    tiles = {d: whole[found.src.index(d)].view(record)[..., 0] for d in range(2)}
    for device, tile in reference.run(found, tiles).items():
        assert tile.tobytes() == whole[found.dst.index(device)].tobytes()


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_every_layout_reaches_every_other_in_any_order_of_devices(order):
    here, there = Mesh({"a": 2, "b": 2}), Mesh({"a": 2, "b": 2}, order)
    specs = [(), ("a",), (None, "b"), ("b", "a"), (("b", "a"),), (None, ("a", "b"))]
    for old, new in itertools.product(specs, repeat=2):
        src, dst = Layout(here, (4, 4), old), Layout(there, (4, 4), new)
        found = redist.plan(src, dst, "float32", strategy="collectives")
        assert_redistributes(lambda tiles, *_, found=found: reference.run(found, tiles), src, dst)
