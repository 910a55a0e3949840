"""Strided boxes of a tile as MPI's derived datatypes, of bytes in row-major order."""

from __future__ import annotations

from contextlib import ExitStack

from mpi4py import MPI

from redist.backends.host.strided import StridedBoxes
from redist.typesys.layout import Shape
from redist.typesys.strided import StridedBox
from redist.typesys.strides import runs

OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"  # any other library is taken to be like MPICH


def describe(boxes: StridedBoxes, strides: Shape, itemsize: int) -> MPI.Datatype:
    """A committed type, counted from the tile's first element. It nests one level a dimension, so
    its size is the sum of their numbers of slices, not the product."""
    with ExitStack() as stack:
        layers = _Layers(stack)
        offsets, kinds = zip(*(layers.box(s, strides, itemsize) for s in boxes), strict=True)
        return joined(list(offsets), list(kinds))


def joined(offsets: list[int], kinds: list[MPI.Datatype]) -> MPI.Datatype:
    """A committed type for one of each kind, at its offset."""
    return _placed(offsets, kinds).Commit()


def _placed(offsets: list[int], kinds: list[MPI.Datatype]) -> MPI.Datatype:
    if len(set(map(id, kinds))) == 1:  # libraries know this form better
        return kinds[0].Create_hindexed_block(1, offsets)
    return MPI.Datatype.Create_struct([1] * len(kinds), offsets, kinds)


class _Layers:
    """Makes the inner types, which `stack` frees."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def box(self, box: StridedBox, strides: Shape, itemsize: int) -> tuple[int, MPI.Datatype]:
        """Its type, and the offset at which that starts."""
        # What has no type yet is nested loops around `kind`, or around an element if there is none.
        kind, offset = None, 0
        loops: list[tuple[int, int]] = []
        for cuts, stride in zip(reversed(box), reversed(strides), strict=True):
            each = [[(s.runs, s.stride * stride), (s.length, stride), *loops] for s in cuts]
            if len(cuts) == 1:
                loops, offset = each[0], offset + cuts[0].start * stride
            else:
                made = {own: self._looped(kind, own, itemsize) for own in set(map(tuple, each))}
                starts = [cut.start * stride for cut in cuts]
                kind, loops = self._own(_placed(starts, [made[tuple(own)] for own in each])), []
        return offset, self._looped(kind, tuple(loops), itemsize)

    def _looped(
        self, kind: MPI.Datatype | None, loops: tuple[tuple[int, int], ...], itemsize: int
    ) -> MPI.Datatype:
        """`loops` are counts and strides, the outermost first."""
        outwards = tuple(loop for loop in reversed(loops) if loop[0] > 1)
        if kind is None:
            length, outwards = runs(*zip(*loops, strict=True), itemsize)
            kind = self._own(MPI.BYTE.Create_contiguous(length))
        for count, stride in outwards:
            kind = self._repeated(kind, count, stride)
        return kind

    def _repeated(self, kind: MPI.Datatype, count: int, stride: int) -> MPI.Datatype:
        if stride != -1:
            return self._own(kind.Create_hvector(count, 1, stride))
        # Open MPI takes a stride of -1 for "contiguous", and goes forwards. So go back in pairs.
        pair = self._own(kind.Create_hindexed_block(1, [0, -1]))
        pairs = self._own(pair.Create_hvector(count // 2, 1, -2))
        return self._own(MPI.Datatype.Create_struct([1, count % 2], [0, 1 - count], [pairs, kind]))

    def _own(self, kind: MPI.Datatype) -> MPI.Datatype:
        self._stack.callback(kind.Free)
        return kind
