"""The candidates of a race: every plan that the planner weighs, in several sizes of chunk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from redist.synthesis import Options, candidates, scheduling
from redist.typesys import Layout, Plan, RedistError, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.plan import check_ends


def check_problem(src: Any, dst: Any, dtype: Any) -> DType:
    if dtype is None:
        raise RedistError("dtype is required, as in redist.tune(src, dst, dtype='float32')")
    element = dtypes.as_dtype(dtype)
    check_ends(src, dst, element)
    return element


def field(
    src: Layout, dst: Layout, dtype: DType, options: Options, scratch_sizes: Sequence[int | None]
) -> list[Plan]:
    """Distinct plans within the budget, chunked as the planner would for each size of scratch."""
    planned, budget = candidates(src, dst, dtype, options), options.max_temp_bytes
    preset = options.machine(src.mesh, dst.mesh).preset
    resized = [
        replace(
            plan, schedule=scheduling.schedule(plan.steps, preset._replace(scratch_bytes=n), budget)
        )
        for plan in planned
        for n in scratch_sizes
    ]
    distinct = dict.fromkeys([*planned, *resized])
    return [plan for plan in distinct if budget is None or plan.temp_bytes <= budget]
