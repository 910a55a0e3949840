"""Small operations on JAX's shardings. Everything past the argument checks is a `NamedSharding`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

import redist.typesys
from redist.backends.jax.program import Spec, line, open_axes
from redist.typesys import Layout
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints

AnyMesh = Mesh | AbstractMesh
Devices = tuple[Any, ...]
StridedSlice = tuple[int, int]  # a sub-axis: its stride, and that of the next

_OTHER_PLATFORM = 2**32


def entries(sharding: NamedSharding, rank: int) -> tuple[tuple[str, ...], ...]:
    """The axes that split each of `rank` dimensions."""
    given = [
        () if e is None else e if isinstance(e, tuple) else (e,) for e in sharding.spec.partitions
    ]
    return (*given, *[()] * (rank - len(given)))


def with_entries(sharding: NamedSharding, axes: Sequence[Any]) -> NamedSharding:
    return sharding.update(spec=sharding.spec.update(partitions=tuple(axes)))


def on_mesh(sharding: NamedSharding, mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


def devices(mesh: AnyMesh) -> Devices | None:
    """The devices in row-major order, or None for an abstract mesh."""
    return tuple(mesh.devices.flat) if isinstance(mesh, Mesh) else None


def same_platform(src: NamedSharding, dst: NamedSharding) -> bool:
    here, there = devices(src.mesh), devices(dst.mesh)
    return not (here and there) or here[0].client is there[0].client


def one_group(mesh: AnyMesh) -> AnyMesh:
    """Inside a `shard_map`, the axes that it leaves open, at the start of those that it takes."""
    if not mesh.manual_axes:
        return mesh
    names = open_axes(mesh)
    kinds = tuple(kind for kind in mesh.axis_types if kind != AxisType.Manual)
    group = AbstractMesh(tuple(mesh.shape[axis] for axis in names), names, axis_types=kinds)
    first = tuple(slice(None if axis in names else 1) for axis in mesh.axis_names)
    return on_devices(group, list(mesh.devices[first].flat)) if isinstance(mesh, Mesh) else group


def layouts(src: NamedSharding, dst: NamedSharding, shape: Shape) -> tuple[Layout, Layout]:
    """Both ends. Each platform numbers its devices from 0, so another's get ids past those."""
    old, new = (Layout.from_jax(on_mesh(side, one_group(side.mesh)), shape) for side in (src, dst))
    if same_platform(src, dst):
        return old, new
    apart = redist.typesys.Mesh(new.mesh.shape, new.mesh.ids + _OTHER_PLATFORM)
    return old, Layout(apart, shape, dst.spec)


def on_devices(mesh: AnyMesh, order: Sequence[Any]) -> Mesh:
    grid = np.array(order, dtype=object).reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def all_auto(mesh: AnyMesh) -> AbstractMesh:
    """The abstract mesh on which a value's type says nothing of where it lies."""
    auto = dict.fromkeys(open_axes(mesh), AxisType.Auto)
    changed: AbstractMesh = mesh.abstract_mesh.update_axis_types(auto)
    return changed


def hides_axes(mesh: AnyMesh) -> bool:
    """Whether a value on `mesh` may be split in a way that its type does not show."""
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def cotangent(sharding: NamedSharding) -> NamedSharding:
    """The sharding of a gradient, in which unreduced and reduced axes trade places."""
    return sharding.update(spec=sharding.spec.to_ct_spec())


def named(sharding: Sharding, rank: int, hint: AnyMesh | None = None) -> NamedSharding:
    """Any sharding as a `NamedSharding`: over the axes of `hint` if they can express it."""
    if isinstance(sharding, NamedSharding):
        return sharding
    shape = (sharding.num_devices,) * rank  # which any tiles divide
    boxes = sharding.devices_indices_map(shape)
    order = tuple(boxes)
    if sharding.is_fully_replicated:
        return NamedSharding(line(order).mesh, Spec(), memory_kind=sharding.memory_kind)
    # The devices' places, with a dimension for each of the array's and one for any replicas.
    corners = [[cut.start or 0 for cut in box] for box in boxes.values()]
    counts = [len(set(starts)) for starts in zip(*corners, strict=True)]
    replicas = [-1] * (math.prod(counts) < len(order))
    grid = np.reshape(sorted(range(len(order)), key=corners.__getitem__), counts + replicas)
    strides = [
        _strides(np.moveaxis(grid, d, 0).reshape(n, -1)[:, 0]) for d, n in enumerate(grid.shape)
    ]
    for mesh in (hint, _cut_at(itertools.chain(*strides), len(order))):
        if mesh is not None and mesh.size == len(order):
            spec = Spec(*(_axes_within(runs, mesh) for runs in strides[:rank]))
            guess = NamedSharding(on_devices(mesh, order), spec, memory_kind=sharding.memory_kind)
            if guess.devices_indices_map(shape) == boxes:
                return guess
    # The tiles are dealt to the devices in no regular order, so the grid itself is the mesh.
    mesh = on_devices(_numbered(grid.shape), [order[place] for place in grid.flat])
    return NamedSharding(mesh, Spec(*mesh.axis_names[:rank]), memory_kind=sharding.memory_kind)


