"""Seeded chains of the operations that `via` takes. Each runs on NumPy as it does on JAX."""

import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np

SIZES = (1, 2, 3, 4, 6, 8, 8, 12, 16)
DTYPES = ("float32", ml_dtypes.bfloat16, "int32", "float16")


def namespace(x):
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def factors(random, size, most=3):
    shape = []
    for _ in range(random.integers(most)):
        shape.append(int(random.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def operation(random, x):
    """A function from an array like `x` to a list of arrays."""
    if not x.ndim:
        return lambda xp, x: [x[None]]
    d, e = map(int, random.integers(x.ndim, size=2))
    size, order, new = x.shape[d], random.permutation(x.ndim).tolist(), factors(random, x.size)
    low, high = sorted(map(int, random.choice(size + 1, 2, replace=False)))
    step, times = int(random.choice([1, 1, 1, 2, 3, -1, -2])), int(random.integers(2, 4))
    widths = [
        tuple(map(int, random.integers(5, size=2))) if k == d else (0, 0) for k in range(x.ndim)
    ]
    value, dtype, whole = int(random.integers(4)), DTYPES[random.integers(4)], (slice(None),) * d
    parts = (*x.shape[:d], *factors(random, size, 2), *x.shape[d + 1 :])
    choices = [
        lambda xp, x: [x.reshape(new)],
        lambda xp, x: [x.reshape(parts)],
        lambda xp, x: [x.transpose(order)],
        lambda xp, x: [xp.swapaxes(x, d, e)],
        lambda xp, x: [x[(*whole, slice(low, high))][(*whole, slice(None, None, step))]],
        lambda xp, x: [x[(*whole, low)]],
        lambda xp, x: xp.split(x, [low] if low else 1, d),
        lambda xp, x: list(xp.unstack(x, axis=d))[:3],
        lambda xp, x: [xp.pad(x, widths, constant_values=value)],
        lambda xp, x: [xp.repeat(x, times, d)],
        lambda xp, x: [xp.tile(x, [times if k == d else 1 for k in range(x.ndim)])],
        lambda xp, x: [xp.flip(x, d)],
        lambda xp, x: [xp.roll(x, high, d)],
        lambda xp, x: [x.astype(dtype)],
        lambda xp, x: [x * 2],
    ]
    return choices[random.integers(len(choices))]


def joining(random, x, y):
    """A function from arrays like these to a list of one, if they can be joined."""
    dims = [d for d in range(x.ndim) if x.ndim == y.ndim and x.shape[d] != y.shape[d]]
    if not x.ndim or x.ndim != y.ndim or dims[1:]:
        return None
    d, stacks = dims[0] if dims else int(random.integers(x.ndim)), not dims and random.integers(2)
    return lambda xp, x, y: [(xp.stack if stacks else xp.concatenate)([x, y.astype(x.dtype)], d)]


def conversion(seed, dtype="float32", length=5, most=4096, sizes=SIZES):
    """A list of NumPy arrays, and a function from such a list to another."""
    random = np.random.default_rng(seed)
    shape = tuple(int(random.choice(sizes)) for _ in range(random.integers(1, 4)))
    count = int(random.integers(1, 3))
    # Every dtype holds these exactly, and no two that are near each other are equal.
    numbers = random.permutation(count * math.prod(shape)) % 251
    sources = list(numbers.reshape(count, *shape).astype(dtype))
    program, values = [], list(sources)
    while len(program) < length:
        i, j = map(int, random.integers(len(values), size=2))
        join = joining(random, values[i], values[j]) if random.integers(4) == 0 else None
        step = (join, (i, j)) if join else (operation(random, values[i]), (i,))
        after = run([step], values)
        if len(after) <= 4 and all(x.size <= most for x in after):
            program, values = [*program, step], after
    return sources, lambda leaves: run(program, leaves)


def run(program, values):
    for function, operands in program:
        made = function(namespace(values[0]), *(values[i] for i in operands))
        values = [x for i, x in enumerate(values) if i not in operands] + list(made)
    return values


def spec(random, shape, axes, even=True):
    """Each of `axes`, a dict of sizes, splits a dimension of `shape` or none."""
    entries, left = [() for _ in shape], list(shape)
    for axis in random.permutation(list(axes)).tolist():
        dims = [d for d, size in enumerate(left) if not even or size % axes[axis] == 0]
        if dims and random.integers(5):
            d = random.choice(dims)
            entries[d], left[d] = (*entries[d], axis), left[d] // axes[axis]
    return [entry or None for entry in entries]
