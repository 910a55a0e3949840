"""The claims about one step: if the tiles are as `before` means, they end as `after` means.

The index maps come from `indexing`, as the back ends' do. No typing rule is consulted.
"""

import math

from redist._verify import lookups, meaning
from redist._verify.prover import Example, Prover, Slot, equal, inside, minus, plus
from redist._verify.terms import Claim, Term, every, known
from redist.typesys import Layout, Step, indexing, subaxes
from redist.typesys.steps import POINT_TO_POINT, SUMMING


def prove_step(prover: Prover, step: Step, subject: str) -> None:
    prover.begin(subject)
    before, after = map(lookups.symbolic, (step.before, step.after))
    step = lookups.changed(step, before=before, after=after)
    if step.kind not in POINT_TO_POINT and before.mesh.order != after.mesh.order:
        prover.refute(f"a collective cannot lead from {before.mesh} to {after.mesh}")
    if step.kind == "unreduce":
        _unreduce(Slot(prover, before), step)
        return
    slot = Slot(prover, step.after)
    old, new = meaning.addends(before), meaning.addends(after)
    summed = step.group_size if step.kind in SUMMING else 1
    slot.prove(
        known(old == new * summed),
        lambda at: f"gets {summed} of the {old} addends, but {after} has {new} in all",
    )
    if step.kind == "exchange":
        _exchange(slot, step)
        return
    place = prover.algebra.variable(1 if step.kind == "slice" else step.group_size)
    sender = indexing.sender(step, slot.position, place)
    _messages(slot, step, sender, place)
    if step.kind in SUMMING:
        _sums(slot, step, sender, place)
    else:
        slot.prove_addend(step.before, sender)
    if step.kind == "permute":
        _pairs(slot, step, sender)
    elif step.kind != "slice":
        _groups(slot, step, place)


def _message(step: Step, sender: Term, receiver: Term) -> list[list[Term]]:
    """Where it is read, where it is written, and its extent."""
    offsets = indexing.read_offset(step, receiver), indexing.write_offset(step, sender)
    extent = indexing.message_extent(step, sender, receiver)
    return [list(map(receiver.algebra.term, each)) for each in (*offsets, extent)]


def _messages(slot: Slot, step: Step, sender: Term, place: Term) -> None:
    """Each message brings the right elements, and they fill the tile in their group's order."""
    read, write, extent = _message(step, sender, slot.position)
    within = minus(slot.index, write)
    slot.prove_copy(inside(within, extent), step.before, sender, plus(read, within))

    last = [end - 1 for end in plus(write, extent)]
    fits = inside(write, slot.holding.length) & inside(last, slot.holding.length)
    slot.prover.prove(
        every(n > 0 for n in extent).implies(fits),
        lambda at: f"{slot.device(at)} is sent indices {at(write)} to {at(last)}, outside its tile",
    )
    for turn, i, n in zip(_turns(slot, step, place), within, extent, strict=True):
        slot.prove(
            turn.implies(i.below(n)) & i.below(n).implies(turn),
            lambda at: f"is not written just once, in order, by member {at(place)} of its group",
        )


