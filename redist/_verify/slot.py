"""Any index of any device's tile: what all claims are about, and what a counterexample names."""

from collections.abc import Callable, Sequence

from redist._verify import meaning
from redist._verify.prover import Example, Prover
from redist._verify.terms import Claim, Term, every
from redist.typesys import Layout


class Slot:
    """The `index` of the tile at `position` in `layout`, where `element` of the array belongs.

    The index ranges over the largest tile. `exists` says that this device's tile reaches it.
    """

    def __init__(self, prover: Prover, layout: Layout, position: Term | None = None) -> None:
        self.prover, self.layout, variable = prover, layout, prover.algebra.variable
        self.position = variable(layout.mesh.size) if position is None else position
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
