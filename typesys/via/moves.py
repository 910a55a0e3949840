"""The move of one piece: a view at either end, and an ordinary plan between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from redist.typesys import dtypes
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError
from redist.typesys.layout import Layout, Shape
from redist.typesys.plan import Plan
from redist.typesys.via import views
from redist.typesys.via.pieces import Chain, Piece
from redist.typesys.via.views import PieceView

Planner = Callable[[Layout, Layout, DType], Plan]


class Typed(NamedTuple):
    """A source or a result."""

    layout: Layout
    dtype: DType


class PieceMove(NamedTuple):
    """All about a piece but for its place, so that pieces which differ in that share their code.

    Attributes:
        dtypes: the source's and the result's.
        before, after: the stages that the sender runs, and those that the receiver does.
    """

    source: PieceView
    target: PieceView
    plan: Plan
    dtypes: tuple[DType, DType]
    before: Chain
    after: Chain

    @classmethod
    def of(cls, piece: Piece, src: Typed, dst: Typed, planner: Planner) -> PieceMove:
        """`piece` must be fitted. It travels in its narrowest dtype, or to be summed its widest."""
        if (ends := views.of(piece, src.layout, dst.layout)) is None:
            raise RedistError(f"the tiles of {src.layout} or {dst.layout} cut through its loops")
        types = [src.dtype, *(stage.dtype for stage in piece.chain)]
        pick = max if ends[0].copies else min
        cut = pick(reversed(range(len(types))), key=lambda k: dtypes.bits(types[k]))
        plan = planner(*views.on_the_way(*ends), types[cut])
        return cls(*ends, plan, (src.dtype, dst.dtype), piece.chain[:cut], piece.chain[cut:])

    @property
    def widest(self) -> DType:
        """Of the dtypes that an element has on its way."""
        stages = (stage.dtype for stage in self.before + self.after)
        return max((*self.dtypes, *stages), key=lambda dtype: dtype.itemsize)

    def origins(self, piece: Piece) -> tuple[Shape, Shape]:
        """Where `piece` starts in both views."""
        return self.source.origin(piece.read), self.target.origin(piece.write)


def of(piece: Piece, src: Typed, dst: Typed, planner: Planner) -> list[tuple[Piece, PieceMove]]:
    """Each part of `piece` that fits the tiles, and its move."""
    parts = views.fitted(piece, src.layout, dst.layout)
    return [(part, PieceMove.of(part, src, dst, planner)) for part in parts]