def _turns(slot: Slot, step: Step, place: Term) -> list[Claim]:
    """For each dimension, whether the slot lies in the stretch of the member at `place`.

    Old tiles that join are laid side by side, in row-major order. Addends all fill the whole tile.
    """
    partitions = zip(step.before.partitions, step.after.partitions, strict=True)
    counts = [max(old.parts // new.parts, 1) for old, new in partitions]
    members = 1 if step.kind in SUMMING else place.high + 1
    slot.prove(
        known(math.prod(counts) == members),
        lambda at: f"is in a tile made of {math.prod(counts)} messages, but {members} arrive",
    )
    turns = []
    for d, (count, length) in enumerate(zip(counts, meaning.largest(step.before), strict=True)):
        number, cut = place // math.prod(counts[d + 1 :]) % count, step.before.partitions[d]
        if count == cut.parts > 1 and cut.style != "fixed":  # unpadded, they make up the dimension
            start, stop = meaning.edge(cut, number), meaning.edge(cut, number + 1)
            turns.append((start <= slot.index[d]) & (slot.index[d] < stop))
        else:
            slot.prove(slot.index[d] < count * length, lambda at: "lies beyond the last message")
            turns.append((slot.index[d] - number * length).below(length))
    return turns


def _sums(slot: Slot, step: Step, sender: Term, place: Term) -> None:
    """The members hold different addends, all of which go into this new addend and no other.

    As the counts agree, each old addend is then added exactly once.
    """
    slot.prove_addend(step.after, sender)
    addend = meaning.holding(step.before, sender).addend
    anyone = slot.prover.algebra.variable(step.before.mesh.size)
    old, new = (meaning.holding(layout, anyone).addend for layout in (step.before, step.after))
    # One device, picked by an addend alone, tells its place in a group and its new addend. That is
    # far easier for Z3 than to compare two devices.
    teller, any_teller = (subaxes.position([(step.before.sums, n)]) + 0 * n for n in (addend, old))
    its_place = subaxes.coordinate(step.subaxes, teller)
    slot.prove(
        its_place == place,
        lambda at: (
            f"gets addend {at(addend)} from member {at(place)} of its group, but that is the "
            f"addend of member {at(its_place)}"
        ),
    )
    slot.prover.prove(
        meaning.holding(step.after, any_teller).addend == new,
        lambda at: f"addend {at(old)} goes into the new addend {at(new)} and into another",
    )


def _groups(slot: Slot, step: Step, place: Term) -> None:
    """The groups partition the devices, and all members agree on their order."""
    me, size = slot.position, step.group_size
    member, other_place = indexing.member(step, me, place), slot.prover.algebra.variable(size)
    for claim in (
        indexing.member(step, me, subaxes.coordinate(step.subaxes, me)) == me,
        subaxes.coordinate(step.subaxes, member) == place,
        indexing.member(step, member, other_place) == indexing.member(step, me, other_place),
    ):
        slot.prover.prove(
            claim,
            lambda at: (
                f"{slot.device(at)} and member {at(place)} of its group disagree on who is in it"
            ),
        )


def _pairs(slot: Slot, step: Step, sender: Term) -> None:
    """No device sends twice, as the opposite permute leads from each sender to its receiver."""
    back = indexing.sender(lookups.changed(step, before=step.after, after=step.before), sender, 0)
    slot.prover.prove(
        back == slot.position,
        lambda at: (
            f"{slot.device(at)} receives from device {step.before.mesh.order[at(sender)]}, which "
            f"is the sender of position {at(back)}"
        ),
    )


def _exchange(slot: Slot, step: Step) -> None:
    """Both tilings are made from the right boxes, some old tile has each element, and every replica
    that may send a tile holds it."""
    before, variable = step.before, slot.prover.algebra.variable
    for layout in (before, step.after):
        _boxes(slot.prover, layout, variable(layout.mesh.size))
    for cut, index in zip(before.partitions, slot.element, strict=True):
        covered = (index >= meaning.edge(cut, 0)) & (index < meaning.edge(cut, cut.parts))
        slot.prove(covered, lambda at: f"has element {at(slot.element)}, which {before} lacks")
    tile = [variable(cut.parts) for cut in before.partitions]
    addend = before.sums, subaxes.coordinate(before.sums, slot.position)
    replica = variable(subaxes.size(before.free))
    readings = [*zip(before.dims, tile, strict=True), addend, (before.free, replica)]
    sender = subaxes.position(readings) + 0 * replica
    slot.prover.prove(
        sender.below(before.mesh.size) & equal(meaning.holding(before, sender).tile, tile),
        lambda at: f"position {at(sender)} of {before} does not hold tile {at(tile)}",
    )
    slot.prove_addend(before, sender)


def _boxes(prover: Prover, layout: Layout, position: Term) -> None:
    held, box = meaning.holding(layout, position), layout.box(position)
    for (start, stop), first, length in zip(box, held.start, held.length, strict=True):
        prover.prove(
            (start == first) & (stop == first + length),
            lambda at: f"position {at(position)} of {layout} is given another box than it holds",
        )


def _unreduce(slot: Slot, step: Step) -> None:
    """Each old addend is the sum of new ones, on which replicas agree.

    A device's new tile is its old one where its message lands, and zero elsewhere. So it is enough
    to know which devices keep their tiles, since tiles with different numbers share no element.
    """
    _lands(slot, step)
    me, prover = slot.position, slot.prover
    other = prover.algebra.variable(step.before.mesh.size)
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
    me = slot.position
    read, write, extent = _message(step, me, me)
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
