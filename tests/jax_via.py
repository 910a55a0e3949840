"""One of two JAX processes, each with two devices, under `via`: `jax_via.py PORT NUMBER`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax_helpers import assert_holds, bytes_written, grid, numbers

from redist import RedistError, estimate, redistribute

address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

first, second = (grid("auto", (2,), ("z",), ids) for ids in ([0, 1], [2, 3]))
both = grid("auto", (2, 2), ("x", "z"))
values = {"w": numbers(2, 256, 512) % 251, "embed": numbers(600, 512) % 251}


def convert(t):
    xp = t["w"].__array_namespace__()
    made = [
        xp.concatenate([t["w"][0], t["w"][1]]),
        t["w"][1].T,
        xp.pad(t["embed"], [(0, 168), (0, 0)]),
    ]
    return [y.astype(jnp.bfloat16) for y in made]


def check(results, dst):
    for y, expected in zip(results, convert(values), strict=True):
        assert_holds(y, expected, dst)


# To the other process, the socket carries what is read once: split, replicated, or in chunks.
x = redistribute(
    values, {"w": NamedSharding(first, P(None, "z")), "embed": NamedSharding(first, P("z"))}
)
needed = 2 * (3 * 256 * 512 + 600 * 512)
for spec, budget in [(P("z"), None), (P(), None), (P("z"), 2**20)]:
    dst, options = NamedSharding(second, spec), {"via": convert, "max_temp_bytes": budget}
    old = redistribute(x, dst, **options)
    check(redistribute(x, dst, out=old, **options), dst)
    assert all(y.is_deleted() for y in old)
    written = bytes_written(redistribute, x, dst, **options)
    assert number or written is None or needed <= written < 1.05 * needed
    assert estimate(x, dst, **options).sent_bytes >= needed / 2

# From NumPy, and within one mesh of both: eagerly, in jit, and back to one process.
dst = NamedSharding(both, P("x", "z"))
check(redistribute(values, dst, via=convert), dst)
x = redistribute(x, NamedSharding(both, P("z", "x")), donate=True)
check(redistribute(x, dst, via=convert), dst)
check(jax.jit(lambda x: redistribute(x, dst, via=convert))(x), dst)
check(
    redistribute(x, NamedSharding(first, P()), via=convert, donate=True), NamedSharding(first, P())
)
assert x["w"].is_deleted()

# Only the trainer has anything to donate.
plain = [numbers(256, 256), -numbers(256, 256)]
x, there = redistribute(plain, NamedSharding(first, P("z"))), NamedSharding(second, P("z"))


def scaled(t):
    return [x.T * scale for scale in (2, 3) for x in t]


for y, e in zip(redistribute(x, there, via=scaled, donate=not number), scaled(plain), strict=True):
    assert_holds(y, e, there)

# Functions that differ, and one that is refused in one process, are errors in both.
x = redistribute(numbers(8, 8), dst)
with pytest.raises(RedistError, match="give all the same arguments"):
    redistribute(x, dst, via=lambda x: jnp.roll(x, 1 + number, 0))
with pytest.raises(RedistError, match="via cannot run sort"):
    redistribute(x, dst, via=jnp.sort if number else jnp.flip)
with pytest.raises(RedistError, match="has other values"):
    redistribute(numbers(8, 8) + number, dst, via=jnp.flip)
assert_holds(redistribute(x, dst, via=jnp.flip), np.flip(numbers(8, 8)), dst)
print("all exact")
