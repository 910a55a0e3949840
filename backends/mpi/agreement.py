"""Turn one rank's bad input into the same error on every rank, so that none is left waiting."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice
from types import TracebackType
from typing import TypeVar

from mpi4py import MPI

from redist.backends.mpi.comm import Context
from redist.typesys.errors import RedistError

_Value = TypeVar("_Value", bound=Hashable)

_SHOWN = 4  # distinct causes in one message, and runs of ranks for each
_FAILED = 2**62  # above every digest


class Agreement:
    """A collective `with` block: every rank leaves it normally, or every rank raises.

    It raises a RedistError if the body raised on any rank, or if ranks stated different facts.
    When all is well it costs one Allreduce of two integers.
    """

    __slots__ = ("_context", "_facts")

    def __init__(self, context: Context) -> None:
        self._context = context
        self._facts: list[tuple[str, Hashable]] = []

    def state(self, name: str, value: Hashable) -> None:
        """Add a fact that must be equal on all ranks. Its `repr` must tell unequal values apart."""
        self._facts.append((name, value))

    def __enter__(self) -> Agreement:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Exception):
            return  # an interrupt must not wait for the others
        digest = _FAILED if error is not None else _digest(tuple(self._facts))
        extremes = array("q", (digest, -digest))
        self._context.collective("Allreduce", MPI.IN_PLACE, extremes, MPI.MAX)
        if extremes[0] == -extremes[1] != _FAILED:
            return
        comm = self._context.comm
        message = _failures(comm.allgather(_cause(error)))
        message = message or _difference(comm.allgather(self._facts))
        if message:
            raise RedistError(message) from (None if isinstance(error, RedistError) else error)


@lru_cache(maxsize=256)
def _digest(facts: tuple[tuple[str, Hashable], ...]) -> int:
    """A hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest(), "big")


def _cause(error: BaseException | None) -> str | None:
    if error is None:
        return None
    return str(error) if isinstance(error, RedistError) else f"{type(error).__name__}: {error}"


def _failures(causes: Sequence[str | None]) -> str:
    failed = [(cause, ranks) for cause, ranks in _ranks_by(causes).items() if cause is not None]
    lines = [f"{_name_ranks(ranks)}: {cause}" for cause, ranks in failed[:_SHOWN]]
    if rest := sorted(rank for _, ranks in failed[_SHOWN:] for rank in ranks):
        lines.append(f"{_name_ranks(rest)} failed too")
    return "\n".join(lines)


def _difference(facts: Sequence[Sequence[tuple[str, Hashable]]]) -> str:
    """The first fact on which ranks differ; nothing if equal values were only printed apart."""
    for stated in zip(*facts, strict=False):
        groups = _ranks_by(stated)
        if len(groups) > 1:
            rarest_first = sorted(groups.items(), key=lambda group: len(group[1]))
            views = "; ".join(
                f"{_name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} {value!r}"
                for (_, value), ranks in rarest_first[:_SHOWN]
            )
            return f"the ranks disagree about {stated[0][0]}: {views}. Pass the same on every rank"
    return ""


def _ranks_by(values: Iterable[_Value]) -> dict[_Value, list[int]]:
    groups: dict[_Value, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return groups


def _name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5", cut short if there are many."""
    runs = (
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    )
    names = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in islice(runs, _SHOWN + 1)]
    if len(names) > _SHOWN:
        names[-1] = "..."
    return ("ranks " if len(ranks) > 1 else "rank ") + ", ".join(names)
