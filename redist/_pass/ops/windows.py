"""Reading and writing a window of a split array, at a fixed or a computed place.

A device touches only the part that it holds. A small window is held whole by every device, and a
large one is split as the array is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from redist._pass.line import Line, along, take
from redist._pass.linking import Kernel
from redist._pass.ops import boxes, combiners, relay
from redist._pass.ops.combiners import COMBINERS
from redist._pass.planner import Planner
from redist._pass.strategies import Finders, Strategy, whole
from redist._xla import mlir
from redist._xla.mlir import Op, Value
from redist._xla.sdy import Sharding, everywhere
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.slices import Tile
from redist.backends.jax.swaps import on_bits
from redist.typesys.layout import Shape
from redist.typesys.shifts import Run


@dataclass(frozen=True)
class Window:
    """A box of `sizes` in an array of `shape`, each dimension of which is split along a line.

    Attributes:
        indexed: the dimensions whose starts are computed. They are clamped, as in XLA.
        starts: those of the other dimensions.
    """

    shape: Shape
    sizes: Shape
    lines: tuple[Line, ...]
    indexed: tuple[int, ...]
    starts: Shape

    @property
    def dims(self) -> list[int]:
        """Those of which it covers only a part."""
        return [d for d, size in enumerate(self.sizes) if size < self.shape[d]]

    def fixed(self, indices: Sequence[Value]) -> Window | None:
        """The same with no computed start, if all are known and in range."""
        if None in (numbers := list(map(mlir.indices, indices))):
            return None
        at = dict(zip(self.indexed, (i for part in numbers for i in part or ()), strict=True))
        starts = tuple(at.get(d, 0) for d in range(len(self.shape)))
        fits = all(0 <= start <= self.shape[d] - self.sizes[d] for d, start in at.items())
        return replace(self, indexed=(), starts=starts) if fits else None

    def corner(self, indices: Sequence[jax.Array]) -> tuple[dict[int, Any], Any]:
        """Where it starts in each of `dims`, and whether nothing was clamped."""
        starts: list[Any] = list(self.starts)
        fits: Any = True
        for d, start in zip(self.indexed, (i for v in indices for i in v.ravel()), strict=True):
            most = jnp.iinfo(start.dtype).max  # type: ignore[no-untyped-call]
            last = min(self.shape[d] - self.sizes[d], most)
            clamped = jnp.clip(start, 0, jnp.asarray(last, start.dtype))
            starts[d], fits = clamped.astype(int), fits & (clamped == start)
        return {d: starts[d] for d in self.dims}, fits

    def offsets(self, tile: jax.Array, indices: Sequence[jax.Array]) -> tuple[dict[int, Any], Any]:
        """The same, counted from this tile's start."""
        starts, fits = self.corner(indices)
        return {d: at - self.lines[d].place() * tile.shape[d] for d, at in starts.items()}, fits


@dataclass(frozen=True)
class Update:
    """What a write does: `combiner` joins the old values and the new, which else replace them.

    Attributes:
        drops: whether a window that is out of range is dropped, as by a scatter, or clamped.
        inserted: the dimensions that the new values lack.
    """

    window: Window
    combiner: str | None = None
    drops: bool = False
    inserted: tuple[int, ...] = ()


