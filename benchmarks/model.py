"""Eager `redistribute` beside `jax.device_put`, on 8 CPU devices.

    python -m benchmarks.model small     # repeated calls, each on a new small array
    python -m benchmarks.model time      # GPT-2's parameter tree (its shapes, not its values)
    python -m benchmarks.model memory    # the same, each run in a process of its own; Linux only

"compiled" is redist with `topology="cpu"`. Naming a topology turns off the plain copies between the
CPU devices of one process, so this is the way that accelerators take. "jax.jit" is XLA's own
compiled reshard, for comparison with it.
"""

import argparse
import functools
import gc
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

import redist

jax.config.update("jax_num_cpu_devices", 8)

Tree = dict[str, Any]
Cases = list[tuple[str, str]]

WIDTH = 768
# Each parameter's shape, and the dimension that tensor parallelism splits.
OUTER = {
    "wte": ((50257, WIDTH), 1),
    "wpe": ((1024, WIDTH), None),
    "ln_f.weight": ((WIDTH,), None),
    "ln_f.bias": ((WIDTH,), None),
}
LAYER = {
    "c_attn.weight": ((WIDTH, 3 * WIDTH), 1),
    "c_attn.bias": ((3 * WIDTH,), 0),
    "attn.c_proj.weight": ((WIDTH, WIDTH), 0),
    "c_fc.weight": ((WIDTH, 4 * WIDTH), 1),
    "c_fc.bias": ((4 * WIDTH,), 0),
    "mlp.c_proj.weight": ((4 * WIDTH, WIDTH), 0),
    **dict.fromkeys(["attn.c_proj.bias", "mlp.c_proj.bias"], ((WIDTH,), None)),
    **dict.fromkeys(["ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"], ((WIDTH,), None)),
}
GPT2 = OUTER | {f"h.{i}.{name}": entry for i in range(12) for name, entry in LAYER.items()}

CASES = [
    ("fsdp8", "tp8"),
    ("tp8", "fsdp8"),
    ("fsdp8", "dp2-tp4"),
    ("fsdp8", "tp4"),
]

SYSTEMS: dict[str, Callable[..., Any]] = {
    "device_put": jax.device_put,
    "redist": redist.redistribute,
    "compiled": functools.partial(redist.redistribute, topology="cpu"),
}
DONATING: dict[str, Callable[..., Any]] = {
    "device_put, donate": functools.partial(jax.device_put, donate=True),
    "redist, donate": functools.partial(redist.redistribute, donate=True),
}


def layout(name: str) -> Tree:
    """GPT-2's shardings. All layouts on 8 devices share one mesh, as a trainer's would."""
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    if name == "tp4":
        mesh = Mesh(jax.devices()[4:], ("model",))
    axes = ("data", "model") if name.endswith("8") else "model"

    def sharding(shape: tuple[int, ...], dim: int | None) -> NamedSharding:
        if name == "fsdp8":
            dim = next(d for d, size in enumerate(shape) if size % 8 == 0)
        return NamedSharding(mesh, P() if dim is None else P(*[None] * dim, axes))

    return {key: sharding(*entry) for key, entry in GPT2.items()}


def changed(src: Tree, dst: Tree) -> Tree:
    """The targets of the leaves that have to move."""
    return {k: s for k, s in dst.items() if not s.is_equivalent_to(src[k], len(GPT2[k][0]))}


def moving(src: Tree, dst: Tree) -> Tree:
    """The targets, with None for a leaf that is in place. Else redist alone would copy that."""
    return dict.fromkeys(dst) | changed(src, dst)


@functools.cache
def _filler(shape: tuple[int, ...], sharding: NamedSharding) -> Callable[[], jax.Array]:
    return jax.jit(lambda: jnp.ones(shape), out_shardings=sharding)


@functools.cache
def _reshard(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda x: x, out_shardings=sharding)


def jitted(x: Any, dst: Any) -> Any:
    """A program for each leaf that has a target. One for the whole tree is slower."""
    return jax.tree.map(lambda leaf, to: _reshard(to)(leaf) if to else leaf, x, dst)


def parameters(shardings: Tree) -> Tree:
    """Fresh arrays, as after a training step: `device_put` keeps a host copy of any it has seen."""
    return jax.block_until_ready({key: _filler(GPT2[key][0], s)() for key, s in shardings.items()})


