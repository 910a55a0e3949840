"""One rule for each native collective. A rule maps the tile before a step to the tile after it.

Uneven tiles are padded to the largest. Narrow types come and go as bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import boxes, wire
from redist.backends.jax.devices import Devices
from redist.typesys import Factor, Step, dtypes, routes
from redist.typesys import factors as digits
from redist.typesys.steps import Kind

_Map = Callable[[jax.Array], jax.Array]


def _among(step: Step, devices: Devices) -> dict[str, Any]:
    groups = devices.ranks(step.before.mesh.ids[routes.groups(step)])
    return {"axis_name": devices.axes, "axis_index_groups": groups.tolist()}


def _padded(step: Step, tile: jax.Array) -> jax.Array:
    """The tile, large enough for every receiver to have a whole piece."""
    pieces = zip(step.gained, step.after.tile_shape, tile.shape, strict=True)
    return boxes.resize(tile, [digits.size(f) * new if f else old for f, new, old in pieces])


def _take_apart(step: Step, tile: jax.Array) -> jax.Array:
    """The pieces of `tile`, stacked in the order of the members that they go to."""
    piece = routes.piece_shape(step)
    labels: list[Factor | int] = []  # each dimension as its gained factors, then its piece
    for d, gained in enumerate(step.gained):
        labels += [*gained, d]
    shape = [piece[x] if isinstance(x, int) else x.size for x in labels]
    order = [labels.index(x) for x in (*step.factors, *range(len(piece)))]
    return _padded(step, tile).reshape(shape).transpose(order).reshape(step.group_size, *piece)


def _put_together(step: Step, pieces: jax.Array) -> jax.Array:
    """The tile made of `pieces`, which are stacked in the order of the members that sent them."""
    piece, rank = pieces.shape[1:], pieces.ndim - 1
    counts = [digits.size(lost) for lost in step.lost]
    order = [axis for d in range(rank) for axis in (d, rank + d)]
    tile = pieces.reshape((*counts, *piece)).transpose(order)
    whole = [count * length for count, length in zip(counts, piece, strict=True)]
    return boxes.resize(tile.reshape(whole), step.after.tile_shape)


def _slice(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    start = routes.read_offset(step, devices.position(step.after.mesh))
    return boxes.Tile.of(_padded(step, tile)).read(start, step.after.tile_shape)


def _all_gather(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    return _put_together(step, _gathered(step, tile, devices))


def _gathered(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    """Every member's tile, stacked. It travels flat, which leaves XLA no layout to change."""

    def gather(x: jax.Array) -> jax.Array:
        flat = lax.all_gather(x.ravel(), tiled=True, **_among(step, devices))
        return jnp.reshape(flat, (step.group_size, *x.shape))

    return wire.send(gather, tile, step.dtype, tile.ndim)


def _swapped(step: Step, pieces: jax.Array, devices: Devices) -> jax.Array:
    """The piece that each member had for this device, stacked."""
    swap = functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, **_among(step, devices))
    return wire.send(swap, pieces, step.dtype, pieces.ndim - 1)


def _all_to_all(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    return _put_together(step, _swapped(step, _take_apart(step, tile), devices))


def _permute(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    senders, receivers = routes.pairs(step)
    return wire.send(lambda x: devices.permute(x, senders, receivers), tile, step.dtype, tile.ndim)


def _reduce_scatter(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    native = functools.partial(lax.psum_scatter, **_among(step, devices))
    return _sum(step, _take_apart(step, tile), native, lambda x: _sum_pieces(step, x, devices))


def _all_reduce(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    def by_pieces(x: jax.Array) -> jax.Array:
        n = step.group_size
        pieces = boxes.resize(x.ravel(), [x.size + -x.size % n]).reshape(n, -1)
        flat = _gathered(step, _sum_pieces(step, pieces, devices), devices).ravel()
        return flat[: x.size].reshape(x.shape)

    return _sum(step, tile, functools.partial(lax.psum, **_among(step, devices)), by_pieces)


def _sum(step: Step, bits: jax.Array, native: _Map, by_pieces: _Map) -> jax.Array:
    """The native sum, except where that would send a narrow type wide."""

    def as_numbers(bits: jax.Array) -> jax.Array:
        return wire.to_bits(native(wire.from_bits(bits, step.dtype)))

    if step.dtype == jnp.bfloat16:
        summed: jax.Array = lax.platform_dependent(bits, cpu=by_pieces, default=as_numbers)
        return summed
    return by_pieces(bits) if dtypes.narrow(step.dtype) else native(bits)


def _sum_pieces(step: Step, pieces: jax.Array, devices: Devices) -> jax.Array:
    """A reduce-scatter of a narrow type: the addends travel as bits, and are added up wide."""
    addends = wire.from_bits(_swapped(step, pieces, devices), step.dtype)
    wide = addends.astype(jnp.int32 if jnp.issubdtype(step.dtype, jnp.integer) else jnp.float32)
    return wire.to_bits(wide.sum(axis=0).astype(step.dtype))


RULES: dict[Kind, Callable[[Step, jax.Array, Devices], jax.Array]] = {
    "slice": _slice,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "permute": _permute,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _all_reduce,
}
