"""The reshard behind one of XLA's warnings, which tells less than a plan needs."""

import functools
import math
from typing import NamedTuple

from redist._cli import shardings
from redist._cli.shardings import HloSharding
from redist._xla import hlo_parser
from redist.typesys import Layout, Mesh, RedistError, dtypes, limits, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.text import notation


class LoggedReshard(NamedTuple):
    src: Layout
    dst: Layout
    dtype: DType
    named: bool  # whether XLA or the user named the axes
    notes: tuple[str, ...]  # what had to be assumed
    transformed: int  # how many dimensions an FFT transforms; both ends are then its result


@functools.lru_cache(maxsize=64)
def reshard(
    source: str, target: str, result: str | None, given: Mesh | None, transformed: int = 0
) -> LoggedReshard:
    """`result` is a type such as f32[8,16,4]: empty if it is garbled, and None if there is none.

    It is that of one device's tile under `source`, but an FFT's is the whole array's.
    """
    src, dst = shardings.parse(source), shardings.parse(target)
    rank = max(len(src.dims), len(dst.dims))
    src, dst = (end._replace(dims=end.dims or ((),) * rank) for end in (src, dst))
    if len(src.dims) != len(dst.dims):
        raise RedistError(f"the shardings have ranks {len(src.dims)} and {len(dst.dims)}")
    if subaxes.size(src.manual) != subaxes.size(dst.manual):
        raise RedistError("the shardings differ in their manual axes")
    dtype, shape, notes = _array(src, dst, result, whole=transformed > 0)
    for name, end in (("source", src), ("target", dst)):
        if end.mesh and not end.mesh.axes:
            notes.append(f"The {name} is on device {end.mesh.order[0]} alone.")
    if src.manual:
        shape = (subaxes.size(src.manual), *shape)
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
            alike = [e.subaxes for e in (src, dst) if e.mesh and e.mesh.order == own.order]
            mesh, named = shardings.invent_mesh(own, sum(alike, ())), False
        spec = [notation.name_axes(dim, mesh) for dim in end.dims]
        layouts.append(Layout(mesh, shape, spec, unreduced=notation.name_axes(end.unreduced, mesh)))
    if not named:
        remedy = f"--mesh has {given.size} devices" if given else "pass yours with --mesh"
        notes.append(f"The warning names no axes, so these names are invented; {remedy}.")
    return LoggedReshard(layouts[0], layouts[1], dtype, named, tuple(notes), transformed)


def _array(
    src: HloSharding, dst: HloSharding, result: str | None, whole: bool
) -> tuple[DType, Shape, list[str]]:
    parts = [subaxes.size(dim) for dim in src.dims]
    dtype, tile = _tile(result) if result else (dtypes.as_dtype("float32"), None)
    if tile is not None and (len(tile) == len(parts) or not parts):
        if whole or max(parts, default=1) == 1:
            return dtype, tile, []
        shape = tuple(n * count for n, count in zip(tile, parts, strict=True))
        note = f"The shape is XLA's tile, {result}, times the tiles, padding included."
        return dtype, shape, [note]
    if result:
        lack = f"The warning's {result} has another rank than its sharding"
    else:
        lack = "The warning gives no shape" if result is None else "The warning's shape is garbled"
    least = tuple(math.lcm(n, subaxes.size(dim)) for n, dim in zip(parts, dst.dims, strict=True))
    return (
        dtype,
        least,
        [f"{lack}, so this is the least that splits evenly{'' if result else ', in f32'}."],
    )


def _tile(result: str) -> tuple[DType, Shape]:
    name, _, sizes = result.partition("[")
    limits.check(sizes.count(",") + 1, limits.RANK, "the rank")
    return dtypes.from_xla(name), hlo_parser.numbers(sizes)
