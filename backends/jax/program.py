"""A plan as a JAX program: on one device's tile, on a stack of tiles, or on a global array."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from redist.backends.jax import compat, conversion, cpu_direct, in_place, slices
from redist.backends.jax.compilers import cpu, platforms
from redist.backends.jax.compilers.plain import Lowering
from redist.backends.jax.devices import Devices
from redist.backends.jax.exchange import exchange
from redist.backends.jax.halos import HaloMove
from redist.backends.jax.slices import Start, Tile, View
from redist.typesys import Layout, Plan, RedistError, Schedule, chunks
from redist.typesys.chunks import Chunks
from redist.typesys.dtypes import DType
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


def run_tile(
    plan: Plan,
    tile: jax.Array,
    axis_names: Sequence[str],
    platform: str,
    callbacks: compat.Callbacks | None = None,
) -> jax.Array:
    """This device's target tile from its source tile, both padded to their `tile_shape`.

    `axis_names` are all axes of the `shard_map`, whose devices are those of the source's mesh, in
    its order. The target's mesh may have the same devices in any shape and order. Code that is
    lowered apart from its program brings that program's `callbacks`.
    """
    if set(plan.src.mesh.order) != set(plan.dst.mesh.order):
        raise RedistError(f"one program cannot lead from {plan.src.mesh} to {plan.dst.mesh}")
    if plan.dst.tile_size == 0:
        return jnp.zeros(plan.dst.tile_shape, tile.dtype)
    if not plan.steps:
        return tile
    devices, schedule = Devices.of(plan.src.mesh, axis_names), plan.schedule
    if schedule.host_copy:
        return cpu_direct.run_tile(plan, tile, devices, callbacks)
    lowering = platforms.lowering_for(platform, plan.dtype)
    if schedule.in_place:

        def on_chunk(steps: Steps, chunk: jax.Array) -> jax.Array:
            return run_steps(steps, Schedule(), chunk, devices, lowering)

        with jax.enable_x64() if tile.size >= 2**31 else contextlib.nullcontext():  # for offsets
            return in_place.run_tile(plan, tile, devices, lowering, on_chunk)
    if platform == "cpu" and (packed := chunks.as_bytes(plan.steps, schedule)):
        steps = packed[0]
        of_bytes = Plan(steps[0].before, steps[-1].after, steps[0].dtype, *packed)
        moved = run_tile(of_bytes, cpu.packed(tile), axis_names, platform)
        return cpu.unpacked(moved, tile.dtype)
    if chunks.lone_exchange(plan.steps):
        moved = exchange(plan.steps[0], tile, devices, lowering, schedule.chunk, schedule.recast)
    elif schedule.chunk is None:
        moved = run_steps(plan.steps, schedule, lowering.encode(tile), devices, lowering)
    else:
        return _in_chunks(plan, tile, devices, platform, plan.dtype)
    return lowering.decode(moved, tile.dtype)


def run_converting(
    plan: Plan,
    tile: jax.Array,
    axis_names: Sequence[str],
    platform: str,
    callbacks: compat.Callbacks | None = None,
    *,
    dtype: DType,
    by_chunk: bool = False,
) -> jax.Array:
    """Like `run_tile`, from a tile of any dtype to one of `dtype`. It travels as the plan's."""
    steps, schedule = plan.steps, plan.schedule
    if by_chunk and schedule.chunk and not (platform == "cpu" and chunks.as_bytes(steps, schedule)):
        return _in_chunks(plan, tile, Devices.of(plan.src.mesh, axis_names), platform, dtype)
    moved = run_tile(plan, conversion.convert(tile, plan.dtype), axis_names, platform, callbacks)
    return conversion.convert(moved, dtype)


