"""An exception on one rank, wherever it strikes, is a RedistError on all, and the job goes on."""

import contextlib
import inspect
import itertools
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import redist
from redist import Layout, Mesh, RedistError, _mpi
from redist._tune import testbed
from redist.backends.mpi import prepare
from redist.backends.mpi.methods import pipeline
from redist.backends.mpi.program import RankProgram
from tests.on_mpi.support import assert_same, by, refused, tiles, transpose

_SOURCE = tuple(str(Path(redist.__file__).parent.parent / d) for d in ("redist", "backends"))
_CALLERS = ("/backends/mpi/", "/_mpi/", "/_tune/")
# These only lead into an agreement or out of it. What they call is not spared.
_DOORS = {
    *("redistribute", "prepare", "tune", "open_testbed", "context_of"),
    *("Context.call", "Context.agreement", "Agreement.__init__", "Agreement.__enter__"),
    *("Agreement.state", "Agreement.on_failure"),
}
# Nothing within these can be shared: the votes, moving bytes, and what precedes or ends a call.
_SPARED = {
    *("Agreement._vote", "Agreement.maximize", "Agreement.__exit__", "RankProgram.__call__"),
    *("_checked", "_context_key", "free_dropped", "Context.close", "RankProgram.free"),
    "_drop",  # the garbage collector calls it at any line, and ignores its errors
}


@contextlib.contextmanager
def _failing_somewhere_new(seen):
    """Raise in the first call that the MPI code makes from a line that is not yet in `seen`."""

    def trace(frame, event, argument):
        code, caller = frame.f_code, frame.f_back
        site = (code, caller.f_code, caller.f_lineno)
        if (
            site in seen
            or not any(folder in caller.f_code.co_filename for folder in _CALLERS)
            or not code.co_filename.startswith(_SOURCE)
            or code.co_flags & inspect.CO_GENERATOR
            or code.co_qualname in _DOORS
        ):
            return
        while frame is not None:
            if frame.f_code.co_qualname in _SPARED:
                return
            frame = frame.f_back
        seen.add(site)
        raise ZeroDivisionError(f"in {code.co_qualname}")

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def _fail_everywhere(comm, victim, call, afterwards):
    """Repeat `call` on new communicators until it runs through. Return where it failed."""
    seen = set()
    call(comm)  # so that nothing is left to import
    afterwards(comm)
    while True:
        own, count, message = comm.Dup(), len(seen), None
        try:
            with _failing_somewhere_new(seen) if comm.rank == victim else contextlib.nullcontext():
                call(own)
        except RedistError as error:
            message = str(error).splitlines()[0]
        struck = comm.bcast(len(seen) > count, victim)
        assert len(set(comm.allgather(message))) == 1 and struck == bool(message), message
        assert not struck or message.startswith(f"rank {victim}: ZeroDivisionError: in "), message
        afterwards(own)
        own.Free()
        if not struck:
            return comm.bcast({code.co_qualname for code, _, _ in seen}, victim)


def anywhere_in_a_call(comm):
    """Of two leaves, one sums in groups and the other comes from a mesh that lacks a rank."""
    mesh, rank = Mesh({"x": 2}), comm.rank
    src = [Layout(mesh, (4,), unreduced="x"), Layout(Mesh({"x": 1}), (6,))]
    dst = [Layout(mesh, (4,)), Layout(Mesh({"x": 3}), (6,), ["x"])]
    x, want = zip(*(tiles(a, b, "f4", rank) for a, b in zip(src, dst, strict=True)), strict=True)

    def call(own):
        got = redist.redistribute(list(x), dst, src=src, comm=own, donate=True)
        for tile, wanted in zip(got, want, strict=True):
            assert_same(tile, wanted)

    places = _fail_everywhere(comm, 1, call, call)
    assert places >= {"_survey", "synthesize", "Context.group", "Tree.__init__", "RankStep.load"}


def anywhere_in_prepare(comm):
    plan = by(redist.plan(*transpose(comm), "f4"), "shared")
    tile, want = tiles(plan.src, plan.dst, "f4", comm.rank)
    moves = []

    def afterwards(own):
        with moves.pop() if moves else prepare(plan, own) as move:
            assert_same(move(tile), want)

    places = _fail_everywhere(comm, 0, lambda own: moves.append(prepare(plan, own)), afterwards)
    assert places >= {"Plan.fitted", "share", "RankStep.load"}


