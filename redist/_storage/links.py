"""The pieces between stored arrays and the arrays of a call, and the rounds in which they move."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from redist._storage.pipeline import Task
from redist._storage.stores import Stored
from redist.typesys.via import slabs
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Ranges, Rounds

READ, WRITE = 0, 1  # the end at which a piece has its store

# By the number of the array at their other end, which is None for constants. The source of any
# other piece is 0, so that layers have the same.
Pieces = dict[Any, list[Piece]]


class SlabRound(NamedTuple):
    """The round that starts at `first`. Its `pieces` have the staged array for the store."""

    store: Stored
    rounds: Rounds
    first: Ranges
    pieces: Pieces

    @property
    def written(self) -> tuple[Piece, ...]:
        """The pieces of a store that is written, with their sources again."""
        pieces = self.pieces.items()
        return tuple(p if i is None else p._replace(source=i) for i, own in pieces for p in own)

    def slab(self, reader: int) -> Ranges | None:
        return self.rounds.own(self.first, reader)

    def reads(self, box: Ranges | None, padded: Any) -> list[Task]:
        """Those of a slab, if there is one, into the corner of an array."""
        if box is None:
            return []
        tasks: list[Task] = []
        for part in self.store.storage.slabs(box, self.store.ample_bytes):
            dims = zip(part, box, strict=True)
            place = padded[tuple(slice(r.start - at.start, r.stop - at.start) for r, at in dims)]
            tasks.append(functools.partial(self.store.read, part, place))
        return tasks

    def writes(self, box: Ranges | None, tiles: Sequence[Any]) -> list[Task]:
        """The same from the corner of the `tiles` of a writer's devices."""

        def write(box: Ranges) -> None:
            padded = np.concatenate(tiles, self.rounds.along) if tiles[1:] else np.asarray(tiles[0])
            self.store.write(box, padded[tuple(map(slice, slabs.extent(box)))])

        return [functools.partial(write, box)] if box else []


class Linked(NamedTuple):
    """A store, and its pieces."""

    store: Stored
    end: int
    pieces: Pieces

    @property
    def box(self) -> Ranges:
        """What must be read or written of the store."""
        return self.store.storage.widened(slabs.hull(box for _, _, box in self._bounded()))

    @property
    def nbytes(self) -> int:
        return self.store.storage.nbytes(slabs.extent(self.box))

    def rounds(self, rounds: Rounds) -> Iterator[SlabRound]:
        """Those that have any pieces."""
        bounded = self._bounded()
        for first in rounds.rounds():
            reach, found = rounds.reach(first), Pieces()
            for i, piece, box in bounded:
                if slabs.meet(box, reach) and (parts := rounds.staged(first, [piece], self.end)):
                    found.setdefault(i, []).extend(parts)
            if found:
                yield SlabRound(self.store, rounds, first, found)

    def _bounded(self) -> list[tuple[Any, Piece, Ranges]]:
        shape, pieces = self.store.storage.shape, self.pieces.items()
        return [(i, p, slabs.bounds(p, shape, self.end)) for i, own in pieces for p in own]


def to_load(stores: Sequence[Stored], results: Mapping[int, Pieced]) -> list[Linked]:
    """The stores that the results read. Their constants are left out."""
    found: dict[int, Linked] = {}
    for j, result in results.items():
        for piece in result.pieces:
            if isinstance(i := piece.source, int):
                stores[i].check()
                own = found.setdefault(i, Linked(stores[i], READ, {})).pieces.setdefault(j, [])
                own += stores[i].laid([piece._replace(source=0)], READ)
    return list(found.values())


def constants(result: Pieced) -> list[Piece]:
    return [piece for piece in result.pieces if isinstance(piece.source, bytes)]


def to_save(stores: Sequence[Stored], results: Sequence[Pieced]) -> list[Linked]:
    """The stores that have any elements."""
    found = [Linked(store, WRITE, {}) for store in stores]
    for (store, _, pieces), result in zip(found, results, strict=True):
        store.check()
        for piece in store.laid(result.pieces, WRITE):
            i = piece.source if isinstance(piece.source, int) else None
            pieces.setdefault(i, []).append(piece if i is None else piece._replace(source=0))
    return [each for each in found if each.pieces]
