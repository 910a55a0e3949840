"""`load` and `save` with `comm=`: one plan of pieces, with a staged array for each round."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from redist._mpi import via as converting
from redist._mpi.programs import options_on
from redist._storage import ends, links, pipeline
from redist._storage.ends import Keys
from redist._storage.links import Linked
from redist._storage.pipeline import Budget, SlabStage, Task, Team
from redist._storage.stores import Stored
from redist.backends.host.copy import Array
from redist.backends.mpi.checks import digest
from redist.backends.mpi.comm import context_of
from redist.backends.mpi.program import RankProgram
from redist.backends.mpi.via import Parts, ViaProgram
from redist.synthesis import Options, synthesize
from redist.synthesis.via import ViaRequest
from redist.typesys import AnyLayout, Layout, RedistError, subaxes
from redist.typesys.errors import show
from redist.typesys.trees import Numbered, filled, rebuilt
from redist.typesys.via.moves import Typed
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Ranges, Rounds


def load(source: Any, dst: Any, via: Any, comm: Any, given: dict[str, Any]) -> Any:
    with _call("load", comm, given) as call:
        stored = ends.sources(
            source, dst if via is None else True, _tree_map, call.files, call.team
        )
        stores, numbers = ends.numbered(stored, _tree_map)
        made, pieced = links.converted(via, numbers, [(s.shape, s.dtype) for s in stores], x64=True)
        names, layouts = [], []
        for leaf in Numbered(made, "via(source)" if via is not None else "source", dst=dst).leaves:
            names.append("dst" + leaf.path)
            layouts.append(_layout(leaf.specs["dst"], names[-1]))
            links.check_shape(names[-1], layouts[-1].shape, pieced[leaf.value], stores)
        linked = links.to_load(stores, dict(enumerate(pieced))).values()
        budget = Budget.of(call.options, (each.store for each in linked))

        staged, reads = list[Typed](), list[tuple[Stored, Rounds, Ranges]]()
        pieces = list(map(links.constants, pieced))
        for each in linked:
            rounds = _rounds(each, layouts, budget, call.team.size)
            typed = Typed(rounds.layout(range(rounds.readers)), each.store.dtype)
            for first, found in each.rounds(rounds):
                for j, own in found.items():
                    pieces[j or 0] += (piece._replace(source=len(staged)) for piece in own)
                staged.append(typed)
                reads.append((each.store, rounds, first))
        results = [Typed(_summed(a), b.dtype) for a, b in zip(layouts, pieced, strict=True)]
        program = call.compiled(staged, results, pieces, names, budget)

        tiles, outs = dict[int, Any](), list(map(program.new_tile, results))
        scratch, parts = np.empty(program.scratch_bytes, np.uint8), defaultdict[Any, Parts](list)
        for part in (part for own in program.parts for part in own):
            parts[part[0].leaf if isinstance(part[0].leaf, int) else None].append(part)

        def steps(k: int, store: Stored, rounds: Rounds, first: Ranges) -> Iterator[list[Task]]:
            tiles[k] = program.new_tile(staged[k])
            yield pipeline.reads(store, rounds.own(first, call.team.rank), tiles[k])
            program(tiles, outs, scratch, parts[k])  # type: ignore[arg-type]
            del tiles[k]

        call.team.votes.run(program, [], outs, scratch, parts[None])
        stages = [SlabStage(each[1].nbytes, steps(k, *each)) for k, each in enumerate(reads)]
        pipeline.run(stages, budget, call.team.votes)
        for out, layout in zip(outs, layouts, strict=True):
            if out is not None and _is_later_addend(layout, call.team.rank):
                out[...] = 0
        return filled(made, outs)


def save(target: Any, x: Any, via: Any, src: Any, comm: Any, given: dict[str, Any]) -> None:
    with _call("save", comm, given) as call:
        numbers, typed, tiles = converting.sources(x, src, call.context, call.agreement, _layout)
        types = [(each.layout.shape, each.dtype.newbyteorder("=")) for each in typed]
        made, pieced = links.converted(via, numbers, types, x64=True)
        for i, ((_, dtype), tile) in enumerate(zip(types, tiles, strict=True)):
            typed[i] = Typed(typed[i].layout, dtype)
            tiles[i] = None if tile is None else tile.astype(dtype, copy=False)
            if typed[i].layout.sums:
                typed[i], tiles[i] = call.added_up(typed[i], tiles[i])
        results = list(zip(ends.keyed(made, _tree_map), pieced, strict=True))
        leaves, of = ends.numbered(x, _tree_map)[0], "x" if via is None else "via(x)"
        with ends.targets(target, results, of, leaves, call.team) as (stores, writers):
            budget = Budget.of(call.options, stores)
            staged, writes = list[Typed](), list[tuple[Stored, Rounds, Ranges]]()
            pieces = list[Sequence[Piece]]()
            for store, (_, result) in zip(stores, results, strict=True):
                if not (linked := links.to_save(store, result)).pieces:
                    continue
                rounds = _rounds(linked, [each.layout for each in typed], budget, len(writers))
                layout, zero = rounds.layout(writers[: rounds.readers]), bytes(store.dtype.itemsize)
                for first, found in linked.rounds(rounds):
                    padding = rounds.staged(first, [], links.WRITE, zero)
                    pieces.append(links.numbered(found) + padding)
                    staged.append(Typed(layout, store.dtype))
                    writes.append((store, rounds, first))
            program = call.compiled(typed, staged, pieces, [w[0].name for w in writes], budget)
            scratch = np.empty(program.scratch_bytes, np.uint8)
            own = writers.index(call.team.rank) if call.team.rank in writers else len(writers)

            def steps(k: int, store: Stored, rounds: Rounds, first: Ranges) -> Iterator[list[Task]]:
                slab = program.new_tile(staged[k])
                program(tiles, {k: slab}, scratch, program.parts[k])  # type: ignore[arg-type]
                box = rounds.own(first, own)
                yield [] if box is None else [functools.partial(pipeline.write, store, box, [slab])]

            stages = [SlabStage(each[1].nbytes, steps(k, *each)) for k, each in enumerate(writes)]
            pipeline.run(stages, budget, call.team.votes)


class _OnRanks:
    def __init__(self, context: Any, agreement: Any, options: Options, files: ExitStack) -> None:
        self.context, self.agreement, self.options, self.files = context, agreement, options, files
        self.team = Team(agreement, context.rank, context.size)

    def compiled(
        self,
        sources: Sequence[Typed],
        results: Sequence[Typed],
        pieces: Sequence[Sequence[Piece]],
        names: Sequence[str],
        budget: Budget,
    ) -> ViaProgram:
        request = ViaRequest(tuple(sources), tuple(results), tuple(map(tuple, pieces)))
        self.agreement.state("the arrays, their layouts or via", digest((request, names)))
        self.agreement.run(lambda: None)
        trees = list(range(len(sources))), list(range(len(results)))
        program: ViaProgram = budget.planned(
            lambda options: converting.compiled(
                request, trees, options, self.context, self.agreement, names
            ),
            self.options,
        )
        self.files.callback(program.free)
        return program

    def added_up(self, typed: Typed, tile: Array | None) -> tuple[Typed, Array | None]:
        src, dst = typed.layout, _summed(typed.layout)
        options = options_on(Options(), src.mesh, dst.mesh, self.context)
        plan = synthesize(src, dst, typed.dtype, options)
        self.agreement.state("the plan", digest(plan.to_json()))
        self.files.callback((program := RankProgram(plan, self.context, self.agreement)).free)
        out, scratch = program.new_tile(), np.empty(program.scratch_bytes, np.uint8)
        self.agreement.run(program, [tile], [out], scratch)
        return Typed(dst, typed.dtype), out


@contextlib.contextmanager
def _call(name: str, comm: Any, given: dict[str, Any]) -> Iterator[_OnRanks]:
    context = context_of(comm)
    with context.call(name) as agreement, ExitStack() as files:
        agreement.state("the options", options := pipeline.parsed(given))
        yield _OnRanks(context, agreement, options, files)


def _layout(layout: Any, name: str) -> Any:
    if not isinstance(layout, AnyLayout):
        raise RedistError(
            f"with comm=, {name} must be a redist.Layout or CustomLayout, got {show(layout)}"
        )
    return layout


def _summed(layout: Layout) -> Layout:
    return (
        Layout(layout.mesh, layout.shape, layout.spec, split=layout.split)
        if layout.sums
        else layout
    )


def _is_later_addend(layout: Layout, rank: int) -> bool:
    return bool(layout.sums and subaxes.coordinate(layout.sums, layout.mesh.position(rank)))


def _rounds(linked: Linked, layouts: Sequence[AnyLayout], budget: Budget, ranks: int) -> Rounds:
    rounds = Rounds.of(linked.store.storage, linked.box, budget.slab, ranks, ranks)
    rounds = rounds._replace(readers=math.prod(rounds.grid))
    plain = all(isinstance(layouts[i], Layout) for i in linked.pieces if i is not None)
    return rounds if plain else rounds.adjoining()


def _tree_map(function: Callable[[Keys, Any], Any], tree: Any, keys: Keys = ()) -> Any:
    """Over dicts, lists and tuples. As for JAX, None is no leaf, and fields go by name."""
    if not isinstance(tree, dict | list | tuple):
        return None if tree is None else function(keys, tree)
    own = sorted(tree, key=repr) if isinstance(tree, dict) else range(len(tree))
    named = zip(own, getattr(tree, "_fields", own), strict=True)
    return rebuilt(tree, {at: _tree_map(function, tree[at], (*keys, key)) for at, key in named})
