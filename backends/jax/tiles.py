"""A plan on one device's tile, inside `shard_map`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from redist.backends.jax import boxes, wire
from redist.backends.jax.boxes import Tile
from redist.backends.jax.collectives import RULES
from redist.backends.jax.devices import Devices
from redist.backends.jax.exchange import exchange
from redist.backends.jax.layouts import row_major
from redist.typesys import Layout, Plan, RedistError, Schedule, Step, chunks
from redist.typesys.layout import Shape


def run_tile(plan: Plan, tile: jax.Array, axis_names: Sequence[str]) -> jax.Array:
    """This device's target tile from its source tile, both padded to their `tile_shape`.

    `axis_names` are all axes of the `shard_map`, whose devices are those of the source's mesh, in
    its order. The target's mesh may have the same devices in any shape and order.
    """
    if set(plan.src.mesh.order) != set(plan.dst.mesh.order):
        raise RedistError(f"one program cannot lead from {plan.src.mesh} to {plan.dst.mesh}")
    if plan.dst.tile_size == 0:
        return jnp.zeros(plan.dst.tile_shape, tile.dtype)
    if not plan.steps:
        return tile
    devices = Devices(plan.src.mesh, tuple(axis_names))
    devices.position(plan.src.mesh)  # computed here, outside any loop
    if chunks.lone_exchange(plan.steps):
        moved = exchange(plan.steps[0], tile, devices, plan.schedule)
    elif plan.schedule.chunk is None:
        moved = _run_steps(plan.steps, wire.to_bits(tile), devices, plan.schedule.piece)
    else:
        moved = _run_chunks(plan, plan.schedule.chunk, tile, devices)
    return wire.from_bits(moved, tile.dtype)


def _run_steps(
    steps: Sequence[Step], bits: jax.Array, devices: Devices, piece: int | None = None
) -> jax.Array:
    for step in steps:
        if step.kind == "exchange":
            bits = exchange(step, bits, devices, Schedule(chunks.piece_window(step, piece)))
        else:
            bits = RULES[step.kind](step, bits, devices)
    return bits


def _run_chunks(plan: Plan, chunk: Shape, tile: jax.Array, devices: Devices) -> jax.Array:
    def move(steps: Sequence[Step], start: boxes.Start, source: Tile, target: Tile) -> Tile:
        before, after = steps[0].before, steps[-1].after
        corner = [index for first in start for index in (0, first)]
        part = source.read(corner, _windows(source.shape, before)).reshape(before.tile_shape)
        moved = row_major(_run_steps(steps, row_major(part), devices))
        return target.write(corner, moved.reshape(_windows(target.shape, after)))

    cell = chunks.cell_shape(plan.steps)
    old, new = (chunks.by_cells(end.tile_shape, cell, chunk) for end in (plan.src, plan.dst))
    typical = chunks.shrink(plan.steps, chunk)
    source = Tile.of(tile.reshape(old), _windows(old, typical[0].before))
    blank = boxes.blank(new, tile, recast=plan.schedule.recast)
    target = Tile.of(blank, _windows(new, typical[-1].after))
    for sweep in reversed(chunks.sweeps(cell, chunk)):
        steps = chunks.shrink(plan.steps, sweep.extent)
        target = boxes.fill(source, target, sweep, functools.partial(move, steps))
    return target.as_array(plan.dst.tile_shape)


def _windows(by_cells: Shape, chunk: Layout) -> Shape:
    """The extent of one chunk in a tile that has each dimension as (cells, length)."""
    pairs = zip(by_cells[::2], chunk.tile_shape, strict=True)
    return sum(((cells, length // cells) for cells, length in pairs), ())
