"""One rank's planning and set-up among very many, simulated: it needs no mpirun.

    python -m benchmarks.mpi_scale --ranks 65536

The real code runs, from the layouts to the rank's program. The other ranks are stood in for by
taking this one's figures for the largest, so MPI's own time is not counted. Each problem runs in a
new process, whose peak resident set is compared with that after the imports.
"""

import argparse
import importlib
import math
import random
import resource
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest import mock

import mpi4py

mpi4py.rc.initialize = False

import redist  # noqa: E402
from examples import dealiased_fft_mpi  # noqa: E402
from redist import CustomLayout, Layout, Mesh  # noqa: E402
from redist.backends.mpi.checks import check_meshes, check_plan  # noqa: E402
from redist.backends.mpi.program import RankProgram  # noqa: E402
from redist.backends.mpi.via import ViaProgram, identify  # noqa: E402
from redist.typesys import limits  # noqa: E402
from redist.typesys.via.plan import ViaPlan  # noqa: E402

PROBLEMS = ("z to y pencils", "y to x pencils", "z to x pencils", "halo", "block-cyclic", "boxes")
DEALIASED = ("dealiased pencils", "dealiased slabs")  # all six moves of the example
_NODE = 128


def bisected(shape: tuple[int, ...], count: int, seed: int) -> CustomLayout:
    """Boxes as a load balancer cuts them, with few edges in common."""
    rng, boxes = random.Random(seed), deque([[slice(0, size) for size in shape]])
    while len(boxes) < count:
        box = boxes.popleft()
        d = max(range(len(shape)), key=lambda d: box[d].stop - box[d].start)
        middle = round(box[d].start + (box[d].stop - box[d].start) * rng.uniform(0.4, 0.6))
        halves = slice(box[d].start, middle), slice(middle, box[d].stop)
        boxes += ([*box[:d], half, *box[d + 1 :]] for half in halves)
    return CustomLayout(shape, dict(enumerate(map(tuple, boxes))))


def ends(name: str, ranks: int, side: int) -> tuple[Any, Any]:
    p = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    mesh, shape = Mesh({"p": p, "q": ranks // p}), (side, side + 1, side + 2)
    specs = {"z": ("p", "q"), "y": ("p", None, "q"), "x": (None, "p", "q")}
    pencils = {axis: Layout(mesh, shape, spec, split="balanced") for axis, spec in specs.items()}
    if name == "boxes":
        return tuple(bisected(shape, min(ranks, limits.LISTED_DEVICES), seed) for seed in range(2))
    if name == "halo":
        return (CustomLayout.with_halo(pencils["z"], 2, periodic=True),) * 2
    if name == "block-cyclic":
        big, grid = (100 * side, 100 * side), (p, ranks // p)
        return CustomLayout.block_cyclic(big, 64, grid), CustomLayout.block_cyclic(big, 96, grid)
    return pencils[name[0]], pencils[name[5]]


def set_up(plan: Any, ranks: int, rank: int) -> Any:
    hosts = tuple(other // _NODE for other in range(ranks))
    context = mock.Mock(rank=rank, size=ranks, hosts=hosts, oversubscribed=False)
    agreement = mock.Mock(largest=lambda *figures: figures)
    if isinstance(plan, ViaPlan):
        return identify(plan), ViaProgram(plan, context, agreement)
    check_plan(plan, agreement)
    check_meshes((plan.src.mesh, plan.dst.mesh), ranks)
    return RankProgram(plan, context, agreement)


def plans(name: str, ranks: int, side: int) -> list[Any]:
    if name not in DEALIASED:
        return [redist.plan(*ends(name, ranks, side), "complex128", topology="mpi")]
    pencil, _ = ends("z to y pencils", ranks, side)
    mesh = pencil.mesh if "pencils" in name else Mesh({"p": ranks, "q": 1})
    each = dealiased_fft_mpi.layouts(mesh, pencil.shape)
    pairs = [(each[d], each[d + 1], d) for d in range(3)]
    return [dealiased_fft_mpi.turn(*p) for a, b, d in pairs for p in ((a, b, d), (b, a, d))]


def measure(name: str, ranks: int, side: int) -> str:
    if name in DEALIASED:
        importlib.import_module("redist._via.planning")  # and so JAX
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    found = plans(name, ranks, side)
    planned = time.perf_counter()
    for plan in found:
        set_up(plan, ranks, (ranks if name in DEALIASED else plan.src.mesh.size) // 3)
    done, after = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    moves = [part.move.plan for plan in found for part in plan.parts] if found[1:] else found
    kinds = ", ".join(dict.fromkeys(step.kind for plan in moves for step in plan.steps))
    grown = (after - before) / 1024
    return (
        f"| {name} | {kinds} | {planned - start:.2f} s | {done - planned:.2f} s | {grown:.0f} MiB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=65536)
    parser.add_argument("--side", type=int, default=5000, help="of the cube")
    parser.add_argument(
        "--only", nargs="+", choices=PROBLEMS + DEALIASED, default=PROBLEMS + DEALIASED
    )
    args = parser.parse_args()
    print("| problem | plan | planning | set-up | memory |\n|---|---|--:|--:|--:|")
    for name in args.only:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            print(fresh.submit(measure, name, args.ranks, args.side).result(), flush=True)


if __name__ == "__main__":
    main()
