"""One array's way to other devices: what a sender does before it crosses, and a receiver after."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.jax import compat, conversion, host_offload, program
from redist.backends.jax.carrier import NOBODY, Origins
from redist.backends.jax.compilers import platforms
from redist.backends.jax.devices import Devices
from redist.backends.jax.exchange import Receiving, Sending
from redist.backends.jax.host_offload import HostTile, Space
from redist.backends.jax.pieces import PieceRun
from redist.backends.jax.slices import BlockView, Start, Tile
from redist.typesys import Layout, Plan, Schedule, chunks, steps
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.mesh import Mesh, places
from redist.typesys.steps import Step, Steps
from redist.typesys.transfers import Transfers

Messages = list[list[jax.Array]]  # by route and slot


class Crossing(NamedTuple):
    """An array of type `source` that lies as `src`, to become a `result` that lies as `dst`.

    With a `piece`, only that part of it does, and the plan is the piece's.
    """

    plan: Plan
    source: ShapedArray
    result: ShapedArray
    src: NamedSharding
    dst: NamedSharding
    piece: PieceRun | None = None


class Route(NamedTuple):
    """A table in slots: each sender cuts a box for each of its slots, and each receiver gets one.

    Attributes:
        box: the shape of every message. Those of uneven tiles are padded to it.
        sent, received: each slot's rows. A receiver's boxes are in row-major order.
    """

    box: Shape
    sent: list[Transfers]
    received: list[Transfers]
    origins: Origins


@functools.lru_cache(maxsize=256)
def _routes(step: Step, old: Mesh, new: Mesh, tight: bool) -> list[Route]:
    """One; or if `tight`, one for each size of message."""
    table = Transfers.of(step, equal=True)
    return [_route(each, old, new) for each in (table.by_size() if tight else [table])]


def _route(table: Transfers, old: Mesh, new: Mesh) -> Route:
    """A box that several receivers need is cut once. Origins are positions in these meshes."""
    table = table.select(np.lexsort([table.receiver, *table.target.T[::-1]]))
    sender, receiver = old.positions(table.sender), new.positions(table.receiver)
    keys = np.column_stack([sender, table.source])
    _, distinct, box = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    cut, got = places(sender[distinct]), places(receiver)
    origins = np.full((new.size, int(got.max()) + 1, 2), NOBODY)
    origins[receiver, got] = np.column_stack([sender, cut[box.ravel()]])
    return Route(
        tuple(table.extent.max(axis=0).tolist()),
        [table.select(distinct[cut == slot]) for slot in range(cut.max() + 1)],
        [table.select(got == slot) for slot in range(got.max() + 1)],
        tuple(tuple(map(tuple, own)) for own in origins.tolist()),
    )


class Halves:
    """Both halves of a crossing, for the whole array or for its chunks of one `extent`."""

    def __init__(self, crossing: Crossing, extent: Shape | None) -> None:
        plan, self._extent = crossing.plan, extent or ()
        part = plan.steps if extent is None else chunks.shrink(plan.steps, extent)
        self._before, self._step, self._after = steps.around_crossing(part)
        self._even = self._step.before.even and self._step.after.even
        self._piece, src, dst = crossing.piece, plan.src, plan.dst
        if self._piece:
            src, dst = self._piece.move.source.array, self._piece.move.target.array
        self._sender = _End(plan, plan.src, src.mesh, crossing.src, crossing.source.dtype)
        self._receiver = _End(plan, plan.dst, dst.mesh, crossing.dst, crossing.result.dtype)
        self.dtype = plan.dtype
        self.routes = _routes(self._step, src.mesh, dst.mesh, self._piece is not None)
        sent = jax.eval_shape(self._sender.lowering.encode, ShapedArray((), plan.dtype))
        self.messages = [ShapedArray(route.box, sent.dtype) for route in self.routes]

    def cut(self, tile: jax.Array, start: Start, origin: Start) -> Messages:
        """This device's messages. A piece starts at `origin`."""
        end, piece = self._sender, self._piece
        devices = end.devices()
        form = piece.reader(tile, origin, devices, end.platform) if piece else end.form(tile)
        if start or self._before:
            if start:
                part = end.view.read(form, start, self._extent)
            else:
                part = form.read([0] * len(form.shape), form.shape)
            part = end.run(self._before, part, devices)
            form = Tile(part, part.shape)
        return [
            [Sending(table, box, devices).read(form, [0] * len(box), box) for table in sent]
            for box, sent, *_ in self.routes
        ]

    def join(
        self, messages: Messages, tile: jax.Array | None, start: Start, origin: Start
    ) -> jax.Array:
        """This device's tile. A chunk or a piece is written into `tile`, or into a blank one."""
        end, shape = self._receiver, self._step.after.tile_shape
        devices = end.devices()
        if end.platform != self._sender.platform:
            decode = functools.partial(self._sender.lowering.decode, dtype=self.dtype)
            messages = [[end.lowering.encode(decode(box)) for box in each] for each in messages]
        if self._even:
            part = _side_by_side(messages[0], shape)
        else:
            whole = Tile(jnp.zeros(shape, messages[0][0].dtype), shape)
            for (box, _, received, _), each in zip(self.routes, messages, strict=True):
                for table, message in zip(received, each, strict=True):
                    slot = Receiving(table, box, devices, self._step.before.tile_shape)
                    whole = slot.write(whole, [0] * len(box), box, message)
            part = whole.array
        part = end.run(self._after, part, devices)
        if piece := self._piece:
            form: Tile = piece.writer(
                tile, end.lowering.decode(part, self.dtype), origin, devices, end.platform
            )
            shape = piece.move.target.array.tile_shape
        elif start:
            form = end.form(end.blank() if tile is None else tile)
            shape = form.shape
        else:
            return conversion.convert(end.lowering.decode(part, self.dtype), end.held)
        if start:
            form = end.view.write(form, start, self._extent, part)
        else:
            form = form.write([0] * part.ndim, part)
        return end.own_lowering.decode(form.finished(shape), end.held)


