"""Layouts: the types of distributed arrays. A layout denotes a map from device to index box."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from redist.typesys import interop, limits, subaxes
from redist.typesys.errors import RedistError, integer, sequence, show
from redist.typesys.mesh import Mesh
from redist.typesys.partition import Partition
from redist.typesys.subaxes import Number, SubAxes, SubAxis
from redist.typesys.text import notation
from redist.typesys.text.notation import Axes
from redist.typesys.text.pictures import svg
from redist.typesys.tiling import Dimension, Tiling

Shape = tuple[int, ...]
Split = str | tuple[str | tuple[int, ...], ...]

_NAMED_SPLITS = {"ceil": Partition.ceil, "balanced": Partition.balanced}


@dataclass(frozen=True, init=False)
class Layout:
    """How an array lies on a mesh.

    Args:
        mesh: the devices.
        shape: the global shape.
        spec: for each dimension None, an axis name, or several names from major to minor; or a
            `PartitionSpec`. Tiles are replicated over the axes that it leaves out.
        unreduced: axes over which the devices hold partial sums.
        split: how a dimension that its axes do not divide is cut. "ceil" is JAX's way and
            "balanced" that of `numpy.array_split`; or give one entry for each dimension, either
            such a name or the tile sizes.

    >>> layout = Layout(Mesh({"x": 4, "y": 2}), (16, 10), ("y", "x"), split="balanced")
    >>> print(layout)
    [16@y, 10@x/balanced]
    >>> layout.index(5)
    (slice(8, 16, None), slice(6, 8, None))
    """

    mesh: Mesh
    shape: Shape
    axes: tuple[Axes, ...]  # as written, with any axes of size 1
    unreduced: Axes
    partitions: tuple[Partition, ...]
    split: Split = field(compare=False)
    # The canonical sub-axes that split each dimension, that hold addends, and that hold replicas.
    dims: tuple[SubAxes, ...] = field(compare=False)
    sums: SubAxes = field(compare=False)
    free: SubAxes = field(compare=False)

    def __init__(
        self,
        mesh: Mesh,
        shape: Sequence[int],
        spec: Any = (),
        *,
        unreduced: Iterable[str | SubAxis] = (),
        split: str | Sequence[Any] = "ceil",
    ) -> None:
        _check_mesh(mesh)
        sizes = checked_shape(shape)
        summed = _unordered_axes(unreduced, mesh)
        if hasattr(spec, "unreduced") and hasattr(spec, "reduced"):  # a `PartitionSpec`
            summed += tuple(a for a in _unordered_axes(spec.unreduced, mesh) if a not in summed)
            spec = tuple(spec.partitions)  # with unreduced axes, it refuses to be iterated
        axes = _spec(spec, sizes)
        dims = tuple(subaxes.canonical(notation.resolve(names, mesh)) for names in axes)
        sums = subaxes.canonical_set(notation.resolve(summed, mesh))
        free = subaxes.complement(sum(dims, sums), mesh.size)
        used = sum(axes, summed)
        if free is None or len(set(used)) < len(used):
            raise _overlap_error(used, mesh)
        splits = _splits(split, len(sizes))
        partitions = tuple(
            _partition(d, sizes[d], subaxes.size(dims[d]), how) for d, how in enumerate(splits)
        )
        vars(self).update(
            mesh=mesh,
            shape=sizes,
            axes=tuple(_normal(*pair, mesh) for pair in zip(axes, dims, strict=True)),
            unreduced=_unordered_axes(_normal(summed, sums, mesh), mesh),
            partitions=partitions,
            split=split
            if isinstance(split, str)
            else tuple(map(_public_split, splits, partitions)),
            dims=dims,
            sums=sums,
            free=free,
        )

    @classmethod
    def parse(cls, text: str, mesh: Mesh) -> "Layout":
        """Read the notation that `str` and `jax.typeof` print. A dtype in front is passed over.

        >>> Layout.parse("f32[16, 16@(x,y)]", Mesh({"x": 4, "y": 2})).spec
        (None, ('x', 'y'))
        """
        _check_mesh(mesh)
        _, dims, unreduced = notation.parse_layout(text, mesh)
        shape, spec, split = zip(*dims, strict=True) if dims else ((), (), ())
        plain = all(how == "ceil" for how in split)
        return cls(mesh, shape, spec, unreduced=unreduced, split="ceil" if plain else split)

    @classmethod
    def from_jax(cls, sharding: Any, shape: Sequence[int]) -> "Layout":
        """The layout of an array of `shape` under a `NamedSharding` or on a single device."""
        mesh, spec = interop.read_sharding(sharding)
        return cls(mesh, shape, spec)

    def to_jax(self) -> Any:
        """This layout as a `NamedSharding`, on `jax.set_mesh`'s mesh if that matches."""
        return self._to_jax_near(None)

    def _to_jax_near(self, device: Any) -> Any:
        if any(isinstance(axis, SubAxis) for axis in sum(self.axes, self.unreduced)):
            raise RedistError(f"JAX cannot represent the sub-axes of {self}; split the mesh's axes")
        if not all(partition.is_ceil for partition in self.partitions):
            raise RedistError(f"JAX cannot represent the tiles of {self}; it has only split='ceil'")
        return interop.named_sharding(self.mesh, self.spec, self.unreduced, device)

    @property
    def spec(self) -> tuple[Any, ...]:
        """One entry for each dimension, as in a `PartitionSpec`."""
        return tuple(names[0] if len(names) == 1 else names or None for names in self.axes)

    @cached_property
    def tile_shape(self) -> Shape:
        """The shape of the largest tile."""
        return tuple(partition.longest for partition in self.partitions)

    @property
    def padded_shape(self) -> Shape:
        """The global shape if every tile were the largest."""
        return tuple(partition.longest * partition.parts for partition in self.partitions)

    def index(self, device: Any) -> tuple[slice, ...]:
        """The box of the global array that `device` holds."""
        box = self.box(self.mesh.position(device))
        return tuple(slice(int(start), int(stop)) for start, stop in box)

    def local_shape(self, device: Any) -> Shape:
        """The shape of `device`'s tile."""
        return tuple(part.stop - part.start for part in self.index(device))

    def box(self, position: Number) -> list[tuple[Number, Number]]:
        """The start and stop, in each dimension, of the tile at `position`."""
        tiles = (subaxes.coordinate(number, position) for number in self.dims)
        return [
            (partition.start(t), partition.start(t + 1))
            for partition, t in zip(self.partitions, tiles, strict=True)
        ]

    @property
    def tile_size(self) -> int:
        return math.prod(self.tile_shape)

    @cached_property
    def even(self) -> bool:
        return all(partition.even for partition in self.partitions)

    @property
    def held(self) -> Tiling:
        """What each tile gets as a target."""
        return _tiling(self)

    @property
    def read(self) -> Tiling:
        """What each tile gives as a source, which is the same."""
        return _tiling(self)

    def _repr_svg_(self) -> str:
        return svg.of_layout(self)

    def __str__(self) -> str:
        return notation.format_layout(self.mesh, self.axes, self.partitions, self.unreduced)

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r}, {self.mesh!r})"


