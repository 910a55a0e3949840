"""How often an instruction of a compiled program runs the computations that it calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from redist._pass.hlo_parser import Computation, Instruction

_SAME_VALUE = ("copy", "bitcast", "reshape", "done", "opt-barrier")
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def calls(instruction: Instruction) -> list[tuple[Computation, int]]:
    """Each callee with its runs. A loop whose trips are unknown counts as one trip."""
    if instruction.opcode != "while":
        return [(callee, 1) for callee in instruction.callees]
    condition, body = instruction.callees
    n = trips(instruction)
    return [(condition, 1), (body, 1)] if n is None else [(condition, n + 1), (body, n)]


def trips(loop: Instruction) -> int | None:
    """The trips that XLA states, or those of a counter that goes from one constant to another."""
    if stated := re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?\}', loop.attributes):
        return int(stated[1] or 0)
    test = _origin(_Use(loop.callees[0].root))
    if test.value.opcode != "compare":
        return None
    left, right = (_progression(loop, test.operand(i)) for i in (0, 1))
    if left is None or right is None:
        return None
    # The loop goes on while `gap + trip * step` compares so with 0.
    gap, step, direction = left[0] - right[0], left[1] - right[1], test.value.attribute("direction")
    if step < 0:
        gap, step, direction = -gap, -step, _MIRRORED.get(direction or "", direction)
    if step and (direction in ("LT", "LE") or (direction == "NE" and gap <= 0 == gap % step)):
        return len(range(gap, 1 if direction == "LE" else 0, step))
    return None


class _Use(NamedTuple):
    """The element at `path` of a value, in a computation that was called with `arguments`."""

    value: Instruction
    arguments: Sequence[_Use] = ()
    path: tuple[int, ...] = ()

    def operand(self, number: int, path: tuple[int, ...] = ()) -> _Use:
        return _Use(self.value.operands[number], self.arguments, path)


class _Sum(NamedTuple):
    """A constant, plus the element of a loop's state that lies at `path` if there is one."""

    constant: int
    path: tuple[int, ...] | None = None


def _progression(loop: Instruction, use: _Use) -> tuple[int, int] | None:
    """The first value of an integer in a loop's condition, and what each trip adds to it."""
    value = _sum(use)
    if value is None or value.path is None:
        return None if value is None else (value.constant, 0)
    first = _sum(_Use(loop.operands[0], path=value.path))
    following = _sum(_Use(loop.callees[1].root, path=value.path))
    if first is None or first.path is not None or following is None or following.path != value.path:
        return None
    return first.constant + value.constant, following.constant


def _sum(use: _Use) -> _Sum | None:
    use = _origin(use)
    opcode, literal = use.value.opcode, use.value.literal
    if not re.match(r"[su]\d+\[\]|\(", use.value.shape):
        return None
    if opcode == "constant" and re.fullmatch(r"-?\d+", literal):
        return _Sum(int(literal))
    if opcode == "parameter":
        return _Sum(0, use.path)
    if opcode in ("add", "subtract"):
        a, b = _sum(use.operand(0)), _sum(use.operand(1))
        if a and b and b.path is None:
            return _Sum(a.constant + (b.constant if opcode == "add" else -b.constant), a.path)
        if a and b and a.path is None and opcode == "add":
            return _Sum(a.constant + b.constant, b.path)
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
