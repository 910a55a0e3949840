"""Whole programs, written for `jax.jit` as their authors would write them.

Each builder takes a `scale`, 1 for the tests and 4 for the benchmark, and returns an `Example`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Example(NamedTuple):
    fun: Callable[..., Any]
    args: tuple[Any, ...]
    out_shardings: Any = None
    exact: bool = False  # no sum is reordered, so the results must agree bit for bit


class Grid:
    """Eight devices under two axis names, with shorthands for placing arrays on them."""

    def __init__(self, **sizes: int) -> None:
        self.mesh = Mesh(np.reshape(jax.devices()[:8], tuple(sizes.values())), tuple(sizes))
        self.rng = np.random.default_rng(0)

    def __call__(self, *spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, P(*spec))

    def hold(self, x: jax.Array, *spec: Any) -> jax.Array:
        return lax.with_sharding_constraint(x, self(*spec))

    def normal(self, shape: tuple[int, ...], *spec: Any, std: float = 1.0) -> jax.Array:
        return jax.device_put(std * self.rng.standard_normal(shape, np.float32), self(*spec))

    def integers(self, limit: int, shape: tuple[int, ...], *spec: Any) -> jax.Array:
        return jax.device_put(self.rng.integers(limit, size=shape, dtype=np.int32), self(*spec))


def transformer(scale: int) -> Example:
    """A training step with Adam: FSDP, tensor and sequence parallelism, layers under `scan`."""
    on = Grid(data=4, model=2)
    layers, batch, heads = 4, 8, 4
    length, width, vocabulary = 32 * scale, 64 * scale, 512 * scale
    std = 1 / math.sqrt(width)
    params = {
        "embed": on.normal((vocabulary, width), "model", "data", std=std),
        "layers": {
            "qkv": on.normal(
                (layers, 3, width, heads, width // heads), None, None, "data", "model", std=std
            ),
            "out": on.normal(
                (layers, heads, width // heads, width), None, "model", None, "data", std=std
            ),
            "up": on.normal((layers, width, 4 * width), None, "data", "model", std=std),
            "down": on.normal((layers, 4 * width, width), None, "model", "data", std=std / 2),
        },
    }

    def norm(x):
        return x * lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 1e-6)

    def layer(x, w):
        h = on.hold(norm(x), "data")
        q, k, v = on.hold(jnp.einsum("bsd,tdhe->tbshe", h, w["qkv"]), None, "data", None, "model")
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += on.hold(jnp.einsum("bshe,hed->bsd", attended, w["out"]), "data", "model")
        h = on.hold(on.hold(norm(x), "data") @ w["up"], "data", None, "model")
        return x + on.hold(jax.nn.gelu(h) @ w["down"], "data", "model"), None

    def loss(params, tokens, targets):
        x = on.hold(params["embed"][tokens], "data", "model")
        x, _ = lax.scan(jax.checkpoint(layer), x, params["layers"])
        logits = on.hold(norm(x) @ params["embed"].T, "data", None, "model")
        chosen = jax.nn.one_hot(targets, vocabulary) * jax.nn.log_softmax(logits)
        return -jnp.mean(jnp.sum(chosen, axis=-1))

    def step(state, tokens, targets):
        params, mean, square = state
        value, grads = jax.value_and_grad(loss)(params, tokens, targets)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * jnp.square(g), square, grads)
        update = lambda p, m, s: p - 1e-3 * m / (jnp.sqrt(s) + 1e-4)  # noqa: E731
        return (jax.tree.map(update, params, mean, square), mean, square), value

    zeros = jax.tree.map(jnp.zeros_like, params)
    state = (params, zeros, zeros)
    tokens, targets = (on.integers(vocabulary, (batch, length), "data") for _ in range(2))
    return Example(
        step, (state, tokens, targets), (jax.tree.map(lambda x: x.sharding, state), on())
    )


def mixture_of_experts(scale: int) -> Example:
    """A top-1 layer with fixed capacity, and its gradient. Tokens travel to their experts."""
    on = Grid(expert=4, model=2)
    groups, experts, length, width = 8, 8, 64 * scale, 64 * scale
    capacity, std = 2 * length // experts, 1 / math.sqrt(width)
    params = {
        "router": on.normal((width, experts), std=std),
        "up": on.normal((experts, width, 2 * width), "expert", None, "model", std=std),
        "down": on.normal((experts, 2 * width, width), "expert", "model", std=std),
    }

    def loss(params, x):
        gates = jax.nn.softmax(x @ params["router"])
        chosen = jax.nn.one_hot(jnp.argmax(gates, axis=-1), experts)
        slots = jnp.cumsum(chosen, axis=1).astype(int) - 1
        dispatch = chosen[..., None] * jax.nn.one_hot(slots, capacity)
        sent = on.hold(jnp.einsum("gsec,gsd->egcd", dispatch, x), None, ("expert", "model"))
        sent = on.hold(sent, "expert", None, None, "model")
        hidden = jax.nn.relu(jnp.einsum("egcd,edf->egcf", sent, params["up"]))
        back = jnp.einsum("egcf,efd->egcd", hidden, params["down"])
        back = on.hold(on.hold(back, "expert", None, None, "model"), None, ("expert", "model"))
        y = jnp.einsum("gsec,egcd->gsd", dispatch * gates[..., None], back)
        return jnp.mean(on.hold(y, ("expert", "model")) ** 2)

    x = on.normal((groups, length, width), ("expert", "model"))
    return Example(jax.value_and_grad(loss, argnums=(0, 1)), (params, x))


def batched_solver(scale: int) -> Example:
    """Each round mixes a batch of matrices tile by tile, then solves with each of them whole."""
    on = Grid(x=4, y=2)
    batch, n = 16 * scale, 32 * scale

    def solve(mixing, matrices):
        def one_round(_, tiles):
            mixed = on.hold(jnp.einsum("ab,bij->aij", mixing, tiles), None, "x", "y")
            whole = on.hold(mixed, ("x", "y"))
            gram = jnp.eye(n) + whole @ whole.mT / n
            solved = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram), True), whole)
            return on.hold(on.hold(solved, ("x", "y")), None, "x", "y")

        return lax.fori_loop(0, 3, one_round, matrices)

    mixing = on.normal((batch, batch), std=1 / math.sqrt(batch))
    return Example(solve, (mixing, on.normal((batch, n, n), None, "x", "y")))


MODELS = {
    "transformer step": transformer,
    "mixture of experts": mixture_of_experts,
    "batched solver": batched_solver,
}
