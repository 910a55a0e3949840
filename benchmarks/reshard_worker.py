"""One problem's programs, compiled and raced. `benchmarks.reshard` runs this in a process of its
own, because XLA's own reshard sometimes kills the process that compiles it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import redist
from benchmarks.problems import Problem
from redist._xla.hlo import traffic_bytes
from redist.synthesis import Options, synthesize

Figures = dict[str, Any]


def measure(problem: Problem, systems: list[str], repeats: int) -> dict[str, Figures]:
    """Each system's traffic, temporaries and compile time; with `repeats`, its median time too."""
    src, dst = problem.src.to_jax(), problem.dst.to_jax()
    operand = jax.ShapeDtypeStruct(problem.src.shape, problem.dtype, sharding=src)
    figures: dict[str, Figures] = {}
    programs = {}
    for system in systems:
        figures[system], move = {}, lambda x: x
        if system != "xla":
            options = problem.options(system)
            start = time.perf_counter()
            # The plan for the CPU alone. `redist.plan` may cut it smaller, to suit any platform.
            plan = synthesize(problem.src, problem.dst, problem.dtype, Options.parse(**options))
            figures[system] = {
                "planning": time.perf_counter() - start,
                "claimed": plan.traffic_bytes,
                "claimed_temp": plan.temp_bytes,
                "steps": [step.kind for step in plan.steps],
            }
            move = functools.partial(redist.redistribute, dst=dst, src=src, **options)
        lowered = jax.jit(move, out_shardings=dst).lower(operand)
        start = time.perf_counter()
        programs[system] = program = lowered.compile()
        figures[system] |= {
            "compiling": time.perf_counter() - start,
            "traffic": traffic_bytes(program.as_text()),
            "temp": program.memory_analysis().temp_size_in_bytes,
        }
    if repeats:
        for system, seconds in _race(problem, programs, repeats).items():
            figures.setdefault(system, {})["seconds"] = seconds
    return figures


def _race(problem: Problem, programs: dict[str, Any], repeats: int) -> dict[str, float]:
    shape = problem.src.shape
    whole = (
        (np.arange(np.prod(shape), dtype=np.int32) % 16_777_213)
        .astype(problem.dtype)
        .reshape(shape)
    )
    x, wanted = (jax.device_put(whole, end.to_jax()) for end in (problem.src, problem.dst))
    for system, program in programs.items():
        for shard in program(x).addressable_shards:
            if not np.array_equal(shard.data, whole[shard.index]):
                raise SystemExit(f"{system} gives {shard.device} wrong values on {problem}")
    copy = jax.jit(jnp.copy).lower(wanted).compile()
    runs: dict[str, Callable[[], jax.Array]] = {
        system: functools.partial(program, x) for system, program in programs.items()
    }
    runs["copy"] = functools.partial(copy, wanted)
    samples: dict[str, list[float]] = {system: [] for system in runs}
    order = list(runs)
    deadline = time.perf_counter() + 0.1  # small arrays get more samples
    while len(samples["copy"]) < repeats or time.perf_counter() < deadline:
        for system in order:
            # Untimed, so that nobody pays for the memory that the one before gave back.
            runs[system]().block_until_ready()
            start = time.perf_counter()
            result = runs[system]().block_until_ready()
            samples[system].append(time.perf_counter() - start)
            del result
        order = order[1:] + order[:1]
    return {system: statistics.median(times) for system, times in samples.items()}
