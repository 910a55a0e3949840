"""Weight sync, as in reinforcement learning: after every step of a float32 trainer on 8 devices, a
sampler on 4 gets the new weights in bfloat16, in the memory of its old ones.

    python examples/weight_sync.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

import redist

jax.config.update("jax_num_cpu_devices", 8)

Layers = list[dict[str, jax.Array]]

WIDTH, DEPTH = 256, 4
FSDP = NamedSharding(Mesh(jax.devices(), ("data",)), P("data"))
SAMPLER = Mesh(jax.devices()[4:], ("model",))
TENSOR_PARALLEL = {"up": P(None, "model"), "down": P("model", None)}


def forward(layers: Layers, x: jax.Array) -> jax.Array:
    for layer in layers:
        x += jax.nn.gelu(x @ layer["up"]) @ layer["down"]
    return x


@jax.jit(donate_argnums=0, out_shardings=FSDP)
def train(layers: Layers, x: jax.Array) -> Layers:
    slopes = jax.grad(lambda layers: jnp.mean(forward(layers, x) ** 2))(layers)
    return jax.tree.map(lambda w, slope: w - 0.5 * slope, layers, slopes)


def main() -> None:
    random = np.random.default_rng(0)
    shapes = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    start = [{k: random.normal(0, 0.03, s) for k, s in shapes.items()} for _ in range(DEPTH)]
    trainer = redist.redistribute(start, FSDP)
    prompts = random.normal(size=(32, WIDTH)).astype(jnp.bfloat16)

    # The first sync is told what the sampler's weights are like. Later ones have them at hand.
    layer = {
        name: jax.ShapeDtypeStruct(
            shapes[name], jnp.bfloat16, sharding=NamedSharding(SAMPLER, spec)
        )
        for name, spec in TENSOR_PARALLEL.items()
    }
    sampler = redist.redistribute(trainer, [layer] * DEPTH)
    for step in range(3):
        rollouts = jax.jit(forward)(sampler, prompts)
        trainer = train(trainer, redist.redistribute(rollouts, FSDP))
        sampler = redist.redistribute(trainer, sampler, out=sampler)

        for ours, theirs in zip(jax.tree.leaves(sampler), jax.tree.leaves(trainer), strict=True):
            np.testing.assert_array_equal(ours, theirs.astype(jnp.bfloat16))
        size = float(jnp.mean(rollouts.astype(jnp.float32) ** 2))
        print(f"step {step}: mean square {size:.3f}; the sampler has the new weights, rounded")


if __name__ == "__main__":
    main()
