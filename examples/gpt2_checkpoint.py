"""GPT-2 as it is published, loaded into a stacked model with FSDP and tensor parallelism.

Its logits are checked against the model on one device, and it is saved again as it was. This
downloads 550 MB from Hugging Face (openai-community/gpt2), and needs
`pip install huggingface_hub safetensors`.

    python examples/gpt2_checkpoint.py
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import NamedSharding, P
from safetensors.numpy import load_file

import redist

jax.config.update("jax_num_cpu_devices", 8)

Tree = dict[str, Any]

# "The Eiffel Tower is in the city of", in GPT-2's tokens.
PROMPT = np.array([464, 412, 733, 417, 8765, 318, 287, 262, 1748, 286])
LAYERS, HEADS, TOKENS = 12, 12, 50257

# As in Megatron, "model" splits heads and hidden units. FSDP's "data" splits the other dimension.
SPECS = {
    "attn.c_attn.weight": P(None, "data", None, "model"),
    "attn.c_attn.bias": P(None, None, "model"),
    "attn.c_proj.weight": P(None, "model", "data"),
    "mlp.c_fc.weight": P(None, "data", "model"),
    "mlp.c_fc.bias": P(None, "model"),
    "mlp.c_proj.weight": P(None, "model", "data"),
    "wte.weight": P("model", "data"),
}


def stacked(w: Tree) -> Tree:
    """With dimensions for the layers and for query, key and value, and tokens that 4 divides."""
    kinds = [name.removeprefix("h.0.") for name in w if name.startswith("h.0.")]
    layers = {kind: jnp.stack([w[f"h.{i}.{kind}"] for i in range(LAYERS)]) for kind in kinds}
    for kind in "attn.c_attn.weight", "attn.c_attn.bias":
        layers[kind] = layers[kind].reshape(*layers[kind].shape[:-1], 3, -1)
    rest = {name: w[name] for name in w if not name.startswith("h.")}
    return rest | {"wte.weight": jnp.pad(w["wte.weight"], [(0, -TOKENS % 4), (0, 0)]), "h": layers}


def published(model: Tree) -> Tree:
    """The inverse. In a file, a leaf's name is its keys, joined by dots."""
    layers = dict(model["h"])
    for kind in "attn.c_attn.weight", "attn.c_attn.bias":
        layers[kind] = layers[kind].reshape(*layers[kind].shape[:-2], -1)
    each = [{kind: w[i] for kind, w in layers.items()} for i in range(LAYERS)]
    return model | {"wte.weight": model["wte.weight"][:TOKENS], "h": each}


@jax.jit
def logits(model: Tree, tokens: jax.Array) -> jax.Array:
    def norm(x: jax.Array, w: Tree, name: str) -> jax.Array:
        unit = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * w[f"{name}.weight"] + w[f"{name}.bias"]

    def layer(x: jax.Array, w: Tree) -> tuple[jax.Array, None]:
        def dense(x: jax.Array, name: str) -> jax.Array:
            return jnp.tensordot(x, w[f"{name}.weight"], 1) + w[f"{name}.bias"]

        qkv = dense(norm(x, w, "ln_1"), "attn.c_attn").reshape(len(tokens), 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=1), is_causal=True)
        x += dense(mixed.reshape(x.shape), "attn.c_proj")
        return x + dense(jax.nn.gelu(dense(norm(x, w, "ln_2"), "mlp.c_fc")), "mlp.c_proj"), None

    x = model["wte.weight"][tokens] + model["wpe.weight"][: len(tokens)]
    x, _ = jax.lax.scan(layer, x, model["h"])
    return (norm(x, model, "ln_f") @ model["wte.weight"].T)[:, :TOKENS]


def main() -> None:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    original = load_file(path)
    reference = stacked(original)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    shardings = jax.tree.map_with_path(
        lambda keys, _: NamedSharding(mesh, SPECS.get(keys[-1].key, P())), reference
    )
    model = redist.load(path, shardings, via=stacked)

    found, expected = np.asarray(logits(model, PROMPT)), np.asarray(logits(reference, PROMPT))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    print(f"the same logits as on one device; next token: {found[-1].argmax()}")

    with tempfile.TemporaryDirectory() as folder:
        redist.save(copy := Path(folder, "model.safetensors"), model, via=published)
        np.testing.assert_equal(load_file(copy), original)
    print(f"{len(original)} tensors saved as they were published")


if __name__ == "__main__":
    main()
