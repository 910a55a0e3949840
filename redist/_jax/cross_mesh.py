"""An eager move to another set of devices, which no one program can make.

The host drives it. Each message of the plan goes in pieces: a small program on the sender cuts one
out, it is copied across, and a small program on the receiver writes it into the target tile, in
place. Every process walks the same table of messages, and touches only its own devices.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding, Sharding

from redist._jax import shardings
from redist._jax.request import Request
from redist._jax.shardings import Devices
from redist.backends.jax import compat, cpu_xla, host_offload, run_tile
from redist.backends.jax.host_offload import Space, in_cells
from redist.backends.jax.slices import Tile
from redist.typesys import Layout, Plan, Step, chunks
from redist.typesys.errors import OverBudget
from redist.typesys.layout import Shape
from redist.typesys.transfers import Transfers, messages, rounds

_USUAL_BYTES = 2**24  # pieces that large hide the cost of dispatching them


class CrossMesh:
    """A plan between two sets of devices, ready to be called on arrays."""

    def __init__(self, aval: ShapedArray, move: Request) -> None:
        self.aval, self.dst = aval, move.dst
        either = (*compat.device_order(move.src), *compat.device_order(move.dst))
        self.devices = {device.id: device for device in either}
        self.plan = move.within(None).plan_for(aval, move.platform)
        self.chunk = _window(self.plan, move.budget)
        _rounds(self.plan.steps[-1])  # past the limit on messages, refuse before anything runs

    def __call__(self, x: jax.Array) -> jax.Array:
        with compat.no_context(), jax.transfer_guard_host_to_device("allow"):  # for the offsets
            tiles = {tile.device.id: tile for tile in compat.buffers(x)}
            out = self._blank(self.plan.dst, self.dst.memory_kind)
            if len(self.plan.steps) == 1:
                self._send(self.plan.steps[0], tiles, out, self.chunk)
            else:
                self._run_chunks(tiles, out)
            result: jax.Array = compat.assemble(self.aval, self.dst, list(out.values()))
        return result

    def _run_chunks(self, tiles: Tiles, out: Tiles) -> None:
        plan, cell = self.plan, chunks.block_shape(self.plan.steps)
        old, new = (chunks.by_cells(e.tile_shape, cell, self.chunk) for e in (plan.src, plan.dst))
        for start, extent in chunks.windows(cell, self.chunk):
            steps = _shrunk(plan.steps, extent)
            corner = [index for first in start for index in (0, first)]
            before, after = steps[0].before.tile_shape, steps[-1].after.tile_shape
            box = in_cells(before, old)
            parts = {i: read(tile, old, corner, box, before) for i, tile in tiles.items()}
            for step in steps:
                parts = jax.block_until_ready(self._run_step(step, parts))
            self._spread(parts, in_cells(after, new), start, out, new[1::2])

    def _spread(self, parts: Tiles, view: Shape, start: Shape, out: Tiles, cell: Shape) -> None:
        """Write the windows that make up `parts`, each into its cell of the target."""
        box = view[1::2]
        for number in np.ndindex(view[::2]):
            there, here = (
                np.multiply(number, box).tolist(),
                (np.multiply(number, cell) + start).tolist(),
            )
            for i, part in parts.items():
                out[i] = write(out[i], here, read(part, part.shape, there, box, box))
            jax.block_until_ready(out)

    def _run_step(self, step: Step, tiles: Tiles) -> Tiles:
        """Steps that stay on one side, such as sums, run there as collectives."""
        order = step.before.mesh.order
        if order == step.after.mesh.order:
            return run_step(step, tuple(self.devices[i] for i in order), tiles)
        out = self._blank(step.after, None)
        self._send(step, tiles, out, step.before.tile_shape)
        return out

    def _send(self, step: Step, tiles: Tiles, out: Tiles, chunk: Shape) -> None:
        old = step.before.tile_shape
        for table in _rounds(step):
            senders, receivers = table.sender.tolist(), table.receiver.tolist()
            for start, box in chunks.windows(tuple(table.extent[0].tolist()), chunk):
                reads = zip(senders, (table.source + start).tolist(), strict=True)
                cut = {i: read(tiles[i], old, at, box, box) for i, at in reads if i in tiles}
                arrived = self._carry(senders, receivers, cut, box)
                for i, at in zip(receivers, (table.target + start).tolist(), strict=True):
                    if i in out:
                        out[i] = write(out[i], at, arrived.pop(i))
                jax.block_until_ready(out)

    def _carry(
        self, senders: Sequence[int], receivers: Sequence[int], cut: Tiles, box: Shape
    ) -> Tiles:
        """Pieces by sender to pieces by receiver: a copy within a process, `ppermute` between."""
        arrived, far = {}, []
        for i, j in zip(senders, receivers, strict=True):
            sender, receiver = self.devices[i], self.devices[j]
            if sender.process_index != receiver.process_index:
                far.append((sender, receiver))
            elif i in cut:
                arrived[j] = jax.device_put(cut.pop(i), receiver)
        order = tuple(dict.fromkeys(device for pair in far for device in pair))
        for device in filter(_is_local, order):
            if device.id not in cut:
                cut[device.id] = blank(box, self.aval.dtype, device)
        moved = jax.block_until_ready(hop(tuple(far), order, cut)) if cut else {}
        cut.clear()
        return arrived | {to.id: moved[to.id] for _, to in far if _is_local(to)}

    def _blank(self, layout: Layout, memory_kind: str | None) -> Tiles:
        local = filter(_is_local, (self.devices[i] for i in layout.mesh.order))
        return {d.id: blank(layout.tile_shape, self.aval.dtype, d, memory_kind) for d in local}


def _window(plan: Plan, budget: int | None) -> Shape:
    """The largest window whose pieces fit the budget."""
    if len(plan.steps) == 1:  # a piece that leaves, one that arrives, and one that stands in
        weight = 3 * plan.dtype.itemsize
    else:  # each step is a program with an operand, a result and temporaries of its own
        tile = max(plan.src.tile_size, plan.dst.tile_size) * max(plan.dtype.itemsize, 4)
        weight = -(-5 * tile // math.prod(chunks.block_shape(plan.steps)))
    room = _USUAL_BYTES if budget is None else min(budget, _USUAL_BYTES)
    window = chunks.window(plan.steps, max(room // weight, 1))
    if budget is not None and (least := math.prod(window) * weight) > budget:
        raise OverBudget(budget, f"{plan.src} -> {plan.dst} on other devices", least)
    return window


_shrunk = functools.lru_cache(maxsize=256)(chunks.shrink)


@functools.lru_cache(maxsize=256)
def _rounds(step: Step) -> list[Transfers]:
    """Rounds in each of which all messages have one shape."""
    table = messages(step, equal_blocks=True)
    kind = np.unique(table.extent, axis=0, return_inverse=True)[1].ravel()
    return [turn for k in np.unique(kind) for turn in rounds(table.select(kind == k))]


def _is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())


Tiles = dict[int, jax.Array]  # those of this process, by device id


def blank(shape: Shape, dtype: Any, device: Any, memory_kind: str | None = None) -> jax.Array:
    return _zeros(shape, dtype, shardings.single(device, memory_kind))()


def read(tile: jax.Array, view: Shape, start: list[int], box: Shape, shape: Shape) -> jax.Array:
    """A box of the tile seen in the shape `view`, as a piece of `shape` in device memory."""
    return _reader(tile.sharding)(tile, view, start, box, shape)


def write(tile: jax.Array, start: list[int], piece: jax.Array) -> jax.Array:
    """The tile, in the same buffer, with `piece` in a box that was blank."""
    return _writer(tile.sharding)(tile, start, piece)


def run_step(step: Step, order: Devices, tiles: Tiles) -> Tiles:
    """A step that stays on the devices of `order`, as one program."""
    return _on_all(_step(step, order), order, tiles)


def hop(pairs: tuple[tuple[Any, Any], ...], order: Devices, pieces: Tiles) -> Tiles:
    """Send between pairs of devices. Each device of `order` gives a piece, sender or not."""
    return _on_all(_hop(pairs, order), order, pieces)


@functools.lru_cache(maxsize=1024)
def _zeros(shape: Shape, dtype: Any, where: Sharding) -> Callable[[], jax.Array]:
    return jax.jit(lambda: cpu_xla.zero_bits(shape, dtype), out_shardings=where)


@functools.lru_cache(maxsize=1024)
def _reader(where: Sharding) -> Callable[..., jax.Array]:
    [device] = compat.device_order(where)

    def read(tile: jax.Array, view: Shape, start: list[int], box: Shape, shape: Shape) -> jax.Array:
        viewed = host_offload.put(tile, _space(where)).reshape(view)
        if _space(where) == Space.Host:
            return host_offload.fetch(viewed, start, box).reshape(shape)
        return cpu_xla.from_bits(Tile.of(viewed).read(start, box).reshape(shape), tile.dtype)

    return jax.jit(read, static_argnums=(1, 3, 4), out_shardings=shardings.single(device))


@functools.lru_cache(maxsize=1024)
def _writer(where: Sharding) -> Callable[..., jax.Array]:
    def write(tile: jax.Array, start: list[int], piece: jax.Array) -> jax.Array:
        tile = host_offload.put(tile, _space(where))
        if _space(where) == Space.Host:
            return host_offload.store(tile, start, piece)
        return Tile.of(tile).write(start, cpu_xla.to_bits(piece)).array

    return jax.jit(write, donate_argnums=0, out_shardings=where)


def _space(where: Sharding) -> Any:
    """The memory that a tile is really in. The CPU has only one."""
    [device] = compat.device_order(where)
    return (
        Space.Host if shardings.in_host_memory(where) and device.platform != "cpu" else Space.Device
    )


def _on_all(program: Callable[..., Any], order: Devices, tiles: Tiles) -> Tiles:
    """Run a program whose operand and result have their tiles end to end in the first dimension."""
    if not tiles:
        return {}
    rows = [jnp.atleast_1d(tile) for tile in tiles.values()]
    first, *rest = rows[0].shape
    joined = jax.make_array_from_single_device_arrays(
        (first * len(order), *rest), _line(order), rows
    )
    scalar = next(iter(tiles.values())).ndim == 0
    return {t.device.id: t.reshape(()) if scalar else t for t in compat.buffers(program(joined))}


def _line(order: Devices) -> NamedSharding:
    return NamedSharding(shardings.line(order), shardings.Spec("devices"))


def _mapped(fun: Callable[[jax.Array], jax.Array], order: Devices) -> Callable[..., Any]:
    line = _line(order)
    specs: dict[str, Any] = {"in_specs": line.spec, "out_specs": line.spec}
    return jax.jit(jax.shard_map(fun, mesh=line.mesh, check_vma=False, **specs), out_shardings=line)


@functools.lru_cache(maxsize=256)
def _step(step: Step, order: Devices) -> Callable[..., Any]:
    plan, shape = Plan(step.before, step.after, step.dtype, (step,)), step.before.tile_shape
    return _mapped(lambda t: jnp.atleast_1d(run_tile(plan, t.reshape(shape), ["devices"])), order)


@functools.lru_cache(maxsize=256)
def _hop(pairs: tuple[tuple[Any, Any], ...], order: Devices) -> Callable[..., Any]:
    ranks = [(order.index(sender), order.index(receiver)) for sender, receiver in pairs]
    permute = functools.partial(jax.lax.ppermute, axis_name="devices", perm=ranks)

    def send(piece: jax.Array) -> jax.Array:
        bits = cpu_xla.send(permute, cpu_xla.to_bits(piece), piece.dtype, piece.ndim)
        return cpu_xla.from_bits(bits, piece.dtype)

    return _mapped(send, order)
