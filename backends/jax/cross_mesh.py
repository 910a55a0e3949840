"""Plans that lead to another set of devices, which no one program can run.

One step of each plan crosses over. A program on the source's mesh runs the steps before it and cuts
out its messages, the carrier takes them across, and a program on the target's mesh does the rest.
Several arrays share those two programs; a large one has them to itself, and goes chunk by chunk.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.jax import carrier, compat, pieces, program
from redist.backends.jax.carrier import Carrier, Lane, Stacks
from redist.backends.jax.crossing import Crossing, Halves
from redist.backends.jax.slices import Start
from redist.typesys.layout import Shape

_OWN_LANE_BYTES = 2**18  # a shorter message is joined to the others that go its way

Tiles = Sequence[jax.Array | None]
_Member = tuple[int, int]  # of a lane: a crossing, and one of its routes
_Place = tuple[Start, Any]  # where a chunk starts, and the table of where any pieces do


class CrossMesh:
    """Arrays that go from one mesh to another. One whose plan has chunks goes alone."""

    def __init__(self, group: Sequence[Crossing]) -> None:
        self._targets, plan = [crossing.dst for crossing in _results(group)], group[0].plan
        plain = program.without_reduced
        self._group = [c._replace(src=plain(c.src), dst=plain(c.dst)) for c in group]
        self._turns = list(plan.chunks) if plan.schedule.chunk else [((), None)]
        extents = dict.fromkeys(extent for _, extent in self._turns)
        self._programs = {extent: _Programs(self._group, extent) for extent in extents}

    def __call__(self, arrays: Sequence[jax.Array], old: Tiles, origins: Any = None) -> list[Any]:
        """The results, in the memory of any `old` arrays, which are donated.

        Pieces keep what those hold, and start at their rows of `origins`.
        """
        results = _results(self._group)
        arrays = [
            compat.laid_out(x, c.source, c.src) for c, x in zip(self._group, arrays, strict=True)
        ]
        tiles: Tiles = [
            y if y is None else compat.laid_out(y, c.result, c.dst)
            for c, y in zip(results, old, strict=True)
        ]
        with compat.no_context(), jax.transfer_guard("allow"):
            for turn, (start, extent) in enumerate(self._turns):
                blank = not turn and origins is None
                moved = self._programs[extent](arrays, tiles, (list(start), origins), blank)
                tiles = jax.block_until_ready(moved)  # or the next messages are made beside these
            ends = zip(tiles, results, self._targets, strict=True)
            return [_labelled(y, crossing.result, dst) for y, crossing, dst in ends]


def _results(group: Sequence[Crossing]) -> list[Crossing]:
    """One for each result, in order. Several pieces may share one."""
    return list({c.piece.result if c.piece else i: c for i, c in enumerate(group)}.values())


def _labelled(y: jax.Array | None, aval: ShapedArray, dst: NamedSharding) -> Any:
    if y is None:
        return compat.assemble(aval, dst, [])
    return compat.relabel(y, aval, dst) if aval.weak_type else compat.laid_out(y, aval, dst)


def _row(boxes: Sequence[jax.Array]) -> jax.Array:
    """Joined as rows: XLA's CPU compiler fuses a flat join, and on float16 may then never end."""
    if len(boxes) == 1:
        return boxes[0][None]
    return jnp.concatenate([box.reshape(1, -1) for box in boxes], axis=1)


class _Programs:
    """Both meshes' programs, for whole arrays or for the chunks of one `extent`."""

    def __init__(self, group: Sequence[Crossing], extent: Shape | None) -> None:
        self._pieces = [crossing.piece for crossing in group]
        self._halves = [Halves(crossing, extent) for crossing in group]
        self._messages = {
            (i, r): message
            for i, each in enumerate(self._halves)
            for r, message in enumerate(each.messages)
        }
        lanes: defaultdict[object, list[_Member]] = defaultdict(list)
        for (i, r), message in self._messages.items():
            alone, each = message.size * message.dtype.itemsize >= _OWN_LANE_BYTES, self._halves[i]
            lanes[(i, r) if alone else (each.routes[r].origins, each.dtype)].append((i, r))
        self._lanes = list(lanes.values())
        src, dst = group[0].src.mesh, group[0].dst.mesh
        self._carrier = Carrier(list(map(self._lane, self._lanes)), src, dst)
        self._sends, self._receives = (bool(carrier.own_devices(mesh)) for mesh in (src, dst))

        targets, whole = [crossing.dst for crossing in _results(group)], program.Spec()
        old, new = [crossing.src.spec for crossing in group], [dst.spec for dst in targets]
        pack = program.on_tiles(self._pack, src, (old, whole), carrier.stacked(src).spec)
        unpack = program.on_tiles(self._unpack, dst, (new, carrier.stacked(dst).spec, whole), new)

        def send(arrays: Sequence[jax.Array], place: _Place) -> Any:
            return pack(arrays, place)

        def receive(tiles: Tiles, stacks: Stacks, place: _Place, blank: bool) -> Any:
            return unpack([None] * len(tiles) if blank else tiles, stacks, place)

        self._send = jax.jit(send)
        self._receive = jax.jit(
            receive,
            out_shardings=targets,
            static_argnums=3,
            donate_argnums=0,
            keep_unused=True,
        )

    def __call__(
        self, arrays: Sequence[jax.Array], tiles: Tiles, place: _Place, blank: bool
    ) -> Any:
        stacks = self._carrier(self._send(arrays, place) if self._sends else ())
        return self._receive(tiles, stacks, place, blank) if self._receives else [None] * len(tiles)

    def _lane(self, members: list[_Member]) -> Lane:
        (i, r), first = members[0], self._messages[members[0]]
        size = sum(self._messages[member].size for member in members)
        row = first.update(shape=(1, size) if members[1:] else (1, *first.shape))
        return Lane(self._halves[i].routes[r].origins, row, self._halves[i].dtype)

    def _pack(self, tiles: list[jax.Array], place: _Place) -> Stacks:
        start, origins = place
        boxes = [
            each.cut(tiles[i], start, pieces.origins_of(self._pieces[i], origins, i)[0])
            for i, each in enumerate(self._halves)
        ]
        return [
            list(map(_row, zip(*(boxes[i][r] for i, r in members), strict=True)))
            for members in self._lanes
        ]

    def _unpack(self, tiles: Tiles, stacks: Stacks, place: _Place) -> list[jax.Array]:
        boxes = {}
        for members, rows in zip(self._lanes, stacks, strict=True):
            ends = list(itertools.accumulate(self._messages[m].size for m in members[:-1]))
            parts = [jnp.split(row[0], ends) if ends else [row] for row in rows]
            for member, own in zip(members, zip(*parts, strict=True), strict=True):
                boxes[member] = [box.reshape(self._messages[member].shape) for box in own]
        (start, origins), joined = place, list[Any](tiles)
        for i, (each, piece) in enumerate(zip(self._halves, self._pieces, strict=True)):
            j, origin = piece.result if piece else i, pieces.origins_of(piece, origins, i)[1]
            messages = [boxes[i, r] for r in range(len(each.routes))]
            joined[j] = each.join(messages, joined[j], start, origin)
        return joined
