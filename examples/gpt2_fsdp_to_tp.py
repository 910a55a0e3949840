"""GPT-2's real weights, from a trainer's FSDP layout to a sampler's tensor-parallel one.

The logits after the move are checked against the model on one device. It downloads 550 MB from
Hugging Face (openai-community/gpt2), and needs `pip install huggingface_hub safetensors`.

    python examples/gpt2_fsdp_to_tp.py [--layers 2]
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import NamedSharding, P
from safetensors import safe_open

import redist

jax.config.update("jax_num_cpu_devices", 8)

Tree = dict[str, Any]

# "The Eiffel Tower is in the city of", in GPT-2's tokens.
PROMPT = np.array([464, 412, 733, 417, 8765, 318, 287, 262, 1748, 286])
HEADS = 12

# Megatron's layout: heads and hidden units are split, and the rest is replicated.
TENSOR_PARALLEL = {
    "attn.c_attn.weight": P(None, None, "model"),
    "attn.c_attn.bias": P(None, "model"),
    "attn.c_proj.weight": P("model"),
    "mlp.c_fc.weight": P(None, "model"),
    "mlp.c_fc.bias": P("model"),
    "mlp.c_proj.weight": P("model"),
    "wte.weight": P(None, "model"),
}


def load(layers: int) -> Tree:
    """The weights as NumPy arrays, by name, with a dimension for query, key and value."""
    weights = {}
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (it is no mapping)
            unused = name.startswith("h.") and int(name.split(".")[1]) >= layers
            if not unused and not name.endswith(".attn.bias"):  # that one is the causal mask
                w = file.get_tensor(name)
                weights[name] = w.reshape(*w.shape[:-1], 3, -1) if ".c_attn." in name else w
    return weights


@jax.jit
def logits(w: Tree, tokens: jax.Array) -> jax.Array:
    def norm(x: jax.Array, name: str) -> jax.Array:
        unit = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x: jax.Array, name: str) -> jax.Array:
        return jnp.tensordot(x, w[f"{name}.weight"], 1) + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.bias") for name in w)):
        h = f"h.{layer}"
        qkv = dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(len(tokens), 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=1), is_causal=True)
        x += dense(mixed.reshape(x.shape), f"{h}.attn.c_proj")
        x += dense(jax.nn.gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def main() -> None:
    parser = argparse.ArgumentParser(description="Move GPT-2 from FSDP to tensor parallelism.")
    parser.add_argument("--layers", type=int, default=12, help="keep only this many of the 12")
    weights = load(parser.parse_args().layers)
    expected = np.asarray(logits(weights, PROMPT))

    # FSDP splits the first dimension that 8 devices divide, which 50257 tokens are not.
    trainer = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    fsdp = {
        name: NamedSharding(trainer, P("fsdp") if len(w) % 8 == 0 else P(None, "fsdp"))
        for name, w in weights.items()
    }
    sampler = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    tensor_parallel = {
        name: NamedSharding(sampler, TENSOR_PARALLEL.get(name.lstrip("h.0123456789"), P()))
        for name in weights
    }

    params = redist.redistribute(weights, fsdp)
    params = redist.redistribute(params, tensor_parallel, donate=True, max_temp_bytes=4 * 2**20)

    for name, w in weights.items():
        np.testing.assert_array_equal(params[name], w, err_msg=name)
    found = np.asarray(logits(params, PROMPT))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    print(f"{len(params)} arrays moved exactly; the same logits as on one device")
    print(f"next token: {found[-1].argmax()}")


if __name__ == "__main__":
    main()
