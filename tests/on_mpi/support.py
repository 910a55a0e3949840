"""Problems, and the answers to them by slicing the whole array with NumPy."""

import contextlib
import dataclasses
import gc
import math
import re
import tracemalloc

import numpy as np

from redist import Layout, Mesh, RedistError
from redist.backends import reference
from redist.backends.mpi import prepare
from redist.testing._oracle import addends, scatter

METHODS = (None, "datatypes", "packed", "shared")
STRATEGIES = ("auto", "collectives", "exchange")


def by(plan, method):
    return dataclasses.replace(plan, schedule=plan.schedule._replace(method=method))


def transpose(comm, shape=(12, 24)):
    """Rows to columns on all of `comm`."""
    mesh = Mesh({"x": comm.size})
    return Layout(mesh, shape, ("x", None)), Layout(mesh, shape, (None, "x"))


def random_bits(shape, dtype, seed=0):
    """Any bit pattern: NaNs with payloads and the padding of records too."""
    dtype = np.dtype(dtype)
    count, most = math.prod(shape) * dtype.itemsize, 2 if dtype.kind == "b" else 256
    return (
        np.random.default_rng(seed)
        .integers(most, size=count, dtype="u1")
        .view(dtype)
        .reshape(shape)
    )


def tile_of(whole, layout, rank):
    if rank not in layout.mesh.devices:
        return None
    return as_bytes(whole)[layout.index(rank)].copy().view(whole.dtype)[..., 0]


def as_bytes(array):
    return array[..., None].view("u1")


def tiles(src, dst, dtype, rank):
    """This rank's source tile, and the target tile that it must get."""
    if not src.unreduced:
        whole = random_bits(src.shape, dtype)
        return tile_of(whole, src, rank), tile_of(whole, dst, rank)
    # Small whole numbers add up exactly, in any order and in any dtype.
    sizes = [src.mesh.shape[axis] for axis in src.unreduced]
    parts = np.random.default_rng(0).integers(3, size=(*sizes, *src.shape))
    total = np.asarray(parts.sum(axis=tuple(range(len(sizes))))).astype(dtype)
    if rank not in src.mesh.devices:
        return None, tile_of(total, dst, rank)
    place = np.unravel_index(src.mesh.devices.index(rank), tuple(src.mesh.shape.values()))
    mine = tuple(dict(zip(src.mesh.shape, place, strict=True))[axis] for axis in src.unreduced)
    return tile_of(parts[(*mine, ...)].astype(dtype), src, rank), tile_of(total, dst, rank)


def given_and_wanted(plan, rank, seed=0):
    """By the oracle. A target's new addends are those of the reference back end."""
    parts = [part + seed for part in addends(plan.src, plan.dtype)]
    given = scatter(plan.src, parts, ghosts=False)
    wanted = reference.run(plan, given) if plan.dst.sums else scatter(plan.dst, [sum(parts)])
    return given.get(rank), wanted.get(rank)


def assert_same(got, want, context=""):
    if want is None:
        assert got is None, context
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype), context
    assert np.array_equal(as_bytes(got), as_bytes(want)), context


def assert_runs(plan, comm, methods=METHODS):
    tile, want = tiles(plan.src, plan.dst, plan.dtype, comm.rank)
    before = None if tile is None else as_bytes(tile).copy()
    for method in methods:
        with prepare(by(plan, method), comm) as move:
            assert_same(move(tile), want, f"{plan!r}, {plan.schedule}, by {method}")
    assert tile is None or np.array_equal(as_bytes(tile), before)


def random_mesh(rng, ranks):
    primes = [p for p in (2, 3, 5, 7) for n in range(1, 4) if len(ranks) % p**n == 0]
    sizes = [1]
    for prime in rng.permutation(primes).tolist():
        sizes += [prime] if rng.random() < 0.7 else [sizes.pop() * prime]
    sizes = [size for size in sizes if size > 1] or [1]
    return Mesh(dict(zip("abcd", sizes, strict=False)), devices=ranks)


def random_layout(rng, mesh, shape, *, sums=False):
    spec, unreduced = [[] for _ in shape], []
    for axis in rng.permutation(list(mesh.shape)).tolist():
        if sums and rng.random() < 0.6:
            unreduced.append(axis)
        elif rng.random() < 0.8:
            spec[rng.integers(len(shape))].append(axis)
    split = []
    for size, axes in zip(shape, spec, strict=True):
        parts = math.prod(mesh.shape[axis] for axis in axes)
        own = tuple(rng.multinomial(size, [1 / parts] * parts).tolist())
        split.append(("ceil", "balanced", own)[rng.integers(3)] if size % parts else "ceil")
    return Layout(mesh, shape, spec, unreduced=unreduced, split=split)


def random_problem(rng, size, kind):
    """`kind` is "even", "uneven", "sums" or "meshes"."""
    rank = int(rng.integers(1, 4))
    even = kind == "even" or (kind != "uneven" and rng.random() < 0.5)
    shape = (size * rng.integers(1, 5, rank) if even else rng.integers(1, 20, rank)).tolist()
    mesh = other = random_mesh(rng, list(range(size)))
    if kind == "meshes":
        other = random_mesh(rng, rng.permutation(size)[: rng.integers(1, size + 1)].tolist())
        if rng.random() < 0.5:
            mesh, other = other, mesh
    sums = kind == "sums" or (kind == "meshes" and rng.random() < 0.3)
    return random_layout(rng, mesh, shape, sums=sums), random_layout(rng, other, shape)


@contextlib.contextmanager
def refused(pattern):
    """`pytest.raises`, without the cost of importing pytest on every rank."""
    try:
        yield
    except RedistError as error:
        assert re.search(pattern, str(error)), f"{pattern!r} is not in {str(error)!r}"
    else:
        raise AssertionError(f"nothing was refused; expected {pattern!r}")


@contextlib.contextmanager
def tracing():
    """Run tracemalloc, so that its figures depend neither on earlier checks nor on the collector.

    Python keeps dead tuples, dicts, lists and floats for reuse, and tracemalloc takes those that
    join them for live. So fill these free lists first, and let no collection empty them.
    """
    gc.disable()
    dead = [(*[None] * length, number) for length in range(20) for number in range(2000)]
    dead += [{"list": [float(number)]} for number in range(100)]
    del dead
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


def fails_on_the_last_rank(comm):
    assert_same(np.zeros(2), np.full(2, -0.0 if comm.rank == comm.size - 1 else 0.0))
