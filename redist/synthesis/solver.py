"""Z3. No term of it leaves this module, and the typing rules check whatever it finds."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from redist.synthesis.encoding import Model, cheaper_than

# Z3's own count of its work. A limit by the clock would let the processes of one job disagree.
SEARCH_BUDGET = 1_500_000
PROOF_BUDGET = 2_000_000


def minimise(
    formula: Iterable[str], cost: Callable[[Model], Fraction], *, below: Fraction, bound: Fraction
) -> Model | None:
    """The cheapest model under `below` that the budget finds. None is sought under `bound`."""
    import z3

    solver, best, spent = _solver(formula), None, 0
    while below > bound and spent < SEARCH_BUDGET:
        solver.set(rlimit=SEARCH_BUDGET - spent)
        solver.from_string(cheaper_than(below))
        if solver.check() != z3.sat:
            break
        model = solver.model()
        values = ((name.name(), model[name]) for name in model.decls())
        best = {
            name: value.as_long()
            for name, value in values
            if z3.is_bv_value(value) or z3.is_int_value(value)
        }
        below, spent = cost(best), solver.statistics().get_key_value("rlimit count")
    return best


def refutes(formula: Iterable[str], cost: Fraction) -> bool:
    """Whether no model is cheaper than `cost`. Out of budget, that is not known."""
    import z3

    solver = _solver([*formula, cheaper_than(cost)])
    solver.set(rlimit=PROOF_BUDGET)
    return bool(solver.check() == z3.unsat)


def _solver(formula: Iterable[str]) -> Any:
    import z3

    # A context of its own makes the answer independent of earlier calls and of other threads.
    solver = z3.SimpleSolver(ctx=z3.Context())
    solver.set(ctrl_c=False)  # else an interrupt would read as "unknown", in one process only
    solver.from_string("\n".join(formula))
    return solver
