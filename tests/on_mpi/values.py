"""Every rank gets exactly its tile."""

import dataclasses
import functools
import itertools
import os
import pickle
from unittest import mock

import ml_dtypes
import numpy as np

import redist
from redist import Layout, Mesh, Plan
from redist.backends import reference
from redist.backends.host import strided
from redist.backends.mpi import prepare
from redist.backends.mpi.comm import context_of
from redist.backends.mpi.methods import binding, pipeline, select
from redist.testing._oracle import addends, scatter
from redist.typesys import Schedule, Step, chunks, memory
from tests.on_mpi.support import (
    METHODS,
    STRATEGIES,
    as_bytes,
    assert_runs,
    assert_same,
    by,
    random_bits,
    random_layout,
    random_problem,
    refused,
    tile_of,
    tiles,
    transpose,
)

KINDS = ("even", "uneven", "sums", "meshes")


def random_plans(comm, count):
    """Seeded plans of every strategy, half of them in small chunks. Ranks share the planning."""
    cases = itertools.cycle(itertools.product(KINDS, STRATEGIES))
    mine = []
    for seed, (kind, strategy) in itertools.islice(enumerate(cases), comm.rank, count, comm.size):
        rng = np.random.default_rng([comm.size, seed])
        plan = redist.plan(*random_problem(rng, comm.size, kind), "int32", strategy=strategy)
        if plan.steps and rng.random() < 0.5:
            schedule = chunks.fit(
                plan.steps, Schedule(), memory.XLA_CPU, 1024 + plan.peak_tile_bytes // 2
            )
            plan = Plan(plan.src, plan.dst, plan.dtype, plan.steps, schedule)
        mine.append(plan)
    return [plan for plans in comm.allgather(mine) for plan in plans]


def random_problems(comm):
    plans = random_plans(comm, 36 if comm.size == 8 else 24)
    for plan in plans:
        assert_runs(plan, comm, METHODS[1:])
    if comm.size in (4, 8):
        kinds = {"slice", "all_gather", "all_to_all", "reduce_scatter", "all_reduce", "exchange"}
        assert {step.kind for plan in plans for step in plan.steps} >= kinds


