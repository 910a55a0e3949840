"""`load` and `save` with `comm=`: one plan of pieces, with a staged array for each round."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from redist._mpi import via as converting
from redist._mpi.programs import options_on
from redist._storage import ends, links, pipeline
from redist._storage.ends import Keys
from redist._storage.links import Linked, SlabRound
from redist._storage.pipeline import Budget, SlabStage, Task, Team
from redist.backends.host.copy import Array
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.checks import digest
from redist.backends.mpi.comm import Context, context_of
from redist.backends.mpi.program import RankProgram
from redist.backends.mpi.via import Parts, ViaProgram
from redist.synthesis import Options, synthesize
from redist.synthesis.via import ViaRequest
from redist.typesys import AnyLayout, Layout, RedistError, subaxes
from redist.typesys.custom.layout import halo_of
from redist.typesys.errors import show
from redist.typesys.trees import Numbered, filled, rebuilt
from redist.typesys.via.moves import Typed
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Rounds


def load(source: Any, dst: Any, via: Any, comm: Any, given: dict[str, Any]) -> Any:
    with _call("load", comm, given) as call:
        team, names, layouts = call.team, [], []
        stores, results = ends.sources(source, dst, via, team, _ON_MPI)
        for leaf in Numbered(results.tree, results.name, dst=dst).leaves:
            names.append("dst" + leaf.path)
            layouts.append(_layout(leaf.specs["dst"], names[-1]))
            results.check_shape(leaf.value, layouts[-1].shape, stores)
        linked = links.to_load(stores, dict(enumerate(results.made)))
        budget = Budget.of(team.options, (each.store for each in linked))
        rounds, staged = _staged(linked, layouts, budget, range(team.size))
        pieces = list(map(links.constants, results.made))
        for k, each in enumerate(rounds):
            for j, own in each.pieces.items():
                pieces[j] += (piece._replace(source=k) for piece in own)
        typed = [Typed(_summed(a), b.dtype) for a, b in zip(layouts, results.made, strict=True)]
        program, move = call.compiled(staged, typed, pieces, names, budget)

        outs, parts = list(map(program.new_tile, typed)), defaultdict[Any, Parts](list)
        for part in itertools.chain(*program.parts):
            parts[part[0].leaf if isinstance(part[0].leaf, int) else None].append(part)

        def steps(k: int, each: SlabRound) -> Iterator[list[Task]]:
            slab = program.new_tile(staged[k])
            yield each.reads(each.slab(team.rank), slab)
            move({k: slab}, outs, only=parts[k])

        team.votes.run(lambda: move({}, outs, only=parts[None]))
        _run(rounds, steps, budget, team)
        for out, layout in zip(outs, layouts, strict=True):
            if out is not None:
                _clear(out, layout, team.rank)
        return filled(results.tree, outs)


def save(target: Any, x: Any, via: Any, src: Any, comm: Any, given: dict[str, Any]) -> None:
    with _call("save", comm, given) as call:
        context, agreement, team = call
        numbers, typed, tiles = converting.sources(x, src, context, agreement, _layout)
        types = [(each.layout.shape, each.dtype.newbyteorder("=")) for each in typed]
        results = ends.Results.of("x", numbers, types, via, team, _ON_MPI)
        for i, ((_, dtype), tile) in enumerate(zip(types, tiles, strict=True)):
            typed[i] = Typed(typed[i].layout, dtype)
            tiles[i] = None if tile is None else tile.astype(dtype, copy=False)
            if typed[i].layout.sums:
                typed[i], tiles[i] = call.added_up(typed[i], tiles[i])
        leaves = [leaf for _, leaf in ends.numbered(x, _tree_map)[0]]
        with ends.targets(target, results, leaves, team) as (stores, writers):
            linked, budget = links.to_save(stores, results.made), Budget.of(team.options, stores)
            rounds, staged = _staged(linked, [each.layout for each in typed], budget, writers)
            pieces = [each.written + _padding(each) for each in rounds]
            names = [each.store.name for each in rounds]
            program, move = call.compiled(typed, staged, pieces, names, budget)
            own = writers.index(team.rank) if team.rank in writers else len(writers)

            def steps(k: int, each: SlabRound) -> Iterator[list[Task]]:
                slab = program.new_tile(staged[k])
                move(tiles, {k: slab}, only=program.parts[k])
                yield each.writes(each.slab(own), [slab])

            _run(rounds, steps, budget, team)


def _staged(
    linked: Sequence[Linked], layouts: Sequence[AnyLayout], budget: Budget, ranks: Sequence[int]
) -> tuple[list[SlabRound], list[Typed]]:
    """The rounds of all stores, and the array of each on the `ranks` that read or write."""
    found, staged = list[SlabRound](), list[Typed]()
    for each in linked:
        rounds = Rounds.of(each.store.storage, each.box, budget.slab, len(ranks), len(ranks))
        rounds = rounds._replace(readers=math.prod(rounds.grid))
        plain = all(isinstance(layouts[i], Layout) for i in each.pieces if i is not None)
        found += (own := list(each.rounds(rounds if plain else rounds.adjoining())))
        staged += [Typed(rounds.layout(ranks[: rounds.readers]), each.store.dtype)] * len(own)
    return found, staged


def _padding(each: SlabRound) -> tuple[Piece, ...]:
    """A plan must write all of a staged array."""
    return each.rounds.staged(each.first, [], links.WRITE, bytes(each.store.dtype.itemsize))


def _run(
    rounds: Sequence[SlabRound], steps: Callable[..., Any], budget: Budget, team: Team
) -> None:
    stages = [SlabStage(each.rounds.nbytes, steps(k, each)) for k, each in enumerate(rounds)]
    pipeline.run(stages, budget, team.votes)


class _OnRanks(NamedTuple):
    context: Context
    agreement: Agreement
    team: Team

    def compiled(
        self,
        sources: Sequence[Typed],
        results: Sequence[Typed],
        pieces: Sequence[Sequence[Piece]],
        names: Sequence[str],
        budget: Budget,
    ) -> tuple[ViaProgram, Callable[..., None]]:
        """With what runs it, in scratch memory of its own."""
        context, agreement, team = self
        request = ViaRequest(tuple(sources), tuple(results), tuple(map(tuple, pieces)))
        agreement.state("the arrays, their layouts or via", digest((request, names)))
        team.meet()
        trees = list(range(len(sources))), list(range(len(results)))
        program = budget.planned(
            lambda options: converting.compiled(request, trees, options, context, agreement, names)
        )
        team.files.callback(program.free)
        scratch = np.empty(program.scratch_bytes, np.uint8)
        return program, functools.partial(program, scratch=scratch)

    def added_up(self, typed: Typed, tile: Array | None) -> tuple[Typed, Array | None]:
        src, dst = typed.layout, _summed(typed.layout)
        options = options_on(Options(), src.mesh, dst.mesh, self.context)
        plan = synthesize(src, dst, typed.dtype, options)
        self.agreement.state("the plan", digest(plan.to_json()))
        self.team.files.callback((program := RankProgram(plan, self.context, self.agreement)).free)
        out, scratch = program.new_tile(), np.empty(program.scratch_bytes, np.uint8)
        self.agreement.run(program, [tile], [out], scratch)
        return Typed(dst, typed.dtype), out


@contextlib.contextmanager
def _call(name: str, comm: Any, given: dict[str, Any]) -> Iterator[_OnRanks]:
    context = context_of(comm)
    with (
        context.call(name) as agreement,
        pipeline.team(agreement, context.rank, context.size, given) as team,
    ):
        yield _OnRanks(context, agreement, team)


def _layout(layout: Any, name: str) -> Any:
    if not isinstance(layout, AnyLayout):
        raise RedistError(
            f"with comm=, {name} must be a redist.Layout or CustomLayout, got {show(layout)}"
        )
    return layout


def _summed(layout: Layout) -> Layout:
    if not layout.sums:
        return layout
    return Layout(layout.mesh, layout.shape, layout.spec, split=layout.split)


def _clear(tile: Array, layout: Layout, rank: int) -> None:
    """Pieces fill all of a tile, but later addends and unused corners are to be zero."""
    zero = np.zeros((), tile.dtype)  # a string would take 0 for the digit
    if layout.sums and subaxes.coordinate(layout.sums, layout.mesh.position(rank)):
        tile[...] = zero
    if (halo := halo_of(layout)) and not halo.corners:
        dims = zip(halo.inside(rank), tile.shape, strict=True)
        ghosts = [np.r_[: cut.start, cut.stop : size] for cut, size in dims]
        for d, e in itertools.combinations(range(tile.ndim), 2):
            np.moveaxis(tile, (d, e), (0, 1))[np.ix_(ghosts[d], ghosts[e])] = zero


def _tree_map(function: Callable[[Keys, Any], Any], tree: Any, keys: Keys = ()) -> Any:
    """Over dicts, lists and tuples. As for JAX, None is no leaf, and fields go by name."""
    if not isinstance(tree, dict | list | tuple):
        return None if tree is None else function(keys, tree)
    own = sorted(tree, key=repr) if isinstance(tree, dict) else range(len(tree))
    named = zip(own, getattr(tree, "_fields", own), strict=True)
    return rebuilt(tree, {at: _tree_map(function, tree[at], (*keys, key)) for at, key in named})


_ON_MPI = ends.FrontEnd(_tree_map, x64=True)
