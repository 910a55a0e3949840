"""Slices, pads, reversals and concatenations of a split dimension, as messages between its tiles.

Each of them is a few runs of evenly spaced indices that go to evenly spaced indices. A run is cut
at the edges of tiles into messages, and a round is one permute of them.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from redist.typesys.mesh import Ints


class Run(NamedTuple):
    """Index `start + i * step` of an operand goes to `to + i * to_step`, for i below `length`."""

    length: int
    start: int = 0
    step: int = 1
    to: int = 0
    to_step: int = 1
    operand: int = 0


class RunMessage(NamedTuple):
    length: int
    sender: int
    receiver: int
    read: int
    write: int


class RunRound(NamedTuple):
    """Messages of one run, no two with one sender or one receiver. The first is the longest."""

    run: Run
    messages: list[RunMessage]

    @property
    def is_local(self) -> bool:
        return self.messages[0].sender == self.messages[0].receiver

    def table(self, field: str, by: str, size: int) -> Ints:
        table = np.zeros(size, np.int64)
        for message in self.messages:
            table[getattr(message, by)] = getattr(message, field)
        return table


@dataclass(frozen=True)
class Shift:
    """The runs along one dimension, which is split into `parts` tiles.

    Attributes:
        tiles: each operand's extent on one device, or None if every device holds it whole.
        extent: the result's.
    """

    dim: int
    parts: int
    runs: tuple[Run, ...]
    tiles: tuple[int | None, ...]
    extent: int

    @functools.cached_property
    def rounds(self) -> list[RunRound]:
        return [RunRound(run, messages) for run in self.runs for messages in self._rounds(run)]

    @property
    def received(self) -> int:
        """The indices that the busiest device receives, messages being padded to one length."""
        counts = np.zeros(self.parts, np.int64)
        for each in self.rounds:
            if not each.is_local:
                counts[[message.receiver for message in each.messages]] += each.messages[0].length
        return int(counts.max())

    def _messages(self, run: Run) -> Iterator[RunMessage]:
        tile = self.tiles[run.operand]
        for receiver in range(self.parts):
            low = receiver * self.extent
            i, end = (
                min(max(-((run.to - edge) // run.to_step), 0), run.length)
                for edge in (low, low + self.extent)
            )
            while i < end:
                index, length = run.start + i * run.step, end - i
                sender, read = (receiver, index) if tile is None else divmod(index, tile)
                if tile is not None:
                    room = tile - 1 - read if run.step > 0 else read
                    length = min(length, room // abs(run.step) + 1)
                yield RunMessage(length, sender, receiver, read, run.to + i * run.to_step - low)
                i += length

    def _rounds(self, run: Run) -> list[list[RunMessage]]:
        """First fit, longest first, so that messages of a round are alike in length."""
        messages = sorted(self._messages(run), reverse=True)
        rounds: list[tuple[list[RunMessage], set[int], set[int]]] = []
        for message in messages:
            if message.sender == message.receiver:
                continue
            free = (
                r for r in rounds if message.sender not in r[1] and message.receiver not in r[2]
            )
            if (chosen := next(free, None)) is None:
                rounds.append(chosen := ([], set(), set()))
            chosen[0].append(message)
            chosen[1].add(message.sender)
            chosen[2].add(message.receiver)
        local = [message for message in messages if message.sender == message.receiver]
        return [each for each in (local, *(r[0] for r in rounds)) if each]
