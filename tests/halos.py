"""Random halos, and what filling and adding make of them, by NumPy alone.

A layout's cells are arrays with the number of the element in each cell of each tile, or -1.
"""

import math
from typing import NamedTuple

import numpy as np

from redist import CustomLayout, Layout, Mesh


class Cells(NamedTuple):
    layout: object
    used: dict  # the interior, and the ghost cells that moves use
    interior: dict
    counted: list  # one device of each set of replicas
    twin: dict  # for each device, its replica among those


def random_inner(rng, size, shape):
    """A layout with plain tiles, and the first replica of each device's."""
    ranks = rng.permutation(size)[: rng.choice([size, rng.integers(1, size + 1)])].tolist()
    if rng.random() < 0.2:  # boxes that may overlap, be equal, or leave gaps
        bounds = np.sort(rng.integers(0, np.add(shape, 1), (len(ranks), 2, len(shape))), axis=1)
        boxes = [tuple(map(slice, *each.tolist())) for each in bounds]
        boxes[0] = boxes[-1] if rng.random() < 0.3 else tuple(map(slice, shape))
        return CustomLayout(shape, dict(zip(ranks, boxes, strict=True))), {r: r for r in ranks}
    first = int(rng.choice([n for n in range(1, len(ranks) + 1) if len(ranks) % n == 0]))
    mesh = Mesh({"x": first, "y": len(ranks) // first}, ranks)
    dims = rng.integers(-1, len(shape), 2)
    spec = [[a for a, dim in zip("xy", dims, strict=True) if dim == d] for d in range(len(shape))]
    layout = Layout(mesh, shape, spec, split=str(rng.choice(["ceil", "balanced"])))
    if min(dims) >= 0 and rng.random() < 0.2:
        return CustomLayout(shape, {r: layout.index(r) for r in ranks}), {r: r for r in ranks}
    grid = np.reshape(ranks, (first, -1))
    return layout, {int(r): int(grid[*(at * (dims >= 0))]) for at, r in np.ndenumerate(grid)}


def cells(inner, twin, widths=0, periodic=False, corners=True, clip=False):
    """Those of `inner` with such a halo, or without one if there are no widths."""
    shape, rank = inner.shape, len(inner.shape)
    layout = CustomLayout.with_halo(inner, widths, periodic, corners, clip) if widths else inner
    widths, periodic, clip = (
        widths or [(0, 0)] * rank,
        *np.broadcast_arrays(periodic, clip, shape)[:2],
    )
    padded = np.arange(math.prod(shape)).reshape(shape)
    for d in range(rank):
        pads = [widths[d] if k == d else (0, 0) for k in range(rank)]
        wraps = periodic[d] and shape[d]
        padded = np.pad(padded, pads, "wrap") if wraps else np.pad(padded, pads, constant_values=-1)
    used, interior = {}, {}
    for device in inner.mesh.devices:
        sides, ghosts = [], []
        for d, own in enumerate(inner.index(device)):
            if isinstance(inner, CustomLayout) and any(widths[d]):  # an empty tile has a place too
                own = slice(start := layout.form.start(device, d), start + own.stop - own.start)
            at = np.arange(own.start - widths[d][0], own.stop + widths[d][1])
            at = at[(at >= 0) & (at < shape[d])] if clip[d] and not periodic[d] else at
            sides.append(at + widths[d][0])
            ghosts.append(((at < own.start) | (at >= own.stop)).astype(int))
        tile, outside = padded[np.ix_(*sides)], sum(np.ix_(*ghosts))
        used[device] = np.where(corners | (outside < 2), tile, -1)
        interior[device] = np.where(outside == 0, tile, -1)
    return Cells(layout, used, interior, sorted({*twin.values()}), twin)


def random_halo(rng, inner, twin):
    rank = len(inner.shape)
    widths = rng.choice([0, 1, 1, 2, 2, 7], (rank, 2))
    flags = rng.integers(2, size=(2, rank)).tolist()
    return cells(inner, twin, widths.tolist(), flags[0], bool(rng.integers(2)), flags[1])


def taken(whole, where, otherwise=0.0):
    return {device: np.append(whole, otherwise)[each] for device, each in where.items()}


def given_and_wanted(rng, src, dst, op):
    """Whole numbers, whose sums are exact. What must not be read holds others."""
    whole = rng.integers(1, 1000, math.prod(src.layout.shape)).astype(float)
    if op == "copy":
        return taken(whole, src.interior, -5.0), taken(whole, dst.used)
    tiles = {d: rng.integers(1, 1000, src.used[d].shape).astype(float) for d in src.counted}
    total = np.zeros(whole.size + 1)
    for device, tile in tiles.items():
        np.add.at(total, src.used[device], tile)
    return {d: tiles[twin].copy() for d, twin in src.twin.items()}, taken(total[:-1], dst.interior)


def random_move(rng, size, op):
    """Two layouts, one of them a halo at least, the source's tiles and the target's."""
    while True:
        shape = rng.integers(1, 10, rng.integers(1, 4)).tolist()
        one = random_inner(rng, size, shape)
        other = one if rng.random() < 0.5 else random_inner(rng, size, shape)
        ends = [random_halo(rng, *one), random_halo(rng, *other)]
        ends[1] = ends[1] if rng.random() < 0.4 else cells(*other)
        src, dst = ends[:: rng.choice([1, -1])]
        held = np.concatenate([[-1], *(each.ravel() for each in src.interior.values())])
        if op == "add" or all(np.isin(each, held).all() for each in dst.used.values()):
            return src.layout, dst.layout, *given_and_wanted(rng, src, dst, op)
