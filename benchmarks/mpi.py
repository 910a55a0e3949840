"""redist on MPI beside Alltoallw, mpi4py-fft, gather-then-slice and a local copy.

    mpirun -n 2 python -m benchmarks.mpi speed --sizes 1KiB 1MiB 64MiB

`speed` times the systems, `methods` redist's own methods, `budget` a run in 1/16 of a tile, and
`memory` measures the resident set. Every result is first checked against NumPy.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import numpy as np
from mpi4py import MPI

import redist
from benchmarks import mpi_peers, problems
from benchmarks.mpi_race import COMM, extra_memory, heading, prime_mesh, race, say
from redist import Layout, Mesh
from redist.backends.mpi import prepare
from redist.backends.mpi.methods.select import METHODS
from redist.typesys.text.printing import format_bytes

DTYPE = np.dtype("int32")
Problem = tuple[Layout, Layout]


def ours(
    src: Layout, dst: Layout, dtype: Any, comm: Any, method: str | None = None, **options: Any
) -> Any:
    plan = redist.plan(src, dst, dtype, topology="mpi", **options)
    return prepare(dataclasses.replace(plan, schedule=plan.schedule._replace(method=method)), comm)


def tight(src: Layout, dst: Layout, dtype: Any, comm: Any, **options: Any) -> Any:
    return ours(src, dst, dtype, comm, max_temp_bytes=_larger_tile(src, dst) // 16, **options)


@contextlib.contextmanager
def unprepared(src: Layout, dst: Layout, dtype: Any, comm: Any) -> Iterator[mpi_peers.Run]:
    """Unlike the others, this allocates its result on every call."""
    yield lambda tile, out: redist.redistribute(tile, dst, src=src, comm=comm)


PEERS = {
    "Alltoallw": mpi_peers.alltoallw,
    "mpi4py-fft": mpi_peers.mpi4py_fft,
    "gather": mpi_peers.gather,
}
COLLECTIVES = {"strategy": "collectives"}
BUDGETS = {
    "redist": ours,
    "1/16 tile": tight,
    "collectives": functools.partial(ours, **COLLECTIVES),
    "collectives, 1/16": functools.partial(tight, **COLLECTIVES),
}
SYSTEMS: dict[str, dict[str, Any]] = {
    "speed": {"redist": ours, "unprepared": unprepared, **PEERS, "copy": mpi_peers.local_copy},
    "methods": {"redist": ours} | {name: functools.partial(ours, method=name) for name in METHODS},
    "budget": BUDGETS,
    "memory": BUDGETS | PEERS,
}


def transposes(nbytes: int) -> Iterator[Problem]:
    """What FFTs do: slabs of a matrix, a cube and a flat box; from 4 ranks on, pencils too."""
    line = Mesh({"x": COMM.size})
    for aspect in [(1, 1), (1, 1, 1), (16, 16, 1)]:
        shape = _shape(aspect, nbytes)
        slabs = [Layout(line, shape, [None] * dim + ["x"]) for dim in range(len(shape))]
        for a, b in [(0, 1), (1, 2), (0, 2)][: 2 * len(shape) - 3]:
            yield from [(slabs[a], slabs[b]), (slabs[b], slabs[a])]
    p, q = MPI.Compute_dims(COMM.size, 2)
    if q > 1:
        grid, shape = Mesh({"p": p, "q": q}), _shape((1, 1, 1), nbytes)
        z, y, x = (Layout(grid, shape, s) for s in [("p", "q"), ("p", None, "q"), (None, "p", "q")])
        yield from [(z, y), (y, x), (x, y), (y, z)]


def _shape(aspect: tuple[int, ...], nbytes: int) -> list[int]:
    scale = (nbytes / DTYPE.itemsize / math.prod(aspect)) ** (1 / len(aspect))
    return [max(1, round(side * scale / COMM.size)) * COMM.size for side in aspect]


def random_problems(nbytes: int, count: int, seed: int) -> Iterator[Problem]:
    return ((p.src, p.dst) for p in problems.random_problems(prime_mesh(), count, nbytes, seed))


def _larger_tile(src: Layout, dst: Layout) -> int:
    return max(src.tile_size, dst.tile_size) * DTYPE.itemsize


def numbered_tile(layout: Layout) -> Any:
    """This rank's tile of the array whose elements are their own row-major indices."""
    tile = np.zeros(layout.local_shape(COMM.rank), DTYPE)
    for dim, index in enumerate(np.ogrid[layout.index(COMM.rank)]):
        tile += (index * math.prod(layout.shape[dim + 1 :])).astype(DTYPE)
    return tile


