"""The calls of a time step: requests, several fields, no vote, and the same arrays again."""

import contextlib
import gc
import itertools
import threading
import tracemalloc
import weakref
from unittest import mock

import numpy as np

import redist
from redist import CustomLayout, Layout, Mesh
from redist.backends.mpi import prepare
from redist.backends.mpi.methods import posted, sums
from tests.on_mpi.support import (
    METHODS,
    assert_same,
    by,
    given_and_wanted,
    random_bits,
    refused,
    tile_of,
    tiles,
    tracing,
    transpose,
)
from tests.on_mpi.values import random_plans


def requests_and_fields(comm):
    """Of plans with several steps, chunks and sums too."""
    for number, plan in enumerate(random_plans(comm, 24)):
        (u, v), wanted = zip(*(given_and_wanted(plan, comm.rank, k) for k in (0, 5)), strict=True)
        method, order = METHODS[number % 4], "CF"[number // 12]
        with prepare(by(plan, method), comm, check=number % 5 == 0, order=order) as move:
            first, second = move.start(u), move.start([v, u])
            assert first.test()
            got = [first.wait(), *second.wait(), *move((v, u))]
            assert second.test() and second.wait()[0] is got[1]
        for tile, want in zip(got, [wanted[0], *wanted[::-1] * 2], strict=True):
            assert_same(tile, want, (plan, method))
            assert tile is None or tile.flags[order]


def requests_complete_in_any_order(comm):
    mesh = Mesh({"x": 2, "y": 2})
    src, dst = Layout(mesh, (8, 8, 8), ("x", "y")), Layout(mesh, (8, 8, 8), (None, "x", "y"))
    plan = redist.plan(src, dst, "f4", strategy="collectives")
    tile, want = tiles(src, dst, "f4", comm.rank)
    assert len(plan.steps) > 1
    with prepare(plan, comm) as first, prepare(plan, comm) as second:
        for request in [first.start(tile), second.start(tile)][:: (-1) ** comm.rank]:
            assert_same(request.wait(), want)


def a_started_sum_goes_on_whatever_its_rank_does(comm):
    """Rank 0 waits for the sum before it does something else, and rank 1 does that first."""
    mesh, other = Mesh({"x": 2}), comm.Dup()
    src, dst = Layout(mesh, (256, 256), unreduced="x"), Layout(mesh, (256, 256), ["x"])
    plan, (tile, want) = redist.plan(src, dst, "f8"), tiles(src, dst, "f8", comm.rank)

    def polled(request):
        while not request.test():
            pass

    for method in METHODS[1:]:
        with prepare(by(plan, method), comm, check=False) as move, prepare(plan, other) as second:
            for before, elsewhere in [
                (lambda: second.start(tile), lambda request: request.wait()),
                (lambda: second.start(tile), polled),
                (lambda: None, lambda _: second(tile)),
                (lambda: None, lambda _: redist.redistribute(tile, dst, src=src, comm=comm)),
                (lambda: None, lambda _: comm.Barrier()),
                (lambda: second.start(tile), lambda _: second.close()),
            ]:
                request, begun = move.start(tile), before()
                if not comm.rank:
                    request.wait()
                elsewhere(begun)
                assert_same(request.wait(), want)
    other.Free()


def an_error_in_the_background_reaches_the_caller(comm):
    src, dst = (Layout(Mesh({"x": 2}), (4,), unreduced=axes) for axes in ("x", ()))
    move, failed = prepare(redist.plan(src, dst, "f8"), comm, check=False), threading.Event()

    def fail(stack, total):
        failed.set()
        raise MemoryError

    if comm.rank:
        comm.Barrier()
        move.start(np.ones(4)).wait()
        return
    with mock.patch.object(sums, "_add", fail):
        request = move.start(np.ones(4))
        comm.Barrier()
        assert failed.wait(60)
    with refused("stopped in the middle of the move"):
        request.wait()


def a_request_waits_for_nobody(comm):
    """Rank 1 starts only when rank 0 has started and tested. It finishes with rank 0 outside it."""
    mesh = Mesh({"x": 2})
    halo = CustomLayout.with_halo(Layout(mesh, (8, 8), (None, "x")), 1, periodic=True)
    partial = Layout(mesh, (8, 8), unreduced="x")
    for (src, dst), dtype in itertools.product([(halo, halo), (partial, halo)], ["f8", "i2"]):
        plan = redist.plan(src, dst, dtype)
        tile, want = given_and_wanted(plan, comm.rank)
        with prepare(plan, comm, check=False) as move:
            if comm.rank == 0:
                request = move.start(tile)
                assert not any(request.test() for _ in range(3))
            comm.Barrier()
            if comm.rank == 1:
                request = move.start(tile)
                while src is halo and not request.test():
                    pass
            comm.Barrier()
            while not request.test():
                pass
            assert_same(request.wait(), want)


def an_error_does_not_wait_for_a_request(comm):
    """The peer starts only once this rank has left the block."""
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    with contextlib.suppress(KeyError), prepare(redist.plan(src, dst, "f4"), comm, False) as move:
        if comm.rank:
            comm.Barrier()
        request = move.start(tile)
        raise KeyError
    if not comm.rank:
        comm.Barrier()
    assert_same(request.wait(), want)
    move.close()


class _Counting:
    """A communicator that notes which of its methods are asked for."""

    def __init__(self, comm):
        self._comm, self.calls = comm, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self._comm, name)


