"""Runs the stages of a load or a save: threads read or write while the caller's thread moves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from redist._storage.stores import Stored
from redist.synthesis.options import NAMES, Options, check_names
from redist.typesys import RedistError, limits
from redist.typesys.errors import OverBudget

DEFAULT_BYTES = 2**28
_THREADS = 4
# The budget holds a slab for each thread or two for each of two batches, and the moves' share.
_SLABS = 8
_MOVES = 4  # that share is one in so many

Task = Callable[[], object]
_Planned = TypeVar("_Planned")


class Votes(Protocol):
    """As MPI's `Agreement`: whatever one process raises, all do at their next vote."""

    def state(self, name: str, value: Hashable) -> None: ...
    def gather(self, value: Any) -> list[Any]: ...
    def broadcast(self, value: Any, root: int) -> Any: ...
    def run(self, move: Callable[..., object], *arguments: Any) -> None: ...


class Team(NamedTuple):
    """The processes of a call, this one's place among them, and what closes when the call ends."""

    votes: Votes
    rank: int
    size: int
    options: Options
    files: ExitStack

    def meet(self) -> None:
        self.votes.run(lambda: None)


@contextmanager
def team(votes: Votes, rank: int, size: int, given: dict[str, Any]) -> Iterator[Team]:
    check_names(given, NAMES)
    if (options := Options.parse(**given).not_in_place("load and save")).direct:
        raise RedistError('strategy="direct" copies whole tiles, so it excludes load and save')
    votes.state("the options", options)
    with ExitStack() as files:
        yield Team(votes, rank, size, options, files)


class Budget(NamedTuple):
    """How `max_temp_bytes` is shared out in a process."""

    total: int
    options: Options

    @classmethod
    def of(cls, options: Options, stores: Iterable[Stored]) -> Budget:
        """The default grows with the largest chunk, since a store reads and writes whole ones."""
        needs = [(1, "anything")]
        for store in stores:
            chunk, size = map(store.storage.nbytes, (store.storage.grain, store.shape))
            needs.append((_SLABS * max(chunk, size // limits.SLABS), f"the slabs of {store.name}"))
        (least, task), total = max(needs), options.max_temp_bytes
        if total is None:
            total = max(DEFAULT_BYTES, least)
        if total < least:
            raise OverBudget(total, task, least)
        return cls(total, options)

    @property
    def slab(self) -> int:
        return self.total // _SLABS

    def planned(self, plan: Callable[[Options], _Planned], sharing: int = 1) -> _Planned:
        """What `plan` makes of options for devices, `sharing` of which have one memory."""
        parts = _MOVES * sharing
        try:
            return plan(replace(self.options, max_temp_bytes=self.total // parts, frugal=True))
        except RedistError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OverBudget):
                cause = cause.__context__
            if isinstance(cause, OverBudget):
                raise OverBudget(self.total, "moving slabs", cause.least * parts) from None
            raise


class SlabStage(NamedTuple):
    """Its `steps` yield tasks for threads, and go on once those are done. Meanwhile it holds
    `nbytes`, which all processes must count alike. Between processes, only the steps communicate.
    """

    nbytes: int
    steps: Iterator[Sequence[Task]]


def step(function: Callable[[], object]) -> Iterator[Sequence[Task]]:
    """The steps of a stage that only calls `function`, once all stages before it have ended."""
    yield ()
    function()


def run(stages: Sequence[SlabStage], budget: Budget, votes: Votes) -> None:
    """The threads work on one batch of stages while the last is finished, or the next begun."""
    pool = ThreadPoolExecutor(_THREADS, "redist")

    def advance(batch: Sequence[SlabStage], futures: list[Future[object]]) -> None:
        for stage in batch:
            futures += map(pool.submit, next(stage.steps, ()))

    last, waiting = list[SlabStage](), list[Future[object]]()
    try:
        for batch in [*_batches(stages, budget.slab), []]:
            votes.run(advance, batch, begun := list[Future[object]]())
            while waiting:
                waiting.pop(0).result()
            votes.run(advance, last, [])
            last, waiting = batch, begun
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(stages: Iterable[SlabStage], most: int) -> list[list[SlabStage]]:
    batches, size = [list[SlabStage]()], 0
    for stage in stages:
        if batches[-1] and size + stage.nbytes > most:
            batches.append([])
            size = 0
        batches[-1].append(stage)
        size += stage.nbytes
    return batches
