"""`via=`."""

import dataclasses
import functools
import itertools
import tracemalloc
import weakref
from collections import OrderedDict
from unittest import mock

import ml_dtypes
import numpy as np
from mpi4py import MPI

import redist
from benchmarks.conversions_catalogue import Sizes
from redist import CustomLayout, Layout, Mesh
from redist._mpi import via as front
from redist.backends.mpi import prepare
from redist.backends.mpi.comm import context_of
from redist.backends.mpi.methods import pipeline, select
from redist.backends.mpi.via import ViaProgram
from redist.typesys import Schedule
from tests.host_conversions import Case, lacking_bytes, random_case, real_cases
from tests.on_mpi.support import assert_same, refused, tracing, transpose

FOUR = Mesh({"a": 2, "b": 2})
SMALL = Sizes(4, 32, 48, 16, 2, 6, 4, 4, 50, 4)
LARGE = Sizes(4, 1024, 1792, 16, 2, 96, 4, 4, 4020, 128)


def own(trees, comm):
    return [tiles.get(comm.rank) for tiles in trees]


def assert_all_same(got, wanted, context=""):
    for tile, want in zip(got, wanted, strict=True):
        assert_same(tile, want, context)


def call(case, tiles, comm, **options):
    return redist.redistribute(tiles, case.dst, src=case.src, comm=comm, via=case.via, **options)


def real_conversions_are_exact_and_at_the_bound(comm):
    """Each segment is counted as it arrives."""
    unpack, received, ratios = pipeline.unpack, [], []

    def counting(segment, *where, adds):
        received.append(segment.nbytes)
        unpack(segment, *where, adds=adds)

    streamed = mock.patch.object(select, "_method", lambda *_: "shared")
    for name, case in real_cases(SMALL, FOUR):
        tiles, wanted, other = own(case.given(), comm), own(case.wanted(), comm), comm.Dup()
        assert_all_same(call(case, tiles, comm), wanted, name)
        received.clear()
        with streamed, mock.patch.object(pipeline, "unpack", counting):
            assert_all_same(call(case, tiles, other), wanted, name)
        other.Free()
        ratios.append((sum(received), lacking_bytes(case)[comm.rank]))
    assert all(got == least for got, least in ratios) and any(map(any, ratios)), ratios


def in_other_strides(tile, seed):
    """An array with its values: column-major, or inside a larger one, or backwards."""
    if tile is None or not tile.ndim:
        return tile if tile is None else tile.copy()
    larger = np.zeros([n + 2 for n in tile.shape], tile.dtype, order="CF"[seed % 2])
    view = larger[(slice(1, -1),) * tile.ndim][:: -1 if seed % 3 else 1]
    view[...] = tile
    return view


