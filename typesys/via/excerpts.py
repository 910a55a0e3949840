"""Lays a piece on a custom layout, whose tiles hold no ranges of its trips.

The piece is cut until one loop at most runs along each dimension. Its trips are then an `Excerpt`
of the layout.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from redist.typesys.custom import AnyLayout, CustomLayout
from redist.typesys.custom.forms import Excerpt
from redist.typesys.mesh import Ints
from redist.typesys.strides import row_major
from redist.typesys.subaxes import Number
from redist.typesys.via.pieces import Piece


def is_custom(layout: AnyLayout) -> bool:
    return isinstance(layout, CustomLayout)


def unrolled(pieces: Iterable[Piece], ends: Sequence[tuple[int, AnyLayout]]) -> Iterator[Piece]:
    """With no two loops along a dimension of these ends. The longest stays."""
    for piece in pieces:
        dims = (d for end, each in ends for d in piece.seen_from(end).by_dimension(each.shape))
        if crowded := [(trips, k) for _, loops in dims if loops[1:] for k, trips, _ in loops]:
            trips, k = min(crowded)
            yield from unrolled((piece.part(k, i, i + 1) for i in range(trips)), ends)
        else:
            yield piece


def loops_along(piece: Piece, layout: AnyLayout) -> list[int | None] | None:
    """The number of any loop along each dimension, if the piece needs no more cuts."""
    dims = [loops for _, loops in piece.by_dimension(layout.shape)]
    if any(d[1:] for d in dims) or not all(map(piece.is_separated, row_major(layout.shape))):
        return None
    return [loops[0][0] if loops else None for loops in dims]


def of(piece: Piece, layout: Any, numbers: list[int], shape: list[int]) -> Any:
    """The layout of the trips, where the dimensions have the loops with these `numbers`."""
    dims, starts, steps = ([0] * len(shape) for _ in range(3))
    for d, (first, loops) in enumerate(piece.by_dimension(layout.shape)):
        k = numbers[d]
        dims[k], starts[k], steps[k] = d, first, loops[0][2] if loops else 1
    form: Any = Excerpt(layout.form, *map(tuple, (shape, dims, starts, steps)))
    return CustomLayout.of(form)


def offsets(trips: Any, ids: Ints) -> list[Number]:
    """`PieceView.offsets`, for such a layout of trips."""
    excerpt, places = trips.form, trips.mesh.positions(ids)
    loops = sorted((d, k) for k, d in enumerate(excerpt.dims) if excerpt.steps[k])
    return [excerpt.corners[k][places] - excerpt.starts[k] for _, k in loops]
