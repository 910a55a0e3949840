"""A plan on a global array."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from redist.backends.jax import boxes
from redist.backends.jax.tiles import run_tile
from redist.typesys import Layout, Plan


def run(plan: Plan, x: jax.Array, src: NamedSharding, dst: NamedSharding) -> jax.Array:
    """`x`, which lies as `src`, laid out as `dst`. Both have the devices in the source's order.

    Each side is padded to whole tiles of its own, which XLA does without a collective.
    """
    x = boxes.resize(x, _padded_shape(plan.src))
    move = functools.partial(run_tile, plan, axis_names=src.mesh.axis_names)
    if src.mesh.abstract_mesh == dst.mesh.abstract_mesh:
        return boxes.resize(_on_tiles(move, x, src, dst.spec), plan.dst.shape)
    # A shard_map has one mesh. A stack of tiles lies the same way on any shape of mesh.
    stacked = _on_tiles(lambda tile: move(tile)[None], x, src, jax.P(src.mesh.axis_names))
    as_stack = NamedSharding(dst.mesh, jax.P(dst.mesh.axis_names))
    with jax.sharding.use_abstract_mesh(dst.mesh.abstract_mesh):
        stacked = _relabel(stacked, as_stack)
        return boxes.resize(
            _on_tiles(lambda one: one[0], stacked, as_stack, dst.spec), plan.dst.shape
        )


def _relabel(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    relabelled: jax.Array = jax.device_put(x, sharding)
    return relabelled


def _padded_shape(layout: Layout) -> list[int]:
    return [cut.longest * cut.parts for cut in layout.cuts]


def _on_tiles(fun: Callable[..., Any], x: jax.Array, src: NamedSharding, spec: Any) -> jax.Array:
    with jax.sharding.use_abstract_mesh(src.mesh.abstract_mesh):
        mapped = jax.shard_map(
            fun, mesh=src.mesh, in_specs=src.spec, out_specs=spec, check_vma=False
        )
        result: jax.Array = mapped(x)
    return result
