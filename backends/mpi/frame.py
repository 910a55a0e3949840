"""Tiles seen so that one window of a chunked plan is a view, and is sent from where it lies.

A dimension that windows divide becomes two: (cell, index in the cell). A window then slices the
second and a message the first, so the same boxes serve every window, whatever its length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from redist.typesys import Layout, chunks
from redist.typesys.layout import Shape

Box: TypeAlias = tuple[slice, ...]


@lru_cache(maxsize=256)
def shape_on(layout: Layout, rank: int) -> Shape | None:
    """The shape of `rank`'s tile, or None if the rank is outside the mesh."""
    return layout.local_shape(rank) if rank in layout.mesh.order else None


class Frame:
    """Windows of shape `chunk` in cells of shape `cell`. If they are equal, tiles stay whole."""

    def __init__(self, cell: Shape, chunk: Shape) -> None:
        self._cell, self._chunk = cell, chunk
        self._divided = [length < size for size, length in zip(cell, chunk, strict=True)]

    def tile_shape(self, layout: Layout, rank: int) -> Shape:
        """The shape in which `rank`'s tile is seen; an empty one if it has no tile."""
        return self._held(layout, rank, self._cell)

    def window_shape(self, layout: Layout, rank: int) -> Shape:
        """The shape of the largest window of that tile."""
        return self._held(layout, rank, self._chunk)

    def in_window(self, extent: Sequence[int]) -> Shape:
        """The shape of what the largest window holds of a box."""
        return self._shape(extent, self._chunk)

    def _held(self, layout: Layout, rank: int, lengths: Shape) -> Shape:
        held = shape_on(layout, rank)
        if held is None:
            return self._shape((0,) * len(layout.shape), lengths) if layout.shape else (0,)
        return self._shape(held, lengths)

    def _shape(self, sizes: Sequence[int], lengths: Shape) -> Shape:
        shape: list[int] = []
        for d, size in enumerate(sizes):
            shape += (size // self._cell[d], lengths[d]) if self._divided[d] else (size,)
        return tuple(shape) or (1,)  # a scalar is seen as a vector, which can be sliced

    def box(self, start: Sequence[int], extent: Sequence[int]) -> Box:
        """The index, into any window, of a box of the tile."""
        index: list[slice] = []
        for first, length, size, divided in zip(
            start, extent, self._cell, self._divided, strict=True
        ):
            if divided:
                index += (slice(first // size, (first + length) // size), slice(None))
            else:
                index.append(slice(first, first + length))
        return tuple(index)

    def windows(self) -> Iterator[tuple[Box, Box]]:
        """Each window's index into a tile, and into a buffer of `window_shape`."""
        for start, extent in chunks.windows(self._cell, self._chunk):
            yield self._window(start, extent), self._window((0,) * len(start), extent)

    def _window(self, start: Shape, extent: Shape) -> Box:
        index: list[slice] = []
        for first, length, divided in zip(start, extent, self._divided, strict=True):
            index += (slice(None), slice(first, first + length)) if divided else (slice(None),)
        return tuple(index)
