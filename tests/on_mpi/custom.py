"""Custom layouts, and halos in place."""

import itertools
import tracemalloc
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
from mpi4py import MPI

import redist
from redist import CustomLayout, Layout, Mesh
from redist.backends import reference
from redist.backends.mpi import prepare
from redist.backends.mpi.methods import binding, posted
from redist.synthesis.options import OPS
from tests import halos
from tests.on_mpi.support import (
    METHODS,
    as_bytes,
    assert_same,
    by,
    given_and_wanted,
    random_bits,
    random_layout,
    random_mesh,
    refused,
    tracing,
    transpose,
)
from tests.on_mpi.values import guarded_view

S = np.s_


def random_custom(rng, size, shape, kind):
    """A layout that holds the whole array."""
    mesh = random_mesh(
        rng, rng.permutation(size)[: rng.choice([size, size, size - 1]) or 1].tolist()
    )
    if kind in ("mesh", "sums"):
        return random_layout(rng, mesh, shape, sums=kind == "sums")
    if kind == "halo":
        widths, periodic = rng.integers(4, size=len(shape)), rng.integers(2, size=len(shape))
        return CustomLayout.with_halo(random_layout(rng, mesh, shape), widths, periodic)
    grid = rng.permutation(MPI.Compute_dims(size, len(shape)))
    blocks, first = rng.integers(1, 5, len(shape)), rng.integers(grid)
    cyclic = CustomLayout.block_cyclic(shape, blocks, grid, first, str(rng.choice(["C", "F"])))
    if kind == "cyclic":
        return cyclic
    more = [S[:0], S[:0], S[::-2], S[1:4]]  # which overlap
    lists = {
        d: [np.ravel([e]).tolist() if isinstance(e, slice) else list(e) for e in cyclic.index(d)]
        for d in range(size)
    }
    indices = {d: tuple([*e, more[rng.integers(4)]] for e in lists[d]) for d in lists}
    return CustomLayout(shape, indices)


def custom_layouts(comm):
    methods = METHODS
    kinds = list(itertools.product(["cyclic", "halo", "listed", "mesh", "sums"], repeat=2))
    for seed, ends in enumerate(kinds[:: 1 if comm.size <= 2 else 2]):
        rng = np.random.default_rng([comm.size, seed])
        shape = rng.integers(1, 24, rng.integers(1, 4)).tolist()
        if {*ends} <= {"mesh", "sums"}:
            continue
        src, dst = (random_custom(rng, comm.size, shape, kind) for kind in ends)
        plan = redist.plan(
            src, dst, "int32", max_temp_bytes=None if seed % 3 or "sums" in ends else 600
        )
        tile, want = given_and_wanted(plan, comm.rank)
        for method in methods:
            with prepare(by(plan, method), comm, order="CF"[seed % 2]) as move:
                assert_same(move(tile), want, (plan, method))
        assert_same(redist.redistribute(tile, dst, src=src, comm=comm), want, plan)


def custom_layouts_in_any_views(comm):
    """Also with so many boxes that even the kept ones go by a datatype."""
    rng, shape = np.random.default_rng(comm.rank), (150, 140)
    src = CustomLayout.block_cyclic(shape, (3, 1), (1, comm.size))
    for dtype, blocks, most in [
        ("u1", (2, 5), 256),
        ("c16", (7, 8), 1),
        (ml_dtypes.bfloat16, 1, 256),
    ]:
        dst = CustomLayout.block_cyclic(shape, blocks, (comm.size, 1))
        whole = random_bits(shape, dtype)
        values, want = (whole[end.index(comm.rank)] for end in (src, dst))
        for method, budget in [("datatypes", 0), *itertools.product(METHODS[1:], [20_000])]:
            plan = by(redist.plan(src, dst, dtype, max_temp_bytes=budget), method)
            with mock.patch.object(posted, "MOST_BOXES", most), prepare(plan, comm) as move:
                for _ in range(4):
                    tile, _ = guarded_view(rng, values.shape, dtype)
                    out, around = guarded_view(rng, want.shape, dtype)
                    tile[...] = values
                    assert_same(move(tile, out=out), want, (plan, tile.strides, out.strides))
                    as_bytes(out)[...] = 7
                    assert (around == 7).all()


