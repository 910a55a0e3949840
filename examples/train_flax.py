"""Train a Flax NNX model under `redist.enabled()`, with no change to the model or to its step.

The model is one block of a Fourier network. Its sequences are split among the devices, and it mixes
the tokens by an FFT along them, for which XLA gathers them. Flax makes the jit itself,
so there is no `jax.jit` to replace: the context reaches it all the same.

    pip install flax 'jax<0.12.2'    # Flax 0.12.12 does not import on JAX 0.12.2
    python examples/train_flax.py [--steps 20]
"""

import argparse
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P
from jax.sharding import AxisType

import redist

jax.config.update("jax_num_cpu_devices", 8)

BATCH, TOKENS, WIDTH = 8, 256, 32


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        split = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("data", None))
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, kernel_init=split, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, kernel_init=split, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = jnp.fft.fft(nnx.gelu(self.up(x)), axis=1, norm="ortho").real
        return x + self.down(mixed)


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def train(name: str, steps: int) -> list[float]:
    """Print the collectives of the compiled step, and return its losses."""
    data = np.random.default_rng(0).normal(size=(BATCH, TOKENS, WIDTH)).astype(np.float32)
    target = np.fft.fft(data, axis=1, norm="ortho").real + data
    x, y = jax.device_put((data, target), P("data", "tokens"))
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    losses = [float(step(model, optimizer, x, y)) for _ in range(steps)]

    compiled = step.lower(model, optimizer, x, y).compile()
    collectives = Counter(re.findall(r" (all-[a-z-]+|collective-permute)\(", compiled.as_text()))
    print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
    print(f"  temporaries: {compiled.memory_analysis().temp_size_in_bytes // 1024} KiB")
    print("  collectives:", ", ".join(f"{n} {kind}" for kind, n in sorted(collectives.items())))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Train one model twice on 8 devices.")
    parser.add_argument("--steps", type=int, default=20, help="steps of each run")
    steps = parser.parse_args().steps

    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "tokens"), (AxisType.Auto,) * 2)):
        theirs = train("XLA alone", steps)
        with redist.enabled():
            ours = train("redist.enabled()", steps)

    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    print("\nThe losses are the same at every step, to rounding.")


if __name__ == "__main__":
    main()
