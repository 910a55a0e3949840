"""Plans whose source or target is in host memory.

An accelerator takes such a tile through device memory chunk by chunk. Nothing is done to it but to
read and write boxes, which XLA turns into transfers.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.sharding import Sharding

from redist.backends.jax import compat, cpu_xla, program
from redist.backends.jax.collectives import Devices
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Plan, chunks
from redist.typesys.layout import Shape
from redist.typesys.transfers import Transfers

Space: Any = jax.memory.Space


def in_host_memory(sharding: Sharding) -> bool:
    return sharding.memory_kind not in (None, "device")


def has_device_memory(platform: str) -> bool:
    """Whether host memory is another memory. On a CPU, all kinds are one."""
    return platform != "cpu"


def put(x: jax.Array, space: Any) -> jax.Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


class HostTile(Tile):
    """A tile in any memory, whose boxes come and go as bits in device memory."""

    def read(self, start: Start, extent: Shape) -> jax.Array:
        return cpu_xla.to_bits(put(super().read(start, extent), Space.Device))

    def write(self, start: Start, box: jax.Array) -> Self:
        box = cpu_xla.from_bits(box, self.array.dtype)
        return super().write(start, put(box, jax.typeof(self.array).memory_space))


def run_tile(plan: Plan, tile: jax.Array, axis_names: Sequence[str], *, space: Any) -> jax.Array:
    """Like `program.run_tile`, from whichever memory holds `tile` into `space`."""
    if not plan.steps or not plan.dst.tile_size:
        return put(program.run_tile(plan, tile, axis_names), space)

    def blank(shape: Shape) -> jax.Array:
        return put(lax.empty(shape, tile.dtype), space)

    return program.run_chunks(plan, tile, Devices.of(plan.src.mesh, axis_names), HostTile, blank)


def from_numpy(plan: Plan, aval: ShapedArray, dst: Sharding) -> Callable[[Any], jax.Array]:
    """A plan from a replicated source, which is a value on each process's host: it only slices.

    An array without elements is such a value, wherever it lies.
    """
    starts = {row[1]: row[2] for step in plan.steps for row in Transfers.of(step).rows()}
    devices = [device for device in compat.device_order(dst) if device in dst.addressable_devices]
    boxes = [chunks.box(starts.get(d.id, [0] * aval.ndim), plan.dst.tile_shape) for d in devices]
    result = compat.array_type(aval, dst)

    def run(value: Any) -> Any:
        whole = np.asarray(value) if aval.size else np.empty(aval.shape, aval.dtype)
        tiles = [np.asarray(whole[box], aval.dtype) for box in boxes]
        return compat.from_host(result, dst, tiles, devices)

    return run
