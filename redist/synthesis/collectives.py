"""The normal-form plan of least traffic: slices, then all-to-alls and one permute at most, then
a gather. The tile shrinks, stays and grows, so it never exceeds the larger of the two ends.

Two cheap searches come first, one with a permute and one without. Each has a floor, a bound on all
plans of its sort. Z3 is asked only about a sort whose floor lies below the best plan so far.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from redist.synthesis import direct, solver, weak
from redist.synthesis.encoding import WithoutPermute, WithPermute
from redist.synthesis.problem import Problem, Stacks, moves_along, parts, traffic
from redist.synthesis.route import Route, Steps
from redist.typesys import Plan, dtypes
from redist.typesys.dtypes import DType

_MOST_ROUNDS = 8


class Found(NamedTuple):
    steps: Steps
    solver_ran: bool = False
    solver_improved: bool = False


def search(problem: Problem, dtype: DType, *, use_solver: bool = True) -> Found:
    segments = problem.segments
    if segments and (stages := direct.search(problem, segments)):
        return Found(_follow(problem, stages, dtype))

    path, stages, ran = weak.search(problem), None, False
    first = best = traffic(path, permute=True)
    if use_solver and best > (floor := weak.floor(problem)):
        relabelling, ran = WithPermute(problem, _rounds(problem, best, permute=True)), True
        model = solver.minimise(
            relabelling.formula(),
            lambda model: traffic(relabelling.decode(model), permute=True),
            below=best,
            floor=floor,
        )
        path = relabelling.decode(model) if model else path
        best = traffic(path, permute=True)
    if use_solver and segments and best > (floor := direct.floor(problem, segments)):
        exact, ran = WithoutPermute(problem, segments, _rounds(problem, best, permute=False)), True
        model = solver.minimise(
            exact.formula(),
            lambda model: traffic(map(parts, exact.decode(model)), permute=False),
            below=best,
            floor=floor,
        )
        stages = exact.decode(model) if model else None
    if stages:
        return Found(_follow(problem, stages, dtype), ran, True)
    return Found(weak.steps(problem, path, dtype), ran, best < first)


def _follow(problem: Problem, stages: list[Stacks], dtype: DType) -> Steps:
    route = Route(problem.src, dtype, problem.padded)
    for move in moves_along(stages):
        route = route.move(move)
    return route.finish(problem.dst)


def _rounds(problem: Problem, cost: Fraction, *, permute: bool) -> int:
    """The most all-to-alls in a plan cheaper than `cost`, as far as the encodings go."""
    return min(_rounds_needed(problem, cost, permute=permute), _MOST_ROUNDS)


def _rounds_needed(problem: Problem, cost: Fraction, *, permute: bool) -> int:
    """Each all-to-all receives half a tile at least, and the gather saves one tile at most."""
    excess = (cost - Fraction(1, math.prod(parts(problem.dst.dims)))) * problem.most_tiles
    return max(math.ceil(2 * (excess + 1 - permute)) - 1, 0 if permute else 1)


def refute_cheaper(plan: Plan) -> bool:
    """Whether Z3 proves that no normal-form plan has less traffic. It trusts neither floor."""
    problem = Problem.of(plan.src, plan.dst)
    if not (problem and problem.segments and plan.src.even and plan.dst.even):
        return False
    cost = Fraction(8 * plan.traffic_bytes, math.prod(plan.src.shape) * dtypes.bits(plan.dtype))
    with_one, without = (_rounds_needed(problem, cost, permute=p) for p in (True, False))
    if without > _MOST_ROUNDS:
        return False
    encodings = WithPermute(problem, with_one), WithoutPermute(problem, problem.segments, without)
    return all(solver.refutes(encoding.formula(), cost) for encoding in encodings)
