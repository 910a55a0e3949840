"""Halos on JAX beside `ppermute`s by hand: timed on CPU devices, or compiled for a target.

python -m benchmarks.halos_jax [--target h100:8x8]
"""

import argparse
import functools
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import redist
from redist._xla import hlo

WIDTH = 2


def neighbours(forward, backward, axis):
    n = lax.axis_size(axis)
    pairs = [(i, (i + 1) % n) for i in range(n)]
    return lax.ppermute(forward, axis, pairs), lax.ppermute(
        backward, axis, [p[::-1] for p in pairs]
    )


def by_hand(way, axes, t):
    """One dimension after another, which carries the corners along."""
    t = jnp.pad(t, WIDTH) if way == "fill" else t
    for d, axis in enumerate(axes):
        n, w, before = t.shape[d], WIDTH, (slice(None),) * d
        low, first, last, high = ((*before, slice(i, i + w)) for i in (0, w, n - 2 * w, n - w))
        if way == "add":
            a, b = neighbours(t[high], t[low], axis)
            t = t.at[first].add(a).at[last].add(b)[(*before, slice(w, -w))]
        else:
            rest = (slice(w, -w),) * (t.ndim - d - 1)
            a, b = neighbours(t[last + rest], t[first + rest], axis)
            t = t.at[low + rest].set(a).at[high + rest].set(b)
    return t


def programs(way, mesh, shape):
    """redist's and the hand's, their argument, and the shape of a padded tile."""
    spec = P(*mesh.axis_names)
    tiles = jax.NamedSharding(mesh, spec)
    halo = redist.CustomLayout.with_halo(redist.Layout.from_jax(tiles, shape), WIDTH, periodic=True)
    ends = {
        "fill": (tiles, halo, "copy"),
        "update": (halo, halo, "copy"),
        "add": (halo, tiles, "add"),
    }
    src, dst, op = ends[way]
    held = shape if way == "fill" else np.multiply(halo.tile_shape, mesh.axis_sizes).tolist()
    x = jax.ShapeDtypeStruct(held, "float32", sharding=tiles)
    ours = functools.partial(redist.redistribute, dst=dst, src=src, op=op)
    hand = jax.shard_map(
        functools.partial(by_hand, way, mesh.axis_names), in_specs=spec, out_specs=spec
    )
    with jax.set_mesh(mesh):
        jits = (jax.jit(f, donate_argnums=[0] * (way == "update")) for f in (ours, hand))
        return [each.lower(x).compile() for each in jits], x, halo.tile_shape


def speed(both, x, donates):
    """The hand's median time over redist's. They run in turn, and must agree."""
    values = np.random.default_rng(0).integers(9, size=x.shape).astype(x.dtype)
    arrays, times = [jax.device_put(values.copy(), x.sharding) for _ in both], ([], [])
    for _ in range(31):
        results = []
        for program, array, own in zip(both, arrays, times, strict=True):
            start = time.perf_counter()
            results.append(program(array).block_until_ready())
            own.append(time.perf_counter() - start)
        arrays = results if donates else arrays
    np.testing.assert_array_equal(*results)
    return statistics.median(times[1]) / statistics.median(times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="64 devices, as for redist.target_devices")
    target = parser.parse_args().target
    jax.config.update("jax_num_cpu_devices", 8)
    devices = redist.target_devices(target) if target else jax.devices()
    cases = [((4, 2), (4096,) * 2), ((2, 2, 2), (256,) * 3)]
    print("redist, by hand: traffic over the ghost cells | permutes | temporaries in tiles | speed")
    for grid, shape in [((8, 8), (32768,) * 2), ((4, 4, 4), (1024,) * 3)] if target else cases:
        mesh = jax.sharding.Mesh(np.reshape(devices, grid), tuple("xyz"[: len(grid)]))
        for way in ("fill", "update", "add"):
            both, x, tile = programs(way, mesh, shape)
            size, texts = 4 * math.prod(tile), [each.as_text() for each in both]
            ghosts = size - 4 * math.prod(shape) // mesh.size
            print(
                f"{len(shape)}-D {way}:",
                *(f"{hlo.traffic_bytes(text) / ghosts:.3f}" for text in texts),
                "|",
                *(len(hlo.collectives(text)) for text in texts),
                "|",
                *(f"{each.memory_analysis().temp_size_in_bytes / size:.3f}" for each in both),
                "" if target else f"| {speed(both, x, way == 'update'):.2f}x",
            )


if __name__ == "__main__":
    main()
