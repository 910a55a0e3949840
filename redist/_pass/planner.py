"""From Shardy's shardings to layouts, and from a reshard to its plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from redist._pass import ops
from redist._pass.ops import Module, Op, Value
from redist._pass.sharding import (
    Axis,
    Sharding,
    has_own_devices,
    manual_axes,
    mesh_axes,
    sharding_of,
)
from redist.typesys import Factor, Layout, Mesh, Plan, RedistError, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.plan import check_ends

Synthesize = Callable[[Layout, Layout, DType], Plan]


class InexpressibleError(Exception):
    """No pair of layouts says what a reshard does. The message says why."""


class Move(NamedTuple):
    """What a reshard asks for. Rules vary it to price a reshard that does not exist yet."""

    shape: Shape
    dtype: DType
    src: Sharding
    dst: Sharding
    manual: frozenset[str]

    @classmethod
    def of(cls, op: Op) -> Move:
        """The move from the first operand of `op` to its result."""
        value = op.operands[0]
        ends = sharding_of(value), sharding_of(op.result)
        return cls(ops.shape(value), ops.dtype(value), *ends, manual_axes(op.result))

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
        self._plans: dict[Move, Plan] = {}
        self._meshes = {ops.symbol(op): mesh_axes(op) for op in ops.meshes(module)}
        self._apart = {ops.symbol(op) for op in ops.meshes(module) if has_own_devices(op)}

    def axes(self, mesh: str) -> dict[str, int]:
        return self._meshes[mesh] if mesh else {}

    def _layouts(self, move: Move) -> tuple[Layout, Layout]:
        """Inside a `shard_map`, they lie on the axes that it leaves to the compiler."""
        if not len(move.src.dims) == len(move.dst.dims) == len(move.shape):
            raise InexpressibleError("it leads to or from a single device, as for a callback")
        if move.manual and move.ends[0].mesh != move.ends[1].mesh:
            raise InexpressibleError("it changes mesh inside a shard_map")
        src, dst = (self._layout(move.shape, end, move.manual) for end in move.ends)
        try:
            check_ends(src, dst, move.dtype)
        except RedistError as error:
            raise InexpressibleError(str(error)) from error
        return src, dst

    def plan(self, move: Move) -> Plan:
        if move not in self._plans:
            self._plans[move] = self._synthesize(*self._layouts(move), move.dtype)
        return self._plans[move]

    def cost(self, move: Move) -> float:
        """The traffic of the move's plan, or infinity where it has none."""
        try:
            return 0 if move.is_noop else self.plan(move).traffic_bytes
        except (InexpressibleError, RedistError):
            return math.inf

    def layout(self, value: Value, sharding: Sharding) -> Layout:
        return self._layout(ops.shape(value), sharding, manual_axes(value))

    def _layout(self, shape: Shape, sharding: Sharding, manual: frozenset[str]) -> Layout:
        if sharding.unreduced:
            raise InexpressibleError("XLA would sum an unreduced array before any plan got it")
        if sharding.mesh in self._apart:
            raise InexpressibleError("its mesh takes the program's devices in an order of its own")
        mesh = Mesh({axis: n for axis, n in self.axes(sharding.mesh).items() if axis not in manual})

        def factor(axis: Axis) -> str | Factor:
            if axis.size is None:
                return axis.name
            return Factor(mesh.factor(axis.name).span // (axis.before * axis.size), axis.size)

        spec = [tuple(map(factor, axes)) for axes in sharding.dims]
        try:
            return Layout(mesh, shape, spec, unreduced=tuple(map(factor, sharding.addends)))
        except RedistError as error:
            raise InexpressibleError(str(error)) from error
