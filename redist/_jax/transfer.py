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

from redist._jax import compat, moves, shardings
from redist._jax.moves import Move
from redist.backends.jax import run_tile, staged, wire
from redist.backends.jax.boxes import Tile
from redist.typesys import Layout, Plan, Step, chunks
from redist.typesys.layout import Shape
from redist.typesys.messages import Messages, messages
from redist.typesys.rounds import rounds

_PIECE_BYTES = 2**22  # enough to hide the cost of dispatching it

Tiles = dict[int, jax.Array]  # those of this process, by device id


class Transfer:
    """A plan between two sets of devices, ready to be called on arrays."""

    def __init__(self, aval: ShapedArray, move: Move) -> None:
        self.aval, self.move = aval, move
        self.devices = {device.id: device for device in move.src.device_set | move.dst.device_set}
        self.plan = plan = moves.plan_for(move, aval, compat.device_order(move.src)[0].platform)
        self.cell = chunks.cell_shape(plan.steps)
        elements = math.prod(plan.schedule.chunk or self.cell)
        if not chunks.lone_exchange(plan.steps):
            elements //= 2  # the steps are programs of their own, which share no buffers
        most = _PIECE_BYTES // aval.dtype.itemsize
        self.chunk = chunks.window(plan.steps, max(min(elements, most), 1))

    def __call__(self, x: jax.Array) -> jax.Array:
        plan = self.plan
        with compat.no_context(), jax.transfer_guard_host_to_device("allow"):  # for the offsets
            tiles = {tile.device.id: tile for tile in compat.buffers(x)}
            out = self._blank(plan.dst, self.move.dst.memory_kind)
            if chunks.lone_exchange(plan.steps):
                self._send(plan.steps[0], tiles, out, self.chunk)
            else:
                self._run_chunks(tiles, out)
            return compat.assemble(self.aval, self.move.dst, list(out.values()))

    def _run_chunks(self, tiles: Tiles, out: Tiles) -> None:
        """Steps that stay on one side, such as sums, run there as collectives."""
        ends = self.plan.src, self.plan.dst
        old, new = (chunks.by_cells(end.tile_shape, self.cell, self.chunk) for end in ends)
        for start, extent in chunks.windows(self.cell, self.chunk):
            steps = _shrunk(self.plan.steps, extent)
            corner = [index for first in start for index in (0, first)]
            before, after = steps[0].before.tile_shape, steps[-1].after.tile_shape
            box = staged.in_cells(before, old)
            parts = {i: _read(tile, old, corner, box, before) for i, tile in tiles.items()}
            for step in steps:
                parts = self._run_step(step, parts)
            for i in out:
                out[i] = _write(out[i], new, corner, staged.in_cells(after, new), parts.pop(i))
            jax.block_until_ready(out)

    def _run_step(self, step: Step, tiles: Tiles) -> Tiles:
        if step.before.mesh.order != step.after.mesh.order:
            out = self._blank(step.after, None)
            self._send(step, tiles, out, step.before.tile_shape)
            return out
        order = tuple(self.devices[i] for i in step.before.mesh.order)
        moved = _on_tiles(_step_program(step, order), order, tiles, step.before.tile_shape)
        return jax.block_until_ready(moved)  # type: ignore[no-any-return]

    def _send(self, step: Step, tiles: Tiles, out: Tiles, chunk: Shape) -> None:
        old, new = step.before.tile_shape, step.after.tile_shape
        for table in _rounds(step):
            rows = list(zip(*(column.tolist() for column in table), strict=True))
            for start, extent in chunks.windows(tuple(rows[0][-1]), chunk):
                pieces = {
                    sender: _read(
                        tiles[sender], old, np.add(source, start).tolist(), extent, extent
                    )
                    for sender, _, source, _, _ in rows
                    if sender in tiles
                }
                pieces = self._carry([row[:2] for row in rows], pieces, extent)
                for _, receiver, _, target, _ in rows:
                    if receiver in out:
                        corner = np.add(target, start).tolist()
                        out[receiver] = _write(
                            out[receiver], new, corner, extent, pieces.pop(receiver)
                        )
                jax.block_until_ready(out)

    def _carry(self, pairs: Sequence[tuple[int, int]], pieces: Tiles, extent: Shape) -> Tiles:
        """Pieces by sender to pieces by receiver: a copy within a process, `ppermute` between."""
        arrived, far = {}, []
        for sender, receiver in pairs:
            if self.devices[sender].process_index != self.devices[receiver].process_index:
                far.append((self.devices[sender], self.devices[receiver]))
            elif sender in pieces:
                arrived[receiver] = jax.device_put(pieces.pop(sender), self.devices[receiver])
        order = tuple(dict.fromkeys(device for pair in far for device in pair))
        for device in filter(_is_local, order):
            if device.id not in pieces:
                pieces[device.id] = _zeros(extent, self.aval.dtype, _on(device))()
        if pieces:
            moved = _on_tiles(_hop_program(tuple(far), order), order, pieces, extent)
            arrived.update({to.id: moved[to.id] for _, to in far if _is_local(to)})
        return jax.block_until_ready(arrived)  # type: ignore[no-any-return]

    def _blank(self, layout: Layout, memory_kind: str | None) -> Tiles:
        local = filter(_is_local, map(self.devices.get, layout.mesh.order))
        return {
            d.id: _zeros(layout.tile_shape, self.aval.dtype, _on(d, memory_kind))() for d in local
        }