def anywhere_in_tune(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)

    def afterwards(own):
        assert_same(redist.redistribute(tile, dst, src=src, comm=own), want)

    with mock.patch.object(testbed, "time", mock.Mock(perf_counter=itertools.count().__next__)):
        places = _fail_everywhere(
            comm, 0, lambda own: redist.tune(src, dst, "f4", comm=own), afterwards
        )
        try:
            raise KeyError("tune must not take this for an error of its own")
        except KeyError:
            redist.tune(src, dst, "f4", comm=comm)
    assert places >= {"tuning_plans", "testbed.<locals>.load", "describe", "_sort"}


def errors_that_cannot_be_printed_or_sent(comm):
    class Mute(Exception):
        def __str__(self):
            raise self

    src, dst = transpose(comm, (4, 6))
    tile, want = tiles(src, dst, "f4", comm.rank)
    effect = Mute if comm.rank else _mpi.synthesize
    with mock.patch.object(_mpi, "synthesize", side_effect=effect), refused("^rank 1: Mute$"):
        redist.redistribute(tile, dst, src=src, comm=comm)
    odd = tile.view(np.dtype("i4", metadata={"unit": lambda: "m"}))
    with refused("disagree about the dtype of x"):
        redist.redistribute(odd if comm.rank else tile, dst, src=src, comm=comm)
    assert_same(redist.redistribute(tile, dst, src=src, comm=comm), want)


def a_donated_tree_says_how_far_it_came(comm):
    src, dst = transpose(comm)
    tile, want = tiles(src, dst, "f4", comm.rank)
    other = np.zeros_like(tile, "f8")
    told = r"already lie as dst: x\['a'\]\[0\], x\['a'\]\[1\]\. The rest of x is as it was"

    def tree():
        return {"a": [tile, tile], "b": (tile,), "c": other, "d": tile}

    def assert_moved_up_to_c(x):
        for moved in x["a"]:
            assert_same(moved, want)
        assert x["b"][0] is tile and x["c"] is other and x["d"] is tile

    def short_of_memory(program, new_tile=RankProgram.new_tile):
        if comm.rank == 1 and program.plan.dtype == other.dtype:
            raise MemoryError("no room")
        return new_tile(program)

    x = tree()
    with (
        mock.patch.object(RankProgram, "new_tile", short_of_memory),
        refused("^rank 1: MemoryError: no room\n.*" + told),
    ):
        redist.redistribute(x, dst, src=src, comm=comm, donate=True)
    assert_moved_up_to_c(x)
    rest = {"a": None, "b": dst, "c": dst, "d": dst}
    assert_same(redist.redistribute(x, rest, src=src, comm=comm, donate=True)["d"], want)

    # An interrupt stays what it is, and gets a note.
    x, notes = tree(), []
    plans = {"a": None, "b": None, "c": by(redist.plan(src, dst, "f8"), "packed"), "d": None}
    with mock.patch.object(pipeline.Pipeline, "__call__", side_effect=KeyboardInterrupt):
        try:
            redist.redistribute(x, dst, src=src, comm=comm, plan=plans, donate=True)
        except KeyboardInterrupt as interrupt:
            notes = interrupt.__notes__
    assert "end the job" in notes[0] and "dst: x['a'][0], x['a'][1]. The rest" in notes[1]
    assert_moved_up_to_c(x)


def a_refusal_leaves_a_donated_tree_whole(comm):
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    src, dst = transpose(comm)
    tile, _ = tiles(src, dst, "f4", comm.rank)
    x = [tile, Pair(tile, tile) if comm.rank else (tile, tile)]
    with refused("^rank 1: TypeError: .*second'$"):
        redist.redistribute(x, dst, src=src, comm=comm, donate=True)
    assert x[0] is tile

    def planning_apart(src, dst, dtype, options, synthesize=_mpi.synthesize):
        plan = synthesize(src, dst, dtype, options)
        return by(plan, "packed") if comm.rank and dtype == "i2" else plan

    x = [tile, np.zeros_like(tile, "i2")]
    with mock.patch.object(_mpi, "synthesize", planning_apart), refused("disagree about the plan"):
        redist.redistribute(x, dst, src=src, comm=comm, donate=True)
    assert x[0] is tile
