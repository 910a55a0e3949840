"""The exchange: each device reads boxes from its tile and writes boxes into its new one.

All devices run one program, so a `Sending` or a `Receiving` is one row of the table for each, at
offsets of its own. On the same devices, a round of `ppermute` joins the two, chunk by chunk.
Between two meshes they run in two programs, and `carrier` joins them.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import slices
from redist.backends.jax.compilers.plain import Lowering
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Step
from redist.typesys.chunks import Chunks, Sweep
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
    # A plain local copy may have no temporary to bound.
    work = sweeps(step, devices, lowering, chunk, whole=lowering.fuses_copies(step.dtype))
    looped = math.prod(work[-1][1].counts) > 1
    smallest = tuple(map(min, zip(*(sweep.extent for _, sweep in work), strict=True)))
    blank = lowering.blank(step.after.tile_shape, tile, recast=recast)
    source = lowering.tile(tile, smallest)
    target = lowering.tile(blank, smallest if looped and 1 not in blank.shape else None)
    return fill(work, source, target, lowering).finished(target.shape)


def sweeps(
    step: Step,
    devices: Devices,
    lowering: Lowering,
    chunk: Shape | None,
    *,
    whole: bool = False,
    tight: bool = False,
) -> "list[tuple[_Round, Sweep]]":
    """Those of each round, loops last. With `whole`, a plain local copy is not cut into chunks."""
    work = [
        (turn, sweep)
        for turn in [_Round(step, table, devices, lowering) for table in rounds(step, tight)]
        for sweep in Chunks(
            turn.box, turn.box if whole and turn.plain_copy else chunk or turn.box
        ).sweeps()
    ]
    return sorted(work, key=lambda pair: math.prod(pair[1].counts) > 1)


def fill(
    work: "list[tuple[_Round, Sweep]]", source: Tile, target: Tile, lowering: Lowering
) -> Tile:
    for turn, sweep in work:
        target = slices.fill(source, target, sweep, functools.partial(turn.move, sweep.extent))
        source, target = lowering.in_turn(source, target)
    return target


@functools.lru_cache(maxsize=64)
def rounds(step: Step, tight: bool) -> list[Transfers]:
    """Rounds of local copies, then rounds of messages.

    With even tiles, a device that keeps more blocks than others copies those while the others
    receive. Then nobody idles, and no write has to be masked. Uneven ones are `tight` if messages
    of unlike sizes go in different rounds, which takes more rounds and less padding.
    """
    table = Transfers.of(step, equal=True)
    kept, sent = table.select(table.local).rounds(), table.select(~table.local)
    if not (step.before.even and step.after.even):
        return kept + [
            turn for each in (sent.by_size() if tight else [sent]) for turn in each.rounds()
        ]
    full = [turn for turn in kept if len(turn.sender) == step.after.mesh.size]
    rest = [turn for turn in kept if len(turn.sender) < step.after.mesh.size]
    return full + Transfers.joined([sent, *rest]).rounds()


class _Round:
    """Messages of which each device sends one and receives one at most, all padded to `box`."""

    def __init__(self, step: Step, table: Transfers, devices: Devices, lowering: Lowering) -> None:
        self.dtype, self.table, self.devices, self.lowering = step.dtype, table, devices, lowering
        self.box: Shape = tuple(table.extent.max(axis=0).tolist())
        self.sending = Sending(table, self.box, devices)
        self.receiving = Receiving(table, self.box, devices, step.before.tile_shape)

    @property
    def plain_copy(self) -> bool:
        everyone = len(self.table.sender) == self.devices.mesh.size
        return everyone and bool((self.table.extent == self.box).all() and self.table.local.all())

    def move(self, extent: Shape, start: Start, source: Tile, target: Tile) -> Tile:
        """Move one chunk of every message."""
        start = self.lowering.offsets(start, self.dtype, self.devices)
        send = functools.partial(
            self.devices.permute, senders=self.table.sender, receivers=self.table.receiver
        )
        chunk = self.sending.read(source, start, extent)
        sent = self.lowering.send(send, chunk, self.dtype, len(extent))
        return self.receiving.write(target, start, extent, sent)


class Sending:
    """Rows with one sender each, as that device reads them: padded to `box`."""

    def __init__(self, table: Transfers, box: Shape, devices: Devices) -> None:
        self._ragged, self._source = _ragged(table, box), _own(devices, table.sender, table.source)

    def read(self, tile: Tile, start: Start, extent: Shape) -> jax.Array:
        """The chunk of `extent` at `start` in this device's message."""
        at, _ = _inside(tile.shape, self._source, start, extent, self._ragged)
        return tile.read(at, extent)


class Receiving:
    """Rows with one receiver each, from tiles of `shape`. A device that has none writes nothing."""

    def __init__(self, table: Transfers, box: Shape, devices: Devices, shape: Shape) -> None:
        self._ragged, self._shape = _ragged(table, box), shape
        self._target = _own(devices, table.receiver, table.target)
        self._active = devices.own(np.isin(devices.mesh.ids, table.receiver).astype(np.int64))
        if self._ragged:
            self._extent = _own(devices, table.receiver, table.extent)
            self._source = _own(devices, table.receiver, table.source)

    def write(self, tile: Tile, start: Start, extent: Shape, chunk: jax.Array) -> Tile:
        """`tile` with what `Sending.read` gave for this chunk, less its padding."""
        at, lag = _inside(tile.shape, self._target, start, extent, self._ragged)
        wanted = self._active == 1
        if self._ragged:
            _, lead = _inside(self._shape, self._source, start, extent, self._ragged)
            for d in self._ragged:
                index = jnp.arange(chunk.shape[d]) - lag[d]
                chunk = jnp.take(chunk, index + lead[d], axis=d, mode="clip")
                real = (index >= 0) & (index < self._extent[d] - start[d])
                wanted &= lax.broadcast_in_dim(real, chunk.shape, (d,))
        return tile.write(at, chunk, wanted)


def _ragged(table: Transfers, box: Shape) -> list[int]:
    return list(np.flatnonzero(table.extent.min(axis=0) < box).tolist())


def _own(devices: Devices, ids: Ints, columns: Ints) -> list[Any]:
    """This device's row of `columns`, or any row if it is not among `ids`."""
    by_rank = np.repeat(columns[:1], devices.mesh.size, axis=0)
    by_rank[devices.ranks(ids)] = columns
    return [devices.own(column) for column in by_rank.T]


def _inside(
    shape: Shape, corner: Start, start: Start, extent: Shape, ragged: list[int]
) -> tuple[list[Any], dict[int, Any]]:
    """A chunk's start, moved back where padding would leave a tile of `shape`, and by how much."""
    first = [a + b for a, b in zip(corner, start, strict=True)]
    back = {d: jnp.maximum(first[d] + extent[d] - shape[d], 0) for d in ragged}
    return [index - back.get(d, 0) for d, index in enumerate(first)], back
