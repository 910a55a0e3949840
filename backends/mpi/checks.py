"""What one rank can check by itself, inside an `Agreement`."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from redist.backends.host.copy import Array, coincide
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.methods.select import METHODS
from redist.backends.mpi.tiles import NO_ARRAY, address, as_array
from redist.typesys import AnyLayout, AnyPlan, Mesh, Plan, overlaps
from redist.typesys.bounds import same_tiles
from redist.typesys.custom.layout import halo_of, has_owners, without_halo
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, show
from redist.typesys.in_place import refusal
from redist.typesys.layout import Shape
from redist.typesys.text import planfile


def check_plan(plan: object, agreement: Agreement) -> AnyPlan:
    """`plan`, if this back end can run it. All ranks must have the same."""
    if not isinstance(plan, Plan):
        raise RedistError(f"plan must be a redist.Plan, got {show(plan)}; redist.plan makes one")
    check_method(plan)
    agreement.state("src", plan.src)
    agreement.state("dst", plan.dst)
    agreement.state("the dtype", plan.dtype)
    agreement.state("the plan", _identify(plan))
    return plan


def check_method(plan: AnyPlan) -> None:
    if plan.schedule.method not in (None, *METHODS):
        raise RedistError(
            f"the plan's method is {show(plan.schedule.method)}, but on MPI it must be None or "
            f"one of {', '.join(map(repr, METHODS))}"
        )


@lru_cache(maxsize=128)
def _identify(plan: AnyPlan) -> str:
    steps = ", ".join(step.title for step in plan.steps)
    return f"{steps} with {plan.schedule}, digest {digest(planfile.dumps(plan))}"


def digest(value: object) -> str:
    """What ranks compare of something too long to show."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def check_planned(layout: object, name: str, planned: AnyLayout) -> None:
    """Refuse a layout that has other tiles than the plan's."""
    if not (isinstance(layout, AnyLayout) and (layout == planned or same_tiles(layout, planned))):
        shown = f"{layout} on {layout.mesh}" if isinstance(layout, AnyLayout) else show(layout)
        raise RedistError(
            f"{name} is {shown}, but the plan is for {planned} on {planned.mesh}; plan again for "
            "these layouts"
        )


def check_meshes(meshes: Iterable[Mesh], size: int) -> None:
    """Refuse a communicator that lacks ranks. Those that it has to spare stand idle."""
    for mesh in dict.fromkeys(meshes):
        if (last := mesh.last) >= size:
            raise RedistError(
                f"comm has {size} ranks, but the mesh ({mesh}) has device {last}, and a device id "
                f"is a rank; run on {last + 1} ranks, or use a smaller mesh"
            )


def check_tile(
    tile: object,
    name: str,
    layout: AnyLayout,
    shape: Shape | None,
    dtype: DType | None,
    *,
    to_write: bool = False,
) -> Array | None:
    """`tile` as an array, if it has `shape`, this rank's under `layout`, and `dtype`, if given."""
    if shape is None:
        if tile is not None:
            raise RedistError(
                f"{name} must be None on a rank outside the mesh of {layout} ({layout.mesh}), "
                f"got {_describe(tile)}; if this rank should hold a tile, use a mesh that has it"
            )
        return None
    try:
        array = as_array(tile, to_write=to_write)
    except NO_ARRAY as error:
        raise RedistError(
            f"{name} must be an array on the host, with the buffer protocol or DLPack, of shape "
            f"{shape}: this rank's tile of {layout}; got {_describe(tile)} ({error})"
        ) from None
    if array.shape != shape:
        raise RedistError(
            f"{name} has shape {array.shape}, but this rank's tile of {layout} has shape {shape}"
        )
    if dtype is not None and array.dtype != dtype:
        raise RedistError(
            f"{name} has dtype {array.dtype}, but the plan is for {dtype}; convert it, or plan "
            "again"
        )
    return array


check_out = partial(check_tile, to_write=True)


class Claims:
    """The arrays that one call on `rank` reads and writes, by name, for `check_writable`."""

    def __init__(self, rank: int, order: str = "C") -> None:
        self._rank, self._order = rank, order
        self.read: dict[str, Array] = {}
        self.written: dict[str, Array] = {}

    def add(
        self, plan: AnyPlan, tile: Any, out: Any, name: str, at: str
    ) -> tuple[Array | None, Array | None]:
        """The arguments `name` and "out", or their parts `at` a path, as arrays that fit `plan`.

        An `out` of None stays so, unless the plan is in place.
        """
        name, in_place, rank = name + at, plan.schedule.in_place, self._rank
        shape = shape_on(plan.src, rank)
        tile = check_tile(tile, name, plan.src, shape, plan.dtype, to_write=in_place)
        if out is not None:
            out = check_out(out, "out" + at, plan.dst, shape_on(plan.dst, rank), plan.dtype)
        if in_place and tile is not None:
            out = _overlaid(tile, out, plan.dst.local_shape(rank), (name, "out" + at), self._order)
            self.written[name] = max(tile, out, key=np.size)
            return tile, out
        if out is not None:
            self.written["out" + at] = out
        if tile is not None and (out is None or not _share_interior(plan, tile, out, rank)):
            self.read[name] = tile
        return tile, out


def _share_interior(plan: AnyPlan, tile: Array, out: Array, rank: int) -> bool:
    """Whether `tile` and `out` share their interior, so that a move only reads or only writes their
    ghost cells. Interiors that overlap would be added to while peers read them."""
    src, dst = plan.src, plan.dst
    if without_halo(src) != without_halo(dst):
        return False
    if not (
        halo_of(dst) if plan.op == "copy" else (halo_of(src) or halo_of(dst)) and has_owners(src)
    ):
        return False
    old, new = (
        array[halo.inside(rank)] if (halo := halo_of(end)) and array.ndim else array
        for array, end in ((tile, src), (out, dst))
    )
    return not old.size or coincide(old, new)


def _overlaid(
    tile: Array, out: Array | None, shape: Shape, names: tuple[str, str], order: Any
) -> Array:
    """The result of `strategy="in_place"`, as a view of the memory of `tile`."""
    size = math.prod(shape)
    for name, array in zip(names, (tile, out), strict=True):
        if array is not None and not (array.flags[order] and array.flags.writeable):
            raise refusal(
                f"needs {name} to be writable, and contiguous in order {order!r}; prepare() "
                "takes either order"
            )
    if out is None and size <= tile.size:
        return tile.reshape(-1, order=order)[:size].reshape(shape, order=order)
    if out is None or (size and tile.size and address(out) != address(tile)):
        raise refusal(
            f"needs {names[1]}, of shape {shape}, to start where {names[0]} does; make both from "
            f"one flat buffer of {max(size, tile.size)} elements, as buffer[:n].reshape(shape)"
        )
    return out


def check_writable(written: Mapping[str, Array], read: Mapping[str, Array]) -> None:
    """Refuse to write an array, known by its name, that overlaps itself or any other."""
    for name, out in written.items():
        if not out.flags.writeable:
            raise RedistError(f"{name} must be a writable array, but it is read-only")
        if overlaps.itself(out):
            raise RedistError(f"{name} has strides {out.strides}, so its elements overlap; copy it")
    if pair := overlaps.find(written, read):
        raise RedistError(f"{' overlaps '.join(pair)}; pass another array, or None for a new one")


def _describe(value: object) -> str:
    if value is None:
        return "None"
    shape = getattr(value, "shape", None)
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return show(value) if shape is None else f"a {kind} of shape {show(shape)}"
