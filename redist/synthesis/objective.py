"""The cost model as Z3's objective: the time of a normal-form plan, in either encoding.

It knows less of a plan than `cost` does, so Z3 only proposes, and `cost` judges what it finds.
"""

import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from redist.synthesis.encoding import WithoutPermute, WithPermute, any_of, divided, real, term
from redist.synthesis.problem import Problem, parts
from redist.typesys.subaxes import SubAxes


class LocalCopies(NamedTuple):
    """The tiles that a platform writes locally.

    Each kind of step always writes so many. If it `repacks`, a tile is written once more wherever
    the messages of a collective do not lie end to end in it, as they do along its first dimension.
    """

    slice: float = 0
    all_to_all: float = 0
    permute: float = 0
    all_gather: float = 0
    repacks: bool = False
    reorders_gathers: float = 0  # for the result of a gather whose messages do not


class Prices(NamedTuple):
    """In seconds. A price of bytes is that of the whole array.

    Attributes:
        links: from the slowest on, the price of a link and the sub-axes that are no faster.
        wait: for each collective, in all its chunks.
        copy: of a local copy.
        chunked: whether chunks are copied out of the source and into the target in any case.
    """

    links: tuple[tuple[float, SubAxes], ...]
    wait: float
    copy: float
    copies: LocalCopies
    chunked: bool = False

    def least(self, problem: Problem, traffic: Fraction, all_to_alls: int, permute: bool) -> float:
        """No plan with this much traffic and these collectives is quicker, with a gather or not."""
        src, dst, copies = parts(problem.src.dims), parts(problem.dst.dims), self.copies
        old, new = math.prod(src), math.prod(dst)

        def on(tiles: int, all_to_alls: int) -> float:
            written = (tiles > old) * copies.slice + permute * copies.permute
            written = (written + all_to_alls * copies.all_to_all) / tiles
            written += (tiles > new) * copies.all_gather / new
            return (all_to_alls + permute + (tiles > new)) * self.wait + written * self.copy

        # Without a gather, only an all-to-all takes sub-axes from a dimension that has too many.
        gives = any(map(operator.mod, dst, src))
        each = [on(new, max(all_to_alls, gives))] if new % old == 0 else []
        each += [on(problem.most_tiles, all_to_alls)] if problem.most_tiles > new else []
        return float(traffic) * self.links[-1][0] + min(each)


def seconds(encoding: WithPermute | WithoutPermute, prices: Prices) -> Iterator[str]:
    """Declare `seconds`, to follow the encoding's own formula. Stage `last + 1` is the gather."""
    problem, last = encoding.problem, encoding.rounds + 1
    permutes = isinstance(encoding, WithPermute)
    target = real(Fraction(1, math.prod(parts(problem.dst.dims))))
    first = next((d for d, size in enumerate(problem.padded) if size > 1), 0)
    later = [d for d in encoding.dims if d != first]

    def price(seconds: float, size: str = "1.0") -> str:
        # Two digits are all that the model is good for, and keep the arithmetic short.
        return term("*", real(Fraction(f"{seconds:.2g}")), size)

    def when(condition: str, cost: str) -> str:
        return term("ite", condition, cost, "0.0")

    def runs(stage: int) -> str:
        changes = encoding.gains if stage <= last else encoding.loses
        return any_of(changes(stage, d) for d in encoding.dims)

    def copied(tiles: float, size: str = "tile") -> str:
        return price(tiles * prices.copy, size)

    copies, total = prices.copies, [when(runs(1), copied(prices.copies.slice))]
    if permutes:
        total += [price(prices.links[0][0], "tile"), price(prices.wait), copied(copies.permute)]
    for stage in range(2, last + 2):
        size, tiles = ("tile", copies.all_to_all) if stage <= last else (target, copies.all_gather)
        total.append(when(runs(stage), term("+", price(prices.wait), copied(tiles, size))))
        # Each link carries what comes from the members that no slower one leads to.
        nearer = size
        for level, (link, slow) in enumerate(prices.links):
            name = f"near_{stage}_{level}"
            yield from divided(problem, name, size, partial(encoding.at_least, stage, among=slow))
            total.append(price(link, term("-", nearer, name)))
            nearer = name

    if copies.repacks:  # unpacking after one collective and packing for the next are one copy
        for stage in range(1, last + 1):
            reasons = [encoding.gains(stage + 1, d) for d in later if stage < last]
            if stage == 1:
                reasons.append("true" if prices.chunked else runs(1))
            else:
                reasons += [encoding.loses(stage, d) for d in later]
            total.append(when(any_of(reasons), copied(1)))
    if copies.reorders_gathers and not (prices.chunked and copies.repacks):
        # What the first dimension loses is gathered last, and by itself.
        yield from divided(problem, "reordered", target, partial(encoding.gathers, first))
        reorders = any_of(encoding.loses(last + 1, d) for d in later)
        total.append(
            when(
                reorders, copied(copies.reorders_gathers, "reordered" if copies.repacks else target)
            )
        )
    yield "(declare-const seconds Real)"
    yield term("assert", term("=", "seconds", term("+", *total)))