def _reads(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    """For a slice that cuts a split dimension."""
    x, *indices = op.operands
    if not indices and set(mlir.integers(op, "strides")) != {1}:
        return
    starts = (0,) * len(indices) if indices else mlir.integers(op, "start_indices")
    lines, indexed = planner.lines(x, sharding), tuple(range(len(indices)))
    window = Window(mlir.shape(x), mlir.shape(op.result), lines, indexed, starts)
    if (n := math.prod(lines[d].size for d in window.dims)) == 1:
        return
    given, made = [sharding, *map(everywhere, indices)], whole(sharding, window.dims)
    summing = 2 * (n - 1) / n * planner.tile_bytes(op.result, made)
    yield Strategy(mlir.values(op), [*given, made], summing, Kernel(read, (window,)))
    relayed = _relayed(window, x, op.result, sharding, planner)
    yield Strategy(mlir.values(op), [*given, sharding], relayed, Kernel(read_split, (window,)))


def _relayed(window: Window, old: Value, new: Value, sharding: Sharding, planner: Planner) -> int:
    tile, target = (list(planner.layout(value, sharding).tile_shape) for value in (old, new))
    received = 0
    for d in window.dims:
        indices = relay.received(window.lines[d].size, tile[d], target[d])
        received += indices * math.prod(tile) // tile[d]
        tile[d] = target[d]
    return received * mlir.dtype(new).itemsize


def _writes(op: Op, sharding: Sharding, planner: Planner) -> Iterator[Strategy]:
    if (found := _update(op, sharding, planner)) is None:
        return
    update, new, indices = found
    window, values = update.window, [op.operands[0], new, *indices, op.result]
    dims = enumerate(whole(sharding, window.dims).dims)
    held = sharding._replace(dims=tuple(axes for d, axes in dims if d not in update.inserted))
    rest = [*map(everywhere, indices), sharding]
    yield Strategy(values, [sharding, held, *rest], 0, Kernel(write, (update,)))
    if update.inserted:
        return
    if fixed := window.fixed(indices):
        runs = {d: [Run(window.sizes[d], to=fixed.starts[d])] for d in window.dims}
        if shifts := boxes.shifts_to(op.result, runs, [fixed.sizes], [sharding], sharding, planner):
            kernel = Kernel(write_boxes, (replace(update, window=fixed), shifts[0]))
            yield Strategy([*values[:2], op.result], [sharding] * 3, shifts[1], kernel)
    relayed = _relayed(window, new, op.result, sharding, planner)
    yield Strategy(values, [sharding, sharding, *rest], relayed, Kernel(write_split, (update,)))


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
    combiner = combiners.of(op)
    if len(numbers.update_window_dims) < len(mlir.shape(new)) or not (replaces or combiner):
        return None
    inserted, extents = tuple(numbers.inserted_window_dims), iter(mlir.shape(new))
    sizes = tuple(1 if d in inserted else next(extents) for d in range(len(shape)))
    window = Window(shape, sizes, lines, tuple(numbers.scattered_dims_to_operand_dims), zeros)
    return Update(window, combiner, True, inserted), new, [index]


STRATEGIES: Finders = {
    "stablehlo.dynamic_slice": _reads,
    "stablehlo.dynamic_update_slice": _writes,
    "stablehlo.scatter": _writes,
    "stablehlo.slice": _reads,
}


def read(window: Window, platform: str, tile: jax.Array, *indices: jax.Array) -> jax.Array:
    """The window, on every device of its lines: a sum of bits, all but one set of them zero."""
    offsets, _ = window.offsets(tile, indices)
    line = Line(window.lines[0].mesh, tuple(a for d in offsets for a in window.lines[d].axes))

    def summed(bits: jax.Array) -> jax.Array:
        for d, offset in offsets.items():
            wanted = offset + jnp.arange(window.sizes[d])
            held = along((wanted >= 0) & (wanted < tile.shape[d]), d, tile.ndim)
            bits = jnp.where(held, take(bits, wanted, d), 0)
        return line.reduce(lax.psum, bits)

    return on_bits(summed, tile)


def read_split(window: Window, platform: str, tile: jax.Array, *indices: jax.Array) -> jax.Array:
    """This device's tile of a window that is split as the array is."""
    lowering, (starts, _) = lowering_for(platform, tile.dtype), window.corner(indices)
    bits = lowering.encode(tile)
    for d, start in starts.items():
        line = window.lines[d]
        bits = relay.shifted(bits, d, start, -(-window.sizes[d] // line.size), line, platform)
    return lowering.decode(bits, tile.dtype)


def write(
    update: Update, platform: str, tile: jax.Array, new: jax.Array, *indices: jax.Array
) -> jax.Array:
    """The tile after the update, with no traffic. Each device has all of the window's values."""
    new = lowering_for(platform, tile.dtype).encode(jnp.expand_dims(new, update.inserted))
    for d, offset in update.window.offsets(tile, indices)[0].items():
        extent = min(new.shape[d], tile.shape[d])
        new = take(new, _met(offset, extent, tile.shape[d])[1], d)
    return _overlaid(update, platform, tile, new, indices)


def write_split(
    update: Update, platform: str, tile: jax.Array, new: jax.Array, *indices: jax.Array
) -> jax.Array:
    """The same for values that are split as the array is."""
    new = lowering_for(platform, tile.dtype).encode(new)
    for d, start in update.window.corner(indices)[0].items():
        new = relay.shifted(new, d, -start, tile.shape[d], update.window.lines[d], platform)
    return _overlaid(update, platform, tile, new, indices)


def write_boxes(
    update: Update, shifts: boxes.Shifts, platform: str, tile: jax.Array, new: jax.Array
) -> jax.Array:
    """The same for a window at a fixed place, whose values go straight to where they belong."""
    new = lowering_for(platform, tile.dtype).encode(boxes.rearrange(shifts, platform, new))
    return _overlaid(update, platform, tile, new, ())


def _met(offset: Any, extent: int, size: int) -> tuple[Any, jax.Array]:
    """Where a box of `extent` in a tile of `size` has all of a window at `offset` that the tile
    has, and the window's index at each of the box's."""
    corner = jnp.clip(offset, 0, size - extent) if extent < size else 0
    return corner, corner - offset + jnp.arange(extent)


def _overlaid(
    update: Update, platform: str, tile: jax.Array, new: jax.Array, indices: Sequence[jax.Array]
) -> jax.Array:
    """`new` is such a box, encoded. It counts where the window meets it."""
    dtype, (offsets, fits) = tile.dtype, update.window.offsets(tile, indices)
    lowering, met = lowering_for(platform, dtype), fits if update.drops else True
    corner: list[Any] = [0] * tile.ndim
    for d, offset in offsets.items():
        corner[d], index = _met(offset, new.shape[d], tile.shape[d])
        met = met & along((index >= 0) & (index < update.window.sizes[d]), d, tile.ndim)
    bits = Tile(lowering.encode(tile), tile.shape)
    old = bits.read(corner, new.shape)
    if update.combiner:
        both = (lowering.decode(each, dtype) for each in (old, new))
        new = lowering.encode(COMBINERS[update.combiner](*both))
    return lowering.decode(bits.write(corner, jnp.where(met, new, old)).array, dtype)
