"""The check of a step's table of transfers, which is what the back ends run.

A table is a list with no formula behind it, so it is checked row by row against `meaning`. A row is
a product of indices in each dimension, so the work follows the tiles' sides and not their volumes.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redist._verify import meaning
from redist._verify.prover import Refuted, Undecided
from redist.typesys import AnyLayout, AnyStep, Layout, Step
from redist.typesys.custom.layout import summands
from redist.typesys.mesh import Ints
from redist.typesys.steps import SUMMING, on_meshes
from redist.typesys.strided import StridedBox, StridedSlice
from redist.typesys.transfers import Transfer, Transfers

MOST_ROWS = 2**14
# With a custom layout there is no other proof, so the limits are higher.
_MOST_MESSAGES = 2**15  # and senders
_MOST_WORK = 2**30  # indices compared
_LISTING = 16  # the work of listing an index, and of the memory that it takes

_Cuts = tuple[StridedSlice, ...]
_Side = range | Ints  # the index in the array at each index of a tile, along one dimension


def check_transfers(step: AnyStep, subject: str) -> bool:
    """Raise unless each element is written once, from a place that holds it.

    The result is False for a step on meshes whose table is too long to list.
    """
    if not on_meshes(step):
        _check_size(step, subject)
    else:
        senders = 1 if step.local else step.rounds if step.kind == "exchange" else step.group_size
        if step.after.mesh.size * senders > MOST_ROWS:
            return False
    for fault in _faults_in_any_form(step):
        raise Refuted(f"the table of {subject} is wrong: {fault}")
    return True


def _check_size(step: AnyStep, subject: str) -> None:
    """Each message is compared with the sides of its tile, and with the tile's other messages."""
    old, new, first = step.before.read, step.after.held, step.before.read.first
    if step.kind == "exchange_add":
        old, new, first = step.before.held, step.after.read, summands(step.before)[0].first
    messages, work = old.mesh.size, _LISTING * sum(step.before.tile_shape) * old.mesh.size
    for position, shape in enumerate(new.shapes[: _MOST_MESSAGES + 1].tolist()):
        count = max(len(np.unique(first[old.near(new.region(position))])), 1)
        messages, work = messages + count, work + (_LISTING + count) * sum(shape) + (8 * count) ** 2
        if messages > _MOST_MESSAGES or work > _MOST_WORK:
            raise Undecided(
                f"{subject} has too many messages to check, or tiles with too long sides; the plan "
                "is neither proved nor refuted"
            )


def _faults_in_any_form(step: AnyStep) -> Iterator[str]:
    table = Transfers.of(step)
    yield from faults(step, table)
    if step.kind == "exchange" and on_meshes(step):
        yield from faults(step, Transfers.of(step, equal=True))
    for device in {step.before.mesh.order[-1], step.after.mesh.order[-1]}:
        if sorted(Transfers.of(step, device).rows()) != sorted(table.around(device).rows()):
            yield f"device {device} lists other transfers than the table has for it"


class _Tiles:
    """Each device's sides and addend. Between meshes a side is a range, however long it is."""

    def __init__(self, layout: AnyLayout, *, ghosts: bool, ranges: bool) -> None:
        self.mesh, self.addend = layout.mesh, defaultdict[int, int](int)
        self.sides: Callable[[int], Sequence[_Side]] = functools.lru_cache(maxsize=4096)(
            functools.partial(meaning.elements, layout, ghosts=ghosts)
        )
        star = ghosts and meaning.is_star(layout)
        self.core: Any = star and _Tiles(layout, ghosts=False, ranges=False).sides
        if ranges and isinstance(layout, Layout):
            held = meaning.holding(layout, np.arange(self.mesh.size))
            dims = zip(held.start, held.length, strict=True)
            sides = [list(map(range, start.tolist(), (start + n).tolist())) for start, n in dims]
            tiles = {
                device: [side[i] for side in sides] for i, device in enumerate(self.mesh.order)
            }
            self.sides = tiles.__getitem__
            self.addend.update(zip(self.mesh.order, held.addend.tolist(), strict=True))

    def size(self, device: int) -> int:
        if self.core:
            sizes = (
                [np.sum(np.array(s) >= 0) for s in end(device)] for end in (self.core, self.sides)
            )
            return int(_star(*sizes))
        sides = self.sides(device)
        return math.prod(len(s) if isinstance(s, range) else int((s >= 0).sum()) for s in sides)

    def has_corner(self, device: int, box: StridedBox) -> bool:
        """Whether the box has a ghost cell that a star leaves out."""
        sides = zip(self.core(device), box, strict=True) if self.core else ()
        return sum(_at(side, cuts) is None for side, cuts in sides) > 1


def _star(core: Sequence[Any], whole: Sequence[Any]) -> Any:
    """A count for a star, from those of each dimension without and with its ghost cells."""
    arms = (math.prod([*core[:d], n - core[d], *core[d + 1 :]]) for d, n in enumerate(whole))
    return math.prod(core) + sum(arms)