def custom_layouts_are_tuned(comm):
    src, dst = transpose(comm, (64, 64))[0], CustomLayout.block_cyclic((64, 64), 5, (1, comm.size))
    best = redist.tune(src, dst, "f4", comm=comm)
    tile, want = given_and_wanted(best, comm.rank)
    assert len(set(comm.allgather(best.to_json()))) == 1
    assert_same(redist.redistribute(tile, dst, comm=comm, plan=best), want)
    halo = CustomLayout.with_halo(src, 1, periodic=True)
    assert redist.tune(halo, src, "f4", comm=comm, op="add").op == "add"
    other = CustomLayout((64, 64), {0: S[:, : 63 + comm.rank]})
    with refused("disagree about dst"):
        redist.redistribute(tile, other, src=src, comm=comm)


def halos_in_place(comm):
    mesh = Mesh(dict(zip("xy", MPI.Compute_dims(comm.size, 2), strict=True)))
    inner = Layout(mesh, (9, 7, 3), ("x", "y"), split="balanced")
    whole = np.arange(1.0, 190).reshape(inner.shape)
    for widths, periodic in [
        ((1, 0, 0), (0, 0, 0)),
        ((2, 0, 1), (0, 0, 0)),
        ((1, 2, 1), (1, 0, 1)),
        ((6, 0, 4), (0, 1, 1)),
    ]:
        halo, padded = CustomLayout.with_halo(inner, widths, periodic), whole
        for d, wraps in enumerate(periodic):
            pads = [(widths[d] * (k == d),) * 2 for k in range(3)]
            padded = (
                np.pad(padded, pads, "wrap") if wraps else np.pad(padded, pads, constant_values=-1)
            )
        box = zip(inner.index(comm.rank), widths, strict=True)
        want = padded[tuple(slice(s.start, s.stop + 2 * w) for s, w in box)]
        interior = tuple(slice(w, -w or None) for w in widths)

        def fresh(want=want, interior=interior):
            tile = np.full_like(want, -1)
            tile[interior] = want[interior]
            return tile

        for method in METHODS:
            with prepare(by(redist.plan(halo, halo, "f8"), method), comm) as update:
                assert_same(update(fresh()), want.clip(0))
                tile = fresh()
                assert update(tile, out=tile) is tile
                assert_same(tile, want)
                assert_same(update.start(tile := fresh(), out=tile[...]).wait(), want)
            with prepare(by(redist.plan(inner, halo, "f8"), method), comm) as fill:
                assert_same(fill((tile := fresh())[interior], out=tile), want)
        assert_same(redist.redistribute(tile := fresh(), halo, src=halo, comm=comm, out=tile), want)
    with prepare(redist.plan(halo, halo, "f8"), comm) as update:
        with refused("out overlaps tile"):
            update(tile, out=tile[::-1])
        with refused(r"out\[.\] overlaps out\[.\]"):
            update([tile, tile], out=[tile, tile])


def random_halos_both_ways(comm, seeds=None):
    for seed in seeds or range(60 if comm.size <= 2 else 24):
        op, rng = ("add", "add", "copy")[seed % 3], np.random.default_rng([comm.size, seed])
        src, dst, given, wanted = halos.random_move(rng, comm.size, op)
        tile, want = given.get(comm.rank), wanted.get(comm.rank)
        assert_same(redist.redistribute(tile, dst, src=src, comm=comm, op=op), want, seed)
        plan = redist.plan(src, dst, "f8", op=op, max_temp_bytes=[None, 3000][seed % 2])
        with prepare(by(plan, METHODS[seed % 4]), comm, order="CF"[seed % 5 == 0]) as move:
            out = None if want is None else np.full_like(want, -1 if op == "add" else 0)
            assert_same(move(tile, out=out), want, (seed, plan))
            for result in move.start([tile, tile]).wait():
                assert_same(result, want, (seed, plan))


