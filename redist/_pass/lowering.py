"""Replaces each reshard by its plan, and leaves a module that XLA compiles as usual."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from redist._jax import shardings
from redist._pass import mlir, propagation
from redist._pass.mlir import Module, Op, Value
from redist._pass.planner import InexpressibleError, Planner, ReshardSpec
from redist._pass.sdy import RESHARD, Axis, Sharding, annotate, on_tiles
from redist.backends.jax import compat, run_tile
from redist.typesys import Layout, Plan, dtypes
from redist.typesys.layout import Shape


def lower_reshards(module: Module, planner: Planner, platforms: tuple[str, ...]) -> None:
    callees: dict[tuple[Plan, str, frozenset[str]], str] = {}
    for op in mlir.find(module, RESHARD):
        spec = ReshardSpec.of(op)
        try:
            plan = planner.plan(spec)
        except InexpressibleError:
            continue
        if not plan.steps:
            continue
        mesh = spec.ends[0].mesh
        if (key := (plan, mesh, spec.manual)) not in callees:
            axes = tuple(planner.axes(mesh).items())
            code = _tile_program(plan, axes, platforms)
            callees[key] = _link(module, code, f"plan{len(callees)}", mesh)
        if (window := mlir.made_by(op.operands[0], "stablehlo.dynamic_slice")) is not None:
            _clamp_starts(window)
        with ir.InsertionPoint(op), op.location:
            mlir.replace(op, [_run(plan, callees[key], spec, op.operands[0])])
    propagation.conceal(module)


def _run(plan: Plan, callee: str, spec: ReshardSpec, value: Value) -> Value:
    src, dst = spec.ends

    def call(tile: Value) -> list[Value]:
        result = mlir.tensor(plan.dst.tile_shape, tile)
        target = {"callee": ir.FlatSymbolRefAttr.get(callee)}
        return [mlir.create("func.call", [tile], [result], target).result]

    source = (_resize(value, _padded(plan.src), src), src, plan.src.tile_shape)
    target = (mlir.tensor(_padded(plan.dst), value), dst)
    if src.mesh == dst.mesh:
        [moved] = on_tiles(call, [source], [target], plan.src.mesh.shape)
        return _resize(moved, spec.shape, dst)

    # A shard_map has one mesh. Tiles stacked by device lie alike on both, so they cross that way.
    def stacked(mesh: str, layout: Layout) -> Sharding:
        by_device = tuple(map(Axis, layout.mesh.shape))
        return Sharding(mesh, (by_device, *[()] * (len(spec.shape) - 1)))

    stack = mlir.tensor(_stacked(plan.dst.tile_shape, plan.dst.mesh.size), value)
    [tiles] = on_tiles(call, [source], [(stack, stacked(src.mesh, plan.src))], plan.src.mesh.shape)
    handed = (tiles, stacked(dst.mesh, plan.dst), plan.dst.tile_shape)
    [moved] = on_tiles(lambda tile: [tile], [handed], [target], plan.dst.mesh.shape)
    return _resize(moved, spec.shape, dst)


def _clamp_starts(window: Op) -> None:
    """XLA merges a dynamic slice with the plan's own, and in JAX 0.10 then lets a start that is
    out of range slide further than the slice allows. This can go with that version."""
    whole, *starts = window.operands
    with ir.InsertionPoint(window), window.location:
        for d, start in enumerate(starts):
            if mlir.scalar(start) != 0:
                last = mlir.shape(whole)[d] - mlir.shape(window.result)[d]
                limit = _scalar(min(last, np.iinfo(mlir.dtype(start)).max), start)
                clamped = mlir.create("stablehlo.minimum", [start, limit], [start.type])
                window.operands[1 + d] = clamped.result


def _padded(layout: Layout) -> Shape:
    return tuple(partition.parts * partition.longest for partition in layout.partitions)


def _stacked(tile: Shape, devices: int) -> Shape:
    return (devices * tile[0], *tile[1:])


def _resize(value: Value, shape: Shape, sharding: Sharding) -> Value:
    """Pad uneven tiles to one shape, or cut the padding off. XLA holds them padded anyway."""
    growth = [new - old for new, old in zip(shape, mlir.shape(value), strict=True)]
    if not any(growth):
        return value
    if (dtype := mlir.dtype(value)).name.startswith(("bfloat16", "float8")):
        # XLA would widen a narrow float to pad it, and so change the bits of a NaN.
        bits = _bitcast(value, ir.IntegerType.get_unsigned(dtypes.bits(dtype)), sharding)
        return _bitcast(_resize(bits, shape, sharding), value.type.element_type, sharding)
    zeros, result = [0] * len(shape), [mlir.tensor(shape, value)]
    if max(growth) > 0:
        filler = _scalar(0, value)
        sizes = _arrays(edge_padding_low=zeros, edge_padding_high=growth, interior_padding=zeros)
        return annotate(mlir.create("stablehlo.pad", [value, filler], result, sizes), sharding)
    sizes = _arrays(start_indices=zeros, limit_indices=shape, strides=[1] * len(shape))
    return annotate(mlir.create("stablehlo.slice", [value], result, sizes), sharding)


def _bitcast(value: Value, element: ir.Type, sharding: Sharding) -> Value:
    result = ir.RankedTensorType.get(list(mlir.shape(value)), element)
    return annotate(mlir.create("stablehlo.bitcast_convert", [value], [result]), sharding)


def _arrays(**lists: Sequence[int]) -> dict[str, object]:
    return {name: ir.DenseI64ArrayAttr.get(list(values)) for name, values in lists.items()}


def _scalar(number: int, like: Value) -> Value:
    dense = ir.Attribute.parse(f"dense<{number}> : tensor<i64>")
    constant = mlir.create("stablehlo.constant", [], [dense.type], {"value": dense})
    return mlir.create("stablehlo.convert", constant.results, [mlir.tensor((), like)]).result


@functools.lru_cache(maxsize=256)
def _tile_program(
    plan: Plan, axes: tuple[tuple[str, int], ...], platforms: tuple[str, ...]
) -> bytes:
    """A module whose function `redistribute` runs `plan` on a tile, all of `axes` being manual."""

    @jax.jit
    def redistribute(tile: jax.Array) -> jax.Array:
        return run_tile(plan, tile, tuple(plan.src.mesh.shape))

    names, sizes = zip(*axes, strict=True)
    mesh = AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(axes))
    spec = shardings.Spec(names)
    main = jax.shard_map(redistribute, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    # The caller's mesh and precision have no say in how a plan is written down.
    with compat.no_context(), jax.enable_x64(plan.dtype.itemsize > 4):
        shape = _stacked(plan.src.tile_shape, mesh.size)
        tiles = jax.ShapeDtypeStruct(shape, plan.dtype, sharding=NamedSharding(mesh, spec))
        lowered = jax.jit(main).trace(tiles).lower(lowering_platforms=platforms)
    return mlir.bytecode(lowered.compiler_ir())


def _link(module: Module, code: bytes, prefix: str, mesh: str) -> str:
    """Add the functions of a tile program to `module`, and return the name of `redistribute`."""
    library = ir.Module.parse(code)
    functions = [f for f in mlir.find(library, "func.func") if mlir.symbol(f) != "main"]
    renamed = {mlir.symbol(op): mesh for op in mlir.meshes(library)}
    renamed |= {
        mlir.symbol(function): f"{prefix}.{mlir.symbol(function)}" for function in functions
    }
    for function in functions:
        for old, new in renamed.items():
            ir.SymbolTable.replace_all_symbol_uses(old, new, function)
        ir.SymbolTable.set_symbol_name(function, renamed[mlir.symbol(function)])
        module.body.append(function)
    return f"{prefix}.redistribute"
