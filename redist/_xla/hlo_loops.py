"""How often an instruction of a compiled program runs the computations that it calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from redist._xla.counters import LoopState, Sum, combined
from redist._xla.hlo_parser import Computation, Instruction

_SAME_VALUE = ("copy", "bitcast", "reshape", "done", "opt-barrier")


def calls(instruction: Instruction) -> list[tuple[Computation, int]]:
    """Each callee with its runs. A loop of unknown trips runs once."""
    if instruction.opcode != "while" or (n := trips(instruction)) is None:
        return [(callee, 1) for callee in instruction.callees]
    return list(zip(instruction.callees, (n + 1, n), strict=True))


def is_open_ended(instruction: Instruction) -> bool:
    return instruction.opcode == "while" and trips(instruction) is None


def trips(loop: Instruction) -> int | None:
    """The trips that XLA states, or those of a counter that goes from one constant to another."""
    if stated := re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?\}', loop.attributes):
        return int(stated[1] or 0)
    test = _origin(_Use(loop.callees[0].root))
    if test.value.opcode != "compare":
        return None
    state = LoopState(
        first=lambda place: _sum(_Use(loop.operands[0], path=place)),
        following=lambda place: _sum(_Use(loop.callees[1].root, path=place)),
    )
    direction = test.value.attribute("direction") or ""
    return state.trips(_sum(test.operand(0)), direction, _sum(test.operand(1)))


class _Use(NamedTuple):
    """The element at `path` of a value, in a computation that was called with `arguments`."""

    value: Instruction
    arguments: Sequence[_Use] = ()
    path: tuple[int, ...] = ()

    def operand(self, number: int, path: tuple[int, ...] = ()) -> _Use:
        return _Use(self.value.operands[number], self.arguments, path)


def _sum(use: _Use) -> Sum | None:
    use = _origin(use)
    opcode, literal = use.value.opcode, use.value.literal
    if not re.match(r"[su]\d+\[\]|\(", use.value.shape):
        return None
    if opcode == "constant" and re.fullmatch(r"-?\d+", literal):
        return Sum(int(literal))
    if opcode == "parameter":
        return Sum(0, use.path)
    if opcode in ("add", "subtract"):
        return combined(opcode, _sum(use.operand(0)), _sum(use.operand(1)))
    return None


def _origin(use: _Use) -> _Use:
    """What makes a value, behind tuples, copies and calls."""
    while True:
        value, arguments, path = use
        if value.opcode == "parameter" and arguments:
            use = arguments[int(value.literal)]._replace(path=path)
        elif value.opcode == "get-tuple-element":
            use = use.operand(0, (int(value.attribute("index") or 0), *path))
        elif value.opcode == "tuple" and path:
            use = use.operand(path[0], path[1:])
        elif value.opcode in _SAME_VALUE:
            use = use.operand(0, path)
        elif value.opcode in ("fusion", "call"):
            operands = [use.operand(i) for i in range(len(value.operands))]
            use = _Use(value.callees[0].root, operands, path)
        else:
            return use