class _End:
    """One side of a plan, whose tiles hold the dtype `held`. Its program runs on `mesh`."""

    def __init__(
        self, plan: Plan, layout: Layout, mesh: Mesh, side: NamedSharding, held: DType
    ) -> None:
        self._layout, self._mesh, self._axes = layout, mesh, side.mesh.axis_names
        self._sent, self.held = plan.dtype, held
        self.platform = platform = compat.device_order(side)[0].platform
        self.lowering, self.own_lowering = (
            platforms.lowering_for(platform, d) for d in (plan.dtype, held)
        )
        self.view = BlockView(plan.chunks, layout.tile_shape)
        self._offloaded = host_offload.in_host_memory(side) and host_offload.has_device_memory(
            platform
        )

    def devices(self) -> Devices:
        return Devices.of(self._mesh, self._axes)

    def run(self, own: Steps, part: jax.Array, devices: Devices) -> jax.Array:
        """Steps that stay on this side, such as sums, are collectives."""
        return program.run_steps(own, Schedule(), part, devices, self.lowering)

    def blank(self) -> jax.Array:
        return self.own_lowering.empty(self._layout.tile_shape, self.held)

    def form(self, tile: jax.Array) -> Tile:
        if self._offloaded:
            form: Tile = HostTile(host_offload.put(tile, Space.Host), tile.shape, self.own_lowering)
        else:
            form = self.own_lowering.tile(host_offload.put(tile, Space.Device))
        return conversion.sent_as(form, self.held, self._sent, self.platform)


def _side_by_side(boxes: list[jax.Array], shape: Shape) -> jax.Array:
    """The array of `shape` that these boxes fill, in row-major order."""
    for d in reversed(range(len(shape))):
        count = shape[d] // boxes[0].shape[d]
        boxes = [jnp.concatenate(boxes[i : i + count], d) for i in range(0, len(boxes), count)]
    return boxes[0]
