"""The primitive on actual arrays, as under `grad` or `vmap` with no `jit` around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from redist._jax import arguments, eager, shardings
from redist._jax.arguments import Leaf
from redist._jax.moves import Move


def evaluate(x: Any, *like: Any, move: Move, devices: Any) -> jax.Array:
    """Fill in what types left open from the arrays themselves, and move `x` eagerly."""
    own = getattr(x, "sharding", None)
    dst, aval = move.dst, jax.typeof(x)
    if move.unknown == "dst" and getattr(like[0], "committed", False):
        dst = _laid_out_like(like[0].sharding, move, aval.ndim)
    elif shardings.devices(dst.mesh) is None and isinstance(own, NamedSharding):
        dst = shardings.on_mesh(dst, arguments.with_devices(dst.mesh, [own.mesh]))
    if isinstance(own, NamedSharding) and own.mesh == dst.mesh:
        left = [d for d in move.batch if move.unknown == "src" or d not in move.ties]
        dst = _keeping(dst, own, left, aval.ndim)
    leaf = Leaf(aval, aval.shape, own, getattr(x, "committed", False), dst, None)
    program = eager.prepare((leaf,), move.plan, move.options)
    result: jax.Array = program.run([x], donate=False)[0]
    return result


def _laid_out_like(sharding: Sharding, move: Move, rank: int) -> NamedSharding:
    primal = shardings.named(sharding, len(move.ties))
    axes = list(shardings.entries(move.dst, rank))
    for d, entry in zip(move.ties, shardings.entries(primal, len(move.ties)), strict=True):
        axes[d] = entry
    # A tangent has the primal's unreduced axes and a gradient their duals: `move.dst` knows which.
    return primal.update(spec=move.dst.spec.update(partitions=tuple(axes)))


def _keeping(
    dst: NamedSharding, src: NamedSharding, dims: Sequence[int], rank: int
) -> NamedSharding:
    """`dst`, with `dims` split as in `src` by the axes that it leaves free."""
    if not dims:
        return dst
    axes = list(shardings.entries(dst, rank))
    taken = {*sum(axes, ()), *dst.spec.unreduced, *dst.spec.reduced}
    for d in dims:
        axes[d] = tuple(axis for axis in shardings.entries(src, rank)[d] if axis not in taken)
    return shardings.with_entries(dst, axes)
