"""Tells a gradient's backward pass from its forward pass, by the names that JAX gives operations.

A name holds `jvp(` in both, and `transpose(` in the backward pass, which includes
what is rematerialized there.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from redist._audit.blame import ASKS, FARTHEST, PASS_ON
from redist._audit.parts import Part
from redist._xla.hlo import HloCollective
from redist._xla.hlo_parser import Instruction


def is_backward(collective: HloCollective, part: Part) -> bool:
    """XLA may name a gather for what makes its operand, and a combined collective for any part."""
    *callers, own = collective.path
    gathers = collective.kind == "all-gather"
    around = [caller for caller in callers if caller.opcode in ("while", "conditional")]
    if part.share == 1 and (not gathers or ASKS.search(own.op_name) or _phase(own)):
        around.append(own)
    if phases := set(map(_phase, around)) - {None}:
        return True in phases
    if gathers and (phases := set(_nearest(part.results, _users))):
        return all(phases)
    phases = set(_nearest([own], lambda each: [part.operand] if each is own else each.operands))
    return any(phases or [_phase(own)])


def _phase(instruction: Instruction) -> bool | None:
    """True in a backward pass, False in a forward pass, and None outside a gradient."""
    found = re.findall(r"(?:^|[/(:])(?=(transpose|jvp)\()", instruction.op_name)
    return "transpose" in found if found else None


def _users(value: Instruction) -> Iterator[Instruction]:
    for user in value.users:
        yield from [r for r in user.readers(value) if _phase(r) is not None] or [user]


def _nearest(
    starts: Iterable[Instruction], onward: Callable[[Instruction], Iterable[Instruction]]
) -> Iterator[bool]:
    """The phase of the first instruction that has one, on each way from `starts`."""
    queue, seen = deque(starts), set[Instruction]()
    while queue and len(seen) < FARTHEST:
        for near in onward(queue.popleft()):
            if near not in seen:
                seen.add(near)
                phase = _phase(near) if near.opcode not in PASS_ON else None
                if phase is None:
                    queue.append(near)
                else:
                    yield phase