def fields_share_one_message_and_no_vote(comm):
    halo = CustomLayout.with_halo(Layout(Mesh({"x": 2}), (8, 8), ("x",)), 1, periodic=True)
    plan = redist.plan(halo, halo, "f8")
    for check, budget in itertools.product([False, True], [None, 0]):
        fields, wanted = zip(*(given_and_wanted(plan, comm.rank, k) for k in range(3)), strict=True)
        with prepare(redist.plan(halo, halo, "f8", max_temp_bytes=budget), comm, check) as move:
            spy = move._context.comm = _Counting(move._context.comm)
            for _ in range(3):
                assert move(fields, out=fields) is fields
            move._context.comm = spy._comm
        votes = sum("llreduce" in name for name in spy.calls)
        assert (spy.calls.count("Send_init"), len(spy.calls) - votes, votes) == (1, 2, 3 * check)
        for tile, want in zip(fields, wanted, strict=True):
            assert_same(tile, want)


def local_checks_raise_locally(comm):
    src, dst = transpose(comm)
    (tile, want), plan = tiles(src, dst, "f4", comm.rank), redist.plan(src, dst, "f4")
    out = np.empty_like(want)
    with prepare(plan, comm, check=False) as move:
        for _ in range(2):
            move(tile, out=out)
        if comm.rank == 1:
            for call in (move, move.start):
                with refused(r"^tile has shape \(5, 24\)"):
                    call(tile[1:], out=out)
                with refused("^tile is a list of 2 and out is no list"):
                    call([tile, tile], out=out)
                with refused(r"^out\[0\] overlaps tile\[1\]"):
                    call([tile, out.reshape(tile.shape)], out=[out, None])
                out.flags.writeable = False  # since the call that is remembered
                with refused("^out must be a writable array"):
                    call(tile, out=out)
                out.flags.writeable = True
        assert_same(move(tile, out=out), want)
    with refused("closed"):
        move(tile, out=out)
    with prepare(plan, comm) as move:
        with refused(r"disagree about the call: .*move\(\) of 1 field.*start\(\) of 1 field"):
            move.start(tile) if comm.rank else move(tile)
        with refused("disagree about the call: .* of 2 fields"):
            move([tile] * (1 + comm.rank))
    for name, odd in [("check", False), ("order", "F")]:
        with refused(f"disagree about {name}"):
            prepare(plan, comm, **{name: odd} if comm.rank else {})
        with refused(f"{name} must be"):
            prepare(plan, comm, **{name: "K"})


def remembered_calls_hold_no_array_and_go_stale_safely(comm):
    src, dst = transpose(comm)
    with prepare(redist.plan(src, dst, "f4"), comm, check=False) as move:
        pool = []
        for seed in range(
            4 * posted.KEPT_BINDINGS
        ):  # ids and addresses recur, on each rank in its own way
            whole = random_bits(src.shape, "f4", seed)
            tile, want = (tile_of(whole, end, comm.rank) for end in (src, dst))
            tile = np.asfortranarray(tile) if seed % 3 == comm.rank else tile
            pool += [(tile, np.empty_like(want), want)]
            for tile, out, want in pool[-1:] + pool[:2]:
                out.fill(0)
                assert_same(move(tile, out=out), want)
            del pool[comm.rank * seed // 2 :]
            pool = pool or [(tile, out, want)] * 2
            pool += pool[:1] * (len(pool) < 2)
        tile, out = tile.copy(), out.copy()
        move.start(tile, out=out).wait()
        with contextlib.suppress(ValueError):
            out.resize(2**20, refcheck=False)
        assert out.shape == want.shape, "NumPy has moved an array that a call remembers"
        alive = [weakref.ref(tile), weakref.ref(out)]
        del tile, out
        assert [ref() for ref in alive] == [None, None]

        # Those of a request that nobody holds live until it is complete.
        tile, out = pool[0][0].copy(), pool[0][1].copy()
        move.start(tile, out=out)
        alive = weakref.ref(tile)
        del tile
        gc.collect()
        assert alive() is not None
    assert alive() is None
    assert_same(out, pool[0][2])


def a_checked_move_lets_arrays_be_resized(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    out, others = np.empty_like(want), []
    with prepare(redist.plan(src, dst, "f4"), comm) as move:
        for _ in range(3):
            assert_same(move(tile, out=out), want)
            out.resize(2**20, refcheck=False)
            others.append(np.empty_like(want))
            out.resize(want.shape, refcheck=False)
            out.fill(0)


def bindings_do_not_grow_with_the_tile(comm):
    src, dst = transpose(comm, (4096, 4096))
    plan = redist.plan(src, dst, "f4", max_temp_bytes=2**18)
    tile, outs = np.ones(src.tile_shape, "f4"), [np.empty(dst.tile_shape, "f4", "F") for _ in "12"]
    held = []
    for _ in range(2):  # once, some table of the whole process may happen to grow
        with prepare(plan, comm) as move, tracing():
            for out in outs:
                assert move.start(tile, out=out).wait().all()
            held.append(tracemalloc.get_traced_memory()[0])
    assert min(held) < 2**15
