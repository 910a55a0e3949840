"""Takes apart the collectives that XLA has combined, whose arrays serve different lines.

It combines them into one of tuples, or on a GPU by concatenating the arrays and slicing the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from redist._xla.hlo import HloCollective
from redist._xla.hlo_parser import Instruction, arrays, elements, size_bytes


class Part(NamedTuple):
    """One array of a collective, with what stands for its result, and its share of the traffic.

    `array` is XLA's name for the dtype of that result, and its shape on one device.
    """

    operand: Instruction
    results: list[Instruction]
    share: float
    array: tuple[str, tuple[int, ...]]


def parts(collective: HloCollective) -> list[Part]:
    path = collective.path
    while len(path) > 1 and path[-2].opcode in ("call", "fusion") and not path[-1].users:
        path = path[:-1]  # the wrapper of an asynchronous one
    outer = path[-1]
    operands, ends = outer.operands, [u for u in outer.users if u.opcode == "done"] or [outer]
    if collective.kind == "all-to-all" or not operands:  # its tuple is one array's messages
        found = []
    elif len(operands) == len(elements(outer.shape)) > 1:
        found = list(_of_tuple(outer, ends))
    else:
        found = list(_of_concatenation(operands[0], ends)) * (collective.kind != "all-gather")
    total = sum(part.share for part in found)
    if not total:
        return [Part((operands or [outer])[0], [outer], 1, _array(collective.shape))]
    return [part._replace(share=part.share / total) for part in found]


def _of_tuple(collective: Instruction, ends: list[Instruction]) -> Iterator[Part]:
    picks = [user for end in ends for user in end.users]
    for i, shape in enumerate(elements(collective.shape)):
        results = [pick for pick in picks if pick.attribute("index") in (str(i), None)]
        yield Part(collective.operands[i], results, size_bytes(shape), _array(shape))


def _of_concatenation(operand: Instruction, ends: list[Instruction]) -> Iterator[Part]:
    joined = operand.callees[0].root if operand.opcode == "fusion" else operand
    # The user's has a name.
    if joined.opcode != "concatenate" or joined.op_name or len(joined.dims) != 1:
        return
    uses = [(user, reader) for end in ends for user in end.users for reader in user.readers(end)]
    start = 0
    for piece in joined.operands:
        stop = start + piece.dims[0]
        cuts = (use for use in uses if f"slice={{[{start}:{stop}]}}" in use[1].attributes)
        results = [user if cut is cut.computation.root else cut for user, cut in cuts]
        while joined is not operand and piece.operands and not piece.op_name:
            piece = piece.operands[0]
        if joined is not operand and piece.opcode == "parameter":
            piece = operand.operands[int(piece.literal)]
        sizes = _before_flattening(piece, stop - start)
        yield Part(piece, results, stop - start, (_array(joined.shape)[0], sizes))
        start = stop


def _before_flattening(piece: Instruction, count: int) -> tuple[int, ...]:
    while piece.opcode == "bitcast" and len(piece.dims) == 1:
        piece = piece.operands[0]
    return piece.dims if math.prod(piece.dims) == count else (count,)


def _array(shape: str) -> tuple[str, tuple[int, ...]]:
    """The element type and the sizes of a shape's first array. Equal ones are stacked."""
    first, *rest = [each[:2] for each in arrays(shape)] or [("", ())]
    return (first[0], (1 + len(rest), *first[1])) if set(rest) == {first} else first
