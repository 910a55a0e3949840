"""Checks the moves of pages that end `strategy="in_place"`, by making them with labels."""

import math

import numpy as np

from redist._verify.prover import Refuted, Undecided
from redist.typesys import limits
from redist.typesys.in_place import Pages
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints


def check_pages(pages: Pages) -> None:
    """Each page of each chunk's result starts in that chunk's place, and must end in its own."""
    if pages.count > limits.PAGES:
        raise Undecided(f"a tile has {pages.count} pages, which are too many to follow")
    size = pages.rows * pages.width
    old, new = (_addresses(pages, shape, size) for shape in (pages.old, pages.new))
    # Pages of one size overlap only if they start in the same or in neighbouring multiples of it.
    lying = {at // size: (at, label) for label, at in enumerate(old.tolist())}

    def lift(at: int) -> int:
        found, label = lying.pop(at // size, (None, -1))
        if found != at:
            raise Refuted(f"a page is read at element {at} of a tile, where none starts")
        return label

    for table in pages.moves():
        sources, targets = (table.T * pages.width).tolist()
        held = lift(sources[0])
        for following, at in zip([*sources[1:], None], targets, strict=True):
            label, held = held, -1 if following is None else lift(following)
            near = (lying[k][0] for k in range(at // size - 1, at // size + 2) if k in lying)
            if any(abs(other - at) < size for other in near):
                raise Refuted(f"a page is written at element {at} of a tile, over another")
            lying[at // size] = at, label
    for at, label in lying.values():
        if at != new[label]:
            raise Refuted(f"the page for element {new[label]} of a tile ends at element {at}")


def _addresses(pages: Pages, shape: Shape, size: int) -> Ints:
    """Where the pages of all whole chunks lie in a tile of `shape`."""
    block, chunk = (
        np.array(each)[:, None, None] for each in (pages.chunks.block, pages.chunks.chunk)
    )
    part = (np.array(shape) // block.ravel() * chunk.ravel()).tolist()
    starts = np.indices((block // chunk).ravel().tolist()).reshape(len(shape), -1, 1) * chunk

    def address(within: int) -> Ints:
        index = np.array(np.unravel_index(np.arange(within, math.prod(part), size), part))[:, None]
        in_tile = index // chunk * block + starts + index % chunk
        return np.asarray(np.ravel_multi_index(tuple(in_tile), shape))

    first = address(0)
    if math.prod(part) % size or (address(size - 1) != first + size - 1).any():
        raise Refuted(f"a chunk of a tile of shape {shape} is not made of runs of {size} elements")
    return first.ravel()
