"""The exchange, as rounds of `ppermute`, each of which goes window by window into the output."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import cpu_xla, slices
from redist.backends.jax.collectives import Devices
from redist.backends.jax.slices import Tile
from redist.typesys import Schedule, Step, chunks
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.transfers import Transfers, messages, rounds


def exchange(step: Step, tile: jax.Array, devices: Devices, schedule: Schedule) -> jax.Array:
    turns, chunk = [_Round(step, table, devices) for table in _rounds(step)], schedule.chunk
    # XLA fuses a plain local copy, which then has no temporary to bound.
    work = [
        (turn, sweep)
        for turn in turns
        for sweep in chunks.sweeps(turn.box, turn.box if turn.plain_copy else chunk or turn.box)
    ]
    work.sort(key=lambda pair: math.prod(pair[1].counts) > 1)
    looped = math.prod(work[-1][1].counts) > 1
    smallest = tuple(map(min, zip(*(sweep.extent for _, sweep in work), strict=True)))
    blank = slices.blank(step.after.tile_shape, tile, recast=schedule.recast)
    source, target = (
        Tile.of(tile, smallest),
        Tile.of(blank, smallest if looped and 1 not in blank.shape else None),
    )
    for turn, sweep in work:
        target = slices.fill(source, target, sweep, functools.partial(turn.move, sweep.extent))
    return target.as_array(target.shape)


def _rounds(step: Step) -> list[Transfers]:
    """Rounds of local copies, then rounds of messages.

    With even tiles, a device that keeps more blocks than others copies those while the others
    receive. Then nobody idles, and no write has to be masked.
    """
    table = messages(step, equal_blocks=True)
    local = table.sender == table.receiver
    kept = rounds(table.select(local))
    if not (step.before.even and step.after.even):
        return kept + rounds(table.select(~local))
    full = [turn for turn in kept if len(turn.sender) == step.after.mesh.size]
    rest = [
        table.select(~local),
        *(turn for turn in kept if len(turn.sender) < step.after.mesh.size),
    ]
    return full + rounds(Transfers(*map(np.concatenate, zip(*rest, strict=True))))


class _Round:
    """Messages of which each device sends one and receives one at most, all padded to `box`."""

    def __init__(self, step: Step, table: Transfers, devices: Devices) -> None:
        def own(ids: Ints, columns: Ints) -> list[Any]:
            by_rank = np.repeat(columns[:1], devices.mesh.size, axis=0)
            by_rank[devices.ranks(ids)] = columns
            return [devices.own(column) for column in by_rank.T]

        self.dtype, self.table, self.devices = step.dtype, table, devices
        self.box: Shape = tuple(table.extent.max(axis=0).tolist())
        self.source, self.target = (
            own(table.sender, table.source),
            own(table.receiver, table.target),
        )
        self.active = devices.own(np.isin(devices.mesh.ids, table.receiver).astype(np.int64))
        self.ragged = np.flatnonzero(table.extent.min(axis=0) < self.box).tolist()
        if self.ragged:
            self.extent = own(table.receiver, table.extent)
            self.origin = own(table.receiver, table.source)

    @property
    def plain_copy(self) -> bool:
        everyone = len(self.table.sender) == self.devices.mesh.size
        return (
            everyone and not self.ragged and np.array_equal(self.table.sender, self.table.receiver)
        )

    def move(self, extent: Shape, start: slices.Start, source: Tile, target: Tile) -> Tile:
        """Move one window of every message."""
        read_at, _ = self._inside(source, self.source, start, extent)
        write_at, lag = self._inside(target, self.target, start, extent)
        send = functools.partial(
            self.devices.permute, senders=self.table.sender, receivers=self.table.receiver
        )
        piece = cpu_xla.send(send, source.read(read_at, extent), self.dtype, len(extent))
        wanted = self.active == 1
        if self.ragged:
            _, lead = self._inside(source, self.origin, start, extent)
            for d in self.ragged:
                index = jnp.arange(piece.shape[d]) - lag[d]
                piece = jnp.take(piece, index + lead[d], axis=d, mode="clip")
                real = (index >= 0) & (index < self.extent[d] - start[d])
                wanted &= lax.broadcast_in_dim(real, piece.shape, (d,))
        return target.write(write_at, piece, wanted)

    def _inside(
        self, tile: Tile, corner: slices.Start, start: slices.Start, extent: Shape
    ) -> tuple[list[Any], dict[int, Any]]:
        """A window's start, moved back where padding would leave the tile, and by how much."""
        first = [a + b for a, b in zip(corner, start, strict=True)]
        back = {d: jnp.maximum(first[d] + extent[d] - tile.shape[d], 0) for d in self.ragged}
        return [index - back.get(d, 0) for d, index in enumerate(first)], back
