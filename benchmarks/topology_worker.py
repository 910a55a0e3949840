"""What runs inside the namespaces of benchmarks/topology.py."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import redist
from benchmarks.topology import ADDRESSES, DEVICE
from redist import Layout, Mesh, Plan, Topology
from redist.synthesis import Options, cost, synthesize

ROUNDS = 3
LATENCY_SECONDS = 100e-6
PROBLEMS = [
    ("[N@node, N]", "[N, N]"),
    ("[N@(node,core), N]", "[N, N]"),
    ("[N@node, N]", "[N, N@node]"),
    ("[N@core, N]", "[N@node, N]"),
    ("[N@node, N@core]", "[N, N@node]"),
    ("[N@(node,core), N]", "[N, N@(node,core)]"),
    ("[N, N]{U:(node,core)}", "[N, N]"),
    ("[N, N]{U:(node,core)}", "[N@(node,core), N]"),
]

Run = Callable[[], object]


class OnMpi:
    preset = "mpi"

    def __init__(self) -> None:
        from mpi4py import MPI

        from redist.backends.mpi.comm import context_of

        self.comm, self.mesh = MPI.COMM_WORLD, Mesh({"node": 2, "core": 2})
        self.leads, self.hosts = self.comm.rank == 0, context_of(self.comm).hosts

    def slowest(self, seconds: float) -> float:
        return float(max(self.comm.allgather(seconds)))

    def runs(self, plans: dict[str, Plan]) -> Iterator[tuple[str, Run]]:
        for name, plan in plans.items():
            tile, out = (np.ones(end.tile_shape, "f4") for end in (plan.src, plan.dst))
            yield name, functools.partial(redist.backends.mpi.prepare(plan, self.comm), tile, out)


class OnGloo:
    preset = "cpu"

    def __init__(self, process: int) -> None:
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(f"{ADDRESSES[0]}:7654", 2, process)
        self.mesh = Mesh({"node": 2, "core": 2}, jax.devices())
        self.leads, self.hosts = process == 0, [device.process_index for device in jax.devices()]

    def slowest(self, seconds: float) -> float:
        from jax.experimental.multihost_utils import process_allgather

        return float(process_allgather(np.float32(seconds)).max())

    def runs(self, plans: dict[str, Plan]) -> Iterator[tuple[str, Run]]:
        import jax

        src, dst = plans["unaware"].src, plans["unaware"].dst
        if src.unreduced:
            return
        x = jax.jit(lambda: jax.numpy.ones(src.shape), out_shardings=src.to_jax())()
        moves: dict[str, Any] = {"XLA": jax.jit(lambda x: x, out_shardings=dst.to_jax())}
        for name, plan in plans.items():
            moves[name] = functools.partial(redist.redistribute, dst=dst, plan=plan)
        for name, move in moves.items():
            yield name, lambda move=move: move(x).block_until_ready()


def _crossed() -> int:
    """The bytes that have crossed the link in either direction, headers included."""
    statistics = Path("/sys/class/net", DEVICE, "statistics")
    return sum(int((statistics / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def _measure(side: OnMpi | OnGloo, runs: dict[str, Run]) -> dict[str, tuple[float, int]]:
    """Median seconds and bytes on the link. The systems take turns, after a round of warm-up."""
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            before = _crossed()
            side.slowest(0)
            start = time.perf_counter()
            run()
            samples[name].append((side.slowest(time.perf_counter() - start), _crossed() - before))
    return {
        name: tuple(map(median, zip(*taken[1:], strict=True))) for name, taken in samples.items()
    }


def main(transport: str, megabits: str, mebibytes: str, process: str = "0") -> None:
    side = OnMpi() if transport == "mpi" else OnGloo(int(process))
    say = functools.partial(print, flush=True) if side.leads else lambda text: None
    # The two devices of a node share the link.
    topology = Topology({"node": (int(megabits) * 1e6 / 8 / 2, LATENCY_SECONDS)})
    choices = {
        "unaware": Options.parse(topology=side.preset),
        "derived": Options.parse().on(side.preset, side.mesh, side.hosts),
        "given": Options.parse(topology=topology).on(side.preset, side.mesh, side.hosts),
    }
    machine = choices["given"].machine(side.mesh, side.mesh)
    size = math.isqrt(int(mebibytes) * 2**20 // 4) // 4 * 4
    say(f"{transport}, hosts {list(side.hosts)}, {megabits} Mbit/s, f32, N = {size}\n")
    say("| problem | plan | steps | MiB on the link | ms | predicted ms |\n" + "|---" * 6 + "|")
    for texts in PROBLEMS:
        src, dst = (Layout.parse(text.replace("N", str(size)), side.mesh) for text in texts)
        plans = {name: synthesize(src, dst, "f4", options) for name, options in choices.items()}
        if plans["derived"] == plans["given"]:
            plans = {"unaware": plans["unaware"], "aware": plans["given"]}
        problem = "`{}` to `{}`".format(*texts)
        for name, (seconds, crossed) in _measure(side, dict(side.runs(plans))).items():
            steps = predicted = ""
            if plan := plans.get(name):
                steps = ", ".join(step.title for step in plan.steps)
                predicted = f"{1e3 * cost.seconds(plan, machine):.0f}"
            figures = f"{crossed / 2**20:.1f} | {1e3 * seconds:.0f} | {predicted}"
            say(f"| {problem} | {name} | {steps} | {figures} |")
            problem = ""


if __name__ == "__main__":
    main(*sys.argv[1:])
