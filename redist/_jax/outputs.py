"""What a result is modelled on: a `dst` that is an array or a `Format`, and `out`."""

from __future__ import annotations

import functools
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, Sharding

from redist._jax import shardings
from redist._jax.arguments import Leaf
from redist._jax.request import Request
from redist.backends.jax import formats
from redist.typesys import Layout, RedistError, bounds, in_place
from redist.typesys.errors import show

MODELS = (jax.ShapeDtypeStruct, jax.Array, Format)
REARRANGING = "the device layout of dst, into which a whole tile is copied"


def like(leaf: Leaf, x: Any, dst: Any) -> Leaf:
    """`leaf`, bound for the sharding, the dtype and the device layout of `dst`."""
    leaf = _arranged(leaf, x, dst)
    if isinstance(dst, Format):
        return leaf._replace(dst=_sharding(dst))
    if dst.shape != leaf.shape:
        raise RedistError(f"dst has shape {dst.shape}, but x has shape {leaf.shape}")
    own = dtype_of(leaf, x)
    if dst.dtype != own:
        _check_dtypes(own, dst.dtype, jax.dtypes.canonicalize_dtype(float))
    changes = dst.dtype != own or (leaf.aval.weak_type and not dst.weak_type)
    return leaf._replace(dst=_sharding(dst), dtype=dst.dtype if changes else None)


def _arranged(leaf: Leaf, x: Any, model: Any) -> Leaf:
    if (layout := formats.of(model)) is None:
        return leaf
    if isinstance(model, Format) and len(layout.major_to_minor) != leaf.aval.ndim:
        raise RedistError(f"dst has the device layout {layout}, but x has shape {leaf.aval.shape}")
    return leaf._replace(device_layout=layout, arranged=formats.satisfies(formats.of(x), layout))


def dtype_of(leaf: Leaf, x: Any) -> Any:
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
    wanted = dtype_of(leaf, x) if leaf.dtype is None else leaf.dtype
    shape = leaf.shape
    if leaf.halos and isinstance(leaf.dst, Layout) and leaf.dst.shape == shape:
        shape = leaf.halos.dst.added(shape, leaf.dst)
    if out.shape != shape:
        whose = "x" if shape == jnp.shape(x) else "the result"
        raise RedistError(f"out has shape {out.shape}, but {whose} has shape {shape}")
    if out.dtype != wanted:
        raise RedistError(
            f"out has dtype {out.dtype}, but the result has {wanted}; to convert, pass out as "
            "dst too"
        )
    if isinstance(out, Tracer):
        return leaf
    if out.is_deleted():
        raise RedistError("out has been deleted; pass what the call that took it returned")
    if not formats.satisfies(held := formats.of(out), leaf.device_layout):
        raise RedistError(
            f"out has the device layout {held}, but dst has {leaf.device_layout}; pass out as "
            "dst too"
        )
    return _arranged(leaf, x, out)._replace(out=out.sharding)


def rearranging_bytes(leaf: Leaf, request: Request) -> int:
    """The tile that is copied into a device layout other than the default."""
    if leaf.device_layout is None:
        return 0
    dtype = request.result(leaf.aval).dtype
    _, dst = shardings.layouts(request.dst, request.dst, leaf.aval.shape)
    if formats.is_default(leaf.device_layout, dtype, dst.tile_shape, request.dst.mesh):
        return 0
    return int(dst.tile_size * dtype.itemsize)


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


def check_in_place(leaf: Leaf, request: Request) -> None:
    """Refuse whatever needs a second tile. The planner checks the two layouts."""
    if not request.in_place:
        return
    excluded = {
        "out=, as the result takes the memory of x": leaf.out is not None,
        "a change of dtype": request.converts(leaf.aval),
        "partial sums": request.has_sums,
        f"{request.host_kind} memory": request.host_kind,
        f"the device layout {leaf.device_layout}": rearranging_bytes(leaf, request),
    }
    for what in compress(excluded, excluded.values()):
        raise in_place.refusal(f"excludes {what}")
