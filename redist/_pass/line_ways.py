"""Operations on all of a split dimension: cumulative ones, FFTs, sorts and top-k."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from redist._pass import fft, mlir, window_ways
from redist._pass.linking import Kernel
from redist._pass.mlir import Op
from redist._pass.planner import Planner
from redist._pass.sdy import Sharding
from redist._pass.ways import Way, whole
from redist.backends.jax import cumulative, fourier, sorting


def accumulate(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, initial = op.operands[:2]
    combiner, direction, dtype = window_ways.combiner_of(op), _direction(op), mlir.dtype(x)
    if len(op.operands) > 2 or not combiner or not direction or dtype.kind == "b":
        return None
    dim, reverse = direction
    if not sharding.dims[dim] or mlir.uniform(initial) != cumulative.identity(combiner, dtype):
        return None
    line, layout = planner.lines(x, sharding)[dim], planner.layout(x, sharding)
    scan = cumulative.Scan(combiner, dim, layout.shape[dim], line, reverse)
    totals = len(scan.distances) * layout.tile_size // layout.tile_shape[dim] * dtype.itemsize
    return Way([x, op.results[0]], [sharding] * 2, totals, Kernel(cumulative.run, (scan,)))


def _direction(op: Op) -> tuple[int, bool] | None:
    """The dimension along which `op` accumulates, and whether it does so backwards."""
    attributes: Any = op.attributes
    if op.name == "chlo.scan":
        reverse = "is_reverse" in attributes and bool(attributes["is_reverse"])
        return None if mlir.users(op.results[1]) else (int(attributes["dimension"]), reverse)
    steps = ("window_strides", "base_dilations", "window_dilations")
    if (
        any(set(attributes[s]) - {1} for s in steps if s in attributes)
        or "padding" not in attributes
    ):
        return None
    shape, window = mlir.shape(op.operands[0]), mlir.integers(op, "window_dimensions")
    dim = int(np.argmax(window))
    padding = np.array(attributes["padding"]).reshape(-1, 2)
    spans = math.prod(window) == window[dim] == shape[dim] == np.abs(padding).sum() + 1
    return (dim, bool(padding[dim, 1])) if spans and shape[dim] - 1 in padding[dim] else None


def transform(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    line, kind = planner.lines(op.result, sharding)[-1], fft.kind_of(op)
    n, (length, *more) = line.size, mlir.integers(op, "fft_length")
    if n == 1 or more or "R" in kind or length % n**2:
        return None
    traffic = 3 * (n - 1) / n * planner.tile_bytes(op.result, sharding)
    kernel = Kernel(fourier.transform, (line, kind == "IFFT"))
    return Way(mlir.values(op), [sharding] * 2, traffic, kernel)


def sort(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, compared = op.operands[0], mlir.body(op).arguments
    dim = int(op.attributes["dimension"]) % len(mlir.shape(x))
    # JAX's comparators are lexicographic. Equal integers have no order to keep.
    keys = sum(bool(mlir.users(argument)) for argument in list(compared)[::2])
    alike = keys == len(op.operands) and all(mlir.dtype(v).kind in "biu" for v in op.operands)
    stable = "is_stable" in op.attributes and bool(op.attributes["is_stable"]) and not alike
    how = sorting.Columnsort(dim, planner.lines(x, sharding)[dim], keys, stable)
    layout, n = planner.layout(x, sharding), how.line.size
    if n == 1 or layout.shape[dim] % n**2 or layout.tile_shape[dim] < 2 * how.halo:
        return None
    swapped, halos = (n - 1) / n, 2 * how.halo / layout.tile_shape[dim]
    sizes = sum(mlir.dtype(value).itemsize for value in op.operands)
    traffic = layout.tile_size * (sizes * swapped + (sizes + 4 * stable) * (swapped + halos))
    values = mlir.values(op)
    return Way(values, [sharding] * len(values), traffic, Kernel(sorting.sort, (how,)))


def top_k(op: Op, sharding: Sharding, planner: Planner) -> Way | None:
    x, k = op.operands[0], mlir.shape(op.results[0])[-1]
    line, layout = planner.lines(x, sharding)[-1], planner.layout(x, sharding)
    if line.size == 1 or layout.shape[-1] % line.size:
        return None
    made = whole(sharding, [len(layout.shape) - 1])
    traffic = (line.size - 1) * sum(planner.tile_bytes(value, made) for value in op.results)
    return Way(mlir.values(op), [sharding, made, made], traffic, Kernel(sorting.top_k, (line, k)))
