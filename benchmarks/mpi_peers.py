"""What people use on MPI without redist. Each is set up once and then called as `run(tile, out)`.

A function here is a context manager. It gives None for a problem that it cannot do.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util.dtlib import from_numpy_dtype

from redist import Layout

Run = Callable[[Any, Any], object]


def _place(layout: Layout, rank: int) -> dict[str, int]:
    shape = layout.mesh.shape
    return dict(zip(shape, map(int, np.unravel_index(rank, tuple(shape.values()))), strict=True))


def _same_replica(src: Layout, a: int, b: int) -> bool:
    """Whether two ranks belong to the same copy of the source. Each rank reads from its own."""
    used, here, there = sum(src.axes, ()), _place(src, a), _place(src, b)
    return all(here[axis] == there[axis] for axis in here if axis not in used)


def _subarray(own: tuple[slice, ...], other: tuple[slice, ...], dtype: Any) -> MPI.Datatype | None:
    """The part of the tile `own` that lies in the box `other`."""
    pairs = list(zip(own, other, strict=True))
    starts = [max(a.start, b.start) - a.start for a, b in pairs]
    sizes = [min(a.stop, b.stop) - max(a.start, b.start) for a, b in pairs]
    if min(sizes) <= 0:
        return None
    with contextlib.ExitStack() as stack:
        element = from_numpy_dtype(dtype)
        stack.callback(element.Free)
        return element.Create_subarray([a.stop - a.start for a in own], sizes, starts).Commit()


@contextlib.contextmanager
def alltoallw(src: Layout, dst: Layout, dtype: Any, comm: MPI.Intracomm) -> Iterator[Run]:
    """One Alltoallw over subarray types. It receives only what the rank lacks."""
    sides = []
    for own, other in ((src, dst), (dst, src)):
        types = [
            _subarray(own.index(comm.rank), other.index(peer), dtype)
            if _same_replica(src, comm.rank, peer)
            else None
            for peer in range(comm.size)
        ]
        counts = [int(kind is not None) for kind in types]
        sides.append((counts, [0] * comm.size, [kind or MPI.BYTE for kind in types]))
    sends, receives = sides
    yield lambda tile, out: comm.Alltoallw((tile, *sends), (out, *receives))
    for kind in sends[-1] + receives[-1]:
        kind.free()


@contextlib.contextmanager
def mpi4py_fft(src: Layout, dst: Layout, dtype: Any, comm: MPI.Intracomm) -> Iterator[Run | None]:
    """mpi4py-fft's Transfer, which moves the axes of one dimension to an undivided one."""
    from mpi4py_fft.pencil import Transfer

    changed = [d for d, (a, b) in enumerate(zip(src.axes, dst.axes, strict=True)) if a != b]
    gains, loses = ([d for d in changed if not end.axes[d]] for end in (src, dst))
    if (len(changed), len(gains), len(loses)) != (2, 1, 1) or (
        src.axes[loses[0]] != dst.axes[gains[0]]
    ):
        yield None
        return
    moving = src.axes[loses[0]]
    places = [_place(src, rank) for rank in range(comm.size)]
    rest = [[n for axis, n in place.items() if axis not in moving] for place in places]
    group = comm.Split(rest.index(rest[comm.rank]), src.index(comm.rank)[loses[0]].start)
    before, after = src.local_shape(comm.rank), dst.local_shape(comm.rank)
    transfer = Transfer(group, src.shape, dtype, before, gains[0], after, loses[0])
    yield transfer.forward
    transfer.destroy()
    group.Free()


@contextlib.contextmanager
def gather(src: Layout, dst: Layout, dtype: Any, comm: MPI.Intracomm) -> Iterator[Run]:
    """Gather the whole array on every rank, then slice it."""
    whole, box = np.empty(src.shape, dtype), dst.index(comm.rank)
    with alltoallw(src, Layout(src.mesh, src.shape), dtype, comm) as assemble:

        def run(tile: Any, out: Any) -> None:
            assemble(tile, whole)
            out[...] = whole[box]

        yield run


