"""A Hypothesis strategy for custom layouts. Each choice shrinks to its first option."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from redist.testing._strategies import Wanted, layouts
from redist.typesys import CustomLayout, limits
from redist.typesys.layout import Shape, checked_shape

_SIZES = (4, 5, 6, 7, 8, 9, 12, 13, 3, 2, 1, 24, 0)
_SMALL = 4096  # elements
_MOST_SLICES = 3


def custom_layouts(
    shape: Sequence[int] | None = None, *, max_devices: int = 16, max_rank: int = 4
) -> st.SearchStrategy[CustomLayout]:
    """Listed boxes and slices, block-cyclic layouts and halos, of small arrays.

    Each holds the whole array, so `redist.plan` takes any two of one shape. Tiles may overlap or be
    empty.

    Args:
        shape: the global shape to use; by default, one of rank `max_rank` at most.
        max_devices: ids are below this.

    >>> from hypothesis import find
    >>> find(custom_layouts((8,)), lambda layout: "cyclic" in str(layout)).shape
    (8,)
    """
    wanted = Wanted.of(max_devices, max_rank, uneven=True, unreduced=False)
    most = min(wanted.max_devices, limits.LISTED_DEVICES)
    shapes = _small_shapes(wanted.max_rank) if shape is None else st.just(checked_shape(shape))
    forms = _boxes, _block_cyclic, _halos, _sliced
    return shapes.flatmap(lambda sizes: st.one_of([form(sizes, most) for form in forms]))


@st.composite
def _small_shapes(draw: st.DrawFn, max_rank: int) -> Shape:
    shape: list[int] = []
    for _ in range(draw(st.integers(min(1, max_rank), max_rank))):
        room = _SMALL // max(math.prod(shape), 1)
        shape.append(draw(st.sampled_from([n for n in _SIZES if n <= room])))
    return tuple(shape)


@st.composite
def _grids(draw: st.DrawFn, rank: int, room: int) -> list[int]:
    grid = []
    for _ in range(rank):
        grid.append(draw(st.sampled_from([n for n in (2, 3, 1, 4) if n <= room])))
        room //= grid[-1]
    return grid


@st.composite
def _on_devices(draw: st.DrawFn, shape: Shape, tiles: list[Any], most: int) -> CustomLayout:
    ids = draw(st.permutations(range(draw(st.integers(len(tiles), min(most, len(tiles) + 2))))))
    return CustomLayout(shape, dict(zip(ids, map(tuple, tiles), strict=False)))


@st.composite
def _boxes(draw: st.DrawFn, shape: Shape, most: int) -> CustomLayout:
    """By bisection, as load balancers make them. Some then grow into their neighbours."""
    boxes = [[(0, size) for size in shape]]
    for _ in range(draw(st.integers(0, min(most, 16) - 1)) if shape else 0):
        box, d = boxes[draw(st.integers(0, len(boxes) - 1))], draw(st.integers(0, len(shape) - 1))
        (start, stop), middle = box[d], draw(st.integers(*box[d]))
        boxes.append([*box[:d], (middle, stop), *box[d + 1 :]])
        box[d] = start, middle
    more = st.sampled_from([0, 0, 1, 3] if draw(st.booleans()) else [0])
    tiles = [[slice(max(a - draw(more), 0), b + draw(more)) for a, b in box] for box in boxes]
    return draw(_on_devices(shape, tiles, most))


@st.composite
def _block_cyclic(draw: st.DrawFn, shape: Shape, most: int) -> CustomLayout:
    grid = draw(_grids(len(shape), most))
    blocks = [draw(st.sampled_from([2, 1, 3, 5, 8])) for _ in shape]
    first = [draw(st.integers(0, count - 1)) for count in grid]
    order, ranks = draw(st.sampled_from("CF")), draw(st.permutations(range(math.prod(grid))))
    return CustomLayout.block_cyclic(shape, blocks, grid, first, order, ranks)


@st.composite
def _halos(draw: st.DrawFn, shape: Shape, most: int) -> CustomLayout:
    inner = draw(layouts(None, shape, max_devices=most, uneven=True) | _boxes(shape, most))
    width = st.sampled_from([1, 1, 0, 2, 5][: 5 if len(shape) < 4 else 3])
    widths = [draw(width | st.tuples(width, width)) for _ in shape]
    periodic, clip = ([draw(st.booleans()) for _ in shape] for _ in range(2))
    return CustomLayout.with_halo(inner, widths, periodic, not draw(st.booleans()), clip)


@st.composite
def _sliced(draw: st.DrawFn, shape: Shape, most: int) -> CustomLayout:
    """A grid whose dimensions are dealt in any slices: stepped, reversed, and some twice."""
    dims = []
    for size, count in zip(shape, draw(_grids(len(shape), most)), strict=True):
        cuts = draw(st.lists(st.integers(0, size), max_size=_MOST_SLICES))
        step = draw(st.sampled_from([1, 1, 2, 3]))
        runs = itertools.pairwise(sorted({0, *cuts, size}))
        slices = [slice(a + k, b, step) for a, b in runs for k in range(min(step, b - a))]
        slices += draw(st.lists(st.sampled_from([slice(None, None, -2), slice(1, 3)]), max_size=1))
        parts: list[list[slice]] = [[] for _ in range(count)]
        for each in draw(st.permutations(slices)):
            parts[draw(st.integers(0, count - 1))].append(each)
        dims.append(parts)
    return draw(_on_devices(shape, list(itertools.product(*dims)), most))
