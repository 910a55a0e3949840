"""`load` and `save`."""

import contextlib
import os
import shutil
import sys
import tempfile
import tracemalloc
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from redist import CustomLayout, Layout, Mesh, load, redistribute, save
from redist._storage import pipeline
from tests.on_mpi.support import (
    assert_same,
    random_bits,
    random_layout,
    random_mesh,
    refused,
    tile_of,
    tiles,
    tracing,
    transpose,
)
from tests.stored import Counted, Failing


@contextlib.contextmanager
def shared_folder(comm):
    folder = Path(comm.bcast(None if comm.rank else tempfile.mkdtemp()))
    yield folder
    comm.Barrier()
    if not comm.rank:
        shutil.rmtree(folder)


def any_layout(random, comm, shape):
    mesh = random_mesh(random, random.permutation(comm.size)[: random.integers(1, comm.size + 1)])
    plain, kind = random_layout(random, mesh, shape), random.integers(4)
    if kind == 0:
        grid = random.permutation([comm.size, *[1] * (len(shape) - 1)]).tolist()
        return CustomLayout.block_cyclic(shape, random.integers(1, 4, len(shape)).tolist(), grid)
    if kind == 1:
        widths, periodic = (random.integers(n, size=len(shape)).tolist() for n in (3, 2))
        return CustomLayout.with_halo(plain, widths, periodic)
    if kind == 2:
        return CustomLayout(shape, {rank: plain.index(rank) for rank in mesh.devices})
    return plain


def check_both_ways(comm, random, arrays, via, given, src, wanted, dst):
    stores = [Counted.drawn(random, x) for x in arrays]
    for tile, want in zip(load(stores, dst, via, comm), wanted, strict=True):
        assert_same(tile, want.get(comm.rank))
    assert all(comm.allreduce(store.counts).max() <= 1 for store in stores)

    results = list(map(np.asarray, via(arrays) if via else arrays))
    stores = [Counted.drawn(random, np.zeros_like(y)) for y in results]
    save(stores, [each.get(comm.rank) for each in given], via, src, comm)
    for store, y in zip(stores, results, strict=True):
        assert (comm.allreduce(store.counts) == 1).all()
        assert_same(store.array[store.counts > 0], y[store.counts > 0])


@mock.patch.object(pipeline.Budget, "slab", 512)
def random_layouts(comm):
    from redist.testing._oracle import scatter

    for seed in range(30):
        random = np.random.default_rng(seed)
        shape = random.integers(1, 14, random.integers(1, 4)).tolist()
        x = random_bits(shape, ("f4", "c16", "i1", "i2, f8")[seed % 4], seed)
        src, dst = (any_layout(random, comm, shape) for _ in range(2))
        given, wanted = scatter(src, [x], ghosts=False), scatter(dst, [x])
        check_both_ways(comm, random, [x], None, [given], [src], [wanted], [dst])


@mock.patch.object(pipeline.Budget, "slab", 1024)
def random_chains(comm):
    from tests.host_conversions import random_case

    meshes = [Mesh({"a": comm.size}), Mesh({"a": comm.size - 1}, range(1, comm.size))]
    for seed in range(12):
        case = random_case(seed, meshes, custom=seed % 2)
        ends = case.given(), case.src, case.wanted(), case.dst
        check_both_ways(comm, np.random.default_rng(seed), case.arrays, case.via, *ends)


def partial_sums(comm):
    rows, _ = transpose(comm)
    sums = Layout(rows.mesh, rows.shape, unreduced=["x"])
    addend, total = tiles(sums, Layout(rows.mesh, rows.shape), "f8", comm.rank)
    save(store := None if comm.rank else np.zeros_like(total), addend, src=sums, comm=comm)
    assert comm.rank or np.array_equal(store, total)
    assert np.array_equal(comm.allreduce(load(total, sums, comm=comm)), total)


def unused_corners_stay_zero(comm):
    rows, _ = transpose(comm)
    star = CustomLayout.with_halo(rows, [(1, 2), 1], periodic=True, corners=False)
    for dtype in "i4", "S4", "V4", "i4, S4":
        whole = random_bits(rows.shape, dtype)
        wanted = redistribute(tile_of(whole, rows, comm.rank), star, src=rows, comm=comm)
        assert_same(load(whole, star, comm=comm), wanted)


def each_field_of_a_record_has_its_byte_order(comm):
    rows, _ = transpose(comm)
    whole = random_bits(rows.shape, "i4, i2")
    tile = tile_of(whole, rows, comm.rank)
    with shared_folder(comm) as folder:
        if not comm.rank:
            np.save(folder / "a.npy", whole.astype(">i4, <i2"))
        comm.Barrier()
        assert_same(load(folder / "a.npy", rows, comm=comm), tile)
        save(np.load(folder / "a.npy", "r+"), tile[:, ::-1], src=rows, comm=comm)
        assert np.array_equal(np.load(folder / "a.npy").astype(whole.dtype), whole[:, ::-1])


class Flow(NamedTuple):
    u: object
    v: object


