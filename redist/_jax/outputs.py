"""Arrays that say what a result is to be: a `dst` that is one, and `out`."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import NamedSharding, Sharding

from redist._jax import shardings
from redist._jax.arguments import Leaf
from redist.typesys import Layout, RedistError, bounds
from redist.typesys.errors import show

ARRAYS = (jax.ShapeDtypeStruct, jax.Array)


def like(leaf: Leaf, x: Any, dst: Any) -> Leaf:
    """`leaf`, bound for the sharding and the dtype of `dst`. Its values do not matter."""
    if dst.shape != leaf.shape:
        raise RedistError(f"dst has shape {dst.shape}, but x has shape {leaf.shape}")
    own = _dtype(leaf, x)
    if dst.dtype != own:
        _check_dtypes(own, dst.dtype, jax.dtypes.canonicalize_dtype(float))
    changes = dst.dtype != own or (leaf.aval.weak_type and not dst.weak_type)
    return leaf._replace(dst=_sharding(dst), dtype=dst.dtype if changes else None)


def _dtype(leaf: Leaf, x: Any) -> Any:
    """As the user sees it, which for PRNG keys is not that of their data."""
    return leaf.aval.dtype if leaf.aval.shape == leaf.shape else x.dtype


@functools.lru_cache(maxsize=64)
def _check_dtypes(old: Any, new: Any, _precision: Any) -> None:
    said = f"dst has dtype {new} and x has {old}"
    if not all(jnp.issubdtype(d, jnp.number) or d == jnp.bool for d in (old, new)):
        raise RedistError(f"{said}, and only numbers can be converted")
    if jnp.issubdtype(old, jnp.complexfloating) and not jnp.issubdtype(new, jnp.complexfloating):
        raise RedistError(f"{said}, whose imaginary part would be lost; pass x.real")
    if jax.dtypes.canonicalize_dtype(new) != new:
        raise RedistError(f"{said}; to convert to 64 bits, set jax_enable_x64")


def _sharding(dst: Any) -> Sharding:
    if isinstance(dst, Tracer):
        typed: NamedSharding = jax.typeof(dst).sharding
        if typed.mesh.empty or shardings.hides_axes(typed.mesh):
            raise RedistError(
                f"dst is traced, and its type {jax.typeof(dst)} does not tell how it lies; pass a "
                "ShapeDtypeStruct with a sharding, or use Explicit axes"
            )
        return typed
    sharding: Sharding | None = dst.sharding
    if sharding is None:
        raise RedistError(f"dst = {show(dst)} has no sharding; give it one")
    return sharding


def into(leaf: Leaf, x: Any, out: Any) -> Leaf:
    """`leaf`, with a result that takes over the memory of `out`."""
    if not isinstance(out, jax.Array):
        raise RedistError(f"out must be a JAX array or None, got {show(out)}")
    wanted = _dtype(leaf, x) if leaf.dtype is None else leaf.dtype
    if out.shape != leaf.shape:
        raise RedistError(f"out has shape {out.shape}, but x has shape {leaf.shape}")
    if out.dtype != wanted:
        raise RedistError(
            f"out has dtype {out.dtype}, but the result has {wanted}; to convert, pass out as "
            "dst too"
        )
    if isinstance(out, Tracer):
        return leaf
    if out.is_deleted():
        raise RedistError("out has been deleted; pass what the call that took it returned")
    return leaf._replace(out=out.sharding)


def check_layout(leaf: Leaf, dst: NamedSharding) -> None:
    if leaf.out is None:
        return
    out = shardings.named(leaf.out, len(leaf.shape), dst.mesh)
    held, wanted = (Layout.from_jax(side, leaf.shape) for side in (out, dst))
    same_memory = out.device_set == dst.device_set and out.memory_kind == dst.memory_kind
    if not (
        same_memory and out.spec.unreduced == dst.spec.unreduced and bounds.same_tiles(held, wanted)
    ):
        raise RedistError(
            f"out lies as {held} on {held.mesh} in {out.memory_kind} memory, but dst is {wanted} "
            f"on {wanted.mesh} in {dst.memory_kind} memory; pass out as dst too"
        )
