"""The reference back end: what a plan means, on NumPy tiles.

A device reads only what a step's messages bring it. The global array is never assembled.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redist.backends.host import strided
from redist.backends.host.pieces import DevicePart
from redist.typesys import AnyLayout, AnyPlan, AnyStep, Plan, RedistError, chunks
from redist.typesys.chunks import Box
from redist.typesys.errors import show
from redist.typesys.steps import regular
from redist.typesys.transfers import Transfers
from redist.typesys.trees import Numbered, filled
from redist.typesys.via.plan import ViaPlan

__all__ = ["run"]

Tiles = dict[int, NDArray[Any]]


def run(plan: AnyPlan | ViaPlan, tiles: Any) -> Any:
    """Run `plan` on the source's tiles, by device id, and return fresh tiles of the target.

    For a plan with `via=`, both are trees of such mappings.

    >>> import redist
    >>> from redist import Layout
    >>> mesh = redist.Mesh({"x": 2})
    >>> plan = redist.plan(Layout(mesh, (4,), ["x"]), Layout(mesh, (4,)), "int64")
    >>> run(plan, {0: np.array([1, 2]), 1: np.array([3, 4])})
    {0: array([1, 2, 3, 4]), 1: array([1, 2, 3, 4])}
    """
    if isinstance(plan, ViaPlan):
        return _run_parts(plan, tiles)
    if not isinstance(plan, Plan):
        raise RedistError(f"plan must be a redist.Plan, got {show(plan)}")
    checked = _checked(tiles, plan.src, plan.dtype)
    source = {d: tile.view(_opaque(plan.dtype)) for d, tile in checked.items()}
    return {device: tile.view(plan.dtype) for device, tile in _run(plan, source).items()}


def _run_parts(plan: ViaPlan, tiles: Any) -> Any:
    sources: dict[int | bytes, Tiles] = {
        leaf.value: _checked(leaf.specs["tiles"], *plan.sources[leaf.value], path=leaf.path)
        for leaf in Numbered(plan.trees[0], "src", tiles=tiles).leaves
    }
    results = [
        {d: t.view(dtype) for d, t in _empty(end, dtype).items()} for end, dtype in plan.results
    ]
    for part in plan.parts:
        given, result = sources.get(part.piece.source, {}), results[part.result]
        ends = {device: DevicePart(part, device) for device in {*given, *result}}
        moving, arrived = part.move.plan, {}
        if not any(end.local for end in ends.values()):
            sent = {d: np.zeros(moving.src.local_shape(d), moving.dtype) for d in given}
            for device, tile in given.items():
                ends[device].before.run(np.asarray(ends[device].source(tile)), sent[device])
            arrived = run(moving, sent)
        for device, tile in result.items():
            with ends[device].target(tile) as target:
                if arrived:
                    ends[device].after.run(arrived[device], np.asarray(target))
                else:
                    ends[device].run_locally(given.get(device), target)
    return filled(plan.trees[1], results)


def _run(plan: AnyPlan, source: Tiles) -> Tiles:
    if not plan.steps:
        return {device: source[device].copy() for device in plan.dst.mesh.devices}
    if plan.schedule.chunk is None or not regular(plan.steps) or chunks.lone_exchange(plan.steps):
        return _run_steps(plan.steps, source)

    def part(tile: NDArray[Any], index: Box) -> NDArray[Any]:
        return _at(tile.reshape(each.view(tile.shape)), index)

    result, each = _empty(plan.dst, plan.dtype), plan.chunks
    shrunk = {sweep.extent: chunks.shrink(plan.steps, sweep.extent) for sweep in each.sweeps()}
    for start, extent in each:
        steps, index = shrunk[extent], each.index(start, extent)
        parts = {
            d: part(t, index).reshape(steps[0].before.local_shape(d)) for d, t in source.items()
        }
        for device, moved in _run_steps(steps, parts).items():
            place = part(result[device], index)
            place[...] = moved.reshape(place.shape)
    return result


def _checked(tiles: Any, layout: AnyLayout, dtype: np.dtype[Any], *, path: str = "") -> Tiles:
    if not isinstance(tiles, Mapping) or set(tiles) != set(layout.mesh.devices):
        raise RedistError(
            f"tiles{path} must map each of the devices {show(layout.mesh.devices)} to its array, "
            f"got {show(list(tiles) if isinstance(tiles, Mapping) else tiles)}"
        )
    arrays = {device: np.asarray(tile) for device, tile in tiles.items()}
    for device, tile in arrays.items():
        shape = layout.local_shape(device)
        if (tile.shape, tile.dtype) != (shape, dtype):
            raise RedistError(
                f"the tile of device {device}{path and f' in tiles{path}'} is {tile.dtype} of "
                f"shape {tile.shape}, but the plan takes {dtype} of shape {shape} there"
            )
    return arrays


def _opaque(dtype: np.dtype[Any]) -> np.dtype[np.void]:
    """Elements as plain bytes. NumPy would skip a record's padding."""
    return np.dtype((np.void, dtype.itemsize))


def _empty(layout: AnyLayout, dtype: np.dtype[Any]) -> Tiles:
    return {d: np.zeros(layout.local_shape(d), _opaque(dtype)) for d in layout.mesh.devices}


def _at(tile: NDArray[Any], box: Box) -> NDArray[Any]:
    """A view, even of a scalar."""
    return tile[box] if box else tile


def _run_steps(steps: Sequence[AnyStep], tiles: Tiles) -> Tiles:
    for step in steps:
        old, tiles = tiles, _empty(step.after, step.dtype)
        apply(Transfers.of(step), [old], tiles, step.dtype)
    return tiles


def apply(table: Transfers, operands: Sequence[Tiles], new: Tiles, dtype: np.dtype[Any]) -> None:
    """What a table means. Sums are taken in `dtype`."""
    for row in table.rows():
        messages = strided.views(operands[row.operand][row.sender], [row.source])
        places = strided.views(new[row.receiver], [row.target])
        for message, place in zip(messages, places, strict=True):
            if row.adds:
                place.view(dtype)[...] += message.view(dtype)
            else:
                place[...] = message
