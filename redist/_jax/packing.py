"""Small leaves that go the same way, packed into one array so that they share its collectives.

Along each dimension that either side splits, a leaf falls into blocks that neither side takes
apart. Leaves whose split dimensions have the same axes have the same grid of blocks, whatever their
shapes, so their blocks can be flattened and joined. Packing and unpacking are local.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import compiled, groups, primitive, shardings
from redist._jax.request import Request
from redist.backends.jax import program
from redist.backends.jax.compilers import platforms
from redist.backends.jax.conversion import convert
from redist.typesys import dtypes
from redist.typesys.errors import OverBudget

_LEAF_BYTES = 2**16  # a larger tile takes longer to pack than a collective takes to start
_GROUP_BYTES = 2**20
_GROUP_LEAVES = 64  # compile time grows with them

Axes = tuple[str, ...]


class Member(NamedTuple):
    aval: ShapedArray
    request: Request

    @property
    def tile_bytes(self) -> int:
        return max(self.request.tile_bytes(self.aval))

    @property
    def split(self) -> list[tuple[Axes, Axes, int]]:
        """The source's axes, the target's, and the number of each dimension that has any."""
        src, dst = (
            shardings.entries(side, self.aval.ndim) for side in (self.request.src, self.request.dst)
        )
        return sorted((a, b, d) for d, (a, b) in enumerate(zip(src, dst, strict=True)) if a or b)

    @property
    def packed_request(self) -> Request:
        """How a group with this member moves."""
        src, dst = ([axes[side] for axes in self.split] for side in range(2))
        with_entries = shardings.with_entries
        return replace(
            self.request,
            src=with_entries(self.request.src, src),
            dst=with_entries(self.request.dst, dst),
        )


def _admits(member: Member) -> bool:
    aval, request = member
    typed = any(side.spec.unreduced or side.spec.reduced for side in (request.src, request.dst))
    plain = not (typed or aval.weak_type or request.plan or request.host_kind)
    return (
        plain
        and dtypes.bits(request.sent(aval).dtype) >= 8
        and 0 < member.tile_bytes <= _LEAF_BYTES
    )


def gather(members: dict[int, Member]) -> Iterator[groups.Group]:
    """The small leaves, in groups that are to be packed."""

    def share(member: Member) -> float:
        budget = member.request.options.max_temp_bytes
        room = _GROUP_BYTES if budget is None else min(_GROUP_BYTES, budget // 5)
        return member.tile_bytes / max(room, 1)

    small = {place: member for place, member in members.items() if _admits(member)}
    return groups.dealt(small, lambda m: (m.aval.dtype, m.packed_request), share, _GROUP_LEAVES)


def packed(members: tuple[Member, ...]) -> Member | None:
    """The one array that `members` make, or None if they had better go one by one."""
    if len(members) == 1:
        return None
    request = members[0].packed_request
    grid = tuple(
        math.lcm(_parts(request.src, a), _parts(request.dst, b)) for a, b, _ in members[0].split
    )
    length = sum(member.aval.size for member in members) // math.prod(grid)
    aval = ShapedArray((*grid, length), request.sent(members[0].aval).dtype)
    request = replace(request, dtype=None)
    try:
        request.plan_for(aval, request.platform)
    except OverBudget:
        return None
    return Member(aval, request)


@program.cached
def together(members: tuple[Member, ...]) -> compiled.Compiled | None:
    """One program for all of `members`, if they can be packed within the budget."""
    if (array := packed(members)) is None:
        return None
    request, grid, dtype = array.request, array.aval.shape[:-1], array.aval.dtype
    settled = compiled.settle(request, array.aval)
    result = members[0].request.result(members[0].aval).dtype
    lengths = [member.aval.size // math.prod(grid) for member in members]
    sources = tuple(member.request.src.spec for member in members)
    targets = tuple(member.request.dst.spec for member in members)
    lowering = platforms.lowering_for(request.platform, dtype)

    def pack(*tiles: jax.Array) -> jax.Array:
        blocks = [
            _to_blocks(lowering.encode(convert(t, dtype)), m, grid)
            for t, m in zip(tiles, members, strict=True)
        ]
        return lowering.decode(jnp.concatenate(blocks, axis=-1), dtype)

    def unpack(tile: jax.Array) -> tuple[jax.Array, ...]:
        blocks = jnp.split(lowering.encode(tile), list(itertools.accumulate(lengths[:-1])), axis=-1)
        return tuple(
            convert(lowering.decode(_from_blocks(b, m), dtype), result)
            for b, m in zip(blocks, members, strict=True)
        )

    def fun(*arrays: jax.Array) -> Any:
        whole = program.on_tiles(pack, settled.src.mesh, sources, settled.src.spec)(*arrays)
        moved = primitive.bind(settled, whole)
        return program.on_tiles(unpack, settled.dst.mesh, settled.dst.spec, targets)(moved)

    run = compiled.Compiled(fun, [m.aval for m in members], [m.request for m in members])
    budget, memory = request.options.max_temp_bytes, run.program.memory_analysis()
    fits = budget is None or (memory is not None and memory.temp_size_in_bytes <= budget)
    return run if fits else None


def _parts(sharding: NamedSharding, axes: Axes) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in axes)


def _to_blocks(tile: jax.Array, member: Member, grid: Sequence[int]) -> jax.Array:
    counts = [
        n // _parts(member.request.src, a) for n, (a, _, _) in zip(grid, member.split, strict=True)
    ]
    shape, order = _blocked(tile.shape, member, counts)
    return tile.reshape(shape).transpose(order).reshape(*counts, -1)


def _from_blocks(blocks: jax.Array, member: Member) -> jax.Array:
    tile_shape = member.request.dst.shard_shape(member.aval.shape)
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
