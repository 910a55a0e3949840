"""A plan on one device's tile, inside `shard_map`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from redist.backends.jax import boxes, wire
from redist.backends.jax.collectives import RULES
from redist.backends.jax.devices import Devices
from redist.backends.jax.ends import Ends
from redist.backends.jax.exchange import exchange
from redist.typesys import Plan, RedistError, Step, chunks
from redist.typesys.layout import Shape
from redist.typesys.steps import SUMMING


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
    chunk, ends = plan.schedule.chunk, Ends(tile, plan.schedule.recast)
    if chunks.lone_exchange(plan.steps):
        return exchange(plan.steps[0], ends, devices, chunk)
    if chunk is None:
        return wire.from_bits(_run_steps(plan.steps, wire.to_bits(tile), devices), tile.dtype)
    return _run_chunks(plan, chunk, ends, devices)


def _run_steps(steps: Sequence[Step], bits: jax.Array, devices: Devices) -> jax.Array:
    for step in steps:
        if step.kind == "exchange":
            bits = exchange(step, Ends(bits), devices, None)
        elif step.kind in SUMMING:
            bits = wire.to_bits(RULES[step.kind](step, wire.from_bits(bits, step.dtype), devices))
        else:
            bits = RULES[step.kind](step, bits, devices)
    return bits


def _run_chunks(plan: Plan, chunk: Shape, ends: Ends, devices: Devices) -> jax.Array:
    cell = chunks.cell_shape(plan.steps)
    ends = ends.viewed_as(chunks.by_cells(plan.src.tile_shape, cell, chunk))
    out = ends.blank(chunks.by_cells(plan.dst.tile_shape, cell, chunk))

    def move(steps: Sequence[Step], start: boxes.Start, out: jax.Array) -> jax.Array:
        corner = [index for first in start for index in (0, first)]
        before, after = steps[0].before.tile_shape, steps[-1].after.tile_shape
        part = ends.read(corner, _windows(ends.source.shape, before)).reshape(before)
        moved = _run_steps(steps, part, devices)
        return ends.write(out, corner, moved.reshape(_windows(out.shape, after)))

    for sweep in chunks.sweeps(cell, chunk):
        steps = chunks.shrink(plan.steps, sweep.extent)
        out = boxes.for_each_window(sweep, functools.partial(move, steps), out)
    return ends.finish(out).reshape(plan.dst.tile_shape)


def _windows(by_cells: Shape, part: Shape) -> Shape:
    """The shape of a chunk's part of a tile, with each dimension as (cells, window)."""
    return sum(((n, size // n) for n, size in zip(by_cells[::2], part, strict=True)), ())
