"""Lowering a move: plan it for the platform at hand, and hand the plan to the back end.

By now types have done their work, so values are taken to lie on Auto meshes, where they may go from
any sharding to any other. Only partial sums keep their types: JAX has no other word for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from redist._jax import compat, moves, shardings
from redist._jax.moves import Move
from redist.backends import jax as backend
from redist.backends.jax import staged
from redist.typesys import Layout, RedistError

Space = jax.memory.Space

_SCOPE = "redistribute"  # names the operations in profiles


def lower(platform: str, ctx: Any, *operands: Any, move: Move, devices: Any) -> Any:
    move = moves.in_one_program(move)
    if (count := ctx.module_context.axis_context.num_devices) != move.dst.mesh.size:
        raise RedistError(
            f"dst is on the mesh {dict(move.dst.mesh.shape)}, but this program is compiled for "
            f"{count} device(s); pass a NamedSharding with devices, or use jax.set_mesh"
        )
    aval = ctx.avals_in[0]
    if move.unknown:
        side = getattr(move, move.unknown)
        task = _beyond_partitioner(
            move, platform, ctx.module_context.lowering_parameters.for_export
        )
        if task and shardings.hides_axes(side.mesh):
            raise RedistError(
                f"x lies on the Auto axes {side.mesh.auto_axes}, where only the compiler can tell "
                f"how; {task}, pass src= or use Explicit axes"
            )
        # A type with no mesh says replicated, even of an argument that `in_shardings` splits.
        if not task and (shardings.hides_axes(side.mesh) or aval.sharding.mesh.empty):
            return _lower_unknown(platform, ctx, operands, move)
    if platform == "cpu":  # all kinds of memory are one, and the result's type tells its kind
        move = replace(
            move, src=move.src.update(memory_kind=None), dst=move.dst.update(memory_kind=None)
        )
    src, dst = (move.src, move.dst) if move.src.spec.unreduced else _untyped(move)
    run = jax.named_scope(_SCOPE)(functools.partial(_run(move, aval, platform), src=src, dst=dst))
    return compat.lower_fun(run, ctx, [compat.array_type(aval, src)], operands[:1])


def _untyped(move: Move) -> tuple[NamedSharding, NamedSharding]:
    def untyped(side: NamedSharding) -> NamedSharding:
        spec = shardings.Spec(*side.spec.partitions)
        return NamedSharding(shardings.all_auto(side.mesh), spec, memory_kind=side.memory_kind)

    return shardings.on_common_mesh(untyped(move.src), untyped(move.dst))


def _run(move: Move, aval: ShapedArray, platform: str) -> Callable[..., jax.Array]:
    if move.host_kind is None:
        return functools.partial(backend.run, moves.plan_for(move, aval, platform))
    space = Space.Host if shardings.in_host_memory(move.dst) else Space.Device
    on_tile = functools.partial(staged.run_tile, space=space, budget=move.budget)
    plan = moves.plan_for(move.within(None), aval, platform)
    return functools.partial(backend.run, plan, on_tile=on_tile)


def _lower_unknown(platform: str, ctx: Any, operands: Any, move: Move) -> Any:
    """Leave planning until XLA has propagated shardings, and tells what it has found."""
    avals = ctx.avals_in if move.unknown == "dst" else ctx.avals_in[:1]
    rank, (_, dst), devices = avals[0].ndim, _untyped(move), shardings.devices(move.dst.mesh)
    # Lowering only counts the devices, so any will do.
    mesh = shardings.on_devices(dst.mesh, devices or jax.devices()[: dst.mesh.size])

    def partition(_: Any, given: Any, result: Any) -> Any:
        src, dst = (
            Layout.from_jax(shardings.named(told.sharding, rank, side.mesh), told.shape)
            for told, side in ((given[0], move.src), (result, move.dst))
        )
        plan = moves.plan_on(src, dst, avals[0].dtype, move.options, platform, devices)

        @jax.named_scope(_SCOPE)
        def on_tile(tile: jax.Array, *like: jax.Array) -> jax.Array:
            # The caller's mesh is still set, and Explicit axes would leave their annotations here.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return backend.run_tile(plan, tile, mesh.axis_names)

        return mesh, on_tile, result.sharding, tuple(operand.sharding for operand in given)

    found: Any = custom_partitioning(lambda x, *like: x)
    found.def_partition(partition, sharding_rule=_rule(move, rank), decode_shardings=False)
    free = PartitionSpec.UNCONSTRAINED
    axes = [free if d in move.batch else e for d, e in enumerate(shardings.entries(dst, rank))]

    @jax.named_scope(_SCOPE)
    def run(x: jax.Array, *like: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            y = found(staged.put(x, Space.Device), *like)
            if move.unknown == "src":
                y = jax.lax.with_sharding_constraint(y, shardings.Spec(*axes))
            return staged.put(y, ctx.avals_out[0].memory_space)

    bare = [ShapedArray(a.shape, a.dtype, memory_space=a.memory_space) for a in avals]
    return compat.lower_fun(run, compat.with_devices(ctx, mesh), bare, operands[: len(avals)])


def _beyond_partitioner(move: Move, platform: str, exporting: bool) -> str | None:
    """What is asked that cannot be done from within XLA's partitioner."""
    if move.src.spec.unreduced or move.dst.spec.unreduced:
        return "to sum over unreduced axes"
    if move.host_kind and move.options.max_temp_bytes is not None and platform != "cpu":
        return "to stage host memory within max_temp_bytes"
    if exporting:
        return "to export the program"
    if shardings.devices(move.dst.mesh) is None and move.dst.mesh.size > jax.device_count():
        return "to lower for devices that are not here"
    return None


def _rule(move: Move, rank: int) -> str:
    """Shardy's rule: a sharding propagates between the dimensions that share a name."""
    tied = move.ties if move.unknown == "dst" else ()
    x = " ".join(f"out{d}" if d in move.batch and d not in tied else f"in{d}" for d in range(rank))
    like = ", " + " ".join(f"out{d}" for d in tied) if move.unknown == "dst" else ""
    return f"{x}{like} -> {' '.join(f'out{d}' for d in range(rank))}"
