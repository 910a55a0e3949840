"""A rank's messages, bound to the arrays of a call.

A message is its fields one after another, each in row-major order. Its two ends choose alone how to
hand that to MPI: as the bytes lie, packed into scratch memory, or by a derived datatype.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, groupby, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from redist.backends.host import copy, strided
from redist.backends.host.copy import Array, Pair
from redist.backends.host.strided import StridedBoxes
from redist.backends.mpi.agreement import Wait
from redist.backends.mpi.comm import Work
from redist.backends.mpi.halos import OWN, Extras, wrapped
from redist.backends.mpi.handles import Handles
from redist.backends.mpi.messages import Messages
from redist.backends.mpi.methods import datatypes
from redist.backends.mpi.tiles import Strided, address

MAX_MESSAGE_BYTES = 2**30  # so that every count and size fits an int, as MPI-3 needs
MOST_BOXES = 256  # NumPy copies one box a call. Past so many, a datatype does it better
_MOST_SEGMENTS = 12  # of a box, whose views are kept
_COPY_BYTES, _FEW_COPIES = 1280, 24  # the kept views of a copy; so many are kept under any budget
_APART_BYTES = 2**16 if datatypes.OPEN_MPI else 2**12  # such a box repays a message of its own
_SMALL_SUM, _CALL_ELEMENTS = 2048, 700  # so many are added by index in the time of a call
# After those of `pipeline`. Each part of a message has its own, as Startall keeps no order.
_TAGS = range(5, 2**15)
# NumPy packs more quickly than MPI's datatypes do, if a message has runs shorter than these bytes,
# and so many of them; or so many where a run has 8 bytes at most.
_PACKED_RUN_BYTES, _LEAST_RUNS, _LEAST_WORDS = (
    (64, 64, 4096) if datatypes.OPEN_MPI else (2**14, 1, 1)
)
_ZERO: Any = 0
_START_ALL, _MEMORY = MPI.Prequest.Startall, MPI.buffer.fromaddress


class _Wave(NamedTuple):
    """What a binding does, in this order. Only addends that overflow the inbox take several."""

    packs: list[Any]
    started: list[Any]
    keeps: list[Any]
    awaited: list[Any]
    unpacks: list[Any]
    sums: list[Any]
    zeros: list[Any]

    @classmethod
    def empty(cls) -> _Wave:
        return cls._make([] for _ in cls._fields)


class Binding:
    """A rank's messages between particular arrays: persistent requests, and ready-made views.

    It knows the arrays by their addresses alone, and does not keep them alive.
    """

    __slots__ = ("_add", "_waves", "live")

    def __init__(self, waves: list[_Wave]) -> None:
        self._waves, self._add, self.live = list(map(tuple, waves)), copy.quietly(_add), True

    def run(self, wait: Wait) -> None:
        """All of `work`, without the cost of a generator."""
        for packs, started, keeps, awaited, unpacks, sums, zeros in self._waves:
            for source, target in packs:
                target[...] = source
            _START_ALL(started)
            for source, target in keeps:
                target[...] = source
            wait(awaited)
            for source, target in unpacks:
                target[...] = source
            if sums:
                self._add(sums)
            for source, target in zeros:
                target[...] = source

    def work(self) -> Work:
        for packs, started, keeps, awaited, unpacks, sums, zeros in self._waves:
            copy.assign(packs)
            _START_ALL(started)
            copy.assign(keeps)
            yield awaited
            copy.assign(unpacks)
            self._add(sums)
            copy.assign(zeros)

    def free(self) -> None:
        self.live = False
        for _, started, *_ in self._waves:
            while started:
                started.pop().free()


def _add(sums: Iterable[tuple[Array, Any]]) -> None:
    for addend, total in sums:
        if type(total) is np.ndarray:
            np.add(total, addend, total, order="C")
        else:
            total.add(addend)


class _Field(NamedTuple):
    """One end of a message or a copy, as it lies in the call's array of this number."""

    number: int
    tile: Array  # that array, or a part of it
    boxes: StridedBoxes

    @classmethod
    def whole(cls, number: int, box: Array) -> _Field:
        return cls(number, box, strided.of_box(tuple(map(slice, box.shape))))

    @property
    def nbytes(self) -> int:
        return strided.size(self.boxes) * self.tile.itemsize

    def views(self) -> Iterator[Array]:
        return strided.views(self.tile, self.boxes)


