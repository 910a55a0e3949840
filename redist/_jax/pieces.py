"""The small programs that a transfer is made of. They take and return arrays on single devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding

from redist._jax import compat, shardings
from redist._jax.shardings import Devices
from redist.backends.jax import run_tile, staged, wire
from redist.backends.jax.boxes import Tile
from redist.backends.jax.staged import Space
from redist.typesys import Plan, Step
from redist.typesys.layout import Shape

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
    return jax.jit(lambda: wire.zero_bits(shape, dtype), out_shardings=where)


@functools.lru_cache(maxsize=1024)
def _reader(where: Sharding) -> Callable[..., jax.Array]:
    [device] = compat.device_order(where)

    def read(tile: jax.Array, view: Shape, start: list[int], box: Shape, shape: Shape) -> jax.Array:
        viewed = staged.put(tile, _space(where)).reshape(view)
        if _space(where) == Space.Host:
            return staged.fetch(viewed, start, box).reshape(shape)
        return wire.from_bits(Tile.of(viewed).read(start, box).reshape(shape), tile.dtype)

    return jax.jit(read, static_argnums=(1, 3, 4), out_shardings=shardings.single(device))


@functools.lru_cache(maxsize=1024)
def _writer(where: Sharding) -> Callable[..., jax.Array]:
    def write(tile: jax.Array, start: list[int], piece: jax.Array) -> jax.Array:
        tile = staged.put(tile, _space(where))
        if _space(where) == Space.Host:
            return staged.store(tile, start, piece)
        return Tile.of(tile).write(start, wire.to_bits(piece)).array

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
        bits = wire.send(permute, wire.to_bits(piece), piece.dtype, piece.ndim)
        return wire.from_bits(bits, piece.dtype)

    return _mapped(send, order)
