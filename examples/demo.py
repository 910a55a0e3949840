"""A reshard for which XLA gathers the whole array, beside redist's, on 8 simulated CPU devices."""

import statistics
import time

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import redist

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

mesh = jax.make_mesh((4, 2), ("x", "y"))
src = NamedSharding(mesh, P("y", None, "x"))
dst = NamedSharding(mesh, P(None, ("x", "y"), None))
whole = np.random.default_rng(0).random((256, 256, 256), np.float32)
x = jax.device_put(whole, src)

layouts = (redist.Layout.from_jax(sharding, x.shape) for sharding in (src, dst))
print(redist.plan(*layouts, dtype=x.dtype), end="\n\n")

moves = {"XLA": lambda x: jax.reshard(x, dst), "redist": lambda x: redist.redistribute(x, dst)}
programs = {name: jax.jit(move).lower(x).compile() for name, move in moves.items()}
for shard in programs["redist"](x).addressable_shards:
    np.testing.assert_array_equal(shard.data, whole[shard.index])
print("Every device holds the right values.")

times = {name: [] for name in programs}
for _ in range(7):
    for name, program in programs.items():
        start = time.perf_counter()
        program(x).block_until_ready()
        times[name].append(time.perf_counter() - start)
for name, program in programs.items():
    scratch = program.memory_analysis().temp_size_in_bytes / 2**20
    milliseconds = 1e3 * statistics.median(times[name])
    print(f"{name:>6}: {milliseconds:6.1f} ms, {scratch:5.1f} MiB of temporaries a device")
