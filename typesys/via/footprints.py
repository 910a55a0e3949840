"""The addresses that pieces write, and whether those meet. For reads, take a piece's `reverse`."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from redist.typesys.errors import RedistError, show
from redist.typesys.overlaps import Array
from redist.typesys.via.pieces import Piece

_ZERO = np.zeros(1, np.uint8)
_PRIME = 2**127 - 1
_POINT = pow(43, 101, _PRIME)  # a primitive root, so that no power of it below the prime's is 1


class _Unbacked(np.ndarray[tuple[int, ...], np.dtype[np.uint8]]):
    """It has no memory behind it, which a debugger or a traceback must not try to show."""

    def __repr__(self) -> str:
        return f"<addresses {self.shape} by {self.strides}>"

    __str__ = __repr__


def of(piece: Piece) -> Array:
    """An array with a byte at each address, for `overlaps`. It must never be read."""
    loops = [(2, piece.write), *((n, step) for n, _, step in piece.loops if step), (1, 0)]
    shape, strides = zip(*loops, strict=True)
    array: Array = as_strided(_ZERO, shape, strides).view(_Unbacked)[1]
    return array


def check_inside(piece: Piece, size: int, array: str) -> None:
    """Its loops must nest, and stay within `size` elements."""
    if not piece.nests:
        raise RedistError(f"its loops do not nest in the {array}")
    piece = piece.ascending()
    reach = sum((trips - 1) * step for trips, _, step in piece.loops)
    if not 0 <= piece.write < size - reach:
        span = f"{show(piece.write)} to {show(piece.write + reach)}"
        raise RedistError(f"its loops go from {span}, but the {array} has {size} elements")


def check_cover(pieces: Sequence[Piece], size: int, subject: str) -> None:
    """Pieces that are inside `size` elements must write each once.

    They do if their sum of x ** address is that of all addresses. The two polynomials are compared
    at one point, so no pairs are looked at, and the chance to miss damage is below 2 ** -70.
    """
    if (count := sum(piece.size for piece in pieces)) != size:
        raise RedistError(f"{subject} has {size} elements, but its parts write {count}")
    total = sum(
        pow(_POINT, p.write, _PRIME) * math.prod(_series(n, step) for n, _, step in p.loops)
        for p in pieces
    )
    if total % _PRIME != _series(size, 1):
        raise RedistError(f"the parts of {subject} write some elements twice, and others never")


@functools.lru_cache(maxsize=1024)
def _series(trips: int, step: int) -> int:
    ratio = pow(_POINT, step, _PRIME)
    return (pow(ratio, trips, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME) % _PRIME
