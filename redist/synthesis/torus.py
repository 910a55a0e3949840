"""A TPU slice, whose chips have links to their neighbours alone.

A message takes up one link for each hop, so when all chips send at once, each gets the speed of a
link divided by the hops. Which slices wrap around is from "How to Scale Your Model", chapter 2.
"""

from collections.abc import Sequence

import numpy as np

from redist.typesys import Mesh, Step, indexing
from redist.typesys.mesh import Ints
from redist.typesys.transfers import Transfers

_MOST_MESSAGES = 2**14  # a larger exchange is taken to join any chip with any other


class Torus:
    """The chips of `mesh`, with their `coords` in its order."""

    def __init__(self, mesh: Mesh, coords: Sequence[Sequence[int]]) -> None:
        self._mesh, self._coords = mesh, np.array(coords)
        self._sizes = sizes = np.ptp(self._coords, axis=0) + 1
        flat = len(sizes) < 3 or sizes[2] == 1
        self._wraps = sizes >= 16 if flat else np.full(len(sizes), (sizes % 4 == 0).all())

    def hops(self, step: Step) -> float:
        """How far the messages of `step` go in the mean, along the axis where that is furthest."""
        mesh = step.before.mesh
        if step.kind == "permute":
            return self._mean(*indexing.pairs(step))
        if step.kind == "exchange":
            if step.rounds * step.after.mesh.size > _MOST_MESSAGES:
                return max(float((self._sizes / np.where(self._wraps, 4, 3)).max()), 1.0)
            return self._mean(*Transfers.of(step)[:2])
        # All groups fare alike, so one stands for all.
        first, *others = mesh.ids[indexing.member(step, 0, np.arange(step.group_size))]
        senders, receivers = np.array(others), np.full(len(others), first)
        if step.kind == "all_to_all":
            return self._mean(senders, receivers)
        # Gathers and sums pass their messages on from neighbour to neighbour.
        return max(float(self._distances(senders, receivers).sum(axis=1).min()), 1.0)

    def _mean(self, senders: Ints, receivers: Ints) -> float:
        moving = senders != receivers
        distances = self._distances(senders[moving], receivers[moving])
        return max(float(distances.mean(axis=0).max()), 1.0) if len(distances) else 1.0

    def _distances(self, senders: Ints, receivers: Ints) -> Ints:
        there, here = self._mesh.positions(senders), self._mesh.positions(receivers)
        known = (there >= 0) & (here >= 0)
        apart = np.abs(self._coords[there[known]] - self._coords[here[known]])
        return np.asarray(np.where(self._wraps, np.minimum(apart, self._sizes - apart), apart))
