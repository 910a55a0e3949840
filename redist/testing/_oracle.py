"""The oracle: make the whole array, and slice it.

It reads layouts by their public attributes and does its own arithmetic, so it shares no fault
with the planner, the index maps or `Layout.index`. Only listed tiles are taken from `index`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from redist.typesys import AnyLayout, CustomLayout, Layout, Mesh, RedistError, SubAxis, dtypes
from redist.typesys.custom.forms import BlockCyclic, Form, Haloed
from redist.typesys.custom.layout import halo_of
from redist.typesys.dtypes import DType
from redist.typesys.errors import show

Array = NDArray[Any]
Tiles = dict[int, Array]
Box = tuple[slice, ...]
Places = list[NDArray[np.int64]]  # for each dimension, the global index at each index of a tile

_NOWHERE = -1


def assert_redistributes(
    fn: Callable[[Tiles, Any, Any], Mapping[int, Any]],
    src: AnyLayout,
    dst: AnyLayout,
    *,
    dtype: Any = "float32",
) -> None:
    """Check that `fn(tiles, src, dst)` turns the tiles of `src` into those of `dst`.

    Tiles are `{device id: array}`. Their values are whole numbers whose sums are exact in `dtype`,
    so the comparison is exact. The `AssertionError` names the device and the index that differ.
    A source's ghost cells hold zero, and so must those of a target that no move fills.

    >>> mesh = Mesh({"x": 2})
    >>> rows, columns = Layout(mesh, (2, 2), ["x"]), Layout(mesh, (2, 2), [None, "x"])
    >>> def transpose(tiles, src, dst):
    ...     return {device: tile.T for device, tile in tiles.items()}
    >>> assert_redistributes(transpose, rows, columns)  # doctest: +NORMALIZE_WHITESPACE
    Traceback (most recent call last):
    AssertionError: [2@x, 2] -> [2, 2@x] on x=2: device 0 has 2.0 at index [1, 0] of its tile, but
    element [1, 0] of the array is 3.0; 2.0 is element [0, 1]. 2 of 2 devices are wrong.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise RedistError(f"fn must be a function of (tiles, src, dst), got {show(fn)}")
    for name, layout in (("src", src), ("dst", dst)):
        if not isinstance(layout, AnyLayout):
            raise RedistError(f"{name} must be a redist.Layout or CustomLayout, got {show(layout)}")
    if src.shape != dst.shape:
        raise RedistError(f"src has shape {src.shape} and dst has {dst.shape}; they must agree")
    parts = addends(src, dtype)
    result = fn(scatter(src, parts, ghosts=False), src, dst)
    if fault := _fault(result, dst, _total(parts)):
        meshes = src.mesh if src.mesh == dst.mesh else f"{src.mesh} -> {dst.mesh}"
        raise AssertionError(f"{src} -> {dst} on {meshes}: {fault}")


class Example(NamedTuple):
    given: Tiles
    expected: Tiles


def example(src: AnyLayout, dst: AnyLayout, dtype: Any = "float32") -> Example:
    """Tiles of `src`, and the tiles of `dst` that a plan makes of them.

    Over the axes that stay unreduced, a plan leaves each partial sum on its own side.
    """
    parts = addends(src, dtype)
    if not dst.sums:
        return Example(scatter(src, parts, ghosts=False), scatter(dst, [_total(parts)]))
    old, new = _addend_of(src), _addend_of(dst)
    sources = defaultdict(set)
    for device, number in new.items():
        sources[number].add(old[device])
    sums = [_total(parts[k] for k in sources[number]) for number in range(len(sources))]
    return Example(scatter(src, parts), scatter(dst, sums))


def addends(layout: AnyLayout, dtype: Any) -> list[Array]:
    """One whole array for each partial sum of `layout`, or just one if it has none.

    Elements count up from 1 where the dtype has room for that, and else are random.
    """
    element, count = dtypes.as_dtype(dtype), len(set(_addend_of(layout).values()))
    size, most = math.prod(layout.shape), _largest_exact(element) // count
    if not most:
        raise RedistError(f"dtype {element} is too narrow for exact sums of {count} addends")
    if count == 1 and size <= most:
        values = np.arange(1, size + 1)
    else:
        values = np.random.default_rng(0).integers(min(1, most - 1), most + 1, count * size)
    typed = (values - 1j * values[::-1] if element.kind == "c" else values).astype(element)
    return [part.reshape(layout.shape) for part in np.split(typed, count)]


