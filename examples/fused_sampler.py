"""A scanned float32 trainer in one process, synced into a fused bfloat16 sampler in another.

    python examples/fused_sampler.py

The trainer stacks its layers and splits them for FSDP. The sampler has a leaf for each layer, with
Q, K and V in one matrix and gate and up in another. It is two replicas, each split in two.
"""

import socket
import subprocess
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

import redist

Tree = dict[str, Any]
SHARDS = 2  # of tensor parallelism


class Model(NamedTuple):
    layers: int = 4
    width: int = 256
    hidden: int = 704
    heads: int = 8
    kv_heads: int = 2
    vocabulary: int = 1000

    def shapes(self) -> Tree:
        layers, width, hidden, heads, kv_heads, vocabulary = self
        heads_of = {"q": heads, "k": kv_heads, "v": kv_heads}
        stacked = {name: (width, n, width // heads) for name, n in heads_of.items()}
        stacked |= {"o": (width, width), "gate": (width, hidden), "up": (width, hidden)}
        stacked |= {"down": (hidden, width), "norm": (width,)}
        return {name: (layers, *s) for name, s in stacked.items()} | {"embed": (vocabulary, width)}


def fused(*matrices: Any, shards: int) -> Any:
    """Side by side within each shard, and transposed."""
    rows = len(matrices[0])
    return jnp.concatenate([m.reshape(rows, shards, -1) for m in matrices], 2).reshape(rows, -1).T


@jax.jit(static_argnames="shards")  # so that it is traced only once
def to_sampler(w: Tree, shards: int = SHARDS) -> Tree:
    layers = [
        {
            "qkv": fused(w["q"][i], w["k"][i], w["v"][i], shards=shards),
            "gate_up": fused(w["gate"][i], w["up"][i], shards=shards),
            "o": w["o"][i].T,
            "down": w["down"][i].T,
            "norm": w["norm"][i],
        }
        for i in range(len(w["q"]))
    ]
    embed = jnp.pad(w["embed"], [(0, -len(w["embed"]) % (128 * shards)), (0, 0)])
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), {"layers": layers, "embed": embed})


def trainer_shardings(model: Model, mesh: Mesh) -> Tree:
    specs = dict.fromkeys(model.shapes(), P(None, "fsdp")) | {"embed": P("fsdp")}
    return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


def sampler_shardings(model: Model, mesh: Mesh) -> Tree:
    rows, columns, whole = (NamedSharding(mesh, spec) for spec in (P("tp"), P(None, "tp"), P()))
    layer = {"qkv": rows, "gate_up": rows, "o": columns, "down": columns, "norm": whole}
    return {"layers": [layer] * model.layers, "embed": rows}


def meshes(address: str, process: int) -> tuple[Mesh, Mesh]:
    """The trainer's, in process 0, and the sampler's, in process 1."""
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    devices = np.reshape(jax.devices(), (2, 4))
    return Mesh(devices[0], ("fsdp",)), Mesh(devices[1].reshape(-1, SHARDS), ("replica", "tp"))


def weights(model: Model, step: int) -> Tree:
    random = np.random.default_rng(step)
    return {name: random.standard_normal(s, np.float32) for name, s in model.shapes().items()}


def main(address: str, process: int) -> None:
    model, (training, sampling) = Model(), meshes(address, process)
    dst, sampler = sampler_shardings(model, sampling), None
    for step in range(3):
        trainer = redist.redistribute(weights(model, step), trainer_shardings(model, training))
        # Both processes make the call. The new weights take over the memory of the old ones.
        sampler = redist.redistribute(trainer, dst, via=to_sampler, out=sampler)
        if process == 1:
            jax.tree.map(np.testing.assert_array_equal, sampler, to_sampler(weights(model, step)))
            print(f"step {step}: the sampler has {len(jax.tree.leaves(sampler))} new leaves, exact")
    if process == 1:
        print(redist.estimate(trainer, dst, via=to_sampler))


def launch(*command: str) -> None:
    """Run `command` twice, with an address to meet at and the number of the process."""
    with socket.socket() as held:  # while it is bound, the kernel gives its port to nobody else
        held.bind(("127.0.0.1", 0))
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):  # but JAX may ask for it
            held.setsockopt(socket.SOL_SOCKET, option, 1)
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with (
            subprocess.Popen([sys.executable, *command, address, "0"]) as first,
            subprocess.Popen([sys.executable, *command, address, "1"]) as second,
        ):
            sys.exit(first.wait() or second.wait())


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1], int(sys.argv[2]))
    else:
        launch(__file__)
