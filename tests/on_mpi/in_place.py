"""`strategy="in_place"`."""

import itertools
import math
import tracemalloc
from unittest import mock

import numpy as np

import redist
from redist import CustomLayout, Layout, Mesh
from redist.backends.mpi import in_place, prepare
from tests.on_mpi.support import (
    assert_same,
    random_bits,
    random_mesh,
    refused,
    tile_of,
    tracing,
    transpose,
)

IN_PLACE = {"strategy": "in_place"}


def views(plan, rank, tile, order="C"):
    """`tile` and room for its result, in one buffer that has guards on both sides."""
    shapes = tile.shape, plan.dst.local_shape(rank)
    guarded = np.ones(max(map(math.prod, shapes)) + 2, tile.dtype)
    old, new = (guarded[1:][: math.prod(s)].reshape(s, order=order) for s in shapes)
    old[...] = tile
    return old, new, guarded


def problem(random, comm, uneven):
    """Each axis splits a dimension on both sides or on neither. Some ranks may have no tile."""
    ranks = random.permutation(comm.size)[: comm.size - (comm.size > 2 and random.random() < 0.2)]
    mesh, rank = random_mesh(random, ranks), int(random.integers(1 + uneven, 5))
    axes = [axis for axis in mesh.shape if uneven or random.random() < 0.85]
    if uneven:  # pencils: one axis moves to a whole dimension
        axes, places = axes[: rank - 1], random.permutation(rank)
        specs = [
            [[a for a, d in zip(axes, own, strict=False) if d == k] for k in range(rank)]
            for own in (places[1:], [places[0], *places[2:]])
        ]
    else:
        specs = [[[] for _ in range(rank)] for _ in range(2)]
        for spec in specs:
            for axis in random.permutation(axes).tolist():
                spec[random.integers(rank)].append(axis)
    most = round((3e5 / (1 if uneven else mesh.size) ** rank) ** (1 / rank)) + 2
    shape = (random.integers(1, 2 * most, rank) * (1 if uneven else mesh.size)).tolist()
    split = ("balanced", "ceil")[random.random() < 0.3]
    other = mesh if random.random() < 0.7 else Mesh(mesh.shape, random.permutation(ranks))
    return [Layout(m, shape, s, split=split) for m, s in zip((mesh, other), specs, strict=True)]


def random_problems(comm, seeds=range(24)):
    for seed in seeds:
        random = np.random.default_rng(seed)
        src, dst = problem(random, comm, uneven=seed % 2)
        dtype, order = ("f4", "u1", "c16")[seed % 3], "CF"[seed % 5 == 0]
        plan, whole = redist.plan(src, dst, dtype, **IN_PLACE), random_bits(src.shape, dtype)
        with prepare(plan, comm, order=order) as move:
            if comm.rank not in src.mesh:
                assert (move.start(None).wait() if seed % 7 == 0 else move(None)) is None
                continue
            tile, out, guarded = views(plan, comm.rank, tile_of(whole, src, comm.rank), order)
            assert (move.start(tile, out).wait() if seed % 7 == 0 else move(tile, out)) is out
        assert_same(out.copy(), tile_of(whole, dst, comm.rank), (seed, plan))
        assert guarded[0] == guarded[-1] == 1


def a_result_is_a_view_of_its_source(comm):
    (rows, columns), whole = transpose(comm, (240, 360)), random_bits((240, 360), "f8")
    x = {name: tile_of(whole, rows, comm.rank) for name in ("moves", "stays")}
    y = redist.redistribute(x, {"moves": columns, "stays": rows}, src=rows, comm=comm, **IN_PLACE)
    for name, layout in ("moves", columns), ("stays", rows):
        assert_same(y[name], tile_of(whole, layout, comm.rank))
        assert y[name].ctypes.data == x[name].ctypes.data
    with prepare(redist.plan(columns, rows, "f8", **IN_PLACE), comm) as move:
        for field in move([y["moves"], y["moves"].copy()]):
            assert_same(field, tile_of(whole, rows, comm.rank))


