"""The pieces of `via` as a program: each one's plan, from a view of a tile to a view of another."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.jax import conversion, exchange, program
from redist.backends.jax.compilers import cpu, platforms
from redist.backends.jax.compilers.bits import hidden_zero
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import BlockView, Start
from redist.backends.jax.views import Access, ViewTile
from redist.typesys import Layout, chunks
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.via.moves import PieceMove

Origins = tuple[Start, Start]  # of a piece, in its source's view and in its result's


class Sharded(NamedTuple):
    """A source or a result."""

    aval: ShapedArray
    sharding: NamedSharding

    @property
    def tile_shape(self) -> Shape:
        return Layout.from_jax(self.sharding, self.aval.shape).tile_shape

    @property
    def tile_bytes(self) -> int:
        return int(math.prod(self.tile_shape) * self.aval.dtype.itemsize)

    @property
    def constant(self) -> "Sharded":
        """The source of the pieces of this result that are constants."""
        whole = NamedSharding(self.sharding.mesh, program.Spec())
        return Sharded(ShapedArray((), self.aval.dtype), whole)


class PieceRun(NamedTuple):
    """A move whose plan is fitted to its path.

    Attributes:
        source: the number of an operand, or the bytes of a constant.
        room, adds: as in `Access`.
    """

    move: PieceMove
    source: int | bytes
    result: int
    room: int = 0
    adds: bool = False

    def reader(self, tile: jax.Array, origin: Start, devices: Devices, platform: str) -> ViewTile:
        move = self.move
        types = move.dtypes[0], move.plan.dtype
        access = Access(move.source, types, move.before, platform, self.room)
        return ViewTile.of(tile, move.plan.src.tile_shape, access, origin, devices)

    def writer(
        self,
        tile: jax.Array | None,
        like: jax.Array,
        origin: Start,
        devices: Devices,
        platform: str,
    ) -> ViewTile:
        """Of the result's tile so far, or of a blank one, which is made once `like` is there."""
        move, dtype = self.move, self.move.dtypes[1]
        lowering, shape = platforms.lowering_for(platform, dtype), move.target.array.tile_shape
        if tile is None:
            # XLA would share one blank among several results, and copy it for each.
            first = conversion.convert(like[(0,) * like.ndim], np.dtype(np.int32))
            zero = hidden_zero(first + self.result).astype(dtype)
            tile = jnp.broadcast_to(zero, shape) if self.adds else lowering.blank(shape, zero)
        tile = lowering.encode(tile) if is_recast(dtype, platform) else tile
        types = dtype, move.plan.dtype
        access = Access(move.target, types, move.after, platform, self.room, self.adds)
        return ViewTile.of(tile, move.plan.dst.tile_shape, access, origin, devices)


def table(origins: Sequence[Origins]) -> Any:
    """The origins of some pieces as one argument, so that a program serves every layer."""
    found = np.zeros((len(origins), 2, max(len(end) for ends in origins for end in ends)), np.int64)
    for i, end in np.ndindex(found.shape[:2]):
        found[i, end, : len(origins[i][end])] = origins[i][end]
    return found


def origins_of(piece: PieceRun | None, origins: Any, i: int) -> Origins:
    """Row `i` of such a table."""
    if piece is None:
        return (), ()
    here, there = (len(view.edges) for view in (piece.move.source, piece.move.target))
    return [origins[i, 0, d] for d in range(here)], [origins[i, 1, d] for d in range(there)]


def is_recast(dtype: DType, platform: str) -> bool:
    """Whether a result is built as bits, in a tile of its own, as under `Schedule.recast`."""
    return platform == "cpu" and cpu.widens_to_write(dtype)


def run(
    runs: Sequence[PieceRun],
    sources: Sequence[jax.Array],
    old: Sequence[jax.Array | None],
    targets: Sequence[Sharded],
    origins: Sequence[Origins],
    devices: Devices,
    platform: str,
) -> list[Any]:
    """This device's tiles of the results, once all `runs` have written to them."""
    tiles = list(old)
    for each, (here, there) in zip(runs, origins, strict=True):
        if isinstance(each.source, int):
            tile = sources[each.source]
        else:
            tile = jnp.asarray(np.frombuffer(each.source, each.move.dtypes[0]).reshape(()))
        source = each.reader(tile, here, devices, platform)
        target = each.writer(tiles[each.result], tile, there, devices, platform)
        moved = _moved(each.move, source, target, devices, platform)
        tiles[each.result] = moved.finished(each.move.target.array.tile_shape)
    return [
        jnp.zeros(side.tile_shape, side.aval.dtype)
        if tile is None
        else platforms.lowering_for(platform, side.aval.dtype).decode(tile, side.aval.dtype)
        for tile, side in zip(tiles, targets, strict=True)
    ]


def _moved(move: PieceMove, source: Any, target: Any, devices: Devices, platform: str) -> Any:
    plan = move.plan
    lowering = platforms.lowering_for(platform, plan.dtype)
    if chunks.lone_exchange(plan.steps):
        work = exchange.sweeps(plan.steps[0], devices, lowering, plan.schedule.chunk, tight=True)
        return exchange.fill(work, source, target, lowering)
    each = chunks.Chunks.of(plan.steps, plan.schedule.chunk)
    old, new = (BlockView(each, end.tile_shape) for end in (plan.src, plan.dst))
    return program.fill(plan, source, target, old, new, devices, lowering)