def _numbered(sizes: Sequence[int]) -> AbstractMesh:
    names = tuple(f"axis{i}" for i in range(len(sizes)))
    return AbstractMesh(tuple(sizes), names, axis_types=(AxisType.Auto,) * len(sizes))


def _strides(places: Ints) -> list[StridedSlice]:
    """The runs, major to minor, in which a row of mesh positions counts up."""
    if len(places) == 1:
        return []
    stride = max(int(places[1] - places[0]), 1)
    breaks = np.flatnonzero(np.diff(places) != stride)
    length = max(int(breaks[0]) + 1, 2) if len(breaks) else len(places)
    return [*_strides(places[::length]), (stride, stride * length)]


def _axes_within(runs: list[StridedSlice], mesh: AnyMesh) -> tuple[str, ...]:
    cuts = _spans(mesh).items()
    return tuple(name for low, high in runs for name, (a, b) in cuts if low <= a < b <= high)


def on_common_mesh(*sides: NamedSharding) -> tuple[NamedSharding, ...]:
    """Untyped shardings on one abstract mesh, if the axes of their meshes nest.

    Given two meshes, the XLA of JAX 0.10 would keep one, and gather any output that lies on parts
    of its axes.
    """
    cuts, size = {side.mesh: _spans(side.mesh) for side in sides}, sides[0].mesh.size
    mesh = _cut_at([span for cut in cuts.values() for span in cut.values()], size)
    if len(cuts) == 1 or mesh.size != size:
        return sides

    def moved(side: NamedSharding) -> NamedSharding:
        runs = ([cuts[side.mesh][axis] for axis in entry] for entry in entries(side, 0))
        spec = Spec(*(_axes_within(run, mesh) for run in runs))
        return NamedSharding(mesh, spec, memory_kind=side.memory_kind)

    return tuple(map(moved, sides))


def _spans(mesh: AnyMesh) -> dict[str, StridedSlice]:
    sizes = mesh.axis_sizes
    return {
        a: (math.prod(sizes[i + 1 :]), math.prod(sizes[i:])) for i, a in enumerate(mesh.axis_names)
    }


def _cut_at(runs: Iterable[StridedSlice], size: int) -> AbstractMesh:
    """The coarsest mesh in which each run is made of whole axes; too small, if there is none."""
    edges = sorted({1, size, *itertools.chain(*runs)}, reverse=True)
    return _numbered([high // low for high, low in itertools.pairwise(edges)] or [1])


def narrowed(src: NamedSharding, receivers: Collection[Any]) -> NamedSharding:
    """`src` on the replicas in the processes of `receivers`, if those have every tile; else itself.

    `compat.laid_out` relabels an array to it. The other processes then need not even be alive.
    """
    mesh, near = src.mesh, set(processes(receivers))
    if near.issuperset(processes(devices(mesh) or ())):
        return src
    used = {*sum(entries(src, 0), ()), *src.spec.unreduced}
    order = sorted(range(len(mesh.axis_names)), key=lambda d: mesh.axis_names[d] not in used)
    grid = np.transpose(mesh.devices, order)
    rows = grid.reshape(math.prod(grid.shape[: len(used)]), -1)  # the replicas of each tile
    rank = np.array([[(d.process_index in near) + (d in receivers) for d in row] for row in rows])
    if not (copies := int(np.count_nonzero(rank, axis=1).min())):
        return src
    best = np.sort(np.argsort(-rank, kind="stable")[:, :copies])
    sizes: list[int] = []
    for size in reversed(grid.shape[len(used) + 1 :]):
        sizes.insert(0, math.gcd(size, copies // math.prod(sizes)))
    kept = np.take_along_axis(rows, best, 1).reshape(*grid.shape[: len(used)], -1, *sizes)
    return on_mesh(src, mesh.update(devices=kept.transpose(*np.argsort(order))))


def processes(devices: Iterable[Any]) -> list[int]:
    """Those that own any of `devices`."""
    return sorted({device.process_index for device in devices})