def a_permute_touches_only_the_tiles_that_move(comm):
    """The first two ranks swap theirs, in chunks of two lengths."""
    shape, others = (comm.size * 7, 241, 101), range(2, comm.size)
    src, dst = (Layout(Mesh({"x": comm.size}, [a, 1 - a, *others]), shape, ["x"]) for a in (0, 1))
    plan, whole = redist.plan(src, dst, "f8", **IN_PLACE), random_bits(shape, "f8")
    for order, started in itertools.product("CF", (False, True)):
        tile, out, _ = views(plan, comm.rank, tile_of(whole, src, comm.rank), order)
        with (
            prepare(plan, comm, order=order) as move,
            mock.patch.object(in_place, "_gather", wraps=in_place._gather) as gather,
        ):
            got = move.start(tile, out=out).wait() if started else move(tile, out=out)
        assert_same(got, tile_of(whole, dst, comm.rank))
        assert gather.called == (comm.rank < 2)


def the_peak_is_the_plans(comm):
    """Also where tiles have so few rows that one more is a fifth of them."""
    a_result_is_a_view_of_its_source(comm)  # so that nothing is left to import
    mesh = Mesh({"x": comm.size})
    for shape in (
        (2048, 1024),
        (4 * comm.size + 1, 7 * comm.size + 1, 2**13),
        (150001, 4 * comm.size),
    ):
        ends = [Layout(mesh, shape, s, split="balanced") for s in (["x"], [None, "x"])]
        for src, dst in ends, ends[::-1]:
            plan = redist.plan(src, dst, "f8", **IN_PLACE)
            tile, out, _ = views(plan, comm.rank, np.zeros(src.local_shape(comm.rank)))
            with tracing():
                redist.redistribute(tile, dst, plan=plan, out=out, comm=comm)
                peak = tracemalloc.get_traced_memory()[1]
            assert plan.temp_bytes <= plan.peak_tile_bytes / 16
            assert peak < plan.temp_bytes + 2**17, (plan, peak, plan.temp_bytes)


def fields_go_there_and_back_in_one_budget(comm):
    (rows, columns), whole = transpose(comm, (1200, 1200)), random_bits((1200, 1200), "f8")
    plans = [redist.plan(*ends, "f8", **IN_PLACE) for ends in ((rows, columns), (columns, rows))]
    fields = [tile_of(whole, rows, comm.rank) for _ in range(8)]
    with prepare(plans[0], comm) as there, prepare(plans[1], comm) as back, tracing():
        for _ in range(2):
            fields = back.start(there(fields)).wait()
        peak = tracemalloc.get_traced_memory()[1]
    assert peak < plans[0].temp_bytes
    for field in fields:
        assert_same(field, tile_of(whole, rows, comm.rank))


def refusals_touch_nothing(comm):
    (rows, columns), whole = transpose(comm), random_bits((12, 24), "f8")
    tile, last = tile_of(whole, rows, comm.rank), comm.rank == comm.size - 1
    frozen, shape = np.broadcast_to(tile, tile.shape), columns.local_shape(comm.rank)
    ragged = Layout(rows.mesh, (12, 25), ["x"]), Layout(rows.mesh, (12, 25), [None, "x"])
    for x, dst, given, message in [
        (frozen if last else tile, columns, {}, "to be writable"),
        (np.asfortranarray(tile), columns, {}, "contiguous in order 'C'"),
        (tile, columns, {"out": np.zeros(shape)}, "to start where x does"),
        (np.zeros((len(tile), 25)), ragged[1], {"src": ragged[0]}, "one flat buffer of"),
        ([tile, tile], columns, {}, r"x\[0\] overlaps x\[1\]|x\[1\] overlaps x\[0\]"),
        ([tile, tile], [columns, None], {}, "overlaps"),
        (tile, Layout(rows.mesh, (12, 24)), {}, "needs tiles of one size"),
        (tile, CustomLayout.with_halo(columns, 1), {}, "takes no custom layouts"),
        (tile, columns, {"max_temp_bytes": 8}, "too little for .* in place"),
        (tile, columns, {"via": lambda x: x}, "excludes via="),
    ]:
        with refused(message):
            redist.redistribute(x, dst, comm=comm, **{"src": rows} | IN_PLACE | given)
    with refused("excludes tune"):
        redist.tune(rows, columns, "f8", comm=comm, **IN_PLACE)
    with prepare(redist.plan(rows, columns, "f8", **IN_PLACE), comm) as move, refused("overlaps"):
        move([tile, tile])
    assert_same(tile, tile_of(whole, rows, comm.rank))