def faults(step: AnyStep, table: Transfers) -> Iterator[str]:
    """A receiver must get each addend of each element once, and none may be written over.

    Only the first fault found can be relied on.
    """
    adds = step.kind == "exchange_add"
    old = _Tiles(step.before, ghosts=adds, ranges=on_meshes(step))
    new = _Tiles(step.after, ghosts=not adds, ranges=on_meshes(step))
    if adds:
        old.addend.update({d: meaning.copy_number(step.before, d) for d in old.mesh.order})
    arrivals = defaultdict(list)
    for row in table.rows():
        arrivals[row.receiver].append(row)
        for fault in _faults_of_row(step, row, old, new):
            source, target = ([cuts[0].start for cuts in end] for end in (row.source, row.target))
            yield (
                f"the row from {source} on device {row.sender} to {target} on device "
                f"{row.receiver} {fault}"
            )
    if step.kind == "unreduce" and on_meshes(step):
        yield from _faults_in_addends(step, table, old, new)
        return
    terms = meaning.addends(step.before) // meaning.addends(step.after) if on_meshes(step) else 1
    counts = _copies(old, new) if adds else (terms * new.size(d) for d in new.mesh.order)
    for device, count in zip(new.mesh.order, counts, strict=True):
        rows = arrivals[device]
        copied = tuple(row.target for row in rows if not row.adds)
        by_addend = defaultdict(list)
        for row in rows:
            by_addend[old.addend[row.sender]].append(row)
        for each in by_addend.values():
            if twice := _twice(tuple(_both_ends(row) if adds else row.target for row in each)):
                senders = " and ".join(str(each[i].sender) for i in twice)
                yield f"device {device} gets an element twice, from devices {senders}"
        if _elements(tuple(row.target for row in rows)) != count:
            yield f"device {device} lacks a part of its tile, or an addend of one"
        if not adds and _elements(copied) < new.size(device):
            yield f"device {device} adds to nothing"
        if any(row.adds for row in rows[: len(copied)]) or _twice(copied):
            yield f"device {device} writes over an addend"


def _faults_of_row(step: AnyStep, row: Transfer, old: _Tiles, new: _Tiles) -> Iterator[str]:
    if row.sender not in old.mesh or row.receiver not in new.mesh:
        yield "involves a device outside the mesh"
    dims = zip(old.sides(row.sender), row.source, new.sides(row.receiver), row.target, strict=True)
    for d, dim in enumerate(dims):
        if fault := (_misplaced_range if isinstance(dim[0], range) else _misplaced)(*dim):
            yield f"{fault}, in dimension {d}"
    if old.has_corner(row.sender, row.source) or new.has_corner(row.receiver, row.target):
        yield "has a corner of a halo without corners"
    addend = (new if step.kind in (*SUMMING, "unreduce", "exchange_add") else old).addend[
        row.sender
    ]
    if addend != new.addend[row.receiver] or row.operand:
        yield "brings an addend or an operand that belongs elsewhere"


def _misplaced(has: _Side, source: _Cuts, needs: _Side, target: _Cuts) -> str | None:
    """What is wrong with one dimension of a row, if anything is."""
    if (brought := _at(has, source)) is None:
        return "reaches outside the sender's tile, or reads a ghost cell"
    if (needed := _at(needs, target)) is None:
        return "reaches outside the receiver's tile"
    alike = [cut[1:3] for cut in source] == [cut[1:3] for cut in target]
    return None if alike and not np.any(brought != needed) else "brings other indices than belong"


# Between meshes, most rows are alike in any one dimension.
_misplaced_range: Callable[..., str | None] = functools.lru_cache(maxsize=4096)(_misplaced)


def _at(side: _Side, cuts: _Cuts) -> _Side | None:
    """The array's indices at those of a tile, unless one of them holds none."""
    if isinstance(side, range):
        (start, length, runs, _), *more = cuts
        inside = not more and runs == 1 and 0 <= start < start + length <= len(side)
        return side[start : start + length] if inside else None
    indices = meaning.indices(cuts)
    if not len(indices) or indices.min() < 0 or indices.max() >= len(side):
        return None
    return None if meaning.NONE in (found := side[indices]) else found


