"""Parses the HLO text of a compiled program into instructions that point at what they use.

An asynchronous operation has several spellings, and is several instructions. Here its start becomes
the synchronous operation, and what follows has the opcode ``"done"``, so that a reader meets each
operation once.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.+?) ([a-z][a-z\d\-]*)(\(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\](\{[^}]*\})?")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_CALLEES = re.compile(
    r"\b(calls|to_apply|body|condition|\w+_computations?)=(?:\{([^}]*)\}|(%?[\w.\-]+))"
)


@dataclass(eq=False)
class Instruction:
    name: str
    shape: str
    opcode: str
    literal: str
    """What stands in its brackets: a constant's value, or a parameter's number."""
    attributes: str
    op_name: str
    """The name of the JAX operation that it serves."""
    operands: list[Instruction] = field(repr=False)
    callees: list[Computation] = field(repr=False)
    """For a loop, its condition and then its body."""
    users: list[Instruction] = field(default_factory=list, repr=False)
    computation: Computation = field(init=False, repr=False)

    def attribute(self, name: str) -> str | None:
        """The value of an attribute that is one word or number."""
        match = re.search(rf'\b{name}="?([\w.$\-]+)', self.attributes)
        return match[1] if match else None

    def numbers(self, pattern: str) -> tuple[int, ...]:
        """Those in the first group of `pattern`, if the attributes have it."""
        match = re.search(pattern, self.attributes)
        return numbers(match[1]) if match else ()

    @property
    def dims(self) -> tuple[int, ...]:
        """Of its first array, which in a library's call comes before the scratch memory."""
        return arrays(self.shape)[0].dims

    def parameter(self, operand: Instruction) -> Instruction:
        """What stands for `operand` inside a fusion, a call or a loop's body."""
        place, inside = str(self.operands.index(operand)), self.callees[-1].instructions
        return next(i for i in inside if i.opcode == "parameter" and i.literal == place)

    def readers(self, operand: Instruction) -> list[Instruction]:
        """What reads `operand` here: this itself, or if it is a fusion, instructions inside it."""
        return self.parameter(operand).users if self.opcode == "fusion" else [self]


@dataclass(eq=False)
class Computation:
    name: str
    instructions: list[Instruction] = field(repr=False)
    root: Instruction = field(repr=False)


class HloModule(NamedTuple):
    entry: Computation
    devices: int  # its partitions, as JAX compiles for one replica


class HloArray(NamedTuple):
    dtype: str
    dims: tuple[int, ...]
    bits: int


_UNDEFINED = Instruction("", "", "undefined", "", "", "", [], [])


def parse(text: str) -> HloModule:
    """XLA prints an operand before its user, and a computation before its caller."""
    header = text.lstrip().partition("\n")[0]
    computations: dict[str, Computation] = {}
    body: dict[str, Instruction] = {}
    heading = entry = root = None
    for line in text.splitlines():
        if match := _COMPUTATION.match(line):
            heading, body, root = match, {}, None
        elif heading and (match := _INSTRUCTION.match(line)):
            body[match[2]] = _instruction(match, body, computations)
            root = body[match[2]] if match[1] else root
        elif heading and body and re.match(r"\}(, execution_thread=.*)?$", line):
            instructions = list(body.values())
            computation = Computation(heading[2], instructions, root or instructions[-1])
            computations[computation.name] = computation
            for instruction in instructions:
                instruction.computation = computation
                for operand in set(instruction.operands) - {_UNDEFINED}:
                    operand.users.append(instruction)
            entry = computation if heading[1] else entry
    if entry is None:
        raise ValueError(f"expected the HLO text of a compiled program, got {header[:60]!r}")
    partitions = re.search(r"num_partitions=(\d+)", header)
    return HloModule(entry, int(partitions[1]) if partitions else 1)


def _instruction(
    match: re.Match[str], earlier: dict[str, Instruction], computations: dict[str, Computation]
) -> Instruction:
    _, name, shape, opcode, rest = match.groups()
    end = _closing(rest)
    literal, attributes = rest[1:end], rest[end + 1 :]
    op_name = _OP_NAME.search(attributes)
    attributes = _OP_NAME.sub("", attributes)  # the user's words must not read as attributes
    names = [] if opcode in ("constant", "parameter") else re.findall(r"[\w.\-]+(?=,|$)", literal)
    names = re.findall(r"%([\w.\-]+)", literal) or names  # an operand may follow its shape
    operands = [earlier.get(operand, _UNDEFINED) for operand in names]
    roles = sorted(_CALLEES.findall(attributes), key=lambda role: role[0] != "condition")
    callees = [
        computations[callee]
        for _, several, one in roles
        for callee in re.findall(r"[\w.\-]+", several or one)
    ]
    if opcode.endswith("-start"):
        shape = _started(opcode, shape)
        opcode = "call" if opcode == "async-start" else opcode.removesuffix("-start")
    elif opcode.endswith(("-done", "-update")):
        opcode, callees = "done", []
    return Instruction(
        name, shape, opcode, literal, attributes, op_name[1] if op_name else "", operands, callees
    )


def _started(opcode: str, shape: str) -> str:
    """The result of an asynchronous start, whose shape also holds its operands and its state."""
    parts = elements(shape)
    if opcode == "copy-start":
        return parts[0]
    if opcode == "all-reduce-start" and not parts[0].startswith("("):
        return shape
    return parts[1]


def _closing(text: str) -> int:
    """Where the bracket that opens `text` closes."""
    depth = 0
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return bracket.start()
    return len(text)


def elements(shape: str) -> list[str]:
    """The shapes in a tuple, or else the shape itself."""
    if not shape.startswith("("):
        return [shape]
    found, depth = [""], 0
    for char in re.sub(r"/\*.*?\*/", "", shape[1:-1]):
        depth += (char in "([{") - (char in ")]}")
        if char == "," and depth == 0:
            found.append("")
        else:
            found[-1] += char
    return [element.strip() for element in found]


@functools.lru_cache(maxsize=1024)
def arrays(shape: str) -> tuple[HloArray, ...]:
    found = []
    for dtype, width, dims, layout in _ARRAY.findall(shape):
        # A type narrower than a byte fills one, unless its layout packs it.
        packed = re.search(r"E\((\d+)\)", layout)
        bits = int(packed[1]) if packed else max(int(width or 8), 8)
        found.append(HloArray(dtype, numbers(dims), bits))
    return tuple(found)


def size_bytes(shape: str) -> int:
    return sum(-(-each.bits * math.prod(each.dims) // 8) for each in arrays(shape))


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