@functools.lru_cache(maxsize=16)
def _tiling(layout: Layout) -> Tiling:
    everyone, dims = np.arange(layout.mesh.size), []
    for axes, box in zip(layout.dims, layout.box(everyone), strict=True):
        part, parts = subaxes.coordinate(axes, everyone), np.arange(subaxes.size(axes))
        start, stop = bounds = np.zeros((2, len(parts)), np.int64)
        bounds[:, part] = box
        dims.append(Dimension(part, stop - start, (parts, start, stop - start, 1, 0, 0, 0)))
    return Tiling(layout.mesh, tuple(dims), exact=True)


def _check_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise RedistError(
            f"mesh must be a redist.Mesh, got {show(mesh)}; for a JAX mesh, use Layout.from_jax"
        )


def checked_shape(shape: object) -> Shape:
    sizes = sequence(shape, "shape", "(16, 8)")
    limits.check(len(sizes), limits.RANK, "the rank")
    sizes = tuple(integer(n, f"dimension {d} of the shape") for d, n in enumerate(sizes))
    limits.check(math.prod(n or 1 for n in sizes), limits.ELEMENTS, "the number of elements")
    return sizes


def _axes(entry: Any, what: str) -> Axes:
    if entry is None:
        return ()
    if isinstance(entry, str | SubAxis):
        return (entry,)
    return sequence(entry, f"{what}, unless None or an axis name,", "('x', 'y')")