def _copies(old: _Tiles, new: _Tiles) -> Iterator[int]:
    """For each device of the target, how many addends its elements have in all."""
    senders = {old.addend[device]: device for device in old.mesh.order}.values()

    def counter(sides: Sequence[Any]) -> Callable[[bytes], Ints]:
        """For each sender, the pairs of equal indices in its side and in a given one."""
        numbers = {side: n for n, side in enumerate(dict.fromkeys(s.tobytes() for s in sides))}
        number, listed = [numbers[side.tobytes()] for side in sides], b"".join(numbers)
        indices = np.frombuffer(listed, np.int64)
        owner = np.arange(len(numbers)).repeat([len(side) // 8 for side in numbers])

        @functools.cache
        def count(side: bytes) -> Ints:
            wanted = np.sort(np.frombuffer(side, np.int64))
            times = wanted.searchsorted(indices, "right") - wanted.searchsorted(indices)
            return np.bincount(owner, times * (indices >= 0), len(numbers)).astype(int)[number]

        return count

    ends = [old.core, old.sides] if old.core else [old.sides]
    counters = [list(map(counter, zip(*map(end, senders), strict=True))) for end in ends]
    for device in new.mesh.order:
        sides = [np.asarray(side).tobytes() for side in new.sides(device)]
        counts = [[count(s) for count, s in zip(each, sides, strict=True)] for each in counters]
        total = (
            _star(*counts) if old.core else math.prod(counts[0], start=np.ones(len(senders), int))
        )
        yield int(total.sum())


def _both_ends(row: Transfer) -> StridedBox:
    """A number for each pair of a sender's index and a receiver's, as a tile may repeat one."""

    def pair(s: StridedSlice, t: StridedSlice) -> StridedSlice:
        start, stride = (t.start - s.start) * 2**31, (t.stride - s.stride) * 2**31
        return s._replace(start=s.start + start, stride=s.stride + stride)

    return tuple(tuple(map(pair, *ends)) for ends in zip(row.source, row.target, strict=True))


def _faults_in_addends(step: Step, table: Transfers, old: _Tiles, new: _Tiles) -> Iterator[str]:
    """Replicas must keep the same, and the new addends have each element of each old one once."""
    keepers = defaultdict(list)
    for row in table.rows():
        dims = zip(new.sides(row.receiver), row.target, strict=True)
        box = tuple((StridedSlice(int(side[cut.start]), cut.length),) for side, [cut] in dims)
        keepers[old.addend[row.sender], new.addend[row.receiver], box].append(row.receiver)
    if table.adds.any():
        yield "an unreduce adds"
    for device, count in Counter(table.receiver.tolist()).most_common(1):
        if count > 1:
            yield f"device {device} keeps more than one box"
    tiles = math.prod(partition.parts for partition in step.after.partitions)
    boxes = defaultdict(list)
    for (addend, _, box), devices in keepers.items():
        if len(devices) * meaning.addends(step.after) * tiles != new.mesh.size:
            yield f"device {devices[0]} keeps a box that a replica of it does not"
        boxes[addend].append(box)
    if any(_twice(tuple(each)) for each in boxes.values()):
        yield "an element is kept in two addends"
    everything = math.prod(step.before.shape) * meaning.addends(step.before)
    if sum(_elements(tuple(each)) for each in boxes.values()) != everything:
        yield "an element is kept in no addend"


@functools.lru_cache(maxsize=64)
def _elements(boxes: tuple[StridedBox, ...]) -> int:
    return sum(math.prod(sum(s.length * s.runs for s in cuts) for cuts in box) for box in boxes)


@functools.lru_cache(maxsize=64)  # most receivers are filled alike
def _twice(boxes: tuple[StridedBox, ...]) -> tuple[int, int] | None:
    """Two boxes that meet, as they do if they meet in every dimension; or one that repeats."""
    dims = [_Sets(column) for column in zip(*boxes, strict=True)]
    for i in range(len(boxes)):
        meets = np.ones(i, bool)
        for dim in dims:
            if (met := dim.meeting(int(dim.number[i]))) is None:
                return i, i
            meets &= met[dim.number[:i]]
        if meets.any():
            return int(meets.argmax()), i
    return None


class _Sets:
    """The distinct sets of indices that some boxes have in one dimension, each as sorted runs."""

    def __init__(self, column: Sequence[_Cuts]) -> None:
        numbers = {cuts: number for number, cuts in enumerate(dict.fromkeys(column))}
        self.number = np.array([numbers[cuts] for cuts in column])
        self._runs = []
        for cuts in numbers:
            starts = (s.start + np.arange(s.runs) * s.stride + [[0], [s.length]] for s in cuts)
            self._runs.append(np.sort(np.concatenate(list(starts), axis=1)))
        self._all = np.concatenate(self._runs, axis=1)
        self._firsts = np.cumsum([0, *(runs.shape[1] for runs in self._runs[:-1])])
        self.meeting = functools.lru_cache(maxsize=256)(self._meeting)

    def _meeting(self, number: int) -> NDArray[np.bool] | None:
        """For each set, whether it shares an index with this one. None if this has one twice."""
        (start, stop), (starts, stops) = self._runs[number], self._all
        if (start[1:] < stop[:-1]).any():
            return None
        met = np.searchsorted(stop, starts, side="right") < np.searchsorted(start, stops)
        return np.asarray(np.logical_or.reduceat(met, self._firsts))
