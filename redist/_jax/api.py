"""One call of `redistribute`: take it apart into leaves, and hand them on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from redist._jax import agreement
from redist._jax.leaves import Trees
from redist.backends.jax import compat
from redist.synthesis.options import checked_options
from redist.typesys import Plan, RedistError, in_place
from redist.typesys.errors import not_for_jax, show
from redist.typesys.steps import regular
from redist.typesys.via.plan import ViaPlan


def redistribute(
    x: Any, dst: Any, src: Any, out: Any, via: Any, plan: Any, donate: bool, given: dict[str, Any]
) -> Any:
    trees, is_eager = trees_of(x, via), compat.is_eager()
    processes = agreement.involved(x, dst, src, plan, paired=via is None) if is_eager else []
    try:
        if plan is not None:
            _check_plan(plan, via)
        options = checked_options(plan, donate, given, via)
        options = replace(options, frugal=True) if via is not None else options
        trees.describe(dst, src, out)
        if not is_eager:
            return trees.result(trees.traced(plan, options))
        if not donate and (plan.schedule.in_place if plan else options.in_place):
            raise in_place.refusal("overwrites x, so outside jit it needs donate=True")
        call = trees.prepared(plan, options, donate)
    except RedistError as error:
        refusal = trees.named(error)
        agreement.withdraw(processes, refusal)
        raise refusal from refusal.__cause__
    except BaseException as error:
        agreement.withdraw(processes, error)
        raise

    try:
        call.agree(processes, trees.values)
    except RedistError as error:
        raise trees.named(error) from None
    try:
        call.run(trees.values, donate, trees.old)
        return trees.result(trees.values)
    except BaseException as error:
        if not (donate or trees.old):
            raise
        raise _with_partial(error, trees) from error.__cause__


def trees_of(x: Any, via: Any) -> Trees:
    if via is None:
        return Trees(x)
    from redist._jax.via.trees import ViaTrees  # which most programs need not load

    return ViaTrees(x, via)


def _check_plan(plan: Any, via: Any) -> None:
    if via is not None or isinstance(plan, ViaPlan):
        raise RedistError(
            "on JAX, via plans its own pieces, and a plan that was made with via is for MPI; pass "
            "via= and leave out plan"
        )
    if not isinstance(plan, Plan):
        raise RedistError(f"plan must be a redist.Plan, as from redist.plan, got {show(plan)}")
    if not regular(plan.steps):
        raise not_for_jax(f"plan = {show(plan)}")


def _with_partial(error: BaseException, trees: Trees) -> BaseException:
    told = (
        f"redistribute stopped midway. The attribute `partial` of this exception is {trees.PARTIAL}"
    )
    if isinstance(error, MemoryError):
        error = MemoryError(str(error))  # NumPy's own kind shows no message but its own
    if len(error.args) <= 1 and all(isinstance(message, str) for message in error.args):
        error.args = ("\n".join([*filter(None, error.args), told]),)
    else:
        error.add_note(told)
    vars(error).update(partial=trees.partial())
    return error
