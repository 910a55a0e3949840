"""An eager move to another set of devices, which no one program can make.

The host drives it. Each message of the plan goes in pieces: a small program on the sender cuts one
out, it is copied across, and a small program on the receiver writes it into the target tile, in
place. Every process walks the same table of messages, and touches only its own devices.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from redist._jax import compat, moves, pieces
from redist._jax.moves import Move
from redist._jax.pieces import Tiles
from redist.backends.jax.staged import in_cells
from redist.typesys import Layout, Plan, Step, chunks
from redist.typesys.errors import OverBudget
from redist.typesys.layout import Shape
from redist.typesys.messages import Messages, messages
from redist.typesys.rounds import rounds

_USUAL_BYTES = 2**24  # pieces that large hide the cost of dispatching them


class Transfer:
    """A plan between two sets of devices, ready to be called on arrays."""

    def __init__(self, aval: ShapedArray, move: Move) -> None:
        self.aval, self.dst = aval, move.dst
        either = (*compat.device_order(move.src), *compat.device_order(move.dst))
        self.devices = {device.id: device for device in either}
        self.plan = moves.plan_for(move.within(None), aval, move.platform)
        self.chunk = _window(self.plan, move.budget)
        _rounds(self.plan.steps[-1])  # past the limit on messages, refuse before anything runs

    def __call__(self, x: jax.Array) -> jax.Array:
        with compat.no_context(), jax.transfer_guard_host_to_device("allow"):  # for the offsets
            tiles = {tile.device.id: tile for tile in compat.buffers(x)}
            out = self._blank(self.plan.dst, self.dst.memory_kind)
            if len(self.plan.steps) == 1:
                self._send(self.plan.steps[0], tiles, out, self.chunk)
            else:
                self._run_chunks(tiles, out)
            result: jax.Array = compat.assemble(self.aval, self.dst, list(out.values()))
        return result

    def _run_chunks(self, tiles: Tiles, out: Tiles) -> None:
        plan, cell = self.plan, chunks.cell_shape(self.plan.steps)
        old, new = (chunks.by_cells(e.tile_shape, cell, self.chunk) for e in (plan.src, plan.dst))
        for start, extent in chunks.windows(cell, self.chunk):
            steps = _shrunk(plan.steps, extent)
            corner = [index for first in start for index in (0, first)]
            before, after = steps[0].before.tile_shape, steps[-1].after.tile_shape
            box = in_cells(before, old)
            parts = {i: pieces.read(tile, old, corner, box, before) for i, tile in tiles.items()}
            for step in steps:
                parts = jax.block_until_ready(self._run_step(step, parts))
            self._spread(parts, in_cells(after, new), start, out, new[1::2])

    def _spread(self, parts: Tiles, view: Shape, start: Shape, out: Tiles, cell: Shape) -> None:
        """Write the windows that make up `parts`, each into its cell of the target."""
        box = view[1::2]
        for number in np.ndindex(view[::2]):
            there, here = (
                np.multiply(number, box).tolist(),
                (np.multiply(number, cell) + start).tolist(),
            )
            for i, part in parts.items():
                out[i] = pieces.write(out[i], here, pieces.read(part, part.shape, there, box, box))
            jax.block_until_ready(out)

    def _run_step(self, step: Step, tiles: Tiles) -> Tiles:
        """Steps that stay on one side, such as sums, run there as collectives."""
        order = step.before.mesh.order
        if order == step.after.mesh.order:
            return pieces.run_step(step, tuple(self.devices[i] for i in order), tiles)
        out = self._blank(step.after, None)
        self._send(step, tiles, out, step.before.tile_shape)
        return out

    def _send(self, step: Step, tiles: Tiles, out: Tiles, chunk: Shape) -> None:
        old = step.before.tile_shape
        for table in _rounds(step):
            senders, receivers = table.sender.tolist(), table.receiver.tolist()
            for start, box in chunks.windows(tuple(table.extent[0].tolist()), chunk):
                reads = zip(senders, (table.source + start).tolist(), strict=True)
                cut = {i: pieces.read(tiles[i], old, at, box, box) for i, at in reads if i in tiles}
                arrived = self._carry(senders, receivers, cut, box)
                for i, at in zip(receivers, (table.target + start).tolist(), strict=True):
                    if i in out:
                        out[i] = pieces.write(out[i], at, arrived.pop(i))
                jax.block_until_ready(out)

    def _carry(
        self, senders: Sequence[int], receivers: Sequence[int], cut: Tiles, box: Shape
    ) -> Tiles:
        """Pieces by sender to pieces by receiver: a copy within a process, `ppermute` between."""
        arrived, far = {}, []
        for i, j in zip(senders, receivers, strict=True):
            sender, receiver = self.devices[i], self.devices[j]
            if sender.process_index != receiver.process_index:
                far.append((sender, receiver))
            elif i in cut:
                arrived[j] = jax.device_put(cut.pop(i), receiver)
        order = tuple(dict.fromkeys(device for pair in far for device in pair))
        for device in filter(_is_local, order):
            if device.id not in cut:
                cut[device.id] = pieces.blank(box, self.aval.dtype, device)
        moved = jax.block_until_ready(pieces.hop(tuple(far), order, cut)) if cut else {}
        cut.clear()
        return arrived | {to.id: moved[to.id] for _, to in far if _is_local(to)}

    def _blank(self, layout: Layout, memory_kind: str | None) -> Tiles:
        local = filter(_is_local, (self.devices[i] for i in layout.mesh.order))
        return {
            d.id: pieces.blank(layout.tile_shape, self.aval.dtype, d, memory_kind) for d in local
        }


def _window(plan: Plan, budget: int | None) -> Shape:
    """The largest window whose pieces fit the budget."""
    if len(plan.steps) == 1:  # a piece that leaves, one that arrives, and one that stands in
        weight = 3 * plan.dtype.itemsize
    else:  # each step is a program with an operand, a result and temporaries of its own
        tile = max(plan.src.tile_size, plan.dst.tile_size) * max(plan.dtype.itemsize, 4)
        weight = -(-5 * tile // math.prod(chunks.cell_shape(plan.steps)))
    room = _USUAL_BYTES if budget is None else min(budget, _USUAL_BYTES)
    window = chunks.window(plan.steps, max(room // weight, 1))
    if budget is not None and (least := math.prod(window) * weight) > budget:
        raise OverBudget(budget, f"{plan.src} -> {plan.dst} on other devices", least)
    return window


_shrunk = functools.lru_cache(maxsize=256)(chunks.shrink)


@functools.lru_cache(maxsize=256)
def _rounds(step: Step) -> list[Messages]:
    """Rounds in each of which all messages have one shape."""
    table = messages(step, equal_blocks=True)
    kind = np.unique(table.extent, axis=0, return_inverse=True)[1].ravel()
    return [turn for k in np.unique(kind) for turn in rounds(table.select(kind == k))]


def _is_local(device: Any) -> bool:
    return bool(device.process_index == device.client.process_index())
