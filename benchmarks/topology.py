"""Plans that know of a slow link against plans that do not, on a real one.

    sudo python -m benchmarks.topology mpi      # needs MPICH
    sudo python -m benchmarks.topology gloo

It makes two network namespaces joined by a rate-limited veth pair, runs two devices in each, and
deletes the namespaces again. Nothing else on the machine's network is touched.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

DEVICE = "slow0"  # each end of the veth, in its own namespace
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def slow_link(megabits: int) -> Iterator[list[str]]:
    """The names of two new namespaces, between which `megabits` a second pass each way."""
    names = [f"redist-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/30 dev {DEVICE}")
            _run(f"ip -n {name} link set {DEVICE} up")
            _run(f"ip -n {name} link set lo up")
            limit = f"tbf rate {megabits}mbit burst 128kb latency 200ms"
            _run(f"tc -n {name} qdisc add dev {DEVICE} root {limit}")
        yield names


def _on_mpi(names: list[str], worker: list[str]) -> list[list[str]]:
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    settings = {
        "MPIR_CVAR_NUM_CLIQUES": "2",  # MPICH takes each pair of ranks for a node
        "MPIR_CVAR_CLIQUES_BY_BLOCK": "1",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": DEVICE,
    }
    flags = [word for pair in settings.items() for word in ("-genv", *pair)]
    first, second = (["-n", "2", "ip", "netns", "exec", name, *worker] for name in names)
    return [[mpirun, *flags, *first, ":", *second]]


def _on_gloo(names: list[str], worker: list[str]) -> list[list[str]]:
    # Gloo listens on the host's name, so each process gets its address as a name of its own.
    rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
    return [
        ["ip", "netns", "exec", name, *rename, ADDRESSES[number], *worker, str(number)]
        for number, name in enumerate(names)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("transport", choices=["mpi", "gloo"])
    parser.add_argument("--megabits", type=int, default=1000, help="the link's rate")
    parser.add_argument("--mebibytes", type=int, default=16, help="the array's size")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the cleanup runs
    worker = [sys.executable, "-m", "benchmarks.topology_worker", *map(str, vars(args).values())]
    with slow_link(args.megabits) as names, contextlib.ExitStack() as cleanup:
        processes = []
        for command in (_on_mpi if args.transport == "mpi" else _on_gloo)(names, worker):
            processes.append(cleanup.enter_context(subprocess.Popen(command)))
            cleanup.callback(processes[-1].terminate)
        sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    main()
