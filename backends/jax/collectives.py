"""One rule for each native collective. A rule maps the tile before a step to the tile after it.

Uneven tiles are padded to the largest. Narrow types come as bits, except to the rules that sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from redist.backends.jax import boxes, wire
from redist.backends.jax.devices import Devices
from redist.typesys import Step, routes
from redist.typesys import factors as digits
from redist.typesys.steps import Kind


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
    labels = [x for d, gained in enumerate(step.gained) for x in (*gained, d)]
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
    return boxes.read(_padded(step, tile), start, step.after.tile_shape)


def _all_gather(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    gather = functools.partial(lax.all_gather, **_among(step, devices))
    return _put_together(step, wire.send(gather, tile, step.dtype, tile.ndim))


def _all_to_all(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    swap = functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, **_among(step, devices))
    return _put_together(step, wire.send(swap, _take_apart(step, tile), step.dtype, tile.ndim))


def _permute(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    senders, receivers = routes.pairs(step)
    return wire.send(lambda x: devices.permute(x, senders, receivers), tile, step.dtype, tile.ndim)


def _reduce_scatter(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    summed: jax.Array = lax.psum_scatter(_take_apart(step, tile), **_among(step, devices))
    return summed


def _all_reduce(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    summed: jax.Array = lax.psum(tile, **_among(step, devices))
    return summed


RULES: dict[Kind, Callable[[Step, jax.Array, Devices], jax.Array]] = {
    "slice": _slice,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "permute": _permute,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _all_reduce,
}
