"""Element types, under NumPy's names and under XLA's short ones."""

import re
from typing import Any

import ml_dtypes
import numpy as np

from redist.typesys.errors import RedistError, show

DType = np.dtype[Any]

_LONG = {"f": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}
_BITS = {"4", "8", "16", "32", "64", "128"}


def as_dtype(dtype: Any) -> DType:
    """The NumPy dtype for a dtype, a scalar type or a name. `f32`, `u8` and the like count bits."""
    name = _long_name(dtype.strip()) if isinstance(dtype, str) else dtype
    try:
        found: DType | None = None if dtype is None else np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None:
        raise RedistError(
            f"dtype {show(dtype)} is not an element type; give one such as 'float32', 'bf16' or "
            "numpy.complex64"
        )
    if found.hasobject or found.itemsize == 0 or found.subdtype:
        raise RedistError(f"dtype {show(found)} is not a single element of a fixed size")
    return found


def from_xla(name: str) -> DType:
    """The dtype for a name of XLA's, in which every width counts bits: `u2` is not NumPy's."""
    return as_dtype(re.sub(r"^([isu])([12])$", lambda match: _LONG[match[1]] + match[2], name))


def _long_name(name: str) -> str:
    if name == "pred":
        return "bool"
    if match := re.fullmatch(r"f(\d)_?(e\dm\d)((?:b11)?(?:fn\w*)?)", name, re.IGNORECASE):
        return f"float{match[1]}_{match[2]}{match[3]}".lower()
    match = re.fullmatch(r"(bf|[fisuc])(\d+)", name)
    if match and (match[2] in _BITS or match[1] == "s"):
        long = _LONG[match[1]] + match[2]
        if hasattr(np, long) or hasattr(ml_dtypes, long):
            return long
    return name


def short_name(dtype: DType) -> str:
    """A name that `as_dtype` reads back, unless the dtype is a record."""
    if not dtype.isnative or dtype.names or dtype.kind in "SUMm":
        return dtype.str
    match = re.fullmatch(r"(bf|[fiuc])[a-z]+(\d+)", dtype.name)
    short = match and match[1] + match[2]
    return short if short and _long_name(short) == dtype.name else dtype.name


def bits(dtype: DType) -> int:
    """The width of an element in a message. Elements of 1, 2 and 4 bits are packed."""
    match = re.match(r"(?:u?int|float)([124])(?!\d)", dtype.name)
    return int(match[1]) if match else 8 * dtype.itemsize


def narrow(dtype: DType) -> bool:
    """Whether this is one of the machine-learning types, which compilers are apt to widen."""
    return dtype.type.__module__ == ml_dtypes.__name__


def nbytes(elements: int, dtype: DType) -> int:
    return -(-elements * bits(dtype) // 8)


def summable(dtype: DType) -> bool:
    return bool(re.match(r"b?float|u?int|complex", dtype.name))


def has_zero(dtype: DType) -> bool:
    """Whether bits of 0 add nothing to a sum. float8_e8m0fnu holds only powers of two."""
    return summable(dtype) and bool(np.zeros((), dtype).astype(complex) == 0)
