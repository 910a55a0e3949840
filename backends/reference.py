"""The reference back end: what a plan means, on NumPy tiles.

A device reads only what a step's messages bring it. The global array is never assembled.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redist.typesys import Layout, Plan, RedistError, Step, chunks
from redist.typesys.errors import show
from redist.typesys.layout import Shape
from redist.typesys.steps import SUMMING
from redist.typesys.transfers import messages

__all__ = ["run"]

Tiles = dict[int, NDArray[Any]]


def run(plan: Plan, tiles: Mapping[int, NDArray[Any]]) -> Tiles:
    """Run `plan` on the source's tiles, by device id, and return fresh tiles of the target.

    >>> import redist
    >>> mesh = redist.Mesh({"x": 2})
    >>> plan = redist.plan(Layout(mesh, (4,), ["x"]), Layout(mesh, (4,)), "int64")
    >>> run(plan, {0: np.array([1, 2]), 1: np.array([3, 4])})
    {0: array([1, 2, 3, 4]), 1: array([1, 2, 3, 4])}
    """
    opaque = np.dtype((np.void, plan.dtype.itemsize))  # NumPy would skip a record's padding
    source = {device: tile.view(opaque) for device, tile in _checked(plan, tiles).items()}
    return {device: tile.view(plan.dtype) for device, tile in _run(plan, source).items()}


def _run(plan: Plan, source: Tiles) -> Tiles:
    if not plan.steps:
        return {device: source[device].copy() for device in plan.dst.mesh.devices}
    chunk = plan.schedule.chunk
    if chunk is None or chunks.lone_exchange(plan.steps):
        return _run_steps(plan.steps, source)

    result, cell = _empty(plan.dst, plan.dtype), chunks.block_shape(plan.steps)
    shrunk = {s.extent: chunks.shrink(plan.steps, s.extent) for s in chunks.sweeps(cell, chunk)}
    for start, extent in chunks.windows(cell, chunk):
        steps = shrunk[extent]
        parts = {
            device: _window(tile, cell, start, extent).reshape(steps[0].before.local_shape(device))
            for device, tile in source.items()
        }
        for device, part in _run_steps(steps, parts).items():
            place = _window(result[device], cell, start, extent)
            place[...] = part.reshape(place.shape)
    return result


def _checked(plan: Plan, tiles: Mapping[int, NDArray[Any]]) -> Tiles:
    if not isinstance(plan, Plan):
        raise RedistError(f"plan must be a redist.Plan, got {show(plan)}")
    if not isinstance(tiles, Mapping) or set(tiles) != set(plan.src.mesh.devices):
        raise RedistError(
            f"tiles must map each of the devices {show(plan.src.mesh.devices)} to its array, got "
            f"{show(list(tiles) if isinstance(tiles, Mapping) else tiles)}"
        )
    arrays = {device: np.asarray(tile) for device, tile in tiles.items()}
    for device, tile in arrays.items():
        shape = plan.src.local_shape(device)
        if (tile.shape, tile.dtype) != (shape, plan.dtype):
            raise RedistError(
                f"the tile of device {device} is {tile.dtype} of shape {tile.shape}, but the plan "
                f"takes {plan.dtype} of shape {shape} there"
            )
    return arrays


def _empty(layout: Layout, dtype: np.dtype[Any]) -> Tiles:
    opaque = np.dtype((np.void, dtype.itemsize))
    return {device: np.zeros(layout.local_shape(device), opaque) for device in layout.mesh.devices}


def _window(tile: NDArray[Any], cell: Shape, start: Shape, extent: Shape) -> NDArray[Any]:
    """A view of one window in each of a tile's cells."""
    index: list[Any] = []
    for size, first, length in zip(cell, start, extent, strict=True):
        index += [slice(None), slice(None) if length == size else slice(first, first + length)]
    return tile.reshape(chunks.by_cells(tile.shape, cell, extent))[(*index, ...)]


def _run_steps(steps: Sequence[Step], tiles: Tiles) -> Tiles:
    for step in steps:
        new, written = _empty(step.after, step.dtype), set()
        for sender, receiver, source, target, extent in zip(*messages(step), strict=True):
            piece, place = tiles[sender][_box(source, extent)], new[receiver][_box(target, extent)]
            # The first addend is copied: adding it to 0.0 would lose the sign of -0.0.
            if step.kind in SUMMING and receiver in written:
                place.view(step.dtype)[...] += piece.view(step.dtype)
            else:
                place[...] = piece
            written.add(receiver)
        tiles = new
    return tiles


def _box(start: Iterable[int], extent: Iterable[int]) -> tuple[Any, ...]:
    return (*(slice(i, i + n) for i, n in zip(start, extent, strict=True)), ...)
