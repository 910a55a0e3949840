"""A plan as a JAX program: on one device's tile, on a stack of tiles, or on a global array."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from redist.backends.jax import cpu_xla, slices
from redist.backends.jax.collectives import RULES, Devices
from redist.backends.jax.cpu_xla import FlatTile, row_major
from redist.backends.jax.exchange import exchange
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Plan, RedistError, Schedule, chunks
from redist.typesys.chunks import Chunks
from redist.typesys.layout import Shape
from redist.typesys.steps import Steps

Spec: Any = jax.P  # JAX leaves its constructor unannotated
Maker = TypeVar("Maker", bound=Callable[..., Any])


@functools.lru_cache(maxsize=2048)
def _made(make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


def cached(make: Maker) -> Maker:
    """Keep the programs that `make` returns, in the one bounded cache of them."""
    return cast(Maker, functools.partial(_made, make))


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
    devices, schedule = Devices.of(plan.src.mesh, axis_names), plan.schedule
    if chunks.lone_exchange(plan.steps):
        moved = exchange(plan.steps[0], tile, devices, schedule.chunk, schedule.recast)
    elif schedule.chunk is None:
        moved = _run_steps(plan.steps, schedule, cpu_xla.to_bits(tile), devices)
    else:
        blank = functools.partial(cpu_xla.blank, like=tile, recast=schedule.recast)
        moved = run_chunks(plan, tile, devices, FlatTile, blank)
    return cpu_xla.from_bits(moved, tile.dtype)


def _run_steps(steps: Steps, schedule: Schedule, bits: jax.Array, devices: Devices) -> jax.Array:
    for step in steps:
        if step.kind == "exchange":
            bits = exchange(step, bits, devices, chunks.message_chunk(step, schedule, steps))
        else:
            bits = RULES[step.kind](step, bits, devices)
    return bits


def run_chunks(
    plan: Plan,
    tile: jax.Array,
    devices: Devices,
    form: type[Tile],
    blank: Callable[[Shape], jax.Array],
) -> jax.Array:
    """All steps on one chunk after another, with both tiles in `form`."""
    each, ends = Chunks.of(plan.steps, plan.schedule.chunk), (plan.src, plan.dst)

    def parts(extent: Shape) -> list[Shape]:
        return [each.view(end.tile_shape, extent) for end in ends]

    def move(extent: Shape, start: Start, source: Tile, target: Tile) -> Tile:
        steps, (old, new) = chunks.shrink(plan.steps, extent), parts(extent)
        part = source.read(each.corner(start), old).reshape(steps[0].before.tile_shape)
        moved = row_major(_run_steps(steps, Schedule(), row_major(part), devices))
        return target.write(each.corner(start), moved.reshape(new))

    old, new = parts(each.block)
    source, target = map(form.of, (tile.reshape(old), blank(new)), parts(each.chunk))
    for sweep in reversed(each.sweeps()):
        target = slices.fill(source, target, sweep, functools.partial(move, sweep.extent))
    return target.finished(plan.dst.tile_shape)


def line(order: Sequence[Any]) -> NamedSharding:
    """That of a *stack*: the tiles of these devices, end to end in the first dimension."""
    return NamedSharding(Mesh(np.array(order, dtype=object), ("devices",)), Spec("devices"))


def run_stack(plan: Plan, stack: jax.Array, where: NamedSharding) -> jax.Array:
    """The stack of target tiles from that of the source's. Unlike an array, it holds any tiles."""

    def move(tile: jax.Array) -> jax.Array:
        return jnp.atleast_1d(run_tile(plan, tile.reshape(plan.src.tile_shape), ["devices"]))

    return on_tiles(move, where.mesh, where.spec, where.spec)(stack)


def run(
    plan: Plan,
    x: jax.Array,
    src: NamedSharding,
    dst: NamedSharding,
    on_tile: Callable[..., jax.Array] = run_tile,
) -> jax.Array:
    """`x`, which lies as `src`, laid out as `dst`. Both have the devices in the source's order.

    Each side is padded to whole tiles of its own, which XLA does without a collective.
    """
    move = functools.partial(on_tile, plan, axis_names=src.mesh.axis_names)
    with jax.sharding.use_abstract_mesh(src.mesh.abstract_mesh):
        x = _resize(x, plan.src.padded_shape, src)
        if src.mesh.abstract_mesh == dst.mesh.abstract_mesh:
            return _resize(on_tiles(move, src.mesh, src.spec, dst.spec)(x), plan.dst.shape, dst)
        # A shard_map has one mesh, but a stack of tiles lies the same way on any shape of mesh.
        stack = on_tiles(lambda t: move(t)[None], src.mesh, src.spec, Spec(src.mesh.axis_names))(x)
    with jax.sharding.use_abstract_mesh(dst.mesh.abstract_mesh):
        stacked = dst.mesh, Spec(dst.mesh.axis_names)
        stack = jax.device_put(stack, NamedSharding(*stacked))  # changes its type alone
        return _resize(on_tiles(lambda one: one[0], *stacked, dst.spec)(stack), plan.dst.shape, dst)


def _resize(x: jax.Array, shape: Shape, side: NamedSharding) -> jax.Array:
    """Pad or crop `x`, which lies as `side` before and after."""
    if x.shape == shape:
        return x
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=side.spec)
    bits = pin(x) if side.spec.unreduced else pin(cpu_xla.to_bits(pin(x)))  # sums have no bitcast
    resized: jax.Array = pin(cpu_xla.from_bits(pin(slices.resize(bits, shape)), x.dtype))
    return resized


def on_tiles(fun: Callable[..., Any], mesh: Any, old: Any, new: Any) -> Callable[..., jax.Array]:
    """`fun` on each device's tiles of arrays with the specs `old`, for results with `new`."""
    return jax.shard_map(fun, mesh=mesh, in_specs=old, out_specs=new, check_vma=False)