_shrunk = functools.lru_cache(maxsize=256)(chunks.shrink)


@functools.lru_cache(maxsize=256)
def _rounds(step: Step) -> list[Messages]:
    """Rounds in each of which all messages have one shape."""
    table = messages(step, equal_blocks=True)
    kind = np.unique(table.extent, axis=0, return_inverse=True)[1].ravel()
    return [turn for k in np.unique(kind) for turn in rounds(table.select(kind == k))]


def _is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())


# Programs on one device.


def _on(device: Any, memory_kind: str | None = None) -> Sharding:
    return jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)


@functools.lru_cache(maxsize=1024)
def _zeros(shape: Shape, dtype: Any, where: Sharding) -> Callable[[], jax.Array]:
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=where)


@functools.partial(jax.jit, static_argnums=(1, 3, 4))
def _read(tile: jax.Array, view: Shape, start: list[int], box: Shape, shape: Shape) -> jax.Array:
    return staged.fetch(Tile.of(tile.reshape(view), box), start, box).reshape(shape)


def _write(
    tile: jax.Array, view: Shape, start: list[int], box: Shape, piece: jax.Array
) -> jax.Array:
    return _writer(tile.sharding)(tile, view, start, box, piece)


@functools.lru_cache(maxsize=1024)
def _writer(where: Sharding) -> Callable[..., jax.Array]:
    space = jax.memory.Space.Host if shardings.in_host_memory(where) else jax.memory.Space.Device

    def write(tile: jax.Array, view: Shape, start: list[int], box: Shape, piece: jax.Array) -> Any:
        viewed = Tile.of(staged.put(tile, space).reshape(view), box)
        return staged.store(viewed, start, piece.reshape(box)).array.reshape(tile.shape)

    return jax.jit(write, static_argnums=(1, 3), donate_argnums=0, out_shardings=where)


# Programs on several devices, whose tiles lie end to end along the first dimension.


def _on_tiles(
    program: Callable[..., Any], order: shardings.Devices, tiles: Tiles, shape: Shape
) -> Tiles:
    if not tiles:
        return {}
    rows = [tile if shape else tile.reshape(1) for tile in tiles.values()]
    first, *rest = rows[0].shape
    sharding = NamedSharding(shardings.line(order), shardings.Spec("devices"))
    joined = jax.make_array_from_single_device_arrays((first * len(order), *rest), sharding, rows)
    return {t.device.id: t if shape else t.reshape(()) for t in compat.buffers(program(joined))}


def _mapped(fun: Callable[[jax.Array], jax.Array], order: shardings.Devices) -> Callable[..., Any]:
    spec, mesh = shardings.Spec("devices"), shardings.line(order)
    mapped = jax.shard_map(fun, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, out_shardings=NamedSharding(mesh, spec))


@functools.lru_cache(maxsize=256)
def _step_program(step: Step, order: shardings.Devices) -> Callable[..., Any]:
    plan, shape = Plan(step.before, step.after, step.dtype, (step,)), step.before.tile_shape
    return _mapped(
        lambda tile: jnp.atleast_1d(run_tile(plan, tile.reshape(shape), ["devices"])), order
    )


@functools.lru_cache(maxsize=256)
def _hop_program(
    pairs: tuple[tuple[Any, Any], ...], order: shardings.Devices
) -> Callable[..., Any]:
    ranks = [(order.index(sender), order.index(receiver)) for sender, receiver in pairs]
    permute = functools.partial(jax.lax.ppermute, axis_name="devices", perm=ranks)

    def hop(piece: jax.Array) -> jax.Array:
        bits = wire.send(permute, wire.to_bits(piece), piece.dtype, piece.ndim)
        return wire.from_bits(bits, piece.dtype)

    return _mapped(hop, order)
