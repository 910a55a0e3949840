"""The race, on made-up samples, and `redist.tune` on JAX. tests/on_mpi/tuning.py has MPI's side."""

import io
import sys
from collections import Counter

import jax
import numpy as np
import pytest

import redist
from redist import Layout, Mesh, Plan, RedistError
from redist._tune import open_testbed, progress, race
from tests.mpirun import mpirun


def noisy(times, seed, calls, noise=0.1):
    """Samples around `times`, of which one in twenty is disturbed badly."""
    rng = np.random.default_rng(seed)

    def sample(index):
        calls[index] += 1
        return times[index] * rng.lognormal(0, noise) * (3 if rng.random() < 0.05 else 1)

    return sample


def test_the_race_finds_a_near_best_in_a_fraction_of_the_samples():
    near, spent = 0, Counter()
    for seed in range(200):
        times = np.random.default_rng(seed).lognormal(0, 0.4, 12)
        near += times[race.race(12, noisy(times, seed, spent))] <= 1.1 * times.min()
    assert near >= 190
    assert spent.total() <= 200 * 12 * race.MAX_ROUNDS / 4


def test_a_poor_candidate_is_timed_once_and_close_ones_more():
    calls = Counter()
    assert race.race(4, lambda index: calls.update([index]) or [5.0, 1.0, 1.1, 9.0][index]) == 1
    assert calls[0] == calls[3] == 1 and min(calls[1], calls[2]) > 1


def test_a_lucky_first_sample_does_not_win():
    samples = [iter([0.3] + [2.0] * 99), iter([1.0] * 100)]
    assert race.race(2, lambda index: next(samples[index])) == 1


def test_a_slow_first_sample_does_not_lose():
    samples = [iter([1.3] * 100), iter([1.6] + [1.0] * 99)]
    assert race.race(2, lambda index: next(samples[index])) == 1


def test_a_tie_goes_to_the_cost_models_choice_and_ends():
    assert race.race(3, lambda index: 0.0) == 0


def test_a_lone_candidate_is_not_timed():
    assert race.race(1, lambda index: pytest.fail("timed")) == 0


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "shown"), [(Terminal, True), (io.StringIO, True), (Terminal, False)]
)
def test_progress_is_for_the_leaders_terminal_only(monkeypatch, stream, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with progress.progress(shown=shown) as report:
        race.race(2, [0.002, 0.05].__getitem__, report)
    text = sys.stderr.getvalue()
    if stream is Terminal and shown:
        assert "2/2 timed; 1 promising, 0 uncertain, 1 poor; best 2 ms" in text
        assert text.endswith("\r\x1b[K")
    else:
        assert text == ""


MESH = Mesh({"x": 2, "y": 2})
SRC, DST = Layout(MESH, (64, 128), ("x", "y")), Layout(MESH, (64, 128), (None, ("y", "x")))


def test_the_winner_can_be_saved_and_run_but_not_on_other_layouts():
    best = Plan.from_json(redist.tune(SRC, DST, dtype="int32").to_json())
    whole = np.arange(64 * 128, dtype="int32").reshape(64, 128)
    x = jax.device_put(whole, SRC.to_jax())
    for shard in redist.redistribute(x, DST, plan=best).addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[DST.index(shard.device)])
    with pytest.raises(RedistError, match="make a plan for these layouts"):
        redist.redistribute(x, Layout(MESH, (64, 128), ("y",)), plan=best)


def test_candidates_vary_the_plan_and_the_chunk_within_the_budget():
    src, dst = (Layout(MESH, (2048, 2048), side.spec) for side in (SRC, DST))
    with open_testbed(src, dst, "float32", None, {"max_temp_bytes": 2**21}) as testbed:
        plans = testbed.plans
    assert plans[0] == redist.plan(src, dst, "float32", max_temp_bytes=2**21)
    assert len(plans) > len({plan.steps for plan in plans}) > 1
    assert all(plan.temp_bytes <= 2**21 for plan in plans)


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (Layout(MESH, (5, 7), ("x", "y")), Layout(MESH, (5, 7), ("y",))),
        (Layout(MESH, (), unreduced=["x"]), Layout(MESH, ())),
        (SRC, Layout(Mesh({"z": 2}, devices=[6, 1]), (64, 128), ("z",))),
    ],
    ids=["uneven", "scalar sum", "other devices"],
)
def test_every_kind_of_problem_can_be_timed(src, dst):
    with open_testbed(src, dst, "float32", None, {}) as testbed:
        assert testbed.load()[0]().sharding.device_set == set(dst.to_jax().device_set)


def test_a_type_under_a_byte_is_timed_with_no_second_compilation(caplog):
    with open_testbed(SRC, DST, "int4", None, {"strategy": "exchange"}) as testbed:
        runs = testbed.load()
        with jax.log_compiles():
            assert all(run().dtype == "int4" for run in runs)
    assert "XLA compilation" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": None}, "dtype is required"),
        ({"dtype": "float64"}, "64-bit types need jax_enable_x64"),
        ({"dtype": "S3"}, "JAX holds no arrays of dtype"),
        ({"src": "x"}, "src must be a redist.Layout"),
        ({"dst": Layout(Mesh({"x": 16}), (64, 128))}, "the mesh names devices"),
        ({"budget": 1}, "unknown option 'budget'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RedistError, match=message):
        redist.tune(**{"src": SRC, "dst": DST, "dtype": "float32"} | arguments)


def test_tuning_inside_jit_is_refused():
    with pytest.raises(RedistError, match="call it outside jit"):
        jax.jit(lambda: redist.tune(SRC, DST, "float32"))()


DISTRIBUTED = """
import itertools, sys
from unittest import mock
import jax, redist
from mpi4py import MPI
from redist._tune import race, testbed

comm = MPI.COMM_WORLD
jax.distributed.initialize(sys.argv[1], comm.size, comm.rank, coordinator_bind_address=sys.argv[1])
mesh = redist.Mesh({"x": 2}, jax.devices())
src, dst = redist.Layout(mesh, (64, 64), ("x",)), redist.Layout(mesh, (64, 64), (None, "x"))
ticks = itertools.accumulate(itertools.cycle([1.0, 3.0, 2.0, 9.0, 4.0][comm.rank :]))
race.MAX_ROUNDS = 2
with mock.patch.object(testbed, "time", mock.Mock(perf_counter=lambda: next(ticks))):
    best = redist.tune(src, dst, "float32")
if winners := comm.gather(best.to_json()):
    print(f"winners: {len(set(winners))}")
"""


def test_two_jax_processes_with_different_clocks_agree(port):
    result = mpirun(2, "-c", DISTRIBUTED, f"127.0.0.1:{port}", env={"JAX_NUM_CPU_DEVICES": "1"})
    assert result.returncode == 0 and "winners: 1" in result.stdout, result.stdout
