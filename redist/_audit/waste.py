"""Finds the gathers of a compiled program that bring far more than is kept of them.

A gathered array is followed to the end of its computation. What is *kept* of it is the narrowest
point of the widest way there: a tile, say, if each device sorts all of it and then slices its part.
A product needs all of its operands, so a gather of weights is no waste.
"""

from __future__ import annotations

import functools
import math
import re

from redist._audit.parts import Part
from redist._xla import hlo_loops
from redist._xla.hlo import HloCollective
from redist._xla.hlo_parser import Computation, Instruction, arrays, elements, size_bytes

_PRODUCT_CALLS = re.compile(r"cublas|cudnn|gemm|matmul|conv|triton|mosaic|tpu_custom_call", re.I)


class Waste:
    def __init__(self) -> None:
        self._kept: dict[Instruction, list[float]] = {}
        self._multiplies = functools.cache(self._has_product)

    def is_in(self, collective: HloCollective, part: Part) -> bool:
        if collective.kind != "all-gather":
            return False
        if part.operand not in self._kept:
            self._follow(part.operand.computation)
        foreign = max(collective.received) / max(size_bytes(collective.path[-1].shape), 1)
        received = foreign * part.share * sum(_sizes(collective.path[-1]))
        return received > 2 * max((sum(self._kept[value]) for value in part.results), default=0)

    def _follow(self, computation: Computation) -> None:
        for value in reversed(computation.instructions):
            sizes = _sizes(value)
            uses = [self._kept_by(user, value, sizes) for user in value.users]
            cuts = [_sliced(user, value) for user in value.users]
            if sum(cuts) >= sum(sizes):  # a split drops nothing, so each piece stands for the whole
                scales = [max(sum(sizes) / cut, 1) if cut else 1 for cut in cuts]
                uses = [[n * scale for n in use] for use, scale in zip(uses, scales, strict=True)]
            uses.append(sizes if value is computation.root else [0] * len(sizes))
            self._kept[value] = [min(n, max(kept)) for n, *kept in zip(sizes, *uses, strict=True)]

    def _kept_by(self, user: Instruction, value: Instruction, sizes: list[float]) -> list[float]:
        """How many elements are kept of each array in `value`, by way of `user`."""
        kept = self._kept[user]
        if self._multiplies(user):
            return self._kept_inside(user, value, sizes)
        if user is user.computation.root and _is_passed_on(value, user):
            return [0] * len(sizes)
        if user.opcode == "get-tuple-element":
            index = int(user.attribute("index") or 0)
            return [sum(kept) * (i == index) for i in range(len(sizes))]
        if user.opcode in ("done", "opt-barrier") and len(kept) == len(sizes):
            return kept
        if user.opcode == "fusion":
            return [min(n, max(kept)) for n in self._kept_inside(user, value, sizes)]
        if user.opcode == "tuple":
            kept = [n for n, operand in zip(kept, user.operands, strict=True) if operand is value]
        return [max(kept)] * len(sizes)

    def _kept_inside(
        self, user: Instruction, value: Instruction, sizes: list[float]
    ) -> list[float]:
        """A fusion or a loop may slice an array before it does anything else."""
        if user.opcode not in ("fusion", "call", "while"):
            return sizes
        given = user.parameter(value)
        if given not in self._kept:
            self._follow(given.computation)
        if user.opcode != "while":
            return self._kept[given]
        trips = math.inf if (known := hlo_loops.trips(user)) is None else known
        pairs = zip(self._kept[given], self._kept[user], strict=True)
        return [max(each * trips if each else 0, after) for each, after in pairs]

    def _has_product(self, instruction: Instruction) -> bool:
        target = instruction.attribute("custom_call_target") or ""
        if instruction.opcode in ("dot", "convolution", "ragged-dot", "scaled-dot"):
            return True
        inner = (i for callee in instruction.callees for i in callee.instructions)
        return bool(_PRODUCT_CALLS.search(target)) or any(map(self._multiplies, inner))


def _sliced(user: Instruction, value: Instruction) -> float:
    """The elements that `user` takes of `value` by slices at fixed places."""
    return sum(_sizes(reader)[0] for reader in user.readers(value) if reader.opcode == "slice")


def _is_passed_on(value: Instruction, root: Instruction) -> bool:
    """Whether a loop's body hands `value` to the next trip as it got it."""
    got = value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter"
    return (
        got
        and root.opcode == "tuple"
        and str(root.operands.index(value)) == value.attribute("index")
    )


def _sizes(value: Instruction) -> list[float]:
    """The elements of each part of a tuple, or of the one array."""
    return [sum(math.prod(each.dims) for each in arrays(part)) for part in elements(value.shape)]
