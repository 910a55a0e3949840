"""`redist.CustomLayout`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from redist.typesys import coverage
from redist.typesys.custom import slices
from redist.typesys.custom.forms import BlockCyclic, Form, Haloed, ListedTiles
from redist.typesys.errors import RedistError, show
from redist.typesys.layout import Layout, Shape, checked_shape
from redist.typesys.mesh import Mesh
from redist.typesys.subaxes import SubAxes
from redist.typesys.text.pictures import svg
from redist.typesys.tiling import Tiling


@dataclass(frozen=True, init=False)
class CustomLayout:
    """A layout in which each device has any slices of each dimension. JAX takes only halos.

    Tiles may overlap, and need not cover the array: a source must only hold what the target needs.

    Args:
        shape: the global shape.
        tiles: each device's index: a tuple that has for each dimension a slice, or a list of
            slices that are laid end to end. A slice means what it does in NumPy.

    >>> layout = CustomLayout((6, 8), {0: (slice(0, 4), [slice(0, 2), slice(5, 8)]), 1: ...})
    >>> layout.local_shape(0), layout.local_shape(1)
    ((4, 5), (6, 8))
    """

    form: Form

    sums: ClassVar[SubAxes] = ()
    even: ClassVar[bool] = False

    def __init__(self, shape: Sequence[int], tiles: Mapping[Any, Any]) -> None:
        vars(self).update(form=ListedTiles.of(checked_shape(shape), tiles))

    @classmethod
    def block_cyclic(
        cls,
        shape: Sequence[int],
        blocks: Sequence[int] | int,
        grid: Sequence[int],
        first: Sequence[int] | None = None,
        order: str = "C",
        ranks: Sequence[int] | None = None,
    ) -> Self:
        """ScaLAPACK's layout, for any rank: blocks are dealt in turn to a grid of devices.

        Args:
            shape: the global shape.
            blocks: the shape of a block: MB and NB.
            grid: the shape of the grid: NPROW and NPCOL.
            first: the place in the grid that has the first block: RSRC and CSRC.
            order: "C" numbers the grid's devices row by row, and "F" column by column.
            ranks: the ids of the grid's devices, in that order; by default 0, 1, 2 and so on.

        >>> CustomLayout.block_cyclic((9, 9), (2, 2), (2, 3)).index(1)[1]
        [slice(2, 4, None), slice(8, 9, None)]
        """
        return cls.of(BlockCyclic.of(checked_shape(shape), blocks, grid, first, order, ranks))

    @classmethod
    def with_halo(
        cls,
        layout: "AnyLayout",
        widths: Sequence[int | tuple[int, int]] | int,
        periodic: Sequence[bool] | bool = False,
        corners: bool = True,
        clip: Sequence[bool] | bool = False,
    ) -> Self:
        """`layout`, with ghost cells around every tile.

        In a target they are filled, but for those past an edge that is not periodic. In a source
        they are never read. With `op="add"` it is the other way round: a source's are added to
        their owners, and a target's become zero.

        Args:
            layout: the tiles without ghost cells.
            widths: the number of ghost cells on each side: one number, or for each dimension a
                number or (before, after).
            periodic: whether the array wraps around: one flag, or one for each dimension.
            corners: whether to use the ghost cells that stick out in several dimensions. A star
                stencil needs none. They have their places in the tile either way.
            clip: whether a tile has no ghost cells past an edge that is not periodic: one flag, or
                one for each dimension.

        >>> rows = Layout(Mesh({"x": 2}), (8, 8), ("x", None))
        >>> CustomLayout.with_halo(rows, (1, 0), periodic=True).index(0)
        ([slice(7, 8, None), slice(0, 5, None)], slice(0, 8, None))
        """
        if not isinstance(layout, AnyLayout):
            raise RedistError(f"layout must be a redist.Layout or CustomLayout, got {show(layout)}")
        inner = layout.form if isinstance(layout, CustomLayout) else layout
        return cls.of(Haloed.of(inner, widths, periodic, corners, clip))

    @classmethod
    def of(cls, form: Form) -> Self:
        layout = cls.__new__(cls)
        vars(layout).update(form=form)
        return layout

    @property
    def shape(self) -> Shape:
        """The global shape."""
        return self.form.shape

    @property
    def mesh(self) -> Mesh:
        return self.form.mesh

    @property
    def held(self) -> Tiling:
        """What each tile gets as a target."""
        return self.form.held

    @property
    def read(self) -> Tiling:
        """What each tile gives as a source: no ghost cell, and no index twice."""
        return self.form.read

    @property
    def filled(self) -> tuple[Tiling, ...]:
        """`held` in parts that do not meet, less any corners that stay empty."""
        halo = halo_of(self)
        return (halo.interior, *halo.faces) if halo and not halo.corners else (self.held,)

    def local_shape(self, device: Any) -> Shape:
        """The shape of `device`'s tile, with any ghost cells."""
        return tuple(self.held.shapes[self.mesh.position(device)].tolist())

    def index(self, device: Any) -> slices.Index:
        """For each dimension, the slice or the list of slices that `device` holds.

        `array[layout.index(device)]` is its tile, less any ghost cells past an edge of the array.
        """
        return slices.to_index(self.held.region(self.mesh.position(device)), self.shape)

    @cached_property
    def tile_shape(self) -> Shape:
        shapes = self.held.shapes
        return tuple(shapes[shapes.prod(axis=1).argmax()].tolist())

    @property
    def tile_size(self) -> int:
        return math.prod(self.tile_shape)

    @cached_property
    def _hash(self) -> int:
        return hash(self.form)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (self.form,)

    def _repr_svg_(self) -> str:
        return svg.of_layout(self)

    def __str__(self) -> str:
        return str(self.form)

    def __repr__(self) -> str:
        return repr(self.form)


