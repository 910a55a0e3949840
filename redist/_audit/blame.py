"""The user's line behind an instruction of a compiled program."""

from __future__ import annotations

import codecs
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from redist._audit.parts import Part
from redist._xla.frames import Frame, Stack, in_scopes, is_users, users_frame
from redist._xla.hlo import HloCollective
from redist._xla.hlo_parser import Instruction

# What JAX calls an operation that asks for a gather. Its own line is then the one to blame.
ASKS = re.compile(r"sharding_constraint|reshard|redistribute|shard_map|all_gather|device_put")
# These have the line of what makes their operand, or of no operation at all.
PASS_ON = ("done", "all-gather", "bitcast", "copy", "tuple", "get-tuple-element", "opt-barrier")
FARTHEST = 50  # instructions to look at


class Sources:
    """Reads the tables of stack frames that stand before a module's computations.

    Args:
        causes: for a line whose reshards a constraint on another line causes, that one's stack.
    """

    def __init__(self, hlo_text: str, causes: Mapping[str, Stack]) -> None:
        def table(title: str) -> dict[int, str]:
            found = re.search(rf"^{title}\n((?:\d+ .*\n)*)", hlo_text, re.MULTILINE)
            return {int(n): v for n, v in re.findall(r"(\d+) (.*)", found[1] if found else "")}

        self._files, self._functions = table("FileNames"), table("FunctionNames")
        self._locations, self._frames = table("FileLocations"), table("StackFrames")
        self._causes = causes

    def blame(self, collective: HloCollective, part: Part) -> Frame | None:
        """XLA may give a gather the line that makes its operand, but the cause is the line that
        needs it whole. And a combined collective has the line of one of its parts."""
        *callers, own = collective.path
        gathers, alone = collective.kind == "all-gather", part.share == 1
        asked = alone and bool(ASKS.search(own.op_name))
        later = _near(part.results, "users")
        earlier = chain([part.operand], _near([part.operand], "operands"))
        if alone:
            near = [[own] * (asked or not gathers), later, [own], earlier]
        elif gathers:
            near = [later, earlier]
        else:  # what gives a part its shape back has kept its line
            reshaped = [u for result in part.results for u in result.users if u.opcode == "bitcast"]
            near = [reshaped, earlier, later]
        stack: Stack = ()
        for each in map(self._stack_of, chain(*near, [own], reversed(callers))):
            if any(map(is_users, each)):  # that of a kernel may have only redist's frames
                stack = each
                break
            stack = stack or each
        if not asked and "reduce" not in collective.kind:
            stack = self._causes.get(str(users_frame(stack)), stack)
        frame = users_frame(stack)
        return frame and frame._replace(span=None)  # a row is for a whole line

    def _stack_of(self, instruction: Instruction) -> Stack:
        number = int(instruction.attribute("stack_frame_id") or 0)
        return (*in_scopes(instruction.op_name), *self._stack(number))

    def _stack(self, number: int) -> Iterator[Frame]:
        while number in self._frames:
            frame = _numbers(self._frames[number])
            place = _numbers(self._locations[frame["file_location_id"]])
            file, function = place["file_name_id"], place["function_name_id"]
            yield Frame(
                _string(self._files[file]), place["line"], _string(self._functions[function])
            )
            # The first frame has no parent, and so shows how XLA prints the number 0.
            number = frame["parent_frame_id"] - _numbers(self._frames[1])["parent_frame_id"]


def _near(starts: Sequence[Instruction], side: str) -> Iterator[Instruction]:
    """Their `users` or `operands`, and then those of these."""
    queue, seen = deque(starts), set(starts)
    while queue and len(seen) < FARTHEST:
        value = queue.popleft()
        for near in getattr(value, side):
            if near not in seen:
                seen.add(near)
                queue.append(near)
                if side == "users" and near.opcode == "fusion":  # it has its last operation's line
                    inner = near.readers(value)
                    yield from (reader for reader in inner if reader.opcode not in PASS_ON)
                    yield from _near(inner, "users")
                if near.opcode not in PASS_ON:
                    yield near


def _numbers(entry: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", entry)}


def _string(quoted: str) -> str:
    """XLA escapes bytes as C does."""
    raw = codecs.decode(quoted[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="replace")
