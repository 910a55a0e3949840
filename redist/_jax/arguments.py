"""Turn what the user gives as `src` and `dst` into a sharding for each leaf, or refuse it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import keystr

from redist import typesys
from redist._jax import shardings
from redist._jax.shardings import AnyMesh
from redist.backends.jax import compat
from redist.backends.jax.formats import DeviceLayout
from redist.backends.jax.program import Spec
from redist.typesys import CustomLayout, Layout, RedistError, SubAxis, interop
from redist.typesys.dtypes import DType
from redist.typesys.errors import not_for_jax, show
from redist.typesys.ghosts import Halos
from redist.typesys.layout import Shape

PLACEMENTS = (NamedSharding, PartitionSpec, Layout, Sharding, jax.Device)
MESHES = (Mesh, AbstractMesh, typesys.Mesh)


class Leaf(NamedTuple):
    """All that matters about one leaf of a call, short of its values.

    Attributes:
        aval: its type; for PRNG keys, that of their data.
        shape: its shape as the user sees it, which for keys lacks their data's last dimension.
        sharding: where it lies, or None for a tracer or a value on the host.
        dst, src: as the user gave them; of an array, its sharding.
        dtype: the result's, if that differs or is to lose its weak type.
        out: the sharding of the array whose memory the result takes over.
        device_layout: the one that `dst` or `out` asks of the result.
        arranged: whether `x` has that device layout already.
        halos: the ghost cells of `src` and `dst`. `aval` counts the source's, and `shape` none.
    """

    aval: Any
    shape: Shape
    sharding: Sharding | None
    committed: bool
    dst: Any
    src: Any
    dtype: DType | None = None
    out: Sharding | None = None
    device_layout: DeviceLayout | None = None
    arranged: bool = True
    halos: Halos | None = None


@contextlib.contextmanager
def _about(what: str) -> Iterator[None]:
    """Begin any refusal with `what`."""
    try:
        yield
    except RedistError as error:
        raise RedistError(f"{what}: {error}") from None


def check_placement(name: str, value: Any) -> None:
    if isinstance(value, CustomLayout):
        raise not_for_jax(f"{name} = {show(value)}")
    if value is not None and not isinstance(value, PLACEMENTS):
        arrays = ", a JAX array, a ShapeDtypeStruct, a Format, a Mesh" if name == "dst" else ""
        raise RedistError(
            f"{name} must be a NamedSharding, a PartitionSpec, a redist.Layout{arrays} or None, "
            f"got {show(value)}"
        )


def keeping_spec(x: Any, src: Any, mesh: AnyMesh | typesys.Mesh) -> NamedSharding | Layout:
    """What a `mesh` as `dst` means for `x`. What is whole, as on the host, becomes replicated."""
    traced = isinstance(x, Tracer)
    own: Any = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
    on_host = traced and jax.typeof(x).memory_space == jax.memory.Space.Host
    kind = "pinned_host" if on_host else own and own.memory_kind
    spec = getattr(src, "spec", src)
    if isinstance(src, Layout):
        spec = Spec(*src.spec, unreduced=set(src.unreduced))
    if isinstance(own, NamedSharding) and not (traced and shardings.hides_axes(own.mesh)):
        spec = spec if spec is not None and own.mesh.empty else own.spec
    elif not isinstance(spec, PartitionSpec):
        if traced or not (own is None or own.is_fully_replicated):
            raise RedistError(
                "dst is a mesh, which keeps the spec of x, but x shows none"
                + (" on Auto axes inside jit" if traced else f" in {show(own)}")
                + "; pass src, or a NamedSharding as dst"
            )
        spec = Spec()
    named = [a for e in spec.partitions for a in (e if isinstance(e, tuple) else [e]) if a]
    for axis in (*named, *spec.unreduced, *spec.reduced):
        if axis not in mesh.shape:
            raise RedistError(
                f"dst is a mesh, which keeps the spec {spec} of x, but it has no axis {axis!r} "
                f"among {dict(mesh.shape)}; add one, if only of size 1, or pass a NamedSharding"
            )
    if isinstance(mesh, typesys.Mesh):
        return Layout(mesh, np.shape(x), spec)
    return _from_spec(spec, np.shape(x), mesh, None if kind == "device" else kind)


def check_conversion(leaf: Leaf, src: NamedSharding, dst: NamedSharding) -> None:
    changes = leaf.dtype is not None and leaf.dtype != leaf.aval.dtype
    if changes and src.spec.unreduced and dst.spec.unreduced:
        raise RedistError(
            f"x and dst are both unreduced, and addends converted to {leaf.dtype} would not add up "
            "to the converted sum; sum them on the way, or keep the dtype"
        )


def meshes_at_hand(own: AnyMesh | None, *given: Any) -> list[AnyMesh]:
    """The meshes that a `PartitionSpec` may mean, best first: the context's, then the array's."""
    named = [value.mesh for value in given if isinstance(value, NamedSharding)]
    found = (jax.sharding.get_abstract_mesh(), own, *named)
    meshes = [mesh for mesh in found if mesh is not None and not mesh.empty]
    concrete = [m for m in (compat.context_mesh(), *meshes) if isinstance(m, Mesh) and not m.empty]
    return [with_devices(mesh, concrete) for mesh in meshes]


def with_devices(mesh: AnyMesh, others: Sequence[AnyMesh]) -> AnyMesh:
    """An abstract mesh on the devices of the first of `others` with its axes, if there is one."""
    for other in others:
        order = shardings.devices(other)
        if order and not isinstance(mesh, Mesh) and other.shape_tuple == mesh.shape_tuple:
            return shardings.on_devices(mesh, order)
    return mesh


def resolve(name: str, value: Any, shape: Shape, meshes: Sequence[AnyMesh]) -> NamedSharding:
    """The sharding that the argument `name` stands for, on an array of `shape`."""
    with _about(f"{name} = {show(value)}"):
        if isinstance(value, Layout):
            return _from_layout(value, shape, meshes)
        if isinstance(value, PartitionSpec):
            if not meshes:
                raise RedistError(
                    "a PartitionSpec needs a mesh, and x lies on none; pass a NamedSharding, or "
                    "use jax.set_mesh"
                )
            return _from_spec(value, shape, meshes[0])
        if isinstance(value, jax.Device):
            value = jax.sharding.make_single_device_sharding(value)
        sharding = shardings.named(value, len(shape))
        mesh = with_devices(sharding.mesh, meshes)
        return _from_spec(sharding.spec, shape, mesh, sharding.memory_kind)


def _from_spec(
    spec: PartitionSpec, shape: Shape, mesh: AnyMesh, memory_kind: str | None = None
) -> NamedSharding:
    if PartitionSpec.UNCONSTRAINED in spec.partitions:
        raise RedistError("UNCONSTRAINED names no layout; give each dimension its axes or None")
    if not compat.is_sum(spec):
        raise RedistError("redist reduces partial sums only, not maxima or minima")
    Layout(interop.mesh_from_jax(mesh), shape, spec)
    try:
        sharding = NamedSharding(mesh, spec, memory_kind=memory_kind)
    except ValueError as error:
        raise RedistError(f"JAX cannot represent it: {error}") from None
    _check_even(sharding, shape, mesh.explicit_axes, "JAX has no uneven tiles on Explicit axes")
    return sharding


def _from_layout(layout: Layout, shape: Shape, meshes: Sequence[AnyMesh]) -> NamedSharding:
    if layout.shape != shape:
        raise RedistError(f"it has shape {layout.shape}, but x has shape {shape}")
    twin = next((mesh for mesh in meshes if mesh.shape_tuple == layout.mesh.axes), None)
    near = next((order[0] for mesh in meshes if (order := shardings.devices(mesh))), None)
    if near is None and twin is not None and twin.size > jax.device_count() and _has_spec(layout):
        # A program is being lowered for devices that are not here.
        return _from_spec(Spec(*layout.spec, unreduced=set(layout.unreduced)), shape, twin)
    sharding = layout._to_jax_near(near)
    mesh = sharding.mesh
    if twin is not None:
        mesh = shardings.on_devices(twin, mesh.devices.flat)
    elif meshes and meshes[0].are_all_axes_explicit:
        mesh = mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.axis_names))
    return _from_spec(sharding.spec, shape, mesh)


def _has_spec(layout: Layout) -> bool:
    whole_axes = not any(isinstance(axis, SubAxis) for axis in sum(layout.axes, layout.unreduced))
    ceil = Layout(layout.mesh, layout.shape, layout.spec, unreduced=layout.unreduced)
    return whole_axes and layout == ceil


def check_array(name: str, sharding: NamedSharding, shape: Shape) -> None:
    """Refuse a sharding that a value inside `jit` may have, but no array."""
    with _about(f"{name} = {show(sharding.spec)}"):
        if not isinstance(sharding.mesh, Mesh):
            raise RedistError("its mesh is abstract; outside jit, pass one that has devices")
        reason = "JAX holds uneven tiles only inside jit, on Auto axes"
        _check_even(sharding, shape, sharding.mesh.axis_names, reason)


def _check_even(sharding: NamedSharding, shape: Shape, among: Sequence[str], reason: str) -> None:
    for d, (size, entry) in enumerate(
        zip(shape, shardings.entries(sharding, len(shape)), strict=True)
    ):
        axes = [axis for axis in entry if axis in among]
        parts = math.prod(sharding.mesh.shape[axis] for axis in axes)
        if size % parts:
            raise RedistError(
                f"dimension {d} has size {size}, which the {parts} tiles of {', '.join(axes)} do "
                f"not divide, and {reason}; pad it to {size + -size % parts} or split another"
            )


PyTreeDef = Any  # JAX's class is not valid in annotations


def per_leaf(
    name: str, prefix: Any, x: Any, tree: PyTreeDef, spreads: bool = True, of: str = "x"
) -> list[Any]:
    """The entry of `prefix`, the argument `name`, that governs each leaf of `x`.

    Unless it `spreads`, only None stands for a subtree. Messages call the tree `of`.
    """
    outline: PyTreeDef
    entries, outline = jax.tree.flatten(prefix, is_leaf=_is_none)
    if outline == tree:
        return entries
    if spreads and jax.tree_util.treedef_is_leaf(outline) and entries:
        return entries * int(tree.num_leaves)
    try:
        subtrees = outline.flatten_up_to(x)
    except (ValueError, TypeError):
        subtrees = None
    if subtrees is None or (not spreads and _mismatch(name, prefix, x, of, "", spreads)):
        tops = " or like its top levels, with None for what is to stay as it is" * spreads
        raise RedistError(
            f"{name} does not match {of}: {_mismatch(name, prefix, x, of, '', spreads)}. Pass a "
            f"tree shaped like {of}{tops}"
        )
    return [
        entry
        for entry, subtree in zip(entries, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


class AtLeaf(RedistError):
    """A refusal of the leaf at `place` in the flattened tree, which the caller can name."""

    def __init__(self, place: int, reason: RedistError) -> None:
        super().__init__(str(reason))
        self.place = place


def named(error: RedistError, x: Any, of: str = "x") -> RedistError:
    """With its leaf's path in front, such as `x['layers'][0].w`. A lone array has none."""
    if not isinstance(error, AtLeaf):
        return error
    path, _ = jax.tree.leaves_with_path(x)[error.place]
    return RedistError(f"{of}{keystr(path)}: {error}" if path else str(error))


