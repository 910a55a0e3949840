"""Moves that change shape, with `via=`.

    python -m benchmarks.conversions compiled [--target h100:2x8]   # ten conversions, inside jit
    python -m benchmarks.conversions time                           # the same, run on CPU devices
    python -m benchmarks.conversions random [--target h100:1x8]     # random chains of operations
    python -m benchmarks.conversions llama                          # needs the CUDA plugin
    python -m benchmarks.conversions layers                         # compilations, on CPU devices
    python -m benchmarks.conversions sync [--memory]                # two processes; Linux only

The peers compile the same function, with the same shardings at both ends.
"""

import argparse
import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import redist
from benchmarks import conversions_catalogue as catalogue
from benchmarks import conversions_random
from benchmarks.model import header, rise, row
from examples import fused_sampler
from examples.fused_sampler import Model, sampler_shardings, to_sampler, trainer_shardings
from redist._xla import hlo

LLAMA_70B = Model(80, 8192, 28672, 64, 8, 128256)


class Problem:
    def __init__(self, via: Any, x: list[Any], dst: list[NamedSharding]) -> None:
        self.via, self.x, self.dst = via, x, dst
        made = jax.eval_shape(via, [each.update(sharding=None) for each in x])
        ends = x, [y.update(sharding=there) for y, there in zip(made, dst, strict=True)]
        layouts = [[redist.Layout.from_jax(a.sharding, a.shape) for a in end] for end in ends]
        self.bound = redist.plan(*layouts, x[0].dtype, via=via).lower_bound_bytes
        self.tile = max(
            sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in end)
            for end in ends
        )

    def figures(self, jitted: Any) -> tuple[float, float]:
        """Traffic over the bound, and temporaries in tiles."""
        program = jitted.lower(self.x).compile()
        traffic = hlo.traffic_bytes(program.as_text()) / (self.bound or math.nan)
        return traffic, program.memory_analysis().temp_size_in_bytes / self.tile

    def jitted(self, share: float | None = None) -> Any:
        src, budget = [each.sharding for each in self.x], share and int(share * self.tile)
        options = {"src": src, "via": self.via, "max_temp_bytes": budget}
        return jax.jit(lambda x: redist.redistribute(x, self.dst, **options))

    def ours(self, share: float | None = None) -> tuple[float, float]:
        return self.figures(self.jitted(share))

    def peer(self, jit: Any) -> tuple[float, float]:
        return self.figures(jit(self.via, out_shardings=self.dst))


def _mesh(target: str | None) -> Mesh:
    devices = redist.target_devices(target) if target else jax.devices()
    return Mesh(np.reshape(devices, (-1, 2)), ("a", "b"))


def _summary(rows: list[list[tuple[float, float]]]) -> list[str]:
    """For each system, the mean of its traffic and the most of its temporaries."""
    columns = (np.array(column).T for column in zip(*rows, strict=True))
    return [f"{np.exp(np.nanmean(np.log(t))):.3f}, {temps.max():.2f}" for t, temps in columns]


def _ten(target: str | None) -> Iterator[tuple[str, Problem]]:
    mesh, sizes = _mesh(target), catalogue.LLAMA_8B if target else catalogue.MEDIUM
    for name, (via, sources, targets) in catalogue.conversions(sizes).items():
        x = [
            jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))
            for shape, spec in sources
        ]
        yield name, Problem(via, x, [NamedSharding(mesh, P(*spec)) for spec in targets])


def compiled(target: str | None) -> None:
    header("traffic, temporaries", "jax.jit", "redist.jit", "via", "via within 1/16")
    rows = []
    for name, each in _ten(target):
        rows.append([each.peer(jax.jit), each.peer(redist.jit), each.ours(), each.ours(1 / 16)])
        row(name, *(f"{traffic:.2f}, {temp:.2f}" for traffic, temp in rows[-1]))
    row("mean, most", *_summary(rows))


def timing(repeats: int) -> None:
    def seconds(f: Any, x: Any) -> float:
        start = time.perf_counter()
        jax.block_until_ready(f(x))
        return time.perf_counter() - start

    header("", "jax.jit, ms", "speed of via", "within 1/4", "first call: jax.jit, s", "via, s")
    for name, each in _ten(None):
        x = [jax.device_put(np.ones(a.shape, a.dtype), a.sharding) for a in each.x]
        systems = jax.jit(each.via, out_shardings=each.dst), each.jitted(), each.jitted(1 / 4)
        first, *samples = ([seconds(f, x) for f in systems] for _ in range(1 + repeats))
        base, *ours = np.median(samples, axis=0)
        speeds = (f"{base / t:.2f}x" for t in ours)
        row(name, f"{base * 1e3:.1f}", *speeds, *(f"{t:.1f}" for t in first[:2]))


