"""`redist.redistribute` with `comm=`, and with `via=` or its plan. Only tracing imports JAX."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redist._mpi.programs import cached, options_on, shared_dtypes
from redist.backends.host.copy import Array
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.checks import check_meshes, check_planned, check_tile, digest
from redist.backends.mpi.comm import Context, context_of
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.via import ViaProgram, identify, paths
from redist.synthesis import Options
from redist.synthesis.options import checked_options
from redist.synthesis.via import ViaRequest, checked_layout, planned
from redist.typesys import RedistError
from redist.typesys.trees import Numbered, Tree, TreeLeaf, filled
from redist.typesys.via.moves import Typed

_describe: Callable[[Any], str] = functools.lru_cache(maxsize=32)(digest)


def redistribute(
    x: Any,
    dst: Any,
    src: Any,
    comm: Any,
    via: Any,
    plan: Any,
    donate: bool,
    out: Any,
    options: dict[str, Any],
) -> Any:
    context, partial = context_of(comm), None
    try:
        with context.call("redistribute with via") as agreement:
            chosen = checked_options(plan, donate, options, via)
            agreement.state("the options", chosen)
            agreement.state("whether there is a plan", plan is not None)
            if plan is None:
                program, trees = _traced(x, dst, src, via, chosen, context, agreement)
            else:
                program, trees = _given(plan, dst, src, via, context, agreement), plan.trees
            tiles, outs, given = program.checked(trees, x, "x", out, chosen.max_temp_bytes)
            sources = Tree(x, src=trees[0])
            last = {part.leaf: part.result for parts in program.parts for part, _ in parts}
            gone = defaultdict[int | None, list[TreeLeaf]](list)
            for leaf in sources.leaves if donate else ():
                gone[last.get(leaf.specs["src"])].append(leaf)

            results, scratch = [None] * len(outs), np.empty(program.scratch_bytes, np.uint8)

            def move(number: int) -> None:
                nonlocal partial  # set after a vote, so on all ranks or on none
                partial = sources, trees[1], results
                program(tiles, outs, scratch, program.parts[number])

            for number, result in enumerate(program.plan.results):
                outs[number] = program.new_tile(result) if given[number] is None else outs[number]
                agreement.run(move, number)
                results[number] = outs[number] if given[number] is None else given[number]
                for leaf in gone[number]:
                    leaf.value = tiles[leaf.specs["src"]] = None
                    leaf.write_back()
            return filled(trees[1], results)
    except BaseException as error:
        if partial and (donate or out is not None):
            vars(error).update(partial=(partial[0].rebuild(), filled(*partial[1:])))
        raise


def sources(
    x: Any, src: Any, context: Context, agreement: Agreement, check: Callable[[Any, str], Any]
) -> tuple[Any, list[Typed], list[Array | None]]:
    """A tree like `x` of numbers, and by those the leaves' types and this rank's tiles."""
    tree = Tree(x, src=src)
    # What is None in both trees is no leaf, as for JAX and `redist.plan`.
    leaves = [e for e in tree.leaves if e.value is not None or e.specs["src"] is not None]
    layouts = [check(leaf.specs["src"], "src" + leaf.path) for leaf in leaves]
    agreement.state("the leaves of x", tuple("x" + leaf.path for leaf in leaves))
    check_meshes((layout.mesh for layout in layouts), context.size)
    own, tiles = {}, []
    for number, (leaf, layout) in enumerate(zip(leaves, layouts, strict=True)):
        agreement.state("src" + leaf.path, layout)
        tile = check_tile(leaf.value, "x" + leaf.path, layout, shape_on(layout, context.rank), None)
        own[leaf.path] = layout.mesh, None if tile is None else tile.dtype
        leaf.value = number
        tiles.append(tile)
    types: list[Any] = shared_dtypes(own, agreement)
    return tree.rebuild(), list(map(Typed, layouts, types)), tiles


def compiled(
    request: ViaRequest,
    trees: tuple[Any, Any],
    options: Options,
    context: Context,
    agreement: Agreement,
    names: Sequence[str] = (),
) -> ViaProgram:
    placed = functools.partial(options_on, options, context=context)
    plan = planned(request, trees, replace(options, platform="mpi"), placed, names)
    agreement.state("the plan", identify(plan))  # other versions of Z3 might plan apart
    return ViaProgram(plan, context, agreement, options.max_temp_bytes)


def _traced(
    x: Any, dst: Any, src: Any, via: Any, options: Options, context: Context, agreement: Agreement
) -> tuple[ViaProgram, tuple[Any, Any]]:
    from redist._via import planning

    numbers, typed, _ = sources(x, src, context, agreement, checked_layout)
    layouts, types = (filled(numbers, [each[k] for each in typed]) for k in (0, 1))
    request, trees = planning.read(layouts, dst, types, via)
    agreement.state("the order of the leaves", paths(trees))
    agreement.state("what via and dst make of x", key := _describe(request))
    make = functools.partial(compiled, request, trees, options, context, agreement)
    return cached(context, (key, options), make), trees


def _given(
    plan: Any, dst: Any, src: Any, via: Any, context: Context, agreement: Agreement
) -> ViaProgram:
    if via is not None:
        raise RedistError(
            "plan= runs a plan as it is, so it excludes via=; pass that to redist.plan instead"
        )
    sides = zip(("src", "dst"), (src, dst), plan.trees, (plan.sources, plan.results), strict=True)
    for name, given, numbers, ends in sides:
        for leaf in Numbered(numbers, f"plan.{name}", **{name: given}).leaves:
            if leaf.specs[name] is not None:
                check_planned(leaf.specs[name], name + leaf.path, ends[leaf.value].layout)
    agreement.state("the plan", key := identify(plan))
    return cached(context, key, lambda: ViaProgram(plan, context, agreement))
