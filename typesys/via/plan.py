"""A plan for `via=`: the moves of all pieces of a tree of results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from redist.typesys.errors import RedistError, show
from redist.typesys.layout import Layout
from redist.typesys.plan import Plan
from redist.typesys.trees import filled
from redist.typesys.via import bound, footprints, memory
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Piece


class PlanPart(NamedTuple):
    """A fitted piece of the result with this number, and its move."""

    result: int
    piece: Piece
    move: PieceMove


@dataclass(frozen=True)
class ViaPlan:
    """Its `parts` run one after another, and must write each element of each result once.

    All figures are for one device, over all parts.

    Attributes:
        trees: those of the sources and of the results, as dicts, lists and tuples whose leaves are
            their numbers.
    """

    sources: tuple[Typed, ...]
    results: tuple[Typed, ...]
    parts: tuple[PlanPart, ...]
    trees: tuple[Any, Any] = field(hash=False)

    def __post_init__(self) -> None:
        check_pieces(self.sources, self.results, [part[:2] for part in self.parts])

    @property
    def src(self) -> Any:
        """The tree of the sources' layouts."""
        return filled(self.trees[0], [end.layout for end in self.sources])

    @property
    def dst(self) -> Any:
        """The tree of the results' layouts."""
        return filled(self.trees[1], [end.layout for end in self.results])

    @cached_property
    def plans(self) -> Counter[Plan]:
        """The distinct plans of the parts, and how often each runs."""
        return Counter(part.move.plan for part in self.parts)

    @cached_property
    def traffic_bytes(self) -> int:
        """What the busiest device receives."""
        return max(self.received().values(), default=0)

    @cached_property
    def sent_bytes(self) -> int:
        """What the device that sends most sends."""
        return max(self.sent().values(), default=0)

    def received(self) -> Counter[int]:
        """The bytes that each device receives, by its id."""
        return self._total(Plan.received)

    def sent(self) -> Counter[int]:
        """The bytes that each device sends, by its id."""
        return self._total(Plan.sent)

    def _total(self, figure: Callable[[Plan], Counter[int]]) -> Counter[int]:
        total: Counter[int] = Counter()
        for plan, times in self.plans.items():
            total.update({device: times * count for device, count in figure(plan).items()})
        return total

    @cached_property
    def lower_bound_bytes(self) -> int:
        """What some device receives under any plan. Where parts overlap, the best may be higher."""
        return bound.lower_bound([(part.piece, part.move.plan) for part in self.parts])

    @property
    def optimal(self) -> bool:
        """True only with a proof: the traffic meets the lower bound."""
        return self.traffic_bytes == self.lower_bound_bytes

    @property
    def peak_tile_bytes(self) -> int:
        """The largest tile on the way, those of the sources and the results included."""
        ends = (end.layout.tile_size * end.dtype.itemsize for end in self.sources + self.results)
        return max([*ends, *(plan.peak_tile_bytes for plan in self.plans)], default=0)

    def __repr__(self) -> str:
        counts = len(self.sources), len(self.results), len(self.parts)
        return "<Plan via: sources {}, results {}, parts {}>".format(*counts)

    @property
    def temp_bytes(self) -> int:
        """An upper bound on the memory needed besides the tiles of the sources and the results."""
        return memory.most(self.parts)


def source_of(piece: Piece, sources: Sequence[Typed], result: Typed) -> Typed:
    """That of a constant is a scalar, which every device of the result has."""
    if isinstance(piece.source, int):
        return sources[piece.source]
    return Typed(Layout(result.layout.mesh, ()), result.dtype)


def check_pieces(
    sources: Sequence[Typed], results: Sequence[Typed], pieces: Sequence[tuple[int, Piece]]
) -> None:
    """Refuse pieces, each after its result's number, that do not make up the results."""
    for name, ends in (("source", sources), ("result", results)):
        for number, (layout, _) in enumerate(ends):
            if layout.sums:
                raise RedistError(f"{name} {number} is unreduced, {layout}; via moves no addends")
    written: list[list[Piece]] = [[] for _ in results]
    for k, (number, piece) in enumerate(pieces):
        try:
            _check_piece(piece, sources, results, number)
        except RedistError as error:
            raise RedistError(f"part {k} is wrong: {error}") from None
        written[number].append(piece)
    for number, (result, own) in enumerate(zip(results, written, strict=True)):
        footprints.check_cover(own, math.prod(result.layout.shape), f"result {number}")


def _check_piece(
    piece: Piece, sources: Sequence[Typed], results: Sequence[Typed], number: int
) -> None:
    for name, k, ends in (("source", piece.source, sources), ("result", number, results)):
        if isinstance(k, int) and not 0 <= k < len(ends):
            raise RedistError(f"there is no {name} {show(k)} among the {len(ends)} listed")
    src, dst = source_of(piece, sources, results[number]), results[number]
    if isinstance(piece.source, bytes) and (piece.chain or len(piece.source) != dst.dtype.itemsize):
        raise RedistError(f"its constant must be the {dst.dtype.itemsize} bytes of a {dst.dtype}")
    if (made := (src, *piece.chain)[-1].dtype) != dst.dtype:
        raise RedistError(f"it gives {made}, but the result is of {dst.dtype}")
    if any(trips < 2 or not write for trips, _, write in piece.loops):
        raise RedistError("each loop must have two trips at least, and move on in the result")
    footprints.check_inside(piece.reverse, math.prod(src.layout.shape), "source")
    footprints.check_inside(piece, math.prod(dst.layout.shape), "result")
