"""A plan that leads to another set of devices, which no one program can run.

The host drives it. Each message goes in chunks: a small program on the sender cuts one out, it is
copied across, and a small program on the receiver writes it into the target tile, in place. Every
process walks the same table of transfers, and touches only its own devices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding, make_single_device_sharding

from redist.backends.jax import compat, host_offload, platforms, program
from redist.backends.jax.host_offload import HostTile, Space
from redist.backends.jax.plain import Lowering
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Layout, Plan, Step, chunks
from redist.typesys.chunks import Chunks
from redist.typesys.layout import Shape
from redist.typesys.transfers import Transfers

Tiles = dict[int, jax.Array]  # those of this process, by the plan's device id
Order = tuple[Any, ...]  # of devices


class CrossMesh:
    """A plan between two sets of devices, ready to be called on arrays."""

    def __init__(self, plan: Plan, aval: ShapedArray, src: Sharding, dst: Sharding) -> None:
        self._plan, self._aval, self._dst = plan, aval, dst
        self._buffer_shape = compat.buffer_shape(compat.array_type(aval, dst), plan.dst.tile_shape)
        order = compat.device_order(src) + compat.device_order(dst)
        self._devices = dict(zip((*plan.src.mesh.order, *plan.dst.mesh.order), order, strict=True))
        self._ids = {device: i for i, device in self._devices.items()}
        self._chunks = Chunks.of(plan.steps, plan.schedule.chunk)
        extents = [sweep.extent for sweep in self._chunks.sweeps() if plan.steps[1:]]
        self._shrunk = {extent: chunks.shrink(plan.steps, extent) for extent in extents}
        # Listed now, so that too many messages are refused before anything runs.
        steps = sum(self._shrunk.values(), ()) or plan.steps
        self._rounds = {s: _rounds(s) for s in steps if s.before.mesh.order != s.after.mesh.order}

    def __call__(self, x: jax.Array) -> jax.Array:
        with compat.no_context(), jax.transfer_guard_host_to_device("allow"):  # for the offsets
            tiles = {self._ids[tile.device]: tile for tile in compat.buffers(x)}
            out = self._blank(self._plan.dst, self._buffer_shape, self._dst.memory_kind)
            if self._shrunk:
                self._run_chunks(tiles, out)
            else:
                self._send(self._plan.steps[0], tiles, out, self._plan.schedule.chunk)
            result: jax.Array = compat.assemble(self._aval, self._dst, list(out.values()))
        return result

    def _run_chunks(self, tiles: Tiles, out: Tiles) -> None:
        each, old = self._chunks, self._plan.src.tile_shape
        view = each.view(old)
        for start, extent in each:
            steps = self._shrunk[extent]
            corner, box = each.corner(start), each.view(old, extent)
            shape = steps[0].before.tile_shape
            parts = {i: read(tile, view, corner, box, shape) for i, tile in tiles.items()}
            for step in steps:
                parts = jax.block_until_ready(self._run_step(step, parts))
            # Block by block, since a tile that is written in place must keep its shape.
            shape = steps[-1].after.tile_shape
            size = tuple(np.where(np.less(extent, each.block), extent, shape).tolist())
            for there, _ in Chunks(shape, size):
                here = (np.floor_divide(there, size) * each.block + start).tolist()
                for i, part in parts.items():
                    out[i] = write(out[i], here, read(part, shape, there, size, size))
                jax.block_until_ready(out)

    def _run_step(self, step: Step, tiles: Tiles) -> Tiles:
        """Steps that stay on one side, such as sums, run there as collectives."""
        if step not in self._rounds:
            order = tuple(self._devices[i] for i in step.before.mesh.order)
            return self._on_stack(_step(step, order), order, tiles)
        out = self._blank(step.after, step.after.tile_shape, None)
        self._send(step, tiles, out, None)
        return out

    def _send(self, step: Step, tiles: Tiles, out: Tiles, chunk: Shape | None) -> None:
        old = step.before.tile_shape
        for table in self._rounds[step]:
            senders, receivers = table.sender.tolist(), table.receiver.tolist()
            message = tuple(table.extent[0].tolist())
            for start, box in Chunks(message, chunk or message):
                reads = zip(senders, (table.source + start).tolist(), strict=True)
                sent = {i: read(tiles[i], old, at, box, box) for i, at in reads if i in tiles}
                arrived = self._carry(senders, receivers, sent, box)
                for i, at in zip(receivers, (table.target + start).tolist(), strict=True):
                    if i in out:
                        out[i] = write(out[i], at, arrived.pop(i))
                jax.block_until_ready(out)

    def _carry(self, senders: list[int], receivers: list[int], sent: Tiles, box: Shape) -> Tiles:
        """Chunks by sender to chunks by receiver: a copy within a process, `ppermute` between."""
        arrived, far = {}, []
        for i, j in zip(senders, receivers, strict=True):
            sender, receiver = self._devices[i], self._devices[j]
            if sender.process_index != receiver.process_index:
                far.append((sender, receiver))
            elif i in sent:
                arrived[j] = jax.device_put(sent.pop(i), receiver)
        order = tuple(dict.fromkeys(device for pair in far for device in pair))
        for device in filter(_is_local, order):
            if self._ids[device] not in sent:  # every device gives a chunk, sender or not
                sent[self._ids[device]] = _empty(box, self._aval.dtype, device, None)()
        moved = (
            jax.block_until_ready(self._on_stack(_hop(tuple(far), order), order, sent))
            if sent
            else {}
        )
        sent.clear()
        return arrived | {i: moved[i] for _, to in far if (i := self._ids[to]) in moved}

    def _on_stack(self, run: Callable[..., jax.Array], order: Order, tiles: Tiles) -> Tiles:
        if not tiles:
            return {}
        rows = [jnp.atleast_1d(tile) for tile in tiles.values()]
        shape = (len(rows[0]) * len(order), *rows[0].shape[1:])
        stack = run(jax.make_array_from_single_device_arrays(shape, program.line(order), rows))
        scalar = next(iter(tiles.values())).ndim == 0
        return {self._ids[t.device]: t.reshape(()) if scalar else t for t in compat.buffers(stack)}

    def _blank(self, layout: Layout, shape: Shape, kind: str | None) -> Tiles:
        local = filter(_is_local, (self._devices[i] for i in layout.mesh.order))
        return {self._ids[d]: _empty(shape, self._aval.dtype, d, kind)() for d in local}


def _rounds(step: Step) -> list[Transfers]:
    """Rounds in each of which all messages have one shape."""
    table = Transfers.of(step, equal=True)
    kind = np.unique(table.extent, axis=0, return_inverse=True)[1].ravel()
    return [turn for k in np.unique(kind) for turn in table.select(kind == k).rounds()]


def _is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())


# The small programs. They take and return arrays on single devices.


def read(tile: jax.Array, view: Shape, start: Start, box: Shape, shape: Shape) -> jax.Array:
    """A box of the tile seen in the shape `view`, as an array of `shape` in device memory."""
    return _reader(tile.sharding)(tile, view, list(start), box, shape)


def write(tile: jax.Array, start: list[int], box: jax.Array) -> jax.Array:
    """The tile, in the same buffer, with `box` where it was blank."""
    return _writer(tile.sharding)(tile, start, box)


@program.cached
def _empty(shape: Shape, dtype: Any, device: Any, kind: str | None) -> Callable[[], jax.Array]:
    where = make_single_device_sharding(device, memory_kind=kind)
    return jax.jit(lambda: _lowering(where, dtype).empty(shape, dtype), out_shardings=where)


@program.cached
def _reader(where: Sharding) -> Callable[..., jax.Array]:
    def read(tile: jax.Array, view: Shape, start: Start, box: Shape, shape: Shape) -> jax.Array:
        bits = _tile(tile, view, where).read(start, box)
        return _lowering(where, tile.dtype).decode(bits.reshape(shape), tile.dtype)

    on_device = make_single_device_sharding(*where.device_set)
    return jax.jit(read, static_argnums=(1, 3, 4), out_shardings=on_device)


@program.cached
def _writer(where: Sharding) -> Callable[..., jax.Array]:
    def write(tile: jax.Array, start: Start, box: jax.Array) -> jax.Array:
        lowering, leading = _lowering(where, tile.dtype), tile.ndim - box.ndim
        bits = lowering.encode(jnp.expand_dims(box, range(leading)))  # see `compat.buffer_shape`
        written = _tile(tile, tile.shape, where).write([*[0] * leading, *start], bits)
        return lowering.decode(written.array, tile.dtype)

    return jax.jit(write, donate_argnums=0, out_shardings=where)


def _tile(x: jax.Array, view: Shape, where: Sharding) -> Tile:
    [device], lowering = compat.device_order(where), _lowering(where, x.dtype)
    if host_offload.in_host_memory(where) and host_offload.has_device_memory(device.platform):
        return HostTile(host_offload.put(x, Space.Host).reshape(view), view, lowering)
    return lowering.tile(host_offload.put(x, Space.Device).reshape(view))


def _lowering(where: Sharding, dtype: Any) -> Lowering:
    return platforms.lowering_for(compat.device_order(where)[0].platform, dtype)


@program.cached
def _step(step: Step, order: Order) -> Callable[..., jax.Array]:
    plan, line = Plan(step.before, step.after, step.dtype, (step,)), program.line(order)
    return jax.jit(lambda stack: program.run_stack(plan, stack, line), out_shardings=line)


@program.cached
def _hop(pairs: tuple[Order, ...], order: Order) -> Callable[..., jax.Array]:
    ranks, line = [tuple(map(order.index, pair)) for pair in pairs], program.line(order)
    permute = functools.partial(jax.lax.ppermute, axis_name="devices", perm=ranks)

    def send(x: jax.Array) -> jax.Array:
        lowering = _lowering(line, x.dtype)
        return lowering.decode(lowering.send(permute, lowering.encode(x), x.dtype, x.ndim), x.dtype)

    return jax.jit(program.on_tiles(send, line.mesh, line.spec, line.spec), out_shardings=line)
