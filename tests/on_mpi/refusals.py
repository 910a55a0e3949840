"""Bad input on any rank is a RedistError on all of them, and the job goes on."""

import numpy as np
from mpi4py import MPI

import redist
from redist import Layout, Mesh
from redist.backends.mpi import prepare
from tests.on_mpi.support import assert_same, by, refused, tiles, transpose


def bad_tiles(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    plan = redist.plan(src, dst, "f4")
    faults = [
        (tile[1:], r"rank 1: (x|tile) has shape \(5, 24\), but .* has shape \(6, 24\)"),
        (tile.view("i4"), r"rank 1: (x|tile) has dtype int32, but the plan is for float32"),
        (None, r"rank 1: (x|tile) must be an array on the host.* shape \(6, 24\).* got None"),
        ("tile", r"rank 1: .* got 'tile'"),
        (np.ma.masked_array(tile), r"rank 1: .* got a numpy.ma.*MaskedArray"),
    ]
    with prepare(plan, comm) as move:
        for bad, message in faults:
            mine = bad if comm.rank == 1 else tile
            with refused(message):
                move(mine)
            with refused(message):
                redist.redistribute(mine, dst, src=src, comm=comm, plan=plan)
            assert_same(move(tile), want)
    with refused("closed"):
        move(tile)
    move.close()
    with refused("dtype.* is not a single element of a fixed size"):
        redist.redistribute(np.zeros(tile.shape, object), dst, src=src, comm=comm)


def bad_outputs(comm):
    src, dst = transpose(comm, (8, 8))
    values, want = tiles(src, dst, "f4", comm.rank)
    both = np.zeros(64, "f4")
    tile, between = both[::2].reshape(4, 8), both[1::2].reshape(8, 4)
    tile[...] = values
    frozen = np.zeros((8, 4), "f4")
    frozen.flags.writeable = False
    faults = [
        (np.zeros((4, 8), "f4"), r"out has shape \(4, 8\)"),
        (np.zeros((8, 4), "f8"), "out has dtype float64"),
        (frozen, "out must be a writable array"),
        (both[32:].reshape(8, 4), "out overlaps tile"),
        (np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (8, 4), (0, 4)), "out has strides"),
    ]
    with prepare(redist.plan(src, dst, "f4"), comm) as move:
        for bad, message in faults:
            good = np.zeros((8, 4), "f4")
            with refused("rank 0: " + message):
                move(tile, out=bad if comm.rank == 0 else good)
            assert not good.any()
        assert_same(move(tile, out=between), want)
    scalar = Layout(src.mesh, ())
    with refused("out must be a writable array"):
        redist.redistribute(np.float32(1), scalar, src=scalar, comm=comm, out=both[0])


def bad_arguments(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    plan = redist.plan(src, dst, "f4")
    faults = [
        ({"src": None}, "with comm=, src must be a redist.Layout, got None"),
        ({"dst": "x"}, "dst must be a redist.Layout, got 'x'"),
        ({"dst": None}, "dst is None"),
        ({"donate": "yes"}, "donate must be True or False"),
        ({"stratgy": "auto"}, "unknown option 'stratgy'"),
        ({"plan": "fast"}, "plan must be a redist.Plan"),
        ({"plan": plan, "strategy": "auto"}, "plan= runs a plan as it is"),
        ({"plan": redist.plan(dst, src, "f4")}, r"src is .* but the plan is for"),
        ({"plan": by(plan, "pigeons")}, "method is 'pigeons'.*'datatypes', 'packed', 'shared'"),
    ]
    good = {"dst": dst, "src": src, "comm": comm}
    for change, message in faults:
        with refused("^rank 1: .*" + message):
            redist.redistribute(tile, **(good | change if comm.rank == 1 else good))
        with refused("^ranks 0-1: .*" + message):
            redist.redistribute(tile, **good | change)
    with refused("the least that can be met"):
        redist.redistribute(tile, **good, max_temp_bytes=1)
    with refused(r"src has shape \(12, 24\) and dst has shape \(12, 12\)"):
        redist.redistribute(tile, **good | {"dst": transpose(comm, (12, 12))[1]})
    with refused("rank 0: plan must be a redist.Plan, got None"):
        prepare(None if comm.rank == 0 else plan, comm)
    assert_same(redist.redistribute(tile, **good), want)


def disagreements(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    odd = comm.rank == 2
    with refused(r"disagree about dst: rank 2 has .*\[12@x, 24\].*; ranks 0-1 have .*\[12, 24@x\]"):
        redist.redistribute(tile, src if odd else dst, src=src, comm=comm)
    with refused(r"disagree about the dtype of x: rank 2 has dtype\('int32'\)"):
        redist.redistribute(tile.view("i4") if odd else tile, dst, src=src, comm=comm)
    with refused("disagree about the options: rank 2 has .*exchange"):
        redist.redistribute(tile, dst, src=src, comm=comm, strategy="exchange" if odd else "auto")
    plan = redist.plan(src, dst, "f4")
    with refused("disagree about the plan: rank 2 has .*packed"):
        prepare(by(plan, "packed") if odd else plan, comm)
    with refused("disagree about dst: rank 2"):
        prepare(redist.plan(src, src, "f4") if odd else plan, comm)
    with refused("disagree about which function to call: rank 2 has 'prepare'"):
        prepare(plan, comm) if odd else redist.redistribute(tile, dst, src=src, comm=comm)
    assert_same(redist.redistribute(tile, dst, src=src, comm=comm), want)


def wrong_communicator(comm):
    mesh = Mesh({"x": 4})
    src, dst = Layout(mesh, (4,), ("x",)), Layout(mesh, (4,))
    plan = redist.plan(src, dst, "f8")

    def all_are_refused(bad, message):
        with refused(message):
            redist.redistribute(np.zeros(1), dst, src=src, comm=bad)
        with refused(message):
            prepare(plan, bad)
        with refused(message):
            redist.tune(src, dst, "f8", comm=bad)

    all_are_refused(comm, "ranks 0-2: comm has 3 ranks, but .* has device 3")
    freed = comm.Dup()
    freed.Free()
    for bad in [MPI.COMM_NULL, freed, "world", 0]:
        all_are_refused(bad, "comm is .*; pass an intracommunicator")
    side = comm.Split(comm.rank == 2)
    between = side.Create_intercomm(0, comm, 0 if comm.rank == 2 else 2)
    all_are_refused(between, r"comm is an intercommunicator.*comm.Merge\(\)")
    between.Free()
    side.Free()