def random_chains(comm, seeds=range(8)):
    """By every way to call, with ranks outside either mesh, and each rank with its own strides."""
    meshes = [Mesh({"x": comm.size}), Mesh({"y": comm.size - 1}, range(comm.size - 1, 0, -1))]
    meshes += [FOUR] * (comm.size == 4)
    for seed in seeds:
        case = random_case(seed, meshes, custom=seed % 2)
        tiles, wanted = own(case.given(), comm), own(case.wanted(), comm)
        assert_all_same(call(case, tiles, comm), wanted, seed)

        plan = redist.plan(case.src, case.dst, case.arrays[0].dtype, via=case.via)
        tiles = [in_other_strides(tile, seed + comm.rank) for tile in tiles]
        outs = [in_other_strides(t if t is None else np.zeros_like(t), seed // 2) for t in wanted]
        got = redist.redistribute(tiles, case.dst, comm=comm, plan=plan, out=outs)
        assert all(a is b for a, b in zip(got, outs, strict=True))
        assert_all_same(outs, wanted, seed)
        with prepare(plan, comm, check=bool(seed % 3), order="CF"[seed // 2 % 2]) as move:
            assert_all_same(move(tiles), wanted, seed)
            assert_all_same(move.start(tiles).wait(), wanted, seed)


def conversions_go_chunk_by_chunk(comm):
    """At either end or both, around one step or several, with a chunk left over."""
    whole = np.random.default_rng(0).normal(size=(28, 44)).astype("f4")
    chains = [["f2"], ["f8"], ["f2", "f8"]]
    specs = [(["a", "b"], ["b"]), (["a"], [None, ("b", "a")]), (["a"], ["a", "b"])]
    for number, (chain, ends) in enumerate(itertools.product(chains, specs)):
        src, dst = ([Layout(FOUR, whole.shape, spec)] for spec in ends)
        case = Case([whole], functools.partial(cast_in_turn, chain), src, dst)
        strategy = ("collectives", "exchange")[number % 2]
        plan = redist.plan(src, dst, "f4", via=case.via, strategy=strategy)
        [part] = plan.parts
        chunked = dataclasses.replace(part.move.plan, schedule=Schedule((3, 4)))
        parts = (part._replace(move=part.move._replace(plan=chunked)),)
        for order in "CF":
            with prepare(dataclasses.replace(plan, parts=parts), comm, order=order) as move:
                assert_all_same(move(own(case.given(), comm)), own(case.wanted(), comm), number)
                assert [each._chunks.count > 1 for each in move._program._programs.values()] == [1]


def cast_in_turn(chain, x):
    return [functools.reduce(lambda y, dtype: y.astype(dtype), chain, x[0])]


def many_random_chains(comm):
    random_chains(comm, range(8, 64))


def peak_bytes(case, comm, **options):
    """Those of a second call, with the shared memory, and those of the largest tile."""
    tiles, wanted, other = own(case.given(), comm), own(case.wanted(), comm), comm.Dup()
    outs = list(map(np.zeros_like, wanted))
    call(case, tiles, other, out=outs, **options)
    with tracing():
        call(case, tiles, other, out=outs, **options)
        used = tracemalloc.get_traced_memory()[1] + context_of(other).memory.rank_bytes
    other.Free()
    assert_all_same(outs, wanted)
    return used, comm.allreduce(max(tile.nbytes for tile in tiles + wanted), MPI.MAX)


def uneven_cases():
    """Chunks cannot divide these, so they are cut in halves."""
    whole = np.arange(1023 * 2045, dtype="f4").reshape(1023, 2045)
    rows, columns = (Layout(FOUR, whole.shape, spec) for spec in (["a", "b"], [None, ("a", "b")]))
    cyclic = CustomLayout.block_cyclic(whole.shape, 32, (2, 2))
    yield "narrowed", Case([whole], lambda x: [x[0].astype(ml_dtypes.bfloat16)], [rows], [columns])
    yield "widened", Case([whole], lambda x: [x[0].astype("f8") * 3], [rows], [cyclic])
    yield "in place", Case([whole], lambda x: [x[0] * 3], [rows], [rows])


def temporaries_keep_the_budget(comm):
    for name, case in [*real_cases(LARGE, FOUR), *uneven_cases()]:
        used, tile = peak_bytes(case, comm)
        assert used <= 2 * tile, (name, used, tile)
        used, _ = peak_bytes(case, comm, max_temp_bytes=tile // 8)
        assert used <= tile // 8, (name, used, tile // 8)


def fused(x):
    xp = x["a"].__array_namespace__()
    return {"first": x["a"].T, "second": xp.concatenate([x["a"], x["b"]]), "third": x["c"] * 2}


def problem(comm):
    src, _ = transpose(comm)
    wholes = {name: np.arange(288.0).reshape(12, 24) + k for k, name in enumerate("abcd")}
    made = fused(wholes)
    dst = {name: Layout(src.mesh, y.shape, [None, "x"]) for name, y in made.items()}
    x = {name: whole[src.index(comm.rank)].copy() for name, whole in wholes.items()}
    return x, src, dst, {name: y[dst[name].index(comm.rank)] for name, y in made.items()}


def a_donated_source_goes_after_its_last_use(comm):
    x, src, dst, wanted = problem(comm)
    tiles, alive, new_tile = {name: weakref.ref(x[name]) for name in x}, [], ViaProgram.new_tile

    def watching(*arguments):
        alive.append("".join(name for name in tiles if tiles[name]() is not None))
        if fails and len(alive) == 3 and comm.rank:
            raise MemoryError
        return new_tile(*arguments)

    with mock.patch.object(ViaProgram, "new_tile", watching):
        fails = False
        got = redist.redistribute(x, dst, src=src, comm=comm, via=fused, donate=True)
        assert alive == ["abcd", "abcd", "cd"] and [k for k in x if x[k] is not None] == ["d"]
        assert_all_same(got.values(), wanted.values())

        fails, x, partial = True, problem(comm)[0], None
        alive.clear()
        try:
            redist.redistribute(x, dst, src=src, comm=comm, via=fused, donate=True)
        except redist.RedistError as error:
            partial = error.partial
    sources, results = partial
    assert sources["a"] is sources["b"] is results["third"] is None and sources["c"] is x["c"]
    assert_same(results["second"], wanted["second"])


def what_is_none_in_x_and_src_is_no_leaf(comm):
    x, src, dst, wanted = problem(comm)
    x, src = x | {"bias": None}, dict.fromkeys(x, src) | {"bias": None}
    got = redist.redistribute(x, dst, src=src, comm=comm, via=fused, donate=True)
    assert_all_same(got.values(), wanted.values())


def repeated_calls_are_cached(comm):
    """They are traced again but planned once, even where one rank alone has a new function."""
    x, src, dst, wanted = problem(comm)
    via = mock.Mock(fused, side_effect=fused)  # a mock that has every attribute passes for jitted
    with mock.patch.object(front, "planned", wraps=front.planned) as planned:
        other = comm.Dup()
        for number in range(3):
            new = (lambda x: fused(x)) if comm.rank and number == 2 else via
            got = redist.redistribute(x, dst, src=src, comm=other, via=new)
            assert_all_same(got.values(), wanted.values())
        other.Free()
    assert (via.call_count, planned.call_count) == (2 if comm.rank else 3, 1)


def refusals_reach_every_rank(comm):
    x, src, dst, wanted = problem(comm)
    out, last = {name: np.zeros_like(tile) for name, tile in wanted.items()}, comm.rank == 1
    plan = redist.plan(dict.fromkeys(x, src), dst, "f8", via=fused)

    def failing(x):
        raise KeyError("w")

    def swapped(x):
        return fused(x | {"b": x["d"]})

    for message, change in [
        ("^rank 1: via failed .* KeyError", {"via": failing if last else fused}),
        ("disagree about what via and dst make of x", {"via": swapped if last else fused}),
        (
            "disagree about which function",
            {"via": None, "dst": src, "out": None} if last else {},
        ),
        (r"^rank 1: x\['b'\] has shape", {"x": x | {"b": x["b"][last:]}}),
        (r"disagree about the dtype of x\['c'\]", {"x": x | {"c": x["c"].astype("df"[last])}}),
        (
            r"^rank 1: out\['third'\] has dtype",
            {"out": out | {"third": out["third"].view("dq"[last])}},
        ),
        (r"out\['third'\] overlaps x\['c'\]", {"out": out | {"third": x["c"].reshape(12, 12)}}),
        (r"src\['a'\] must be a redist.Layout", {"src": None}),
        ("too little for via", {"max_temp_bytes": 0}),
        ("src is a dict .* but x is a leaf", {"plan": plan, "via": None, "x": x["a"]}),
        ("excludes via=", {"plan": plan}),
        (r"dst\['first'\] is .* the plan is for", {"plan": plan, "via": None, "dst": src}),
    ]:
        arguments = {"x": x, "dst": dst, "src": src, "via": fused, "out": out} | change
        with refused(message):
            redist.redistribute(**arguments, comm=comm, donate=True)
        assert not any(map(np.any, out.values())) and all(t is not None for t in x.values())
    try:
        redist.redistribute(x, dst, comm=comm, plan=plan, out=out | ({"third": 0} if last else {}))
    except redist.RedistError as error:
        attributes = vars(error)
    assert "partial" not in attributes
    other = redist.plan(dict.fromkeys(x, src), dst, "f8", via=swapped)
    with refused("disagree about the plan"):
        prepare(other if last else plan, comm)
    with prepare(plan, comm) as move:
        with refused(r"^rank 1: tile is a dict with keys \['a'\], but src is a dict"):
            move({"a": x["a"]} if last else x)
        with refused("src is a dict .* but tile is a leaf"):
            move(x["a"])
        assert move(x, out=out)["first"] is out["first"]
    assert_all_same(out.values(), wanted.values())


def ranks_must_order_their_leaves_alike(comm):
    """Or one's first leaf would be put together with another's second."""
    x, src, _, _ = problem(comm)
    x = OrderedDict((name, x[name]) for name in ("ab", "ba")[comm.rank])
    how = {"src": OrderedDict.fromkeys(x, src), "dst": src, "via": lambda x: [*x.values()]}
    with refused("disagree about the order of the leaves"):
        redist.redistribute(x, comm=comm, **how)
    with refused("disagree about the plan"):
        prepare(redist.plan(dtype="f8", **how), comm)


def a_reshape_copies_a_tile_only_without_a_budget(comm):
    """Where it cannot tell the rows apart, it needs them end to end."""
    mesh, whole = Mesh({"x": 2}), np.arange(70.0).reshape(10, 7)
    ends = [Layout(mesh, (10, 7), ["x"])], [Layout(mesh, (7, 10), ["x"])]
    case = Case([whole], lambda x: [x[0].reshape(7, 10)], *ends)
    tiles, wanted = own(case.given(), comm), own(case.wanted(), comm)
    assert_all_same(call(case, tiles, comm, max_temp_bytes=2**20), wanted)
    strided, out = [np.asfortranarray(tiles[0])], [np.zeros_like(wanted[0], order="F")]
    assert_all_same(call(case, strided, comm, out=out), wanted)
    with refused("takes a copy of the tile"):
        call(case, strided, comm, max_temp_bytes=2**20)