@dataclass(slots=True)
class _Lazy:
    """The target of copies or sums whose views are made only as they run, to take no memory."""

    place: Any
    old: StridedBoxes
    new: StridedBoxes

    def at(self, starts: Sequence[int]) -> Any:
        return _Lazy(self.place.at(starts), self.old, self.new)

    def __setitem__(self, everything: object, source: Array) -> None:
        sides = strided.views(source, self.old), strided.views(self.place, self.new)
        for pair in zip(*sides, strict=True):
            copy.copy(*pair)

    def add(self, source: Array) -> None:
        sides = strided.views(source, self.old), strided.views(self.place, self.new)
        for pair in zip(*sides, strict=True):
            _add(copy.addable(*pair))


class _Indexed(NamedTuple):
    """The target of many small sums, which one call takes in their order."""

    place: Any
    old: Array
    new: Array

    def at(self, starts: Sequence[int]) -> Any:
        return self._replace(place=self.place.at(starts))

    def add(self, source: Array) -> None:
        np.add.at(self.place, self.new, source.take(self.old))


_Copy = tuple[Strided, Strided | _Lazy | _Indexed]
_Cut = Callable[[Array, Array], Iterator[Pair]]
_Place = tuple[int, Array, MPI.Datatype]


class _Posting(NamedTuple):
    """A message, as a count of what lies at some places: an array's number, an offset, a type."""

    incoming: bool
    peer: int
    tag: int
    count_: int
    places: list[tuple[int, int, MPI.Datatype]]


