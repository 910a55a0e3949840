"""The audit's rows for H100s, whose compiler combines collectives and fuses products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax

import redist


def shaped(shape, *spec, dtype="float32"):
    mesh = jax.sharding.Mesh(np.array(redist.target_devices("h100:1x8")), "d")
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def test_combined_sums_keep_their_lines():
    def loss(w, x):
        x = jnp.tanh(x @ w[0])
        x = jnp.tanh(x @ w[1])
        return x.sum()

    weights = [shaped((256, 256)), shaped((256, 128))]
    report = redist.audit(jax.value_and_grad(loss), weights, shaped((512, 256), "d"))
    assert {row.code: row.traffic_bytes for row in report.collectives} == {
        "x = jnp.tanh(x @ w[0])": 7 * 256 * 256,
        "x = jnp.tanh(x @ w[1])": 7 * 256 * 128,
        "return x.sum()": 7,
    }
    assert report.exact and "CPU" not in str(report)


def test_a_gather_is_wasteful_if_a_product_reads_only_a_slice_of_it():
    def few(x, i, w):
        return lax.dynamic_slice_in_dim(x, i, 8) @ w

    x, w = shaped((4096, 128), "d"), shaped((128, 128), "d")
    report = redist.audit(few, x, shaped((), dtype="int32"), shaped((128, 128)))
    assert [row.wasteful for row in report.xla_collectives] == [True]
    assert [row.wasteful for row in redist.audit(jnp.matmul, x, w).xla_collectives] == [False]
