"""The jobs of an eager call, their order, and when each array that it was given can go."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from redist._jax.agreement import Terms
from redist.backends.jax import compat

_IN_FLIGHT = 8  # JAX 0.10's CPU runtime deadlocks with some 32 programs with collectives in flight

Old = Sequence[jax.Array | None]  # for each leaf, an array whose memory its result may take over
Run = Callable[[Sequence[Any], Old], Sequence[jax.Array]]


class Job(NamedTuple):
    """One leaf, or several that move together.

    Attributes:
        leaves: their places in the flattened tree.
        run: takes their values and their old arrays, and returns their results.
        growth: the bytes by which a device's share grows once the sources are gone.
        reuses: whether a result with no old array is made of its donated source's buffers.
        overwrites: whether `run` donates the old arrays. If not, they are freed before it.
        makes: the places of its results, unless they take those of `leaves`.
        updates: whether its one source, if nothing else needs that, is to be its old array.
        awaited: whether it has to end before the call does, as a program on CPU devices has.
    """

    leaves: tuple[int, ...]
    run: Run
    growth: int = 0
    reuses: bool = False
    overwrites: bool = False
    makes: tuple[int, ...] = ()
    updates: bool = False
    awaited: bool = False

    @property
    def results(self) -> tuple[int, ...]:
        return self.makes or self.leaves


class Call:
    """Jobs to run in turn. If `bounded`, each ends before the next, so temporaries never add up."""

    def __init__(self, jobs: Iterable[Job], bounded: bool, terms: Terms | None) -> None:
        # What shrinks goes first, to make room for what grows.
        self.jobs = sorted(jobs, key=lambda job: job.growth)
        self.bounded = bounded and len(self.jobs) > 1
        self.terms = terms

    def agree(self, processes: Sequence[int], values: Sequence[Any]) -> None:
        if self.terms:
            self.terms.check(processes, values)

    def run(self, leaves: list[Any], donate: bool, out: Old = ()) -> None:
        """Put each result in its place. Wherever this stops, a source is left until it has gone
        into all of its results."""
        values = list(leaves)
        spare = self._spare(values, out) if out else {}
        spent = self._spent(values, spare) if donate else {}
        flying: list[jax.Array] = []
        for turn, job in enumerate(self.jobs):
            if len(flying) == _IN_FLIGHT or not job.awaited:
                _land(flying)
            old = [spare.pop(i, None) for i in job.results]
            if not job.overwrites:
                _delete(old)
                old = [None] * len(old)
            if job.updates and any(x is values[job.leaves[0]] for x in spent.get(turn, ())):
                old = [values[job.leaves[0]]]
            given = [y if y is None else compat.data(y) for y in old]
            moved = job.run([values[i] for i in job.leaves], given)
            if donate or out or self.bounded:
                jax.block_until_ready(moved)  # which raises if a device has failed
            elif job.awaited:
                flying.append(moved[0])
            for i, result in zip(job.results, moved, strict=True):
                leaves[i] = result
            _delete([*old, *spent.get(turn, ())])  # an array that XLA could not take over is left
        _land(flying)

    def _spent(self, values: Sequence[Any], spare: Container[int]) -> dict[int, list[jax.Array]]:
        """The sources that can be deleted after each job.

        Leaves may share buffers, as tied weights do. Those go after their last use, or never if a
        leaf that stays is among them.
        """
        never = len(self.jobs)
        turns = {
            i: turn
            for turn, job in enumerate(self.jobs)
            for i in job.leaves
            if not job.reuses or (job.overwrites and i in spare)
        }
        held = {i: compat.addresses(v) for i, v in enumerate(values) if isinstance(v, jax.Array)}
        last: dict[object, int] = {}
        for i, addresses in held.items():
            for address in addresses:
                last[address] = max(last.get(address, 0), turns.get(i, never))
        spent: dict[int, list[jax.Array]] = {}
        for i, addresses in held.items():
            spent.setdefault(max(last[address] for address in addresses), []).append(values[i])
        return spent

    def _spare(self, values: Sequence[Any], out: Old) -> dict[int, jax.Array]:
        """The leaves of `out` that can go: none that shares a buffer with a source, or with a leaf
        of `out` that stays. Of several that share one, only the first has it to give.
        """
        order = dict.fromkeys(i for job in self.jobs for i in job.results)
        offered = {i: old for i in order if (old := out[i]) is not None}
        dtypes = {compat.data(old).dtype for old in offered.values()}
        staying = [*values, *(old for i, old in enumerate(out) if i not in order)]
        alike = (x for x in staying if isinstance(x, jax.Array) and compat.data(x).dtype in dtypes)
        kept, taken = set().union(*map(compat.addresses, alike)), set[object]()
        spare = {}
        for i, addresses in [(i, compat.addresses(old)) for i, old in offered.items()]:
            if addresses.isdisjoint(kept) and addresses.isdisjoint(taken):
                spare[i] = offered[i]
                taken |= addresses
        return spare


def _land(flying: list[jax.Array]) -> None:
    while flying:
        flying.pop().block_until_ready()


def _delete(arrays: Old) -> None:
    for array in arrays:
        if array is not None:
            array.delete()
