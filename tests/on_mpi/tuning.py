"""`redist.tune` on a communicator."""

import itertools
from unittest import mock

import redist
from redist import Layout, Mesh, Plan
from redist._tune import on_mpi, testbed
from tests.on_mpi.support import METHODS, assert_runs, refused, transpose


def ranks_agree_on_a_plan_that_runs(comm):
    src, dst = transpose(comm, (256, 512))
    tried, make = [], on_mpi.RankProgram

    def recording(plan, *rest):
        tried.append(plan)
        return make(plan, *rest)

    # Each rank's clock runs at a pace of its own, so alone each would pick another winner.
    ticks = itertools.accumulate(itertools.cycle([1.0, 3.0, 2.0, 9.0, 4.0][comm.rank :]))
    with (
        mock.patch.object(on_mpi, "RankProgram", recording),
        mock.patch.object(testbed, "time", mock.Mock(perf_counter=lambda: next(ticks))),
    ):
        best = redist.tune(src, dst, "f4", comm=comm, max_temp_bytes=100_000)
    assert len(set(comm.allgather(best.to_json()))) == 1
    assert {plan.schedule.method for plan in tried} == {*METHODS}
    assert best in tried and all(plan.temp_bytes <= 100_000 for plan in tried)
    assert_runs(Plan.from_json(best.to_json()), comm, [best.schedule.method])

    one = Layout(Mesh({"x": 1}, devices=[1]), (5, 3))
    for source, target in [(one, transpose(comm, (5, 3))[0]), (src, src)]:
        best = redist.tune(source, target, ">i2", comm=comm)
        assert_runs(best, comm, [best.schedule.method])


def refusals(comm):
    src, dst = transpose(comm)
    with refused("disagree about dst"):
        redist.tune(src, src if comm.rank else dst, "f4", comm=comm)
    with refused("rank 1: dtype is required"):
        redist.tune(src, dst, None if comm.rank else "f4", comm=comm)
    with refused("the least that can be met"):
        redist.tune(src, dst, "f4", comm=comm, max_temp_bytes=1)