class Recipe:
    """How to bind any arrays with the shapes and strides of these: the sources, as many targets,
    and last the scratch memory. Offsets count from an array's first element. Views may take
    `spare` bytes for each field."""

    def __init__(
        self, messages: Messages, extras: Extras, spare: int, arrays: Sequence[Array]
    ) -> None:
        self._handles, count = Handles(), len(arrays) // 2
        self._starts, self._waves = list(map(address, arrays)), [wave := _Wave.empty()]
        self._tags: dict[tuple[bool, int], Iterator[int]] = defaultdict(partial(cycle, _TAGS))
        self._copies_left = _FEW_COPIES + count * spare // _COPY_BYTES
        inbox, self._scratch = np.split(arrays[-1], [count * min(extras.nbytes, extras.piece)])
        sources, targets = list(enumerate(arrays[:count])), list(enumerate(arrays[count:-1], count))

        in_place = all(map(copy.coincide, arrays[:count], arrays[count:]))
        # A message past the limit is cut box by box, so its two ends must have the same boxes.
        sizes = (count * strided.size(m.boxes) * arrays[0].itemsize for m in messages.sends)
        wraps = in_place and all(nbytes <= MAX_MESSAGE_BYTES for nbytes in sizes)
        sends, _, (old, new) = wrapped(messages, arrays[0].shape) if wraps else messages
        first = wave.keeps if sends == messages.sends else wave.packs
        for source, target in zip(sources, targets, strict=True):
            first += self._by_box(_Field(*source, old), _Field(*target, new))
        piece = min(count * extras.piece, MAX_MESSAGE_BYTES)
        for side, tiles, most in (
            (messages.receives, targets, MAX_MESSAGE_BYTES),
            (sends, sources, MAX_MESSAGE_BYTES),
            (extras.sends, sources, piece),
        ):
            for _, peer, boxes in side:
                for fields in _parts(tiles, boxes, most):
                    self._post(tiles is targets, peer, *self._placed(tiles is targets, fields))

        # Addends arrive in the inbox. When that is full, the next ones wait for another wave.
        self._scratch = inbox
        for there, saved in self._packed([_Field(*tile, extras.blanks) for tile in targets]):
            wave.packs.extend(self._by_box(there, saved))
            wave.unpacks.extend(self._by_box(saved, there))
        for _, peer, boxes in extras.receives:
            if peer == OWN:
                for source, target in zip(sources, targets, strict=True):
                    ends = _Field(*source, extras.own), _Field(*target, boxes)
                    self._waves[-1].sums.extend(self._by_box(*ends, copy.addable))
                continue
            for fields in _parts(targets, boxes, piece):
                if (nbytes := sum(field.nbytes for field in fields)) > self._scratch.size:
                    self._waves.append(_Wave.empty())
                    self._scratch = inbox
                self._post(True, peer, nbytes, [(-1, self._scratch, MPI.BYTE)])
                for there, packed in self._packed(fields):
                    self._waves[-1].sums.extend(self._by_box(packed, there, copy.addable))
        for copies, boxes in zip((wave.packs, self._waves[-1].zeros), extras.zeros, strict=True):
            views = ((n, box) for n, tile in targets for box in strided.views(tile, boxes))
            copies += [(_ZERO, Strided.of(box, n, self._starts)) for n, box in views if box.size]
        if len(self._waves) == 1:  # or memory is short
            wave.sums[:] = self._indexed(wave.sums)
        del self._scratch

    def _indexed(self, sums: list[Any]) -> Iterator[_Copy]:
        """A halo's edges and corners cost a call each, unless there is room for their indices."""

        def arrays(pair: _Copy) -> object:
            small = [e.number for e in pair if isinstance(e, Strided) and e.indexable(_SMALL_SUM)]
            return small if small[1:] else None

        for numbers, each in groupby(sums, arrays):
            group = list(each)
            size = sum(prod(source.shape) for source, _ in group)
            cost = 16 * size // _COPY_BYTES - len(group)
            if numbers and size < (len(group) - 2) * _CALL_ELEMENTS and cost <= self._copies_left:
                self._copies_left -= cost
                (source, old), (target, new) = map(Strided.indexed, zip(*group, strict=True))
                group = [(source, _Indexed(target, old, new))]
            yield from group

    def _post(self, incoming: bool, peer: int, count: int, places: list[_Place]) -> None:
        offsets = [(n, address(array) - self._starts[n], kind) for n, array, kind in places]
        tag = next(self._tags[incoming, peer])
        self._waves[-1].started.append(_Posting(incoming, peer, tag, count, offsets))

    def _placed(self, incoming: bool, fields: list[_Field]) -> tuple[int, list[_Place]]:
        nbytes, (number, tile, boxes) = sum(field.nbytes for field in fields), fields[0]
        box, wave = next(strided.views(tile, boxes)), self._waves[0]
        if box.nbytes == nbytes and box.flags.c_contiguous:
            return nbytes, [(number, box, MPI.BYTE)]
        if nbytes > self._scratch.size or not _packs(tile, boxes, nbytes):
            return 1, [(field.number, field.tile, self._kind(field)) for field in fields]
        place = -1, self._scratch, MPI.BYTE
        for there, packed in self._packed(fields):
            if incoming:
                wave.unpacks.extend(self._by_box(packed, there))
            else:
                wave.packs.extend(self._by_box(there, packed))
        self._scratch = self._scratch[(self._starts[-1] - address(self._scratch)) % 64 :]
        return nbytes, [place]

    def _kind(self, field: _Field) -> MPI.Datatype:
        tile = field.tile
        return self._handles.own(datatypes.describe(field.boxes, tile.strides, tile.itemsize))

    def _packed(self, fields: list[_Field]) -> Iterator[tuple[_Field, _Field]]:
        """Each box, and the place that it takes in the scratch memory."""
        for number, tile, boxes in fields:
            for box in boxes:
                dense: Array = np.ndarray(strided.extent(box), tile.dtype, self._scratch)
                self._scratch = self._scratch[dense.nbytes :]
                yield _Field(number, tile, (box,)), _Field(-1, dense, (strided.packed(box),))

    def _by_box(self, old: _Field, new: _Field, cut: _Cut = copy.pairs) -> list[_Copy]:
        """The copies of each box, unless their views would take more memory than is left."""
        boxes = zip(old.views(), new.views(), strict=True)
        each = (one for a, b in boxes for one in self._copies(old.number, a, new.number, b, cut))
        most = max(self._copies_left, 1)
        copies = list(islice(each, most + 1))
        if len(copies) > most:
            return [self._lazy(old, new)]
        self._copies_left -= len(copies)
        return copies

    def _copies(self, i: int, old: Array, j: int, new: Array, cut: _Cut) -> Iterator[_Copy]:
        few = list(islice(cut(old, new), _MOST_SEGMENTS + 1))
        if len(few) > _MOST_SEGMENTS:
            yield self._lazy(_Field.whole(i, old), _Field.whole(j, new))
            return
        for source, target in few:
            yield Strided.of(source, i, self._starts), Strided.of(target, j, self._starts)

    def _lazy(self, old: _Field, new: _Field) -> _Copy:
        source, target = (Strided.of(end.tile, end.number, self._starts) for end in (old, new))
        return source, _Lazy(target, old.boxes, new.boxes)

    def bind(self, comm: MPI.Intracomm, starts: Sequence[int]) -> Binding:
        def views(copies: list[_Copy]) -> list[Pair]:
            return [(a if a is _ZERO else a.at(starts), b.at(starts)) for a, b in copies]

        waves, sends = [], []
        for packs, postings, keeps, _, *rest in self._waves:
            awaited = [_request(comm, starts, each) for each in postings if each.incoming]
            sent = [_request(comm, starts, each) for each in postings if not each.incoming]
            waves.append(
                _Wave(views(packs), awaited + sent, views(keeps), awaited, *map(views, rest))
            )
            sends += sent
        waves[-1].awaited.extend(sends)  # a peer may take them only in its own last wave
        return Binding(waves)

    def free(self) -> None:
        self._handles.free()


