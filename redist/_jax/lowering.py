"""Lowering a move: plan it for the platform at hand, and hand the plan to the back end.

By now types have done their work, so values are taken to lie on Auto meshes, where they may go from
any sharding to any other. Only partial sums keep their types: JAX has no other word for them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters.mlir import ir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from redist._jax import planners, shardings
from redist._jax.request import Request, cache_key, plan_on
from redist.backends.jax import compat, conversion, cpu_direct, halos, host_offload, program, swaps
from redist.backends.jax.program import Spec
from redist.synthesis import fitting
from redist.typesys import Layout, RedistError

Space = jax.memory.Space

SCOPE = "redistribute"  # names the operations in profiles


def lower(platform: str, ctx: Any, *operands: Any, request: Request, devices: Any) -> Any:
    request = request.in_one_program()
    check_devices(ctx, request.dst.mesh)
    aval, exporting = ctx.avals_in[0], ctx.module_context.lowering_parameters.for_export
    request.check_direct(aval, platform, shardings.devices(request.dst.mesh), exporting)
    if request.unknown and asks(request, aval, platform, exporting):
        return _lower_unknown(platform, ctx, operands, request)
    if not host_offload.has_device_memory(platform):  # the result's type still tells its kind
        request = replace(
            request,
            src=request.src.update(memory_kind=None),
            dst=request.dst.update(memory_kind=None),
        )
    sides = request.src, request.dst
    src, dst = map(program.without_reduced, sides) if request.has_sums else _untyped(request)
    apart = _may_branch(src.mesh)
    move = _run(request, aval, platform, apart, exporting)
    run = jax.named_scope(SCOPE)(functools.partial(move, src=src, dst=dst, platform=platform))
    with swaps.for_permutes(apart):
        return compat.lower_fun(run, ctx, [compat.array_type(aval, src)], operands[:1])


def check_devices(ctx: Any, mesh: shardings.AnyMesh) -> None:
    axes = ctx.module_context.axis_context
    count = axes.mesh.size if mesh.manual_axes else axes.num_devices
    if count != mesh.size:
        raise RedistError(
            f"dst is on the mesh {dict(mesh.shape)}, but this program is compiled for "
            f"{count} device(s); pass a NamedSharding with devices, or use jax.set_mesh"
        )
    if planners.shared(shardings.devices(mesh)):
        planners.join(False)  # as another release may lower even a given plan otherwise


def asks(request: Request, aval: ShapedArray, platform: str, exporting: bool) -> bool:
    """Whether XLA's partitioner is to tell the unknown side. If it must but cannot, that raises."""
    side = request.src if request.unknown == "src" else request.dst
    task = _beyond_partitioner(request, aval, platform, exporting)
    if task and shardings.hides_axes(side.mesh):
        raise RedistError(
            f"x lies on the Auto axes {side.mesh.auto_axes}, where only the compiler can tell "
            f"how; {task}, pass src= or use Explicit axes"
        )
    # A type with no mesh says replicated, even of an argument that `in_shardings` splits.
    if task or not (shardings.hides_axes(side.mesh) or aval.sharding.mesh.empty):
        return False
    if platform == "tpu":  # libtpu has no `custom_partitioning`
        raise RedistError(
            f"only the compiler can tell how x, of type {aval}, lies on the mesh "
            f"{dict(side.mesh.shape)}, and a TPU's cannot be asked; pass src=, or give x "
            "a type with Explicit axes"
        )
    return True


def _may_branch(mesh: Any) -> bool:
    """Whether only some devices may come here. The callers of a function are not yet known."""
    axes = {axis for axis in mesh.manual_axes if mesh.shape[axis] > 1}
    around: Any = ir.InsertionPoint.current.block.owner.operation
    while around.name == "sdy.manual_computation":
        axes = {axis for axis in axes if f'"{axis}"' not in str(around.attributes["manual_axes"])}
        around = around.parent
    return bool(axes)


def untyped(side: NamedSharding) -> NamedSharding:
    spec = Spec(*side.spec.partitions)
    return NamedSharding(shardings.all_auto(side.mesh), spec, memory_kind=side.memory_kind)


def _untyped(request: Request) -> tuple[NamedSharding, ...]:
    return shardings.on_common_mesh(untyped(request.src), untyped(request.dst))


def _run(
    request: Request, aval: ShapedArray, platform: str, apart: bool, exporting: bool
) -> Callable[..., jax.Array]:
    if request.halos:
        move = request.halo_move(aval, platform, branch=apart)
        return functools.partial(program.run, move, on_tile=halos.run_tile)
    dtype = request.result(aval).dtype
    plan, buffers = request.program_plan(aval, platform)
    if request.host_kind is None:
        by_chunk = request.converts_by_chunk(aval)
        on_tile = functools.partial(program.run_converting, dtype=dtype, by_chunk=by_chunk)
    else:
        space = Space.Host if host_offload.in_host_memory(request.dst) else Space.Device
        on_tile = functools.partial(host_offload.run_tile, space=space, dtype=dtype)
    barriers = exporting and platform == "gpu"
    plan = fitting.in_a_program(plan, buffers, request.budget, branch=apart, barriers=barriers)
    return functools.partial(program.run, plan, on_tile=on_tile)


