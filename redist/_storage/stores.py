"""One stored array, of which any thread may read or write a box."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from redist.backends.host import copy
from redist.backends.host.copy import Array
from redist.typesys import RedistError, dtypes, strides
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape, checked_shape
from redist.typesys.via import slabs
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Ranges, Storage

# Not every library's arrays are safe for threads, and those that gain by threads have their own.
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def attempt(task: str) -> Iterator[None]:
    """Whatever a store or a file system raises becomes a refusal that names the `task`."""
    try:
        yield
    except RedistError as error:
        raise RedistError(f"cannot {task}: {error}") from error.__cause__
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise RedistError(f"cannot {task}: {cause}") from error


@contextlib.contextmanager
def flushing(flush: Callable[[], object], name: str) -> Iterator[None]:
    """Ends a block of writes. Some file systems tell only then that they are full."""
    yield
    with attempt(f"write {name}"):
        flush()


def is_packed(dtype: DType) -> bool:
    return dtypes.bits(dtype) < 8 or dtype.name.startswith("float6_")


class Stored:
    """Its `dtype` has this machine's byte order. Boxes are of its `storage`, which for an array in
    Fortran's order is the transpose."""

    ample_bytes = 2**62  # of one access; a library with threads of its own gains by large ones

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        chunks: Shape | None = None,
        fortran: bool = False,
    ) -> None:
        self.name, self.shape, self.dtype = name, checked_shape(shape), dtype.newbyteorder("=")
        self.fortran = fortran
        laid = (self.shape[::-1] if fortran else self.shape) or (1,)
        self.storage = Storage(laid, dtype.itemsize, chunks)

    def check(self) -> None:
        """Refuse to move it. That is left until it is needed, as a file may hold much else."""
        with attempt(f"move {self.name}"):
            dtypes.as_dtype(self.dtype)

    def laid(self, pieces: Iterable[Piece], end: int) -> tuple[Piece, ...]:
        """With its `storage` at one end, in the place of the array."""
        if not self.fortran:
            return tuple(pieces)
        backwards = range(len(self.shape))[::-1]
        return slabs.unseen(slabs.seen(pieces, self.shape, end).transposed(backwards), end)

    def read(self, box: Ranges, out: Array | None = None) -> Array:
        with attempt(f"read {self.name}"):
            slab = self._read(box, out)
        if out is not None and out is not slab:
            copy.copy(slab, out)
        return slab

    def write(self, box: Ranges, slab: Array) -> None:
        with attempt(f"write {self.name}"):
            self._write(box, slab)

    def _read(self, box: Ranges, out: Array | None) -> Array:
        raise NotImplementedError

    def _write(self, box: Ranges, slab: Array) -> None:
        raise NotImplementedError


class Sliced(Stored):
    """Anything with a shape, a dtype and slicing."""

    def __init__(self, name: str, array: Any, *, writes: bool) -> None:
        chunks = (writes and getattr(array, "shards", None)) or getattr(array, "chunks", None)
        if layout := getattr(array, "chunk_layout", None):  # a TensorStore
            chunks = (layout.write_chunk if writes else layout.read_chunk).shape
            array = array.translate_to[0]
        regular = isinstance(chunks, tuple) and all(isinstance(n, int) and n for n in chunks)
        dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        fortran = isinstance(array, np.ndarray) and array.flags.fnc
        super().__init__(name, array.shape, dtype, (regular and chunks) or None, fortran)
        self._array = array.T if fortran else array

    def _read(self, box: Ranges, out: Array | None) -> Array:
        with _ONE_AT_A_TIME:
            slab = np.asarray(self._array[slabs.index(box) if self.shape else ()])
        if not np.can_cast(slab.dtype, self.dtype, "same_kind"):  # as netCDF's, if it is scaled
            raise RedistError(f"its dtype is {self.dtype}, but its slices have {slab.dtype}")
        return slab.astype(self.dtype, copy=False).reshape(slabs.extent(box))

    def _write(self, box: Ranges, slab: Array) -> None:
        with _ONE_AT_A_TIME:
            self._array[slabs.index(box) if self.shape else ()] = slab if self.shape else slab[0]


class InFile(Stored):
    """Plain bytes from an `offset` on. It is not mapped: a full disk or a cut file would then end
    the process with a signal, and hosts would overwrite each other's parts of a page."""

    ample_bytes = 2**22

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        file: BinaryIO,
        offset: int,
        fortran: bool = False,
    ) -> None:
        super().__init__(name, shape, dtype, fortran=fortran)
        self._file, self._offset, self._held = file, offset, dtype

    def check(self) -> None:
        super().check()
        if is_packed(self.dtype):
            raise RedistError(
                f"{self.name} has dtype {self.dtype}, which a file packs into less than a byte; "
                "redist reads and writes only whole bytes, so leave it out"
            )

    def _read(self, box: Ranges, out: Array | None) -> Array:
        slab = out
        if slab is None or not slab.flags.c_contiguous:
            slab = np.empty(slabs.extent(box), self.dtype)
        self._transfer(os.preadv, box, slab)
        _to_native(slab, self._held)
        return slab

    def _write(self, box: Ranges, slab: Array) -> None:
        self._transfer(os.pwritev, box, slab.astype(self._held, "C", copy=False))

    def _transfer(self, call: Any, box: Ranges, slab: Array) -> None:
        steps = strides.row_major(self.storage.shape, self.dtype.itemsize)
        length, loops = strides.runs(slabs.extent(box), steps, self.dtype.itemsize)
        first = self._offset + sum(r.start * step for r, step in zip(box, steps, strict=True))
        offsets = strides.grid([range(0, count * step, step) for count, step in reversed(loops)])
        runs = slab.reshape(math.prod(slab.shape)).view(np.uint8).reshape(-1, length)
        for run, offset in zip(runs, offsets, strict=True):
            start, done = first + sum(offset), 0
            while done < length:
                if not (count := call(self._file.fileno(), [run[done:]], start + done)):
                    raise RedistError("the file has been cut short")
                done += count


def _to_native(slab: Array, held: DType) -> None:
    """In place, which a cast would not be. In a record, only some fields may be swapped."""
    for name in held.names or ():
        _to_native(slab[name], held[name].base)
    if held.names is None and not held.isnative:
        slab.byteswap(inplace=True)
