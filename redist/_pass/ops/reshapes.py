"""A chain of reshapes and transposes, as one move from its source's tiles to its result's.

`typesys.reshapes` lists its boxes, which are strided, and begin and end anywhere. So a device
gathers all its messages from its flat tile, in windows of one length, and scatters those that it
receives.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from redist._pass.line import Line
from redist._pass.linking import Kernel
from redist._pass.ops.boxes import MOST_ROUNDS
from redist._pass.planner import Planner
from redist._pass.strategies import Finder, Strategy
from redist._xla import mlir
from redist._xla.factors import Factors
from redist._xla.mlir import Op
from redist._xla.sdy import Sharding, sharding_of
from redist.backends.jax import slices
from redist.backends.jax.compilers.platforms import lowering_for
from redist.backends.jax.devices import Devices
from redist.backends.jax.slices import Start, Tile
from redist.typesys import Layout, replicas, subaxes
from redist.typesys.chunks import Sweep
from redist.typesys.layout import Shape
from redist.typesys.mesh import Ints, places
from redist.typesys.reshapes import Boxes, Reshape, Transpose, Transposes
from redist.typesys.rounds import rounds

LINKS = ("stablehlo.reshape", "stablehlo.transpose")
_MOST_BOXES = 2**19  # in a table, which is part of the code
_COPIES = 3  # of a chunk: sent, received, and cut up for XLA's all-to-all on a CPU
_MESSAGE_BYTES = 1024  # the scalars and the alignment of a message's buffers
_LONGEST_ROW = 64  # of windows. A CPU divides short rows slowly, and long ones meet many boxes
_READ = lax.GatherDimensionNumbers((1,), (), (0,))
_WRITE = lax.ScatterDimensionNumbers((1,), (), (0,))


def _links(op: Op) -> list[Op]:
    """The chain up to `op`."""
    before = mlir.made_by(op.operands[0], *LINKS)
    return [*_links(before), op] if before is not None and _goes_on(before) else [op]


def _goes_on(op: Op) -> bool:
    users = mlir.users(op.result)
    return len(users) == 1 and users[0].name in LINKS and users[0].block == op.block


def chain(op: Op) -> list[Op]:
    """That which `op` is a link of, if it regroups dimensions and Shardy cannot follow."""
    if op.name not in LINKS:
        return []
    while _goes_on(op):
        [op] = mlir.users(op.result)
    links = _links(op)
    return links if any(map(_regroups, links)) and not all(map(_is_local, links)) else []


def _regroups(link: Op) -> bool:
    old, new = ([n for n in mlir.shape(value) if n != 1] for value in mlir.values(link))
    return bool(link.name == "stablehlo.reshape" and old != new)


def _is_local(link: Op) -> bool:
    factors = Factors.of(link)
    return factors is not None and factors.agree(list(map(sharding_of, mlir.values(link))))


def strategy(op: Op, given: Sharding, made: Sharding, planner: Planner) -> Strategy | None:
    """For the chain that ends in `op`. The price leaves out the padding of messages."""
    links, dtype, budget = _links(op), mlir.dtype(op.result), planner.budget
    values, mesh = [links[0].operands[0], op.result], made.mesh if given.replicated else given.mesh
    if any(map(mlir.is_placed, links)):
        return None
    if (not made.replicated and made.mesh != mesh) or (given.replicated and made.replicated):
        return None
    src, dst = map(planner.layout, values, (s._replace(mesh=mesh) for s in (given, made)))
    turns = tuple(
        Transpose(mlir.shape(link.operands[0]), mlir.integers(link, "permutation"))
        for link in links
        if link.name == "stablehlo.transpose"
    )
    if not (moves := _moves(src, turns, dst)):
        return None
    if budget is not None:
        budget -= sum(move.dst.tile_size for move in moves[:-1]) * dtype.itemsize
        if budget < 2 * _fixed_bytes(_senders(src)):
            return None
    own_bytes = _missing(moves) * dtype.itemsize
    kernel = Kernel(run, (moves, dst.tile_shape, budget))
    return Strategy(values, [given, made], own_bytes, kernel, chunked=True)


def _from_shardys(op: Op, made: Sharding, planner: Planner) -> Iterator[Strategy]:
    if found := strategy(op, sharding_of(_links(op)[0].operands[0]), made, planner):
        yield found


def finders(op: Op) -> list[Finder]:
    return [_from_shardys] if chain(op)[-1:] == [op] else []


def _moves(src: Layout, chain: Transposes, dst: Layout) -> tuple[Reshape, ...]:
    """One move. Or else two, by way of a vector somewhere along the chain; or none."""
    if direct := _move(src, chain, dst):
        return (direct,)
    vector = Layout(src.mesh, [math.prod(src.shape)], [sum(src.dims, ())])
    ways = (
        (first, last)
        for k in range(len(chain) + 1)
        if (first := _move(src, chain[:k], vector)) and (last := _move(vector, chain[k:], dst))
    )
    return min(ways, key=_missing, default=())


def _move(src: Layout, chain: Transposes, dst: Layout) -> Reshape | None:
    move = Reshape.of(src, chain, dst)
    if move is None or max(src.tile_size, dst.tile_size) >= 2**31:  # addresses have 32 bits
        return None
    boxes = len(move.pieces) + 2  # in a message, which may begin and end inside a piece
    return move if src.mesh.size * _senders(src) * boxes <= _MOST_BOXES else None


def _senders(src: Layout) -> int:
    return subaxes.size(sum(src.dims, ()))


def _missing(moves: Sequence[Reshape]) -> int:
    return sum(move.most_missing() for move in moves)


def _fixed_bytes(messages: int) -> int:
    return (messages + 2) * _MESSAGE_BYTES


def run(
    moves: Sequence[Reshape], shape: Shape, budget: int | None, platform: str, tile: jax.Array
) -> jax.Array:
    """On a CPU, a narrow float takes a tile beyond the budget: the result is built as bits."""
    moved = tile.ravel()
    for move in moves:
        moved = _moved(move, budget, platform, moved)
    return lowering_for(platform, tile.dtype).decode(moved, tile.dtype).reshape(shape)


def _moved(whole: Reshape, budget: int | None, platform: str, tile: jax.Array) -> jax.Array:
    mesh, size = whole.dst.mesh, whole.dst.tile_size
    lowering, devices = lowering_for(platform, tile.dtype), Devices.of(mesh, [*mesh.shape])
    holder, receiver, every = whole.messages()
    route = _Routing.of(whole, holder, receiver, every.lengths)

    def move(boxes: Boxes, shares: Ints, trip: Start, source: Tile, target: Tile) -> Tile:
        """For each slot, its share of the windows of a message."""
        rows = _rows(boxes, route, shares, trip[0])
        here, _ = _addresses(boxes, 0, route, devices, *rows)
        there, real = _addresses(boxes, 1, route, devices, *rows)
        ends = (route.split(end, shares) for end in (here, jnp.where(real, there, size)))
        bits, array = lowering.encode(source.array), target.array
        for slot, here, there in zip(np.flatnonzero(shares).tolist(), *ends, strict=False):
            x = lax.gather(bits, here, _READ, (boxes.window,), mode="clip")
            x = route.send(x, slot, devices, platform)
            array = lax.scatter(array, there, x, _WRITE, unique_indices=True)
        return replace(target, array=array)

    held = _COPIES * tile.dtype.itemsize  # for each element on its way
    # With no budget, there is room for a tile of wide windows with a little padding.
    room = size * held * 5 // 4 if budget is None else budget - _fixed_bytes(route.width)
    passes = every.in_windows(room // (16 * route.width * held))
    room //= 1 if budget is None else len(passes)  # XLA may keep their buffers apart
    source, target = lowering.tile(tile), Tile(lowering.blank((size,), tile, recast=True), (size,))
    for boxes in passes:
        lengths = route.padded(boxes.lengths)
        at_once = max(room // (boxes.window * held + _index_bytes(boxes)) - route.width, 1)
        trips = min(-(-int(lengths.sum()) // at_once), int(lengths.max()))
        each = functools.partial(move, boxes, -(-lengths // trips))
        target = slices.fill(source, target, Sweep((0,), (1,), (trips,)), each)
    return target.array


class _Routing(NamedTuple):
    """Messages in `width` slots: the places of an all-to-all in `line`, or rounds.

    Attributes:
        ends, slots: each message's sender and receiver, and its slot at both.
    """

    ends: Ints
    slots: Ints
    width: int
    line: Line | None = None

    @classmethod
    def of(cls, move: Reshape, tile: Ints, receiver: Ints, size: Ints) -> _Routing:
        """In rounds, replicas share the sending. An all-to-all pads more, but is one collective."""
        src, dst, mesh = move.src, move.dst, move.src.mesh
        sender = replicas.senders(src.held, tile, mesh, receiver, ())
        sent, slots = np.flatnonzero(sender != receiver), np.zeros_like(size)
        turns = rounds(sender[sent], receiver[sent], size[sent], fewest=False)
        for slot, turn in enumerate(turns, len(sent) < len(size)):  # after any local copies
            slots[sent[turn]] = slot
        route = cls(np.array([sender, receiver]), np.array([slots, slots]), int(slots.max()) + 1)
        received = np.bincount(receiver, route.padded(size)[slots] * (sender != receiver)).max()

        ends = np.array([replicas.senders(src.held, tile, mesh, receiver, src.free), receiver])
        axes = subaxes.refine(mesh.subaxes.values(), [*subaxes.roots(sum(src.dims + dst.dims, ()))])
        line = Line(mesh, tuple(a for a in axes if np.diff(subaxes.coordinate([a], ends.T)).any()))
        allowed = received * (1.1 if route.width <= MOST_ROUNDS else 1.3)
        if 0 < (line.size - 1) * size.max() <= allowed:
            return cls(ends, subaxes.coordinate(line.axes, ends[::-1]), line.size, line)
        return route

    def padded(self, lengths: Ints) -> Ints:
        """The length of each slot, from those of the messages."""
        longest = np.full(self.width, lengths.max() if self.line else 0)
        np.maximum.at(longest, self.slots[0], lengths)
        return longest

    def split(self, rows: jax.Array, shares: Ints) -> Iterator[jax.Array]:
        """The addresses for each `send`, as a column. Each slot's share starts a new row."""
        shares, slots = (shares[:1], self.width) if self.line else (shares[shares > 0], 1)
        cuts = np.cumsum(-(-shares // rows.shape[1]))[:-1].tolist()
        for part, share in zip(jnp.split(rows, cuts), shares, strict=True):
            yield part.reshape(slots, -1)[:, :share].reshape(-1, 1)

    def send(self, x: jax.Array, slot: int, devices: Devices, platform: str) -> jax.Array:
        """The message of one round, or all those of the all-to-all."""
        if self.line:
            return self.line.swap(x, 0, platform)
        return devices.permute(x, *self.ends[:, self.slots[0] == slot])


def _index_bytes(boxes: Boxes) -> int:
    """For a window. XLA's CPU compiler stores its index, and what each step to an address gives."""
    digits = sum(len(each) or 1 for each in boxes.turned)
    return 16 * (1 + boxes.depth + int((boxes.counts > 1).any(axis=0).sum()) + digits)


def _rows(boxes: Boxes, route: _Routing, shares: Ints, trip: Any) -> tuple[Any, Any, int]:
    """This trip's windows in rows, so that what neighbours have in common is looked up and stored
    once: each row's slot and first window, and the length of all."""
    row = int(np.clip(shares.mean() // 8, 1, _LONGEST_ROW))  # which pads by an eighth at most
    if route.line and not boxes.depth:  # equal shares, and no search for short rows to spare
        row = int(shares[0])
    firsts = [trip * share + row * jnp.arange(-(-share // row)) for share in shares.tolist()]
    slots = jnp.concatenate([jnp.full(len(each), slot) for slot, each in enumerate(firsts)])
    return slots[:, None], jnp.concatenate(firsts)[:, None], row


def _addresses(
    boxes: Boxes, end: int, route: _Routing, devices: Devices, slot: Any, first: Any, row: int
) -> tuple[Any, Any]:
    """Where the windows of these `_rows` lie in this device's flat tile, and whether their messages
    are so long. `end` is 0 for the sender, and 1 for the receiver."""
    index = first + jnp.arange(row)
    message, place, far, near = boxes.message, places(boxes.message), boxes.depth, boxes.reach(row)
    entries = 2**far + 2**near - 1

    def own(column: Ints, box: jax.Array, missing: int | None = None) -> Any:
        shape = devices.mesh.size, route.width, entries
        table = np.full(shape, column[0] if missing is None else missing)
        table[route.ends[end, message], route.slots[end, message], place] = column
        return devices.own(table, box)

    before = np.cumsum(boxes.size) - boxes.size
    begin, box = before - before[np.arange(len(place)) - place], slot * entries
    real = index < own(boxes.lengths[message], box, 0)
    for wanted, depth in (first, far), (index, near):  # binary searches, each from `box` on
        for bit in reversed(range(depth)):
            box += jnp.where(own(begin, box + 2**bit, 2**31 - 1) <= wanted, 2**bit, 0)
    loops = zip(boxes.counts.T, [*boxes.steps[end, :-1].tolist(), boxes.window], strict=True)
    digits = [(own(count.clip(1), box), step) for count, step in loops if (count > 1).any()]
    at = own(boxes.starts[end], box) + _offset(index - own(begin, box), digits[::-1])
    return _offset(at, boxes.turned[end]), real


def _offset(count: Any, digits: Sequence[tuple[Any, int]]) -> Any:
    """Where `Digits` lead a count. The last takes what is left, with no division."""
    offset: Any = 0
    for values, stride in digits[:-1]:  # `jnp.divmod` would correct for negative numbers
        count, offset = lax.div(count, values), offset + lax.rem(count, values) * stride
    return offset + count * digits[-1][1] if digits else count
