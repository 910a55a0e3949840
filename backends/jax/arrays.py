"""A plan on a global array."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from redist.backends.jax import boxes, wire
from redist.backends.jax.tiles import run_tile
from redist.typesys import Plan


def run(
    plan: Plan,
    x: jax.Array,
    src: NamedSharding,
    dst: NamedSharding,
    on_tile: Callable[..., jax.Array] = run_tile,
) -> jax.Array:
    """`x`, which lies as `src`, laid out as `dst`. Both have the devices in the source's order.

    Each side is padded to whole tiles of its own, which XLA does without a collective.
    """
    move = functools.partial(on_tile, plan, axis_names=src.mesh.axis_names)
    with jax.sharding.use_abstract_mesh(src.mesh.abstract_mesh):
        x = _resize(x, [cut.longest * cut.parts for cut in plan.src.cuts], src)
        if src.mesh.abstract_mesh == dst.mesh.abstract_mesh:
            return _resize(_on_tiles(move, x, src, dst.spec), plan.dst.shape, dst)
        # A shard_map has one mesh, but a stack of tiles lies the same way on any shape of mesh.
        stack = _on_tiles(lambda tile: move(tile)[None], x, src, _stacked(src).spec)
    with jax.sharding.use_abstract_mesh(dst.mesh.abstract_mesh):
        stack = jax.device_put(stack, _stacked(dst))  # changes its type alone
        x = _on_tiles(lambda one: one[0], stack, _stacked(dst), dst.spec)
        return _resize(x, plan.dst.shape, dst)


def _stacked(side: NamedSharding) -> NamedSharding:
    spec: Any = jax.P
    return NamedSharding(side.mesh, spec(side.mesh.axis_names))


def _resize(x: jax.Array, shape: Any, side: NamedSharding) -> jax.Array:
    """Pad or crop `x`, which lies as `side` before and after."""
    if x.shape == tuple(shape):
        return x
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=side.spec)
    bits = pin(x) if side.spec.unreduced else pin(wire.to_bits(pin(x)))  # sums have no bitcast
    resized: jax.Array = pin(wire.from_bits(pin(boxes.resize(bits, shape)), x.dtype))
    return resized


def _on_tiles(fun: Callable[..., Any], x: jax.Array, src: NamedSharding, spec: Any) -> jax.Array:
    mapped = jax.shard_map(fun, mesh=src.mesh, in_specs=src.spec, out_specs=spec, check_vma=False)
    result: jax.Array = mapped(x)
    return result
