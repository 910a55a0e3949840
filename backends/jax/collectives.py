"""One rule for each native collective. A rule maps the tile before a step to the tile after it.

Uneven tiles are padded to the largest. Narrow types come and go as bits.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist.backends.jax import cpu_xla, slices
from redist.typesys import Mesh, Step, SubAxis, dtypes, indexing, subaxes
from redist.typesys.mesh import Ints
from redist.typesys.steps import Kind


@dataclass(frozen=True)
class Devices:
    """`axes` are all manual axes, in mesh order. Along them lie the devices of `mesh`."""

    mesh: Mesh
    axes: tuple[str, ...]
    _index: Any  # this device's, found once, outside any loop

    @classmethod
    def of(cls, mesh: Mesh, axes: Sequence[str]) -> "Devices":
        return cls(mesh, tuple(axes), lax.axis_index(tuple(axes)) if mesh.size > 1 else 0)

    def ranks(self, ids: Ints) -> Ints:
        """The numbers that `lax` collectives know the devices by."""
        return self.mesh.positions(ids)

    def position(self, mesh: Mesh) -> Any:
        """This device's position in a mesh of the same devices."""
        same = mesh.order == self.mesh.order
        return self._index if same else self.own(mesh.positions(self.mesh.ids))

    def own(self, table: Ints) -> Any:
        """This device's entry in a table by rank: a plain number where all entries agree."""
        if (table == table[0]).all():
            return table[0].item()
        entries = jnp.asarray(table if table.max() >= 2**31 else table.astype(np.int32))
        return lax.dynamic_index_in_dim(
            entries, self._index, keepdims=False, allow_negative_indices=False
        )

    def permute(self, x: jax.Array, senders: Ints, receivers: Ints) -> jax.Array:
        """Send `x` between pairs of device ids."""
        if np.array_equal(senders, receivers):
            return x
        pairs = zip(self.ranks(senders).tolist(), self.ranks(receivers).tolist(), strict=True)
        received: jax.Array = lax.ppermute(x, self.axes, list(pairs))
        return received


_Map = Callable[[jax.Array], jax.Array]


def _among(step: Step, devices: Devices) -> dict[str, Any]:
    groups = devices.ranks(step.before.mesh.ids[indexing.groups(step)])
    return {"axis_name": devices.axes, "axis_index_groups": groups.tolist()}


def _padded(step: Step, tile: jax.Array) -> jax.Array:
    """The tile, large enough for every receiver to have a whole message."""
    messages = zip(step.gained, step.after.tile_shape, tile.shape, strict=True)
    return slices.resize(tile, [subaxes.size(f) * new if f else old for f, new, old in messages])


def _take_apart(step: Step, tile: jax.Array) -> jax.Array:
    """The messages of `tile`, stacked in the order of the members that they go to."""
    message = indexing.message_shape(step)
    labels: list[SubAxis | int] = []  # each dimension as its gained sub-axes, then its message
    for d, gained in enumerate(step.gained):
        labels += [*gained, d]
    shape = [message[x] if isinstance(x, int) else x.size for x in labels]
    order = [labels.index(x) for x in (*step.subaxes, *range(len(message)))]
    return _padded(step, tile).reshape(shape).transpose(order).reshape(step.group_size, *message)


def _put_together(step: Step, messages: jax.Array) -> jax.Array:
    """The tile made of `messages`, which are stacked in the order of the members that sent them."""
    message, rank = messages.shape[1:], messages.ndim - 1
    counts = [subaxes.size(lost) for lost in step.lost]
    order = [axis for d in range(rank) for axis in (d, rank + d)]
    tile = messages.reshape((*counts, *message)).transpose(order)
    whole = [count * length for count, length in zip(counts, message, strict=True)]
    return slices.resize(tile.reshape(whole), step.after.tile_shape)


def _slice(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    start = indexing.read_offset(step, devices.position(step.after.mesh))
    return cpu_xla.FlatTile.of(_padded(step, tile)).read(start, step.after.tile_shape)


def _all_gather(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    return _put_together(step, _gathered(step, tile, devices))


def _gathered(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    """Every member's tile, stacked. It travels flat, which leaves XLA no layout to change."""

    def gather(x: jax.Array) -> jax.Array:
        flat = lax.all_gather(x.ravel(), tiled=True, **_among(step, devices))
        return jnp.reshape(flat, (step.group_size, *x.shape))

    return cpu_xla.send(gather, tile, step.dtype, tile.ndim)


def _swapped(step: Step, messages: jax.Array, devices: Devices) -> jax.Array:
    """The message that each member had for this device, stacked."""
    swap = functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, **_among(step, devices))
    return cpu_xla.send(swap, messages, step.dtype, messages.ndim - 1)


def _all_to_all(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    return _put_together(step, _swapped(step, _take_apart(step, tile), devices))


def _permute(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    senders, receivers = indexing.pairs(step)
    return cpu_xla.send(
        lambda x: devices.permute(x, senders, receivers), tile, step.dtype, tile.ndim
    )


def _reduce_scatter(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    native = functools.partial(lax.psum_scatter, **_among(step, devices))
    return _sum(step, _take_apart(step, tile), native, lambda x: _sum_messages(step, x, devices))


def _all_reduce(step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
    def by_messages(x: jax.Array) -> jax.Array:
        n = step.group_size
        messages = slices.resize(x.ravel(), [x.size + -x.size % n]).reshape(n, -1)
        flat = _gathered(step, _sum_messages(step, messages, devices), devices).ravel()
        return flat[: x.size].reshape(x.shape)

    return _sum(step, tile, functools.partial(lax.psum, **_among(step, devices)), by_messages)


def _sum(step: Step, bits: jax.Array, native: _Map, by_messages: _Map) -> jax.Array:
    """The native sum, except where that would send a narrow type wide."""

    def as_numbers(bits: jax.Array) -> jax.Array:
        return cpu_xla.to_bits(native(cpu_xla.from_bits(bits, step.dtype)))

    if step.dtype == jnp.bfloat16:
        summed: jax.Array = lax.platform_dependent(bits, cpu=by_messages, default=as_numbers)
        return summed
    return by_messages(bits) if dtypes.narrow(step.dtype) else native(bits)


def _sum_messages(step: Step, messages: jax.Array, devices: Devices) -> jax.Array:
    """A reduce-scatter of a narrow type: the addends travel as bits, and are added up wide."""
    addends = cpu_xla.from_bits(_swapped(step, messages, devices), step.dtype)
    wide = addends.astype(jnp.int32 if jnp.issubdtype(step.dtype, jnp.integer) else jnp.float32)
    return cpu_xla.to_bits(wide.sum(axis=0).astype(step.dtype))


RULES: dict[Kind, Callable[[Step, jax.Array, Devices], jax.Array]] = {
    "slice": _slice,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "permute": _permute,
    "reduce_scatter": _reduce_scatter,
    "all_reduce": _all_reduce,
}
