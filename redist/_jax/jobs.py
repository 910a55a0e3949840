"""An eager call as a list of jobs, and the order of running and deleting that keeps memory low."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from redist._jax import compat


class Job(NamedTuple):
    """One leaf, or several that move together.

    Attributes:
        leaves: their places in the flattened tree.
        run: takes their values and returns their results.
        growth: the bytes by which a device's share grows once the sources are gone.
        reuses: whether the results are made of the sources' own buffers.
    """

    leaves: tuple[int, ...]
    run: Callable[..., Sequence[jax.Array]]
    growth: int = 0
    reuses: bool = False

    @classmethod
    def of(cls, leaf: int, run: Callable[[Any], Any], growth: int = 0, reuses: bool = False) -> Job:
        return cls((leaf,), lambda x: (run(x),), growth, reuses)


class Program:
    """Jobs to run in turn. If `bounded`, each ends before the next, so temporaries never add up."""

    def __init__(self, jobs: Iterable[Job], bounded: bool) -> None:
        # What shrinks goes first, to make room for what grows.
        self.jobs = sorted(jobs, key=lambda job: job.growth)
        self.bounded = bounded and len(self.jobs) > 1

    def run(self, values: Sequence[Any], donate: bool) -> list[Any]:
        results = list(values)
        spent = self._spent(values) if donate else {}
        for turn, job in enumerate(self.jobs):
            moved = job.run(*[values[i] for i in job.leaves])
            for i, result in zip(job.leaves, moved, strict=True):
                results[i] = result
            if donate or self.bounded:
                jax.block_until_ready(moved)
            for source in spent.get(turn, ()):
                source.delete()
        return results

    def _spent(self, values: Sequence[Any]) -> dict[int, list[jax.Array]]:
        """The sources that can be deleted after each job.

        Leaves may share buffers, as tied weights do. Those go after their last use, or never if a
        leaf that stays is among them.
        """
        never = len(self.jobs)
        turns = {i: t for t, job in enumerate(self.jobs) if not job.reuses for i in job.leaves}
        held = {i: compat.addresses(v) for i, v in enumerate(values) if isinstance(v, jax.Array)}
        last: dict[object, int] = {}
        for i, addresses in held.items():
            for address in addresses:
                last[address] = max(last.get(address, 0), turns.get(i, never))
        spent: dict[int, list[jax.Array]] = {}
        for i, addresses in held.items():
            spent.setdefault(max(last[address] for address in addresses), []).append(values[i])
        return spent
