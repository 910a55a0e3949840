"""Timing and memory measurement for the MPI benchmarks. Every function here is collective."""

import ctypes
import gc
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

from mpi4py import MPI

from benchmarks.problems import mesh_of
from redist import Mesh

COMM = MPI.COMM_WORLD


def say(text: str = "") -> None:
    if COMM.rank == 0:
        print(text, flush=True)


def heading() -> str:
    name, version = MPI.get_vendor()
    cores = set().union(*COMM.allgather(os.sched_getaffinity(0)))
    one_machine = len(set(COMM.allgather(MPI.Get_processor_name()))) == 1
    warning = f", OVERSUBSCRIBED on {len(cores)} cores" * (one_machine and COMM.size > len(cores))
    return f"{name} {'.'.join(map(str, version))}, {COMM.size} ranks{warning}"


def prime_mesh() -> Mesh:
    """A mesh of all ranks, with an axis for each prime factor of their number."""
    primes = [size for size in MPI.Compute_dims(COMM.size, COMM.size.bit_length()) if size > 1]
    return mesh_of("x".join(map(str, primes or [1])))


def _seconds(run: Callable[[], object], repeats: int) -> float:
    COMM.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return float(COMM.allreduce(time.perf_counter() - start, MPI.MAX)) / repeats


def race(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median time of the slowest rank. The systems take turns, and warm up before each."""
    first = {name: min(_seconds(run, 1), _seconds(run, 1)) for name, run in runs.items()}
    repeats = {name: max(1, min(int(2e-3 / seconds), 200)) for name, seconds in first.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        # What ran before decides what is in cache, for several calls. So that must not be fixed.
        for name in random.Random(turn).sample(list(runs), len(runs)):
            _seconds(runs[name], repeats[name])
            samples[name].append(_seconds(runs[name], repeats[name]))
    return {name: median(times) for name, times in samples.items()}


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def extra_memory(work: Callable[[], object]) -> int:
    """By how much any rank's resident set grows while `work` runs, MPI's own memory included."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or `work` would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    work()
    return int(COMM.allreduce(_resident("VmHWM") - before, MPI.MAX))
