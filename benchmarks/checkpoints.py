"""Loading a safetensors checkpoint of Llama's shapes onto 8 CPU devices. Linux only.

    python -m benchmarks.checkpoints FOLDER [--scale 10] [--processes 2] [--cold]

It needs `pip install safetensors orbax-checkpoint`, and writes its checkpoint to FOLDER. Each load
runs in new processes, after one of a tiny file that imports what it needs. Each process reads its
own copy, as hosts have a cache each. With `--cold`, that comes from the disk.
"""

import argparse
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from safetensors.numpy import load_file, save_file

import redist
from benchmarks.model import header, rise, row

Tree = dict[str, Any]
TARGETS = ("FSDP", "tensor-parallel", "replicated", "stacked")


def shapes(scale: int) -> dict[str, tuple[int, ...]]:
    """About 300 MiB of bfloat16, times `scale`: wider from 4 on, and deeper for the rest."""
    width = 2048 if scale >= 4 else 1024
    layers = 8 * scale * 1024**2 // width**2 + 4 * (scale >= 4)
    kinds = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (width // 4, width))
    kinds |= dict.fromkeys(("gate", "up"), (width * 7 // 2, width))
    kinds |= {"down": (width, width * 7 // 2), "norm": (width,)}
    found = {f"layers.{i}.{kind}": shape for i in range(layers) for kind, shape in kinds.items()}
    return found | {"embed": (48000, width)}


def tensor(number: int, shape: tuple[int, ...]) -> Any:
    bits = np.random.default_rng(number).integers(2**14, size=shape, dtype=np.uint16)
    return bits.view(ml_dtypes.bfloat16)


def stacked(w: Tree) -> Tree:
    """As a scanned model has them: the layers in one leaf, and each matrix transposed."""
    kinds = {name.split(".")[2] for name in w if name != "embed"}
    count, xp = len(w) // len(kinds), np if isinstance(w["embed"], np.ndarray) else jnp
    found = {kind: xp.stack([w[f"layers.{i}.{kind}"].T for i in range(count)]) for kind in kinds}
    return found | {"embed": w["embed"]}


def shardings(target: str, sizes: dict[str, tuple[int, ...]]) -> Tree:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))

    def spec(name: str) -> Any:
        rows = not name.endswith(("o", "down"))
        if target == "stacked":  # FSDP over "a", and tensor parallelism over "b"
            both = P(None, "a", "b") if rows else P(None, "b", "a")
            return {"embed": P("b", "a"), "norm": P()}.get(name, both)
        if target == "replicated" or (target != "FSDP" and name.endswith("norm")):
            return P()
        return P(("a", "b")) if rows or target == "FSDP" else P(None, ("a", "b"))

    names = {name.split(".")[-1] for name in sizes} if target == "stacked" else sizes
    return {name: NamedSharding(mesh, spec(name)) for name in names}


def by_redist(path: Path, sizes: Tree, target: str, **options: Any) -> Tree:
    return redist.load(
        path, shardings(target, sizes), stacked if target == "stacked" else None, **options
    )


def by_hand(path: Path, sizes: Tree, target: str) -> Tree:
    weights, dst = load_file(path), shardings(target, sizes)
    weights = stacked(weights) if target == "stacked" else weights
    if jax.process_count() == 1:
        return jax.device_put(weights, dst)
    # `device_put` would compare the arrays of all processes.
    return {
        k: jax.make_array_from_callback(w.shape, dst[k], w.__getitem__) for k, w in weights.items()
    }


def by_orbax(path: Path, sizes: Tree, target: str) -> Tree:
    """It changes no shape, so a stacked model is loaded by rows and converted under `jit`."""
    from orbax.checkpoint import v1 as ocp

    dst = shardings("FSDP" if target == "stacked" else target, sizes)
    like = {k: jax.ShapeDtypeStruct(sizes[k], jnp.bfloat16, sharding=dst[k]) for k in sizes}
    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    with context:
        weights = ocp.load(path, like)
    if target != "stacked":
        return weights
    return jax.jit(stacked, out_shardings=shardings(target, sizes))(weights)


SYSTEMS: dict[str, Callable[..., Tree]] = {
    "load_file": by_hand,
    "Orbax": by_orbax,
    "redist": by_redist,
}


def counters() -> Any:
    text = Path("/proc/self/io").read_text()
    return np.array([int(re.search(rf"{name}: (\d+)", text)[1]) for name in ("rchar", "syscr")])


def worker(folder: Path, system: str, target: str, job: dict[str, Any]) -> None:
    """Prints the seconds, the MiB besides the results, the bytes read, and the reads."""
    jax.config.update("jax_num_cpu_devices", 8 // job["processes"])
    if job["processes"] > 1:
        address = job["address"]
        jax.distributed.initialize(
            address, job["processes"], job["number"], coordinator_bind_address=address
        )
    sizes, path = shapes(job["scale"]), folder / f"{job['scale']}.{job['number']}.safetensors"
    SYSTEMS[system](folder / "tiny.safetensors", {"embed": (8, 8)}, "FSDP")
    with path.open("rb") as file:
        if job["cold"]:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while not job["cold"] and file.read(2**20):
            pass
    multihost_utils.sync_global_devices("ready")
    options, found = job["options"] if system == "redist" else {}, {}

    def timed() -> None:
        before, start = counters(), time.perf_counter()
        found["tree"] = jax.block_until_ready(SYSTEMS[system](path, sizes, target, **options))
        found.update(seconds=time.perf_counter() - start, io=counters() - before)

    peak = rise(timed)
    tiles = [shard.data for y in found["tree"].values() for shard in y.addressable_shards]
    results = sum({tile.unsafe_buffer_pointer(): tile.nbytes for tile in tiles}.values())
    number, name = len(sizes) - 3, "down" if target == "stacked" else list(sizes)[-3]
    want = tensor(number, list(sizes.values())[number])
    for shard in found["tree"][name].addressable_shards:
        got, whole = (shard.data[-1], want.T) if target == "stacked" else (shard.data, want)
        np.testing.assert_array_equal(got, whole[shard.index[-2:]])
    print(json.dumps([found["seconds"], peak - results / 2**20, *found["io"].tolist()]))


def measure(folder: Path, system: str, target: str, job: dict[str, Any]) -> list[float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = job | {"address": f"127.0.0.1:{probe.getsockname()[1]}"}
    command = [sys.executable, "-m", __spec__.name, str(folder), "--worker", system, target]
    jobs = (json.dumps(job | {"number": number}) for number in range(job["processes"]))
    running = [subprocess.Popen([*command, each], stdout=subprocess.PIPE) for each in jobs]
    outputs = [process.communicate()[0] for process in running]
    if any(process.returncode for process in running):
        sys.exit(f"{system} failed")
    figures = np.array([json.loads(output.splitlines()[-1]) for output in outputs])
    return [*figures[:, :2].max(axis=0), *figures[:, 2:].sum(axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a checkpoint, beside Orbax and load_file.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--processes", type=int, default=1, choices=(1, 2, 4))
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-temp-bytes", type=int)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, choices=SYSTEMS)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        worker(given.folder, *given.worker[:2], json.loads(given.worker[2]))
        return

    given.folder.mkdir(exist_ok=True)
    save_file({"embed": tensor(0, (8, 8))}, given.folder / "tiny.safetensors")
    first, *copies = (
        given.folder / f"{given.scale}.{k}.safetensors" for k in range(given.processes)
    )
    if not first.exists():
        sizes = shapes(given.scale)
        save_file({name: tensor(k, sizes[name]) for k, name in enumerate(sizes)}, first)
    for copy in (copy for copy in copies if not copy.exists()):
        shutil.copy(first, copy)
    os.sync()

    job = {name: getattr(given, name) for name in ("scale", "processes", "cold")}
    job["options"], size = {"max_temp_bytes": given.max_temp_bytes}, first.stat().st_size
    print(f"{size / 2**20:.0f} MiB in {len(shapes(given.scale))} tensors")
    header("target", "system", "s", "redist's speed", "MiB beside results", "read / size", "reads")
    for target in given.targets:
        runs = [
            [measure(given.folder, s, target, job) for s in given.systems]
            for _ in range(given.repeats)
        ]
        medians = [
            [*map(statistics.median, zip(*each, strict=True))] for each in zip(*runs, strict=True)
        ]
        for system, (seconds, peak, nbytes, reads) in zip(given.systems, medians, strict=True):
            io = ("mapped", "") if system == "load_file" else (f"{nbytes / size:.2f}", int(reads))
            speed = f"{seconds / medians[-1][0]:.2f}x"
            row(target, system, f"{seconds:.2f}", speed, round(peak), *io)


if __name__ == "__main__":
    main()
