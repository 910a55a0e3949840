"""The claims about an unreduce: each old addend is the sum of new ones, on which replicas agree.

A device's new tile is its old one where its message lands, and zero elsewhere. So it is enough to
know which devices keep their tiles, since tiles with different numbers have no element in common.
"""

from redist._verify import meaning
from redist._verify.prover import Example, Prover, Slot, equal, inside, plus
from redist._verify.terms import Claim, Term, every
from redist.typesys import Layout, Step, indexing, subaxes


def prove_unreduce(prover: Prover, step: Step) -> None:
    slot = Slot(prover, step.before)
    _lands(slot, step)
    me, other = slot.position, prover.algebra.variable(step.before.mesh.size)
    old, new = (_alike(layout, me, other) for layout in (step.before, step.after))
    mine, theirs = (indexing.replica(step, position) for position in (me, other))

    def both(at: Example) -> str:
        return f"{slot.device(at)} and device {step.before.mesh.order[at(other)]}"

    prover.prove(
        new.implies(old & (mine == theirs)),
        lambda at: f"{both(at)} are replicas in {step.after}, but do not keep the same",
    )
    prover.prove(
        (old & (mine == 0) & (theirs == 0)).implies(new),
        lambda at: f"{both(at)} both keep one tile, which the sum then has twice",
    )
    rest = subaxes.complement(step.emptied, step.before.mesh.size) or ()
    first = subaxes.position([(rest, subaxes.coordinate(rest, me))]) + 0 * me
    prover.prove(
        first.below(step.before.mesh.size)
        & _alike(step.before, me, first)
        & (indexing.replica(step, first) == 0),
        lambda at: f"no replica keeps the tile of {slot.device(at)}",
    )


def _lands(slot: Slot, step: Step) -> None:
    """A device's message is its whole old tile, and puts each element in its place in the new."""
    me, term = slot.position, slot.prover.algebra.term
    read = [*map(term, indexing.read_offset(step, me))]
    write = [*map(term, indexing.write_offset(step, me))]
    extent = [*map(term, indexing.message_extent(step, me, me))]
    new, index = meaning.holding(step.after, me), plus(write, slot.index)
    slot.prover.prove(
        every(start == 0 for start in read)
        & every(n <= length for n, length in zip(extent, slot.holding.length, strict=True))
        & (indexing.sender(step, me, 0) == me),
        lambda at: f"{slot.device(at)} keeps other elements than those of its tile",
    )
    slot.prove(inside(slot.index, extent), lambda at: "has an element that is lost")
    slot.prove(
        inside(index, new.length) & equal(plus(new.start, index), slot.element),
        lambda at: f"has element {at(slot.element)}, which is not at {at(index)} of its new tile",
    )


def _alike(layout: Layout, a: Term, b: Term) -> Claim:
    """Whether two devices hold the same tile of the same addend."""
    here, there = meaning.holding(layout, a), meaning.holding(layout, b)
    return equal([*here.tile, here.addend], [*there.tile, there.addend])
