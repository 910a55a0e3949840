"""Errors: one rank meets one, and every rank raises the same, so that none is left waiting.

The rule is that a rank waits for others only in a *vote*, or straight after one that passed. All
votes have one form, so a rank that fails anywhere need not know how far the others have come: it
votes against, and that meets whichever vote they take next.
"""

from __future__ import annotations

import hashlib
import pickle
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice
from types import TracebackType
from typing import Any, TypeAlias, TypeVar

from mpi4py import MPI

from redist.typesys.errors import RedistError

Wait: TypeAlias = Callable[[list[MPI.Request]], object]
_Facts: TypeAlias = tuple[tuple[str, Hashable], ...]
_Value = TypeVar("_Value", bound=Hashable)
_Result = TypeVar("_Result")

_SHOWN = 4  # distinct causes in one message, and runs of ranks for each
_FAILED = 2**62  # above every digest


class Agreement:
    """A collective `with` block: every rank leaves it normally, or every rank raises.

    It raises a RedistError if the body raised on any rank, or if ranks stated different facts.
    The body reaches other ranks only through its methods, and opens no other `Agreement`.
    Leaving it is a vote: one Allreduce of two integers, which is left to `wait` if there is one.
    """

    __slots__ = ("_facts", "_in_step", "_undo", "_wait", "comm")

    def __init__(self, comm: MPI.Intracomm, wait: Wait | None = None) -> None:
        self.comm, self._wait = comm, wait
        self._facts: list[tuple[str, Hashable]] = []
        self._undo: list[Callable[[], object]] = []
        self._in_step = True  # the others will take another vote

    def state(self, name: str, value: Hashable) -> None:
        """Add a fact that must be equal on all ranks. Its `repr` must tell unequal values apart."""
        self._facts.append((name, value))

    def on_failure(self, undo: Callable[[], object]) -> None:
        """Call `undo` if the block fails, here or on another rank."""
        self._undo.append(undo)

    def together(self, collective: Callable[..., _Result], *arguments: Any) -> _Result:
        """Vote, then call an MPI collective. If that fails, it must fail on all ranks."""
        self._vote(None)
        return collective(*arguments)

    def gather(self, value: _Result) -> list[_Result]:
        """Each rank's `value`."""
        return list(map(pickle.loads, self.together(self.comm.allgather, pickle.dumps(value))))

    def broadcast(self, value: _Result, root: int) -> _Result:
        """The `value` of `root`."""
        data = pickle.dumps(value) if self.comm.rank == root else None
        told: _Result = pickle.loads(self.together(self.comm.bcast, data, root))
        return told

    def largest(self, *figures: int) -> Sequence[int]:
        """The maximum of each figure over all ranks."""
        largest = array("q", figures)
        self.together(self.maximize, largest)
        return largest

    def everywhere(self, holds: bool) -> bool:
        return not self.largest(not holds)[0]

    def ballot(self, name: str, value: Hashable) -> Callable[[], None]:
        """A quick way to do, many times, what a block would that only states this fact."""
        facts = ((name, value),)
        ours = array("q", (_digest(facts), -_digest(facts)))
        extremes = ours[:]

        def vote() -> None:
            self.maximize(extremes)
            if extremes != ours:
                found, extremes[:] = extremes[:], ours
                self._count(found, facts, None)

        return vote

    def run(self, move: Callable[..., object], *arguments: Any) -> None:
        """Vote, then call `move`. The others wait inside it, so its errors cannot be shared."""
        self._vote(None)
        self._in_step = False
        move(*arguments)
        self._in_step = True

    def __enter__(self) -> Agreement:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            # An interrupt must not wait for the others.
            if self._in_step and (error is None or isinstance(error, Exception)):
                self._vote(error)
            if error is None:
                self._undo.clear()
        finally:
            while self._undo:
                self._undo.pop()()

    def _vote(self, error: Exception | None) -> None:
        facts, digest = tuple(self._facts), 0
        if facts and error is None:
            self._facts.clear()
            try:
                digest = _digest(facts)
            except Exception as unprintable:
                error = unprintable
        extremes = array("q", (digest, -digest) if error is None else (_FAILED, 0))
        self._in_step = False
        self.maximize(extremes)
        self._count(extremes, facts, error)

    def _count(self, extremes: Sequence[int], facts: _Facts, error: Exception | None) -> None:
        if extremes[0] == _FAILED:
            message = _failures(self.comm.allgather(_cause(error)))
            raise RedistError(message) from (None if isinstance(error, RedistError) else error)
        if extremes[0] != -extremes[1]:
            stated = self.comm.allgather([(name, _portable(value)) for name, value in facts])
            if message := _difference(stated):
                raise RedistError(message)
        self._in_step = True

    def maximize(self, figures: array[int]) -> None:
        if self._wait is None:
            self.comm.Allreduce(MPI.IN_PLACE, figures, MPI.MAX)
        else:
            self._wait([self.comm.Iallreduce(MPI.IN_PLACE, figures, MPI.MAX)])


@lru_cache(maxsize=256)
def _digest(facts: _Facts) -> int:
    """A hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=7).digest(), "big")


def _cause(error: Exception | None) -> str | None:
    if error is None:
        return None
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, RedistError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _portable(value: Hashable) -> Hashable:
    """`value`, or its `repr` if it cannot be sent, as a dtype with odd metadata cannot."""
    try:
        pickle.dumps(value)
    except Exception:
        return repr(value)
    return value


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
