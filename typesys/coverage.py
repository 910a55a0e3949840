"""What one tiling holds of another, where tiles may overlap and need not cover the array."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from redist.typesys import strided
from redist.typesys.mesh import Ints
from redist.typesys.tiling import Region, Tiling, volume


def offered(tiling: Tiling, sender: int, home: int) -> list[Region]:
    """What one position is to give of its tile to the device at another, or at none if -1."""
    if sender == home:
        return [tiling.region(sender)]
    owned = _owned(tiling, int(tiling.first[sender]))
    return owned if home < 0 else _outside(owned, [tiling.region(home)])


@functools.lru_cache(maxsize=1024)
def _owned(tiling: Tiling, position: int) -> list[Region]:
    """The elements that no earlier tile has."""
    region = tiling.region(position)
    earlier = (tile for tile in _near(tiling, region) if tile < position)
    return _outside([region], map(tiling.region, earlier))


def _near(tiling: Tiling, region: Region) -> list[int]:
    """The distinct tiles that meet `region`, and few others."""
    return list(np.unique(tiling.first[tiling.near(region)]).tolist())


def _outside(regions: list[Region], others: Iterable[Region]) -> list[Region]:
    for other in others:
        regions = [part for region in regions for part in _difference(region, other)]
    return regions


def _difference(region: Region, other: Region) -> Iterator[Region]:
    """A slab for each dimension: inside `other` in the earlier ones, and outside it in that one."""
    inside = tuple(map(strided.within, region, other))
    if not all(inside):
        yield region
        return
    for d, outside in enumerate(map(strided.without, region, other)):
        if outside:
            yield (*inside[:d], outside, *region[d + 1 :])


@functools.lru_cache(maxsize=64)
def covers(tiling: Tiling, elements: int) -> bool:
    """Whether its tiles, none of which has an index twice, hold all of an array's `elements`."""
    owned = (region for tile in tiling.tiles.tolist() for region in _owned(tiling, tile))
    return tiling.exact or elements == sum(map(volume, owned))


@functools.lru_cache(maxsize=64)
def lacking(old: Tiling, new: Tiling, elements: int) -> tuple[list[int], int] | None:
    """An element that no tile of `old` has of an array's `elements`, and a device that needs it."""
    if covers(old, elements):
        return None
    for position in new.tiles.tolist():
        wanted = new.region(position)
        if all(wanted) and (left := _outside([wanted], map(old.region, _near(old, wanted)))):
            element = min([min(s.source.start for s in dim) for dim in each] for each in left)
            return element, new.mesh.order[position]
    return None


def missing(old: Tiling, new: Tiling, *, keeps: bool = True, once: bool = False) -> Ints:
    """For each position of `new`, how much of its tile that device does not hold in `old`.

    Unless it `keeps` what it holds, that is all. With `once`, a repeated element counts once.
    """
    homes = old.mesh.positions(new.mesh.ids)
    needed, kept = np.ones_like(homes), (homes >= 0) * keeps * np.ones_like(homes)
    for ours, theirs in zip(old.dims, new.dims, strict=True):
        keys = theirs.part * len(ours.lengths) + ours.part[homes]
        pairs, number = np.unique(keys, return_inverse=True)
        sizes = []
        for wanted, had in zip(*np.divmod(pairs, len(ours.lengths)), strict=True):
            part = strided.distinct(theirs.pairs(wanted)) if once else theirs.pairs(wanted)
            sizes.append((strided.size(part), strided.size(strided.common(ours.pairs(had), part))))
        needed, kept = (needed, kept) * np.array(sizes)[number].T
    return np.asarray(needed - kept)


def elsewhere(old: Tiling, new: Tiling) -> Ints:
    """For each position of `new`, the copies of its elements in all tiles of `old` but its own."""

    def shared(tile: Ints, target: Ints) -> Ints:
        dims = zip(old.dims, new.dims, strict=True)
        extents = (a.overlap(a.part[tile], b, b.part[target]).extent for a, b in dims)
        return math.prod(extents, start=np.ones_like(tile))

    homes, (target, tile) = old.mesh.positions(new.mesh.ids), new.meeting(new.tiles, old)
    total = np.zeros_like(homes)
    np.add.at(total, target, shared(tile, target))
    return np.asarray(total[new.first] - (homes >= 0) * shared(homes, np.arange(len(homes))))


def shared_with_others(parts: Sequence[Tiling], new: Tiling, position: int) -> int:
    """How many elements of a tile of `new` have a copy in some other device's tile of `parts`."""
    left = [wanted := tuple(map(strided.distinct, new.region(position)))]
    [home] = parts[0].mesh.positions(new.mesh.ids[[position]])
    for old in parts:
        own = old.first[home] if home >= 0 else -1
        others = (old.region(tile) for tile in _near(old, wanted) if tile != own)
        left = _outside(left, (tuple(map(strided.distinct, each)) for each in others))
    return volume(wanted) - sum(map(volume, left))