def _in_chunks(
    plan: Plan, tile: jax.Array, devices: Devices, platform: str, dtype: DType
) -> jax.Array:
    lowering, like = platforms.lowering_for(platform, dtype), conversion.convert(tile, dtype)
    blank = functools.partial(lowering.blank, like=like, recast=plan.schedule.recast)

    def form(own: Lowering, x: jax.Array, smallest: Shape) -> Tile:
        return own.tile(x, smallest)

    return lowering.decode(run_chunks(plan, tile, devices, platform, dtype, form, blank), dtype)


def run_steps(
    steps: Steps, schedule: Schedule, tile: jax.Array, devices: Devices, lowering: Lowering
) -> jax.Array:
    for step in steps:
        if step.kind == "exchange":
            chunk = chunks.message_chunk(step, schedule, steps)
            tile = exchange(step, tile, devices, lowering, chunk)
        else:
            tile = getattr(lowering, step.kind)(step, tile, devices)
    return tile


def run_chunks(
    plan: Plan,
    tile: jax.Array,
    devices: Devices,
    platform: str,
    dtype: DType,
    form: Callable[[Lowering, jax.Array, Shape], Tile],
    blank: Callable[[Shape], jax.Array],
) -> jax.Array:
    """All steps on one chunk after another, with both tiles in `form`, for one of `dtype`."""
    lowering = platforms.lowering_for(platform, plan.dtype)
    each = Chunks.of(plan.steps, plan.schedule.chunk)
    old, new = (lowering.view(each, end.tile_shape) for end in (plan.src, plan.dst))

    def as_sent(x: jax.Array, view: View, held: DType) -> Tile:
        own = form(platforms.lowering_for(platform, held), x, view.shape(each.chunk))
        return conversion.sent_as(own, held, plan.dtype, platform)

    source = as_sent(tile.reshape(old.shape()), old, tile.dtype)
    target = as_sent(blank(new.shape()), new, dtype)
    return fill(plan, source, target, old, new, devices, lowering).finished(plan.dst.tile_shape)


def fill(
    plan: Plan,
    source: Tile,
    target: Tile,
    old: View,
    new: View,
    devices: Devices,
    lowering: Lowering,
) -> Tile:
    """`target` with every chunk, which the views take from and give to the two tiles."""

    def move(extent: Shape, start: Start, source: Tile, target: Tile) -> Tile:
        start = lowering.offsets(start, plan.dtype, devices)
        part = lowering.pinned(old.read(source, start, extent))
        moved = run_steps(chunks.shrink(plan.steps, extent), Schedule(), part, devices, lowering)
        return new.write(target, start, extent, lowering.pinned(moved))

    for sweep in reversed(old.chunks.sweeps()):
        target = slices.fill(source, target, sweep, functools.partial(move, sweep.extent))
    return target


def line(order: Sequence[Any]) -> NamedSharding:
    """That of a *stack*: the tiles of these devices, end to end in the first dimension."""
    return NamedSharding(Mesh(np.array(order, dtype=object), ("devices",)), Spec("devices"))


def run_stack(plan: Plan, stack: jax.Array, where: NamedSharding) -> jax.Array:
    """The stack of target tiles from that of the source's. Unlike an array, it holds any tiles."""
    platform = compat.device_order(where)[0].platform

    def move(tile: jax.Array) -> jax.Array:
        tile = tile.reshape(plan.src.tile_shape)
        return jnp.atleast_1d(run_tile(plan, tile, ["devices"], platform))

    return on_tiles(move, where.mesh, where.spec, where.spec)(stack)


