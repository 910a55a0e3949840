"""The problem behind one of XLA's warnings, which tells less than a plan needs."""

import functools
import math
from typing import NamedTuple

from redist._cli import shardings
from redist._cli.shardings import Sharding
from redist.typesys import Layout, Mesh, RedistError, dtypes, limits, notation
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.scanner import Scanner


class Reshard(NamedTuple):
    src: Layout
    dst: Layout
    dtype: DType
    named: bool  # whether XLA or the user named the axes
    notes: tuple[str, ...]  # what had to be assumed


@functools.lru_cache(maxsize=64)
def reshard(source: str, target: str, result: str | None, given: Mesh | None) -> Reshard:
    """`result` is the type of one device's tile under `source`, such as f32[8,16,4]."""
    src, dst = shardings.parse(source), shardings.parse(target)
    rank = max(len(src.dims), len(dst.dims))
    src, dst = (end._replace(dims=end.dims or ((),) * rank) for end in (src, dst))
    if len(src.dims) != len(dst.dims):
        raise RedistError(f"the shardings have ranks {len(src.dims)} and {len(dst.dims)}")
    if digits.size(src.manual) != digits.size(dst.manual):
        raise RedistError("the shardings differ in their manual axes")
    dtype, shape, note = _array(src, dst, result)
    notes = [note]
    if src.manual:
        shape = (digits.size(src.manual), *shape)
        src, dst = (end._replace(dims=(end.manual, *end.dims)) for end in (src, dst))
        notes.append("Dimension 0 stands for the manual axes of the enclosing shard_map.")

    known = [end.mesh for end in (src, dst) if end.mesh and end.named] + [given] * bool(given)
    layouts, named = [], True
    for end, other in ((src, dst), (dst, src)):
        own = end.mesh or other.mesh or given or Mesh({})
        fitting = [mesh for mesh in known if mesh and mesh.size == own.size]
        if end.named:
            mesh = own
        elif fitting:
            mesh = Mesh(fitting[0].shape, own.order)
        else:
            alike = [e.factors for e in (src, dst) if e.mesh and e.mesh.order == own.order]
            mesh, named = shardings.invent_mesh(own, sum(alike, ())), False
        spec = [notation.name_axes(dim, mesh) for dim in end.dims]
        layouts.append(Layout(mesh, shape, spec, unreduced=notation.name_axes(end.unreduced, mesh)))
    if not named:
        remedy = f"--mesh has {given.size} devices" if given else "pass yours with --mesh"
        notes.append(f"The warning names no axes, so these names are invented; {remedy}.")
    return Reshard(layouts[0], layouts[1], dtype, named, tuple(notes))


def _array(src: Sharding, dst: Sharding, result: str | None) -> tuple[DType, Shape, str]:
    parts = [digits.size(dim) for dim in src.dims]
    dtype, tile = _tile(result) if result else (dtypes.as_dtype("float32"), None)
    if tile is not None and (len(tile) == len(parts) or not parts):
        shape = tuple(n * count for n, count in zip(tile, parts or [1] * len(tile), strict=True))
        return (
            dtype,
            shape,
            f"The shape is XLA's tile, {result}, times the tiles, padding included.",
        )
    least = tuple(math.lcm(n, digits.size(dim)) for n, dim in zip(parts, dst.dims, strict=True))
    return dtype, least, "The warning gives no shape, so this is the least that splits evenly."


def _tile(result: str) -> tuple[DType, Shape]:
    scanner = Scanner(result, "shape")
    name = scanner.expect(r"\w+\[", "a type such as f32[8,16]")[:-1]
    sizes: list[int] = []
    while not scanner.take(r"\]"):
        scanner.take("<=")  # a dynamic dimension's bound
        sizes.append(scanner.number("a dimension's size"))
        scanner.take(",")
        limits.check(len(sizes), limits.RANK, "the rank")
    return dtypes.from_xla(name), tuple(sizes)