def both_ways_in_place(comm, rng, inner, cells, order="C", fields=1, **options):
    """Sums of random numbers have the reference's bits only if they are taken in its order."""
    halo, rank = cells.layout, comm.rank
    given = {d: rng.random(halo.local_shape(d)) for d in cells.counted}
    given = {d: given[twin] for d, twin in cells.twin.items()}
    for dst, op in (halo, "add"), (inner, "add"), (halo, "copy"):
        plan = redist.plan(halo, dst, "f8", op=op, **options)
        if rng.random() < 0.3:  # the least room: addends take turns
            plan = replace(plan, schedule=plan.schedule._replace(piece=None))
        want = reference.run(plan, given).get(rank)
        if rank in given and op == "copy":  # which leaves the other ghost cells alone
            want = np.where(cells.used[rank] < 0, given[rank], want)
        with prepare(plan, comm, check=False, order=order) as move:
            for call in move, lambda *arrays: move.start(*arrays).wait():
                tiles = outs = [None] * fields
                if rank in given:
                    tiles = outs = [given[rank].copy(order) for _ in range(fields)]
                    if dst is inner:
                        outs = [tile[halo.form.inside(rank)] for tile in tiles]
                call(tiles, outs)
                for out in outs:
                    assert_same(out, want, plan)
                if rank in given and dst is inner:  # the source's ghost cells are only read
                    ghosts = cells.interior[rank] < 0
                    assert_same(tiles[0][ghosts], given[rank][ghosts], plan)


def halos_both_ways_in_place(comm, seeds=None):
    for seed in seeds or range(40 if comm.size <= 2 else 16):
        rng = np.random.default_rng([comm.size, seed])
        shape = rng.integers(1, 40, rng.integers(1, 4)).tolist()
        inner, twin = halos.random_inner(rng, comm.size, shape)
        if isinstance(inner, Layout):
            both_ways_in_place(comm, rng, inner, halos.random_halo(rng, inner, twin))


def faces_go_with_their_blanks(comm, seeds=range(8)):
    """Large faces of slabs and pencils take the ghost cells past an edge along, as one run."""
    for seed in seeds:
        rng, order = np.random.default_rng([comm.size, seed]), "CF"[seed % 4 == 1]
        counts = MPI.Compute_dims(comm.size, 2) if seed % 2 else [comm.size, 1]
        dims = slice(None, None, -1 if order == "F" else 1)
        shape, spec = [3 * comm.size + 1, *rng.integers(70, 90, 2).tolist()], ["x", "y", None]
        inner = Layout(Mesh(dict(zip("xy", counts, strict=True))), shape[dims], spec[dims])
        widths = rng.integers([[1], [0], [1]], 3, (3, 2)).tolist()
        periodic = [bool(seed % 3), seed % 8 > 5, False]
        how = widths[dims], periodic[dims], seed % 5 != 3
        cells = halos.cells(inner, {rank: rank for rank in range(comm.size)}, *how)
        both_ways_in_place(comm, rng, inner, cells, order, fields=1 + (seed % 3 == 2))

    halo = CustomLayout.with_halo(Layout(Mesh({"x": comm.size}), (8, 64, 64), ["x"]), 1)
    tile, runs = np.zeros(halo.local_shape(comm.rank)), []
    with mock.patch.object(binding, "_request", wraps=binding._request) as request:
        for op in "copy", "add":
            redist.redistribute(tile, halo, src=halo, comm=comm, out=tile, op=op)
            runs += [call.args[2].count_ for call in request.call_args_list]
    assert {*runs} == {tile[0].nbytes}, runs


