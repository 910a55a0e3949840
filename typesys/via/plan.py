"""A plan for `via=`: the moves of all pieces of a tree of results."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Piece


class Part(NamedTuple):
    """A fitted piece of the result with this number, and its move."""

    result: int
    piece: Piece
    move: PieceMove


@dataclass(frozen=True)
class ViaPlan:
    """Its `parts` run one after another.

    Attributes:
        trees: those of the sources and of the results, as dicts, lists and tuples whose leaves are
            their numbers.
    """

    sources: tuple[Typed, ...]
    results: tuple[Typed, ...]
    parts: tuple[Part, ...]
    trees: tuple[Any, Any] = field(hash=False)
