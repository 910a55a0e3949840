"""A training step of a Llama-shaped model, from shapes alone: FSDP with tensor parallelism."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax
from jax.sharding import Mesh


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    length: int


SIZES = {
    "8b": Size(32, 4096, 14336, 32, 8, 128256, 4096),
    "small": Size(4, 512, 1792, 16, 8, 4096, 256),
}


def llama_step(
    size: Size, devices: Sequence[Any], *, unrolled: bool = False, careless: bool = False
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The step, its arguments, and those of `jit`.

    With `careless`, one constraint in each layer asks for a layout that XLA can reach only by
    gathering the activations.
    """
    model = 4 if len(devices) > 8 else 2
    mesh = Mesh(np.reshape(devices, (-1, model)), ("data", "model"))
    n, d, f, e = size.layers, size.width, size.hidden, size.width // size.heads

    def on(*spec):
        return NamedSharding(mesh, P(*spec))

    def hold(x, *spec):
        return lax.with_sharding_constraint(x, on(*spec))

    def weight(shape, *spec):
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=on(*spec))

    layer_shapes = {
        "q": ((d, size.heads, e), "data", "model"),
        "k": ((d, size.kv_heads, e), "data", "model"),
        "v": ((d, size.kv_heads, e), "data", "model"),
        "o": ((size.heads, e, d), "model", None, "data"),
        "gate": ((d, f), "data", "model"),
        "up": ((d, f), "data", "model"),
        "down": ((f, d), "model", "data"),
        "before_attention": ((d,),),
        "before_mlp": ((d,),),
    }
    stacked = {k: weight((n, *shape), None, *spec) for k, (shape, *spec) in layer_shapes.items()}
    params = {
        "embed": weight((size.vocabulary, d), "model", "data"),
        "layers": [{k: weight(*v) for k, v in layer_shapes.items()}] * n if unrolled else stacked,
        "last": weight((d,)),
        "head": weight((d, size.vocabulary), "data", "model"),
    }

    def norm(x, scale):
        square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
        return (x * lax.rsqrt(square + 1e-5)).astype(x.dtype) * scale

    def rotate(x):
        angles = jnp.arange(size.length)[:, None, None] * 5e5 ** -jnp.linspace(0, 1, e // 2)
        cos, sin = (fun(angles).astype(x.dtype) for fun in (jnp.cos, jnp.sin))
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

    @jax.checkpoint
    def layer(x, w):
        h = norm(x, w["before_attention"])
        q, k, v = (hold(jnp.einsum("bsd,dhe->bshe", h, w[i]), "data", None, "model") for i in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = hold(x + jnp.einsum("bshe,hed->bsd", attended, w["o"]), "data")
        h = norm(x, w["before_mlp"])
        h = hold(jax.nn.silu(h @ w["gate"]) * (h @ w["up"]), "data", None, "model")
        if careless:
            h = hold(2 * hold(h, None, ("model", "data")), "data", None, "model") / 2
        return hold(x + h @ w["down"], "data")

    def loss(params, tokens, targets):
        params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        x = hold(hold(params["embed"], "model")[tokens], "data")
        if unrolled:
            for w in params["layers"]:
                x = layer(x, w)
        else:
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])
        logits = hold(norm(x, params["last"]) @ params["head"], "data", None, "model")
        scores = jax.nn.log_softmax(logits.astype(jnp.float32))
        return -jnp.mean(jnp.sum(jax.nn.one_hot(targets, size.vocabulary) * scores, axis=-1))

    def step(state, tokens, targets):
        params, mean, square = state
        value, grads = jax.value_and_grad(loss)(params, tokens, targets)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * jnp.square(g), square, grads)
        params = jax.tree.map(lambda p, m, s: p - 3e-4 * m / (s**0.5 + 1e-8), params, mean, square)
        return (params, mean, square), value

    state = (params,) * 3
    tokens = jax.ShapeDtypeStruct((mesh.shape["data"], size.length), "int32", sharding=on("data"))
    placed = (jax.tree.map(lambda w: w.sharding, state), on())
    return step, (state, tokens, tokens), {"out_shardings": placed, "donate_argnums": 0}
