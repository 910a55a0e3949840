"""The normal-form plan that takes least time, by Z3: with a permute, and without one."""

import math
from collections.abc import Iterator
from fractions import Fraction

from redist.synthesis import objective, search, solver
from redist.synthesis.encoding import Model, WithoutPermute, WithPermute, less_than
from redist.synthesis.objective import Prices
from redist.synthesis.problem import Problem, parts, tails
from redist.typesys.dtypes import DType
from redist.typesys.steps import Steps

_GAIN = Fraction(49, 50)  # a plan must be this much quicker than the last to be worth the search


def quicker(
    problem: Problem,
    dtype: DType,
    prices: Prices,
    *,
    seconds: float,
    traffic: tuple[Fraction, Fraction | None],
    all_to_alls: int,
) -> Iterator[Steps]:
    """Plans under `seconds`, given the least `traffic` that any has and the most that one may."""
    least, most = traffic
    if not math.isfinite(seconds + prices.wait + prices.links[0][0]):
        return
    below = _GAIN * Fraction(f"{seconds:.3g}")

    def best(encoding: WithPermute | WithoutPermute, sent: Fraction, fewest: int) -> Model | None:
        nonlocal below
        permute = isinstance(encoding, WithPermute)
        bound = Fraction(prices.least(problem, max(sent, least), fewest, permute))
        if below <= bound or (most is not None and sent >= most):
            return None
        formula = [*encoding.formula(), *objective.seconds(encoding, prices)]
        model = solver.minimise(
            formula + ([] if most is None else [less_than("traffic", most)]),
            "seconds",
            lambda model: _GAIN * model["seconds"],
            below=below,
            bound=bound,
            budget=solver.TIME_SEARCH_BUDGET,
        )
        below = _GAIN * model["seconds"] if model else below
        return model

    if segments := problem.segments:
        sent = search.bound_without_permute(problem, segments)
        exact = WithoutPermute(problem, segments, all_to_alls)
        leaving, arriving = (set(sum(side, ())) for side in tails(segments.src, segments.dst))
        if model := best(exact, sent, 2 if sent else bool(leaving & arriving)):
            yield search.follow(problem, exact.decode(model), dtype)
    common = math.prod(map(math.lcm, parts(problem.src.dims), parts(problem.dst.dims)))
    relabelling = WithPermute(problem, all_to_alls)
    if model := best(relabelling, search.bound_with_permute(problem), problem.devices % common > 0):
        yield search.steps_along(problem, relabelling.decode(model), dtype)