def overlapping_tiles_are_added(comm):
    """Equal listed tiles each count, and what no tile has is zero."""
    boxes = {rank: S[: 5 + rank // 2, 1:] for rank in range(comm.size)}
    src, dst = CustomLayout((9, 4), boxes), Layout(Mesh({"x": comm.size}), (9, 4))
    for dtype in "i1", ">f4", "c16", ml_dtypes.bfloat16:
        want, out = np.zeros(src.shape, dtype), np.full(src.shape, 9, dtype)
        for rank, box in boxes.items():
            want[box] += np.array(rank + 1, dtype)
        tile = np.full(src.local_shape(comm.rank), comm.rank + 1, dtype)
        redist.redistribute(tile, dst, src=src, comm=comm, op="add", out=out)
        assert_same(out, want, dtype)


def ghost_cells_are_added_in_any_views(comm):
    rng, rows = np.random.default_rng(0), Layout(Mesh({"x": comm.size}), (9, 6, 5), ["x"])
    halo = CustomLayout.with_halo(rows, 2, periodic=True)
    for dtype in "u1", "f2", "f8", "c8", ">f4", ml_dtypes.bfloat16:
        plan = redist.plan(halo, rows, dtype, op="add")
        given = {
            d: rng.uniform(0, 255, halo.local_shape(d)).astype(dtype) for d in range(comm.size)
        }
        want, own = reference.run(plan, given)[comm.rank], np.random.default_rng(comm.rank)
        with prepare(plan, comm) as move:
            for _ in range(4):
                tile, _ = guarded_view(own, given[comm.rank].shape, dtype)
                out, around = guarded_view(own, want.shape, dtype)
                tile[...] = given[comm.rank]
                assert_same(move(tile, out=out), want, (plan, tile.strides, out.strides))
                as_bytes(out)[...] = 7
                assert (around == 7).all()


def ghost_cells_are_added_beside_partial_sums(comm):
    mesh = Mesh({"x": comm.size})
    halo = CustomLayout.with_halo(Layout(mesh, (9, 4), ["x"]), 2, periodic=True)
    partial, rng = Layout(mesh, (9, 4), unreduced="x"), np.random.default_rng(0)
    for src, dst in (partial, halo), (halo, partial):
        plan = redist.plan(src, dst, "f8", op="add")
        given = {rank: rng.random(src.local_shape(rank)) for rank in range(comm.size)}
        want = reference.run(plan, given)[comm.rank]
        assert np.isclose(comm.allreduce(want.sum()), sum(map(np.sum, given.values())))
        with prepare(plan, comm) as move:
            assert_same(move(given[comm.rank], out=np.full_like(want, -1)), want, plan)
            assert_same(move.start(given[comm.rank]).wait(), want, plan)


def bad_sums_are_refused_everywhere(comm):
    rows = Layout(Mesh({"x": comm.size}), (8, 6), ["x"])
    halo, last = CustomLayout.with_halo(rows, 1, periodic=True), comm.rank == comm.size - 1
    padded = np.ones(halo.local_shape(comm.rank))

    def add(x=padded, dst=rows, **options):
        return redist.redistribute(x, dst, **{"src": halo, "comm": comm, "op": "add", **options})

    for message, options in [
        ("op must be one of", {"op": "max" if last else "add"}),
        ("disagree about the options", {"op": "copy" if last else "add"}),
        ("x has shape", {"x": padded[1:] if last else padded}),
        ("op='add' needs a dtype of numbers", {"x": padded.astype(bool)}),
        ("out overlaps x", {"out": padded[:-2, :-2] if last else None}),
        ("excludes via", {"via": abs}),
        ("plan= runs a plan as it is", {"plan": redist.plan(halo, rows, "f8")}),
        ("max_temp_bytes", {"max_temp_bytes": 0}),
    ]:
        with refused(message):
            add(**options)
    with refused("disagree about the plan"):
        prepare(redist.plan(halo, rows, "f8", op="add" if last else "copy"), comm)
    both = CustomLayout.with_halo(CustomLayout((8, 6), dict.fromkeys(range(comm.size), ...)), 1)
    with refused("out overlaps x"):  # a peer would read what this rank has added to
        add(tile := np.ones((10, 8)), both, src=both, out=tile)
    assert comm.allreduce(add().sum()) == comm.allreduce(padded.sum())


def long_halos_are_split_alike(comm):
    halo = CustomLayout.with_halo(transpose(comm, (8, 100))[0], (2, 1), periodic=(False, True))
    plan = redist.plan(halo, halo, "f8")
    for limit in (1000, 2000):
        tile, want = given_and_wanted(plan, comm.rank)
        with mock.patch.object(binding, "MAX_MESSAGE_BYTES", limit), prepare(plan, comm) as move:
            for fields in ([tile.copy()], [tile.copy(), tile.copy()]):
                assert_same(move.start(fields, out=fields).wait()[-1], want)


def large_faces_wrap_within_a_tile(comm):
    whole = np.arange(float(48 * comm.size * 64 * 64)).reshape(-1, 64, 64)
    inner = Layout(Mesh({"x": comm.size}), whole.shape, ["x"])
    halo = CustomLayout.with_halo(inner, 2, periodic=True)
    want = np.pad(whole, 2, "wrap")[48 * comm.rank :][:52]
    for budget, order in itertools.product([None, 100_000], "CF"):
        with prepare(redist.plan(halo, halo, "f8", max_temp_bytes=budget), comm) as update:
            tile = np.pad(whole[inner.index(comm.rank)], 2)
            fields = [np.array(tile, order=order), np.array(2 * tile, order=order)]
            update.start(fields, out=fields).wait()
        assert_same(fields[0], want)
        assert_same(fields[1], 2 * want)


def a_halo_update_keeps_its_budget(comm):
    inner = Layout(Mesh({"x": comm.size}), (96, 96, 96), (None, None, "x"))
    halo = CustomLayout.with_halo(inner, 2, periodic=True)
    tile = np.ones(halo.local_shape(comm.rank))
    for budget, call, op in itertools.product([200_000, None], ["__call__", "start"], OPS):
        plan = redist.plan(halo, halo, "f8", op=op, max_temp_bytes=budget)
        with prepare(plan, comm) as move:
            move(tile, out=tile)  # fills the caches of Python, NumPy and the plan's figures
        with tracing(), prepare(plan, comm) as move:
            result = getattr(move, call)(tile, out=tile)
            assert (result if call == "__call__" else result.wait()) is tile
            used = tracemalloc.get_traced_memory()[1] + move._context.memory.rank_bytes
        objects = 2**15 * (op == "add")  # it has a request and views for each piece
        assert used <= plan.temp_bytes + objects, (used, budget, call, op)


def bookkeeping_keeps_the_budget(comm):
    """With many segments, many boxes, several fields, two steps, or a dtype that NumPy swaps."""
    mesh, shape = Mesh({"x": 2}), (16384, 2, 40)
    halo = CustomLayout.with_halo(Layout(mesh, shape, (None, "x")), (2, 0, 0), periodic=True)
    uneven = [S[n * n : n * n + n] for n in range(1, 16)]
    patchy = CustomLayout((256, 256), dict.fromkeys(range(2), (uneven, uneven)))
    partial = Layout(mesh, (360, 360), unreduced="x")
    cyclic, whole = CustomLayout.block_cyclic(partial.shape, 1, (1, 2)), Layout(mesh, partial.shape)
    for src, dst, dtype, budget, method, fields in [
        (Layout(mesh, shape, (None, None, "x")), halo, "f8", 2**11, "packed", 1),
        (Layout(mesh, patchy.shape), patchy, "f8", 0, None, 1),
        (partial, cyclic, "f8", 2**20, None, 1),
        (partial, cyclic, "f8", 2**20, None, 2),
        *((partial, whole, ">c16", 500_000, method, 1) for method in METHODS[1:]),
    ]:
        plan = by(redist.plan(src, dst, dtype, max_temp_bytes=budget), method)
        tiles, outs = (
            [np.ones(end.local_shape(comm.rank), dtype) for _ in range(fields)]
            for end in (src, dst)
        )
        with prepare(plan, comm) as move:
            move(tiles, out=outs)  # fills the caches of Python, NumPy and the plan's figures
        with tracing(), prepare(plan, comm) as move:
            move(tiles, out=outs)
            used = tracemalloc.get_traced_memory()[1] + move._context.memory.rank_bytes
        assert used <= fields * plan.temp_bytes + 2**16, (used, plan)
