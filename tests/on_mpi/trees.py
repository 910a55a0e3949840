"""Trees of tiles."""

import collections
import itertools
import tracemalloc

import numpy as np

import redist
from redist import Layout, Mesh
from redist.backends.mpi import prepare
from tests.on_mpi.support import assert_runs, assert_same, refused, tiles, tracing, transpose

Velocity = collections.namedtuple("Velocity", "u v")


def structure_is_kept(comm):
    src, dst = transpose(comm)
    (a, want_a), (b, want_b) = (tiles(src, dst, dtype, comm.rank) for dtype in ("f4", "c16"))
    items = [("velocity", Velocity(a, b)), ("layers", [(a,), {1: b}, []]), ("step", 7)]
    x = collections.OrderedDict(items[:: -1 if comm.rank else 1])  # filled in another order
    got = redist.redistribute(x, {"velocity": dst, "layers": dst, "step": None}, src=src, comm=comm)
    assert type(got) is collections.OrderedDict and list(got) == list(x)
    assert got["step"] == 7 and type(got["layers"][0]) is tuple and got["layers"][2] == []
    for tile in (got["velocity"].u, got["layers"][0][0]):
        assert_same(tile, want_a)
    for tile in (got["velocity"].v, got["layers"][1][1]):
        assert_same(tile, want_b)
    assert x["layers"][1][1] is b
    assert redist.redistribute({}, dst, src=src, comm=comm) == {}


def a_leaf_in_place_gets_its_own_memory(comm):
    """So does one that is only sliced, though a view would do."""
    rows, _ = transpose(comm)
    whole, partial = (Layout(rows.mesh, rows.shape, unreduced=axes) for axes in ((), "x"))
    for src, dst in [(rows, rows), (whole, rows), (partial, partial)]:
        tile = np.ones(src.local_shape(comm.rank))
        got = list(redist.redistribute([tile, tile], dst, src=src, comm=comm))
        with prepare(redist.plan(src, dst, "f8"), comm) as move:
            got += move(tile), move(tile), move.start(tile).wait(), *move([tile, tile])
        for a, b in itertools.combinations([tile, *got], 2):
            assert (b == 1).all() and not np.shares_memory(a, b)


def mismatches_name_the_path(comm):
    src, dst = transpose(comm)
    tile, _ = tiles(src, dst, "f4", comm.rank)
    x = {"w": [tile, tile], "b": tile}
    with refused(r"dst\['w'\] is a list with length 1, but x\['w'\] is a list with length 2"):
        redist.redistribute(x, {"w": [dst], "b": dst}, src=src, comm=comm)
    with refused(r"src is a dict with keys \['w'\], but x is a dict with keys \['b', 'w'\]"):
        redist.redistribute(x, dst, src={"w": src}, comm=comm)
    with refused(r"dst\['b'\] is a tuple with length 2, but x\['b'\] is a leaf"):
        redist.redistribute(x, {"w": dst, "b": (None, "x")}, src=src, comm=comm)
    with refused("disagree about which leaves to move"):
        redist.redistribute(x if comm.rank else x["w"], dst, src=src, comm=comm)
    x["w"][1] = tile.T if comm.rank else tile
    with refused(r"rank 1: x\['w'\]\[1\] has shape \(24, 6\)"):
        redist.redistribute(x, dst, src=src, comm=comm, donate=True)
    assert x["b"] is tile and x["w"][0] is tile
    x["w"][1] = x
    with refused("the depth of x"):
        redist.redistribute(x, dst, src=src, comm=comm)


def donation_frees_each_source(comm):
    src, dst = transpose(comm, (256, 512))
    tile, want = tiles(src, dst, "f8", comm.rank)
    redist.redistribute(tile, dst, src=src, comm=comm)
    peaks = {}
    for donate in (False, True):
        with tracing():
            x = {"layers": [tile.copy() for _ in range(10)]}
            got = redist.redistribute(x, dst, src=src, comm=comm, donate=donate)
            peaks[donate] = tracemalloc.get_traced_memory()[1] / tile.nbytes
        for layer in got["layers"]:
            assert_same(layer, want)
    assert peaks[True] < 13 and peaks[False] >= 20, peaks


