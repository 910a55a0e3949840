"""The halos that JAX holds: one even tile on every device, with the same ghost cells around it.

Such a halo is a few *zones*: the tiles themselves, and on each side a strip of the tiles shifted
by one place, or by more. A zone has no element twice, so its messages are those of a plain tiling,
and zones that are added one after another give every replica the same rounding.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from redist.typesys import transfers
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Mesh
from redist.typesys.tiling import Dimension, Tiling
from redist.typesys.transfers import Transfers


class Ghosts(NamedTuple):
    """A halo without its layout: for each dimension `(before, after, periodic)`."""

    dims: tuple[tuple[int, int, bool], ...]
    corners: bool = True

    @property
    def any(self) -> bool:
        return any(before or after for before, after, _ in self.dims)

    @property
    def has_blanks(self) -> bool:
        return not (self.corners and all(ring or not (a or b) for a, b, ring in self.dims))

    def batched(self, dim: int) -> "Ghosts":
        return self._replace(dims=(*self.dims[:dim], (0, 0, False), *self.dims[dim:]))

    def added(self, shape: Shape, layout: Layout, sign: int = 1) -> Shape:
        """`shape` with the ghost cells of all tiles of `layout`, or for a `sign` of -1 without."""
        dims = zip(shape, layout.partitions, self.dims, strict=False)
        return tuple(size + sign * cut.parts * sum(widths[:2]) for size, cut, widths in dims)

    def zones(self, layout: Layout) -> list[Tiling]:
        """Those around the tiles of `layout`, the interior first."""
        dims = [dict(_strips(*each)) for each in zip(layout.held.dims, self.dims, strict=True)]
        return [
            Tiling(layout.mesh, tuple(map(dict.__getitem__, dims, shifts)), exact=True)
            for shifts in sorted(itertools.product(*dims), key=np.count_nonzero)
            if self.corners or np.count_nonzero(shifts) < 2
        ]


def _strips(tiles: Dimension, ghosts: tuple[int, int, bool]) -> Iterator[tuple[int, Dimension]]:
    """For each shift, what a padded tile has of the tile so many places on."""
    (before, after, periodic), part, n = ghosts, np.arange(len(tiles.lengths)), tiles.lengths[0]
    if not (before or after):
        yield 0, tiles
        return
    for shift in range(-before // n, (n + after - 1) // n + 1):
        low, high = max(shift * n, -before), min(shift * n + n, n + after)
        owner = (part + shift) % len(part)
        length = (high - low) * (periodic | (owner == part + shift))
        row = part, (owner - shift) * n + low, length, 1, 0, before + low, 0
        yield shift, Dimension(tiles.part, tiles.lengths + before + after, row)


class Halos(NamedTuple):
    """The ghost cells of a move's two ends. It fills the target's, or else `adds` the source's.

    `mesh` is the target's, where a program has those devices in another order.
    """

    src: Ghosts
    dst: Ghosts
    adds: bool = False
    mesh: Mesh | None = None


class Turn(NamedTuple):
    """A round whose rows have one extent. One that is `inside` reads the target, too."""

    table: Transfers
    inside: bool
    adds: bool


def turns(src: Layout, dst: Layout, halos: Halos) -> tuple[bool, list[Turn]]:
    """Whether the source's interior is in its place, and the rounds. The layouts are those of
    the padded tiles side by side. Each set of replicas keeps to itself."""
    old, new = (
        Layout(end.mesh, around.added(end.shape, end, -1), end.axes)
        for end, around in ((src, halos.src), (dst, halos.dst))
    )
    if not old.tile_size:
        return False, []
    (given, *addends), (interior, *wanted) = halos.src.zones(old), halos.dst.zones(new)
    first = transfers.between(given, interior, shared=old.free)
    stays = bool(first.local.all())
    update = stays and halos.src == halos.dst and src.tile_shape == dst.tile_shape
    # Once a reshard has brought the interior, each zone takes one round from there.
    inside = update or not (stays or halos.adds)
    owners, free = (interior, new.free) if inside else (given, old.free)
    pairs = [(a, interior) for a in addends] if halos.adds else [(owners, b) for b in wanted]
    found = [] if update else [Turn(rows, False, False) for rows in _rounds(first)]
    for pair in pairs:
        table = transfers.between(*pair, shared=free)
        found += [Turn(rows, inside, halos.adds) for rows in _rounds(table)]
    return update, found


def _rounds(table: Transfers) -> list[Transfers]:
    """None of them pads a message."""
    kinds = np.unique(np.column_stack([~table.local, table.extent]), axis=0, return_inverse=True)[1]
    return [rows for k in np.unique(kinds) for rows in table.select(kinds.ravel() == k).rounds()]
