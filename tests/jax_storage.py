"""`load` and `save` in two JAX processes of two devices: `jax_storage.py PORT NUMBER DIR`."""

import os
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from jax import P
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax_helpers import assert_holds, grid, numbers
from safetensors.numpy import load_file

from redist import RedistError, load, redistribute, save
from redist._storage import formats, pipeline, staging
from tests.stored import Counted, Failing

address, number, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)

mesh, value = grid("auto", (2, 2)), numbers(256, 192)
fsdp, parallel, whole = (NamedSharding(mesh, s) for s in (P("x", "y"), P(None, ("x", "y")), P()))
uneven = NamedSharding(grid("auto", (3,), ("z",), [3, 0, 2]), P(None, "z"))


def counts(store):
    return multihost_utils.process_allgather(store.counts.astype("i4"))


# Each element is read and written once, half by each process. Rows need no program for that.
for dst, chunks, budget in [
    (fsdp, None, None),
    (parallel, None, 2**19),
    (whole, (32, 50), None),
    (uneven, (64, 96), 2**18),
]:
    with mock.patch.object(staging, "Rounds", None if dst is fsdp else staging.Rounds):
        y = load(source := Counted(value, chunks), dst, max_temp_bytes=budget)
        assert_holds(y, value, dst)
        save(target := Counted(0 * value, chunks), y, max_temp_bytes=budget)
    np.testing.assert_array_equal(target.array, value * target.counts)
    for store in (source, target):
        assert (counts(store).sum(axis=0) == 1).all()
        assert store is target or dst is uneven or store.counts.mean() == 0.5


def stacked(w):
    layers = jnp.stack([w[f"layers.{i}"].T for i in range(2)])
    return {"layers": jnp.pad(layers, [(0, 0), (0, 4), (0, 0)]).astype("f2"), "norm": w["norm"]}


def published(model):
    layers = {f"layers.{i}": w[:-4].T.astype("f4") for i, w in enumerate(model["layers"])}
    return layers | {"norm": model["norm"], "step": model["step"]}


tensors = {"layers.0": value % 1000, "layers.1": value % 999, "norm": numbers(8)}
save(folder / "model", redistribute(tensors, NamedSharding(mesh, P("x"))))
places = {"layers": NamedSharding(mesh, P(None, "x", "y")), "norm": whole}
model = load(folder / "model", places, stacked)
for name, want in stacked(tensors).items():
    assert_holds(model[name], np.asarray(want), places[name])
save(path := folder / "model.safetensors", model | {"step": jnp.int32(5)}, published)
np.testing.assert_equal(load_file(path), tensors | {"step": 5})

# Processes with one large tile share the writing of it.
save(target := Counted(np.zeros((1024, 512), "f4")), redistribute(numbers(1024, 512), whole))
assert (counts(target).sum(axis=0) == 1).all()
assert target.counts.mean() == 0.5

# Zarr takes whole chunks from both. HDF5 is written by the one process that has it open.
x = redistribute(value, parallel)
if not number:
    zarr.create_array(folder / "a.zarr", shape=value.shape, dtype="f4", chunks=(50, 70))
multihost_utils.sync_global_devices("made")
save(array := zarr.open_array(folder / "a.zarr"), x)
np.testing.assert_array_equal(array[...], value)
multihost_utils.sync_global_devices("checked")
save(array, jax.device_put(-x, parallel.with_memory_kind("pinned_host")))
np.testing.assert_array_equal(array[...], -value)
with h5py.File(folder / f"{number}.h5", "w") as file:
    file.create_dataset("x", value.shape, "f4")
    with pytest.raises(RedistError, match=r"serial HDF5, .* None in all others"):
        save(file, {"x": x})
    save(file if number else None, {"x": x})
    np.testing.assert_array_equal(file["x"], value * number)
with pytest.raises(RedistError, match="is in memory, which several processes cannot write"):
    save(0 * value, x)
with pytest.raises(RedistError, match="another plan, such as stores"):
    save(Counted(0 * value, (8 << number, 8)), x)
with pytest.raises(RedistError, match=r"options strategy='auto', max_temp_bytes=\d+, topology"):
    load(value, parallel, max_temp_bytes=2**20 + number)

# A process without a tile has no part in it.
second = NamedSharding(grid("auto", (2,), ("z",), [2, 3]), P("z"))
assert_holds(y := load(source := Counted(value), second), value, second)
assert source.counts.mean() == number
save(folder / "second.npy", y)
multihost_utils.sync_global_devices("saved")
np.testing.assert_array_equal(np.load(folder / "second.npy"), value)

# What goes wrong in one process is an error in both, and the next call finds them in step.
before = sorted(os.listdir(folder))
full = mock.Mock(side_effect=OSError(28, "No space left on device")) if number else os.pwritev
with mock.patch("os.pwritev", full), pytest.raises(RedistError, match="No space left on device"):
    save(path, {"x": x})
with pytest.raises(RedistError, match="on a file system that they share"):
    save(folder / f"{number}.npy", x)
multihost_utils.sync_global_devices("discarded")
assert sorted(os.listdir(folder)) == before
ordered = OrderedDict([("layers.0", x), ("layers.1", x)][:: -1 if number else 1])
for call in (load, save):
    with pytest.raises(RedistError, match="another plan, such as the keys"):
        call(path, ordered)


def replaced_once_the_first_has_it(*arguments, real=formats.opened):
    found = None if number else real(*arguments)
    if not number:
        save(folder / "second.npy", -value)
    multihost_utils.sync_global_devices("replaced")
    return found or real(*arguments)


with (
    mock.patch.object(formats, "opened", replaced_once_the_first_has_it),
    pytest.raises(RedistError, match="was replaced while it was being opened"),
):
    load(folder / "second.npy", whole)
for arguments, message in [
    ((None if number else value, whole), "source is None; every process reads"),
    ((folder / "none" if number else path, whole), "none: No such file"),
    ((value[: 256 >> number], whole), "another plan"),
    ((Counted(value, (8 << number, 8)), whole), "another plan"),
    ((np.asarray(value[:192], order="CF"[number]), whole), "another plan"),
    ((value, parallel if number else whole), "another plan"),
    ((Failing(value, after=2 if number else 99), parallel), "Input/output error"),
]:
    with (
        mock.patch.object(pipeline.Budget, "slab", 2**14),
        pytest.raises(RedistError, match=message),
    ):
        load(*arguments)
assert_holds(load(path, {"layers.1": parallel})["layers.1"], tensors["layers.1"], parallel)
print("all exact")
