"""Memory, handles and traffic."""

import contextlib
import dataclasses
import gc
import os
import sys
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
from mpi4py import MPI

import redist
from redist import Layout, Mesh
from redist._mpi.programs import CACHED_PROGRAMS
from redist.backends.mpi import prepare
from redist.backends.mpi.comm import context_of
from redist.backends.mpi.handles import free_dropped
from redist.backends.mpi.methods import pipeline
from redist.typesys import Schedule
from tests.on_mpi.support import (
    METHODS,
    STRATEGIES,
    assert_runs,
    assert_same,
    by,
    refused,
    tiles,
    tracing,
    transpose,
)
from tests.on_mpi.values import random_plans


def user_messages_are_left_alone(comm):
    src, dst = transpose(comm)
    peer, own = 1 - comm.rank, comm.Dup()
    inbox = np.zeros(1)
    waiting = own.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    tile, want = tiles(src, dst, "f4", comm.rank)
    assert_same(redist.redistribute(tile, dst, src=src, comm=own, strategy="exchange"), want)
    assert_runs(redist.plan(src, dst, "f4", strategy="exchange"), own)
    assert not waiting.Test()
    own.Barrier()
    own.Send(np.ones(1), peer)
    waiting.Wait()

    unread = [own.Isend(np.full(1, tag + 5.0), peer, tag) for tag in range(3)]
    assert_runs(redist.plan(src, dst, "f4", strategy="exchange"), own)
    for tag in range(3):
        own.Recv(inbox, peer, tag)
        assert inbox == tag + 5
    MPI.Request.Waitall(unread)
    own.Free()


def _in_use():
    """Counts that a leak raises. Both libraries give out the lowest free Fortran handles."""
    gc.collect()
    free_dropped()
    comms = [MPI.COMM_SELF.Dup() for _ in range(200)]
    types = [MPI.BYTE.Create_contiguous(2) for _ in range(2000)]
    highest = [max(handle.py2f() & 0xFFFFF for handle in handles) for handles in (comms, types)]
    for handle in comms + types:
        handle.Free()
    maps = Path("/proc/self/maps").read_text().count("/dev/shm/#")
    return [*highest, maps, len(os.listdir("/proc/self/fd"))]


def nothing_leaks(comm):
    src, dst = transpose(comm)
    tile, _ = tiles(src, dst, "f4", comm.rank)
    plans = [by(redist.plan(src, dst, "f4"), method) for method in METHODS]

    def work(rounds):
        own = comm.Dup()
        for number in range(rounds):
            with prepare(plans[number % len(plans)], own) as move:
                move(tile)
                for ghosts in range(12):  # more strides than a move keeps datatypes for
                    move(tile, out=np.empty((12, 12 + ghosts), "f4")[:, :12])
            prepare(plans[number % len(plans)], own)(tile)  # never closed
            rows, columns = transpose(comm, (2, 2 + number))
            redist.redistribute(np.ones((1, 2 + number)), columns, src=rows, comm=own)
        assert len(context_of(own).cache) == min(rounds, CACHED_PROGRAMS)
        own.Free()

    work(len(plans))
    before = _in_use()
    work(2 * CACHED_PROGRAMS)
    assert _in_use() == before

    with prepare(plans[0], comm) as move:
        blocks = []
        for calls in (100, 1_500):
            for _ in range(calls):
                move(redist.redistribute(move(tile), src, src=dst, comm=comm))
            gc.collect()  # empties the free lists too
            blocks.append(sys.getallocatedblocks())
        assert blocks[1] - blocks[0] < 75
        assert _in_use() != before  # the measure does see a move that is open


