"""Slices, pads, reversals and concatenations of a split dimension, as tables of transfers.

Each of them is a few runs of evenly spaced indices that go to evenly spaced indices. Seen through
a run, the result's tiles are a tiling of the operand.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from redist.typesys import transfers
from redist.typesys.layout import Layout
from redist.typesys.mesh import Mesh
from redist.typesys.rounds import rounds
from redist.typesys.tiling import Dimension, Tiling
from redist.typesys.transfers import Transfers


class Run(NamedTuple):
    """Index `start + i * step` of an operand goes to `to + i * to_step`, for i below `length`."""

    length: int
    start: int = 0
    step: int = 1
    to: int = 0
    to_step: int = 1
    operand: int = 0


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

    @property
    def rounds(self) -> list[Transfers]:
        """In each, a device sends one row and receives one at most. Its number is its tile's."""
        return _scheduled(self)

    @property
    def received(self) -> int:
        """The indices that the busiest device receives, messages being padded to one length."""
        return _received(self.rounds)

    def table(self, run: Run) -> Transfers:
        line, tile = Mesh({"line": self.parts}), self.tiles[run.operand]
        if tile is None:
            old = Layout(line, [1 + run.start + max((run.length - 1) * run.step, 0)])
        else:
            old = Layout(line, [tile * self.parts], ["line"])
        table = transfers.between(old.read, Tiling(line, (self._through(run),), exact=False))
        return table._replace(operand=table.operand + run.operand)

    def _through(self, run: Run) -> Dimension:
        """The operand's indices that each tile of the result takes from `run`."""
        part = np.arange(self.parts)
        low = part * self.extent
        first, end = (
            (-((run.to - edge) // run.to_step)).clip(0, run.length)
            for edge in (low, low + self.extent)
        )
        count, sign = end - first, -1 if run.step < 0 else 1
        i = first if sign > 0 else end - 1  # the operand's indices must ascend
        start, at = run.start + i * run.step, run.to + i * run.to_step - low
        if run.step == run.to_step == 1:
            return Dimension(part, count, (part, start, count, 1, 0, at, 0))
        return Dimension(
            part, count, (part, start, 1, count, abs(run.step), at, sign * run.to_step)
        )


@functools.lru_cache(maxsize=1024)
def _scheduled(shift: Shift) -> list[Transfers]:
    """Runs share their rounds, as the two of a roll can, and so do local copies and messages,
    unless that adds to the padding."""
    tables = list(map(shift.table, shift.runs))
    table = Transfers.joined(tables)
    ways = [[turn for each in tables for turn in _apart(each)]]
    if tables[1:]:
        ways += [_apart(table), _rounds(table, fewest=True)]
    return min(ways, key=lambda turns: (_received(turns), len(turns)))


def _apart(table: Transfers) -> list[Transfers]:
    """Rounds of local copies, then rounds of messages with little padding, of any operands."""
    kept, sent = table.select(table.local), table.select(~table.local)
    return _rounds(kept, fewest=True) + _rounds(sent, fewest=False)


def _rounds(table: Transfers, *, fewest: bool) -> list[Transfers]:
    return list(map(table.select, rounds(table.sender, table.receiver, table.size, fewest=fewest)))


def _received(turns: list[Transfers]) -> int:
    """The elements that the busiest device receives, a round's messages padded to one size."""
    counts: Counter[int] = Counter()
    for turn in turns:
        counts.update(dict.fromkeys(turn.receiver[~turn.local].tolist(), int(turn.size.max())))
    return max(counts.values(), default=0)
