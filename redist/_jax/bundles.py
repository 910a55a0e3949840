"""Small leaves that go the same way, packed into one array so that they share its collectives.

Along each dimension that either side splits, a leaf falls into blocks that neither side takes
apart. Leaves whose split dimensions have the same axes have the same grid of blocks, whatever their
shapes, so their blocks can be flattened and joined. Packing and unpacking are local.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import compiled, moves, primitive, shardings
from redist._jax.moves import Move
from redist.backends.jax import wire
from redist.typesys import dtypes
from redist.typesys.errors import OverBudget

_LEAF_BYTES = 2**16  # a larger tile takes longer to pack than a collective takes to start
_BUNDLE_BYTES = 2**20
_BUNDLE_LEAVES = 64  # compile time grows with them

Axes = tuple[str, ...]


class Member(NamedTuple):
    aval: ShapedArray
    move: Move

    @property
    def tile_bytes(self) -> int:
        return max(moves.tile_bytes(self.move, self.aval))

    @property
    def split(self) -> list[tuple[Axes, Axes, int]]:
        """The source's axes, the target's, and the number of each dimension that has any."""
        src, dst = (
            shardings.entries(side, self.aval.ndim) for side in (self.move.src, self.move.dst)
        )
        return sorted((a, b, d) for d, (a, b) in enumerate(zip(src, dst, strict=True)) if a or b)

    @property
    def bundle_move(self) -> Move:
        """How a bundle with this member moves."""
        src, dst = ([axes[side] for axes in self.split] for side in range(2))
        with_entries = shardings.with_entries
        return replace(
            self.move, src=with_entries(self.move.src, src), dst=with_entries(self.move.dst, dst)
        )


def _admits(member: Member) -> bool:
    aval, move = member
    typed = any(side.spec.unreduced or side.spec.reduced for side in (move.src, move.dst))
    plain = not (typed or aval.weak_type or move.plan or move.host_kind)
    return plain and dtypes.bits(aval.dtype) >= 8 and 0 < member.tile_bytes <= _LEAF_BYTES


def gather(members: dict[int, Member]) -> Iterator[dict[int, Member]]:
    """Sort the small leaves, by their places in the tree, into bundles."""
    filling: dict[object, tuple[dict[int, Member], int]] = {}
    for place, member in members.items():
        if not _admits(member):
            continue
        kind, budget = (member.aval.dtype, member.bundle_move), member.move.options.max_temp_bytes
        most = _BUNDLE_BYTES if budget is None else min(_BUNDLE_BYTES, budget // 5)
        bundle, size = filling.get(kind, ({}, 0))
        if bundle and (size + member.tile_bytes > most or len(bundle) == _BUNDLE_LEAVES):
            yield bundle
            bundle, size = {}, 0
        bundle[place] = member
        filling[kind] = bundle, size + member.tile_bytes
    yield from (bundle for bundle, _ in filling.values())


@functools.lru_cache(maxsize=256)
def together(members: tuple[Member, ...]) -> Callable[..., Sequence[jax.Array]] | None:
    """One program for all of `members`, or None if they had better go one by one."""
    if len(members) == 1:
        return None
    move, dtype = members[0].bundle_move, members[0].aval.dtype
    grid = tuple(math.lcm(_parts(move.src, a), _parts(move.dst, b)) for a, b, _ in members[0].split)
    lengths = [member.aval.size // math.prod(grid) for member in members]
    try:
        settled = compiled.settle(move, ShapedArray((*grid, sum(lengths)), dtype))
    except OverBudget:
        return None
    sources = tuple(member.move.src.spec for member in members)
    targets = tuple(member.move.dst.spec for member in members)

    def pack(*tiles: jax.Array) -> jax.Array:
        blocks = [_to_blocks(wire.to_bits(t), m, grid) for t, m in zip(tiles, members, strict=True)]
        return wire.from_bits(jnp.concatenate(blocks, axis=-1), dtype)

    def unpack(tile: jax.Array) -> tuple[jax.Array, ...]:
        blocks = jnp.split(wire.to_bits(tile), list(itertools.accumulate(lengths[:-1])), axis=-1)
        return tuple(
            wire.from_bits(_from_blocks(b, m), dtype) for b, m in zip(blocks, members, strict=True)
        )

    def fun(*arrays: jax.Array) -> Any:
        bundle = _locally(pack, settled.src.mesh, sources, settled.src.spec)(*arrays)
        moved = primitive.bind(settled, bundle)
        return _locally(unpack, settled.dst.mesh, settled.dst.spec, targets)(moved)

    bundled = compiled.Compiled(fun, [m.aval for m in members], [m.move for m in members])
    budget, memory = move.options.max_temp_bytes, bundled.program.memory_analysis()
    fits = budget is None or (memory is not None and memory.temp_size_in_bytes <= budget)
    return bundled if fits else None


def _parts(sharding: NamedSharding, axes: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def _locally(fun: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(fun, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _to_blocks(tile: jax.Array, member: Member, grid: Sequence[int]) -> jax.Array:
    counts = [
        n // _parts(member.move.src, a) for n, (a, _, _) in zip(grid, member.split, strict=True)
    ]
    shape, order = _blocked(tile.shape, member, counts)
    return tile.reshape(shape).transpose(order).reshape(*counts, -1)


def _from_blocks(blocks: jax.Array, member: Member) -> jax.Array:
    tile_shape = member.move.dst.shard_shape(member.aval.shape)
    shape, order = _blocked(tile_shape, member, blocks.shape[:-1])
    return (
        blocks.reshape([shape[i] for i in order]).transpose(np.argsort(order)).reshape(tile_shape)
    )


def _blocked(
    tile_shape: Sequence[int], member: Member, counts: Sequence[int]
) -> tuple[list[int], list[int]]:
    """A tile's shape as (blocks, length) pairs, and the order that puts the blocks first."""
    blocks = {d: count for (_, _, d), count in zip(member.split, counts, strict=True)}
    shape = [
        n for d, size in enumerate(tile_shape) for n in (blocks.get(d, 1), size // blocks.get(d, 1))
    ]
    front = [2 * d for d in blocks]
    return shape, front + [i for i in range(len(shape)) if i not in front]