@contextlib.contextmanager
def at_leaf(place: int) -> Iterator[None]:
    try:
        yield
    except RedistError as error:
        raise AtLeaf(place, error) from None


def _is_none(node: Any) -> bool:
    return node is None


def _mismatch(name: str, prefix: Any, x: Any, of: str, path: str, spreads: bool) -> str | None:
    """The first place below `path` where the two trees part, in words."""
    if prefix is None:
        return None
    if jax.tree_util.all_leaves([prefix]):
        fits = spreads or jax.tree_util.all_leaves([x])
        return None if fits else f"{name}{path} is one leaf, but {of}{path} is a {type(x).__name__}"
    if jax.tree_util.all_leaves([x]):
        return (
            f"{of}{path} is one array, but {name}{path} is the {type(prefix).__name__} "
            + f"{prefix!r:.80}"
            + ", not a NamedSharding, a PartitionSpec or a Layout" * spreads
        )
    (entries, outline), (children, shape) = _one_level(prefix), _one_level(x)
    if type(prefix) is type(x):
        if missing := [key for key in children if key not in entries]:
            return f"{of}{path}{missing[0]} has no entry in {name}"
        if extra := [key for key in entries if key not in children]:
            return f"{name}{path}{extra[0]} has no counterpart in {of}"
    if outline != shape:
        return f"{of}{path} is {shape!s:.120}, but {name}{path} is {outline!s:.120}"
    below = (
        _mismatch(name, entries[key], children[key], of, path + key, spreads) for key in children
    )
    return next(filter(None, below), None)


def _one_level(node: Any) -> tuple[dict[str, Any], PyTreeDef]:
    children, shape = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    return {keystr(path): child for path, child in children}, shape
