"""Z3. A claim is proved when its negation is unsatisfiable; anything else raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import z3

from redist._verify.terms import Algebra, Claim, Term, every
from redist.typesys import RedistError

BUDGET = 20_000_000  # for each claim, in Z3's own count of its work, which no clock affects

Example = Callable[[Any], Any]  # the value of a term, or of a list of them, in a counterexample


class Refuted(RedistError):
    """The plan is wrong, and the message has a counterexample."""


class Undecided(RedistError):
    """The plan was neither proved nor refuted."""


class Prover:
    """One call's solver. With a context of its own, it shares nothing with other threads."""

    def __init__(self) -> None:
        self.proved, self._context = 0, z3.Context()

    def begin(self, subject: str) -> Algebra:
        """Start on another part of the plan, with fresh variables."""
        self._solver = z3.SimpleSolver(ctx=self._context)
        self._solver.set(rlimit=BUDGET, ctrl_c=False)
        self._subject, self.algebra = subject, Algebra()
        return self.algebra

    def prove(self, claim: Claim, otherwise: Callable[[Example], str]) -> None:
        """Prove `claim` for all values of the variables, or raise what `otherwise` says."""
        if (values := self._search(claim)) is not None:
            self.refute(otherwise(lambda term: _evaluate(term, values)))

    def holds(self, claim: Claim) -> bool:
        return self._search(claim) is None

    def refute(self, reason: str) -> NoReturn:
        raise Refuted(f"{self._subject} is wrong: {reason}")

    def _search(self, claim: Claim) -> dict[str, int] | None:
        """The atoms' values in a counterexample. One that lacks a detail does not count."""
        details = self.algebra.details
        self._catch_up()
        while (values := self._check(claim)) is not None and details:
            for _ in range(len(details)):
                details.pop(0)()
            self._catch_up()
        self.proved += values is None
        return values

    def _catch_up(self) -> None:
        """Tell Z3 of the new atoms, and have it prove the lemmas that they came with."""
        facts, lemmas = self.algebra.facts, self.algebra.lemmas
        self._solver.from_string("\n".join(facts))
        facts.clear()
        if lemmas:
            hints = every(dict.fromkeys(lemmas))
            lemmas.clear()
            if not self.holds(hints):
                self.refute("its index maps leave the range of a table or of a digit")
            self._solver.from_string(f"(assert {hints.text})")

    def _check(self, claim: Claim) -> dict[str, int] | None:
        solver, values = self._solver, None
        solver.push()
        solver.from_string(f"(assert (not {claim.text}))")
        answer = solver.check()
        if answer == z3.unknown:
            raise Undecided(
                f"Z3 answered unknown for {self._subject}, within a budget of {BUDGET:,}; the plan "
                "is neither proved nor refuted"
            )
        if answer == z3.sat:
            model = solver.model()
            values = {name.name(): model[name].as_long() for name in model.decls()}
        solver.pop()
        return values


def _evaluate(term: Any, values: dict[str, int]) -> Any:
    if isinstance(term, list | tuple):
        return [_evaluate(entry, values) for entry in term]
    return term.evaluate(values) if isinstance(term, Term) else int(term)