def _packs(tile: Array, boxes: StridedBoxes, nbytes: int) -> bool:
    """Whether NumPy is to pack a message, judged by its largest box."""
    if strided.count(boxes) > MOST_BOXES:
        return False
    run_bytes = copy.run_bytes(max(strided.views(tile, boxes), key=np.size))
    least = _LEAST_RUNS if run_bytes > 8 else _LEAST_WORDS
    return run_bytes < _PACKED_RUN_BYTES and nbytes >= least * run_bytes


def _request(comm: MPI.Intracomm, starts: Sequence[int], posting: _Posting) -> MPI.Prequest:
    incoming, peer, tag, count, places = posting
    number, offset, kind = places[0]
    start = starts[number] + offset
    if places[1:]:
        offsets = [starts[n] + offset - start for n, offset, _ in places]
        kind = datatypes.joined(offsets, [kind for *_, kind in places])
    make = comm.Recv_init if incoming else comm.Send_init
    request = make((_MEMORY(start, 0), count, kind), peer, tag)
    if places[1:]:
        kind.Free()  # the request keeps it
    return request


def _parts(
    tiles: list[tuple[int, Array]], boxes: StridedBoxes, most: int
) -> Iterator[list[_Field]]:
    """The fields of what goes as one message. That is all of them, unless it is very long, or is
    a lone field's large boxes, each of which may then go as it lies."""
    boxes = tuple(strided.clipped(each, tiles[0][1].shape) for each in boxes)
    whole = [_Field(*tile, boxes) for tile in tiles]
    apart = [[whole[0]._replace(boxes=(each,))] for each in boxes]
    large = len(tiles) == 1 and all(field.nbytes >= _APART_BYTES for [field] in apart)
    for fields in apart if large else [whole]:
        if len(fields) * fields[0].nbytes <= most:
            own = tuple(map(strided.coalesced, fields[0].boxes))
            yield [field._replace(boxes=own) for field in fields]
            continue
        for number, tile, own in fields:
            if fields[0].nbytes <= most:
                yield [_Field(number, tile, own)]
                continue
            for box in strided.views(tile, own):
                for part in copy.typed(box, most):
                    yield [_Field.whole(number, part)]
