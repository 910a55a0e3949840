"""One of two JAX processes, each with two devices: `jax_process.py PORT NUMBER`."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import multihost_utils
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax_helpers import assert_holds, bytes_written, grid, noise, numbers, planned

import redist
from redist import RedistError, audit, estimate, jit, redistribute
from redist._jax import request

address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

mesh, value = grid("auto", (2, 2)), noise((64, 64), jnp.float32)
src, dst = NamedSharding(mesh, P("x", "y")), NamedSharding(mesh, P(None, ("y", "x")))
x = redistribute(value, src)
assert_holds(x, value, src)
assert_holds(redistribute(jnp.asarray(value), src), value, src)

# Within one program: eagerly, with the source found inside jit, and by a given plan.
assert_holds(redistribute(x, dst), value, dst)
assert_holds(jax.jit(lambda x: redistribute(x, dst))(x), value, dst)
plan = planned(value.shape, src, dst, value.dtype, strategy="exchange")
assert_holds(redistribute(x, dst, plan=plan), value, dst)

# Another order, the devices of one process, and one of each; then back.
for ids in ([3, 1, 0, 2], [2, 3], [0, 2]):
    there = NamedSharding(grid("auto", (len(ids),), ("z",), ids), P(None, "z"))
    y = redistribute(x, there, max_temp_bytes=2**12)
    assert_holds(y, value, there)
assert_holds(redistribute(y, src, donate=True), value, src)

# From one process to the other, and a move within one that the other only watches.
first, second = (grid("auto", (2,), ("z",), ids) for ids in ([0, 1], [2, 3]))
y = redistribute(value, NamedSharding(first, P("z")))
for there in (NamedSharding(first, P(None, "z")), NamedSharding(second, P())):
    assert_holds(redistribute(y, there), value, there)

# Weight sync, into the last results: to the other process, to both, and in chunks.
weights = [noise((16 * n, 32), jnp.float32) for n in (1, 1, 2, 8)]
weights = [np.nan_to_num(w, posinf=1, neginf=1).clip(1e-9, 1e9) for w in weights]
for trainer, ids, budget in [(first, [2, 3], None), (mesh, [3, 0], None), (mesh, [2, 3], 2**13)]:
    sampler = grid("auto", (2,), ("z",), ids)
    places = [NamedSharding(sampler, spec) for spec in (P(), P("z"), P(None, "z"), P(None, "z"))]
    old = [
        jax.ShapeDtypeStruct(w.shape, jnp.bfloat16, sharding=place)
        for w, place in zip(weights, places, strict=True)
    ]
    for step in range(3):
        held = redistribute(
            [w * step for w in weights], NamedSharding(trainer, P(trainer.axis_names))
        )
        new = redistribute(held, old, out=old if step else None, max_temp_bytes=budget)
        for y, w, place in zip(new, weights, places, strict=True):
            assert_holds(y, (w * step).astype(jnp.bfloat16), place)
        assert not step or all(leaf.is_deleted() for leaf in old)
        old = new

# Replicas in the other process: the socket carries the array once, also in chunks or uneven shares.
for shape, budget in [((512, 512), None), ((512, 512), 2**18), ((513, 511), None)]:
    large, there = numbers(*shape), NamedSharding(second, P())
    y = redistribute(large, NamedSharding(first, P() if shape[0] % 2 else P("z")))
    assert_holds(redistribute(y, there, max_temp_bytes=budget), large, there)
    written = bytes_written(redistribute, y, there, max_temp_bytes=budget)
    size = estimate(y, there, max_temp_bytes=budget)
    assert size.network_bytes == pytest.approx(large.nbytes / 2, rel=0.01)
    assert number or written is None or written == pytest.approx(large.nbytes, rel=0.05), written

# An estimate's total is what both processes write, for a tree whose leaves take several ways.
tree = redistribute([numbers(512, 512)] * 3, [src, src, NamedSharding(first, P("z"))])
places = [dst, NamedSharding(second, P("z")), NamedSharding(mesh, P("y"))]
like = [jax.ShapeDtypeStruct((512, 512), jnp.float16, sharding=place) for place in places]
redistribute(tree, like)
if written := bytes_written(redistribute, tree, like):
    total = re.search(r"from other hosts .* ([\d.]+) ([KM])iB", str(estimate(tree, like)))
    estimated = float(total[1]) * {"K": 2**10, "M": 2**20}[total[2]]
    both = multihost_utils.process_allgather(np.int32(written)).sum()
    assert both == pytest.approx(estimated, rel=0.05), (both, estimated)

# A leaf that is in place, in a process that has no part in it too.
whole = redistribute(value, NamedSharding(mesh, P()))
old = redistribute(0 * numbers(64, 64), NamedSharding(second, P()))
assert_holds(redistribute(whole, old, out=old), value, NamedSharding(second, P()))
assert_holds(redistribute(whole, NamedSharding(second, P())), value, NamedSharding(second, P()))

# A device layout, which a process without such a tile cannot see. And an array without elements.
by_columns = Format(Layout((1, 0)), NamedSharding(second, P("z")))
old = redistribute(x, by_columns)
y = redistribute(x, old, out=old)
assert_holds(y, value, by_columns.sharding)
assert all(tile.data.format.layout.major_to_minor == (1, 0) for tile in y.addressable_shards)
assert_holds(redistribute(redistribute(numbers(0, 8), src), dst), numbers(0, 8), dst)

values = [numbers(4 * n, 8) for n in range(1, 5)]
tree = redistribute(values, src)
for y, small in zip(redistribute(tree, dst, donate=True), values, strict=True):
    assert_holds(y, small, dst)
assert all(leaf.is_deleted() for leaf in tree)

# Halos: filled, updated in place, and added inside jit. Both processes must ask for the same.
rows = NamedSharding(mesh, P(("x", "y")))
halo = redist.CustomLayout.with_halo(redist.Layout.from_jax(rows, (8,)), 1, periodic=True)
index = (np.arange(0, 8, 2)[:, None] + np.arange(-1, 3)).ravel() % 8
padded = redistribute(redistribute(numbers(8), halo), halo, src=halo, donate=True)
assert_holds(padded, numbers(8)[index], rows)
add = functools.partial(redistribute, dst=rows, src=halo, op="add")
for how in (add, jax.jit(add)):
    assert_holds(how(padded), 2 * numbers(8), rows)
with pytest.raises(RedistError, match="give all the same arguments"):
    add(padded, op=("copy", "add")[number])

# One process alone may lower and audit.
if jax.process_index() == 0:
    jax.jit(lambda x: redistribute(x, dst, strategy="exchange")).lower(x)
    assert audit(lambda x: redistribute(x, dst, strategy="collectives"), x).traffic_bytes

for how in (lambda f: f, jax.jit):
    with pytest.raises(RedistError, match="copies within one process"):
        how(lambda x: redistribute(x, dst, strategy="direct"))(x)
with pytest.raises(RedistError, match="copies within one process"):
    jit(lambda x: x, out_shardings=dst, strategy="direct")(x)

assert [request.host(device) for device in mesh.devices.flat] == [0, 0, 1, 1]
with pytest.raises(RedistError, match="which the other processes of dst cannot know of"):
    redistribute(jax.device_put(np.zeros((4, 4)), jax.local_devices()[0]), src)
print("all exact")
