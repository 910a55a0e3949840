"""Filling and adding ghost cells, with one permute for each zone.

JAX holds the padded tiles side by side, as a larger array with the sharding of the inner layout.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from redist.backends.jax import exchange
from redist.backends.jax.compilers.plain import Lowering
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Layout, Plan, dtypes, ghosts
from redist.typesys.chunks import Box
from redist.typesys.dtypes import DType
from redist.typesys.ghosts import Ghosts, Halos, Zone
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints

_ZONE_BYTES = 2**12  # a GPU aligns each of its buffers, masks and offsets


class HaloMove(NamedTuple):
    """`plan` moves the interiors, in one exchange at most. `src` and `dst` have the ghost cells."""

    plan: Plan
    halos: Halos

    @property
    def src(self) -> Layout:
        return _padded(self.plan.src, self.halos.src)

    @property
    def dst(self) -> Layout:
        return _padded(self.plan.dst, self.halos.dst)

    @property
    def update(self) -> bool:
        """Whether only ghost cells and their owners change, so that it can work in place."""
        return not self.plan.steps and self.halos.src.widths == self.halos.dst.widths

    def faces(self) -> list[list[Zone]]:
        """The source's if it adds, and else the target's."""
        src, dst, adds = self.halos
        around, layout = (src, self.src) if adds else (dst, self.dst)
        dims = range(len(layout.shape)) if self.plan.src.tile_size else ()
        return [face for d in dims if (face := around.face(layout, d, relayed=not adds))]

    def temp_bytes(self, platform: str) -> int:
        """A bound on what it holds besides the plan's buffers."""
        plan, dtype, zones = self.plan, self.plan.dtype, [*chain(*self.faces())]
        cells = sum(np.prod([each.stop - each.start for each in zone.ghosts]) for zone in zones)
        if self.halos.adds:  # as read, received, stacked and sorted; before an exchange, the sums
            cells = 4 * cells + self.src.tile_size * bool(plan.steps and zones)
        else:  # as read, received and masked
            cells = 3 * cells
        fuses = lowering_for(platform, dtype).fuses_copies(dtype)
        if not fuses or (platform == "cpu" and dtypes.narrow(dtype)):
            cells += self.src.tile_size + self.dst.tile_size  # as bits
        return int(cells) * dtype.itemsize + (len(zones) + 1) * _ZONE_BYTES


def _padded(inner: Layout, around: Ghosts) -> Layout:
    return Layout(inner.mesh, around.added(inner.shape, inner), inner.axes)


def run_tile(
    move: HaloMove, tile: jax.Array, axis_names: Sequence[str], platform: str
) -> jax.Array:
    """As `program.run_tile`. What nothing fills is zero."""
    plan, (old, new, adds) = move
    if not plan.src.tile_size:
        return jnp.zeros(move.dst.tile_shape, tile.dtype)
    devices, lowering = Devices.of(plan.src.mesh, axis_names), lowering_for(platform, tile.dtype)
    links = _Links(devices, lowering, tile.dtype, move.src if adds else move.dst)
    x, faces = lowering.encode(tile), move.faces()
    sums = links.sums(x, [*chain(*faces)]) if adds and faces else []
    if plan.steps:
        source = _Interior(links.written(x, sums), plan.src.tile_shape, old)
        target = _Interior(jnp.zeros(move.dst.tile_shape, x.dtype), plan.dst.tile_shape, new)
        whole = lowering.fuses_copies(plan.dtype)
        work = exchange.sweeps(plan.steps[0], devices, lowering, plan.schedule.chunk, whole=whole)
        x = exchange.fill(work, source, target, lowering).array
    elif move.update:
        x = links.written(x, [*sums, *(_blanks(x, new) if adds or not new.corners else ())])
    else:
        x = jnp.pad(x[old.interior(x.shape)], new.widths)
        shifts = np.subtract(new.widths, old.widths)[:, 0]
        for start, total in sums:
            x = Tile(x, x.shape).write(start + shifts, total).array
    for face in () if adds else reversed(faces):
        x = links.written(x, [(_start(zone.ghosts), links.fetch(x, zone)) for zone in face])
    return lowering.decode(x, tile.dtype)


class _Links(NamedTuple):
    """The messages between the tiles of `layout`, whose elements are encoded."""

    devices: Devices
    lowering: Lowering
    dtype: DType
    layout: Layout

    def fetch(self, x: jax.Array, zone: Zone) -> jax.Array:
        return self._send(x[zone.owned], zone.owners, zone.holders, jnp.zeros((), x.dtype))

    def sums(self, x: jax.Array, zones: Sequence[Zone]) -> list[tuple[Ints, jax.Array]]:
        """The boxes of the interior that have copies, with those added."""
        encode, decode = self.lowering.encode, self.lowering.decode
        nothing = encode(jnp.asarray(-np.zeros(()), self.dtype))  # added to 0.0, -0.0 would be lost
        received = [self._send(x[z.ghosts], z.holders, z.owners, nothing) for z in zones]
        found = []
        for box, among, order in ghosts.sums(self.layout, zones):
            parts = [received[k][_within(box, zones[k].owned)] for k in among]
            own = self.devices.own(order, jnp.arange(len(parts)))
            total = x[box]
            for part in jnp.stack(parts)[own] if parts[1:] else parts:
                total = encode(decode(total, self.dtype) + decode(part, self.dtype))
            found.append((_start(box), total))
        return found

    def written(self, x: jax.Array, boxes: Sequence[tuple[Ints, jax.Array]]) -> jax.Array:
        """If XLA fused these writes with the reads before or after them, it would copy the tile."""
        if not boxes:
            return x
        starts, values = zip(*boxes, strict=True)
        x, values = self.lowering.apart((x, values))
        for start, value in zip(starts, values, strict=True):
            x = Tile(x, x.shape).write(start, value).array
        result: jax.Array = self.lowering.apart(x)
        return result

    def _send(self, box: jax.Array, senders: Ints, receivers: Ints, default: Any) -> jax.Array:
        ids = self.layout.mesh.ids
        permute = functools.partial(
            self.devices.permute, senders=ids[senders], receivers=ids[receivers]
        )
        receives = self.devices.own(np.isin(self.devices.mesh.ids, ids[receivers]).astype(np.int64))
        got = self.lowering.send(permute, box, self.dtype, box.ndim)
        return jnp.where(receives == 1, got, default)


@dataclass(frozen=True)
class _Interior(Tile):
    """A tile whose `array` has ghost cells `around` it."""

    around: Ghosts

    def _indices(self, start: Start, extent: Shape) -> list[jax.Array]:
        shifted = [at + before for at, (before, _) in zip(start, self.around.widths, strict=True)]
        return super()._indices(shifted, extent)


def _blanks(x: jax.Array, around: Ghosts) -> Iterator[tuple[Ints, jax.Array]]:
    """Zeros for all ghost cells."""
    for d, (before, after) in enumerate(around.widths):
        for start, width in (0, before), (x.shape[d] - after, after):
            zeros = jnp.zeros_like(x, shape=(*x.shape[:d], width, *x.shape[d + 1 :]))
            yield from [(start * (np.arange(x.ndim) == d), zeros)] if width else ()


def _start(box: Box) -> Ints:
    return np.array([each.start for each in box])


def _within(box: Box, outer: Box) -> Box:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )
