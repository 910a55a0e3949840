"""What the move of a piece holds besides its two tiles, and the chunks that keep a budget.

An end that casts or computes *stages* a chunk, in the dtype that travels. It converts that in
*segments*, so the wider types on the way take little.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from redist.typesys import chunks, memory
from redist.typesys.chunks import Buffers, Chunks, Schedule
from redist.typesys.steps import AnyStep, regular
from redist.typesys.via.moves import PieceMove
from redist.typesys.via.pieces import Cast, Piece

_ALIVE = 6  # segments: an operation's operands and result, and their copies on a device
_SEGMENTS, _SHORTEST, _LONGEST = 8, 2**10, 2**17  # of a chunk; their elements
_GOOD_BYTES = 2**24  # with less, segments are too short to repay a call of JAX
_SLACK = 2**16


def most(parts: Iterable[tuple[int, Piece, PieceMove]], buffers: Buffers = memory.ANYWHERE) -> int:
    """What parts need that run one after another. A constant is written in its place."""
    moves = {move for _, piece, move in parts if isinstance(piece.source, int)}
    return max((needed(move, move.plan.schedule, buffers) for move in moves), default=0)


def needed(move: PieceMove, schedule: Schedule, buffers: Buffers) -> int:
    """The temporaries of `move` under `schedule`, where its steps hold `buffers`."""
    steps: Sequence[AnyStep] = move.plan.steps
    own = buffers.temp_bytes if regular(steps) else memory.temp_bytes
    return converting_bytes(move, schedule) + own(move.plan.steps, schedule)


def converting_bytes(move: PieceMove, schedule: Schedule) -> int:
    """The staged ends of a chunk, and the segments. A lone cast writes straight to its place."""
    ends, chain = _ends(move, schedule), move.before + move.after
    stages = [-(-n * move.plan.dtype.itemsize // 64) * 64 for n in ends if move.plan.steps]
    if len(chain) < 2 and all(isinstance(stage, Cast) for stage in chain):
        return sum(stages)
    return sum(stages) + _ALIVE * move.widest.itemsize * min(segment(move, schedule), max(ends))


def segment(move: PieceMove, schedule: Schedule) -> int:
    """The elements to convert at once."""
    return min(max(max(_ends(move, schedule)) // _SEGMENTS, _SHORTEST), _LONGEST)


def _ends(move: PieceMove, schedule: Schedule) -> list[int]:
    """The elements of a chunk at the sender and at the receiver, or 0 where it is not converted."""
    plan = move.plan
    each = Chunks.of(plan.steps, schedule.chunk) if schedule.chunk else Chunks.whole(plan.src.shape)
    ends = (plan.src, move.before), (plan.dst, move.after)
    return [bool(chain) * math.prod(each.view(end.tile_shape, each.chunk)) for end, chain in ends]


def chunked(move: PieceMove, buffers: Buffers, budget: int | None) -> PieceMove:
    """`move` in chunks that it can stage within the budget, or else in the smallest there are."""
    plan = move.plan
    if not (move.before or move.after) or not plan.steps:
        return move
    both = Buffers(lambda _, schedule: needed(move, schedule, buffers), by_message=False)
    whole, divides = Schedule(method=plan.schedule.method), regular(plan.steps)
    least = chunks.least_bytes(plan.steps, whole, both) if divides else needed(move, whole, buffers)
    # Half of what the budget has to spare stays for packing messages.
    room = plan.peak_tile_bytes + _SLACK if budget is None else max(budget - least, 0) // 2
    room = min(room, _GOOD_BYTES)
    if divides:
        schedule = chunks.fit(plan.steps, plan.schedule._replace(piece=None), both, least + room)
    else:
        schedule = whole._replace(piece=room // 2 // plan.dtype.itemsize or None)
    return move._replace(plan=replace(plan, schedule=schedule))
