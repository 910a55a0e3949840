"""From Shardy's shardings to layouts, and from a reshard to its plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from redist._pass import mlir
from redist._pass.mlir import Module, Op, Value
from redist._pass.sdy import Axis, Sharding, has_own_devices, manual_axes, mesh_axes, sharding_of
from redist.typesys import Layout, Mesh, Plan, RedistError, SubAxis, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.plan import check_ends

Synthesize = Callable[[Layout, Layout, DType], Plan]


class InexpressibleError(Exception):
    """No pair of layouts says what a reshard does. The message says why."""


class ReshardSpec(NamedTuple):
    """What a reshard asks for. Rules vary it to price a reshard that does not exist yet."""

    shape: Shape
    dtype: DType
    src: Sharding
    dst: Sharding
    manual: frozenset[str]

    @classmethod
    def of(cls, op: Op) -> ReshardSpec:
        """The move from the first operand of `op` to its result."""
        value = op.operands[0]
        ends = sharding_of(value), sharding_of(op.result)
        return cls(mlir.shape(value), mlir.dtype(value), *ends, manual_axes(op.result))

    @property
    def ends(self) -> tuple[Sharding, Sharding]:
        """The source and the target, a replicated one taken to lie on the mesh of the other."""
        src, dst = self.src, self.dst
        return (
            src._replace(mesh=dst.mesh) if src.replicated else src,
            dst._replace(mesh=src.mesh) if dst.replicated else dst,
        )

    @property
    def is_noop(self) -> bool:
        return self.src.same_as(self.dst)

    def describe(self, sharding: Sharding) -> str:
        """One end of the move, in the notation of layouts."""
        groups = (",".join(map(str, axes)) for axes in sharding.dims or [()] * len(self.shape))
        dims = (
            f"{size}@({axes})" if "," in axes else f"{size}@{axes}" if axes else str(size)
            for size, axes in zip(self.shape, groups, strict=True)
        )
        summed = ",".join(map(str, sharding.unreduced + sharding.addends))
        unreduced = f"{{U:{summed}}}" if summed else ""
        return f"{dtypes.short_name(self.dtype)}[{', '.join(dims)}]{unreduced}"


class Planner:
    """Plans the moves of one module, whose meshes it knows by name."""

    def __init__(self, module: Module, synthesize: Synthesize) -> None:
        self._synthesize = synthesize
        self._plans: dict[ReshardSpec, Plan] = {}
        self._meshes = {mlir.symbol(op): mesh_axes(op) for op in mlir.meshes(module)}
        self._apart = {mlir.symbol(op) for op in mlir.meshes(module) if has_own_devices(op)}

    def axes(self, mesh: str) -> dict[str, int]:
        return self._meshes[mesh] if mesh else {}

    def _layouts(self, spec: ReshardSpec) -> tuple[Layout, Layout]:
        """Inside a `shard_map`, they lie on the axes that it leaves to the compiler."""
        if not len(spec.src.dims) == len(spec.dst.dims) == len(spec.shape):
            raise InexpressibleError("it leads to or from a single device, as for a callback")
        if spec.manual and spec.ends[0].mesh != spec.ends[1].mesh:
            raise InexpressibleError("it changes mesh inside a shard_map")
        src, dst = (self._layout(spec.shape, end, spec.manual) for end in spec.ends)
        try:
            check_ends(src, dst, spec.dtype)
        except RedistError as error:
            raise InexpressibleError(str(error)) from error
        return src, dst

    def plan(self, spec: ReshardSpec) -> Plan:
        if spec not in self._plans:
            self._plans[spec] = self._synthesize(*self._layouts(spec), spec.dtype)
        return self._plans[spec]

    def cost(self, spec: ReshardSpec) -> float:
        """The traffic of the move's plan, or infinity where it has none."""
        try:
            return 0 if spec.is_noop else self.plan(spec).traffic_bytes
        except (InexpressibleError, RedistError):
            return math.inf

    def layout(self, value: Value, sharding: Sharding) -> Layout:
        return self._layout(mlir.shape(value), sharding, manual_axes(value))

    def _layout(self, shape: Shape, sharding: Sharding, manual: frozenset[str]) -> Layout:
        if sharding.unreduced:
            raise InexpressibleError("XLA would sum an unreduced array before any plan got it")
        if sharding.mesh in self._apart:
            raise InexpressibleError("its mesh takes the program's devices in an order of its own")
        mesh = Mesh({axis: n for axis, n in self.axes(sharding.mesh).items() if axis not in manual})

        def subaxis(axis: Axis) -> str | SubAxis:
            if axis.size is None:
                return axis.name
            return SubAxis(mesh.subaxis(axis.name).span // (axis.before * axis.size), axis.size)

        spec = [tuple(map(subaxis, axes)) for axes in sharding.dims]
        try:
            return Layout(mesh, shape, spec, unreduced=tuple(map(subaxis, sharding.addends)))
        except RedistError as error:
            raise InexpressibleError(str(error)) from error