def scatter(layout: AnyLayout, parts: list[Array], *, ghosts: bool = True) -> Tiles:
    """Fresh tiles of the array whose partial sums are `parts`; zero in ghost cells not filled."""
    addend, tiles = _addend_of(layout), places(layout, ghosts=ghosts)
    taken = {device: _take(parts[addend[device]], each) for device, each in tiles.items()}
    if (halo := halo_of(layout)) and not halo.corners:
        for device, sides in places(layout, ghosts=False).items():
            taken[device][sum(np.ix_(*(1 * (side == _NOWHERE) for side in sides))) > 1] = 0
    return taken


def _take(array: Array, where: Places) -> Array:
    tile = np.zeros([len(side) for side in where], array.dtype)
    filled = [np.flatnonzero(side != _NOWHERE) for side in where]
    tile[np.ix_(*filled)] = array[np.ix_(*map(np.take, where, filled))]
    return tile


def places(layout: AnyLayout | Form, *, ghosts: bool = True) -> dict[int, Places]:
    """The indices of the array that each device holds."""
    form = layout.form if isinstance(layout, CustomLayout) else layout
    if isinstance(form, Layout):
        return {d: [np.arange(s.start, s.stop) for s in box] for d, box in boxes(form).items()}
    if isinstance(form, BlockCyclic):
        ids = np.reshape(form.mesh.order, form.grid, order=cast(Any, form.order))
        dims = zip(form.shape, form.blocks, form.first, form.grid, strict=True)
        owners = [(np.arange(size) // block + first) % count for size, block, first, count in dims]
        return {
            int(device): [np.flatnonzero(owner == i) for owner, i in zip(owners, at, strict=True)]
            for at, device in np.ndenumerate(ids)
        }
    if isinstance(form, Haloed):
        return {d: _around(form, d, inner, ghosts) for d, inner in places(form.inner).items()}
    indices = {device: CustomLayout.of(form).index(device) for device in form.mesh.devices}
    return {d: list(map(_end_to_end, index, form.shape)) for d, index in indices.items()}


def _end_to_end(entry: slice | list[slice], size: int) -> NDArray[np.int64]:
    return np.concatenate(
        [np.arange(size)[s] for s in (entry if isinstance(entry, list) else [entry])]
    )


def _around(halo: Haloed, device: int, inner: Places, ghosts: bool) -> Places:
    sides = []
    for d, (side, size, width) in enumerate(zip(inner, halo.shape, halo.widths, strict=True)):
        if not any(width):
            sides.append(side)
            continue
        start = side[0] if len(side) else halo.start(device, d)
        if halo.clip[d]:
            width = min(width[0], start), min(width[1], size - start - len(side))
        if not ghosts:
            sides.append(np.pad(side, width, constant_values=_NOWHERE))
            continue
        if halo.periodic[d] and size:
            padded = np.pad(np.arange(size), width, "wrap")
        else:
            padded = np.pad(np.arange(size), width, constant_values=_NOWHERE)
        sides.append(padded[start : start + len(side) + sum(width)])
    return sides


def boxes(layout: Layout) -> dict[int, Box]:
    """The part of the array that each device holds."""
    splits = [layout.split] * len(layout.shape) if isinstance(layout.split, str) else layout.split
    columns = []
    for size, entry, split in zip(layout.shape, layout.spec, splits, strict=True):
        axes = () if entry is None else (entry,) if isinstance(entry, str | SubAxis) else entry
        tiles, count = _read(axes, layout.mesh)
        edges = [0, *itertools.accumulate(_lengths(size, count, split))]
        columns.append([slice(edges[tile], edges[tile + 1]) for tile in tiles])
    return {device: tuple(box) for device, *box in zip(layout.mesh.devices, *columns, strict=True)}


def _lengths(size: int, count: int, split: str | tuple[int, ...]) -> Iterable[int]:
    if not isinstance(split, str):
        return split
    if split == "balanced":
        return (size // count + (tile < size % count) for tile in range(count))
    length = -(-size // count)
    return (max(0, min(length, size - tile * length)) for tile in range(count))


def _read(axes: Iterable[str | SubAxis], mesh: Mesh) -> tuple[NDArray[np.int64], int]:
    """Each device's row-major coordinate on `axes`, and the number of coordinates."""
    number, count = np.zeros(len(mesh.devices), np.int64), 1
    for axis in axes:
        if isinstance(axis, str):
            size, sizes = mesh.shape[axis], list(mesh.shape.values())
            inner = math.prod(sizes[list(mesh.shape).index(axis) + 1 :])
            coordinate = np.resize(np.arange(size).repeat(inner), len(number))
        else:
            whole = _read(axis.base, mesh)[0] if axis.base else np.arange(len(number))
            size, coordinate = axis.size, whole // axis.stride % axis.size
        number, count = number * size + coordinate, count * size
    return number, count


def _addend_of(layout: AnyLayout) -> dict[int, int]:
    numbers = _read(layout.unreduced if isinstance(layout, Layout) else (), layout.mesh)[0].tolist()
    return dict(zip(layout.mesh.devices, numbers, strict=True))


def _total(parts: Iterable[Array]) -> Array:
    first, *rest = parts
    return np.asarray(sum(rest, first), first.dtype)


def _largest_exact(dtype: DType) -> int:
    """The end of the run of whole numbers that `dtype` holds exactly."""
    if dtype.kind == "b":
        return 1
    if not dtypes.summable(dtype):
        raise RedistError(f"dtype must be a type of numbers or bool, got {dtype}")
    native = dtype.newbyteorder("=") if dtype.kind != "V" else dtype
    describe: Any = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    info = describe(native)
    significant = 2.0 ** (info.nmant + 1) if hasattr(info, "nmant") else math.inf
    return int(min(significant, float(info.max), 2**31 - 1))


def _fault(result: object, dst: AnyLayout, array: Array) -> str | None:
    """What is wrong with `result` as the tiles of `array` under `dst`."""
    where = places(dst)
    if not isinstance(result, Mapping):
        return f"fn must return {{device id: tile}}, but returned {show(result)}"
    if missing := [device for device in where if result.get(device) is None]:
        return f"device {missing[0]} has no tile; fn returned tiles for {show(list(result))}"
    if extra := [key for key, tile in result.items() if key not in where and tile is not None]:
        return f"fn returned a tile for {show(extra[0])}, which is no device of the target"
    tiles = {device: np.asarray(result[device]) for device in where}
    for device, tile in tiles.items():
        shape = tuple(map(len, where[device]))
        if (tile.dtype, tile.shape) != (array.dtype, shape):
            return (
                f"device {device} has {tile.dtype} of shape {tile.shape}, but its tile is "
                f"{array.dtype} of shape {shape}"
            )
    if isinstance(dst, Layout) and dst.unreduced:
        return _fault_in_sums(tiles, dst, array)
    right = scatter(dst, [array])
    wrong = [device for device, tile in tiles.items() if (tile != right[device]).any()]
    if not wrong:
        return None
    first = _difference(tiles[wrong[0]], right[wrong[0]], where[wrong[0]], array)
    return f"device {wrong[0]} has {first}. {len(wrong)} of {len(tiles)} devices are wrong."


def _fault_in_sums(tiles: Tiles, dst: Layout, array: Array) -> str | None:
    """Any partial sums will do, if replicas agree on them and they add up."""
    where, names, addend = places(dst), boxes(dst), _addend_of(dst)
    holders: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by box, then by addend
    for device, tile in tiles.items():
        twin = holders[str(names[device])].setdefault(addend[device], device)
        if twin != device and (differs := tile != tiles[twin]).any():
            index = np.argwhere(differs)[0].tolist()
            return f"device {device} and its replica, device {twin}, differ at index {index}"
    for group in (list(by_addend.values()) for by_addend in holders.values()):
        total, box = _total(tiles[device] for device in group), where[group[0]]
        if (total != (right := _take(array, box))).any():
            return f"the sum over devices {show(group)} has {_difference(total, right, box, array)}"
    return None


def _difference(tile: Array, right: Array, where: Places, array: Array) -> str:
    local = np.argwhere(tile != right)[0].tolist()
    index = [int(side[i]) for side, i in zip(where, local, strict=True)]
    if _NOWHERE in index or right[tuple(local)] != array[tuple(index)]:
        place = "past an edge" if _NOWHERE in index else "in a corner"
        return f"{tile[tuple(local)]} at index {local} of its tile, {place}, and not 0"
    found, origins = tile[tuple(local)], np.argwhere(array == tile[tuple(local)])
    origin = f"; {found} is element {origins[0].tolist()}" if len(origins) == 1 else ""
    return (
        f"{found} at index {local} of its tile, but element {index} of the array is "
        f"{array[tuple(index)]}{origin}"
    )
