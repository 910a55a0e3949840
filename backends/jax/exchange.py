"""The exchange, as rounds of `ppermute`, each of which goes chunk by chunk into the output."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import slices
from redist.backends.jax.devices import Devices
from redist.backends.jax.plain import Lowering
from redist.backends.jax.slices import Tile
from redist.typesys import Step
from redist.typesys.chunks import Chunks
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.transfers import Transfers


def exchange(
    step: Step,
    tile: jax.Array,
    devices: Devices,
    lowering: Lowering,
    chunk: Shape | None,
    recast: bool = False,
) -> jax.Array:
    whole = lowering.fuses_copies(step.dtype)  # a plain local copy then has no temporary to bound
    work = [
        (turn, sweep)
        for turn in [_Round(step, table, devices, lowering) for table in _rounds(step)]
        for sweep in Chunks(
            turn.box, turn.box if whole and turn.plain_copy else chunk or turn.box
        ).sweeps()
    ]
    work.sort(key=lambda pair: math.prod(pair[1].counts) > 1)
    looped = math.prod(work[-1][1].counts) > 1
    smallest = tuple(map(min, zip(*(sweep.extent for _, sweep in work), strict=True)))
    blank = lowering.blank(step.after.tile_shape, tile, recast=recast)
    source = lowering.tile(tile, smallest)
    target = lowering.tile(blank, smallest if looped and 1 not in blank.shape else None)
    for turn, sweep in work:
        target = slices.fill(source, target, sweep, functools.partial(turn.move, sweep.extent))
        source, target = lowering.in_turn(source, target)
    return target.finished(target.shape)


def _rounds(step: Step) -> list[Transfers]:
    """Rounds of local copies, then rounds of messages.

    With even tiles, a device that keeps more blocks than others copies those while the others
    receive. Then nobody idles, and no write has to be masked.
    """
    table = Transfers.of(step, equal=True)
    kept, sent = table.select(table.local).rounds(), table.select(~table.local)
    if not (step.before.even and step.after.even):
        return kept + sent.rounds()
    full = [turn for turn in kept if len(turn.sender) == step.after.mesh.size]
    rest = [turn for turn in kept if len(turn.sender) < step.after.mesh.size]
    return full + Transfers(*map(np.concatenate, zip(sent, *rest, strict=True))).rounds()


class _Round:
    """Messages of which each device sends one and receives one at most, all padded to `box`."""

    def __init__(self, step: Step, table: Transfers, devices: Devices, lowering: Lowering) -> None:
        def own(ids: Ints, columns: Ints) -> list[Any]:
            by_rank = np.repeat(columns[:1], devices.mesh.size, axis=0)
            by_rank[devices.ranks(ids)] = columns
            return [devices.own(column) for column in by_rank.T]

        self.dtype, self.table, self.devices, self.lowering = step.dtype, table, devices, lowering
        self.box: Shape = tuple(table.extent.max(axis=0).tolist())
        self.source = own(table.sender, table.source)
        self.target = own(table.receiver, table.target)
        self.active = devices.own(np.isin(devices.mesh.ids, table.receiver).astype(np.int64))
        self.ragged = np.flatnonzero(table.extent.min(axis=0) < self.box).tolist()
        if self.ragged:
            self.extent = own(table.receiver, table.extent)
            self.origin = own(table.receiver, table.source)

    @property
    def plain_copy(self) -> bool:
        everyone = len(self.table.sender) == self.devices.mesh.size
        return everyone and not self.ragged and bool(self.table.local.all())

    def move(self, extent: Shape, start: slices.Start, source: Tile, target: Tile) -> Tile:
        """Move one chunk of every message."""
        start = self.lowering.offsets(start, self.dtype, self.devices)
        read_at, _ = self._inside(source, self.source, start, extent)
        write_at, lag = self._inside(target, self.target, start, extent)
        send = functools.partial(
            self.devices.permute, senders=self.table.sender, receivers=self.table.receiver
        )
        sent = self.lowering.send(send, source.read(read_at, extent), self.dtype, len(extent))
        wanted = self.active == 1
        if self.ragged:
            _, lead = self._inside(source, self.origin, start, extent)
            for d in self.ragged:
                index = jnp.arange(sent.shape[d]) - lag[d]
                sent = jnp.take(sent, index + lead[d], axis=d, mode="clip")
                real = (index >= 0) & (index < self.extent[d] - start[d])
                wanted &= lax.broadcast_in_dim(real, sent.shape, (d,))
        return target.write(write_at, sent, wanted)

    def _inside(
        self, tile: Tile, corner: slices.Start, start: slices.Start, extent: Shape
    ) -> tuple[list[Any], dict[int, Any]]:
        """A chunk's start, moved back where padding would leave the tile, and by how much."""
        first = [a + b for a, b in zip(corner, start, strict=True)]
        back = {d: jnp.maximum(first[d] + extent[d] - tile.shape[d], 0) for d in self.ragged}
        return [index - back.get(d, 0) for d, index in enumerate(first)], back
