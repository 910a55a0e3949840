"""What the tests of the JAX front end share. The oracle is NumPy and JAX's own index maps."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

import redist
from redist._xla import hlo
from redist.backends import reference
from redist.backends.jax.program import run_tile
from redist.typesys import dtypes

TYPES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def grid(kind="auto", shape=(4, 2), names=("x", "y"), ids=None):
    ids = range(np.prod(shape)) if ids is None else ids
    devices = np.array([jax.devices()[i] for i in ids]).reshape(shape)
    return Mesh(devices, names, axis_types=TYPES[kind][: len(shape)])


def numbers(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def noise(shape, dtype):
    """Random bit patterns, so NaNs with payloads and subnormals too."""
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    top = 2 if dtype.name == "bool" else 2 ** min(dtypes.bits(dtype), 8)
    return random.integers(0, top, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)


def put(value, mesh, spec, **memory):
    return jax.device_put(value, NamedSharding(mesh, spec, **memory))


def partial_sums(mesh, spec):
    """An 8 x 16 array laid out by `spec`, which is unreduced over x, and its value."""
    a, b = numbers(8, 4) % 5, numbers(4, 16) % 7
    rows, columns = (*spec.partitions, None, None)[:2]
    with jax.set_mesh(mesh):
        operands = put(a, mesh, jax.P(rows, "x")), put(b, mesh, jax.P("x", columns))
        return jnp.dot(*operands, out_sharding=spec), a @ b


def assert_holds(result, expected, sharding):
    """Every device, replicas too, holds the very bytes that `sharding` gives it."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.sharding.is_equivalent_to(sharding, expected.ndim)
    boxes = sharding.addressable_devices_indices_map(expected.shape)
    assert {shard.device for shard in result.addressable_shards} == set(boxes)
    for shard in result.addressable_shards:
        assert (
            np.asarray(shard.data).tobytes() == np.asarray(expected[boxes[shard.device]]).tobytes()
        )


def traffic(fun, *args):
    """What the busiest device receives in the compiled program."""
    return hlo.traffic_bytes(jax.jit(fun).lower(*args).compile().as_text())


def bytes_written(fun, *args, **options):
    """What this process writes to its sockets in a call that all make; None but on Linux."""

    def count():
        multihost_utils.sync_global_devices("count")
        with contextlib.suppress(OSError):
            return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = count()
    jax.block_until_ready(fun(*args, **options))
    return (after := count()) and after - before


def planned(shape, src, dst, dtype="float32", **options):
    layouts = (redist.Layout.from_jax(sharding, shape) for sharding in (src, dst))
    return redist.plan(*layouts, dtype, **options)


def run_on_tiles(plan, tiles, platform="cpu"):
    """Run the lowering for `platform`, compare its bits with the reference's, and return it."""
    src, dst, names = plan.src, plan.dst, tuple(plan.src.mesh.shape)
    grid = np.array(jax.devices()[: src.mesh.size]).reshape(tuple(src.mesh.shape.values()))
    sharding = jax.NamedSharding(jax.sharding.Mesh(grid, names), jax.P(names))
    padded = np.zeros((src.mesh.size, *src.tile_shape), plan.dtype)
    for row, device in enumerate(src.mesh.devices):
        padded[(row, *map(slice, tiles[device].shape))] = tiles[device]
    rows = src.tile_shape or (1,)
    x = jax.device_put(padded.reshape(src.mesh.size * rows[0], *rows[1:]), sharding)

    @jax.jit
    @jax.shard_map(
        mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
    )
    def move(tile):
        return run_tile(plan, tile.reshape(src.tile_shape), names, platform).reshape(
            dst.tile_shape or (1,)
        )

    result = np.asarray(move(x)).reshape(src.mesh.size, *dst.tile_shape)
    expected = reference.run(plan, tiles)
    for row, device in enumerate(src.mesh.devices):
        real = result[(row, *map(slice, expected[device].shape), ...)]
        assert real.tobytes() == expected[device].tobytes(), f"device {device} of\n{plan}"
    return move.lower(x).compile()