def paths_need_no_jax(comm):
    from safetensors.numpy import load_file

    rows, columns = transpose(comm, (300, 240))
    whole = random_bits(rows.shape, "f8")
    tile = np.asfortranarray(tile_of(whole, columns, comm.rank))
    with shared_folder(comm) as folder:
        save(folder / "a.npy", tile, src=columns, comm=comm)
        assert_same(np.load(folder / "a.npy"), whole)
        mine = tile_of(whole, rows, comm.rank)
        assert_same(load(folder / "a.npy", rows, comm=comm), mine)
        save(folder / "a.safetensors", {"fields": (tile, tile)}, src=columns, comm=comm)
        assert_same(load_file(folder / "a.safetensors")["fields.1"], whole)
        got = load(folder / "a.safetensors", {"fields": [None, columns]}, comm=comm)
        assert_same(got["fields"][1].T.copy(), tile.T)
        assert load(folder / "a.safetensors", rows, comm=comm).keys() == {"fields.0", "fields.1"}
        save(folder / "b.safetensors", Flow(tile.astype(">f8"), tile), src=columns, comm=comm)
        assert_same(load_file(folder / "b.safetensors")["u"], whole)
        assert_same(load(folder / "b.safetensors", Flow(rows, None), comm=comm).u, mine)
    assert "jax" not in sys.modules


def a_restart_file_goes_from_four_ranks_to_three(comm):
    import h5py

    shape = (24, 21, 10)
    whole, cyclic = random_bits(shape, "f8"), CustomLayout.block_cyclic(shape, (4, 2, 3), (2, 2, 1))
    pencils = Layout(Mesh({"r": 3, "c": 1}), shape, (None, "r", "c"), split="balanced")
    grid = np.ix_(*(np.r_[(*np.atleast_1d(cuts),)] for cuts in cyclic.index(comm.rank)))
    with shared_folder(comm) as folder:
        with contextlib.nullcontext() if comm.rank else h5py.File(folder / "a.h5", "w") as file:
            if file:
                file.create_dataset("u", shape, "f8", chunks=(8, 8, 8), compression="gzip")
            save(file, {"u": whole[grid]}, src=cyclic, comm=comm, max_temp_bytes=2**18)
        three = comm.Split(comm.rank < 3)
        if comm.rank < 3:
            with h5py.File(folder / "a.h5") as file:
                assert_same(file["u"][...], whole)
                got = load(file, {"u": pencils}, comm=three)
            assert_same(got["u"], tile_of(whole, pencils, comm.rank))
        three.Free()


def buffers_keep_the_budget_at_any_size(comm):
    budget = 2**23
    with shared_folder(comm) as folder:
        for length in (2**11, 10 * 2**11):
            _, columns = transpose(comm, (length, 2**10))
            tile = np.ones(columns.local_shape(comm.rank))
            with tracing():
                save(folder / "a.npy", tile, src=columns, comm=comm, max_temp_bytes=budget)
                saving = tracemalloc.get_traced_memory()[1]
                got = load(folder / "a.npy", columns, comm=comm, max_temp_bytes=budget)
                loading = tracemalloc.get_traced_memory()[1] - got.nbytes
            assert_same(got, tile)

            assert max(saving, loading) < budget, (length, saving, loading)


def errors_reach_every_rank(comm):
    import h5py

    rows, columns = transpose(comm, (300, 240))
    whole, last = random_bits(rows.shape, "f8"), comm.rank == comm.size - 1
    tile, small = tile_of(whole, rows, comm.rank), {"max_temp_bytes": 2**18, "comm": comm}
    with shared_folder(comm) as folder:
        save(path := folder / "a.npy", tile, src=rows, comm=comm)
        for message, source, dst in [
            (
                f"^rank {comm.size - 1}: cannot open .*: No such",
                folder / "b.npy" if last else path,
                rows,
            ),
            (r"dst has shape \(12, 24\), but .*a.npy has", path, transpose(comm)[0]),
            ("disagree about the arrays", path, columns if last else rows),
            ("disagree about the arrays", Counted(whole, (9 if last else 8, 8)), rows),
            ("dst must be a redist.Layout", path, "rows"),
            ("cannot read source: Input/output", Failing(whole, 2 if last else 999), columns),
        ]:
            with refused(message):
                load(source, dst, **small)

        full = mock.Mock(side_effect=OSError(28, "No space left on device"))
        for call in ("os.pwritev", "os.fsync"):
            with mock.patch(call, full) if last else contextlib.nullcontext(), refused("No space"):
                save(path, np.zeros_like(tile), src=rows, **small)
        with refused("on a file system that they share"):
            save(folder / "b.npy" if last else path, tile, src=rows, comm=comm)
        with refused("disagree about whether target is a path"):
            save(None if last else path, tile, src=rows, comm=comm)
        with refused("cannot be moved"):
            save(
                path,
                tile if last else None,
                src=CustomLayout(rows.shape, {comm.size - 1: rows.index(0)}),
                comm=comm,
            )
        comm.Barrier()
        assert os.listdir(folder) == ["a.npy"]
        assert_same(np.load(path), whole)
        comm.Barrier()
        with h5py.File(folder / f"{comm.rank}.h5", "w") as file, refused("serial HDF5"):
            save(file.create_dataset("u", rows.shape, "f8"), tile, src=rows, comm=comm)
