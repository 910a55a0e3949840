"""Seeded random programs over sharded arrays, for the tests of the pass.

A program is drawn while it is traced, from a seed, so tracing it without a mesh gives the same
program without its constraints.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def random_spec(rng, sizes, shape, uneven=False):
    dims = [[] for _ in shape]
    for axis in rng.sample(sorted(sizes), len(sizes)):
        d = rng.randrange(len(shape))
        ways = math.prod(sizes[a] for a in (*dims[d], axis))
        if rng.random() < 0.8 and (uneven or shape[d] % ways == 0):
            dims[d].append(axis)
    return P(*map(tuple, dims))


class Draw:
    def __init__(self, seed, sizes, mesh):
        self.rng, self.sizes, self.mesh = random.Random(seed), sizes, mesh

    def constraint(self, x, *_):
        spec = random_spec(self.rng, self.sizes, x.shape, uneven=self.rng.random() < 0.3)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec)) if self.mesh else x

    def elementwise(self, x, other):
        other = other if other.shape == x.shape else self.constraint(x)
        return jnp.sin(x) + jnp.where(other > 0, other, other / 2)

    def transpose(self, x, _):
        return x.transpose(self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x, _):
        if x.ndim > 2 or x.shape[0] % 2:
            return x.reshape(-1, x.shape[-1])
        return x.reshape(2, -1, *x.shape[1:])

    def slice(self, x, _):
        d = self.rng.randrange(x.ndim)
        start = self.rng.randrange(x.shape[d] // 2 + 1)
        return lax.slice_in_dim(x, start, None, self.rng.choice([1, 1, 2]), d)

    def concatenate(self, x, _):
        return jnp.concatenate([x, self.constraint(-x)], self.rng.randrange(x.ndim))

    def matmul(self, x, other):
        if other.ndim > 1 and other.shape[0] == x.shape[-1] and x.ndim + other.ndim < 6:
            return jnp.tensordot(x, other, 1) / x.shape[-1]
        rows = x.reshape(-1, x.shape[-1])
        return self.constraint(rows).T @ rows / len(rows)

    def reduce(self, x, _):
        how, d = self.rng.choice([jnp.mean, jnp.mean, jnp.max]), self.rng.randrange(x.ndim)
        return how(x, d) if x.ndim > 2 else x - how(x, d, keepdims=True)

    def scan(self, x, _):
        seed = self.rng.random()

        def body(carry, _):
            inner = Draw(seed, self.sizes, self.mesh)
            return inner.constraint(jnp.tanh(inner.constraint(carry)) + x / 2), None

        return lax.scan(body, x, length=3)[0]

    def scan_gradient(self, x, _):
        return jax.grad(lambda x: jnp.sum(self.scan(x, None) ** 2))(x) / 8

    KINDS = ("elementwise", "transpose", "reshape", "slice", "concatenate", "matmul", "reduce")
    KINDS += ("scan", "scan_gradient")

    def program(self, *args, length):
        values = list(args)
        for _ in range(length):
            step = getattr(self, self.rng.choice(self.KINDS))
            value = step(self.rng.choice(values[-2:]), self.rng.choice(values))
            values.append(self.constraint(value) if self.rng.random() < 0.6 else value)
        return values[-2:]


def random_program(seed, mesh, length=4):
    """A function, its sharded arguments, and its result on one device."""
    rng, sizes = random.Random(seed), dict(mesh.shape)
    shape = tuple(rng.choice([12, 16, 24, 48]) for _ in range(rng.choice([2, 3])))
    data = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    args = [jax.device_put(x, NamedSharding(mesh, random_spec(rng, sizes, shape))) for x in data]

    def on(mesh):
        return lambda *args: Draw(seed, sizes, mesh).program(*args, length=length)

    return on(mesh), args, jax.jit(on(None))(*data)
