"""Weight sync: GPT-2's shapes, from float32 on 8 CPU devices to bfloat16 on 4 of them.

    python -m benchmarks.sync time
    python -m benchmarks.sync memory    # each run in a process of its own; Linux only

The peer casts the tree in one jitted program, and calls `jax.device_put`. "compiled" is redist with
`topology="gpu"`, the way that accelerators take. With "out", results take over the old weights.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import redist
from benchmarks import model
from benchmarks.model import GPT2, Tree, header, layout, parameters, row

Sync = Callable[[Tree, Tree], Tree]  # from the trainer's weights and the sampler's old ones
BUDGET = 2**22

_cast = jax.jit(functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16)))


def cast_and_put(weights: Tree, old: Tree) -> Tree:
    return jax.device_put(_cast(weights), {key: x.sharding for key, x in old.items()})


def into_old(weights: Tree, old: Tree, **options: Any) -> Tree:
    return redist.redistribute(weights, old, out=old, **options)


SYSTEMS: dict[str, Sync] = {
    "cast, device_put": cast_and_put,
    "compiled": functools.partial(redist.redistribute, topology="gpu"),
    "compiled, out": functools.partial(into_old, topology="gpu"),
    "compiled, out, 4 MiB": functools.partial(into_old, topology="gpu", max_temp_bytes=BUDGET),
    "redist": redist.redistribute,
    "redist, out": into_old,
}


def timing(systems: list[str], repeats: int) -> None:
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append(event) if "backend_compile" in event else None
    )
    trainer, sampler = layout("fsdp8"), layout("tp4")
    held = {name: _cast(parameters(sampler)) for name in systems}

    def timed(name: str) -> float:
        weights = parameters(trainer)
        start = time.perf_counter()
        held[name] = jax.block_until_ready(SYSTEMS[name](weights, held[name]))
        return time.perf_counter() - start

    first = {}
    for name in systems:
        jax.clear_caches()
        parameters(trainer)
        compilations.clear()
        first[name] = f"{timed(name):.1f}", len(compilations)
    # Each is timed after a call of its own, which inherits the last system's heap.
    samples = [[(timed(name), timed(name))[1] for name in systems] for _ in range(repeats)]
    medians = list(map(statistics.median, zip(*samples, strict=True)))
    kinds = len({(GPT2[key][0], trainer[key], sampler[key]) for key in GPT2})
    header("", "ms", "speed", "first call, s", f"compilations, for {kinds} kinds of leaf")
    for name, seconds in zip(systems, medians, strict=True):
        row(name, f"{seconds * 1e3:.0f}", f"{medians[0] / seconds:.2f}x", *first[name])


def peak(system: str) -> float:
    sync, weights = SYSTEMS[system], parameters(layout("fsdp8"))
    old = jax.block_until_ready(sync(weights, _cast(parameters(layout("tp4")))))
    return model.rise(lambda: sync(weights, old))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["time", "memory", "peak"])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    match arguments.what:
        case "time":
            timing(arguments.systems, arguments.repeats)
        case "memory":
            header("", "rise above both models, MiB")
            for name in arguments.systems:
                row(name, model.alone("benchmarks.sync", "peak", "--systems", name))
        case "peak":
            print(f"{peak(arguments.systems[0]):.0f}")


if __name__ == "__main__":
    main()
