"""How one dimension is cut into tiles, evenly or not."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from redist.typesys.subaxes import Number


class Partition(NamedTuple):
    """`size` indices in `parts` consecutive tiles. The class methods make equal ones `==`.

    A "fixed" partition has tiles of `longest` until the indices run out. A "balanced" one is that
    of `numpy.array_split`. Only a "listed" one stores anything for each tile.
    """

    size: int
    parts: int
    longest: int
    style: Literal["fixed", "balanced", "listed"] = "fixed"
    bounds: tuple[int, ...] = ()

    @classmethod
    def fixed(cls, size: int, parts: int, length: int) -> "Partition":
        return cls(size, parts, min(length, size))

    @classmethod
    def ceil(cls, size: int, parts: int) -> "Partition":
        return cls(size, parts, -(-size // parts))

    @classmethod
    def balanced(cls, size: int, parts: int) -> "Partition":
        partition = cls.ceil(size, parts)
        same = size <= parts or size % parts in (0, parts - 1)
        return partition if same else partition._replace(style="balanced")

    @classmethod
    def listed(cls, lengths: Sequence[int]) -> "Partition":
        size, parts, longest = sum(lengths), len(lengths), max(lengths)
        for partition in (cls(size, parts, longest), cls.balanced(size, parts)):
            if partition.lengths() == tuple(lengths):
                return partition
        return cls(size, parts, longest, "listed", (0, *itertools.accumulate(lengths)))

    @property
    def even(self) -> bool:
        return self.longest * self.parts == self.size

    @property
    def is_ceil(self) -> bool:
        return self == Partition.ceil(self.size, self.parts)

    def start(self, tile: Number) -> Number:
        """The first index of `tile`; for `parts`, the size."""
        if self.even:
            return tile * self.longest
        if self.style == "fixed":
            return np.minimum(
                np.minimum(tile, -(-self.size // self.longest)) * self.longest, self.size
            )
        if self.style == "balanced":
            return tile * (self.longest - 1) + np.minimum(tile, self.size % self.parts)
        return np.take(self.bounds, tile)

    def length(self, tile: Number) -> Number:
        return self.start(tile + 1) - self.start(tile)

    def lengths(self) -> tuple[int, ...]:
        return tuple(self.length(np.arange(self.parts)).tolist())

    def subdivide(self, count: int, length: int) -> "Partition":
        """Each tile cut into `count` tiles of `length`, which must be enough to cover it."""
        if self.style == "fixed" and self.longest in (count * length, self.size):
            return Partition.fixed(self.size, self.parts * count, length)
        rest = np.array(self.lengths())[:, None] - length * np.arange(count)
        return Partition.listed(rest.clip(0, length).ravel().tolist())

    def ragged(self, finer: "Partition") -> bool:
        """Whether this is a whole dimension, which `finer` cuts otherwise than padding would."""
        return self.parts == 1 and finer.style != "fixed"

    def nests(self, finer: "Partition") -> bool:
        """Whether a collective on tiles padded to one shape can lead from this to `finer`."""
        count, rest = divmod(finer.parts, self.parts)
        covers = not rest and count * finer.longest >= self.longest
        return covers and self.subdivide(count, finer.longest) == finer
