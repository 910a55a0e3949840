"""Runs code on a module's tiles: has JAX lower a function of them, and calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters.mlir import module_to_bytecode
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from redist._pass.planner import Planner
from redist._xla import locations, mlir
from redist._xla.mlir import Module, Value
from redist._xla.sdy import Axis, Sharding, annotate, on_tiles, resize
from redist.backends.jax import compat, program, swaps
from redist.backends.jax.compilers.bits import BitsLowering
from redist.backends.jax.compilers.platforms import lowering_for
from redist.typesys import dtypes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape


class Kernel(NamedTuple):
    """`function(*parameters, platform, *tiles)` gives one device's tile of each result."""

    function: Callable[..., Any]
    parameters: tuple[Hashable, ...]


class Linker:
    def __init__(self, module: Module, planner: Planner, platform: str) -> None:
        # JAX resolves "gpu" only where there is one, and kernels are the same for every make.
        self._platform = "cuda" if platform == "gpu" else platform
        self._module, self.planner = module, planner
        self._linked: dict[Hashable, Any] = {}

    def on_tiles(
        self,
        compute: Kernel | Callable[..., Sequence[Value]],
        operands: Sequence[Value],
        results: Sequence[Value],
        shardings: Sequence[Sharding],
    ) -> list[Value]:
        """What a `shard_map` computes in the place of `results`. `shardings` are for both lists.

        JAX cannot write it, because a `NamedSharding` cannot hold Shardy's sub-axes.
        """
        values, count = [*operands, *results], len(operands)
        mesh = next(each.mesh for each in shardings if not each.replicated)
        shardings = [each._replace(mesh=mesh) if each.replicated else each for each in shardings]
        layouts = list(map(self.planner.layout, values, shardings))
        padded, made = [layout.padded_shape for layout in layouts], shardings[count:]
        given = map(self._resize, operands, padded, shardings)
        sources = list(zip(given, shardings, (each.tile_shape for each in layouts), strict=False))
        targets = list(zip(map(mlir.tensor, padded[count:], results), made, strict=True))
        if isinstance(compute, Kernel):
            wide = any(size >= 2**31 for shape in padded for size in shape)
            compute = functools.partial(self.call, compute, mesh, wide)
        old, new, tile = layouts[0].mesh, layouts[-1].mesh, layouts[-1].tile_shape
        if made[0].mesh != mesh:  # a shard_map has one, but a stack of tiles lies alike on both
            stack = mlir.tensor((new.size * tile[0], *tile[1:]), results[0])
            stacks = [(stack, stacked(mesh, old.shape, len(tile)))]
            [tiles] = on_tiles(compute, sources, stacks, old.shape)
            sources = [(tiles, stacked(made[0].mesh, new.shape, len(tile)), tile)]
            compute = lambda tile: [tile]  # noqa: E731
        tiled = on_tiles(compute, sources, targets, new.shape)
        return list(map(self._resize, tiled, map(mlir.shape, results), made))

    def call(self, kernel: Kernel, mesh: str, wide: bool, *tiles: Value) -> list[Value]:
        """The kernel's tiles, inside a `shard_map`. `wide` asks for 64-bit offsets."""
        types = tuple((mlir.shape(tile), mlir.dtype(tile)) for tile in tiles)
        in_step = locations.in_step(mlir.owner(tiles[0]))
        # XLA would give a shared function the line of its first call.
        if (key := (kernel, types, mesh, in_step, ir.Location.current)) not in self._linked:
            axes = tuple(self.planner.axes(mesh).items())
            code = _lowered(kernel, types, axes, self._platform, wide, in_step)
            self._linked[key] = self._link(code, f"plan{len(self._linked)}", mesh)
        callee = self._linked[key]
        return list(func.CallOp(list(callee.type.results), mlir.symbol(callee), tiles).results)

    def widens(self, dtype: DType) -> bool:
        """Whether XLA would, to send or to pad it, and so change the bits of a NaN."""
        as_bits = isinstance(lowering_for(self._platform, dtype), BitsLowering)
        return as_bits and dtype.name.startswith(("bfloat16", "float8"))

    def _resize(self, value: Value, shape: Shape, sharding: Sharding) -> Value:
        dtype = mlir.dtype(value)
        if shape == mlir.shape(value) or not self.widens(dtype):
            return resize(value, shape, sharding)
        raw = ir.IntegerType.get_unsigned(dtypes.bits(dtype))
        bits = stablehlo.BitcastConvertOp(ir.RankedTensorType.get(value.type.shape, raw), value)
        resized = resize(annotate(bits, sharding), shape, sharding)
        return annotate(stablehlo.BitcastConvertOp(mlir.tensor(shape, value), resized), sharding)

    def _link(self, code: bytes, prefix: str, mesh: str) -> Any:
        """Add the functions of a lowered kernel to the module, and return its own."""
        library = ir.Module.parse(code)
        functions = [f for f in mlir.find(library, "func.func") if mlir.symbol(f) != "main"]
        renamed = {mlir.symbol(op): mesh for op in mlir.meshes(library)}
        renamed |= {mlir.symbol(f): f"{prefix}.{mlir.symbol(f)}" for f in functions}
        for function in functions:
            for old, new in renamed.items():
                ir.SymbolTable.replace_all_symbol_uses(old, new, function)
            ir.SymbolTable.set_symbol_name(function, renamed[mlir.symbol(function)])
            self._module.body.append(function)
        return ir.SymbolTable(self._module.operation)[f"{prefix}.redistribute"]


def stacked(mesh: str, axes: Iterable[str], rank: int) -> Sharding:
    """That of every device's tile, end to end."""
    return Sharding(mesh, (tuple(map(Axis, axes)), *[()] * (rank - 1)))


@program.cached
def _lowered(
    kernel: Kernel,
    types: Sequence[tuple[Shape, DType]],
    axes: Sequence[tuple[str, int]],
    platform: str,
    wide: bool,
    in_step: bool,
) -> bytes:
    """A module whose function `redistribute` is the kernel, all of `axes` being manual."""

    @jax.jit
    def redistribute(*tiles: jax.Array) -> Any:
        return kernel.function(*kernel.parameters, platform, *tiles)

    names, sizes = zip(*axes, strict=True)
    mesh = AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(axes))
    whole: Any = NamedSharding(mesh, program.Spec())
    main = program.on_tiles(redistribute, mesh, whole.spec, whole.spec)
    # The caller's mesh and precision have no say in how a kernel is written down.
    wide = wide or any(np.dtype(dtype).itemsize > 4 for _, dtype in types)
    with compat.no_context(), jax.enable_x64(wide), jax.numpy_dtype_promotion("standard"):
        tiles = [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape, dtype in types]
        with jax.numpy_rank_promotion("allow"), swaps.for_permutes(not in_step):
            traced = jax.jit(main, keep_unused=True).trace(*tiles)
            lowered = traced.lower(lowering_platforms=(platform,))
    return module_to_bytecode(lowered.compiler_ir())
