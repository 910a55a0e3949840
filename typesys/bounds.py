"""What a change of layout must move, whatever the plan: counts of elements.

Even layouts over the same devices have closed forms, whose cost follows the number of sub-axes.
The others are counted for all devices at once in NumPy.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from redist.typesys import addends, coverage, subaxes
from redist.typesys.custom import AnyLayout, CustomLayout
from redist.typesys.custom.layout import filled, halo_of, interior, summands
from redist.typesys.layout import Layout
from redist.typesys.mesh import Ints
from redist.typesys.subaxes import SubAxes


def held(layout: Layout) -> Ints:
    """The size of the tile at each position."""
    sizes = np.ones(layout.mesh.size, np.int64)
    for start, stop in layout.box(np.arange(layout.mesh.size)):
        sizes *= stop - start
    return sizes


def missing(src: AnyLayout, dst: AnyLayout) -> Ints:
    """For each position of `dst`, how much of its box that device does not hold in `src`."""
    if isinstance(src, CustomLayout) or isinstance(dst, CustomLayout):
        parts = (coverage.missing(src.read, new, keeps=not src.sums) for new in filled(dst))
        return np.asarray(sum(parts))
    there = src.mesh.positions(dst.mesh.ids)
    kept = (there >= 0).astype(np.int64)
    boxes = zip(src.box(there.clip(0)), dst.box(np.arange(dst.mesh.size)), strict=True)
    for (start, stop), (new_start, new_stop) in boxes:
        kept *= (np.minimum(stop, new_stop) - np.maximum(start, new_start)).clip(0)
    return held(dst) - kept


def added(src: AnyLayout, dst: AnyLayout) -> Ints:
    """For each position of `dst`, the copies of its elements that other tiles of `src` hold."""
    return np.asarray(sum(coverage.elsewhere(old, interior(dst)) for old in summands(src)))


def least_added(src: AnyLayout, dst: AnyLayout) -> int:
    """A lower bound for that: copies could be added on their way, but each sum must arrive."""
    busiest = int(added(src, dst).argmax())
    return coverage.shared_with_others(summands(src), interior(dst), busiest)


def most_missing(src: AnyLayout, dst: AnyLayout, emptied: SubAxes = ()) -> int:
    """The most that a device misses, of those that come first along the free sub-axes `emptied`."""
    if dst.tile_size == 0:
        return 0
    alike = src.even and dst.even and src.mesh.order == dst.mesh.order
    if alike and isinstance(src, Layout) and isinstance(dst, Layout):
        shares = [always_shares(a, b) for a, b in zip(src.dims, dst.dims, strict=True)]
        if False in shares:
            return dst.tile_size
        if None not in shares:
            return dst.tile_size - math.prod(map(min, src.tile_shape, dst.tile_shape))
    first = subaxes.coordinate(emptied, np.arange(dst.mesh.size)) == 0
    return int(missing(src, dst)[first].max())


def always_shares(a: SubAxes, b: SubAxes) -> bool | None:
    """Whether, on every device, the tile under one list lies inside that under the other.

    It does if one list begins with the other. If the first sub-axes to differ are independent, one
    device has the lowest value of one and the highest of the other, and its tiles do not meet.
    None is for sub-axes that differ and yet depend on each other.
    """
    for x, y in zip(subaxes.refine(a, b), subaxes.refine(b, a), strict=False):
        if x != y:
            return None if x.base or y.base or subaxes.overlap(x, y) else False
    return True


def same_tiles(a: AnyLayout, b: AnyLayout) -> bool:
    """Whether the two layouts give every device the same thing. Custom ones must be equal."""
    if isinstance(a, CustomLayout) or isinstance(b, CustomLayout):
        return a == b
    if a.partitions != b.partitions or a.sums != b.sums or a.mesh.size != b.mesh.size:
        return False
    if a.mesh.order == b.mesh.order:
        return a.dims == b.dims
    there, here = a.mesh.positions(b.mesh.ids), np.arange(b.mesh.size)
    return bool((there >= 0).all()) and all(
        np.array_equal(subaxes.coordinate(x, there), subaxes.coordinate(y, here))
        for x, y in zip((*a.dims, a.sums), (*b.dims, b.sums), strict=True)
    )


def lower_bound(src: AnyLayout, dst: AnyLayout) -> int:
    """The elements that the busiest device receives under any plan at all.

    Without sums, that is what it needs and does not hold. With sums nobody holds a result, so each
    device receives at least its tile. Also, an element with n addends and r copies takes n - 1
    messages before any device has its sum and r - 1 after, and some device gets its share of them.
    Nobody needs to receive the zeros in a target's new addends.
    """
    if isinstance(dst, CustomLayout):
        count = functools.partial(coverage.missing, src.read, keeps=not src.sums, once=True)
        if not (halo := halo_of(dst)) or halo.corners:
            return int(count(dst.held).max())
        # Each arm of a star is the interior, grown in one dimension.
        core = halo.interior
        arms = (
            replace(core, dims=(*core.dims[:d], dim, *core.dims[d + 1 :]))
            for d, dim in enumerate(halo.held.dims)
        )
        return int(np.max(count(core) + sum(count(arm) - count(core) for arm in arms)))
    copies = subaxes.size(dst.free)
    dst, _, emptied = addends.origin(src, dst) or (dst, (), ())
    terms = subaxes.size(src.sums) // subaxes.size(dst.sums)
    if terms == 1:
        return most_missing(src, dst, emptied)
    same = src.mesh.order == dst.mesh.order
    devices = src.mesh.size if same else len(np.union1d(src.mesh.ids, dst.mesh.ids))
    messages = math.prod(dst.shape) * subaxes.size(dst.sums) * (terms + copies - 2)
    return max(dst.tile_size, -(-messages // devices))


def least_sent(src: AnyLayout, dst: AnyLayout) -> int:
    """The elements that some device sends under any plan at all. With sums, no bound is known.

    All that is missing is sent by someone, and an array that changes all its devices leaves them.
    """
    if src.sums or dst.sums or not (isinstance(src, Layout) and isinstance(dst, Layout)):
        return 0
    devices = len(np.union1d(src.mesh.ids, dst.mesh.ids))
    leaving = math.prod(src.shape) * (devices == src.mesh.size + dst.mesh.size)
    return max(-(-sum(missing(src, dst).tolist()) // devices), -(-leaving // src.mesh.size))
