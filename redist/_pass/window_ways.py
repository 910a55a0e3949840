"""Reading and writing a window, at a fixed or a computed place.

A small one is held whole by every device. A large one is split as the array is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir.dialects import stablehlo

from redist._pass import box_ways, mlir
from redist._pass.linking import Kernel
from redist._pass.mlir import Op, Value
from redist._pass.planner import Planner
from redist._pass.sdy import Sharding
from redist._pass.ways import Way, whole
from redist.backends.jax import relay, windows
from redist.backends.jax.windows import Update, Window
from redist.typesys.runs import Run


def read(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (window := _window(op, sharding, planner)) is None:
        return None
    n, made = math.prod(window.lines[d].size for d in window.dims), whole(sharding, window.dims)
    summing = 2 * (n - 1) / n * planner.tile_bytes(op.result, made)
    shardings = [sharding, *map(_everywhere, op.operands[1:]), made]
    return Way(mlir.values(op), shardings, summing, Kernel(windows.read, (window,)))


def read_split(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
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


def write(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (found := _update(op, sharding, planner)) is None:
        return None
    update, new, indices = found
    given = _without(whole(sharding, update.window.dims), update.inserted)
    values, starts = [op.operands[0], new, *indices, op.result], map(_everywhere, indices)
    return Way(values, [sharding, given, *starts, sharding], 0, Kernel(windows.write, (update,)))


def write_split(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    if (found := _update(op, sharding, planner)) is None or found[0].inserted:
        return None
    update, new, indices = found
    values = [op.operands[0], new, *indices, op.result]
    shardings = [sharding, sharding, *map(_everywhere, indices), sharding]
    traffic = _relayed(update.window, new, op.result, sharding, planner)
    return Way(values, shardings, traffic, Kernel(windows.write_split, (update,)))


def write_boxes(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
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
    if (
        shifts := box_ways.shifts_to(op.result, runs, [window.sizes], [sharding], sharding, planner)
    ) is None:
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
    if len(numbers.update_window_dims) < len(mlir.shape(new)) or not (replaces or combiner_of(op)):
        return None
    inserted, extents = tuple(numbers.inserted_window_dims), iter(mlir.shape(new))
    sizes = tuple(1 if d in inserted else next(extents) for d in range(len(shape)))
    window = Window(shape, sizes, lines, tuple(numbers.scattered_dims_to_operand_dims), zeros)
    return Update(window, combiner_of(op), True, inserted), new, [index]


def combiner_of(op: Op) -> str | None:
    """The name of the one operation in the region of `op`, if it has a function."""
    first, *rest = mlir.statements(mlir.body(op))
    joins = set(first.operands) == set(mlir.body(op).arguments) and len(rest) == 1
    known = joins and mlir.kind(first) in windows.COMBINERS
    return mlir.kind(first) if known and set(mlir.returned(op)) == {first.result} else None


def _everywhere(value: Value) -> Sharding:
    return Sharding("", ((),) * len(mlir.shape(value)))


def _without(sharding: Sharding, dims: Sequence[int]) -> Sharding:
    return sharding._replace(dims=tuple(a for d, a in enumerate(sharding.dims) if d not in dims))