def _spec(spec: object, shape: Shape) -> tuple[Axes, ...]:
    entries = () if spec is None else sequence(spec, "spec", "('x', None)")
    if len(entries) > len(shape):
        raise RedistError(
            f"spec {show(entries)} has {len(entries)} entries, but shape {shape} has rank "
            f"{len(shape)}; several axes on one dimension go in one tuple"
        )
    axes = tuple(_axes(entry, f"entry {d} of the spec") for d, entry in enumerate(entries))
    return axes + ((),) * (len(shape) - len(axes))


def _unordered_axes(axes: Any, mesh: Mesh) -> Axes:
    """Axes whose order means nothing, in the mesh's order."""
    names = _axes(sorted(axes, key=str) if isinstance(axes, set | frozenset) else axes, "unreduced")
    notation.resolve(names, mesh)
    order = {name: place for place, name in enumerate(mesh.subaxes)}
    return tuple(sorted(names, key=lambda a: order[a] if isinstance(a, str) else len(order)))


def _normal(axes: Axes, canonical: SubAxes, mesh: Mesh) -> Axes:
    """Names stay as written; sub-axes take their one canonical form."""
    return axes if all(isinstance(a, str) for a in axes) else notation.name_axes(canonical, mesh)


def _overlap_error(used: Axes, mesh: Mesh) -> RedistError:
    for axis in used:
        if isinstance(axis, str) and used.count(axis) > 1:
            return RedistError(
                f"mesh axis {show(axis)} is used more than once; an axis may split one dimension "
                "or be unreduced, once"
            )
    return RedistError(f"the sub-axes {notation.format_axes(used, mesh)} overlap or do not nest")


def _splits(split: object, rank: int) -> tuple[Any, ...]:
    if isinstance(split, str):
        _partition(0, 0, 1, split)  # a wrong name is an error at rank 0 too
        return (split,) * rank
    entries = sequence(split, "split, unless 'ceil' or 'balanced',", "((3, 7), 'balanced')")
    if len(entries) != rank:
        raise RedistError(f"split {show(split)} must have one entry for each of {rank} dimensions")
    return entries


def _partition(dim: int, size: int, parts: int, how: object) -> Partition:
    if isinstance(how, str):
        if how not in _NAMED_SPLITS:
            raise RedistError(f"unknown split {show(how)}; use 'ceil', 'balanced' or tile sizes")
        return _NAMED_SPLITS[how](size, parts)
    if isinstance(how, Partition):
        if (how.size, how.parts) != (size, parts) or how.longest * parts < size:
            raise RedistError(
                f"{parts} tiles of {how.longest} do not cover dimension {dim} ({size})"
            )
        return how
    given = sequence(how, f"the split of dimension {dim}, unless a name,", "(3, 7)")
    lengths = [integer(n, f"a tile size of dimension {dim}") for n in given]
    if len(lengths) != parts or sum(lengths) != size:
        raise RedistError(
            f"the split of dimension {dim} must be {parts} tile sizes that add up to {size}, "
            f"got {show(given)}"
        )
    return Partition.listed(lengths)


def _public_split(how: object, partition: Partition) -> str | tuple[int, ...]:
    if isinstance(how, str):
        return how
    return "ceil" if isinstance(how, Partition) and partition.is_ceil else partition.lengths()
