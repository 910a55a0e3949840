"""Reads the traffic of a compiled program from its HLO text, with no help from a plan.

In a group of n devices, each one receives (n - 1) / n of the result of an all-gather or an
all-to-all, (n - 1) / n of the operand of a reduce-scatter, and twice that of an all-reduce. A
collective-permute or a recv counts for the devices that another device sends to. A direct move
is no collective, and says itself what it receives.

A loop counts once for each trip, and a conditional as its dearest branch. Whatever the text does
not settle is estimated, and listed among the `doubts`.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redist._xla import hlo_loops
from redist._xla.hlo_parser import (
    Computation,
    Instruction,
    elements,
    numbers,
    parse,
    size_bytes,
)
from redist.typesys.interop import RECEIVED, UNTOLD

KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "recv",
    "reduce-scatter",
)
_FROM_ONE = ("collective-broadcast", "collective-permute", "recv")
_IN_RING = ("all-gather", "all-reduce", "reduce-scatter")
# The marks of a collective that is yet to come, and of a Pallas kernel that reaches other devices.
_COMMUNICATES = re.compile(
    r"\b(replica_groups|source_target_pairs)="
    r"|\b(has_communication|uses_xla_collective_metadata)\W+true"
)
_IOTA = r"\[[\d,]+\](?:T\([\d,]+\))?"
_GROUPS = re.compile(
    r'(?:replica_groups|source_target_pairs)="?(?:\{(?P<lists>\{.*?\}|)\}'
    rf"|\[\d+,(?P<size>\d+)\]<=(?P<iota>{_IOTA})"
    rf"|mesh\[(?P<mesh>.*?)\](?:, device_ids=\((?P<ids>{_IOTA}|[\d,]+)\))? \{{(?P<axes>.*?)\}})"
)

_OPEN_ENDED = "has collectives and an unknown number of trips; it counts as one"

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class HloCollective:
    """One collective instruction, at one place in the program's tree of calls."""

    kind: str
    """The opcode, such as ``"all-gather"``, for its asynchronous form too."""
    shape: str
    """The type of its result on one device, such as ``"f32[4,8]"``."""
    received: tuple[int, ...]
    """The bytes that each device receives in one run."""
    count: int
    """How often it runs: the product of the trips of the loops around it."""
    path: tuple[Instruction, ...] = field(repr=False)
    """The instructions that call it, the outermost first, and then its own."""
    counted: NDArray[np.bool_] = field(repr=False)
    """For each device, whether it lies in the dearest branch of every conditional around it."""
    groups: Groups = field(repr=False)
    """Its groups of devices, if known. In a permute or a broadcast, the first one sends."""

    @property
    def op_name(self) -> str:
        """The name of the JAX operation that it serves."""
        return self.path[-1].op_name

    def axes(self, mesh: Mapping[str, int]) -> tuple[str, ...]:
        """Those on which the members of a group differ. With unknown groups, any may."""
        if not any(self.received):
            return ()
        groups = self.groups or [range(len(self.received))]
        pairs = np.array([(group[0], member) for group in groups for member in group])
        places = np.unravel_index(pairs, tuple(mesh.values()))
        return tuple(name for name, place in zip(mesh, places, strict=True) if np.diff(place).any())

    def from_other_hosts(self, hosts: Sequence[Hashable]) -> tuple[int, ...]:
        """The part of `received` that crosses the network, given each device's host.

        What several members of a group need crosses once to their host, and they share that work.
        A host adds up its addends before it sends them. Where the text does not say who sends how
        much, all of it may come from the farthest member.
        """
        crossing = [0] * len(hosts)
        for group in self.groups or [range(len(hosts))]:
            members = Counter(hosts[device] for device in group)
            for device in group if len(members) > 1 else ():
                size, near = self.received[device], members[hosts[device]]
                far, others = len(group) - near, len(group) - 1
                share, of = {
                    "all-gather": (far, near * others),
                    "reduce-scatter": (len(members) - 1, others),
                    "all-reduce": (far + near * (len(members) - 1), 2 * near * others),
                    "all-to-all": (far, others),
                }.get(self.kind, (1, 1))
                if self.groups and self.kind in _FROM_ONE:
                    share, of = hosts[device] != hosts[group[0]], near
                crossing[device] += size * share // of
        return tuple(crossing)


class Traffic(NamedTuple):
    received: tuple[int, ...]
    """The bytes that each device receives, in the order of the program's devices."""
    collectives: list[HloCollective]
    doubts: tuple[str, ...]
    """Why `received` is only an estimate. With none, it is exact."""

    def total(self, measure: Callable[[HloCollective], Any], pick: Any = np.max) -> NDArray[Any]:
        """Each device's sum of a `measure` of one run. `pick` takes a conditional's branch."""

        def below(collectives: Iterable[HloCollective], depth: int) -> NDArray[Any]:
            total = np.zeros(len(self.received), object)
            for caller, found in groupby(collectives, lambda each: each.path[depth]):
                first, *_ = inside = list(found)
                if caller is first.path[-1]:
                    total += first.count * np.array(measure(first), object)
                elif caller.opcode == "conditional":
                    branches = groupby(inside, lambda each: each.path[depth + 1].computation)
                    total += pick([below(branch, depth + 1) for _, branch in branches], axis=0)
                else:
                    total += below(inside, depth + 1)
            return total

        return below(self.collectives, 0)


