"""The index maps of steps: who talks to whom, and where a piece is read and written.

Every back end derives its groups, pairs and messages from these maps. They take integers, arrays
or solver terms, so `redist.verify` proves the very maps that run.

In a collective, each member sends each other member one piece of `piece_shape`, clipped to the
tiles where those are uneven.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from redist.typesys import factors as digits
from redist.typesys.factors import Factors, Number
from redist.typesys.layout import Layout, Shape
from redist.typesys.mesh import Ints

if TYPE_CHECKING:
    from redist.typesys.steps import Step


def member(step: Step, position: Number, place: Number) -> Number:
    """The position of the member at `place` in the group of the device at `position`."""
    others = _others(step)
    return digits.position([(others, digits.value(others, position)), (step.factors, place)])


def groups(step: Step) -> Ints:
    """The positions in each group of a collective, one row a group."""
    everyone = np.arange(step.before.mesh.size)
    first = everyone[digits.value(step.factors, everyone) == 0]
    return np.reshape(member(step, first[:, None], np.arange(step.group_size)), (len(first), -1))


def _others(step: Step) -> Factors:
    return digits.complement(step.factors, step.before.mesh.size) or ()


def piece_shape(step: Step) -> Shape:
    return tuple(map(min, step.before.tile_shape, step.after.tile_shape))


def read_offset(step: Step, receiver: Number) -> list[Number]:
    """Where, in any sender's tile, the piece for the device at position `receiver` starts."""
    return _offset(step.gained, step.after, receiver)


def write_offset(step: Step, sender: Number) -> list[Number]:
    """Where, in any receiver's tile, the piece from the device at position `sender` lands."""
    return _offset(step.lost, step.before, sender)


def _offset(moved: Sequence[Factors], fine: Layout, position: Number) -> list[Number]:
    return [digits.value(f, position) * n for f, n in zip(moved, fine.tile_shape, strict=True)]


def holder(step: Step, receiver: Number, tiles: Sequence[Number], replica: Number) -> Number:
    """The position in `before` of one replica of a tile, with the same addend as `receiver`."""
    before = step.before
    addend = (before.sums, digits.value(before.sums, receiver))
    return digits.position([*zip(before.dims, tiles, strict=True), addend, (before.free, replica)])


def permute_source(step: Step, receiver: Number) -> Number:
    """The position in `before` whose tile goes to position `receiver` of `after`.

    Digits that hold replicas on both sides keep their value, so no tile crosses their links. The
    other replica digits of one side become those of the other, which makes the map a bijection.
    """
    before, after = step.before, step.after
    old, new = digits.refine(before.free, after.free), digits.refine(after.free, before.free)
    shared = tuple(f for f in old if f in new) + before.sums
    readings = [
        *zip(before.dims, after.dims, strict=True),
        (shared, shared),
        (tuple(f for f in old if f not in new), tuple(f for f in new if f not in old)),
    ]
    sender = digits.position((there, digits.value(here, receiver)) for there, here in readings)
    return sender + receiver * 0


def pairs(step: Step) -> tuple[Ints, Ints]:
    """The ids of a permute's senders and receivers, in the order of `after`'s positions."""
    senders = permute_source(step, np.arange(step.after.mesh.size))
    return step.before.mesh.ids[senders], step.after.mesh.ids


def locate(layout: Layout, index: Sequence[Number]) -> tuple[list[Number], list[Number]]:
    """For each dimension, the tile that holds a global index, and the index within that tile."""
    tiles = [cut.tile(i) for cut, i in zip(layout.cuts, index, strict=True)]
    return tiles, [i - cut.start(t) for cut, i, t in zip(layout.cuts, index, tiles, strict=True)]
