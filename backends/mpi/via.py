"""A plan for `via=` compiled for one rank: a `RankProgram` for each move, run on views of tiles."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any

import numpy as np

from redist.backends.host.copy import Array
from redist.backends.host.pieces import Converter, DevicePart
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.checks import (
    check_meshes,
    check_method,
    check_out,
    check_tile,
    check_writable,
    digest,
)
from redist.backends.mpi.comm import Context, Work
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.program import BOOKKEEPING_BYTES, Fields, Order, RankProgram, complete
from redist.typesys import RedistError, memory
from redist.typesys.custom.layout import has_blanks
from redist.typesys.trees import Numbered
from redist.typesys.via import memory as via_memory
from redist.typesys.via.moves import PieceMove, Typed
from redist.typesys.via.plan import ViaPlan

Parts = list[tuple[DevicePart, RankProgram | None]]


@lru_cache(maxsize=32)
def identify(plan: ViaPlan) -> str:
    """Equal on ranks that have the same plan."""
    moves = dict.fromkeys(part.move for part in plan.parts)
    for move in moves:
        check_method(move.plan)
    steps = [[(step, step.subaxes) for step in move.plan.steps] for move in moves]
    how = [(move.plan.schedule, len(move.before)) for move in moves]
    pieces = [part[:2] for part in plan.parts]
    ends = plan.sources, plan.results, paths(plan.trees)
    return f"{len(pieces)} parts, digest {digest((ends, pieces, steps, how))}"


def paths(trees: tuple[Any, Any]) -> tuple[str, ...]:
    """By number. Ranks must number alike, and an `OrderedDict` is numbered as it was filled."""
    sides = zip(("x", "via(x)"), trees, strict=True)
    return tuple(name + leaf.path for name, tree in sides for leaf in Numbered(tree).leaves)


class ViaProgram:
    """Runs `plan` on `context`, as `RankProgram` runs an ordinary one. Tiles go by number."""

    run_posts = False

    def __init__(
        self,
        plan: ViaPlan,
        context: Context,
        agreement: Agreement,
        budget: int | None = None,
        order: Order = "C",
    ) -> None:
        ends, rank = plan.sources + plan.results, context.rank
        check_meshes((end.layout.mesh for end in ends), context.size)
        self.plan, self._context, self._order = plan, context, order
        # A plan's chunks may have been cut for a path that stages none.
        moves = {
            move: via_memory.chunked(move, memory.MPI, None)
            for move in dict.fromkeys(m for _, p, m in plan.parts if isinstance(p.source, int))
        }
        held = [
            via_memory.converting_bytes(move, move.plan.schedule)
            + sum(memory.mpi_buffers(move.plan.steps, move.plan.chunks))
            for move in moves.values()
        ]
        tile = max((end.layout.tile_size * end.dtype.itemsize for end in ends), default=0)
        bound = min(plan.temp_bytes, 2 * tile + BOOKKEEPING_BYTES) if budget is None else budget
        # The shared rings of one move stay beside the scratch of another.
        room = max(bound - max(held, default=0), 0) // (2 if len(moves) > 1 else 1)

        self._programs: dict[PieceMove, RankProgram] = {}
        self.parts: list[Parts] = [[] for _ in plan.results]
        for part in plan.parts:
            move = moves.get(part.move, part.move)
            own = DevicePart(part._replace(move=move), rank)
            if not own.local and move not in self._programs:
                stages = (
                    own.before.run if move.before else None,
                    own.after.run if move.after else None,
                )
                program = RankProgram(move.plan, context, agreement, bound, order, stages, room)
                self._programs[move] = program
            self.parts[part.result].append((own, None if own.local else self._programs[move]))
        self.scratch_bytes = max((p.scratch_bytes for p in self._programs.values()), default=0)
        # A chain that fails must do so now, and not on the ranks that come to run it.
        for (old, new), chain in {(move.dtypes, move.before + move.after) for move in moves}:
            Converter(chain, 1, ()).run(np.zeros(1, old), np.empty(1, new))

    def checked(
        self, trees: tuple[Any, Any], x: Any, name: str, out: Any, budget: int | None = None
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """By number: the tiles as arrays, those of `out` or else None, and those as given."""
        plan, rank = self.plan, self._context.rank
        tiles, outs, given = ([None] * len(s) for s in (plan.sources, plan.results, plan.results))
        read, written = dict[str, Any](), dict[str, Any]()
        for leaf in Numbered(trees[0], "src", **{name: x}).leaves:
            (layout, dtype), path = plan.sources[leaf.value], name + leaf.path
            tile = check_tile(leaf.specs[name], path, layout, shape_on(layout, rank), dtype)
            if tile is not None:
                tiles[leaf.value] = read[path] = tile
        for leaf in Numbered(trees[1], "the result", out=out).leaves:
            (layout, dtype), path = plan.results[leaf.value], "out" + leaf.path
            if (own := leaf.specs["out"]) is not None:
                written[path] = check_out(own, path, layout, shape_on(layout, rank), dtype)
                outs[leaf.value], given[leaf.value] = written[path], own
        check_writable(written, read)
        for part, _ in itertools.chain(*self.parts) if budget is not None else ():
            tile = tiles[part.leaf] if isinstance(part.leaf, int) else None
            if part.copies_a_tile(tile, outs[part.result]):
                raise RedistError(
                    f"via reshapes across dimensions that the strides of {name} or out keep apart, "
                    "which takes a copy of the tile; pass row-major arrays, or no max_temp_bytes"
                )
        return tiles, outs, given

    def new_tile(self, result: Typed) -> Array | None:
        shape = shape_on(result.layout, self._context.rank)
        allocate = np.zeros if has_blanks(result.layout) else np.empty
        return None if shape is None else allocate(shape, result.dtype, order=self._order)

    def __call__(
        self, tiles: Fields, outs: Fields, scratch: Array, only: Parts | None = None
    ) -> None:
        work = self.work(tiles, outs, scratch, at_once=False, only=only)
        complete(work, self._context, tiles, outs, scratch)

    def work(
        self,
        tiles: Fields,
        outs: Fields,
        scratch: Array,
        *,
        at_once: bool,
        only: Parts | None = None,
    ) -> Work:
        """All parts, or `only` some."""
        for parts in self.parts if only is None else [only]:
            for part, program in parts:
                tile = tiles[part.leaf] if isinstance(part.leaf, int) else None
                with part.target(outs[part.result]) as target:
                    if program is None:
                        part.run_locally(tile, target)
                    else:
                        ends = [part.source(tile)], [target]
                        yield from program.work(*ends, scratch, at_once=at_once)

    def free(self) -> None:
        for program in self._programs.values():
            program.free()
