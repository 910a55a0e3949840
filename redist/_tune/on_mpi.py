"""Racing on the ranks of a communicator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redist._mpi.programs import options_on
from redist._tune.testbed import Run, Testbed
from redist.backends.mpi.checks import check_meshes, check_plan
from redist.backends.mpi.comm import context_of
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.methods.select import METHODS
from redist.backends.mpi.program import RankProgram
from redist.synthesis import Options, Plan, tuning_plans
from redist.typesys import AnyLayout
from redist.typesys.dtypes import DType
from redist.typesys.plan import check_problem

_SCRATCH_SIZES = (2**23, 2**21, 2**19)


@contextmanager
def testbed(
    src: Any, dst: Any, dtype: Any, options: dict[str, Any], comm: Any
) -> Iterator[Testbed]:
    """All candidates share one communicator, one pair of tiles and one scratch buffer.

    One agreement lasts until it is left, so an error between two runs reaches all ranks too.
    """
    context = context_of(comm)
    with context.call("tune") as agreement, ExitStack() as stack:
        element = check_problem("tune", src, dst, dtype)
        chosen = Options.parse(**options).not_in_place("tune")
        check_meshes((src.mesh, dst.mesh), context.size)
        agreement.state("the options", chosen)
        placed = options_on(chosen, src.mesh, dst.mesh, context)
        plans = tuning_plans(src, dst, element, placed, _SCRATCH_SIZES)
        check_plan(plans[0], agreement)
        agreement.state("the number of candidates", len(plans))
        for plan in plans[1:]:
            check_plan(plan, agreement)
        plans = plans if chosen.direct else _with_methods(plans)
        tiles = [[_tile(layout, element, context.rank)] for layout in (src, dst)]
        own = stack.enter_context(closing(context.duplicate(agreement)))

        def load() -> list[Run]:
            programs = [RankProgram(plan, own, agreement) for plan in plans]
            for program in programs:
                stack.callback(program.free)
            scratch = np.empty(max(program.scratch_bytes for program in programs), np.uint8)
            # `run` votes first, as a prepared call does.
            return [partial(agreement.run, program, *tiles, scratch) for program in programs]

        def slowest(seconds: float) -> float:
            return agreement.largest(round(seconds * 1e9))[0] / 1e9

        yield Testbed(plans, not context.rank, load, slowest)


def _tile(layout: AnyLayout, dtype: DType, rank: int) -> Any:
    """Zeros that are written: untouched pages would all be one page, and always in cache."""
    shape = shape_on(layout, rank)
    if shape is None:
        return None
    tile = np.empty(shape, dtype)
    tile.reshape(-1).view(np.uint8).fill(0)
    return tile


def _with_methods(plans: list[Plan]) -> list[Plan]:
    """The first plan as it is, and each plan by each method that makes a difference to it.

    Datatypes pack nothing, so a lone step's chunks do not matter to them.
    """
    entries: dict[object, Plan] = {}
    for plan in plans:
        for method in (*[None] * (plan is plans[0]), *METHODS):
            entry = replace(plan, schedule=plan.schedule._replace(method=method))
            packs = method != "datatypes" or len(plan.steps) > 1
            key = (plan.steps, method, packs and plan.temp_bytes) if plan.traffic_bytes else ()
            entries.setdefault(key, entry)
    return list(entries.values())
