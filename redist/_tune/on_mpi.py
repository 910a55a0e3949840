"""Racing on the ranks of a communicator."""

from __future__ import annotations

import functools
from array import array
from dataclasses import replace
from typing import Any

import numpy as np
from mpi4py import MPI

from redist._mpi import options_on
from redist._tune.testbed import Run
from redist.backends.mpi.agreement import Agreement, check_meshes, check_plan
from redist.backends.mpi.comm import Handles, context_of
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.program import RankProgram
from redist.backends.mpi.select import METHODS
from redist.synthesis import Options, tuning_plans
from redist.typesys import Layout, Plan
from redist.typesys.dtypes import DType
from redist.typesys.plan import check_problem

_SCRATCH_SIZES = (2**23, 2**21, 2**19)


class MpiTestbed:
    """All candidates share one communicator, one pair of tiles and one scratch buffer."""

    def __init__(self, src: Any, dst: Any, dtype: Any, options: dict[str, Any], comm: Any) -> None:
        context = context_of(comm)
        with Agreement(context) as agreement:
            element, chosen = check_problem("tune", src, dst, dtype), Options.parse(**options)
            check_meshes((src.mesh, dst.mesh), context.size)
            agreement.state("the options", chosen)
            plans = tuning_plans(
                src, dst, element, options_on(chosen, src.mesh, context), _SCRATCH_SIZES
            )
            for plan in plans:
                check_plan(plan, agreement)
            self._tiles = [_tile(layout, element, context.rank) for layout in (src, dst)]
        self.plans, self.leads = _with_methods(plans), not context.rank
        self._context, self._programs = context.duplicate(), Handles()

    def load(self) -> list[Run]:
        programs = [self._programs.own(RankProgram(plan, self._context)) for plan in self.plans]
        with Agreement(self._context):
            scratch = np.empty(max(program.scratch_bytes for program in programs), np.uint8)
        source, target = self._tiles
        return [functools.partial(program, source, target, scratch) for program in programs]

    def slowest(self, seconds: float) -> float:
        figure = array("d", (seconds,))
        self._context.collective("Allreduce", MPI.IN_PLACE, figure, MPI.MAX)
        return figure[0]

    def close(self) -> None:
        self._programs.free()
        self._context.close()


def _tile(layout: Layout, dtype: DType, rank: int) -> Any:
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