def time_all(systems: dict[str, Any], src: Layout, dst: Layout, rounds: int) -> dict[str, float]:
    tile, want = numbered_tile(src), numbered_tile(dst)
    out, runs = np.empty_like(want), {}
    with contextlib.ExitStack() as stack:
        for name, system in systems.items():
            if run := stack.enter_context(system(src, dst, DTYPE, COMM)):
                out.fill(-1)
                result = run(tile, out)
                if name != "copy" and not np.array_equal(out if result is None else result, want):
                    raise RuntimeError(f"{name} is wrong on {src} -> {dst}")
                runs[name] = functools.partial(run, tile, out)
        return race(runs, rounds)


def weigh_all(systems: dict[str, Any], src: Layout, dst: Layout) -> dict[str, float]:
    """The memory of setting a system up and running it, in larger tiles, besides the two tiles."""
    tile, out = numbered_tile(src), numbered_tile(dst)

    def work(system: Any) -> bool:
        with system(src, dst, DTYPE, COMM) as run:
            if run:
                run(tile, out)
        return bool(run)

    able = [name for name, system in systems.items() if work(system)]  # this also loads the code
    weights = {name: extra_memory(functools.partial(work, systems[name])) for name in able}
    return {name: weight / _larger_tile(src, dst) for name, weight in weights.items()}


def summarise(results: list[dict[str, float]], mode: str) -> dict[str, str]:
    """For times, the geometric mean and the range of each system's time over redist's."""
    columns = defaultdict(list)
    for result in results:
        if "Alltoallw" in result and mode == "speed":
            result["faster peer"] = min(result["Alltoallw"], result.get("mpi4py-fft", math.inf))
        for name, figure in result.items():
            columns[name].append(figure / (1 if mode == "memory" else result["redist"]))
    if mode == "memory":
        return {name: f"{max(column):.3f}" for name, column in columns.items()}
    cells = {
        name: f"{geometric_mean(c):.2f} ({min(c):.2f}-{max(c):.2f})" for name, c in columns.items()
    }
    return cells | {"redist": f"{1e3 * geometric_mean(r['redist'] for r in results):.3g} ms"}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+) *([KMG]?)i?B?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64MiB")
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", nargs="?", choices=SYSTEMS, default="speed")
    parser.add_argument("--sizes", type=_size, nargs="+", default=[2**26], help="of the array")
    parser.add_argument("--count", type=int, default=20, help="of random problems")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without", nargs="+", default=[], help="systems or sets of problems")
    parser.add_argument("--verbose", action="store_true", help="a line for each problem")
    args = parser.parse_args()
    say(heading())
    if importlib.util.find_spec("mpi4py_fft") is None:
        say("mpi4py-fft is not installed, and is left out")
        args.without.append("mpi4py-fft")
    systems = {name: s for name, s in SYSTEMS[args.mode].items() if name not in args.without}
    names = [*systems, *["faster peer"] * (args.mode == "speed")]
    say("\n| array | problems | " + " | ".join(names) + " |\n" + "|---" * (len(names) + 2) + "|")
    for nbytes in args.sizes:
        sets = {
            "transposes": transposes(nbytes),
            "random": random_problems(nbytes, args.count, args.seed),
        }
        for title in [title for title in sets if title not in args.without]:
            results = []
            for src, dst in sets[title]:
                weigh = args.mode == "memory"
                results.append(
                    weigh_all(systems, src, dst)
                    if weigh
                    else time_all(systems, src, dst, args.rounds)
                )
                if args.verbose:
                    say(
                        f"  {src} -> {dst}: "
                        + ", ".join(f"{k} {v:.3g}" for k, v in results[-1].items())
                    )
            cells = summarise(results, args.mode)
            row = " | ".join(cells.get(name, "") for name in names)
            say(f"| {format_bytes(nbytes)} | {len(results)} {title} | {row} |")


if __name__ == "__main__":
    main()
