"""How often an instruction of a compiled program runs the computations that it calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from redist._pass.hlo_parser import Computation, Instruction

# An integer, None if unknown, ("element", *path) of a loop's state, or (operation, *terms).
Term = Any

_STATE = object()
_SAME_VALUE = ("copy", "bitcast", "reshape", "done", "opt-barrier")
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}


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
    condition, body = loop.callees

    def first(term: Term) -> Term:
        return _term(loop.operands[0], [], term[1:]) if _is_state(term) else None

    def following(term: Term) -> Term:
        return _term(body.root, [_STATE], term[1:]) if _is_state(term) else None

    def constant(term: Term) -> int | None:
        """A loop may carry its constants in its state."""
        value = first(term) if following(term) == term else term
        return value if isinstance(value, int) else None

    match _term(condition.root, [_STATE]):
        case (direction, counter, bound) if direction in _MIRRORED:
            if constant(counter) is not None:
                direction, counter, bound = _MIRRORED[direction], bound, counter
        case _:
            return None
    match following(counter):
        case ("add", a, b) if counter in (a, b):
            step = constant(b if a == counter else a)
        case ("subtract", a, b) if a == counter:
            step = -(constant(b) or 0)
        case _:
            return None
    start, limit = first(counter), constant(bound)
    if not step or limit is None or not isinstance(start, int):
        return None
    stops = {"LT": limit, "LE": limit + 1} if step > 0 else {"GT": limit, "GE": limit - 1}
    if (limit - start) % step == 0 and (limit - start) * step >= 0:
        stops["NE"] = limit
    return len(range(start, stops[direction], step)) if direction in stops else None


def _is_state(term: Term) -> bool:
    return isinstance(term, tuple) and term[0] == "element"


def _term(value: Instruction, arguments: Sequence[Any], path: tuple[int, ...] = ()) -> Term:
    """The element of `value` at `path`.

    An argument of its computation is the loop's state, or an operand with the caller's arguments.
    """
    opcode, operands = value.opcode, value.operands
    if opcode == "constant":
        return int(value.literal) if re.fullmatch(r"-?\d+", value.literal) else None
    if opcode == "parameter" and arguments:
        argument = arguments[int(value.literal)]
        return ("element", *path) if argument is _STATE else _term(argument[0], argument[1], path)
    if opcode == "get-tuple-element":
        return _term(operands[0], arguments, (int(value.attribute("index") or 0), *path))
    if opcode == "tuple" and path:
        return _term(operands[path[0]], arguments, path[1:])
    if opcode in _SAME_VALUE:
        return _term(operands[0], arguments, path)
    if opcode in ("fusion", "call"):
        return _term(value.callees[0].root, [(operand, arguments) for operand in operands], path)
    if opcode in ("add", "subtract", "compare") and "[]" in value.shape:
        operation = value.attribute("direction") or opcode
        return (operation, *(_term(operand, arguments) for operand in operands))
    return None