@contextlib.contextmanager
def local_copy(src: Layout, dst: Layout, dtype: Any, comm: MPI.Intracomm) -> Iterator[Run]:
    """A local copy of one target tile. It redistributes nothing."""
    other = np.ones(dst.local_shape(comm.rank), dtype)
    yield lambda tile, out: np.copyto(out, other)


def sendrecvs(
    u: Any, split: int, width: int, periodic: list[bool], comm: MPI.Intracomm, op: str = "copy"
) -> Run:
    """The halo update of slabs `u`, one dimension after another, which fills the corners too.

    Views and buffers are made beforehand. A contiguous face goes as it lies, and a dimension that
    is not `split` wraps by a local copy. To add, the same faces go the other way. Faces across the
    last dimension are viewed so that NumPy's inner loops are long.
    """
    shifts = []
    for d, wraps in enumerate(periodic):
        for step, edge, ghosts in [
            (1, np.s_[-2 * width : -width], np.s_[:width]),
            (-1, np.s_[width : 2 * width], np.s_[-width:]),
        ]:
            old, new = (u[(slice(None),) * d + (part,)] for part in (edge, ghosts))
            to, source = (
                rank % comm.size if wraps or 0 <= rank < comm.size else MPI.PROC_NULL
                for rank in (comm.rank + step, comm.rank - step)
            )
            if op == "add":
                old, new, to, source = new, old, source, to
            if d == u.ndim - 1 and op == "add":
                old, new = np.moveaxis(old, d, 0), np.moveaxis(new, d, 0)
            elif d == u.ndim - 1:
                old, new = (face.view((np.void, width * u.itemsize)) for face in (old, new))
            if d == split:
                inbox = new.copy() if op == "add" else np.ascontiguousarray(new)
                shifts.append((old, new, np.ascontiguousarray(old), inbox, to, source))
            elif wraps:
                shifts.append((old, new, None, None, None, None))

    def fill(tile: Any, out: Any) -> None:
        for edge, ghosts, sent, received, to, source in shifts:
            if sent is None:
                ghosts[...] = edge
                continue
            if sent is not edge and to != MPI.PROC_NULL:
                sent[...] = edge
            comm.Sendrecv((sent, MPI.BYTE), to, 0, (received, MPI.BYTE), source)
            if received is not ghosts and source != MPI.PROC_NULL:
                ghosts[...] = received

    def add(tile: Any, out: Any) -> None:
        for ghosts, edge, sent, received, to, source in shifts:
            if sent is None:
                np.add(edge, ghosts, edge, order="C")
                continue
            if sent is not ghosts and to != MPI.PROC_NULL:
                sent[...] = ghosts
            comm.Sendrecv(sent, to, 0, received, source)
            if source != MPI.PROC_NULL:
                np.add(edge, received, edge, order="C")

    return add if op == "add" else fill


def by_indices(src: Any, dst: Any, comm: MPI.Intracomm) -> Run:
    """For tiles that do not overlap: NumPy packs by index arrays, and one Alltoallv sends."""

    def sides(layout: Any, rank: int) -> list[Any]:
        lists = (each if isinstance(each, list) else [each] for each in layout.index(rank))
        return [np.r_[tuple(slices)] for slices in lists]

    def shares(own: Any, other: Any) -> list[Any]:
        ours, theirs = sides(own, comm.rank), (sides(other, peer) for peer in range(comm.size))
        return [np.ix_(*map(np.isin, ours, each)) for each in theirs]

    sends, receives = shares(src, dst), shares(dst, src)
    counts = [[np.broadcast(*index).size for index in side] for side in (sends, receives)]

    def run(tile: Any, out: Any) -> None:
        sent = np.concatenate([tile[index].ravel() for index in sends])
        received = np.empty(sum(counts[1]), tile.dtype)
        comm.Alltoallv((sent, counts[0]), (received, counts[1]))
        for index, part in zip(receives, np.split(received, np.cumsum(counts[1])), strict=False):
            out[index] = part.reshape(np.broadcast(*index).shape)

    return run
