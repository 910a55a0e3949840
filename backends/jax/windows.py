"""Reading and writing a window of a split array. A device touches only the part that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import boxes, relay
from redist.backends.jax.line import Line, along, take
from redist.backends.jax.plain import Lowering
from redist.backends.jax.platforms import lowering_for
from redist.typesys.layout import Shape

COMBINERS = {
    "add": jnp.add,
    "multiply": jnp.multiply,
    "minimum": jnp.minimum,
    "maximum": jnp.maximum,
}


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

    def corner(self, indices: Sequence[jax.Array]) -> tuple[dict[int, Any], Any]:
        """Where it starts in each of `dims`, and whether nothing was clamped."""
        starts: list[Any] = list(self.starts)
        fits: Any = True
        for d, start in zip(self.indexed, (i for v in indices for i in v.ravel()), strict=True):
            last = min(self.shape[d] - self.sizes[d], np.iinfo(start.dtype).max)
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

    def merge(self, lowering: Lowering, met: Any, old: jax.Array, new: jax.Array) -> jax.Array:
        """In the form in which elements move."""
        if self.combiner:
            new = COMBINERS[self.combiner](lowering.decode(old, new.dtype), new)
        return jnp.where(met, lowering.encode(new), old)


def read(window: Window, platform: str, tile: jax.Array, *indices: jax.Array) -> jax.Array:
    """The window, on every device of its lines: a sum of bits, all but one set of them zero."""
    if jnp.iscomplexobj(tile):
        return lax.complex(*(read(window, platform, t, *indices) for t in (tile.real, tile.imag)))
    offsets, _ = window.offsets(tile, indices)
    unsigned = f"uint{8 * tile.dtype.itemsize}"
    bits = tile.astype(unsigned) if tile.dtype == bool else lax.bitcast_convert_type(tile, unsigned)
    for d, offset in offsets.items():
        wanted = offset + jnp.arange(window.sizes[d])
        held = along((wanted >= 0) & (wanted < tile.shape[d]), d, tile.ndim)
        bits = jnp.where(held, take(bits, wanted, d), 0)
    line = Line(window.lines[0].mesh, tuple(a for d in offsets for a in window.lines[d].axes))
    bits = line.sum(bits)
    return bits.astype(bool) if tile.dtype == bool else lax.bitcast_convert_type(bits, tile.dtype)


def write(
    update: Update, platform: str, tile: jax.Array, new: jax.Array, *indices: jax.Array
) -> jax.Array:
    """The tile after the update, with no traffic. Each device has all of the window's values."""
    window, new = update.window, jnp.expand_dims(new, update.inserted)
    lowering, (offsets, fits) = lowering_for(platform, tile.dtype), window.offsets(tile, indices)
    corner: list[Any] = [0] * tile.ndim
    met, dtype, new = fits if update.drops else True, tile.dtype, lowering.encode(new)
    for d, offset in offsets.items():
        extent = min(window.sizes[d], tile.shape[d])
        corner[d] = jnp.clip(offset, 0, tile.shape[d] - extent)
        wanted = corner[d] - offset + jnp.arange(extent)
        met = met & along((wanted >= 0) & (wanted < window.sizes[d]), d, tile.ndim)
        new = take(new, wanted, d)
    corner, tile = [jnp.asarray(start, int) for start in corner], lowering.encode(tile)
    old = lax.dynamic_slice(tile, corner, new.shape, allow_negative_indices=False)
    merged = update.merge(lowering, met, old, lowering.decode(new, dtype))
    tile = lax.dynamic_update_slice(tile, merged, corner, allow_negative_indices=False)
    return lowering.decode(tile, dtype)


def read_split(window: Window, platform: str, tile: jax.Array, *indices: jax.Array) -> jax.Array:
    """This device's tile of a window that is split as the array is."""
    lowering, (starts, _) = lowering_for(platform, tile.dtype), window.corner(indices)
    bits = lowering.encode(tile)
    for d, start in starts.items():
        line = window.lines[d]
        bits = relay.shifted(bits, d, start, -(-window.sizes[d] // line.size), line, platform)
    return lowering.decode(bits, tile.dtype)


def write_split(
    update: Update, platform: str, tile: jax.Array, new: jax.Array, *indices: jax.Array
) -> jax.Array:
    """`write` for values that are split as the array is."""
    lowering, (starts, _) = lowering_for(platform, tile.dtype), update.window.corner(indices)
    new = lowering.encode(new)
    for d, start in starts.items():
        new = relay.shifted(new, d, -start, tile.shape[d], update.window.lines[d], platform)
    return _overlaid(update, lowering, tile, lowering.decode(new, tile.dtype), indices)


def write_boxes(
    update: Update, shifts: boxes.Shifts, platform: str, tile: jax.Array, new: jax.Array
) -> jax.Array:
    """The same for a window at a fixed place, whose values go straight to where they belong."""
    new = boxes.rearrange(shifts, platform, new)
    return _overlaid(update, lowering_for(platform, tile.dtype), tile, new, ())


def _overlaid(
    update: Update,
    lowering: Lowering,
    tile: jax.Array,
    new: jax.Array,
    indices: Sequence[jax.Array],
) -> jax.Array:
    """`new` has the tile's shape, and counts where the window meets the tile."""
    offsets, fits = update.window.offsets(tile, indices)
    met = fits if update.drops else True
    for d, offset in offsets.items():
        wanted = jnp.arange(tile.shape[d]) - offset
        met = met & along((wanted >= 0) & (wanted < update.window.sizes[d]), d, tile.ndim)
    return lowering.decode(update.merge(lowering, met, lowering.encode(tile), new), tile.dtype)
