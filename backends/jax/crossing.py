"""One array's way to other devices: what a sender does before it crosses, and a receiver after."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.jax import compat, conversion, host_offload, platforms, program, routes, slices
from redist.backends.jax.devices import Devices
from redist.backends.jax.host_offload import HostTile, Space
from redist.backends.jax.slices import BlockView, Start, Tile
from redist.typesys import Layout, Plan, Schedule, chunks, steps
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.steps import Steps


class Crossing(NamedTuple):
    """An array of type `source` that lies as `src`, to become a `result` that lies as `dst`."""

    plan: Plan
    source: ShapedArray
    result: ShapedArray
    src: NamedSharding
    dst: NamedSharding


class Halves:
    """Both halves of a crossing, for the whole array or for its chunks of one `extent`."""

    def __init__(self, crossing: Crossing, extent: Shape | None) -> None:
        plan, self._extent = crossing.plan, extent
        part = plan.steps if extent is None else chunks.shrink(plan.steps, extent)
        self._before, self._step, self._after = steps.around_crossing(part)
        self._even = self._step.before.even and self._step.after.even
        self._sender = _End(plan, plan.src, crossing.src, crossing.source.dtype)
        self._receiver = _End(plan, plan.dst, crossing.dst, crossing.result.dtype)
        self.dtype, self.route = plan.dtype, routes.route(self._step, plan.src.mesh, plan.dst.mesh)
        sent = jax.eval_shape(self._sender.lowering.encode, ShapedArray((), plan.dtype))
        self.message = ShapedArray(self.route.box, sent.dtype)

    def cut(self, tile: jax.Array, start: Start) -> list[jax.Array]:
        """This device's messages, by slot."""
        end = self._sender
        devices, form = end.devices(), end.form(tile)
        if self._extent or self._before or not self._even:
            if self._extent:
                part = end.view.read(form, start, self._extent)
            else:
                part = form.read([0] * tile.ndim, tile.shape)
            part = end.run(self._before, part, devices)
            form = Tile(part, part.shape) if self._even else self._with_margin(part)
        return [form.read(at, self.route.box) for at in _own(self.route.reads, devices)]

    def join(self, messages: list[jax.Array], tile: jax.Array | None, start: Start) -> jax.Array:
        """This device's tile. A chunk is written into `tile`, or else into a blank one."""
        end, shape = self._receiver, self._step.after.tile_shape
        devices = end.devices()
        if end.platform != self._sender.platform:
            decoded = (self._sender.lowering.decode(box, self.dtype) for box in messages)
            messages = list(map(end.lowering.encode, decoded))
        if self._even:
            part = _side_by_side(messages, shape)
        else:
            whole = self._with_margin(jnp.zeros(shape, messages[0].dtype))
            for at, box in zip(_own(self.route.writes, devices), messages, strict=True):
                whole = whole.write(at, box)
            part = slices.resize(whole.array, shape)
        part = end.run(self._after, part, devices)
        if not self._extent:
            return conversion.convert(end.lowering.decode(part, self.dtype), end.held)
        form = end.form(end.blank() if tile is None else tile)
        written = end.view.write(form, start, self._extent, part)
        return end.own_lowering.decode(written.finished(form.shape), end.held)

    def _with_margin(self, part: jax.Array) -> Tile:
        """With room for the padding of its last box."""
        shape = tuple(n + margin for n, margin in zip(part.shape, self.route.box, strict=True))
        return Tile(slices.resize(part, shape), shape)


class _End:
    """One side of a plan, whose tiles hold the dtype `held`."""

    def __init__(self, plan: Plan, layout: Layout, side: NamedSharding, held: DType) -> None:
        self._layout, self._axes, self._sent, self.held = (
            layout,
            side.mesh.axis_names,
            plan.dtype,
            held,
        )
        self.platform = platform = compat.device_order(side)[0].platform
        self.lowering, self.own_lowering = (
            platforms.lowering_for(platform, d) for d in (plan.dtype, held)
        )
        self.view = BlockView(plan.chunks, layout.tile_shape)
        self._offloaded = host_offload.in_host_memory(side) and host_offload.has_device_memory(
            platform
        )

    def devices(self) -> Devices:
        return Devices.of(self._layout.mesh, self._axes)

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


def _own(starts: Ints, devices: Devices) -> list[Start]:
    return [[devices.own(column) for column in slot.T] for slot in starts.swapaxes(0, 1)]


def _side_by_side(boxes: list[jax.Array], shape: Shape) -> jax.Array:
    """The array of `shape` that these boxes fill, in row-major order."""
    for d in reversed(range(len(shape))):
        count = shape[d] // boxes[0].shape[d]
        boxes = [jnp.concatenate(boxes[i : i + count], d) for i in range(0, len(boxes), count)]
    return boxes[0]
