"""Slices, pads and concatenations of tiles that overlap. Only ghost cells change device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from redist._pass.line import Line
from redist._pass.ops.boxes import Edges
from redist.backends.jax.compilers.platforms import lowering_for


class Cut(NamedTuple):
    """How a line of devices holds dimension `dim`. The tile at place p starts at p * `step`, and
    all are as long as the last, so they overlap if the dimension has more than the steps cover.

    Attributes:
        summed: whether what overlaps is addends, as in a gradient, and not copies.
        place: for a thin slice of either end, the one place that has it. There it is whole.
    """

    line: Line
    dim: int
    step: int
    summed: bool = False
    place: int | None = None


def resize(
    edges: Sequence[Edges],
    cuts: Sequence[tuple[Cut, Cut]],
    platform: str,
    x: jax.Array,
    *rest: jax.Array,
) -> jax.Array:
    """A slice, or a pad with the value in `rest`. Each line has its cut before and after."""
    dtype, lowering = x.dtype, lowering_for(platform, x.dtype)
    x, fill = map(lowering.encode, [x, *(rest or [jnp.zeros((), dtype)])])
    for d, (low, high, gap, stride) in enumerate(edges):
        for old, new in (pair for pair in cuts if pair[0].dim == d):
            line, others = old.line, (old.line.size - 1) * old.step
            if old.place is None and new.place is not None:
                low, high = (low + others, high) if new.place else (low, high + others)
            elif old.place is not None and new.place is None:
                place = 0 if low + x.shape[d] <= old.step else line.size - 1
                x = line.send(x, [(old.place, place)], platform, fill)
                low, high = (low - others, high) if place else (low, high - others)
            elif old.place is None and old.summed:
                x = lowering.encode(_added(lowering.decode(x, dtype), old, -low, -high, platform))
            elif old.place is None and not (new.summed or gap) and max(low, high) > 0:
                sides = (jnp.broadcast_to(fill, _with(x.shape, d, n)) for n in (low, high))
                x, low, high = join(old, (False, False), 1, platform, next(sides), x, *sides), 0, 0
        if max(low, high, gap) > 0:
            x = lax.pad(x, fill, _with([(0, 0, 0)] * x.ndim, d, (low, high, gap)))
        else:
            x = lax.slice_in_dim(x, -low, x.shape[d] + high, stride, d)
    return lowering.decode(x, dtype)


def join(cut: Cut, far: Sequence[bool], main: int, platform: str, *pieces: jax.Array) -> jax.Array:
    """The tile `pieces[main]` between ghost cells. Past the array's ends those are the other
    pieces, which the device at that end has, or if they are `far` the one at the other end."""
    dtype, lowering = pieces[0].dtype, lowering_for(platform, pieces[0].dtype)
    pieces = tuple(map(lowering.encode, pieces))
    x, (line, d, step, *_), parts = pieces[main], cut, [pieces[main]]
    for side, wraps, at in zip((-1, 1), far, (main - 1, main + 1), strict=True):
        if 0 <= at < len(pieces) and (width := pieces[at].shape[d]):
            start, end = (step - width, 0) if side < 0 else (x.shape[d] - step, line.size - 1)
            edge = lax.slice_in_dim(x, start, start + width, axis=d)
            if wraps:
                edge = jnp.where(line.place() == line.size - 1 - end, pieces[at], edge)
            pairs = [((p + side) % line.size, p) for p in range(line.size) if wraps or p != end]
            parts.insert(len(parts) * (side > 0), line.send(edge, pairs, platform, pieces[at]))
    return lowering.decode(jnp.concatenate(parts, d), dtype)


def total(lines: Sequence[Line], platform: str, x: jax.Array) -> jax.Array:
    axes = tuple(axis for line in lines for axis in line.axes)
    return Line(lines[0].mesh, axes).reduce(lax.psum, x)


def _added(x: jax.Array, cut: Cut, low: int, high: int, platform: str) -> jax.Array:
    """The addends that are about to be cropped, added to those that the neighbours keep."""
    (line, d, step, *_), size, zero, result = cut, x.shape[cut.dim], jnp.zeros((), x.dtype), x
    for side, start, width in (-1, 0, low), (1, size - high, high):
        if width > 0:
            edge, at = lax.slice_in_dim(x, start, start + width, axis=d), start - side * step
            got = line.shift(edge, side, platform, zero)
            result += lax.pad(got, zero, _with([(0, 0, 0)] * x.ndim, d, (at, size - at - width, 0)))
    return result


def _with(entries: Sequence[Any], d: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:d], entry, *entries[d + 1 :])
