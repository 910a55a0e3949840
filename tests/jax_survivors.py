"""One of three JAX processes, of which the middle one dies: `jax_survivors.py PORT NUMBER DIR`."""

import fcntl
import os
import sys

import jax
import numpy as np
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax_helpers import assert_holds, grid, numbers

from redist import Layout, redistribute
from redist.backends.jax import compat, store

address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize(address, 3, number, coordinator_bind_address=address)
store.PATIENCE_MS = 30_000

# The kernel frees a lock when its holder is gone, which no message of the holder's can say.
locks = [os.open(f"{sys.argv[3]}/{process}.lock", os.O_CREAT) for process in range(3)]
fcntl.flock(locks[number], fcntl.LOCK_EX)


def die(*readers):
    """Exit without JAX, which would wait for the dead, once `readers` have what we sent them."""
    for reader in readers:
        compat.key_value_store().blocking_key_value_get(f"{reader} has {number}", store.PATIENCE_MS)
    print("all exact", flush=True)
    os._exit(0)


def outlive(process):
    compat.key_value_store().key_value_set(f"{number} has {process}", "")
    fcntl.flock(locks[process], fcntl.LOCK_SH)


value, devices = numbers(24, 48), np.array(jax.devices())
sources = [
    NamedSharding(grid("auto", (3, 2)), P("y")),
    NamedSharding(grid("explicit", (2, 3), ids=[0, 2, 4, 1, 3, 5]), P(None, "x")),
    NamedSharding(Mesh(devices.reshape(1, 3, 2), ("x", "r", "y")), P()),
    # Each survivor has one of two tiles; then they have one tile thrice and the other once.
    NamedSharding(grid("auto", (2, 3), ids=[0, 1, 2, 3, 4, 5]), P("x")),
    NamedSharding(grid("auto", (2, 3), ids=[0, 1, 4, 2, 3, 5]), P("x")),
]
tree = redistribute([value] * len(sources), sources)
both = NamedSharding(grid("auto", (2, 2), ids=[0, 1, 4, 5]), P("y", "x"))
spare = redistribute(tree, sources)
multihost_utils.sync_global_devices("loaded")

if number == 1:
    # It waits for nobody: the others call only when it has returned.
    for y in redistribute(spare, both, donate=True):
        assert y.sharding == both and not y.addressable_shards
    assert all(leaf.is_deleted() for leaf in spare)
multihost_utils.sync_global_devices("returned")
if number == 1:
    die(0, 2)
outlive(1)

for y in redistribute(tree, both, src=sources):
    assert_holds(y, value, both)
assert_holds(redistribute(tree[0], Layout.from_jax(both, value.shape)), value, both)
with jax.set_mesh(both.mesh):
    assert_holds(redistribute(tree[0], both.spec), value, both)

assert_holds(redistribute(tree[0], both, via=lambda x: x.T), value.T, both)

# Each survivor by itself, and in its own time.
own = NamedSharding(Mesh(jax.local_devices(), ("z",)), P(None, "z"))
for _ in range(1 + number):
    for y in redistribute(tree[:3], own):
        assert_holds(y, value, own)
assert (np.asarray(redistribute(tree[0], jax.local_devices()[1])) == value).all()

old = redistribute([0 * value.astype("f2")] * len(tree), both)
for y in redistribute(spare, old, out=old, donate=True, max_temp_bytes=2**16):
    assert_holds(y, value.astype("f2"), both)
assert all(leaf.is_deleted() for leaf in spare + old)

if number == 2:
    die(0)
outlive(2)  # process 0 runs the store, and JAX aborts a process that loses it
die()
