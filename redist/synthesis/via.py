"""Plans the pieces of `via` between layouts, within a budget."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from redist.synthesis.options import Options
from redist.synthesis.plan import ViaPlan
from redist.synthesis.planner import synthesize
from redist.typesys import AnyLayout, Layout, Mesh, Plan
from redist.typesys.custom.layout import halo_of
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget, RedistError, show
from redist.typesys.trees import Numbered
from redist.typesys.via import memory, moves, views
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.pieces import Piece
from redist.typesys.via.plan import PlanPart, source_of

_HALVINGS = 6


class ViaRequest(NamedTuple):
    """All that decides the parts of a plan, but for the options: each result's `pieces`."""

    sources: tuple[Typed, ...]
    results: tuple[Typed, ...]
    pieces: tuple[tuple[Piece, ...], ...]


def checked_layout(layout: Any, name: str) -> Any:
    if not isinstance(layout, AnyLayout):
        raise RedistError(f"{name} must be a redist.Layout or CustomLayout, got {show(layout)}")
    if layout.sums:
        raise RedistError(
            f"{name} is {layout}, and via takes no unreduced layout; move the partial sums in a "
            "call of their own"
        )
    if name.startswith("dst") and (halo := halo_of(layout)) and not halo.corners:
        raise RedistError(f"{name} is {layout}, but via fills corners; give it corners=True")
    return layout


def planned(
    request: ViaRequest,
    trees: tuple[Any, Any],
    options: Options,
    placed: Callable[[Mesh, Mesh], Options] | None = None,
    names: Sequence[str] = (),
) -> ViaPlan:
    """`placed` gives the options for a move between two meshes, if their hosts are known. A refusal
    calls the results by their `names`."""
    splitter = _Splitter(options, placed or (lambda *_: options))
    parts: list[PlanPart] = []
    for number, (result, pieces) in enumerate(zip(request.results, request.pieces, strict=True)):
        for piece in pieces:
            source = source_of(piece, request.sources, result)
            try:
                parts += (PlanPart(number, *each) for each in splitter.parts(piece, source, result))
            except RedistError as error:
                names = names or ["via(x)" + leaf.path for leaf in Numbered(trees[1]).leaves]
                raise RedistError(f"{names[number]} cannot be moved: {error}") from None
    budget = options.max_temp_bytes
    if budget is not None and (least := memory.most(parts, options.buffers)) > budget:
        raise OverBudget(budget, "via", least)
    return ViaPlan(request.sources, request.results, tuple(parts), trees)


class _Splitter:
    """Makes parts that keep the budget, or else the leanest: a refusal names what all can meet."""

    def __init__(self, options: Options, placed: Callable[[Mesh, Mesh], Options]) -> None:
        self._budget, self._buffers = options.max_temp_bytes, options.buffers
        self._placed = functools.cache(placed)
        self._lean: Callable[[Any], PieceMove] = functools.cache(self._leanest)

    def parts(
        self, piece: Piece, src: Typed, dst: Typed, halvings: int = _HALVINGS
    ) -> Iterator[tuple[Piece, PieceMove]]:
        """Chunks cannot divide uneven tiles, so a part that stages too much is cut in halves."""
        for part, free in moves.of(piece, src, dst, self._plan):
            move, cuts = self._lean(free), []
            if halvings and (move.before or move.after) and self._excess(move):
                cuts = [
                    (part.part(k, 0, trips // 2), part.part(k, trips // 2, trips))
                    for k, (trips, read, _) in enumerate(part.loops)
                    if read
                ]
            halves = min(cuts, key=functools.partial(_staged, move), default=())
            cut = [each for half in halves for each in self.parts(half, src, dst, halvings - 1)]
            gains = cut and max(self._excess(each) for _, each in cut) < self._excess(move)
            yield from cut if gains else [(part, move)]

    def _plan(self, src: Layout, dst: Layout, dtype: DType, budget: int | None = None) -> Plan:
        options = replace(self._placed(src.mesh, dst.mesh), max_temp_bytes=budget, frugal=True)
        return synthesize(src, dst, dtype, options)

    def _excess(self, move: PieceMove) -> int:
        if self._budget is None:
            return 0
        return max(memory.needed(move, move.plan.schedule, self._buffers) - self._budget, 0)

    def _leanest(self, move: PieceMove) -> PieceMove:
        plan = move.plan
        if move.before or move.after:
            tried = [memory.chunked(move, self._buffers, self._budget)]
            if plan.steps and self._excess(tried[0]):
                exchange = move._replace(plan=plan.as_exchange())
                tried.append(memory.chunked(exchange, self._buffers, self._budget))
            return min(tried, key=self._excess)
        within = functools.partial(self._plan, plan.src, plan.dst, plan.dtype)
        try:
            return move if self._budget is None else move._replace(plan=within(self._budget))
        except OverBudget as error:
            return move._replace(plan=within(error.least))


def _staged(move: PieceMove, halves: Sequence[Piece]) -> int:
    """The most elements that a device would convert for one of them."""
    ends = move.source.array, move.target.array
    parts = (part for half in halves for part in views.fitted(half, *ends))
    return max(
        source.trips.tile_size * bool(move.before) + target.trips.tile_size * bool(move.after)
        for source, target in filter(None, (views.of(part, *ends) for part in parts))
    )