def read(hlo_text: str) -> Traffic:
    module = parse(hlo_text)
    reader = _TrafficReader(module.devices)
    received = tuple(reader.computation(module.entry, 1, ()).tolist())
    return Traffic(received, reader.collectives, tuple(dict.fromkeys(reader.doubts)))


def traffic_bytes(hlo_text: str) -> int:
    """The most bytes that any device receives in one run of a compiled program.

    For example, ``traffic_bytes(jax.jit(f).lower(x).compile().as_text())``.
    """
    return max(read(hlo_text).received)


def collectives(hlo_text: str) -> list[HloCollective]:
    """The collectives of a compiled program in order, those of every branch included."""
    return read(hlo_text).collectives


class _TrafficReader:
    """Each method returns the bytes that each device receives in one run of what it is given."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.collectives: list[HloCollective] = []
        self.doubts: list[str] = []

    def computation(
        self, computation: Computation, count: int, callers: tuple[Instruction, ...]
    ) -> NDArray[np.int64]:
        # Python's integers, as a few long loops inside each other would overflow NumPy's.
        total = np.zeros(self.devices, object)
        for instruction in _without_repeats(computation.instructions):
            path = (*callers, instruction)
            if _is_collective(instruction):
                total += self._collective(path, count)
            elif instruction.opcode == "conditional":
                total += self._conditional(path, count)
            else:
                for callee, n in hlo_loops.calls(instruction):
                    total += n * (inside := self.computation(callee, count * n, path))
                    if inside.any() and hlo_loops.is_open_ended(instruction):
                        self._doubt(instruction, _OPEN_ENDED)
        return total

    def _conditional(self, path: tuple[Instruction, ...], count: int) -> NDArray[np.int64]:
        first, depth, branches = len(self.collectives), len(path), path[-1].callees
        each = np.array([self.computation(branch, count, path) for branch in branches])
        for found in self.collectives[first:]:
            found.counted[each.argmax(0) != branches.index(found.path[depth].computation)] = False
        if (each != each[0]).any():
            self._doubt(path[-1], "has branches that move different amounts; the dearest counts")
        return np.asarray(each.max(0))

    def _collective(self, path: tuple[Instruction, ...], count: int) -> NDArray[np.int64]:
        own = path[-1]
        kind, shape, groups = own.opcode, _result(own), self._groups(own)
        if own.attribute(RECEIVED):
            kind, shape = "direct-copy", elements(shape)[0]
            received = self._direct(own, size_bytes(shape))
        else:
            received = self._received(own, groups)
        # A TPU's reduce-scatter is a fusion of an all-reduce and a slice, known by its name.
        names = (own.computation.name, *(caller.name for caller in path[-2:-1]))
        if kind == "all-reduce" and any(name.startswith("all-reduce-scatter") for name in names):
            kind, shape, received = "reduce-scatter", path[-2].shape, -(-received // 2)
        shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", shape)
        each, counted = tuple(received.tolist()), np.ones(self.devices, bool)
        found = HloCollective(kind, shape, each, count, path, counted, groups or ())
        self.collectives.append(found)
        return received

    def _received(self, instruction: Instruction, groups: Groups | None) -> NDArray[np.int64]:
        kind, size = instruction.opcode, size_bytes(_result(instruction))
        if kind not in KINDS:
            self._doubt(instruction, "communicates in an unknown way; it counts as its result")
            return np.full(self.devices, size)
        if kind in _FROM_ONE:
            # The runtime between TPU slices does whole collectives behind one send and one recv.
            transfer = instruction.attribute("_xla_megascale_transfer_type")
            if transfer not in (None, "ONE_TO_ONE"):
                self._doubt(instruction, f"is {transfer} between slices; it counts as its result")
            return size * self._receivers(groups)
        if groups is None:
            self._doubt(instruction, "has groups in an unknown form; it counts as over all devices")
        n = np.full(self.devices, 1 if groups else self.devices, np.int64)
        for group in groups or ():
            n[list(group)] = len(group)
        if kind == "ragged-all-to-all":
            self._doubt(instruction, "has sizes that depend on data; it counts as its whole buffer")
            return size * np.minimum(n - 1, 1)
        if kind == "reduce-scatter":
            return (n - 1) * size
        passes = 2 if kind == "all-reduce" else 1
        return -(-passes * (n - 1) * size // n)

    def _direct(self, instruction: Instruction, tile_bytes: int) -> NDArray[np.int64]:
        if not (told := instruction.attribute(RECEIVED) or "").startswith(UNTOLD):
            return np.resize(np.array(told.split("."), np.int64), self.devices)
        self._doubt(instruction, "is a direct move without src=; it counts as its whole tile")
        return np.full(self.devices, tile_bytes)

    def _receivers(self, groups: Groups | None) -> NDArray[np.int64]:
        """1 for each device that another sends to, which is any device if they are not listed."""
        receivers = np.full(self.devices, groups is None, np.int64)
        for source, *targets in groups or ():
            receivers[[target for target in targets if target != source]] = 1
        return receivers

    def _groups(self, instruction: Instruction) -> Groups | None:
        """Its groups or pairs of devices, or None if it has none in a known form."""
        kind, attributes = instruction.opcode, instruction.attributes
        if (match := _GROUPS.search(attributes)) is None:
            return None
        groups = _spelled(**match.groupdict())
        if not groups and match[0].startswith("replica_groups"):
            # Without groups, a broadcast does not say who sends.
            return None if kind in _FROM_ONE else (tuple(range(self.devices)),)
        by_replica = "channel_id=" in attributes and "use_global_device_ids=true" not in attributes
        if by_replica and match["lists"] and kind in _IN_RING:
            return (tuple(range(self.devices)),)  # the one replica, with all its partitions
        return groups

    def _doubt(self, instruction: Instruction, reason: str) -> None:
        what = "loop" if instruction.opcode == "while" else instruction.opcode
        self.doubts.append(f"the {what} {instruction.op_name or instruction.name} {reason}")


def _is_collective(instruction: Instruction) -> bool:
    """A send is none, as its bytes count at the recv. Nor is a transfer from the host."""
    opcode, attributes = instruction.opcode, instruction.attributes
    if instruction.attribute(RECEIVED):  # of a direct move, the call with a tile and a flag counts
        return opcode == "custom-call" and len(elements(instruction.shape)) == 2
    if opcode == "recv":  # between TPU slices it goes through the hosts
        return "is_host_transfer=true" not in attributes or "megascale" in attributes.lower()
    if opcode in KINDS or opcode.startswith(("all-", "collective-")):
        return True
    is_wrapper = opcode in ("send", "done", "call", "fusion", "while", "conditional")
    return not is_wrapper and _COMMUNICATES.search(attributes) is not None


def _result(collective: Instruction) -> str:
    return elements(collective.shape)[0] if collective.opcode == "recv" else collective.shape


def _without_repeats(instructions: list[Instruction]) -> Iterator[Instruction]:
    """A TPU repeats a collective in each fusion that it overlaps, from its start to its end."""
    started: list[set[tuple[str, int, str | None]]] = []
    for instruction in instructions:
        fused = instruction.callees[0].instructions if instruction.opcode == "fusion" else []
        held = {
            (i.opcode, size_bytes(i.shape), i.attribute("channel_id"))
            for i in fused
            if i.opcode in KINDS
        }
        marks = {i.attribute("custom_call_target") for i in fused if held}
        if "AsyncCollectiveStart" in marks:
            started.append(held)
        elif held in started:
            if "AsyncCollectiveDone" in marks:
                started.remove(held)
            continue
        yield instruction


@functools.lru_cache(maxsize=64)  # a program has few spellings, and repeats them
def _spelled(lists: str | None, size: str, iota: str, mesh: str, ids: str, axes: str) -> Groups:
    """From the parts of `_GROUPS`, of which only those of one form are given."""
    if lists is not None:
        return tuple(map(numbers, re.findall(r"\{([\d, ]+)\}", lists)))
    table = _devices(iota).reshape(-1, int(size)) if iota else _along(axes, mesh, ids)
    return tuple(map(tuple, table.tolist()))


def _along(axes: str, mesh: str, ids: str | None) -> NDArray[np.int64]:
    """A row for each group along `axes`, where `'x':(2)4` is the 4 that follow x's major 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    total, members = math.prod(sizes.values()), np.zeros(1, np.int64)
    first = np.ones(total, bool)
    for name, before, part in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", axes):
        major = math.prod(list(sizes.values())[: list(sizes).index(name)]) * int(before or 1)
        size = int(part or sizes[name])
        stride = total // (major * size)
        members = np.add.outer(members, stride * np.arange(size)).ravel()
        first &= np.arange(total) // stride % size == 0
    places: NDArray[np.int64] = np.add.outer(np.flatnonzero(first), members)
    return _devices(ids)[places] if ids else places


def _devices(text: str) -> NDArray[np.int64]:
    """A list of devices, or a transposed count of them such as `[4,2]T(1,0)`."""
    if not text.startswith("["):
        return np.array(numbers(text))
    shape, _, order = map(numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()
