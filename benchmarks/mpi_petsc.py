"""Compares filling and adding with PETSc's `globalToLocal` and `localToGlobal`, on random grids.

    mpirun -n 4 python -m benchmarks.mpi_petsc --grids 400

It needs petsc4py, which conda-forge has. With that, `mpi_solvers` also times PETSc's halos.
"""

import argparse
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from petsc4py import PETSc

import redist
from benchmarks.mpi_race import COMM, heading, say
from redist import CustomLayout, Layout, Mesh
from redist.backends.mpi import prepare

ADD = PETSc.InsertMode.ADD_VALUES


def layouts(grid: Any, boundaries: list[str]) -> tuple[Layout, CustomLayout]:
    """Those of a DMDA's global and local vectors. Its x is the last dimension but for `dof`."""
    names = "xyz"[: grid.dim][::-1]
    mesh = Mesh(dict(zip(names, grid.getProcSizes()[::-1], strict=True)))
    split = [tuple(lengths.tolist()) for lengths in grid.getOwnershipRanges()[::-1]]
    owned = Layout(mesh, (*grid.sizes[::-1], grid.dof), tuple(names), split=[*split, "ceil"])
    return owned, CustomLayout.with_halo(
        owned,
        [grid.stencil_width] * grid.dim + [0],
        periodic=[kind == "periodic" for kind in boundaries[::-1]] + [False],
        corners=grid.stencil_type == PETSc.DMDA.StencilType.BOX,
        clip=[kind == "none" for kind in boundaries[::-1]] + [False],
    )


def random_grid(rng: np.random.Generator) -> tuple[Any, list[str], str]:
    """PETSc wants each tile at least as long as the stencil is wide."""
    dim, width = int(rng.integers(1, 4)), int(rng.integers(0, 4))
    counts = np.ones(dim, int)
    for prime in (p for p in range(2, COMM.size + 1) for _ in range(COMM.size)):
        if COMM.size % (counts.prod() * prime) == 0:
            counts[rng.integers(dim)] *= prime
    lengths = [rng.integers(max(width, 1), width + 6, count).tolist() for count in counts]
    boundaries = rng.choice(["none", "ghosted", "periodic"], dim).tolist()
    stencil = str(rng.choice(["star", "box"]))
    grid = PETSc.DMDA().create(
        dof=int(rng.integers(1, 4)),
        sizes=list(map(sum, lengths)),
        proc_sizes=counts.tolist(),
        boundary_type=boundaries,
        stencil_type=stencil,
        stencil_width=width,
        ownership_ranges=lengths,
        comm=COMM,
    )
    return grid, boundaries, stencil


def differences(grid: Any, boundaries: list[str], rng: np.random.Generator) -> list[str]:
    """The values are whole numbers, so the order of a sum does not matter."""
    owned, halo = layouts(grid, boundaries)
    whole, local = grid.createGlobalVec(), grid.createLocalVec()
    tile = whole.array.reshape(owned.local_shape(COMM.rank))
    padded = local.array.reshape(halo.local_shape(COMM.rank))
    found = []

    tile[...], padded[...] = rng.integers(1, 1000, tile.shape), -1
    filled = redist.redistribute(tile, halo, src=owned, comm=COMM, out=padded.copy())
    grid.globalToLocal(whole, local)
    found += ["filling"] * (not np.array_equal(filled, padded))

    tile[...], padded[...] = 0, rng.integers(1, 1000, padded.shape)
    added = redist.redistribute(padded, owned, src=halo, comm=COMM, op="add")
    grid.localToGlobal(local, whole, ADD)
    found += ["adding"] * (not np.array_equal(added, tile))

    with prepare(redist.plan(halo, owned, "f8", op="add"), COMM) as add:
        dims = zip(owned.index(COMM.rank), grid.getGhostRanges()[::-1], strict=False)
        inside = tuple(slice(own.start - first, own.stop - first) for own, (first, _) in dims)
        added = add.start(padded, out=padded[inside]).wait()
    return found + ["adding in place"] * (not np.array_equal(added, tile))


@contextlib.contextmanager
def slabs(
    u: Any, inner: Layout, width: int, periodic: bool, op: str
) -> Iterator[tuple[Callable[[], object], Any]]:
    """PETSc's update of the padded slab `u`, and the array that then has its result.

    It fills in place. It cannot add in place, so it adds `u` to a global vector, which the caller
    would have to clear first; that is not timed.
    """
    grid = PETSc.DMDA().create(
        sizes=inner.shape[::-1],
        proc_sizes=[COMM.size if axes else 1 for axes in inner.axes[::-1]],
        boundary_type=["periodic" if periodic else "ghosted"] * u.ndim,
        stencil_type="box",
        stencil_width=width,
        comm=COMM,
    )
    local, whole = grid.createLocalVec(), grid.createGlobalVec()
    local.placeArray(u.reshape(-1))
    if op == "add":
        tile = whole.array.reshape(inner.tile_shape)
        yield functools.partial(grid.localToGlobal, local, whole, ADD), tile
    else:
        yield functools.partial(grid.localToLocal, local, local), u
    local.resetArray()
    for each in local, whole, grid:
        each.destroy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grids", type=int, default=400)
    args, seen, wrong = parser.parse_args(), Counter(), 0
    say(f"{heading()}, PETSc {'.'.join(map(str, PETSc.Sys.getVersion()))}")
    for seed in range(args.grids):
        grid, boundaries, stencil = random_grid(np.random.default_rng(seed))
        own = differences(grid, boundaries, np.random.default_rng([seed, COMM.rank]))
        if found := sorted({*COMM.allreduce(own)}):
            say(f"grid {seed}, {layouts(grid, boundaries)[1]}: {' and '.join(found)} differ")
        wrong += bool(found)
        seen.update({stencil, *boundaries})
        grid.destroy()
    say(f"{args.grids - wrong} of {args.grids} grids are equal; they had {dict(seen)}")
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
