"""Finds the gathers of a compiled program that bring far more than is kept of them.

A gathered array is followed to the end of its computation. What is *kept* of it is the narrowest
point of the widest way there: a tile, say, if each device sorts all of it and then slices its part.
A product needs all of its operands, so a gather of weights is no waste.
"""

from __future__ import annotations

import functools
import math
import re

from redist._pass.hlo import HloCollective
from redist._pass.hlo_parser import Computation, Instruction, elements, size_bytes
from redist._pass.hlo_parts import Part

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
            uses.append(sizes if value is computation.root else [0] * len(sizes))
            self._kept[value] = [min(n, max(kept)) for n, *kept in zip(sizes, *uses, strict=True)]

    def _kept_by(self, user: Instruction, value: Instruction, sizes: list[float]) -> list[float]:
        """How many elements are kept of each array in `value`, by way of `user`."""
        kept = self._kept[user]
        if self._multiplies(user):
            return sizes
        if user.opcode == "get-tuple-element":
            index = int(user.attribute("index") or 0)
            return [sum(kept) * (i == index) for i in range(len(sizes))]
        if user.opcode in ("done", "opt-barrier") and len(kept) == len(sizes):
            return kept
        if user.opcode == "tuple":
            kept = [n for n, operand in zip(kept, user.operands, strict=True) if operand is value]
        pieces = [sum(_sizes(piece)) for piece in value.users if piece.opcode == "slice"]
        if user.opcode == "slice" and sum(pieces) >= sizes[0]:  # a split, which drops nothing
            return [sizes[0] * kept[0] / max(_sizes(user)[0], 1)]
        return [max(kept)] * len(sizes)

    def _has_product(self, instruction: Instruction) -> bool:
        target = instruction.attribute("custom_call_target") or ""
        if instruction.opcode in ("dot", "convolution", "ragged-dot", "scaled-dot"):
            return True
        inner = (i for callee in instruction.callees for i in callee.instructions)
        return bool(_PRODUCT_CALLS.search(target)) or any(map(self._multiplies, inner))


def _sizes(value: Instruction) -> list[float]:
    """The elements of each part of a tuple, or of the one array."""
    arrays = (re.findall(r"\[([\d,<=]*)\]", part) for part in elements(value.shape))
    return [sum(math.prod(map(int, re.findall(r"\d+", dims))) for dims in a) for a in arrays]
