"""The plain lowering: the dtype as it is, and native tiled collectives on the tile as it is.

A step's rule has the name of its kind, and maps the tile before it to the tile after it. Uneven
tiles are padded to the largest. A compiler that needs something else has a subclass.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from redist.backends.jax import slices
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile, View
from redist.typesys import Step, SubAxis, dtypes, indexing, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.subaxes import SubAxes

Collective = Callable[[jax.Array], jax.Array]


class Lowering:
    view: ClassVar[type[View]] = View

    # Elements and tiles.

    def encode(self, x: jax.Array) -> jax.Array:
        """`x` in the type that it moves as."""
        return x

    def decode(self, x: jax.Array, dtype: DType) -> jax.Array:
        return x

    def send(self, collective: Collective, x: jax.Array, dtype: DType, rank: int) -> jax.Array:
        """Apply `collective` to messages, which make up the last `rank` dimensions of `x`."""
        return collective(x)

    def tile(self, x: jax.Array, smallest: Shape | None = None) -> Tile:
        """`x`, to read and write encoded boxes of, none smaller than `smallest`."""
        return Tile(self.encode(x), x.shape)

    def writable(self, x: jax.Array) -> jax.Array:
        """`x` in a type of which `tile` can overwrite a box."""
        return self.encode(x)

    def blank(self, shape: Shape, like: jax.Array, *, recast: bool = False) -> jax.Array:
        """An array to write boxes of `like` into. `recast` is the schedule's."""
        return self.empty(shape, self.encode(like).dtype)

    def empty(self, shape: Shape, dtype: DType) -> jax.Array:
        blank: jax.Array = lax.empty(shape, dtype)
        return blank

    def offsets(self, start: Start, dtype: DType, devices: Devices) -> Start:
        """Where a chunk starts, as its boxes are to be told."""
        return start

    def fuses_copies(self, dtype: DType) -> bool:
        """Whether a box goes from one tile to another with no buffer in between."""
        return True

    def pinned(self, chunk: jax.Array) -> jax.Array:
        """A chunk as it enters or leaves its steps, lest XLA give their layout to a whole tile."""
        return slices.row_major(chunk)

    def in_turn(self, source: Tile, target: Tile) -> tuple[Tile, Tile]:
        """Both tiles, once `target` is written, so that the next round reuses the buffers."""
        old, new = lax.optimization_barrier((source.array, target.array))
        return replace(source, array=old), replace(target, array=new)

    def apart(self, values: Any) -> Any:
        """`values`, whose users are not fused with what makes them."""
        return lax.optimization_barrier(values)

    # The rules.

    def slice(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        start = indexing.read_offset(step, devices.position(step.after.mesh))
        return self.tile(padded(step, tile)).read(start, step.after.tile_shape)

    def permute(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        senders, receivers = indexing.pairs(step)
        send = functools.partial(devices.permute, senders=senders, receivers=receivers)
        return self.send(send, tile, step.dtype, tile.ndim)

    def all_gather(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        if (joined := self.grows_along(step, step.lost)) is None:
            return self.put_together(step, self.gathered(step, tile, devices))
        tile = lax.all_gather(tile, axis=joined, tiled=True, **devices.among(step))
        return slices.resize(tile, step.after.tile_shape)

    def all_to_all(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        cut, joined = self.tiled(step, step.gained), self.tiled(step, step.lost)
        if cut is None or joined is None:
            return self.put_together(step, self.swapped(step, self.take_apart(step, tile), devices))
        among = devices.among(step)
        tile = lax.all_to_all(
            padded(step, tile), split_axis=cut, concat_axis=joined, tiled=True, **among
        )
        return slices.resize(tile, step.after.tile_shape)

    def reduce_scatter(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        if not self.adds(step.dtype):
            return self._added(step, self.take_apart(step, tile), devices, step.after.tile_shape)
        cut = self.grows_along(step, step.gained)
        addends = self.take_apart(step, tile) if cut is None else padded(step, tile)
        tile = lax.psum_scatter(
            addends, scatter_dimension=cut or 0, tiled=True, **devices.among(step)
        )
        return tile.reshape(step.after.tile_shape)

    def all_reduce(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        if self.adds(step.dtype):
            total: jax.Array = lax.psum(tile, **devices.among(step))
            return total
        n = step.group_size
        messages = slices.resize(tile.ravel(), [tile.size + -tile.size % n]).reshape(n, -1)
        sums = self.gathered(step, self._added(step, messages, devices, (-1,)), devices)
        return sums.ravel()[: tile.size].reshape(tile.shape)

    def unreduce(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        position = devices.position(step.before.mesh)
        if step.emptied:
            tile = jnp.where(indexing.replica(step, position) == 0, tile, jnp.zeros_like(tile))
        whole = [subaxes.size(lost) * n for lost, n in zip(step.lost, tile.shape, strict=True)]
        zeros = self.tile(jnp.zeros(whole, tile.dtype))
        framed = zeros.write(indexing.write_offset(step, position), tile)
        return slices.resize(framed.array, step.after.tile_shape)

    def adds(self, dtype: DType) -> bool:
        """Whether a native sum keeps `dtype` as narrow as it is on the way."""
        return dtype == jnp.bfloat16 or not dtypes.narrow(dtype)

    def _added(self, step: Step, messages: jax.Array, devices: Devices, shape: Shape) -> jax.Array:
        """A reduce-scatter whose addends travel narrow, and are added up wide."""
        addends = self.decode(self.swapped(step, messages, devices), step.dtype)
        wide = jnp.int32 if jnp.issubdtype(step.dtype, jnp.integer) else jnp.float32
        total = addends.reshape(step.group_size, *shape).astype(wide).sum(axis=0)
        return self.encode(total.astype(step.dtype))

    # A step that no tiled collective expresses sends a stack of messages, one for each member.

    def tiled(self, step: Step, moved: Sequence[SubAxes]) -> int | None:
        """The dimension along which the members' messages lie in their order, if there is one."""
        return next((d for d, axes in enumerate(moved) if axes == step.subaxes), None)

    def grows_along(self, step: Step, moved: Sequence[SubAxes]) -> int | None:
        """The same for a gather or a reduce-scatter, but XLA's GPU compiler may copy both its
        operand and its result unless that is the first dimension. A stack costs one copy."""
        return 0 if self.tiled(step, moved) == 0 else None

    def take_apart(self, step: Step, tile: jax.Array) -> jax.Array:
        """The messages of `tile`, stacked in the order of the members that they go to."""
        message = indexing.message_shape(step)
        labels: list[SubAxis | int] = []  # each dimension as its gained sub-axes, then its message
        for d, gained in enumerate(step.gained):
            labels += [*gained, d]
        shape = [message[x] if isinstance(x, int) else x.size for x in labels]
        order = [labels.index(x) for x in (*step.subaxes, *range(len(message)))]
        return padded(step, tile).reshape(shape).transpose(order).reshape(step.group_size, *message)

    def put_together(self, step: Step, messages: jax.Array) -> jax.Array:
        """The tile made of `messages`, stacked in the order of the members that sent them."""
        message, rank = messages.shape[1:], messages.ndim - 1
        counts = [subaxes.size(lost) for lost in step.lost]
        order = [axis for d in range(rank) for axis in (d, rank + d)]
        tile = messages.reshape((*counts, *message)).transpose(order)
        whole = [count * length for count, length in zip(counts, message, strict=True)]
        return slices.resize(tile.reshape(whole), step.after.tile_shape)

    def gathered(self, step: Step, tile: jax.Array, devices: Devices) -> jax.Array:
        """Every member's tile, stacked."""
        stack: jax.Array = lax.all_gather(tile, **devices.among(step))
        return stack

    def swapped(self, step: Step, messages: jax.Array, devices: Devices) -> jax.Array:
        """The message that each member had for this device, stacked."""
        swap = functools.partial(
            lax.all_to_all, split_axis=0, concat_axis=0, tiled=True, **devices.among(step)
        )
        return self.send(swap, messages, step.dtype, messages.ndim - 1)


def padded(step: Step, tile: jax.Array) -> jax.Array:
    """The tile, large enough for every receiver to have a whole message."""
    messages = zip(step.gained, step.after.tile_shape, tile.shape, strict=True)
    return slices.resize(tile, [subaxes.size(f) * new if f else old for f, new, old in messages])