def run(
    plan: Plan | HaloMove,
    x: jax.Array,
    src: NamedSharding,
    dst: NamedSharding,
    platform: str,
    on_tile: Callable[..., jax.Array] = run_tile,
) -> jax.Array:
    """`x`, which lies as `src`, laid out as `dst`. Both have the devices in the source's order.

    Each side is padded to whole tiles of its own, which XLA does without a collective.
    """
    move = functools.partial(on_tile, plan, axis_names=open_axes(src.mesh), platform=platform)
    resize = functools.partial(_resize, platform)
    with jax.sharding.use_abstract_mesh(src.mesh.abstract_mesh):
        x = resize(x, plan.src.padded_shape, src)
        if src.mesh.abstract_mesh == dst.mesh.abstract_mesh:
            return resize(on_tiles(move, src.mesh, src.spec, dst.spec)(x), plan.dst.shape, dst)
        # A shard_map has one mesh, but a stack of tiles lies the same way on any shape of mesh.
        stack = on_tiles(lambda t: move(t)[None], src.mesh, src.spec, Spec(src.mesh.axis_names))(x)
    with jax.sharding.use_abstract_mesh(dst.mesh.abstract_mesh):
        stacked = dst.mesh, Spec(dst.mesh.axis_names)
        stack = jax.device_put(stack, NamedSharding(*stacked))  # changes its type alone
        return resize(on_tiles(lambda one: one[0], *stacked, dst.spec)(stack), plan.dst.shape, dst)


def spec_on(mesh: Any, side: NamedSharding, rank: int) -> Any:
    """How a `shard_map` on `mesh` takes the tiles of `side`: on another mesh, as a stack."""
    return side.spec if side.mesh == mesh else Spec(*[mesh.axis_names][:rank])


def entering(x: jax.Array, side: NamedSharding, mesh: Any, platform: str) -> jax.Array:
    """`x`, which lies as `side`, in whole tiles that lie as `spec_on` says."""
    with jax.sharding.use_abstract_mesh(side.mesh.abstract_mesh):
        x = _resize(platform, x, Layout.from_jax(side, x.shape).padded_shape, side)
        if side.mesh == mesh:
            return x
        x = on_tiles(lambda t: t, side.mesh, side.spec, Spec(*[side.mesh.axis_names][: x.ndim]))(x)
    return _retyped(x, mesh)


def leaving(y: jax.Array, shape: Shape, side: NamedSharding, mesh: Any, platform: str) -> jax.Array:
    """The opposite, for an array of `shape`."""
    with jax.sharding.use_abstract_mesh(side.mesh.abstract_mesh):
        if side.mesh != mesh:
            stacked = Spec(*[side.mesh.axis_names][: y.ndim])
            y = on_tiles(lambda t: t, side.mesh, stacked, side.spec)(_retyped(y, side.mesh))
        return _resize(platform, y, shape, side)


def _retyped(stack: jax.Array, mesh: Any) -> jax.Array:
    with jax.sharding.use_abstract_mesh(mesh):
        same: jax.Array = jax.device_put(
            stack, NamedSharding(mesh, Spec(*[mesh.axis_names][: stack.ndim]))
        )
    return same


def _resize(platform: str, x: jax.Array, shape: Shape, side: NamedSharding) -> jax.Array:
    """Pad or crop `x`, which lies as `side` before and after."""
    if x.shape == shape:
        return x
    lowering = platforms.lowering_for(platform, x.dtype)
    pin = functools.partial(jax.lax.with_sharding_constraint, shardings=side.spec)
    bits = pin(x) if side.spec.unreduced else pin(lowering.encode(pin(x)))  # sums have no bitcast
    resized: jax.Array = pin(lowering.decode(pin(slices.resize(bits, shape)), x.dtype))
    return resized


def on_tiles(fun: Callable[..., Any], mesh: Any, old: Any, new: Any) -> Callable[..., jax.Array]:
    """`fun` on each device's tiles of arrays with the specs `old`, for results with `new`."""
    axes = frozenset(open_axes(mesh))
    return jax.shard_map(
        fun, mesh=mesh, in_specs=old, out_specs=new, axis_names=axes, check_vma=False
    )


def without_reduced(side: NamedSharding) -> NamedSharding:
    """A reduced axis only tells how gradients lie, and `shard_map` fails on it beside sums."""
    return side.update(spec=side.spec.update(reduced=frozenset()))


def open_axes(mesh: Any) -> tuple[str, ...]:
    """Those that no `shard_map` around the call has taken."""
    return tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
