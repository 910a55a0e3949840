"""`strategy="in_place"` beside the default plan, on random problems whose tiles are of one size.

    python -m benchmarks.in_place [--mib 32768 --target h100:8x8 --mesh 4x4x4]

With a `--target`, programs are only compiled. On CPU it needs Linux.
"""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import redist
from benchmarks.model import header, rise, row
from benchmarks.problems import Problem, mesh_of, of_one_size, random_problems
from redist._xla import hlo


def compiled(problem: Problem, devices: Sequence[Any], **options: Any) -> tuple[Any, Any, Any]:
    """The program, and its source's and its target's sharding."""
    axes = problem.src.mesh.shape
    mesh = jax.sharding.Mesh(np.reshape(devices, [*axes.values()]), (*axes,))
    src, dst = (jax.NamedSharding(mesh, jax.P(*end.spec)) for end in (problem.src, problem.dst))
    move = jax.jit(
        lambda x: redist.redistribute(x, dst, src=src, **options),
        donate_argnums=0,
        out_shardings=dst,
    )
    x = jax.ShapeDtypeStruct(problem.src.shape, problem.dtype, sharding=src)
    return move.lower(x).compile(), src, dst


def peak_tiles(program: Any, problem: Problem) -> float:
    memory = program.memory_analysis()
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return float((ends + memory.temp_size_in_bytes) / problem.tile_bytes)


def measured(problem: Problem, devices: Sequence[Any], program: Any, src: Any) -> list[float]:
    """The peak of resident memory, and the time against the default plan: the quicker of that
    with a donated source and with one that stays."""
    shape, default = problem.src.shape, compiled(problem, devices)
    keeping = jax.jit(lambda x: redist.redistribute(x, default[2], src=src))
    value = np.arange(np.prod(shape), dtype="u4").view(problem.dtype).reshape(shape)
    x, programs = jax.device_put(value, src), [program, default[0], keeping]
    moved, own = [], x.copy().block_until_ready()
    ctypes.CDLL(None).malloc_trim(0)  # or it would reuse freed pages unseen
    more = rise(lambda: moved.append(program(own)) or moved) * 2**20 / len(devices)
    assert np.asarray(moved.pop()).tobytes() == value.tobytes()

    def seconds(run: Any) -> float:
        own, start = x.copy().block_until_ready(), time.perf_counter()
        run(own).block_until_ready()
        return time.perf_counter() - start

    ours, *others = np.median([[*map(seconds, programs)] for _ in range(4)][1:], axis=0)
    return [1 + more / problem.tile_bytes, float(ours / min(others))]


def main() -> None:
    parser = argparse.ArgumentParser(description="Reshard in place, beside the default plan.")
    parser.add_argument("--mesh", type=mesh_of, default="2x2x2")
    parser.add_argument("--mib", type=int, default=256, help="of the whole array")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target")
    given = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", given.mesh.size)
    devices = redist.target_devices(given.target) if given.target else jax.devices()
    drawn = random_problems(given.mesh, 10**6, given.mib * 2**20, given.seed)

    figures = []
    names = ["problem", "peak / tile", "the default's", "traffic / bound"]
    header(*names, *["resident peak", "time / the default's"] * (not given.target))
    for each in itertools.islice(of_one_size(drawn, given.seed), given.count):
        program, src, _ = compiled(each, devices, strategy="in_place")
        bound = redist.plan(each.src, each.dst, each.dtype, strategy="exchange").lower_bound_bytes
        peaks = [peak_tiles(p, each) for p in (program, compiled(each, devices)[0])]
        times = [] if given.target else measured(each, devices, program, src)
        figures.append([*peaks, hlo.traffic_bytes(program.as_text()) / bound, *times])
        row(f"{each.src} -> {each.dst}", *(f"{figure:.3f}" for figure in figures[-1]))
    for name, summary in ("mean", statistics.geometric_mean), ("worst", max):
        row(name, *(f"{summary(column):.3f}" for column in zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
