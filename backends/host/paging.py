"""A tile that turns into another in its own memory, chunk by chunk, as if that memory were paged.

A page of the source is free once chunks have taken all of it. A page of the target goes to any free
one, or else to a spare one, when a chunk first brings some of it. At the end, pages go home.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator

from redist.typesys.in_place import chains

Runs = Iterable[tuple[int, int]]  # where each starts, and its length


class PageTable:
    """For tiles of `old` and `new` bytes, whose runs each of `rounds` reads and then writes.

    Attributes:
        spare_bytes: what it needs besides a buffer that holds the larger tile.
    """

    def __init__(self, old: int, new: int, page: int, rounds: Iterable[tuple[Runs, Runs]]) -> None:
        self._page, self._slots = page, max(old, new) // page
        unread = array("q", (min(max(old - k * page, 0), page) for k in range(self._slots + 1)))
        free = {slot: None for slot in range(self._slots) if not unread[slot]}
        self._where = where = array("i", [-1]) * -(-new // page)
        spares = itertools.count(len(unread))
        for read, written in rounds:
            for slot, _, length in self._split(read):
                unread[slot] -= length
                if not unread[slot] and slot < self._slots:
                    free[slot] = None
            for number, _, _ in self._split(written):
                if where[number] < 0 and number in free:
                    where[number] = number
                    del free[number]
                elif where[number] < 0:
                    where[number] = free.popitem()[0] if free else next(spares)

        self._moves, held = array("i"), next(spares)
        for chain in chains(where):
            if closed := where[chain[-1]] == chain[0]:
                self._moves.extend((chain[0], held))
            for number in chain:
                self._moves.extend(
                    (held if closed and number == chain[-1] else where[number], number)
                )
        self.spare_bytes = (held - self._slots) * page

    def _split(self, runs: Runs) -> Iterator[tuple[int, int, int]]:
        """Each page that they touch, with where they start in it and how much of it they take."""
        for start, length in runs:
            while length:
                number, first = divmod(start, self._page)
                taken = min(length, self._page - first)
                yield number, first, taken
                start, length = start + taken, length - taken

    def _pages(self, buffer: memoryview, spare: memoryview) -> Callable[[int], memoryview]:
        """The buffer may end in a part of a page, which only the target's last one takes."""
        page, first = self._page, self._slots + 1
        return lambda k: (buffer[k * page :] if k < first else spare[(k - first) * page :])[:page]

    def write(self, chunk: memoryview, runs: Runs, buffer: memoryview, spare: memoryview) -> None:
        pages, done = self._pages(buffer, spare), 0
        for number, first, length in self._split(runs):
            pages(self._where[number])[first : first + length] = chunk[done : done + length]
            done += length

    def finish(self, buffer: memoryview, spare: memoryview) -> None:
        pages, moves = self._pages(buffer, spare), iter(self._moves)
        for source, home in zip(moves, moves, strict=True):
            target = pages(home)
            target[:] = pages(source)[: len(target)]