def other_meshes(comm):
    """From ranks 0 and 1 to rank 2, which starts with nothing and so knows no dtype."""
    src = Layout(Mesh({"x": 2}), (5, 3), ("x",))
    dst = Layout(Mesh({"y": 1}, devices=[2]), (5, 3))
    (a, want_a), (b, want_b) = (tiles(src, dst, dtype, comm.rank) for dtype in (">i2", "c8"))
    x = None if comm.rank == 2 else {"a": a, "b": b}
    got = redist.redistribute(x, {"a": dst, "b": dst}, src=src, comm=comm)
    assert_same(got["a"], want_a)
    assert_same(got["b"], want_b)
    assert_same(redist.redistribute(got["a"], src, src=dst, comm=comm), a)
    with refused("rank 2: x must be None on a rank outside the mesh"):
        redist.redistribute(np.zeros(3) if a is None else a, dst, src=src, comm=comm)
    with refused(r"disagree about the dtype of x: rank 1 has dtype\('complex64'\)"):
        redist.redistribute(b if comm.rank == 1 else a, dst, src=src, comm=comm)


def idle_ranks(comm):
    """Beside any mesh, whether or not it lists its devices."""
    meshes = [Mesh({"x": 2}, devices) for devices in (None, [0, 1], [1, 0], [1, 2], [2, 0])]
    for mesh in [*meshes, Mesh({"x": 1})]:
        dst = Layout(mesh, (4, 6), (None, "x"))
        for src in (Layout(mesh, (4, 6), ("x",)), Layout(mesh, (4, 6), unreduced="x")):
            tile, want = tiles(src, dst, "f4", comm.rank)
            assert_same(redist.redistribute(tile, dst, src=src, comm=comm), want)
            x = None if tile is None else [tile]
            assert_same(redist.redistribute(x, [dst], src=src, comm=comm, donate=True)[0], want)
            assert_runs(redist.plan(src, dst, "f4"), comm)
    src, dst = Layout(meshes[0], (4,), ("x",)), Layout(meshes[0], (4,))
    best = redist.tune(src, dst, "f4", comm=comm)
    assert_runs(best, comm, [best.schedule.method])
    with refused("^rank 2: x must be None on a rank outside the mesh.*use a mesh that has it"):
        redist.redistribute(np.zeros(2), dst, src=src, comm=comm)


def out_is_filled_in_place(comm):
    src, dst = transpose(comm, (256, 512))
    tile, want = tiles(src, dst, "f8", comm.rank)
    padded = np.zeros((258, 258, 2))
    out = {"w": [padded[1:-1, 1:-1, 0], padded[1:-1, 1:-1, 1]], "new": None, "step": None}
    x, targets = {"w": [tile, tile], "new": tile, "step": 7}, {"w": dst, "new": dst, "step": None}
    got = redist.redistribute(x, targets, src=src, comm=comm, out=out)
    assert got["w"][0] is out["w"][0] and got["step"] == 7 and not padded[0].any()
    for result in (*out["w"], got["new"]):
        assert_same(result, want)

    alone = Layout(Mesh({"y": 1}, devices=[1]), src.shape)
    whole = np.zeros(src.shape) if comm.rank == 1 else None
    assert redist.redistribute(tile, alone, src=src, comm=comm, out=whole) is whole
    assert_same(whole, tiles(src, alone, "f8", comm.rank)[1])


def a_refused_out_is_not_written(comm):
    src, dst = transpose(comm, (12, 12))
    a, b = (tiles(src, dst, "f4", comm.rank)[0] for _ in range(2))
    good, other = np.zeros((2, 12, 6), "f4")
    for bad, message in [
        (other.T, r"out\['b'\] has shape \(6, 12\)"),
        (other.astype("f2"), r"out\['b'\] has dtype float16"),
        (np.broadcast_to(other, other.shape), r"out\['b'\] must be a writable array"),
        (a.reshape(12, 6), r"out\['b'\] overlaps x\['a'\]"),
        (good[::-1], r"out\['.'\] overlaps out\['.'\]"),
        ([other], r"out\['b'\] is a list with length 1, but x\['b'\] is a leaf"),
    ]:
        out = {"a": good, "b": bad if comm.rank else other}
        with refused(f"rank 1: {message}"):
            redist.redistribute({"a": a, "b": b}, dst, src=src, comm=comm, out=out)
        assert not good.any() and not other.any()