def seconds(fun: Callable[..., Any], *args: Any) -> float:
    jax.block_until_ready(args)
    start = time.perf_counter()
    result = jax.block_until_ready(fun(*args))
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def settled(fun: Callable[..., Any], make: Callable[[], Any], *args: Any, calls: int = 1) -> float:
    """A time in steady state: the first call inherits the last system's heap and caches."""
    return statistics.median([seconds(fun, make(), *args) for _ in range(calls + 1)][1:])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def small(repeats: int) -> None:
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y"))
    moves = [
        (P("x", "y"), P("y", "x")),
        (P(("x", "y")), P(None, ("x", "y"))),
        (P("x"), P()),
        (P(), P("x", "y")),
        (P("x"), P("x")),
    ]
    header("array", "from", "to", "device_put, µs", "redist", "compiled", "jax.jit")
    for side in (32, 128, 512):
        for src, dst in moves:
            new, target = _filler((side, side), NamedSharding(mesh, src)), NamedSharding(mesh, dst)
            samples = [
                [settled(f, new, target, calls=15) for f in (*SYSTEMS.values(), jitted)]
                for _ in range(2 * repeats)
            ]
            base, *others = map(statistics.median, zip(*samples, strict=True))
            speedups = (f"{base / other:.2f}x" for other in others)
            row(f"{side * side >> 8} KiB", src, dst, f"{base * 1e6:.0f}", *speedups)


def timing(cases: Cases, repeats: int) -> None:
    copy = functools.partial(jax.tree.map, jax.jit(jnp.copy))
    others = "redist", "compiled", "every leaf", "copy", "jax.jit"
    header("from", "to", "first calls, s", "device_put, ms", *others)
    for names in cases:
        src, dst = map(layout, names)
        sources, targets = (
            functools.partial(parameters, side) for side in (src, changed(src, dst))
        )
        calls = [(move, sources, moving(src, dst)) for move in SYSTEMS.values()]
        first = [seconds(move, make(), target) for move, make, target in calls]
        calls += [(redist.redistribute, sources, dst), (copy, targets)]
        calls += [(jitted, sources, moving(src, dst))] * (src["wte"].mesh == dst["wte"].mesh)
        samples = [[settled(*call) for call in calls] for _ in range(repeats)]
        base, *times = map(statistics.median, zip(*samples, strict=True))
        speedups = (f"{base / other:.2f}x" for other in times)
        row(*names, ", ".join(f"{t:.1f}" for t in first), f"{base * 1e3:.1f}", *speedups)


def _resident_mib(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def rise(call: Callable[[], Any]) -> float:
    """How far the resident memory rises during a call."""
    gc.collect()
    before = _resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    jax.block_until_ready(call())
    return _resident_mib("VmHWM") - before


def alone(*command: str) -> str:
    """What a module prints in a process of its own, which returns what is freed to the system."""
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return subprocess.check_output([sys.executable, "-m", *command], env=env, text=True).strip()


def peak(source: str, target: str, system: str) -> float:
    src, move = layout(source), (SYSTEMS | DONATING)[system]
    dst = moving(src, layout(target))
    jax.block_until_ready(move(parameters(src), dst))
    tree = parameters(src)
    return rise(lambda: move(tree, dst))


def memory(cases: Cases) -> None:
    systems = [*SYSTEMS, *DONATING]
    header("from", "to", "new tiles, MiB", *systems)
    for names in cases:
        new = changed(*map(layout, names))
        tiles = ((*s.shard_shape(GPT2[key][0]), s.num_devices, 4) for key, s in new.items())
        peaks = [alone("benchmarks.model", "peak", *names, system) for system in systems]
        row(*names, int(sum(map(np.prod, tiles))) >> 20, *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["small", "time", "memory", "peak"])
    parser.add_argument("run", nargs="*", help="for peak: two layouts and a system")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--cases", type=int, nargs="+", default=range(len(CASES)), help="rows, from 0"
    )
    arguments = parser.parse_args()
    cases = [CASES[i] for i in arguments.cases]
    match arguments.what:
        case "small":
            small(arguments.repeats)
        case "time":
            timing(cases, arguments.repeats)
        case "memory":
            memory(cases)
        case "peak":
            print(f"{peak(*arguments.run):.0f}")


if __name__ == "__main__":
    main()
