"""From Shardy's shardings to layouts, and from a reshard to its plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from redist._pass.line import Line
from redist._xla import mlir, sdy
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import Axes, Axis, Sharding, manual_axes, sharding_of
from redist.typesys import Layout, Mesh, Plan, RedistError, SubAxis, bounds, dtypes, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.partition import Partition
from redist.typesys.plan import check_ends
from redist.typesys.subaxes import SubAxes
from redist.typesys.text import notation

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
        return cls.between(op.result, sharding_of(op.operands[0]), sharding_of(op.result))

    @classmethod
    def between(cls, value: Value, src: Sharding, dst: Sharding) -> ReshardSpec:
        return cls(mlir.shape(value), mlir.dtype(value), src, dst, manual_axes(value))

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

    @property
    def is_plain(self) -> bool:
        """Whether it is one gather, one slice or one all-to-all, which XLA finds too."""
        src, dst = self.ends
        lost, gained = [], []
        for old, new in zip(src.dims, dst.dims, strict=False):
            if old[: len(new)] != new[: len(old)]:
                return False
            lost += [old[len(new) :]] * (len(old) > len(new))
            gained += [new[len(old) :]] * (len(new) > len(old))
        return src.mesh == dst.mesh and (
            not lost or not gained or (lost == gained and len(lost) == 1)
        )


class Planner:
    """Gives the `plan` and the `cost` of one module's reshards. It knows the meshes by name."""

    def __init__(self, module: Module, synthesize: Synthesize, budget: int | None = None) -> None:
        self.devices, self.budget = mlir.partitions(module), budget
        self._tiles: dict[Hashable, int] = {}
        self._meshes = {mlir.symbol(op): sdy.mesh_axes(op) for op in mlir.meshes(module)}
        self._apart = {mlir.symbol(op) for op in mlir.meshes(module) if sdy.has_own_devices(op)}
        # Those that take all of the program's devices, in the program's order.
        self.meshes = {
            name: axes
            for name, axes in self._meshes.items()
            if name not in self._apart and math.prod(axes.values()) == self.devices
        }
        self.main_mesh = next(iter(self.meshes), "")
        self._known_layout = functools.cache(self._layout)
        self.subaxes, self.cost = functools.cache(self._subaxes), functools.cache(self._cost)
        self.plan = functools.cache(lambda spec: synthesize(*self._layouts(spec), spec.dtype))

    def axes(self, mesh: str) -> dict[str, int]:
        return self._meshes[mesh] if mesh else {}

    def can_move(self, *shardings: Sharding) -> bool:
        """Whether the pass may reshard from and to all of these."""
        return not any(each.unreduced or each.mesh in self._apart for each in shardings)

    def lie_alike(self, a: Sharding, b: Sharding) -> bool:
        """Whether every device has the same tile under both."""
        dims = zip(a.dims, b.dims, strict=False)
        return all(self.subaxes(a.mesh, old) == self.subaxes(b.mesh, new) for old, new in dims)

    def _subaxes(self, mesh: str, axes: Axes) -> SubAxes:
        """`axes` among all the program's devices."""
        if not axes:
            return ()
        whole = Mesh(self.axes(mesh))
        return subaxes.canonical(_subaxis(whole, axis) for axis in axes)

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

    def _cost(self, spec: ReshardSpec) -> float:
        """The move's least traffic, which its plan comes close to; or infinity, if it has none."""
        try:
            elements = 0 if spec.is_noop else bounds.lower_bound(*self._layouts(spec))
        except InexpressibleError:
            return math.inf
        return dtypes.nbytes(elements, spec.dtype)

    def describe(self, spec: ReshardSpec) -> tuple[str, str]:
        """The types before and after the move, even if no plan leads from one to the other."""
        src, dst = (dtypes.short_name(spec.dtype) + self._text(spec.shape, e) for e in spec.ends)
        return src, dst

    def parts(self, mesh: str, axes: Iterable[Axis]) -> int:
        """Into how many tiles these axes split a dimension."""
        return math.prod(axis.size or self._meshes[mesh][axis.name] for axis in axes)

    def tile_bytes(self, value: Value, sharding: Sharding) -> int:
        if not mlir.is_array(value):
            return 0
        if (key := (value.type, sharding)) not in self._tiles:
            dims = zip(mlir.shape(value), sharding.dims, strict=False)
            tile = (-(-size // self.parts(sharding.mesh, axes)) for size, axes in dims)
            self._tiles[key] = dtypes.nbytes(math.prod(tile), mlir.dtype(value))
        return self._tiles[key]

    def layout(self, value: Value, sharding: Sharding, shape: Shape | None = None) -> Layout:
        """That of `value`, or of an array of `shape` in its place."""
        shape = mlir.shape(value) if shape is None else shape
        return self._known_layout(shape, sharding, manual_axes(value))

    def lines(self, value: Value, sharding: Sharding) -> tuple[Line, ...]:
        """The devices along each dimension."""
        layout = self.layout(value, sharding)
        return tuple(Line(layout.mesh, axes) for axes in layout.dims)

    def _layout(self, shape: Shape, sharding: Sharding, manual: frozenset[str]) -> Layout:
        if sharding.unreduced:
            raise InexpressibleError("XLA would sum an unreduced array before any plan got it")
        if sharding.mesh in self._apart:
            raise InexpressibleError("its mesh takes the program's devices in an order of its own")
        mesh = Mesh({axis: n for axis, n in self.axes(sharding.mesh).items() if axis not in manual})

        spec = [_named(mesh, axes) for axes in sharding.dims]
        try:
            return Layout(mesh, shape, spec, unreduced=_named(mesh, sharding.addends))
        except RedistError as error:
            raise InexpressibleError(str(error)) from error

    def _text(self, shape: Shape, sharding: Sharding) -> str:
        mesh, dims = Mesh(self.axes(sharding.mesh)), sharding.dims or [()] * len(shape)
        parts = (self.parts(sharding.mesh, axes) for axes in dims)
        partitions = list(map(Partition.ceil, shape, parts))
        spec = [_named(mesh, axes) for axes in dims]
        summed = _named(mesh, sharding.unreduced + sharding.addends)
        return notation.format_layout(mesh, spec, partitions, summed)


def _named(mesh: Mesh, axes: Iterable[Axis]) -> notation.Axes:
    return tuple(axis.name if axis.size is None else _subaxis(mesh, axis) for axis in axes)


def _subaxis(mesh: Mesh, axis: Axis) -> SubAxis:
    whole = mesh.subaxis(axis.name)
    size = axis.size or whole.size
    return SubAxis(whole.span // (axis.before * size), size)
