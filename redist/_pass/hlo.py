"""Reads the traffic of a compiled program from its HLO text, with no help from a plan.

In a group of n devices, each one receives (n - 1) / n of the result of an all-gather or an
all-to-all, (n - 1) / n of the operand of a reduce-scatter, and twice that of an all-reduce. A
collective-permute counts for the devices that another device sends to.

A loop counts once for each trip, or once in all where XLA does not know its trips. A conditional
counts as its dearest branch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.\-]+ = (.+?) ([a-z][a-z\-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\](\{[^}]*\})?")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|true_computation|false_computation)=%?([\w.\-]+)"
    r"|\b(?:branch|called)_computations=\{([^}]*)\}"
)
KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "reduce-scatter",
)


@dataclass(frozen=True)
class Collective:
    """One collective instruction, at one place in the program's tree of calls."""

    kind: str
    """The opcode, such as ``"all-gather"``, for its asynchronous form too."""
    shape: str
    """The type of its result on one device, such as ``"f32[4,8]"``."""
    received: tuple[int, ...]
    """The bytes that each device receives in one run."""
    count: int
    """How often it runs: the product of the trips of the loops around it."""
    op_name: str
    """The name of the JAX operation that it serves."""


def traffic_bytes(hlo_text: str) -> int:
    """The most bytes that any device receives in one run of a compiled program.

    For example, ``traffic_bytes(jax.jit(f).lower(x).compile().as_text())``.
    """
    return max(received_bytes(hlo_text))


def received_bytes(hlo_text: str) -> tuple[int, ...]:
    """The bytes that each device receives, in the order of the program's devices."""
    program = _HloModule(hlo_text)
    return tuple(program.received(program.entry).tolist())


def collectives(hlo_text: str) -> list[Collective]:
    """The collectives of a compiled program in order, those of every branch included."""
    program = _HloModule(hlo_text)
    return list(program.collectives(program.entry, 1))


@dataclass(frozen=True)
class _Instruction:
    shape: str
    opcode: str
    rest: str

    @property
    def kind(self) -> str | None:
        kind = self.opcode.removesuffix("-start")
        return kind if kind in KINDS else None

    @property
    def result(self) -> str:
        """The shape of the result, without the operands that an asynchronous start repeats."""
        if self.opcode.endswith("-start") and self.kind != "all-reduce":
            return _elements(self.shape)[1]
        return self.shape

    def callees(self) -> Iterator[tuple[str, int]]:
        """The computations that this one calls, each with how often."""
        if self.opcode.endswith(("-done", "-update")):
            return
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        for match in _CALLEES.finditer(self.rest):
            runs = int(known[1]) + match[0].startswith("condition=") if known else 1
            for name in (match[1] or match[2]).split(","):
                yield name.strip(" %"), runs


class _HloModule:
    def __init__(self, text: str) -> None:
        header = text.lstrip().partition("\n")[0]
        sizes = dict(re.findall(r"(num_partitions|replica_count)=(\d+)", header))
        self.partitions = int(sizes.get("num_partitions", 1))
        self.devices = self.partitions * int(sizes.get("replica_count", 1))
        self.computations: dict[str, list[_Instruction]] = {}
        self.entry = ""
        body: list[_Instruction] = []
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                body = self.computations[match[2]] = []
                self.entry = match[2] if match[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                body.append(_Instruction(*match.groups()))
        if not self.entry:
            raise ValueError(f"expected the HLO text of a compiled program, got {header[:60]!r}")

    def received(self, name: str) -> NDArray[np.int64]:
        total = np.zeros(self.devices, np.int64)
        for instruction in self.computations[name]:
            if instruction.kind:
                total += self._received_once(instruction)
            elif calls := [runs * self.received(callee) for callee, runs in instruction.callees()]:
                is_branch = instruction.opcode == "conditional"
                total += np.max(calls, axis=0) if is_branch else np.sum(calls, axis=0)
        return total

    def collectives(self, name: str, count: int) -> Iterator[Collective]:
        for instruction in self.computations[name]:
            if instruction.kind:
                shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", instruction.result)
                received = tuple(self._received_once(instruction).tolist())
                op_name = re.search(r'op_name="((?:[^"\\]|\\.)*)"', instruction.rest)
                yield Collective(
                    instruction.kind, shape, received, count, op_name[1] if op_name else ""
                )
            else:
                for callee, runs in instruction.callees():
                    yield from self.collectives(callee, count * runs)

    def _received_once(self, instruction: _Instruction) -> NDArray[np.int64]:
        size = _size_bytes(instruction.result)
        if instruction.kind in ("collective-permute", "collective-broadcast"):
            received = np.zeros(self.devices, np.int64)
            for source, *targets in _lists(instruction.rest):
                received[[target for target in targets if target != source]] = size
            return received
        n = self._group_sizes(instruction)
        if instruction.kind == "reduce-scatter":
            return (n - 1) * size
        passes = 2 if instruction.kind == "all-reduce" else 1
        return -(-passes * (n - 1) * size // n)

    def _group_sizes(self, instruction: _Instruction) -> NDArray[np.int64]:
        """For each device, the size of its group."""
        rest = instruction.rest
        sizes = np.ones(self.devices, np.int64)
        if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=", rest):
            return sizes * int(iota[1])
        if mesh := re.search(r"replica_groups=mesh\[(.*?)\][^{]*\{(.*?)\}", rest):
            whole = dict(re.findall(r"'(.*?)'=(\d+)", mesh[1]))
            axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", mesh[2])
            return sizes * math.prod(int(part or whole[name]) for name, part in axes)
        groups = _lists(rest)
        if not groups:
            return sizes * self.devices
        # In this mode the groups list replicas, and each spans all of its partitions.
        by_replica = "channel_id=" in rest and "use_global_device_ids=true" not in rest
        if by_replica and instruction.kind != "all-to-all":
            return sizes * len(groups[0]) * self.partitions
        for group in groups:
            sizes[group] = len(group)
        return sizes


def _lists(attributes: str) -> list[list[int]]:
    """The groups or pairs of an instruction that spells them out."""
    match = re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})?\}", attributes)
    if match is None:
        raise ValueError(f"cannot read the devices of a collective from {attributes[:200]!r}")
    lists = re.findall(r"\{([\d, ]+)\}", match[1] or "")
    return [[int(device) for device in devices.split(",")] for devices in lists]


def _elements(tuple_shape: str) -> list[str]:
    elements, depth = [""], 0
    for char in tuple_shape[1:-1]:
        depth += (char in "([{") - (char in ")]}")
        if char == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += char
    return [element.strip() for element in elements]


def _size_bytes(shape: str) -> int:
    total = 0
    for _, width, dimensions, layout in _ARRAY.findall(shape):
        # A type narrower than a byte fills one, unless its layout packs it.
        packed = re.search(r"E\((\d+)\)", layout)
        bits = int(packed[1]) if packed else max(int(width or 8), 8)
        total += -(-bits * math.prod(map(int, re.findall(r"\d+", dimensions))) // 8)
    return total