def _lower_unknown(platform: str, ctx: Any, operands: Any, request: Request) -> Any:
    """Leave planning until XLA has propagated shardings, and tells what it has found."""
    avals = ctx.avals_in if request.unknown == "dst" else ctx.avals_in[:1]
    rank, (_, dst), devices = avals[0].ndim, _untyped(request), shardings.devices(request.dst.mesh)
    mesh = counted(dst.mesh, devices)
    callbacks = compat.Callbacks(ctx.module_context.host_callbacks) if request.direct else None
    dtype = request.result(avals[0]).dtype

    def planned(given: Sequence[Any], made: Sequence[Any]) -> Callable[..., jax.Array]:
        src, dst = (
            Layout.from_jax(shardings.named(told, rank, side.mesh), avals[0].shape)
            for told, side in ((given[0], request.src), (made[0], request.dst))
        )
        plan = plan_on(src, dst, request.sent(avals[0]).dtype, request.options, platform, devices)
        return lambda tile, *like: program.run_converting(
            plan, tile, mesh.axis_names, platform, callbacks, dtype=dtype
        )

    keyed = partitioned(
        lambda x, *like: conversion.convert(x, dtype),
        _rule(request, rank),
        mesh,
        cache_key(request.options, devices),
        planned,
    )
    free = PartitionSpec.UNCONSTRAINED
    axes = [free if d in request.batch else e for d, e in enumerate(shardings.entries(dst, rank))]

    @jax.named_scope(SCOPE)
    def run(x: jax.Array, *like: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            x = host_offload.put(x, Space.Device)
            with cpu_direct.around_partitioner() if request.direct else contextlib.nullcontext():
                y = keyed(x, *like)
            if request.unknown == "src":
                y = jax.lax.with_sharding_constraint(y, Spec(*axes))
            return host_offload.put(y, ctx.avals_out[0].memory_space)

    bare = [ShapedArray(a.shape, a.dtype, memory_space=a.memory_space) for a in avals]
    return compat.lower_fun(run, compat.with_devices(ctx, mesh), bare, operands[: len(avals)])


def counted(mesh: shardings.AnyMesh, devices: Sequence[Any] | None) -> Mesh:
    """Lowering only counts the devices, so if they are not known, any will do."""
    return shardings.on_devices(mesh, devices or jax.devices()[: mesh.size])


def partitioned(
    types: Callable[..., Any], rule: str, mesh: Mesh, key: str, planned: Callable[..., Any]
) -> Any:
    """A function with results like those of `types`. Once XLA has found the shardings of its
    operands and its results, `planned` makes of those what runs on the tiles."""

    def spread(told: Any) -> Any:
        """XLA broadcasts what one device has alone, such as a callback's result."""
        return NamedSharding(mesh, Spec()) if told.sharding.is_fully_replicated else told.sharding

    def partition(_: Any, operands: Any, results: Any) -> Any:
        given, made = jax.tree.map(spread, (tuple(operands), results))
        run = jax.named_scope(SCOPE)(planned(given, jax.tree.leaves(made)))

        def on_tiles(*tiles: jax.Array) -> Any:
            # The caller's mesh is still set, and Explicit axes would leave their annotations here.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return run(*tiles)

        return mesh, on_tiles, made, given

    found: Any = custom_partitioning(types)
    found.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    return set_xla_metadata(redist_key=key)(found)


def _beyond_partitioner(
    request: Request, aval: ShapedArray, platform: str, exporting: bool
) -> str | None:
    """What is asked that cannot be done from within XLA's partitioner."""
    if request.has_sums:
        return "to sum over unreduced axes" if request.src.spec.unreduced else "to make addends"
    offloads = request.host_kind and host_offload.has_device_memory(platform)
    if offloads and request.options.max_temp_bytes is not None:
        return "to offload to or from host memory within max_temp_bytes"
    if request.converts_by_chunk(aval):
        return "to convert within max_temp_bytes"
    if request.dst.mesh.manual_axes:
        return "inside a shard_map"
    if exporting:
        return "to export the program"
    if shardings.devices(request.dst.mesh) is None and request.dst.mesh.size > jax.device_count():
        return "to lower for devices that are not here"
    return None


def _rule(request: Request, rank: int) -> str:
    """Shardy's rule: a sharding propagates between the dimensions that share a name."""
    tied = request.ties if request.unknown == "dst" else ()
    x = " ".join(
        f"out{d}" if d in request.batch and d not in tied else f"in{d}" for d in range(rank)
    )
    like = ", " + " ".join(f"out{d}" for d in tied) if request.unknown == "dst" else ""
    return f"{x}{like} -> {' '.join(f'out{d}' for d in range(rank))}"
