"""What a solver's time step asks of redist on MPI, beside what its author would write by hand.

    mpirun -n 2 python -m benchmarks.mpi_solvers small orders halos sums heat cyclic

Every result is first checked against NumPy. A figure is the other system's time over redist's.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean
from typing import Any

import numpy as np

import redist
from benchmarks import mpi_peers
from benchmarks.mpi import DTYPE, numbered_tile, random_problems, transposes
from benchmarks.mpi_race import COMM, heading, race, say
from examples import heat_mpi
from redist import CustomLayout, Layout, Mesh
from redist.backends.mpi import prepare
from redist.typesys.text.printing import format_bytes

Times = dict[str, float]
Row = tuple[str, list[Times]]  # a title, and the times on each of its problems


def _prepared(src: Any, dst: Any, dtype: Any = DTYPE, op: str = "copy", **options: Any) -> Any:
    return prepare(redist.plan(src, dst, dtype, op=op, topology="mpi"), COMM, **options)


def _raced(runs: dict[str, tuple[Any, Any, Any]], want: Any, rounds: int) -> Times:
    """Each system is a function, its tile and its `out`."""
    for name, (run, tile, out) in runs.items():
        if out is not tile:
            out.fill(-1)
        run(tile, out)
        if name != "copy" and not np.array_equal(out, want):
            raise RuntimeError(f"{name} is wrong")
    return race({name: functools.partial(*call) for name, call in runs.items()}, rounds)


def small(rounds: int, seed: int) -> Iterator[Row]:
    def times(src: Layout, dst: Layout) -> Times:
        tile, want = numbered_tile(src), numbered_tile(dst)
        with (
            _prepared(src, dst, check=False) as unchecked,
            _prepared(src, dst) as checked,
            mpi_peers.alltoallw(src, dst, DTYPE, COMM) as peer,
        ):
            systems = {"redist": unchecked, "Alltoallw": peer, "check=True": checked}
            out = np.empty_like(want)
            return _raced({name: (run, tile, out) for name, run in systems.items()}, want, rounds)

    for nbytes in (2**10, 2**12, 2**14, 2**16):
        sets = {"transposes": transposes(nbytes), "random": random_problems(nbytes, 20, seed)}
        for title, problems in sets.items():
            yield f"{format_bytes(nbytes)}, {title}", list(itertools.starmap(times, problems))


def orders(rounds: int, seed: int) -> Iterator[Row]:
    def times(src: Layout, dst: Layout) -> tuple[Times, Times, Times]:
        rows, want = numbered_tile(src), numbered_tile(dst)
        columns, out, out_f = np.asfortranarray(rows), np.empty_like(want), np.asfortranarray(want)
        with (
            _prepared(src, dst) as plain,
            _prepared(src, dst, order="F") as fortran,
            mpi_peers.alltoallw(src, dst, DTYPE, COMM) as peer,
            mpi_peers.local_copy(src, dst, DTYPE, COMM) as copy,
        ):

            def then_copy(tile: Any, result: Any) -> None:
                peer(tile, out)
                np.copyto(result, out)

            races = [
                {
                    "redist": (plain, rows, out),
                    "Alltoallw": (peer, rows, out),
                    "copy": (copy, rows, out),
                },
                {
                    "redist": (fortran, columns, out_f),
                    "row-major": (plain, rows, out),
                    "without order=": (plain, columns, out_f),
                },
                {"redist": (fortran, rows, out_f), "Alltoallw, copy": (then_copy, rows, out_f)},
            ]
            first, second, third = (_raced(runs, want, rounds) for runs in races)
            return first, second, third

    titles = "row-major", "Fortran in and out", "row-major in, Fortran out"
    sets = {"transposes": transposes(2**26), "random": random_problems(2**26, 10, seed)}
    for name, problems in sets.items():
        columns = zip(*itertools.starmap(times, problems), strict=True)
        yield from ((f"{title}, {name}", list(c)) for title, c in zip(titles, columns, strict=True))


def _slabs(shape: tuple[int, ...], dim: int) -> Layout:
    return Layout(Mesh({"x": COMM.size}), shape, [None] * dim + ["x"])


def halos(rounds: int, seed: int, op: str = "copy") -> Iterator[Row]:
    def times(shape: tuple[int, ...], dim: int, width: int, periodic: bool) -> Times:
        inner, inside = _slabs(shape, dim), (slice(width, -width),) * len(shape)
        halo = CustomLayout.with_halo(inner, width, periodic)
        numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
        padded = np.pad(numbers, width, "wrap" if periodic else "constant")
        tiles = [
            padded[tuple(slice(s.start, s.stop + 2 * width) for s in inner.index(rank))]
            for rank in range(COMM.size)
        ]
        if op == "add":  # every copy of an element has its number
            copies = sum(np.bincount(tile.ravel(), minlength=numbers.size + 1) for tile in tiles)
            start, own = tiles[COMM.rank], tiles[COMM.rank][inside]
            want = own * copies[own]
        else:
            start, want = np.pad(tiles[COMM.rank][inside], width), tiles[COMM.rank]
        u = np.empty(start.shape)  # all systems share it, so none is favoured by its addresses
        out, flags = u[inside] if op == "add" else u, [periodic] * len(shape)
        with contextlib.ExitStack() as stack:
            move = _prepared(halo, inner if op == "add" else halo, "f8", op, check=False)
            systems = {
                "redist": stack.enter_context(move),
                "Sendrecv": mpi_peers.sendrecvs(u, dim, width, flags, COMM, op),
            }
            runs = {name: (functools.partial(run, u, out), out) for name, run in systems.items()}
            if importlib.util.find_spec("petsc4py"):
                from benchmarks import mpi_petsc

                runs["PETSc"] = stack.enter_context(mpi_petsc.slabs(u, inner, width, periodic, op))
            for name, (run, result) in runs.items():
                u[...] = start
                run()
                if not np.array_equal(result, want):
                    raise RuntimeError(f"{name} is wrong")
            u[...] = 0  # or repeated sums would overflow
            calls = {name: run for name, (run, _) in runs.items()}
            # PETSc passes over the whole tile, so whatever came next would find the caches cold.
            petsc = race({"PETSc": calls.pop("PETSc")}, min(rounds, 7)) if "PETSc" in calls else {}
            return race(calls, rounds) | petsc

    for shape in [(64,) * 2, (512,) * 2, (4096,) * 2, (32,) * 3, (128,) * 3, (256,) * 3]:
        for width in (1, 2):
            cases = itertools.product([0, len(shape) - 1], [width], [False, True])
            yield f"{shape}, width {width}", [times(shape, *case) for case in cases]


def sums(rounds: int, seed: int) -> Iterator[Row]:
    return halos(rounds, seed, "add")


def heat(rounds: int, seed: int) -> Iterator[Row]:
    def times(side: int) -> Times:
        inner, periodic = _slabs((side, side), 0), [False, True]
        halo = CustomLayout.with_halo(inner, 1, periodic)
        u = np.pad(np.random.default_rng([seed, COMM.rank]).random(inner.tile_shape), 1)
        by_hand, new = mpi_peers.sendrecvs(u, 0, 1, periodic, COMM), np.zeros_like(u)

        def after(update: mpi_peers.Run) -> mpi_peers.Run:
            return lambda old, out: (update(old, old), heat_mpi.diffuse(old, new))

        after(by_hand)(u, None)
        with _prepared(halo, halo, "f8", check=False) as update:
            systems = {
                "redist": lambda old, out: heat_mpi.step(update, old, new),
                "without overlap": after(update),
                "Sendrecv": after(by_hand),
            }
            runs = {name: (run, u, new[1:-1, 1:-1]) for name, run in systems.items()}
            return _raced(runs, new[1:-1, 1:-1].copy(), rounds)

    for side in (128, 512, 2048):
        yield f"a step of {side} x {side}", [times(side)]


def cyclic(rounds: int, seed: int) -> Iterator[Row]:
    shape, size = (4096, 4096), COMM.size
    whole = np.arange(np.prod(shape), dtype=DTYPE).reshape(shape)
    for old, new in [(32, 128), (128, 128), (63, 64), (1, 256)]:
        src = CustomLayout.block_cyclic(shape, old, (size, 1))
        dst = CustomLayout.block_cyclic(shape, new, (1, size))
        tile, want = (whole[end.index(COMM.rank)].copy() for end in (src, dst))
        with _prepared(src, dst) as move, contextlib.ExitStack() as stack:
            copy = stack.enter_context(mpi_peers.local_copy(src, dst, DTYPE, COMM))
            systems = {
                "redist": move,
                "Alltoallv": mpi_peers.by_indices(src, dst, COMM),
                "copy": copy,
            }
            out = np.empty_like(want)
            runs = {name: (run, tile, out) for name, run in systems.items()}
            yield f"blocks of {old} to {new}", [_raced(runs, want, rounds)]


TABLES: dict[str, Callable[[int, int], Iterable[Row]]] = {
    table.__name__: table for table in (small, orders, halos, sums, heat, cyclic)
}


def _ratios(results: list[Times], name: str) -> str:
    ratios = [times[name] / times["redist"] for times in results]
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" * (len(ratios) > 1)
    return f"{name} {geometric_mean(ratios):.2f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="a line for each problem")
    args = parser.parse_args()
    say(heading())
    for table in args.tables:
        for title, results in TABLES[table](args.rounds, args.seed):
            for times in results if args.verbose else ():
                say("  " + ", ".join(f"{name} {1e6 * t:.1f}" for name, t in times.items()))
            own = 1e6 * geometric_mean(times["redist"] for times in results)
            cells = [_ratios(results, name) for name in results[0] if name != "redist"]
            say(f"| {title} | {own:,.1f} µs | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
