"""What a layout means. This is the specification, so it uses none of the arithmetic it checks.

A device's coordinates are its position in the mesh, unravelled in row-major order. Its coordinates
on a dimension's axes, read major to minor, number its tile; those on the unreduced axes number its
addend. The device holds that box of that addend, and the array is the sum of all addends.

A custom layout is spelled out index by index, one dimension at a time.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from redist.typesys import AnyLayout, CustomLayout, Layout, Mesh, Partition, SubAxis
from redist.typesys.custom.forms import BlockCyclic, Excerpt, Form, Haloed
from redist.typesys.mesh import Ints
from redist.typesys.strided import StridedSlice
from redist.typesys.subaxes import Number

NONE = -1  # for a place that has no element to get or to give


class Holding(NamedTuple):
    """What one device holds: element `start + i` of addend `addend` at index i, up to `length`."""

    tile: list[Number]
    start: list[Number]
    length: list[Number]
    addend: Number


def holding(layout: Layout, position: Number) -> Holding:
    tiles = [_coordinate(_subaxes(axes, layout.mesh), position) for axes in layout.axes]
    dims = list(zip(layout.partitions, tiles, strict=True))
    starts, stops = ([edge(partition, tile + k) for partition, tile in dims] for k in (0, 1))
    lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    return Holding(tiles, starts, lengths, _coordinate(_unreduced(layout), position))


def addends(layout: Layout) -> int:
    return math.prod(axis.size for axis in _unreduced(layout))


def edge(partition: Partition, tile: Number) -> Number:
    """Where tile number `tile` starts, and the one before it ends."""
    if partition.style == "listed":
        return np.take(partition.bounds, tile)
    if partition.style == "balanced":
        short, longer = divmod(partition.size, partition.parts)
        return tile * short + np.minimum(tile, longer)
    # Later tiles are empty, and their products could overflow.
    full = -(-partition.size // max(partition.longest, 1))
    return np.minimum(np.minimum(tile, full) * partition.longest, partition.size)


def largest(layout: Layout) -> list[int]:
    """The shape of the largest tile."""
    return [int(np.diff(edge(each, np.arange(each.parts + 1))).max()) for each in layout.partitions]


def _subaxes(axes: Iterable[str | SubAxis], mesh: Mesh) -> list[SubAxis]:
    """Each whole axis as a sub-axis of the mesh."""
    names, sizes = list(mesh.shape), list(mesh.shape.values())
    return [
        SubAxis(math.prod(sizes[names.index(a) + 1 :]), mesh.shape[a]) if isinstance(a, str) else a
        for a in axes
    ]


def _unreduced(layout: Layout) -> list[SubAxis]:
    return sorted(_subaxes(layout.unreduced, layout.mesh), key=lambda a: (a.base, -a.stride))


def _coordinate(axes: Iterable[SubAxis], position: Number) -> Number:
    number = 0 * position
    for stride, size, base in axes:
        number = (
            number * size + (_coordinate(base, position) if base else position) // stride % size
        )
    return number


def indices(cuts: tuple[StridedSlice, ...]) -> Ints:
    grids = (
        np.add.outer(np.arange(s.runs) * s.stride, s.start + np.arange(s.length)) for s in cuts
    )
    return np.concatenate([grid.ravel() for grid in grids])


def elements(layout: AnyLayout | Form, device: int, *, ghosts: bool) -> list[Ints]:
    """For each dimension, the index in the array at each index of the device's tile."""
    form: Layout | Form | Excerpt
    form = layout.form if isinstance(layout, CustomLayout) else layout
    if isinstance(form, Layout):
        held = holding(form, form.mesh.position(device))
        return [start + np.arange(n) for start, n in zip(held.start, held.length, strict=True)]
    if isinstance(form, BlockCyclic):
        position = form.mesh.position(device)
        place = np.unravel_index(position, form.grid, "F" if form.order == "F" else "C")
        dims = zip(form.shape, form.blocks, form.grid, np.subtract(place, form.first), strict=True)
        return [_dealt(size, block, count, int(turn) % count) for size, block, count, turn in dims]
    if isinstance(form, Excerpt):
        return [_excerpted(form, k, device, ghosts) for k in range(len(form.shape))]
    if not isinstance(form, Haloed):
        sides = []
        for pairs in form.regions[form.mesh.position(device)]:
            listed, places = map(indices, zip(*pairs, strict=True))
            sides.append(listed[np.argsort(places)])
        return sides
    sides = elements(form.inner, device, ghosts=ghosts)
    for d, (size, (before, after)) in enumerate(zip(form.shape, form.widths, strict=True)):
        if before or after:
            inner = sides[d]
            start = inner[0] if len(inner) else form.start(device, d)
            at = np.arange(-before, len(inner) + after)
            around = (start + at) % size if form.periodic[d] and size else start + at
            exists = (around >= 0) & (around < size)
            used = exists & (ghosts | ((at >= 0) & (at < len(inner))))
            sides[d] = np.where(used, around, NONE)[exists | (not form.clip[d])]
    return sides


def is_star(layout: AnyLayout) -> bool:
    """Whether no move uses the ghost cells that stick out of a tile in several dimensions."""
    form = layout.form if isinstance(layout, CustomLayout) else None
    return isinstance(form, Haloed) and not form.corners


def copy_number(layout: AnyLayout, device: int) -> int:
    """For `op="add"`. Only replicas along a mesh's unused axes have the same."""
    form = layout.form if isinstance(layout, CustomLayout) else layout
    inner, position = form.inner if isinstance(form, Haloed) else form, form.mesh.position(device)
    if not isinstance(inner, Layout):
        return position
    return int(_coordinate(_subaxes(sum(inner.axes, ()), inner.mesh), position))


def _excerpted(excerpt: Excerpt, k: int, device: int, ghosts: bool) -> Ints:
    """From the first place of the inner tile that has an index of the excerpt, to the last."""
    if not (step := excerpt.steps[k]):
        return np.arange(excerpt.shape[k])

    def seen(ghosts: bool) -> Ints:
        side = elements(excerpt.inner, device, ghosts=ghosts)[excerpt.dims[k]]
        index, rest = np.divmod(side - excerpt.starts[k], step)
        inside = (side != NONE) & (rest == 0) & (index >= 0) & (index < excerpt.shape[k])
        return np.where(inside, index, NONE)

    places = np.flatnonzero(seen(True) != NONE)
    return seen(ghosts)[places[0] : places[-1] + 1] if len(places) else places


def _dealt(size: int, block: int, count: int, turn: int) -> Ints:
    starts = np.array(range(turn * block, size, count * block), np.int64)
    indices = np.add.outer(starts, np.arange(min(block, size))).ravel()
    return np.asarray(indices[indices < size])
