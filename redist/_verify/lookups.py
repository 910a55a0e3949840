"""Looking up a term in the bounds of a listed partition, without Z3 trying each entry in turn."""

import copy
import itertools
from functools import cached_property
from typing import Any

import numpy as np

from redist._verify.terms import Claim, T, Term
from redist.typesys import Layout


class Lookup(tuple[int, ...]):
    """Ascending numbers on which `numpy.take` accepts a term."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.take:
            return NotImplemented
        if not isinstance(place := args[1], Term):
            return self._array[place]
        place.algebra.lemmas.append(place.below(len(self)))
        return self._entry(place)

    def _entry(self, place: Term) -> Term:
        """The entry at `place`, or at the end that is nearest to it.

        Most claims need only that entries ascend by bounded steps. Their values are a detail.
        """
        algebra, place = place.algebra, place.clip(0, len(self) - 1)
        ends = [(algebra.term(k), algebra.term(self[k])) for k in (0, len(self) - 1)]
        earlier = algebra.once(self, lambda: {str(pair[0]): pair for pair in ends})
        if str(place) not in earlier:
            entry = algebra.variable(self[-1] - self[0] + 1) + self[0]
            for pair in earlier.values():
                for (i, a), (j, b) in itertools.permutations([pair, (place, entry)]):
                    algebra.state((i <= j).implies(a <= b))
                    algebra.state((j == i + 1).implies(b - a <= self._longest))
            algebra.details.append(lambda: algebra.state(self._says(place, entry)))
            earlier[str(place)] = place, entry
        return earlier[str(place)][1]

    def _says(self, place: Term, entry: Term) -> Claim:
        """That `entry` is at `place`: by a shorter table, or by the runs of equal tiles."""
        if self._coarser:
            each, coarser = self._coarser
            block, within = divmod(place, each)
            start, stop = coarser._entry(block), coarser._entry(block + 1)
            return entry == place.algebra.minimum(start + within * self._longest, stop)
        lengths = np.diff(self._array)

        def search(runs: list[int]) -> Claim:
            first, half = runs[0], len(runs) // 2
            if not half:
                return entry == (place - first) * int(lengths[first]) + self[first]
            early = place < runs[half]
            return (early & search(runs[:half])) | (~early & search(runs[half:]))

        return search([0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist()])

    @cached_property
    def _array(self) -> Any:
        return np.array(tuple(self))

    @cached_property
    def _longest(self) -> int:
        return int(np.diff(self._array).max())

    @cached_property
    def _coarser(self) -> "tuple[int, Lookup] | None":
        """A shorter table and the blocks that its tiles are cut into, as by a reduce-scatter."""
        tiles, bounds = len(self) - 1, self._array
        for each in (n for n in range(tiles, 1, -1) if tiles % n == 0):
            start, stop = bounds[:-1:each, None], bounds[each::each, None]
            blocks = np.minimum(start + np.arange(each) * self._longest, stop)
            if np.array_equal(blocks.ravel(), bounds[:-1]):
                return each, Lookup(self[::each])
        return None


def symbolic(layout: Layout) -> Layout:
    """`layout`, ready for terms."""
    partitions = tuple(each._replace(bounds=Lookup(each.bounds)) for each in layout.partitions)
    return changed(layout, partitions=partitions)


def changed(frozen: T, **fields: object) -> T:
    """Like `dataclasses.replace`, which would ask the typing rules."""
    twin = copy.copy(frozen)
    vars(twin).update(fields)
    return twin
