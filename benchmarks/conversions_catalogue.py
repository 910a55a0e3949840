"""Ten conversions of weights, of the kinds that Tunix, vLLM and Megatron-LM make.

Tunix unrolls scanned layers, repeats and pads heads, and interleaves an expert's gate and up by
shard (`tunix/generate/utils.py`). vLLM on TPUs fuses projections so that each shard has its part of
each (`reorder_concatenated_tensor_for_sharding`). Megatron-LM keeps Q, K and V by query group, and
pads the vocabulary. Each function runs on NumPy as it does on JAX.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes

Spec = tuple[Any, ...]  # on a mesh with the axes "a" and "b"
BOTH = ("a", "b")


class Sizes(NamedTuple):
    """`shards` is the number of devices, and `lane` what a TPU's kernels pad to."""

    shards: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    experts: int
    layers: int
    vocabulary: int
    lane: int


SMALL = Sizes(8, 32, 48, 16, 4, 6, 4, 4, 50, 4)
MEDIUM = Sizes(8, 1024, 1792, 16, 4, 96, 4, 4, 8020, 128)
LLAMA_8B = Sizes(16, 4096, 14336, 32, 8, 128, 8, 4, 128256, 128)


class Conversion(NamedTuple):
    """`via` maps a list of float32 arrays, each with a shape and a spec, to a list of results."""

    via: Callable[[list[Any]], list[Any]]
    sources: list[tuple[tuple[int, ...], Spec]]
    targets: list[Spec]


def conversions(sizes: Sizes) -> dict[str, Conversion]:
    shards, width, hidden, heads, kv_heads, head, experts, layers, vocabulary, lane = sizes
    group, narrow = heads // kv_heads, ml_dtypes.bfloat16

    def unstack(x: list[Any]) -> list[Any]:
        return [x[0][:, i].astype(narrow) for i in range(layers)]

    def stack(x: list[Any]) -> list[Any]:
        return [_xp(x).stack([w.T for w in x])]

    def fuse_qkv(x: list[Any]) -> list[Any]:
        q, k, v = x[0], *(_xp(x).repeat(w, shards // kv_heads, axis=1) for w in x[1:])
        fused = _xp(x).concatenate([w.reshape(width, shards, -1) for w in (q, k, v)], axis=2)
        return [fused.reshape(width, -1).T.astype(narrow)]

    def split_qkv(x: list[Any]) -> list[Any]:
        grouped = x[0].reshape(kv_heads, group + 2, head, width)
        return [w.reshape(-1, width) for w in _xp(x).split(grouped, [group, group + 1], axis=1)]

    def gate_and_up(x: list[Any]) -> list[Any]:
        return [_xp(x).concatenate(x, axis=1).astype(narrow)]

    def pad_vocabulary(x: list[Any]) -> list[Any]:
        return [_xp(x).pad(x[0], [(0, -vocabulary % (shards * lane)), (0, 0)])]

    def pad_heads(x: list[Any]) -> list[Any]:
        padded = _xp(x).pad(x[0], [(0, 0), (0, lane - head % lane), (0, 0)])
        return [padded.reshape(-1, width).astype(narrow)]

    def interleave_experts(x: list[Any]) -> list[Any]:
        halves = [x[0][:, i].reshape(experts, shards, -1, width) for i in range(2)]
        edges = [(0, 0), (0, 0), (0, -(hidden // shards) % lane), (0, 0)]
        both = _xp(x).stack([_xp(x).pad(half, edges) for half in halves], axis=2)
        return [both.reshape(experts, -1, width).transpose(0, 2, 1).astype(narrow)]

    def rotary_halves(x: list[Any]) -> list[Any]:
        pairs = x[0].reshape(heads, head // 2, 2, width)
        return [pairs.transpose(0, 2, 1, 3).reshape(-1, width)]

    def scale_heads(x: list[Any]) -> list[Any]:
        return [(x[0] * 0.125).reshape(width, -1).T.astype(narrow)]

    qkv = [((width, n, head), ("a", "b")) for n in (heads, kv_heads, kv_heads)]
    return {
        "unstack scanned layers": Conversion(
            unstack, [((width, layers, hidden), (BOTH,))], [(None, BOTH)] * layers
        ),
        "stack and transpose layers": Conversion(
            stack, [((hidden, width), (BOTH,))] * layers, [(None, "a", "b")]
        ),
        "fuse QKV, repeat KV heads": Conversion(fuse_qkv, qkv, [(BOTH,)]),
        "split QKV by query group": Conversion(
            split_qkv, [(((heads + 2 * kv_heads) * head, width), ("b", "a"))], [(BOTH,)] * 3
        ),
        "concatenate gate and up": Conversion(
            gate_and_up, [((width, hidden), ("a", "b"))] * 2, [(None, BOTH)]
        ),
        "pad the vocabulary": Conversion(
            pad_vocabulary, [((vocabulary, width), ("b", "a"))], [(BOTH,)]
        ),
        "pad each head": Conversion(
            pad_heads, [((heads, head, width), ("b", None, "a"))], [(BOTH,)]
        ),
        "interleave experts by shard": Conversion(
            interleave_experts,
            [((experts, 2, hidden, width), ("b", None, None, "a"))],
            [(None, None, BOTH)],
        ),
        "rotary pairs to halves": Conversion(
            rotary_halves, [((heads * head, width), (None, BOTH))], [(BOTH,)]
        ),
        "scale and merge heads": Conversion(
            scale_heads, [((width, heads, head), (BOTH,))], [(BOTH,)]
        ),
    }


def _xp(arrays: list[Any]) -> Any:
    return arrays[0].__array_namespace__()
