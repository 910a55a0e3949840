"""One of three JAX processes that disagree in every way: `jax_agreement.py PORT NUMBER FOLDER`."""

import contextlib
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax_helpers import assert_holds, grid, numbers, planned

from redist import Layout as Tiles
from redist import RedistError, jit, redistribute, tune
from redist._jax import planners, request
from redist._pass.search import solver
from redist.backends.jax import carrier, store

address, number = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 3, number, coordinator_bind_address=address)

mesh, value, odd = grid("auto", (3, 2)), numbers(48, 48), number == 1
src, dst = NamedSharding(mesh, P("x", "y")), NamedSharding(mesh, P("y", "x"))
x = redistribute(value, src)
others = r"\[0, 2\]" if odd else r"\[1\]"


def refused(message, *args, **options):
    """With nothing lost, and the processes still in step."""
    with pytest.raises(RedistError, match=message):
        redistribute(*args, donate=True, **options)
    assert_holds(redistribute(x, dst), value, dst)


# Other arguments. Some processes have run theirs before, and one asks for no move at all.
assert_holds(redistribute(x, dst), value, dst)
for other in (NamedSharding(mesh, P(None, "x")), src):
    message = rf"^x\['w'\]: .* the processes {others} have another plan"
    refused(message, {"w": x}, other if odd else dst)
strategy = "exchange" if odd else "collectives"
refused(f"{others} have another plan", x, dst, plan=planned(x.shape, src, dst, strategy=strategy))
there = NamedSharding(grid("auto", (2,), ("z",), [0, 2]), P("z"))
refused("max_temp_bytes=3000", x, there, max_temp_bytes=3000 if odd else 1000)
refused("2 array", [x] * (1 + odd), dst)
with pytest.raises(RedistError, match="another plan"):
    tune(*(Tiles.from_jax(side, x.shape) for side in (src, dst)), "f32", strategy=strategy)

# A refusal in one process, and in all.
gone = redistribute(x, src)
gone.delete()
refused("has been deleted" if odd else "^process 1 has refused .* deleted", gone if odd else x, dst)
refused("has been deleted", gone, dst)
for message, arguments, options in [
    ("max_temp_bytes", (x, dst), {"max_temp_bytes": -1 if odd else None}),
    ("shape", (value[odd:], Tiles.from_jax(src, value.shape)), {}),
    ("does not match", ([x], [dst] * (1 + odd)), {}),
]:
    refused(message, *arguments, **options)
# The target's processes hold all of it, so process 2 hears of none of their refusals.
whole, gone = (redistribute(x, NamedSharding(mesh, P())) for _ in range(2))
gone.delete()
for arguments in [(gone if odd else whole, there), ([whole], [there] * (1 + odd))]:
    with pytest.raises(RedistError) if number < 2 else contextlib.nullcontext():
        redistribute(*arguments)
    assert_holds(redistribute(x, dst), value, dst)
# A move within one process concerns no other, even beside a shared leaf that is left alone.
with pytest.raises(RedistError, match="must be an array") if odd else contextlib.nullcontext():
    redistribute(["bad" if odd else value, x], [jax.local_devices()[0], None])
assert_holds(redistribute(x, dst), value, dst)

# Values on the host: the last element counts, and the order in memory does not.
mine = value.copy()
mine[-1, -1] += odd
for target in (src, NamedSharding(mesh, P())):
    for leaf in (mine, jax.numpy.asarray(mine)):
        refused(rf"^x\[1\]: x is on the host, .* processes {others}", [value, leaf], target)
refused("other values", float(number), NamedSharding(mesh, P()))
assert_holds(redistribute(np.asfortranarray(value) if odd else value, src), value, src)
ends = NamedSharding(grid("auto", (2,), ("z",), [0, 5]), P())
assert_holds(redistribute([value, mine], [src, ends])[1], value, ends)  # not on process 1

# A process that comes too late hears so too.
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(store, "PATIENCE_MS", 200)
    if odd:
        multihost_utils.sync_global_devices("given up")
    with pytest.raises(RedistError, match=r"the processes \[.*1.*\] have not made this call"):
        redistribute(x, dst)
    if not odd:
        multihost_utils.sync_global_devices("given up")
assert_holds(redistribute(x, dst), value, dst)

# As on GPUs, the process between a sender and a receiver runs their program too.
first, last = (NamedSharding(grid("auto", (2,), ("z",), ids), P("z")) for ids in ([1, 0], [5, 4]))
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(carrier, "_CONSECUTIVE", ("cpu",))
    assert carrier.program_devices(first.device_set | last.device_set) == jax.devices()
    assert_holds(redistribute(redistribute(value, first), last), value, last)

# Planners that find other plans, as two versions of Z3 do.
synthesize, found = request.synthesize, []


def differently(src, dst, dtype, options):
    found.append(synthesize(src, dst, dtype, replace(options, strategy=strategy)))
    return found[-1]


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(request, "synthesize", differently)
    for rows, move in enumerate(
        [
            lambda x: redistribute(x, dst),
            jax.jit(lambda x: redistribute(x, dst)),
            jax.jit(lambda x: redistribute(x, dst, src=src)),
            jit(lambda x: x, out_shardings=dst, max_temp_bytes=2**20),
        ],
        start=2,
    ):
        fresh, found = numbers(48 * rows, 48), []
        assert_holds(move(redistribute(fresh, src)), fresh, dst)
        assert ("exchange" in repr(found[-1])) == odd

# A solver that finds other layouts, as two versions of HiGHS may.
solve = solver.solve
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(solver, "solve", lambda *problem: problem[2] if odd else solve(*problem))
    fresh = numbers(48, 96)
    running_sum = jit(lambda x: jax.numpy.sort(x, 0).cumsum(0), out_shardings=src)
    assert_holds(running_sum(redistribute(fresh, src)), np.sort(fresh, 0).cumsum(0), src)


def as_installed(name, redist, z3):
    """Whether a job is refused in which process 1, which plans last, has these versions."""
    with pytest.MonkeyPatch.context() as patch:
        join = store.join
        patch.setattr(store, "join", lambda key, member: join(f"{name}/{key}", member))
        patch.setattr(
            planners,
            "versions",
            lambda: (redist, f"z3-solver {z3}") if odd else ("1.0", "z3-solver 4.13"),
        )
        planners.join.cache_clear()
        if odd:
            multihost_utils.sync_global_devices(name)
        try:
            jax.jit(lambda x: redistribute(x, dst)).lower(x)
        except RedistError as error:
            return str(error)
        finally:
            if not odd:
                multihost_utils.sync_global_devices(name)
            planners.join.cache_clear()
    return ""


assert ("has redist 2.0 with z3-solver 4.13" in as_installed("a", "2.0", "4.13")) == odd
assert not as_installed("b", "1.0", "5.5")
if number == 0:
    jax.config.update("jax_compilation_cache_dir", sys.argv[3])
assert ("persistent cache off" in as_installed("c", "1.0", "5.5")) == odd
print("all exact")
