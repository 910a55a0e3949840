"""Ways to work along a split dimension while it stays split, sending only what is needed.

Each function takes an operation and a sharding for its main array, and returns a way or None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from redist._pass import fft, mlir
from redist._pass.linking import Kernel
from redist._pass.mlir import Op, Value
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.sdy import Sharding, sharding_of
from redist._pass.ways import Way
from redist.backends.jax import boxes, cumulative, fourier, relay, sorting, windows
from redist.backends.jax.windows import Update, Window
from redist.typesys import dtypes
from redist.typesys.layout import Shape
from redist.typesys.runs import Run, Shift

# Each round is a collective, and code to compile. With more, moving the split is better.
_MOST_ROUNDS = 20


def ways(op: Op, planner: Planner) -> Iterator[Way]:
    """Those in which the main array lies as the result does, or as an operand does."""
    if op.name not in _WAYS or any(dtypes.bits(mlir.dtype(v)) < 8 for v in op.results):
        return
    rank = len(mlir.shape(op.results[0]))
    for sharding in dict.fromkeys(map(sharding_of, (op.results[0], *op.operands))):
        if len(sharding.dims) == rank and not sharding.replicated:
            try:
                found = [way(op, sharding, planner) for way in _WAYS[op.name]]
            except InexpressibleError:
                continue
            yield from filter(None, found)


def absorbed(value: Value, concatenation: Op) -> Op | None:
    """The slice that makes `value` only for this concatenation to move it on, as in a roll."""
    op = mlir.made_by(value, "stablehlo.slice")
    if op is None or concatenation.name != "stablehlo.concatenate" or len(mlir.users(value)) > 1:
        return None
    dim = int(concatenation.attributes["dimension"])
    old, new = list(mlir.shape(op.operands[0])), list(mlir.shape(value))
    del old[dim], new[dim]
    return op if old == new and op.block == concatenation.block else None


def _slice(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    runs = {d: [_sliced(op, d)] for d in _changed(op)}
    return _boxes(op, [op.operands[0]], runs, sharding, planner)


def _sliced(op: Op, d: int) -> Run:
    start, step = (mlir.integers(op, name)[d] for name in ("start_indices", "strides"))
    return Run(mlir.shape(op.result)[d], start, step)


def _pad(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    shape, names = mlir.shape(op.operands[0]), ("edge_padding_low", "interior_padding")
    low, between = (mlir.integers(op, name) for name in names)
    dims = {*_changed(op), *np.flatnonzero(low).tolist(), *np.flatnonzero(between).tolist()}
    runs = {d: [Run(shape[d], to=low[d], to_step=between[d] + 1)] for d in sorted(dims)}
    return _boxes(op, [op.operands[0]], runs, sharding, planner, fill=op.operands[1])


def _reverse(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    shape = mlir.shape(op.result)
    runs = {d: [Run(shape[d], shape[d] - 1, -1)] for d in mlir.integers(op, "dimensions")}
    return _boxes(op, [op.operands[0]], runs, sharding, planner)


def _concatenate(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    dim, to = int(op.attributes["dimension"]), 0
    sources: dict[Value, int] = {}
    runs = []
    for value in op.operands:
        length, sliced = mlir.shape(value)[dim], absorbed(value, op)
        source, run = (sliced.operands[0], _sliced(sliced, dim)) if sliced else (value, Run(length))
        runs.append(run._replace(to=to, operand=sources.setdefault(source, len(sources))))
        to += length
    return _boxes(op, list(sources), {dim: runs}, sharding, planner)


def _boxes(
    op: Op,
    sources: Sequence[Value],
    runs: dict[int, list[Run]],
    sharding: Sharding,
    planner: Planner,
    fill: Value | None = None,
) -> Way | None:
    tile = planner.layout(op.result, sharding).tile_shape

    def stays_whole(source: Value, d: int) -> bool:
        """A short piece of a concatenation is gathered: its many tiles go to few devices."""
        short = len(sources) > 1 and mlir.shape(source)[d] <= tile[d]
        return short or not sharding_of(source).dims[d]

    given = [_whole(sharding, [d for d in runs if stays_whole(v, d)]) for v in sources]
    shapes = list(map(mlir.shape, sources))
    shifts = _shifts(op.result, runs, shapes, given, sharding, planner)
    if shifts is None:
        return None
    values, shardings = [*sources, op.result], [*given, sharding]
    if fill is None:
        return Way(values, shardings, shifts[1], Kernel(boxes.rearrange, shifts[:1]))
    kernel = Kernel(boxes.exchange, shifts[:1])
    return Way([fill, *values], [sharding_of(fill), *shardings], shifts[1], kernel)


def _shifts(
    result: Value,
    runs: dict[int, list[Run]],
    shapes: Sequence[Shape],
    given: Sequence[Sharding],
    sharding: Sharding,
    planner: Planner,
) -> tuple[boxes.Shifts, int] | None:
    """The shifts from sources of `shapes` to the result, and their traffic."""
    tiles = [
        planner.layout(result, *source).tile_shape for source in zip(given, shapes, strict=True)
    ]
    tile, target = list(tiles[0]), planner.layout(result, sharding).tile_shape
    lines, shifts, received = planner.lines(result, sharding), [], 0
    for d in sorted(runs, key=lambda d: target[d] / tile[d]):  # what shrinks goes first
        extents = tuple(t[d] if s.dims[d] else None for t, s in zip(tiles, given, strict=True))
        shifts.append(Shift(d, lines[d].size, tuple(runs[d]), extents, target[d]))
        received += shifts[-1].received * math.prod(tile) // tile[d]
        tile[d] = target[d]
    rounds = sum(not each.is_local for shift in shifts for each in shift.rounds)
    if not shifts or rounds > _MOST_ROUNDS:
        return None
    return tuple((s, lines[s.dim]) for s in shifts), received * mlir.dtype(result).itemsize


def _read(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (window := _window(op, sharding, planner)) is None:
        return None
    n, made = math.prod(window.lines[d].size for d in window.dims), _whole(sharding, window.dims)
    summing = 2 * (n - 1) / n * planner.tile_bytes(op.result, made)
    shardings = [sharding, *map(_everywhere, op.operands[1:]), made]
    return Way(mlir.values(op), shardings, summing, Kernel(windows.read, (window,)))


def _read_split(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (window := _window(op, sharding, planner)) is None:
        return None
    shardings = [sharding, *map(_everywhere, op.operands[1:]), sharding]
    traffic = _relayed(window, op.operands[0], op.result, sharding, planner)
    return Way(mlir.values(op), shardings, traffic, Kernel(windows.read_split, (window,)))


def _window(op: Op, sharding: Sharding, planner: Planner) -> Window | None:
    """What a slice reads, if it cuts a split dimension."""
    x, *indices = op.operands
    if not indices and set(mlir.integers(op, "strides")) != {1}:
        return None
    starts = (0,) * len(indices) if indices else mlir.integers(op, "start_indices")
    lines, indexed = planner.lines(x, sharding), tuple(range(len(indices)))
    window = Window(mlir.shape(x), mlir.shape(op.result), lines, indexed, starts)
    return window if any(lines[d].size > 1 for d in window.dims) else None


def _relayed(window: Window, old: Value, new: Value, sharding: Sharding, planner: Planner) -> int:
    tile, target = (list(planner.layout(value, sharding).tile_shape) for value in (old, new))
    received = 0
    for d in window.dims:
        indices = relay.received(window.lines[d].size, tile[d], target[d])
        received += indices * math.prod(tile) // tile[d]
        tile[d] = target[d]
    return received * mlir.dtype(new).itemsize


def _write(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (found := _update(op, sharding, planner)) is None:
        return None
    update, new, indices = found
    given = _without(_whole(sharding, update.window.dims), update.inserted)
    values, whole = [op.operands[0], new, *indices, op.result], map(_everywhere, indices)
    return Way(values, [sharding, given, *whole, sharding], 0, Kernel(windows.write, (update,)))


def _write_split(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (found := _update(op, sharding, planner)) is None or found[0].inserted:
        return None
    update, new, indices = found
    values = [op.operands[0], new, *indices, op.result]
    shardings = [sharding, sharding, *map(_everywhere, indices), sharding]
    traffic = _relayed(update.window, new, op.result, sharding, planner)
    return Way(values, shardings, traffic, Kernel(windows.write_split, (update,)))


def _write_boxes(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (found := _update(op, sharding, planner)) is None:
        return None
    update, new, indices = found
    window, numbers = update.window, list(map(mlir.indices, indices))
    if None in numbers or update.inserted:
        return None
    at = dict(zip(window.indexed, (i for part in numbers for i in part or ()), strict=True))
    starts = tuple(at.get(d, 0) for d in range(len(window.shape)))
    if not all(0 <= s <= n - k for s, n, k in zip(starts, window.shape, window.sizes, strict=True)):
        return None
    runs = {d: [Run(window.sizes[d], to=starts[d])] for d in window.dims}
    if (shifts := _shifts(op.result, runs, [window.sizes], [sharding], sharding, planner)) is None:
        return None
    fixed = replace(update, window=replace(window, indexed=(), starts=starts))
    kernel = Kernel(windows.write_boxes, (fixed, shifts[0]))
    return Way([op.operands[0], new, op.result], [sharding] * 3, shifts[1], kernel)


def _update(
    op: Op, sharding: Sharding, planner: Planner
) -> tuple[Update, Value, list[Value]] | None:
    """What a dynamic update, or a scatter of one window, does; its new values; and its starts."""
    shape, lines = mlir.shape(op.results[0]), planner.lines(op.results[0], sharding)
    zeros = (0,) * len(shape)
    if op.name == "stablehlo.dynamic_update_slice":
        _, new, *indices = op.operands
        window = Window(shape, mlir.shape(new), lines, tuple(range(len(shape))), zeros)
        return Update(window), new, indices
    if len(op.results) > 1:
        return None
    _, index, new = op.operands
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    replaces = mlir.returned(op) == [mlir.body(op).arguments[1]]
    if len(numbers.update_window_dims) < len(mlir.shape(new)) or not (replaces or _combiner(op)):
        return None
    inserted, extents = tuple(numbers.inserted_window_dims), iter(mlir.shape(new))
    sizes = tuple(1 if d in inserted else next(extents) for d in range(len(shape)))
    window = Window(shape, sizes, lines, tuple(numbers.scattered_dims_to_operand_dims), zeros)
    return Update(window, _combiner(op), True, inserted), new, [index]


def _cumulative(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, initial = op.operands[:2]
    combiner, direction, dtype = _combiner(op), _direction(op), mlir.dtype(x)
    if len(op.operands) > 2 or not combiner or not direction or dtype.kind == "b":
        return None
    dim, reverse = direction
    if not sharding.dims[dim] or mlir.uniform(initial) != cumulative.identity(combiner, dtype):
        return None
    line, layout = planner.lines(x, sharding)[dim], planner.layout(x, sharding)
    scan = cumulative.Scan(combiner, dim, layout.shape[dim], line, reverse)
    totals = len(scan.distances) * layout.tile_size // layout.tile_shape[dim] * dtype.itemsize
    return Way([x, op.results[0]], [sharding] * 2, totals, Kernel(cumulative.run, (scan,)))


def _direction(op: Op) -> tuple[int, bool] | None:
    """The dimension along which `op` accumulates, and whether it does so backwards."""
    attributes: Any = op.attributes
    if op.name == "chlo.scan":
        reverse = "is_reverse" in attributes and bool(attributes["is_reverse"])
        return None if mlir.users(op.results[1]) else (int(attributes["dimension"]), reverse)
    steps = ("window_strides", "base_dilations", "window_dilations")
    if (
        any(set(attributes[s]) - {1} for s in steps if s in attributes)
        or "padding" not in attributes
    ):
        return None
    shape, window = mlir.shape(op.operands[0]), mlir.integers(op, "window_dimensions")
    dim = int(np.argmax(window))
    padding = np.array(attributes["padding"]).reshape(-1, 2)
    whole = math.prod(window) == window[dim] == shape[dim] == np.abs(padding).sum() + 1
    return (dim, bool(padding[dim, 1])) if whole and shape[dim] - 1 in padding[dim] else None


def _fourier(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    line, kind = planner.lines(op.result, sharding)[-1], fft.kind_of(op)
    n, (length, *more) = line.size, mlir.integers(op, "fft_length")
    if n == 1 or more or "R" in kind or length % n**2:
        return None
    traffic = 3 * (n - 1) / n * planner.tile_bytes(op.result, sharding)
    kernel = Kernel(fourier.transform, (line, kind == "IFFT"))
    return Way(mlir.values(op), [sharding] * 2, traffic, kernel)


def _sort(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, compared = op.operands[0], mlir.body(op).arguments
    dim = int(op.attributes["dimension"]) % len(mlir.shape(x))
    # JAX's comparators are lexicographic. Equal integers have no order to keep.
    keys = sum(bool(mlir.users(argument)) for argument in list(compared)[::2])
    alike = keys == len(op.operands) and all(mlir.dtype(v).kind in "biu" for v in op.operands)
    stable = "is_stable" in op.attributes and bool(op.attributes["is_stable"]) and not alike
    how = sorting.Columnsort(dim, planner.lines(x, sharding)[dim], keys, stable)
    layout, n = planner.layout(x, sharding), how.line.size
    if n == 1 or layout.shape[dim] % n**2 or layout.tile_shape[dim] < 2 * how.halo:
        return None
    swapped, halos = (n - 1) / n, 2 * how.halo / layout.tile_shape[dim]
    sizes = sum(mlir.dtype(value).itemsize for value in op.operands)
    traffic = layout.tile_size * (sizes * swapped + (sizes + 4 * stable) * (swapped + halos))
    values = mlir.values(op)
    return Way(values, [sharding] * len(values), traffic, Kernel(sorting.sort, (how,)))


def _top_k(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, k = op.operands[0], mlir.shape(op.results[0])[-1]
    line, layout = planner.lines(x, sharding)[-1], planner.layout(x, sharding)
    if line.size == 1 or layout.shape[-1] % line.size:
        return None
    made = _whole(sharding, [len(layout.shape) - 1])
    traffic = (line.size - 1) * sum(planner.tile_bytes(value, made) for value in op.results)
    return Way(mlir.values(op), [sharding, made, made], traffic, Kernel(sorting.top_k, (line, k)))


def _combiner(op: Op) -> str | None:
    """The name of the one operation in the region of `op`, if it has a function."""
    first, *rest = mlir.statements(mlir.body(op))
    joins = set(first.operands) == set(mlir.body(op).arguments) and len(rest) == 1
    known = joins and mlir.kind(first) in windows.COMBINERS
    return mlir.kind(first) if known and set(mlir.returned(op)) == {first.result} else None


def _changed(op: Op) -> list[int]:
    old, new = mlir.shape(op.operands[0]), mlir.shape(op.result)
    return [d for d, size in enumerate(old) if size != new[d]]


def _whole(sharding: Sharding, dims: Sequence[int]) -> Sharding:
    return sharding._replace(
        dims=tuple(() if d in dims else a for d, a in enumerate(sharding.dims))
    )


def _everywhere(value: Value) -> Sharding:
    return Sharding("", ((),) * len(mlir.shape(value)))


def _without(sharding: Sharding, dims: Sequence[int]) -> Sharding:
    return sharding._replace(dims=tuple(a for d, a in enumerate(sharding.dims) if d not in dims))


_WAYS: dict[str, Sequence[Callable[[Op, Sharding, Planner], Way | None]]] = {
    "chlo.scan": [_cumulative],
    "chlo.top_k": [_top_k],
    "stablehlo.concatenate": [_concatenate],
    "stablehlo.dynamic_slice": [_read, _read_split],
    "stablehlo.dynamic_update_slice": [_write, _write_boxes, _write_split],
    "stablehlo.fft": [_fourier],
    "stablehlo.pad": [_pad],
    "stablehlo.reduce_window": [_cumulative],
    "stablehlo.reverse": [_reverse],
    "stablehlo.scatter": [_write, _write_boxes, _write_split],
    "stablehlo.slice": [_slice, _read, _read_split],
    "stablehlo.sort": [_sort],
}
