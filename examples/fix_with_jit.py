"""A program that XLA reshards badly, fixed by changing `jax.jit` to `redist.jit`.

A batch of matrices lies in tiles, and each is needed whole, for a solve. To get from the one layout
to the other, XLA gathers the entire batch on every device, and logs "Involuntary full
rematerialization". The audit names the lines, and `redist.jit` plans them.

    python examples/fix_with_jit.py [--size 128]
"""

import argparse
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType

import redist

jax.config.update("jax_num_cpu_devices", 8)
# On CPU a batched solve waits for XLA's thread pool, which hangs if the devices take all of it.
os.environ.setdefault("PJRT_NPROC", "16")

TILES, WHOLE = P(None, "x", "y"), P(("x", "y"))


def invert(matrices: jax.Array) -> jax.Array:
    matrices = with_sharding_constraint(matrices, WHOLE)
    inverses = jnp.linalg.inv(matrices)
    return with_sharding_constraint(with_sharding_constraint(inverses, WHOLE), TILES)


def main() -> None:
    parser = argparse.ArgumentParser(description="Invert 64 matrices on 8 devices.")
    parser.add_argument("--size", type=int, default=128, help="rows a matrix; a multiple of 4")
    n = parser.parse_args().size

    batch = (np.eye(n) + np.random.default_rng(0).normal(size=(64, n, n)) / n).astype(np.float32)
    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"), (AxisType.Auto,) * 2)):
        matrices = jax.device_put(batch, TILES)
        print(redist.audit(invert, matrices))
        inverses = redist.jit(invert)(matrices)  # was: jax.jit(invert)(matrices)

    np.testing.assert_allclose(inverses, np.linalg.inv(batch), atol=1e-5)
    print("\nThe inverses equal numpy.linalg.inv's.")


if __name__ == "__main__":
    main()
