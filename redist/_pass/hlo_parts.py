"""Takes apart the collectives that XLA has combined, whose arrays serve different lines."""

from __future__ import annotations

from typing import NamedTuple

from redist._pass.hlo import HloCollective
from redist._pass.hlo_parser import Instruction, elements, size_bytes


class Part(NamedTuple):
    """One array of a collective, with its `share` of the traffic."""

    operand: Instruction
    results: list[Instruction]
    """The instructions that stand for its result."""
    share: float


def parts(collective: HloCollective) -> list[Part]:
    path = collective.path
    while len(path) > 1 and path[-2].opcode in ("call", "fusion") and not path[-1].users:
        path = path[:-1]  # the wrapper of an asynchronous one
    outer, sizes = path[-1], list(map(size_bytes, elements(path[-1].shape)))
    combines = collective.kind in ("all-gather", "all-reduce", "reduce-scatter")
    if not (combines and len(sizes) == len(outer.operands) > 1):
        return [Part((outer.operands or [outer])[0], [outer], 1)]
    ends = [user for user in outer.users if user.opcode == "done"] or [outer]
    picks = [user for end in ends for user in end.users]
    return [
        Part(
            operand,
            [p for p in picks if p.attribute("index") in (str(i), None)],
            size / (sum(sizes) or 1),
        )
        for i, (operand, size) in enumerate(zip(outer.operands, sizes, strict=True))
    ]
