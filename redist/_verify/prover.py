"""Putting claims to Z3. One is proved when its negation is unsatisfiable; anything else raises."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import z3

from redist._verify import meaning
from redist._verify.terms import Algebra, Claim, Term, every
from redist.typesys import Layout, RedistError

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


class Slot:
    """The `index` of the tile at `position` in `layout`, where `element` of the array belongs.

    The index ranges over the largest tile. `exists` says that this device's tile reaches it.
    """

    def __init__(self, prover: Prover, layout: Layout) -> None:
        self.prover, self.layout, variable = prover, layout, prover.algebra.variable
        self.position = variable(layout.mesh.size)
        self.index = [variable(length) for length in meaning.largest(layout)]
        self.holding = meaning.holding(layout, self.position)
        self.element = plus(self.holding.start, self.index)
        self.exists = inside(self.index, self.holding.length)

    def prove(self, claim: Claim, otherwise: Callable[[Example], str]) -> None:
        """Prove `claim` wherever the slot exists."""
        self.prover.prove(
            self.exists.implies(claim),
            lambda at: f"{self.device(at)}, at index {at(self.index)} of its tile, {otherwise(at)}",
        )

    def prove_copy(self, when: Claim, layout: Layout, sender: Term, source: list[Term]) -> None:
        """Prove that index `source` of the tile at `sender` is this slot's element."""
        held = meaning.holding(layout, sender)
        found = plus(held.start, source)

        def origin(at: Example) -> str:
            return f"index {at(source)} of device {layout.mesh.order[at(sender)]}"

        self.prove(
            sender.below(layout.mesh.size),
            lambda at: f"takes its value from position {at(sender)}, outside the mesh",
        )
        for index, length, got, wanted in zip(
            source, held.length, found, self.element, strict=True
        ):
            self.prove(
                when.implies(index.below(length)),
                lambda at: f"gets {origin(at)}, whose tile has shape {tuple(at(held.length))}",
            )
            self.prove(
                when.implies(got == wanted),
                lambda at: (
                    f"gets element {at(found)} from {origin(at)}, but {self.layout} has element "
                    f"{at(self.element)} there"
                ),
            )

    def prove_addend(self, layout: Layout, sender: Term) -> None:
        """Prove that the device at `sender` in `layout` has the addend that belongs here."""
        got, wanted = meaning.holding(layout, sender).addend, self.holding.addend
        self.prove(
            got == wanted,
            lambda at: (
                f"gets a part of addend {at(got)} from device {layout.mesh.order[at(sender)]}, but "
                f"{self.layout} has addend {at(wanted)} there"
            ),
        )

    def device(self, at: Example) -> str:
        return f"device {self.layout.mesh.order[at(self.position)]}"


def plus(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    return [x + y for x, y in zip(a, b, strict=True)]


def minus(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    return [x - y for x, y in zip(a, b, strict=True)]


def inside(index: Sequence[Term], shape: Sequence[Term]) -> Claim:
    return every(i.below(n) for i, n in zip(index, shape, strict=True))


def equal(a: Sequence[Term], b: Sequence[Term]) -> Claim:
    return every(x == y for x, y in zip(a, b, strict=True))