def temporaries_keep_the_budget(comm):
    mesh, shape = Mesh({"x": 2, "y": 2}), (32, 256, 512)
    src, dst = Layout(mesh, shape, ("x", "y")), Layout(mesh, shape, (None, "x", "y"))
    partial = Layout(mesh, shape, (None, "y"), unreduced=["x"])
    tile, out = np.ones(partial.tile_shape), np.ones(dst.tile_shape)
    for source, strategy, budget in [
        (src, "collectives", None),
        (src, "collectives", out.nbytes // 16),
        (src, "exchange", out.nbytes // 16),
        (partial, "auto", tile.nbytes // 16),
    ]:
        plan = redist.plan(source, dst, "f8", strategy=strategy, max_temp_bytes=budget)
        for method in METHODS[1:]:
            prepare(by(plan, method), comm).close()  # fills the caches of the plan's figures
            with tracing(), prepare(by(plan, method), comm) as move:
                move(tile[: source.tile_shape[0]], out=out)
                used = tracemalloc.get_traced_memory()[1] + move._context.memory.rank_bytes
            assert (out == (2 if source is partial else 1)).all()
            assert used <= min(plan.temp_bytes, budget or 2 * out.nbytes), (used, plan, method)


def a_call_keeps_a_budget_that_xla_could_not(comm):
    mesh, shape = Mesh({"x": 2, "y": 2}), (64, 512, 512)
    src, dst = Layout(mesh, shape, ("x", "y")), Layout(mesh, shape, (None, "x", "y"))
    tile, want = tiles(src, dst, ml_dtypes.int4, comm.rank)
    budget = tile.nbytes // 16
    for strategy in STRATEGIES:
        options = {"strategy": strategy, "max_temp_bytes": budget}
        with refused("the least that can be met"):
            redist.plan(src, dst, tile.dtype, **options)
        own = comm.Dup()
        assert_same(redist.redistribute(tile, dst, src=src, comm=own, **options), want)
        with tracing():
            redist.redistribute(tile, dst, src=src, comm=own, **options)
            used = tracemalloc.get_traced_memory()[1] + context_of(own).memory.rank_bytes
        own.Free()
        assert used - want.nbytes <= budget, (used, strategy)


def a_plans_chunks_are_the_ones_that_run(comm):
    """Unless the tiles between its steps would leave the cache: then they are smaller."""
    mesh = Mesh({"x": 2, "y": 2})
    for rows, chunk, count in [
        (64, None, 1),
        (64, (4, 16), 16),
        (64, (5, 32), 7),
        (2**17, None, 8),
    ]:
        src, dst = Layout(mesh, (rows, 64), ("x", "y")), Layout(mesh, (rows, 64), ("y", None))
        plan = redist.plan(src, dst, "f8", strategy="collectives")
        assert [step.kind for step in plan.steps] == ["permute", "all_gather"]
        tile, want = tiles(src, dst, "f8", comm.rank)
        with (
            prepare(dataclasses.replace(plan, schedule=Schedule(chunk)), comm) as move,
            mock.patch.object(move._program, "_run", wraps=move._program._run) as run,
        ):
            assert_same(move(tile), want)
        assert run.call_count == count, (chunk, run.call_count)


def traffic_is_the_plans(comm):
    """Counted segment by segment as it arrives, so padding would show."""
    unpack, received = pipeline.unpack, []

    def counting(segment, *where, adds):
        received.append(segment.nbytes)
        unpack(segment, *where, adds=adds)

    with mock.patch.object(pipeline, "unpack", counting):
        for plan in random_plans(comm, 24):
            # An all-reduce rounds its shares, and a plan with no temporaries is not streamed.
            if plan.temp_bytes and all(step.kind != "all_reduce" for step in plan.steps):
                received.clear()
                assert_runs(plan, comm, ["shared"])
                assert comm.allreduce(sum(received), MPI.MAX) == plan.traffic_bytes, plan


def an_interrupted_call_keeps_its_arrays(comm):
    """A peer may be writing to them."""
    src, dst = transpose(comm)
    tile, out = tiles(src, dst, "f4", comm.rank)
    alive = weakref.ref(out)
    with (
        prepare(by(redist.plan(src, dst, "f4"), "packed"), comm) as move,
        mock.patch.object(pipeline.Streams, "keep", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        move(tile, out=out)
    del out
    gc.collect()
    assert alive() is not None


def jax_is_not_imported(comm):
    src, dst = transpose(comm)
    redist.redistribute({"a": tiles(src, dst, "f4", comm.rank)[0]}, dst, src=src, comm=comm)
    # Nor by a plan for `via=` from a file, which has casts.
    plan = redist.Plan.from_json(
        (Path(__file__).parents[1] / "data/transposed.v4.json").read_text()
    )
    whole = np.arange(288.0).reshape(12, 24) / 3
    got = redist.redistribute(whole[src.index(comm.rank)], None, comm=comm, plan=plan)
    assert_same(got, whole.T.astype("f2").astype("i4")[plan.dst.index(comm.rank)])
    assert "mpi4py" in sys.modules and "jax" not in sys.modules
