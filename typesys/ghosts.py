"""The halos that JAX holds: one even tile on every device, with the same ghost cells around it.

As for a collective, the table of such a halo is given by formula. Its rows make up *zones*: a box
of ghost cells that is the same in every tile, and belongs to the tile some places on. Each set of
replicas keeps to itself. Layouts here are those of the padded tiles side by side.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from redist.typesys.chunks import Box
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints

_Strip = tuple[int, slice, slice]  # one dimension of a zone: its shift, `ghosts` and `owned`


class Zone(NamedTuple):
    """The cells `ghosts` of the positions `holders` are copies of the cells `owned` of `owners`."""

    ghosts: Box
    owned: Box
    holders: Ints
    owners: Ints


class Ghosts(NamedTuple):
    """A halo without its layout: for each dimension `(before, after, periodic)`."""

    dims: tuple[tuple[int, int, bool], ...]
    corners: bool = True

    @property
    def widths(self) -> list[tuple[int, int]]:
        return [dim[:2] for dim in self.dims]

    @property
    def any(self) -> bool:
        return any(map(any, self.widths))

    def batched(self, dim: int) -> "Ghosts":
        return self._replace(dims=(*self.dims[:dim], (0, 0, False), *self.dims[dim:]))

    def added(self, shape: Shape, layout: Layout, sign: int = 1) -> Shape:
        """`shape` with the ghost cells of all tiles of `layout`, or for a `sign` of -1 without."""
        dims = zip(shape, layout.partitions, self.widths, strict=False)
        return tuple(size + sign * cut.parts * sum(sides) for size, cut, sides in dims)

    def interior(self, tile: Shape) -> Box:
        return tuple(slice(a, n - b) for n, (a, b) in zip(tile, self.widths, strict=True))

    def face(self, layout: Layout, d: int, *, relayed: bool = False) -> list[Zone]:
        """The zones that stick out of dimension `d`, and of none before it, in row-major order.

        If the later faces have been filled, the corners can be `relayed` with their neighbours.
        """
        tile = layout.tile_shape
        strips = [[(0, cells, cells)] for cells in self.interior(tile)]
        strips[d] = [strip for strip in self._strips(d, tile[d]) if strip[0]]
        for k in range(d + 1, len(tile)) if self.corners else ():
            whole = slice(0, tile[k])
            strips[k] = [(0, whole, whole)] if relayed else list(self._strips(k, tile[k]))
        return [self._zone(layout, each) for each in itertools.product(*strips)]

    def _strips(self, d: int, padded: int) -> Iterator[_Strip]:
        before, after, _ = self.dims[d]
        n = padded - before - after
        for shift in range(-before // n, (n + after - 1) // n + 1):
            start = before + shift * n
            low, high = max(start, 0), min(start + n, padded)
            yield shift, slice(low, high), slice(low - shift * n, high - shift * n)

    def _zone(self, layout: Layout, strips: Sequence[_Strip]) -> Zone:
        shifts, ghosts, owned = zip(*strips, strict=True)
        tiles, counts = layout.held, [cut.parts for cut in layout.partitions]
        parts = np.column_stack([dim.part for dim in tiles.dims])
        grid = np.empty((*counts, tiles.copies[0]), np.int64)
        grid[*parts.T, tiles.place] = np.arange(layout.mesh.size)
        wrapped, periodic = (parts + shifts) % counts, [dim[2] for dim in self.dims]
        holders = np.flatnonzero(((wrapped == parts + shifts) | periodic).all(axis=1))
        return Zone(ghosts, owned, holders, grid[*wrapped.T, tiles.place][holders])


class Halos(NamedTuple):
    """The ghost cells of a move's two ends. It fills the target's, or else `adds` the source's."""

    src: Ghosts
    dst: Ghosts
    adds: bool = False


def sums(layout: Layout, zones: Sequence[Zone]) -> Iterator[tuple[Box, Ints, Ints]]:
    """Boxes of the interior, each with the zones that it is in, and in which order each position
    adds those. That is the table's order, by the holders' tiles, so all back ends round alike."""
    holder = np.full((layout.mesh.size, len(zones)), layout.mesh.size)
    for k, zone in enumerate(zones):
        holder[zone.owners, k] = layout.held.first[zone.holders]
    bounds = np.array([[(each.start, each.stop) for each in zone.owned] for zone in zones])
    edges = (np.unique(dim).tolist() for dim in bounds.swapaxes(0, 1))
    for box in itertools.product(*map(itertools.pairwise, edges)):
        starts, stops = np.transpose(box)
        among = np.flatnonzero(((bounds[..., 0] <= starts) & (stops <= bounds[..., 1])).all(axis=1))
        if len(among):
            order = np.argsort(holder[:, among], axis=1, kind="stable")
            yield tuple(itertools.starmap(slice, box)), among, order
