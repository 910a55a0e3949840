"""A plan on a global array."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from redist.backends.jax import cpu_xla, slices
from redist.backends.jax.collectives import RULES, Devices
from redist.backends.jax.cpu_xla import row_major
from redist.backends.jax.exchange import exchange
from redist.backends.jax.slices import Tile
from redist.typesys import Layout, Plan, RedistError, Schedule, Step, chunks
from redist.typesys.layout import Shape


def run(
    plan: Plan,
    x: jax.Array,
    src: NamedSharding,
    dst: NamedSharding,
    on_tile: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """`x`, which lies as `src`, laid out as `dst`. Both have the devices in the source's order.

    Each side is padded to whole tiles of its own, which XLA does without a collective.
    """
    move = functools.partial(on_tile or run_tile, plan, axis_names=src.mesh.axis_names)
    with jax.sharding.use_abstract_mesh(src.mesh.abstract_mesh):
        x = _resize(
            x, [partition.longest * partition.parts for partition in plan.src.partitions], src
        )
        if src.mesh.abstract_mesh == dst.mesh.abstract_mesh:
            return _resize(_on_tiles(move, x, src, dst.spec), plan.dst.shape, dst)
        # A shard_map has one mesh, but a stack of tiles lies the same way on any shape of mesh.
        stack = _on_tiles(lambda tile: move(tile)[None], x, src, _stacked(src).spec)
    with jax.sharding.use_abstract_mesh(dst.mesh.abstract_mesh):
        stack = jax.device_put(stack, _stacked(dst))  # changes its type alone
        x = _on_tiles(lambda one: one[0], stack, _stacked(dst), dst.spec)
        return _resize(x, plan.dst.shape, dst)


def _stacked(side: NamedSharding) -> NamedSharding:
    spec: Any = jax.P
    return NamedSharding(side.mesh, spec(side.mesh.axis_names))


def _resize(x: jax.Array, shape: Any, side: NamedSharding) -> jax.Array:
    """Pad or crop `x`, which lies as `side` before and after."""
    if x.shape == tuple(shape):
        return x
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=side.spec)
    bits = pin(x) if side.spec.unreduced else pin(cpu_xla.to_bits(pin(x)))  # sums have no bitcast
    resized: jax.Array = pin(cpu_xla.from_bits(pin(slices.resize(bits, shape)), x.dtype))
    return resized


def _on_tiles(fun: Callable[..., Any], x: jax.Array, src: NamedSharding, spec: Any) -> jax.Array:
    mapped = jax.shard_map(fun, mesh=src.mesh, in_specs=src.spec, out_specs=spec, check_vma=False)
    result: jax.Array = mapped(x)
    return result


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
        moved = _run_steps(plan.steps, cpu_xla.to_bits(tile), devices, plan.schedule.piece)
    else:
        moved = _run_chunks(plan, plan.schedule.chunk, tile, devices)
    return cpu_xla.from_bits(moved, tile.dtype)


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
    def move(steps: Sequence[Step], start: slices.Start, source: Tile, target: Tile) -> Tile:
        before, after = steps[0].before, steps[-1].after
        corner = [index for first in start for index in (0, first)]
        part = source.read(corner, _windows(source.shape, before)).reshape(before.tile_shape)
        moved = row_major(_run_steps(steps, row_major(part), devices))
        return target.write(corner, moved.reshape(_windows(target.shape, after)))

    cell = chunks.block_shape(plan.steps)
    old, new = (chunks.by_cells(end.tile_shape, cell, chunk) for end in (plan.src, plan.dst))
    typical = chunks.shrink(plan.steps, chunk)
    source = Tile.of(tile.reshape(old), _windows(old, typical[0].before))
    blank = slices.blank(new, tile, recast=plan.schedule.recast)
    target = Tile.of(blank, _windows(new, typical[-1].after))
    for sweep in reversed(chunks.sweeps(cell, chunk)):
        steps = chunks.shrink(plan.steps, sweep.extent)
        target = slices.fill(source, target, sweep, functools.partial(move, steps))
    return target.as_array(plan.dst.tile_shape)


def _windows(by_cells: Shape, chunk: Layout) -> Shape:
    """The extent of one chunk in a tile that has each dimension as (cells, length)."""
    pairs = zip(by_cells[::2], chunk.tile_shape, strict=True)
    return sum(((cells, length // cells) for cells, length in pairs), ())
