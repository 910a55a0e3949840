"""The exchange, as rounds of `ppermute`, each of which goes window by window into the output."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import boxes, wire
from redist.backends.jax.devices import Devices
from redist.backends.jax.ends import Ends
from redist.typesys import Step, chunks
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.messages import Messages, messages
from redist.typesys.rounds import rounds


def exchange(step: Step, ends: Ends, devices: Devices, chunk: Shape | None) -> jax.Array:
    out = ends.blank(step.after.tile_shape)
    for table in _rounds(step):
        turn = _Round(step, table, ends, devices)
        for sweep in chunks.sweeps(turn.box, chunk or turn.box):
            out = boxes.for_each_window(sweep, functools.partial(turn.move, sweep.extent), out)
    return ends.finish(out)


def _rounds(step: Step) -> list[Messages]:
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
    return full + rounds(Messages(*map(np.concatenate, zip(*rest, strict=True))))


class _Round:
    """Messages of which each device sends one and receives one at most, all padded to `box`."""

    def __init__(self, step: Step, table: Messages, ends: Ends, devices: Devices) -> None:
        def own(ids: Ints, columns: Ints) -> list[Any]:
            by_rank = np.repeat(columns[:1], devices.mesh.size, axis=0)
            by_rank[devices.ranks(ids)] = columns
            return [devices.own(column) for column in by_rank.T]

        self.step, self.table, self.ends, self.devices = step, table, ends, devices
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

    def move(self, extent: Shape, start: boxes.Start, out: jax.Array) -> jax.Array:
        """Move one window of every message."""
        source, _ = _inside(self.source, start, extent, self.step.before.tile_shape, self.ragged)
        target, lag = _inside(self.target, start, extent, out.shape, self.ragged)
        send = functools.partial(
            self.devices.permute, senders=self.table.sender, receivers=self.table.receiver
        )
        piece = wire.send(send, self.ends.read(source, extent), self.step.dtype, len(extent))
        wanted = self.active == 1
        if self.ragged:
            _, lead = _inside(self.origin, start, extent, self.step.before.tile_shape, self.ragged)
            piece = _shift(piece, {d: lead[d] - lag[d] for d in self.ragged})
            for d in self.ragged:
                index = lax.broadcasted_iota(np.int32, extent, d) - lag[d]
                wanted &= (index >= 0) & (index < self.extent[d] - start[d])
        if wanted is not True:
            piece = jnp.where(wanted, piece, self.ends.peek(out, target, extent))
        return self.ends.write(out, target, piece)


def _inside(
    corner: boxes.Start, start: boxes.Start, extent: Shape, tile: Shape, ragged: list[int]
) -> tuple[list[Any], dict[int, Any]]:
    """A window's start, moved back where padding would leave the tile, and by how much."""
    first = [a + b for a, b in zip(corner, start, strict=True)]
    back = {d: jnp.maximum(first[d] + extent[d] - tile[d], 0) for d in ragged}
    return [index - back.get(d, 0) for d, index in enumerate(first)], back


def _shift(x: jax.Array, by: dict[int, Any]) -> jax.Array:
    """`x` with element i + by[d] at i, along each dimension d."""
    for d, distance in by.items():
        length = x.shape[d]
        index = jnp.clip(jnp.arange(length) + distance, 0, length - 1)
        x = jnp.take(x, index, axis=d, mode="clip")
    return x
