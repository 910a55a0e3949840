"""What goes beyond plain copies: addends, zeros, and a halo's faces in long runs. No MPI here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from redist.backends.host import strided
from redist.backends.host.strided import StridedBoxes
from redist.backends.mpi.messages import Message, Messages, RankStep, shape_on
from redist.typesys import memory
from redist.typesys.custom.layout import halo_of, has_owners, without_halo
from redist.typesys.layout import Shape
from redist.typesys.limits import ELEMENTS
from redist.typesys.strided import StridedBox, StridedSlice

OWN = -1  # the peer of what a rank adds from its own tile
_MANY_ROWS = 32  # MPI copies one run once, and rows twice. Fewer do not repay saving their blanks
WIDENING = 8  # a face grows by no more than one part in so many


class Extras(NamedTuple):
    """What a rank does besides copying its `Messages`.

    Attributes:
        sends, receives: addends. They are added in the order of `receives`, after the copies.
        own: the source's boxes for the addend from `OWN`.
        zeros: the target's boxes that are cleared at the start, and those that are at the end.
        blanks: the target's boxes that a message overwrites, and that are then restored.
        nbytes, piece: for each field, what passes through the inbox, and the most at a time.
    """

    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()
    own: StridedBoxes = ()
    zeros: tuple[StridedBoxes, StridedBoxes] = (), ()
    blanks: StridedBoxes = ()
    nbytes: int = 0
    piece: int = 0

    @property
    def inbox(self) -> int:
        """Its bytes for each field, in whole cache lines."""
        return -(-min(self.nbytes, self.piece) // 64) * 64


def addends(part: RankStep, room: int) -> Extras:
    """Those of a step that adds, for an inbox of `room` bytes, which all ranks give alike."""
    step, rank, size = part.step, part.rank, part.step.dtype.itemsize
    piece = max(room // size, memory.least_piece(step) // 2, 1)
    sends, receives, (own, place) = part.listed(part.adding)

    def wide(message: Message, *, drops: bool) -> Message:
        """A message that is cut into pieces must have the same boxes at both ends."""
        boxes = tuple(_widened(part, box, drops=drops) for box in message.boxes)
        return message._replace(boxes=boxes) if strided.size(boxes) <= piece else message

    sends, receives = [wide(m, drops=False) for m in sends], [wide(m, drops=True) for m in receives]
    by_peer = {message.peer: message for message in receives} | {rank: Message(0, OWN, place)}
    order = dict.fromkeys(part.adding.sender[part.adding.receiver == rank].tolist())
    nbytes = sum(strided.size(message.boxes) for message in receives) * size
    receives = [by_peer[peer] for peer in order]
    return Extras(sends, receives, own, zeros(part), (), nbytes, piece * size)


def zeros(part: RankStep) -> tuple[StridedBoxes, StridedBoxes]:
    """The target's boxes that a step clears at its start, and those that it clears at its end."""
    step, shape = part.step, shape_on(part.step.after, part.rank)
    everything = strided.of_box((slice(None),))
    if step.kind == "unreduce" and (any(step.lost) or not part.messages.kept[1]):
        return everything, ()
    if step.kind != "exchange_add" or shape is None:
        return (), ()
    if not has_owners(step.before):
        return everything, ()
    if not (halo := halo_of(step.after)):
        return (), ()
    [inside], [whole] = map(strided.of_box, (halo.inside(part.rank), tuple(map(slice, shape))))
    return (), part.oriented([*_frame(inside, whole)])


def widened(part: RankStep) -> tuple[Messages, Extras]:
    """The messages of an update of a halo, in which faces go with the blanks around them."""
    sends, receives, kept = part.messages
    sent, received = [
        [m._replace(boxes=tuple(_widened(part, box) for box in m.boxes)) for m in side]
        for side in (sends, receives)
    ]
    boxes = (box for message in receives for box in message.boxes)
    blanks = tuple(side for box in boxes for side in _frame(box, _widened(part, box)))
    nbytes = strided.size(blanks) * part.step.dtype.itemsize
    return Messages(sent, received, kept), Extras(blanks=blanks, nbytes=nbytes, piece=nbytes)


def _widened(part: RankStep, box: StridedBox, *, drops: bool = False) -> StridedBox:
    """A face with its blanks: ghost cells past the edges of last dimensions that no tile cuts.

    A receiver that `drops` them has them outside its tile, where no view reaches.
    """
    halo, wide = halo_of(part.step.before), list(box)
    if not halo or without_halo(part.step.before) != without_halo(part.step.after):
        return box
    dims = zip(halo.inner.held.dims, halo.shape, halo.widths, halo.periodic, halo.clip, strict=True)
    for d, (dim, size, (before, after), *flags) in reversed([*enumerate([*dims][part.dims])]):
        if len(dim.lengths) > 1 or dim.lengths[0] != size or any(flags):
            break
        starts = (ELEMENTS, ELEMENTS) if drops else (0, before + size)
        cuts = StridedSlice(starts[0], before), *box[d], StridedSlice(starts[1], after)
        wide[d] = tuple(cut for cut in cuts if cut.length)
    size, more = strided.size([box]), strided.size([tuple(wide)]) - strided.size([box])
    many = size >= _MANY_ROWS * strided.size([box[-1:]])
    return tuple(wide) if many and more * WIDENING <= size else box


def _frame(inner: StridedBox, outer: StridedBox) -> Iterator[StridedBox]:
    """What `outer` has around `inner`. Where they differ, each is one run."""
    for d, (cuts, around) in enumerate(zip(inner, outer, strict=True)):
        if cuts != around:
            for start, stop in (around[0].start, cuts[0].start), (cuts[0].stop, around[-1].stop):
                side = *inner[:d], (StridedSlice(start, stop - start),), *outer[d + 1 :]
                yield from [strided.coalesced(side)] * (start < stop)


def wrapped(messages: Messages, shape: Shape) -> Messages:
    """Those of a halo in place, for a rank that first copies what it keeps, in their order.

    It wraps one dimension after another, so that faces take their corners along. Where that fills
    a dimension, its ghost cells are just what its peers need for theirs, so those go in long runs.
    """
    sends, receives, (olds, news) = messages
    if len(olds) != 1 or any(cut.runs > 1 for cuts in (*olds[0], *news[0]) for cut in cuts):
        return messages
    pairs = [[*zip(*cuts, strict=True)] for cuts in zip(olds[0], news[0], strict=True)]
    inside = [tuple(old for old, new in dim if old == new) for dim in pairs]
    done = strided.coalesced(tuple(tuple(sorted(cuts)) for cuts in news[0]))
    whole = strided.of_box(tuple(map(slice, shape)))[0]
    sweep = [(d, pair) for d, dim in enumerate(pairs) for pair in dim if pair[0] != pair[1]]
    old, new = (tuple((*done[:d], (p[k],), *inside[d + 1 :]) for d, p in sweep) for k in (0, 1))

    def longer(box: StridedBox) -> StridedBox:
        dims = zip(box, olds[0], done, whole, strict=True)
        return tuple(full if (cuts, got) == (own, full) else cuts for cuts, own, got, full in dims)

    sends = [m._replace(boxes=tuple(map(longer, m.boxes))) for m in sends]
    return Messages(sends, receives, (old, new))
