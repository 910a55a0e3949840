"""Replaces each reshard by its plan, and leaves a module that XLA compiles as usual."""

from __future__ import annotations

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters.mlir import module_to_bytecode
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from redist._pass import mlir, propagation
from redist._pass.mlir import Module, Op, Value
from redist._pass.planner import InexpressibleError, Planner, ReshardSpec
from redist._pass.sdy import RESHARD, Axis, Sharding, annotate, on_tiles
from redist.backends.jax import compat, program
from redist.backends.jax.bits import BitsLowering
from redist.backends.jax.platforms import lowering_for
from redist.backends.jax.program import Spec
from redist.typesys import Layout, Plan, dtypes
from redist.typesys.layout import Shape


def lower_reshards(module: Module, planner: Planner, platform: str) -> None:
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
            code = _tile_program(plan, axes, platform)
            callees[key] = _link(module, code, f"plan{len(callees)}", mesh)
        if (sliced := mlir.made_by(op.operands[0], "stablehlo.dynamic_slice")) is not None:
            _clamp_starts(sliced)
        as_bits = isinstance(lowering_for(platform, plan.dtype), BitsLowering)
        with ir.InsertionPoint(op), op.location:
            mlir.replace(op, [_run(plan, callees[key], spec, op.operands[0], as_bits)])
    propagation.conceal(module)


def _run(plan: Plan, callee: str, spec: ReshardSpec, value: Value, as_bits: bool) -> Value:
    src, dst = spec.ends

    def call(tile: Value) -> list[Value]:
        return [func.CallOp([mlir.tensor(plan.dst.tile_shape, tile)], callee, [tile]).result]

    source = (_resize(value, plan.src.padded_shape, src, as_bits), src, plan.src.tile_shape)
    target = (mlir.tensor(plan.dst.padded_shape, value), dst)
    if src.mesh == dst.mesh:
        [moved] = on_tiles(call, [source], [target], plan.src.mesh.shape)
        return _resize(moved, spec.shape, dst, as_bits)

    # A shard_map has one mesh. Tiles stacked by device lie alike on both, so they cross that way.
    def stacked(mesh: str, layout: Layout) -> Sharding:
        by_device = tuple(map(Axis, layout.mesh.shape))
        return Sharding(mesh, (by_device, *[()] * (len(spec.shape) - 1)))

    stack = mlir.tensor(_stacked(plan.dst.tile_shape, plan.dst.mesh.size), value)
    [tiles] = on_tiles(call, [source], [(stack, stacked(src.mesh, plan.src))], plan.src.mesh.shape)
    handed = (tiles, stacked(dst.mesh, plan.dst), plan.dst.tile_shape)
    [moved] = on_tiles(lambda tile: [tile], [handed], [target], plan.dst.mesh.shape)
    return _resize(moved, spec.shape, dst, as_bits)


def _clamp_starts(sliced: Op) -> None:
    """XLA merges a dynamic slice with the plan's own, and in JAX 0.10 then lets a start that is
    out of range slide further than the slice allows. This can go with that version."""
    whole, *starts = sliced.operands
    with ir.InsertionPoint(sliced), sliced.location:
        for d, start in enumerate(starts):
            if mlir.scalar(start) != 0:
                last = mlir.shape(whole)[d] - mlir.shape(sliced.result)[d]
                limit = _scalar(min(last, np.iinfo(mlir.dtype(start)).max), start)
                sliced.operands[1 + d] = stablehlo.minimum(start, limit)


def _stacked(tile: Shape, devices: int) -> Shape:
    return (devices * tile[0], *tile[1:])


def _resize(value: Value, shape: Shape, sharding: Sharding, as_bits: bool = False) -> Value:
    """Pad uneven tiles to one shape, or cut the padding off. XLA holds them padded anyway."""
    growth = [new - old for new, old in zip(shape, mlir.shape(value), strict=True)]
    if not any(growth):
        return value
    if as_bits and (dtype := mlir.dtype(value)).name.startswith(("bfloat16", "float8")):
        # XLA would widen a narrow float to pad it, and so change the bits of a NaN.
        raw = ir.IntegerType.get_unsigned(dtypes.bits(dtype))
        bits = stablehlo.BitcastConvertOp(ir.RankedTensorType.get(value.type.shape, raw), value)
        resized = _resize(annotate(bits, sharding), shape, sharding)
        return annotate(stablehlo.BitcastConvertOp(mlir.tensor(shape, value), resized), sharding)
    zeros = [0] * len(shape)
    if max(growth) > 0:
        return annotate(stablehlo.PadOp(value, _scalar(0, value), zeros, growth, zeros), sharding)
    return annotate(stablehlo.SliceOp(value, zeros, shape, [1] * len(shape)), sharding)


def _scalar(number: int, like: Value) -> Value:
    constant = stablehlo.constant(ir.DenseElementsAttr.get(np.array(number, np.int64)))
    return stablehlo.convert(mlir.tensor((), like), constant)


@program.cached
def _tile_program(plan: Plan, axes: tuple[tuple[str, int], ...], platform: str) -> bytes:
    """A module whose function `redistribute` runs `plan` on a tile, all of `axes` being manual."""

    @jax.jit
    def redistribute(tile: jax.Array) -> jax.Array:
        return program.run_tile(plan, tile, tuple(plan.src.mesh.shape), platform)

    names, sizes = zip(*axes, strict=True)
    mesh = AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(axes))
    spec = Spec(names)
    main = program.on_tiles(redistribute, mesh, spec, spec)
    # The caller's mesh and precision have no say in how a plan is written down.
    wide = (
        plan.dtype.itemsize > 4
        or max(plan.src.tile_shape + plan.dst.tile_shape, default=0) >= 2**31
    )
    with compat.no_context(), jax.enable_x64(wide):
        shape = _stacked(plan.src.tile_shape, mesh.size)
        tiles = jax.ShapeDtypeStruct(shape, plan.dtype, sharding=NamedSharding(mesh, spec))
        lowered = jax.jit(main).trace(tiles).lower(lowering_platforms=(platform,))
    return module_to_bytecode(lowered.compiler_ir())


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
