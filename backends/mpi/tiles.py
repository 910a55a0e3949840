"""Tiles as NumPy arrays, without a copy: anything on the host with a buffer or DLPack."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from mpi4py import MPI
from numpy.lib.array_utils import byte_bounds

from redist.backends.host.copy import Array, coincide
from redist.typesys.layout import Shape

# The codes of dlpack.h. Memory that a GPU's driver has pinned is still the host's.
_HOST_DEVICES = (1, 3, 11)
_UNSIGNED = 1
_NARROW_TYPES = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


NO_ARRAY = (BufferError, RuntimeError, TypeError, ValueError)  # what `as_array` may raise


def as_array(tile: Any, *, to_write: bool = False) -> Array:
    """`tile` as an array. The error says why there is none, and is the exporter's if that refuses.

    An exporter may give a copy, unless the array is `to_write` to.
    """
    if type(tile) is np.ndarray:  # which spares most calls the import of numpy.ma
        return tile
    if isinstance(tile, np.ndarray | np.generic):
        if isinstance(tile, np.ma.MaskedArray):
            raise TypeError("its mask would be lost on the way")
        array = np.asarray(tile)  # of a scalar, a copy that nobody would see written
        return array if isinstance(tile, np.ndarray) else np.broadcast_to(array, ())
    packs = hasattr(tile, "__dlpack__")
    if tile.__dlpack_device__()[0] not in _HOST_DEVICES if packs else _is_cuda(tile):
        raise TypeError("it is in device memory; copy it to the host first, as tensor.cpu() does")
    # Not every exporter can be told not to copy. But two copies at once lie apart.
    exports = [
        _from_dlpack(tile, to_write) if packs else np.asarray(memoryview(tile))
        for _ in range(1 + to_write)
    ]
    if to_write and exports[0].size and not coincide(*exports):
        raise TypeError("it exports a copy of itself, so writing would not reach it")
    return exports[0]


def _is_cuda(tile: object) -> bool:
    return hasattr(tile, "__cuda_array_interface__")


def _from_dlpack(tile: Any, to_write: bool) -> Array:
    """NumPy refuses bfloat16 and float8, so those are handed to it as unsigned integers."""
    if hasattr(tile, "is_neg") and tile.is_neg():  # PyTorch would export the values before negation
        raise TypeError("it is negated lazily; pass tensor.resolve_neg()")
    names, older = [], False

    def export(**options: Any) -> Any:
        nonlocal older
        try:
            capsule = tile.__dlpack__(**options | {"copy": False} if to_write else options)
        except TypeError:  # it dates from before DLPack 1.0, which brought these options
            capsule, older = tile.__dlpack__(), True
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(
            _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        )
        if code.value in _NARROW_TYPES:
            names.append(_NARROW_TYPES[code.value])
            code.value = _UNSIGNED
        return capsule

    array: Array = np.from_dlpack(SimpleNamespace(__dlpack__=export))
    if older and to_write:  # nothing was read-only then, and NumPy takes everything to be
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(getattr(ml_dtypes, names[0])) if names else array


def address(array: Array) -> int:
    """That of its first element."""
    if array.flags.c_contiguous and array.dtype.isbuiltin == 1 and array.dtype.kind not in "Mm":
        return MPI.buffer(array).address  # several times as quick
    return array.ctypes.data


class Strided(NamedTuple):
    """A view, as a place in one of a call's arrays, whose first elements lie at some `starts`."""

    number: int
    low: int  # its lowest address, from that array's start
    nbytes: int  # from there to its end
    shape: Shape
    dtype: np.dtype[Any]
    offset: int
    strides: Shape

    @classmethod
    def of(cls, view: Array, number: int, starts: Sequence[int]) -> Strided:
        low, high = byte_bounds(view)
        geometry = view.shape, view.dtype, address(view) - low, view.strides
        return cls(number, low - starts[number], high - low, *geometry)

    def at(self, starts: Sequence[int]) -> Array:
        """That view of other arrays, which it does not keep alive."""
        number, low, nbytes, shape, dtype, offset, strides = self
        memory = MPI.buffer.fromaddress(starts[number] + low, nbytes)
        return np.ndarray(shape, dtype, memory, offset, strides)

    def indexable(self, most: int) -> bool:
        """Whether it has so few elements, of a type and at places that NumPy indexes quickly."""
        aligned = not math.gcd(self.low, *self.strides) % self.dtype.itemsize
        return math.prod(self.shape) <= most and self.dtype.isbuiltin == 1 and aligned

    @classmethod
    def indexed(cls, views: Sequence[Strided]) -> tuple[Strided, Array]:
        """A vector that spans such views of one array, and the indices of their elements in it."""
        number, dtype, size = views[0].number, views[0].dtype, views[0].dtype.itemsize
        low = min(view.low for view in views)
        nbytes = max(view.low + view.nbytes for view in views) - low
        places = [
            view.low
            + view.offset
            + view.strides @ np.indices(view.shape).reshape(len(view.shape), -1)
            for view in views
        ]
        vector = cls(number, low, nbytes, (nbytes // size,), dtype, 0, (size,))
        return vector, (np.concatenate(places) - low) // size
