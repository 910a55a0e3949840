"""Lowering a move: plan it for the platform at hand, and hand the plan to the back end.

By now types have done their work, so values are taken as lying on Auto meshes, where they may go
from any sharding to any other. Only partial sums keep their types, as JAX has no other word for them.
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
from redist.typesys import RedistError

Space = jax.memory.Space


def lower(platform: str, ctx: Any, *operands: Any, move: Move, devices: Any) -> Any:
    move = moves.in_one_program(move)
    if move.unknown and shardings.hides_axes(getattr(move, move.unknown).mesh):
        return _lower_unknown(platform, ctx, operands, move)
    aval, src, dst = ctx.avals_in[0], move.src, move.dst
    if not (src.spec.unreduced or dst.spec.unreduced):
        src, dst = _untyped(src), _untyped(dst)
    run = _run(move, aval, platform)
    return compat.lower_fun(
        lambda x: run(x, src, dst), ctx, [compat.array_type(aval, src)], operands[:1]
    )


def _untyped(sharding: NamedSharding) -> NamedSharding:
    spec = shardings.Spec(*sharding.spec.partitions)
    return NamedSharding(shardings.all_auto(sharding.mesh), spec, memory_kind=sharding.memory_kind)


def _run(move: Move, aval: ShapedArray, platform: str) -> Callable[..., jax.Array]:
    if move.host_kind is None:
        return functools.partial(backend.run, moves.plan_for(move, aval, platform))
    # Staging has chunks of its own, which must hold a part of either tile as well.
    unbounded = replace(move, options=replace(move.options, max_temp_bytes=None))
    space = Space.Host if shardings.in_host_memory(move.dst) else Space.Device
    on_tile = functools.partial(staged.run_tile, space=space, budget=move.options.max_temp_bytes)
    return functools.partial(
        backend.run, moves.plan_for(unbounded, aval, platform), on_tile=on_tile
    )


def _lower_unknown(platform: str, ctx: Any, operands: Any, move: Move) -> Any:
    """Leave planning until XLA has propagated shardings, and tells what it has found."""
    if move.src.spec.unreduced or move.dst.spec.unreduced:
        raise RedistError("partial sums on a mesh that also has Auto axes need src= inside jit")
    if move.host_kind and move.options.max_temp_bytes is not None and platform != "cpu":
        raise RedistError(
            "to stage host memory within max_temp_bytes inside jit, on Auto axes, pass src="
        )
    mesh = move.dst.mesh
    if (order := shardings.devices(mesh) or tuple(jax.devices()[: mesh.size])) and len(
        order
    ) < mesh.size:
        raise RedistError(
            f"x lies on Auto axes of an abstract mesh {dict(mesh.shape)}, where only a compiler "
            "could tell how; pass src=, or use Explicit axes"
        )
    mesh = shardings.on_devices(shardings.all_auto(mesh), order)  # lowering only counts them
    avals = ctx.avals_in if move.unknown == "dst" else ctx.avals_in[:1]
    rank = avals[0].ndim

    def partition(_: Any, given: Any, result: Any) -> Any:
        src, dst = (shardings.named(s.sharding, rank, mesh) for s in (given[0], result))
        if shardings.devices(move.dst.mesh) is None:
            src, dst = (shardings.on_mesh(side, side.mesh.abstract_mesh) for side in (src, dst))
        plan = moves.plan_for(Move(src, dst, move.options), avals[0], platform)

        def on_tile(tile: jax.Array, *like: jax.Array) -> jax.Array:
            return backend.run_tile(plan, tile, mesh.axis_names)

        return mesh, on_tile, result.sharding, tuple(operand.sharding for operand in given)

    found: Any = custom_partitioning(lambda x, *like: x)
    found.def_partition(partition, sharding_rule=_rule(move, rank), decode_shardings=False)
    free = PartitionSpec.UNCONSTRAINED
    axes = [free if d in move.batch else e for d, e in enumerate(shardings.entries(move.dst, rank))]

    def fun(x: jax.Array, *like: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            y = found(jax.device_put(x, Space.Device), *like)
            if move.unknown == "src":
                y = jax.lax.with_sharding_constraint(y, shardings.Spec(*axes))
            return jax.device_put(y, ctx.avals_out[0].memory_space)  # type: ignore[no-any-return]

    bare = [ShapedArray(aval.shape, aval.dtype) for aval in avals]
    return compat.lower_fun(fun, compat.with_devices(ctx, mesh), bare, operands[: len(avals)])


def _rule(move: Move, rank: int) -> str:
    """Shardy's rule: a sharding propagates between the dimensions that share a name."""
    tied = move.ties if move.unknown == "dst" else ()
    x = " ".join(f"out{d}" if d in move.batch and d not in tied else f"in{d}" for d in range(rank))
    like = ", " + " ".join(f"out{d}" for d in tied) if move.unknown == "dst" else ""
    return f"{x}{like} -> {' '.join(f'out{d}' for d in range(rank))}"