AnyLayout = Layout | CustomLayout

# Steps and plans are generic in their layouts, so that a bare `Step` or `Plan` is one on meshes.
if TYPE_CHECKING:
    import typing_extensions

    End = typing_extensions.TypeVar("End", bound=AnyLayout, covariant=True, default=Layout)
else:  # Python has defaults from 3.13 on
    End = TypeVar("End")


def halo_of(layout: AnyLayout) -> Haloed | None:
    form = layout.form if isinstance(layout, CustomLayout) else None
    return form if isinstance(form, Haloed) else None


def without_halo(layout: AnyLayout) -> AnyLayout:
    if not (halo := halo_of(layout)):
        return layout
    return halo.inner if isinstance(halo.inner, Layout) else CustomLayout.of(halo.inner)


def has_owners(layout: AnyLayout) -> bool:
    """Whether each element is in the interior of just one tile, and of that tile's replicas."""
    inner, size = without_halo(layout), math.prod(layout.shape)
    once = inner.held.exact or sum(map(math.prod, inner.held.shapes.tolist())) == size
    return once and coverage.covers(inner.read, size)


def interior(layout: AnyLayout) -> Tiling:
    """What a tile holds besides its ghost cells."""
    return halo.interior if (halo := halo_of(layout)) else layout.held


def filled(layout: AnyLayout) -> tuple[Tiling, ...]:
    """What a move writes of a target, in parts that do not meet."""
    return layout.filled if isinstance(layout, CustomLayout) else (layout.held,)


def summands(layout: AnyLayout) -> tuple[Tiling, ...]:
    """What `op="add"` reads of a source: its interior, and then any faces."""
    parts = interior(layout), *(halo.faces if (halo := halo_of(layout)) else ())
    return parts if parts[0].exact else tuple(replace(part, replicas=False) for part in parts)


def has_blanks(layout: AnyLayout) -> bool:
    """Whether a tile may have ghost cells that no move fills: corners, or those past an edge."""
    if not (halo := halo_of(layout)):
        return False
    dims = zip(halo.widths, halo.periodic, halo.shape, strict=True)
    return not halo.corners or any(any(width) and not (ring and n) for width, ring, n in dims)
