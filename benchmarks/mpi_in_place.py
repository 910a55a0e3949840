"""`strategy="in_place"` on MPI, there and back, beside the default plan and FFTW. Linux only.

    mpirun -n 2 python -m benchmarks.mpi_in_place [--mib 512] [--fftw FOLDER]

FFTW must be built for the same MPI as mpi4py; conda-forge has both.
"""

import argparse
import contextlib
import ctypes
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import redist
from benchmarks.mpi_race import COMM, extra_memory, heading, prime_mesh, race, say
from benchmarks.problems import Problem, of_one_size, random_problems
from redist.backends.mpi import prepare

Run = Callable[[], object]
_TRANSPOSED_IN, _TRANSPOSED_OUT = 1 << 29, 1 << 30  # which give redist's two layouts


def tile_of(layout: redist.Layout) -> Any:
    """Of the array that holds its own indices."""
    box = np.ogrid[layout.index(COMM.rank)]
    return np.ravel_multi_index(tuple(box), layout.shape).astype("f8")


def by_redist(problem: Problem, x: Any, y: Any, stack: contextlib.ExitStack, **options: Any) -> Run:
    ends = problem.src, problem.dst
    plans = (redist.plan(*e, "f8", topology="mpi", **options) for e in (ends, ends[::-1]))
    there, back = (stack.enter_context(prepare(plan, COMM, check=False)) for plan in plans)
    return lambda both=True: (there(x, y), both and back(y, x))


def load_fftw(folder: str) -> Any:
    names = "libmpi.so", "libfftw3.so", "libfftw3_mpi.so"  # the last may not name the others
    *_, library = (ctypes.CDLL(f"{folder}/{name}", ctypes.RTLD_GLOBAL) for name in names)
    library.fftw_mpi_init()
    return library


def by_fftw(library: Any, problem: Problem) -> tuple[Any, Run]:
    """Its buffer, which is of the size that it asks for, and its transposes by FFTW_MEASURE."""
    comm = ctypes.c_void_p(MPI._handleof(COMM))
    n, local = [*map(ctypes.c_ssize_t, problem.src.shape)], ctypes.c_ssize_t()
    library.fftw_mpi_local_size_2d_transposed.restype = ctypes.c_ssize_t
    library.fftw_mpi_plan_many_transpose.restype = ctypes.c_void_p
    buffer = np.ones(
        library.fftw_mpi_local_size_2d_transposed(*n, comm, *[ctypes.byref(local)] * 4)
    )
    usual = *map(ctypes.c_ssize_t, (1, 0, 0)), *[ctypes.c_void_p(buffer.ctypes.data)] * 2, comm
    plans = [
        ctypes.c_void_p(library.fftw_mpi_plan_many_transpose(*sizes, *usual, flags))
        for sizes, flags in ((n, _TRANSPOSED_OUT), (n[::-1], _TRANSPOSED_IN))
    ]
    return buffer, lambda both=True: [*map(library.fftw_execute, plans[: 1 + both])]


def measure(problem: Problem, fftw: Any) -> str:
    ends, runs, buffers = [*map(tile_of, (problem.src, problem.dst))], {}, {}

    def views(buffer: Any) -> list[Any]:
        return [buffer[: end.size].reshape(end.shape) for end in ends]

    def first_run(**options: Any) -> None:
        runs["in place"] = by_redist(problem, *buffers["in place"], stack, **options)
        runs["in place"]()

    with contextlib.ExitStack() as stack:
        buffers["in place"] = views(np.ones(max(end.size for end in ends)))
        extra = {"in place": extra_memory(lambda: first_run(strategy="in_place"))}
        buffers["default"] = [np.ones_like(end) for end in ends]
        runs["default"] = by_redist(problem, *buffers["default"], stack)
        if fftw:
            buffer, runs["FFTW"] = by_fftw(fftw, problem)
            buffers["FFTW"], extra["FFTW"] = views(buffer), extra_memory(runs["FFTW"])
        for name, run in runs.items():
            buffers[name][0][...] = ends[0]
            run(False)
            np.testing.assert_array_equal(buffers[name][1], ends[1], name)
        seconds = race(runs, 3)
    peaks = [f"{1 + more / problem.tile_bytes:.3f}" for more in extra.values()]
    times = [f"{seconds['in place'] / seconds[name]:.2f}" for name in list(runs)[1:]]
    cells = itertools.chain(*zip(peaks, times, strict=True))
    return f"| {problem.src} -> {problem.dst} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Reshard in place on MPI.")
    parser.add_argument("--mib", type=int, default=512, help="of the whole array")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fftw", type=load_fftw, help="the folder with libfftw3_mpi and libmpi")
    given = parser.parse_args()
    say(heading())
    say("| problem | peak / tile | time / the default's | FFTW's peak | time / FFTW's |")
    line, count = redist.Mesh({"x": COMM.size}), given.mib * 2**17
    side = math.isqrt(count)
    for shape in (side, side), (side - 1, side + 3), (count // 64, 64):
        rows, columns = (redist.Layout(line, shape, spec) for spec in (["x"], [None, "x"]))
        say(measure(Problem("", rows, columns, np.dtype("f8")), given.fftw))
    cube = (round(count ** (1 / 3)) | 1,) * 3
    x, y = (
        redist.Layout(line, cube, s, split="balanced") for s in ([None, "x"], [None, None, "x"])
    )
    drawn = random_problems(prime_mesh(), 10**6, 8 * count, given.seed, dtype="float64")
    drawn = itertools.islice(of_one_size(drawn, given.seed), given.count)
    for problem in Problem("", x, y, np.dtype("f8")), *drawn:
        say(measure(problem, None))


if __name__ == "__main__":
    main()
