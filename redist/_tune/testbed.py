"""What the race needs of a back end, and how a candidate is timed on one."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeAlias

from redist.synthesis import Plan

Run: TypeAlias = Callable[[], object]

_SHORTEST_SAMPLE_SECONDS = 2e-3


class Testbed(NamedTuple):
    """The candidates for one problem, on their tiles. Its functions are collective.

    Attributes:
        plans: the cost model's choice comes first.
        leads: true in one process, which shows the progress.
        load: gives a function for each plan, which runs it once, to its end.
        slowest: the largest of all processes' seconds. It also lines them up for the next run.
    """

    plans: list[Plan]
    leads: bool
    load: Callable[[], list[Run]]
    slowest: Callable[[float], float]


class Stopwatch:
    """Times a testbed's candidates by their index. All processes get the same readings."""

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._repeats: dict[int, int] = {}

    @cached_property
    def _runs(self) -> list[Run]:
        runs = self._testbed.load()
        self._testbed.slowest(0)
        return runs

    def __call__(self, index: int) -> float:
        if index in self._repeats:
            return self._read(index)
        # The first run pays for cold caches, but is a second chance if the next is disturbed.
        return min(self._read(index), self._read(index))

    def _read(self, index: int) -> float:
        run, repeats = self._runs[index], self._repeats.get(index, 1)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        seconds = self._testbed.slowest(time.perf_counter() - start) / repeats
        self._repeats[index] = max(1, min(int(_SHORTEST_SAMPLE_SECONDS / (seconds + 1e-9)), 200))
        return seconds
