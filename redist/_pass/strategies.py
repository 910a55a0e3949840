"""A strategy with a kernel: how an operation's arrays lie, and what runs on their tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from redist._pass.linking import Kernel
from redist._pass.planner import Planner
from redist._xla.mlir import Op, Value
from redist._xla.sdy import Sharding


class Strategy(NamedTuple):
    """How the operands and then the results lie while `kernel` runs in the operation's place.

    Attributes:
        values: those operands and results. A kernel may read others than the operation does, and
            need not make a result that nothing uses.
        own_bytes: the kernel's traffic.
        chunked: whether it keeps the planner's budget. Others hold their messages whole.
    """

    values: Sequence[Value]
    shardings: Sequence[Sharding]
    own_bytes: float
    kernel: Kernel
    chunked: bool = False


# Offers an operation's strategies, given a sharding for its main array. Of two at one price, the
# earlier is taken.
Finder = Callable[[Op, Sharding, Planner], Iterator[Strategy]]
Finders = Mapping[str, Finder]  # by an operation's name


def whole(sharding: Sharding, dims: Sequence[int]) -> Sharding:
    """`sharding`, with these dimensions not split."""
    return sharding._replace(
        dims=tuple(() if d in dims else a for d, a in enumerate(sharding.dims))
    )
