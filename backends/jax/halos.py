"""Filling and adding ghost cells, in the rounds of an exchange.

JAX holds the padded tiles side by side, as a larger array with the sharding of the inner layout.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import slices
from redist.backends.jax.compilers.plain import Lowering
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.devices import Devices
from redist.backends.jax.exchange import Round
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Layout, dtypes, ghosts
from redist.typesys.chunks import Chunks, Sweep
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget
from redist.typesys.ghosts import Halos, Turn

_SCALAR = 256  # a GPU aligns each offset and counter so


class HaloMove(NamedTuple):
    """`src` and `dst` are the layouts of those arrays. An `update` writes into its source."""

    src: Layout
    dst: Layout
    halos: Halos
    update: bool
    work: Sequence[tuple[Turn, Sweep]]


@functools.lru_cache(maxsize=256)
def fitted(
    src: Layout,
    dst: Layout,
    halos: Halos,
    dtype: DType,
    platform: str,
    budget: int | None,
    spare: int,
) -> HaloMove:
    """The move in chunks that keep the budget, of which `spare` bytes are taken."""
    update, turns = ghosts.turns(src, dst, halos)
    fuses = lowering_for(platform, dtype).fuses_copies(dtype)
    if not fuses or (platform == "cpu" and dtypes.narrow(dtype)):
        spare += (src.tile_size + dst.tile_size) * dtype.itemsize  # both tiles, as bits
    most = max(src.tile_size, dst.tile_size, 1)
    while True:
        work, needed = [], spare
        for turn in turns:
            box = tuple(turn.table.extent[0].tolist())
            chunk = tuple(max(most // math.prod(box[d + 1 :]), 1) for d in range(len(box)))
            # A CPU holds the chunks of all rounds at once: as read, received, added and masked.
            buffers = 0 if fuses and _is_plain(turn, dst) else 4
            for sweep in Chunks(box, chunk if buffers else box).sweeps():
                needed += buffers * math.prod(sweep.extent) * dtype.itemsize
                needed += (2 * len(box) + 10) * _SCALAR
                work.append((turn, sweep))
        if budget is None or needed <= budget:
            return HaloMove(src, dst, halos, update, work)
        if most == 1:
            raise OverBudget(budget, f"{src} -> {dst} with their ghost cells", needed)
        most //= 2


def run_tile(
    move: HaloMove, tile: jax.Array, axis_names: Sequence[str], platform: str
) -> jax.Array:
    """As `program.run_tile`. What nothing fills is zero."""
    devices, lowering = Devices.of(move.src.mesh, axis_names), lowering_for(platform, tile.dtype)
    source, around = Tile(lowering.encode(tile), tile.shape), move.halos.dst
    target = source.array if move.update else jnp.zeros(move.dst.tile_shape, source.array.dtype)
    if move.update and around.has_blanks and not move.halos.adds:
        target = _cleared(target, around)
    for turn, sweep in move.work:
        each = Round(tile.dtype, tile.shape, devices, lowering, turn.table)
        new = Tile(target, target.shape)
        if not _is_plain(turn, move.dst):
            new = _Padded(
                lowering.apart(target), new.shape, lowering, tile.dtype if turn.adds else None
            )
        chunk = functools.partial(_move, each, turn.inside, sweep)
        target = slices.fill(source, new, sweep, chunk).array
    if move.update and move.halos.adds:
        target = _cleared(target, around)
    return lowering.decode(target, tile.dtype)


def _is_plain(turn: Turn, dst: Layout) -> bool:
    """Whether every device only copies a box from its source to its target."""
    everyone = np.count_nonzero(turn.table.local) == dst.mesh.size
    return bool(everyone) and not (turn.inside or turn.adds)


def _move(turn: Round, inside: bool, sweep: Sweep, start: Start, old: Tile, new: Tile) -> Tile:
    return turn.move(sweep.extent, start, new if inside else old, new)


def _cleared(x: jax.Array, around: ghosts.Ghosts) -> jax.Array:
    for d, (before, after, _) in enumerate(around.dims):
        for start, width in (0, before), (x.shape[d] - after, after):
            zeros = jnp.zeros_like(lax.slice_in_dim(x, 0, width, axis=d))
            x = lax.dynamic_update_slice_in_dim(x, zeros, start, d)
    return x


@dataclass(frozen=True)
class _Padded(Tile):
    """A tile that is read between its writes. If XLA fused the two, it would copy the tile.

    Given the dtype of its encoded elements as `adds`, it adds what is written.
    """

    lowering: Lowering
    adds: DType | None

    def write(self, start: Start, box: jax.Array, wanted: Any = True) -> Self:
        old, lowering = self.read(start, box.shape), self.lowering
        if self.adds is not None:
            box = lowering.encode(lowering.decode(old, self.adds) + lowering.decode(box, self.adds))
        array, box = lowering.apart((self.array, jnp.where(wanted, box, old)))
        return replace(self, array=Tile(array, self.shape).write(start, box).array)
