"""A table of transfers between two meshes, in a form that one program for each mesh can follow.

Every sender cuts as many boxes out of its tile, into its *slots*, and every receiver puts its tile
together from as many. A box that several receivers need is cut once.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from redist.typesys import Mesh, Step
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints
from redist.typesys.transfers import Transfers

Origin = tuple[int, int]  # a sender's position, and its slot
Origins = tuple[tuple[Origin, ...], ...]  # by a receiver's position, then its slot


class Route(NamedTuple):
    """Which box of which tile goes where.

    Attributes:
        box: the shape of every message. Those of uneven tiles are padded to it.
        reads, writes: where a box starts in its tile, by position and slot. A receiver's boxes are
            in row-major order, so that padding is written over.
    """

    box: Shape
    reads: Ints
    writes: Ints
    origins: Origins


@functools.lru_cache(maxsize=256)
def route(step: Step, old: Mesh, new: Mesh) -> Route:
    """Positions are in the meshes `old` and `new`, which have the devices of the step's."""
    table = Transfers.of(step, equal=True)
    columns = old.positions(table.sender), new.positions(table.receiver), table.source, table.target
    slots: defaultdict[int, dict[Shape, int]] = defaultdict(dict)
    arrivals: list[list[tuple[Shape, Origin]]] = [[] for _ in range(new.size)]
    for sender, receiver, source, target in sorted(
        zip(*(c.tolist() for c in columns), strict=True)
    ):
        slot = slots[sender].setdefault(tuple(source), len(slots[sender]))
        arrivals[receiver].append((tuple(target), (sender, slot)))

    rank, most = len(step.before.shape), max(map(len, arrivals))
    reads = np.zeros((old.size, max(map(len, slots.values())), rank), np.int64)
    for sender, starts in slots.items():
        reads[sender, : len(starts)] = list(starts)
    # A receiver with fewer boxes writes its last again, and one with an empty tile any padding.
    padding = [((0,) * rank, (min(slots), 0))]
    full = [(own + own[-1:] * most)[:most] for own in (sorted(a) or padding for a in arrivals)]
    writes = np.array([[start for start, _ in own] for own in full], np.int64)
    origins = tuple(tuple(origin for _, origin in own) for own in full)
    return Route(tuple(table.extent.max(axis=0).tolist()), reads, writes, origins)