def one_shot_calls(comm):
    """Large enough for the default method to stream, with many pieces and a short last one."""
    mesh = Mesh({"x": comm.size} if comm.size < 4 else {"x": comm.size // 2, "y": 2})
    axes, shape = tuple(mesh.shape), (24, 1009, 24)
    src, dst = Layout(mesh, shape, axes), Layout(mesh, shape, (None, None, axes[::-1]))
    tile, want = tiles(src, dst, "float32", comm.rank)
    for options in [*({"strategy": name} for name in STRATEGIES), {"max_temp_bytes": 100_000}]:
        first, second = (
            redist.redistribute(tile, dst, src=src, comm=comm, **options) for _ in "12"
        )
        assert_same(first, want, options)
        assert_same(second, want, options)
        assert not np.shares_memory(first, second) and not np.shares_memory(first, tile)
    plan = Plan.from_json(redist.plan(src, dst, "float32").to_json())
    assert_same(redist.redistribute(tile, dst, comm=comm, plan=plan), want)


def every_dtype(comm):
    padded = np.dtype([("tag", "u1"), ("where", "f8", 3)], align=True)
    packed = np.dtype([("id", ">i2"), ("name", "S3")])
    plain = ["?", "i1", "f2", ">f8", "c8", "c16", "g", "M8[ns]", "m8[s]", "U3", "S5", "V70000"]
    narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    src, dst = transpose(comm, (4, 6))
    for dtype in [*plain, *narrow, padded, packed]:
        assert_runs(redist.plan(src, dst, dtype), comm, METHODS)


def sums_of_every_dtype(comm):
    mesh = Mesh({"x": comm.size})
    src = Layout(mesh, (7, 50), unreduced=["x"])
    for dtype in ["i1", "u2", "i8", "f2", ml_dtypes.bfloat16, "f4", ">f8", "c8"]:
        for spec in [(), ("x",), (None, "x")]:
            assert_runs(redist.plan(src, Layout(mesh, src.shape, spec), dtype), comm, METHODS[1:])
    # Overflow is NumPy's, and silent whatever np.seterr says.
    for dtype, value, total in [("i1", 100, np.int64(100 * comm.size)), ("f2", 6e4, np.inf)]:
        plan = redist.plan(src, Layout(mesh, src.shape), dtype)
        for method in METHODS[1:]:
            with prepare(by(plan, method), comm) as move, np.errstate(all="raise"):
                got = move(np.full(src.shape, value, dtype))
            assert_same(got, np.full(src.shape, total).astype(dtype))


def targets_gain_unreduced_axes(comm):
    """The addends are the reference back end's, whatever `out` held before."""
    for seed, kind in enumerate(KINDS * 4):
        rng = np.random.default_rng([comm.size, seed])
        src, like = random_problem(rng, comm.size, kind)
        dst = random_layout(rng, src.mesh if src.unreduced else like.mesh, src.shape, sums=True)
        plan = redist.plan(src, dst, "int32")
        if plan.steps and seed % 3:
            plan = dataclasses.replace(plan, schedule=Schedule(chunks.chunk_shape(plan.steps, 2)))
        given = scatter(src, addends(src, plan.dtype))
        want = reference.run(plan, given).get(comm.rank)
        out = None if want is None else np.full_like(want, -1)
        with prepare(plan, comm) as move:
            assert_same(move(given.get(comm.rank), out=out), want, repr(plan))
    src, dst = transpose(comm)[0], Layout(Mesh({"x": comm.size}), (12, 24), unreduced="x")
    tile = np.ones(src.local_shape(comm.rank), ml_dtypes.bfloat16)
    addend = redist.redistribute(tile, dst, src=src, comm=comm)
    assert_same(comm.allreduce(addend.astype("f4")), np.ones(src.shape, "f4"))
    with refused("bool has no zero to add"):
        redist.redistribute(tile.astype(bool), dst, src=src, comm=comm)


def equal_dtypes_choose_alike(comm):
    """A dtype that has been pickled equals the original, but is no longer `isbuiltin`."""
    mesh = Mesh({"x": comm.size})
    src, dst = Layout(mesh, (3,), unreduced=["x"]), Layout(Mesh({"io": 1}, [comm.size - 1]), (3,))
    tile, want = tiles(src, dst, "float64", comm.rank)
    if comm.rank:
        tile = tile.view(pickle.loads(pickle.dumps(tile.dtype)))
    assert_same(redist.redistribute(tile, dst, src=src, comm=comm), want)


def sums_are_added_in_the_order_of_their_axis(comm):
    """So replicas have the same bits, also where their groups list the ranks in other orders."""
    with mock.patch("redist.backends.mpi.comm._survey", return_value=((0,) * comm.size, False)):
        context_of(blocking := comm.Dup())  # as with a core for each rank
    meshes = Mesh({"x": 6}, [3, 1, 0, 5, 2, 4]), Mesh({"x": 3, "y": 2}, [0, 5, 2, 1, 4, 3])
    cases = [((2,), (), "f4"), ((60, 50), (), "f8"), ((4, 750), ("x", None), "f2")]
    cases += [((600, 6), (None, "x"), "f4")]  # in short runs
    for mesh, (shape, spec, dtype) in itertools.product(meshes, cases):
        src, dst = Layout(mesh, shape, unreduced="x"), Layout(mesh, shape, spec)
        parts = np.random.default_rng(0).normal(size=(mesh.shape["x"], *shape)).astype(dtype)
        tile = parts[mesh.position(comm.rank) // mesh.shape.get("y", 1)]
        want = sum(parts[1:], parts[0])[dst.index(comm.rank)]
        x = (mesh.subaxis("x"),)
        kind = "reduce_scatter" if spec else "all_reduce"
        gained = tuple(x if axis else () for axis in spec)
        plan = Plan(src, dst, dtype, [Step(kind, src, dst, np.dtype(dtype), x, (), gained)])
        for number, method in enumerate(METHODS[1:] * 2):
            on, order = (comm, blocking)[number == 3], "CF"[number % 2]
            # With one lane, the addends come in waves.
            with (
                mock.patch.object(select, "_MAX_LANES", 1 if number < 3 else 8),
                prepare(by(plan, method), on, order=order) as move,
            ):
                assert_same(move(tile), want, (plan, method))
                assert_same(move.start(tile).wait(), want, (plan, method))
    blocking.Free()


def addends_keep_their_order_when_they_take_turns(comm):
    mesh = Mesh({"x": comm.size}, range(comm.size)[::-1])
    src = Layout(mesh, (90, 60), unreduced="x")
    given = scatter(src, [*np.random.default_rng(0).normal(size=(comm.size, *src.shape))])
    for spec in ["x"], [None, "x"]:
        plan = redist.plan(src, Layout(mesh, src.shape, spec), "f8", max_temp_bytes=2**15)
        with (
            prepare(by(plan, "datatypes"), comm) as move,
            mock.patch.object(binding, "Binding", wraps=binding.Binding) as made,
        ):
            for got in move([given[comm.rank]] * 2):
                assert_same(got, reference.run(plan, given)[comm.rank], plan)
        assert len(made.call_args.args[0]) > 1  # waves


def a_large_sum_in_unequal_shares(comm):
    """MPICH's own Reduce_scatter in place aborts on it."""
    mesh, whole = Mesh({"x": 2}), np.arange(61.0**3).reshape(61, 61, 61)
    src = Layout(mesh, whole.shape, unreduced="x")
    dst = Layout(mesh, whole.shape, ["x"], split="balanced")
    got = redist.redistribute(whole, dst, src=src, comm=comm)
    assert_same(got, 2 * whole[dst.index(comm.rank)])


def guarded_view(rng, shape, dtype):
    """A random view of `shape` into the middle of some bytes, all 7, and those bytes."""
    dtype, order = np.dtype(dtype), rng.permutation(len(shape))
    if rng.random() < 0.5:
        order.sort()
    strides, step = [0] * len(shape), dtype.itemsize + (rng.random() < 0.15)  # as in a record
    for d in order[::-1]:
        step *= rng.choice([1, 1, 1, 2])
        strides[d] = step * rng.choice([1, -1])
        step *= max(shape[d], 1) + rng.choice([0, 0, 2])
    around = np.full(4 * step + 64, 7, "u1")
    return np.ndarray(shape, dtype, around, 2 * step + 32, strides), around


def any_views(comm):
    """Reversed, permuted, spaced, unaligned, broadcast and empty, each rank's its own."""
    mesh, rng = Mesh({"x": comm.size}), np.random.default_rng(comm.rank)
    backwards = Mesh({"x": comm.size}, range(comm.size)[::-1])
    sizes = ["u1", "i2", "V3", "f8", "c16"]
    for shape, dtype, method in itertools.product(
        [(6, 41, 10), (2, 1, 7), (4, 0, 2)], sizes, METHODS[1:]
    ):
        rows, columns = Layout(mesh, shape, ("x",)), Layout(mesh, shape, (None, None, "x"))
        flipped, partial = Layout(backwards, shape, (None, "x")), Layout(mesh, shape, unreduced="x")
        problems = [(rows, columns), (columns, flipped), (rows, rows)]
        problems += [(partial, flipped), (partial, Layout(mesh, shape))] * (dtype != "V3")
        for src, dst in problems:
            values, want = tiles(src, dst, dtype, comm.rank)
            plan = redist.plan(src, dst, dtype, max_temp_bytes=8000)
            with prepare(by(plan, method), comm) as move:
                for _ in range(6):
                    tile, _ = guarded_view(rng, values.shape, dtype)
                    out, around = guarded_view(rng, want.shape, dtype)
                    tile[...], tile.flags.writeable = values, False
                    context = plan, method, tile.strides, out.strides
                    assert move(tile, out=out) is out
                    assert_same(out, want, context)
                    as_bytes(out)[...] = 7
                    assert (around == 7).all(), context
                if src is rows:
                    same = np.broadcast_to(random_bits(shape[-1:], dtype)[::-1], shape)
                    assert_same(move(same[src.index(comm.rank)]), same[dst.index(comm.rank)])


def scalars_and_empty_arrays(comm):
    mesh, last = Mesh({"x": comm.size}), Mesh({"x": 1}, [comm.size - 1])
    problems = [
        (Layout(last, ()), Layout(mesh, ())),
        (Layout(mesh, (), unreduced=["x"]), Layout(mesh, ())),
        transpose(comm, (0, 4)),
        transpose(comm, (1, 1)),
        (Layout(mesh, (0, 3), unreduced=["x"]), Layout(mesh, (0, 3), (None, "x"))),
    ]
    for (src, dst), strategy in itertools.product(problems, STRATEGIES):
        assert_runs(redist.plan(src, dst, "f4", strategy=strategy), comm)
    scalar = Layout(mesh, ())
    assert redist.redistribute(np.float32(3), scalar, src=scalar, comm=comm) == 3


def messages_are_split_at_the_limit(comm):
    """With the limit lowered from 1 GiB, no message is larger than it."""
    sizes, split = [], binding._parts

    def measured(*message):
        for fields in split(*message):
            sizes.append(sum(box.nbytes for field in fields for box in strided.views(*field[1:])))
            yield fields

    with mock.patch.multiple(binding, MAX_MESSAGE_BYTES=1000, _parts=measured):
        for strategy in STRATEGIES:
            plan = redist.plan(*transpose(comm, (6, 1000)), "f4", strategy=strategy)
            assert_runs(plan, comm, ["datatypes"])
    assert len(sizes) > 12 and max(sizes) <= 1000


@mock.patch.multiple(select, _LARGE_BYTES=0, _may_post=lambda *_: True)
def large_messages_are_posted_if_all_tiles_are_in_order(comm):
    """Here every message counts as large. One rank's tile in another order makes all stream."""
    for plan in random_plans(comm, 24):
        assert_runs(plan, comm, [None])

    mesh, run = Mesh({"x": 2}), pipeline.Pipeline.__call__  # any further rank is idle
    src, dst = Layout(mesh, (64, 96), ["x"]), Layout(mesh, (64, 96), [None, "x"])
    tile, want = tiles(src, dst, "f4", comm.rank)
    outs = [
        (np.zeros((64, 48), "f4"), False),
        (np.zeros((64, 50), "f4")[:, 1:-1], False),
        (np.zeros((64, 48), "f4", "F"), True),
        (np.zeros((64, 96), "f4")[:, ::2], True),
    ]
    for check, (odd, streams) in itertools.product([True, False], outs):
        out = odd if comm.rank == 1 else None if want is None else np.zeros_like(want)
        with (
            prepare(redist.plan(src, dst, "f4"), comm, check=check) as move,
            mock.patch.object(pipeline.Pipeline, "__call__", autospec=True, side_effect=run) as spy,
        ):
            once = functools.partial(redist.redistribute, dst=dst, src=src, comm=comm)
            for call in (move, move, once):
                odd[...] = 0
                assert_same(call(tile, out=out), want)
        assert spy.call_count == 3 * streams


def methods_give_way_to_what_the_system_allows(comm):
    """The fault is on the last rank alone."""
    plan, last = redist.plan(*transpose(comm, (2048, 256)), "f4"), comm.rank == comm.size - 1
    effect = OSError(28, "No space left on device") if last else os.posix_fallocate
    with mock.patch.object(os, "posix_fallocate", side_effect=effect) as allocate:
        assert_runs(plan, comm, ["shared"])
    assert allocate.call_count == 1


def two_nodes(comm):
    """Ranks 0 and 1 are taken for one node, 2 and 3 for another."""
    with mock.patch("redist.backends.mpi.comm._survey", return_value=((0, 0, 1, 1), True)):
        nodes = comm.Dup()
        context_of(nodes)
    for plan in random_plans(comm, 24):
        assert_runs(plan, nodes, ("shared",))

    # Every tile has a replica on each node, so none need cross between them.
    mesh = Mesh({"node": 2, "core": 2})
    src, dst = Layout(mesh, (64, 64), ("core",)), Layout(mesh, (64, 64), (None, "core"))
    whole = random_bits((64, 64), "f4", seed=comm.rank // 2)
    got = redist.redistribute(tile_of(whole, src, comm.rank), dst, src=src, comm=nodes)
    assert_same(got, tile_of(whole, dst, comm.rank))

    # The other node's replicas fetch a share each, of even and of listed tiles.
    whole, there = random_bits((129, 64), "f4"), Layout(Mesh({"r": 2}, [2, 3]), (129, 64))
    for budget, split in itertools.product([None, 2**14], ["ceil", [(0, 129), "ceil"]]):
        src = Layout(Mesh({"f": 2}), whole.shape, ["f"], split=split)
        tile = tile_of(whole, src, comm.rank)
        got = redist.redistribute(tile, there, src=src, comm=nodes, max_temp_bytes=budget)
        assert_same(got, tile_of(whole, there, comm.rank))
        sent = [*context_of(nodes).cache.values()][-1].plan.sent()
        assert sent[0] + sent[1] == whole.nbytes
    nodes.Free()


def a_mesh_keeps_the_spec(comm):
    src = Layout(Mesh({"x": comm.size}), (7, 3), [None, "x"], split="balanced")
    dst = Layout(Mesh({"x": 1, "y": comm.size}), (7, 3), [None, "x"])
    tile, want = tiles(src, dst, "f4", comm.rank)
    assert_same(redist.redistribute([tile], dst.mesh, src=src, comm=comm)[0], want)
    with refused(r"dst\[0\] is a mesh, which keeps .* unknown mesh axis 'x'"):
        redist.redistribute([tile], Mesh({"y": comm.size}), src=src, comm=comm)


def the_strategy_direct_is_an_exchange(comm):
    src, dst = transpose(comm, (256, 512))
    tile, want = tiles(src, dst, "f4", comm.rank)
    assert_same(redist.redistribute(tile, dst, src=src, comm=comm, strategy="direct"), want)
    assert_runs(redist.tune(src, dst, "f4", comm=comm, strategy="direct"), comm, [None])
    saved = redist.plan(src, dst, "f4", strategy="direct").to_json()
    saved = saved.replace('"method": null', '"method": "direct"')  # as older files have it
    with prepare(redist.Plan.from_json(saved), comm) as move:
        assert_same(move(tile), want)
