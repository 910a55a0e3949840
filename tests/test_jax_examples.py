"""The JAX examples, run small, each of which checks its own result; and other frameworks' jits."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import redist
from tests.pass_helpers import BATCHES, TILE_BYTES, TILES, array, assert_same, hold

ROOT = Path(__file__).parent.parent


def run(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_fft():
    assert "complex64[16,16@rows,16@cols]: equal to numpy" in run("fft_jax.py", "--size", "16")


def test_particle_mesh():
    output = run("particle_mesh.py", "--size", "16")
    ours, by_hand = map(int, re.findall(r"as on one device, (\d+) bytes", output))
    assert 0 < ours <= by_hand


def test_weight_sync():
    sizes = [float(n) for n in re.findall(r"mean square (\S+);", run("weight_sync.py"))]
    assert len(sizes) == 3 and sizes[2] < sizes[1] < sizes[0]


def test_fused_sampler():
    assert run("fused_sampler.py").count("the sampler has 21 new leaves, exact") == 3


@pytest.mark.network
def test_gpt2():
    output = run("gpt2_checkpoint.py")
    assert "next token: 6342" in output  # " Paris"
    assert "160 tensors saved as they were published" in output


@pytest.mark.frameworks
def test_flax():
    output, source = run("train_flax.py"), (ROOT / "examples/train_flax.py").read_text()
    assert not re.search(r"constraint|partitioning|PartitionSpec|NamedSharding|\bP\(", source)
    [(first, last)] = re.findall(r"from (\S+) to (\S+), as on one device", output)
    ours, xlas = map(int, re.findall(r"(\d+) KiB", output))
    assert float(last) < 0.9 * float(first)
    assert 0 < ours < 0.9 * xlas


@pytest.mark.frameworks
def test_equinox():
    import equinox as eqx

    class Scale(eqx.Module):
        weight: jax.Array
        power: int

        def __call__(self, x):
            return hold(self.weight * x, *BATCHES) ** self.power

    @eqx.filter_jit
    def step(model, x):
        return model(x), eqx.filter_grad(lambda model: model(x).sum())(model).weight

    def gathers():
        return " all-gather(" in step.lower(model, x).compile().compiled.as_text()

    model, x = Scale(array(*TILES, seed=1), 2), array(*TILES)
    theirs = step(model, x)
    with redist.enabled():
        ours = step(model, x)
        assert not gathers()
    assert gathers()
    assert_same(ours, theirs)
    np.testing.assert_array_equal(ours[1], 2 * np.asarray(model.weight) * np.asarray(x) ** 2)
    with redist.enabled(max_temp_bytes=1), pytest.raises(redist.RedistError, match="too little"):
        step(model, x)  # so a call goes through the pass, and not only `lower`


@pytest.mark.frameworks
def test_an_audit_of_flax_changes_no_state():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.weight, self.calls = nnx.Param(array(*TILES)), nnx.Variable(jax.numpy.zeros(()))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        @nnx.jit
        def __call__(self, x):
            self.calls[...] += 1
            return hold(self.weight * x, *BATCHES), self.dropout(self.calls[...])

    model, x = Model(), array(*TILES)
    before = jax.tree.leaves(nnx.state(model))
    step = nnx.jit(lambda model, x: model(x), donate_argnums=0)
    for fun, args in ((step, (model, x)), (model.__call__, (x,))):
        report = redist.audit(fun, *args)
        assert (report.traffic_bytes, report.xla_traffic_bytes) == (
            7 * TILE_BYTES // 8,
            7 * TILE_BYTES,
        )

    def keep(model, x):  # its one result is an update
        model.weight[...] = model(x)[0]

    for fun, args in ((keep, (model, x)), (model, (x,))):
        assert redist.audit(fun, *args).xla_traffic_bytes >= 7 * TILE_BYTES
    for old, new in zip(before, jax.tree.leaves(nnx.state(model)), strict=True):
        assert old is new and not old.is_deleted()


@pytest.mark.frameworks
def test_an_audit_of_equinox():
    import equinox as eqx

    class Model(eqx.Module):
        weight: jax.Array
        activation: object

        @eqx.filter_jit
        def __call__(self, x):
            return hold(self.activation(self.weight * x), *BATCHES)

    model, x = Model(array(*TILES), jax.nn.relu), array(*TILES)
    step = eqx.filter_jit(lambda model, x: model(x), donate="all")
    shapes = jax.tree.map(
        lambda a: (
            jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) if eqx.is_array(a) else a
        ),
        (model, x),
    )
    for fun, args in ((step, (model, x)), (step, shapes), (model.__call__, (x,))):
        report = redist.audit(fun, *args)
        assert (report.traffic_bytes, report.xla_traffic_bytes) == (
            7 * TILE_BYTES // 8,
            7 * TILE_BYTES,
        )
    assert not model.weight.is_deleted() and not x.is_deleted()