def random(target: str | None, seed: int, count: int) -> None:
    mesh, rows, met, draw = _mesh(target), [], 0, np.random.default_rng(seed)

    def placed(a: Any) -> NamedSharding:
        return NamedSharding(mesh, P(*conversions_random.spec(draw, a.shape, mesh.shape)))

    while len(rows) < count:
        chain = int(draw.integers(2**31))
        x, via = conversions_random.conversion(chain, sizes=(48, 64, 96, 128), most=2**23)
        if x[0].size >= 2**18:
            typed = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=placed(a)) for a in x]
            each = Problem(via, typed, list(map(placed, via(x))))
            rows.append([each.peer(jax.jit), each.ours(), (math.nan, 0.0)])
            with contextlib.suppress(redist.RedistError):
                rows[-1][-1], met = each.ours(1 / 2), met + 1
    header("traffic, temporaries", "jax.jit", "via", f"via within 1/2, which {met} could meet")
    row("mean, most", *_summary(rows))


def _trainer(model: Model, mesh: Mesh) -> Any:
    shardings = trainer_shardings(model, mesh)
    return {
        name: jax.ShapeDtypeStruct(shape, "float32", sharding=shardings[name])
        for name, shape in model.shapes().items()
    }


def llama() -> None:
    devices = redist.target_devices("h100:24x8")
    x = _trainer(LLAMA_70B, Mesh(devices[:64], ("fsdp",)))
    dst = sampler_shardings(LLAMA_70B, Mesh(np.reshape(devices[64:], (16, 8)), ("replica", "tp")))
    start = time.perf_counter()
    estimate = redist.estimate(x, dst, via=functools.partial(to_sampler, shards=8))
    print(f"{estimate}\ntraced, planned and summed in {time.perf_counter() - start:.1f} s")


def layers() -> None:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
    devices = np.reshape(jax.devices(), (2, 4))
    training, sampling = (
        Mesh(devices[0], ("fsdp",)),
        Mesh(devices[1].reshape(2, 2), ("replica", "tp")),
    )
    header("layers", "compilations")
    for count in (2, 8, 80):
        model = Model(count)
        x = jax.device_put(fused_sampler.weights(model, 0), trainer_shardings(model, training))
        jax.clear_caches()
        events.clear()
        redist.redistribute(x, sampler_shardings(model, sampling), via=to_sampler)
        row(count, sum("backend_compile" in name for name in events))


def sync(address: str, process: int, repeats: int, memory: bool) -> None:
    model = Model(8, 1024, 2816, 16, 4, 8020)
    training, sampling = fused_sampler.meshes(address, process)
    x = redist.redistribute(fused_sampler.weights(model, 0), trainer_shardings(model, training))
    dst = sampler_shardings(model, sampling)
    # Converted on the trainer, each matrix stays split as it is, so that nothing moves there.
    rows, columns = NamedSharding(training, P("fsdp")), NamedSharding(training, P(None, "fsdp"))
    layer = dict.fromkeys(["qkv", "gate_up", "o", "down"], columns) | {"norm": rows}
    convert = jax.jit(to_sampler, out_shardings={"layers": [layer] * model.layers, "embed": rows})
    systems = {
        "convert, then redistribute": lambda old: redist.redistribute(convert(x), dst, out=old),
        "via": lambda old: redist.redistribute(x, dst, via=to_sampler, out=old),
    }
    held = {name: system(system(None)) for name, system in systems.items()}

    def written() -> float:
        multihost_utils.sync_global_devices("measuring")
        return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0]) / 2**20

    def step(name: str) -> Any:
        held[name] = jax.block_until_ready(systems[name](held[name]))

    def measured(name: str) -> tuple[float, float]:
        before, start = written(), time.perf_counter()
        figure = rise(lambda: step(name)) if memory else step(name)
        return written() - before, figure if memory else time.perf_counter() - start

    samples = np.median([list(map(measured, systems)) for _ in range(repeats)], axis=0)
    trainer, sampler = multihost_utils.process_allgather(samples)
    if process:
        return
    header("", "written, MiB", *(["trainer, MiB", "sampler, MiB"] if memory else ["ms", "speed"]))
    for name, (mib, own), (_, other) in zip(systems, trainer, sampler, strict=True):
        timed = f"{own * 1e3:.0f}", f"{trainer[0, 1] / own:.2f}x"
        row(name, f"{mib:.0f}", *((f"{own:.0f}", f"{other:.0f}") if memory else timed))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["compiled", "time", "random", "llama", "layers", "sync"])
    parser.add_argument("--target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--memory", action="store_true", help="the rise of memory")
    parser.add_argument("--process", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    match arguments.what:
        case "compiled":
            compiled(arguments.target)
        case "time":
            timing(arguments.repeats)
        case "random":
            random(arguments.target, arguments.seed, arguments.count)
        case "llama":
            llama()
        case "layers":
            layers()
        case "sync" if arguments.process:
            sync(
                arguments.process[0], int(arguments.process[1]), arguments.repeats, arguments.memory
            )
        case "sync":
            if arguments.memory:
                os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed memory is returned
            fused_sampler.launch("-m", "benchmarks.conversions", *sys.argv[1:], "--process")


if __name__ == "__main__":
    main()
