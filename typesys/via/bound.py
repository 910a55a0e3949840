"""The least that the busiest device receives when pieces move, under any plan at all."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import starmap

import numpy as np

from redist.typesys import bounds, coverage, dtypes, overlaps
from redist.typesys.layout import Layout
from redist.typesys.mesh import Ints
from redist.typesys.overlaps import Array
from redist.typesys.plan import AnyPlan
from redist.typesys.via import footprints
from redist.typesys.via.pieces import Piece

_MOST_LAYERS = 8  # fewer give a bound that is weaker, and still true


def lower_bound(parts: Sequence[tuple[Piece, AnyPlan]]) -> int:
    """In bytes. A device needs what it lacks once, in the dtype in which that travels.

    Its needs add up over pieces that read different elements. Of the others, the largest counts.
    """
    meshes = {plan.dst.mesh for _, plan in parts}
    ids = np.unique(np.concatenate([[0], *(mesh.ids for mesh in meshes)]))

    @functools.lru_cache(maxsize=256)
    def lacking(plan: AnyPlan, copies: int) -> Ints:
        src, dst, bits = plan.src, plan.dst, np.zeros(len(ids), np.int64)
        bits[np.searchsorted(ids, dst.mesh.ids)] = dtypes.bits(plan.dtype) * (
            bounds.missing(src, dst)
            if isinstance(dst, Layout)
            else coverage.missing(src.read, dst.held, once=True)
        )
        # Between meshes one copy of a repeated element travels, and with a custom layout all do.
        return bits if isinstance(src, Layout) and isinstance(dst, Layout) else bits // copies

    def most(needs: Iterable[Ints]) -> Ints:
        return functools.reduce(np.maximum, needs)

    readers = defaultdict[int, dict[Piece, set[tuple[AnyPlan, int]]]](lambda: defaultdict(set))
    for piece, plan in parts:
        if isinstance(piece.source, int):
            loops = tuple(loop._replace(read=0) for loop in piece.reverse.loops if loop.write)
            read = Piece(0, 0, piece.read, loops).merged()
            readers[piece.source][read].add((plan, piece.size // read.size))
    total = np.zeros(len(ids), np.int64)
    for reads in readers.values():
        arrays = {str(k): footprints.of(read) for k, read in enumerate(reads)}
        plans = dict(zip(arrays, reads.values(), strict=True))
        for crowd in filter(None, overlaps.crowds(arrays, list(arrays))):
            total += most(
                sum((most(starmap(lacking, plans[name])) for name in layer), 0 * total)
                for layer in _layers(crowd, arrays)
            )
    return -(-int(total.max()) // 8)


def _layers(names: list[str], arrays: dict[str, Array]) -> list[list[str]]:
    """Groups in which no two arrays overlap, with the large ones first."""
    layers: list[list[str]] = [[] for _ in range(_MOST_LAYERS)]
    for name in sorted(names, key=lambda name: -arrays[name].size):
        for layer in layers:
            if not any(overlaps.share(arrays[name], arrays[other]) for other in layer):
                layer.append(name)
                break
    return list(filter(None, layers))
