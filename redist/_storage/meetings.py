"""The votes of the processes of a `jax.distributed` job, for one call."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from redist._jax import agreement
from redist._storage import pipeline
from redist.backends.jax import compat, store
from redist.typesys import RedistError

_VALUE = "value"


@contextlib.contextmanager
def team(name: str, processes: Sequence[int], given: dict[str, Any]) -> Iterator[pipeline.Team]:
    """A block that all of these `processes` leave normally, or none. This one is among them."""
    if not compat.is_eager():
        raise RedistError(f"{name} cannot be traced; call it outside jit and other transformations")
    votes = _Ballots(processes)
    votes.state("the function", name)
    try:
        rank = processes.index(jax.process_index())
        with pipeline.team(votes, rank, len(processes), given) as found:
            yield found
        votes.gather(None)
    except BaseException as error:
        if votes.in_step and len(processes) > 1:
            agreement.withdraw(processes, error)
        raise


class _Ballots:
    """Values go as JSON. Where all processes give the same, they exchange only a digest."""

    def __init__(self, processes: Sequence[int]) -> None:
        self._processes, self._facts = processes, dict[str, str]()
        self.in_step = True  # the others will come to another meeting

    def state(self, name: str, value: Hashable) -> None:
        self._facts[name] = f"{name} {value}"

    def gather(self, value: Any) -> list[Any]:
        if len(self._processes) == 1:
            return [value]
        topics, self._facts = self._facts | {_VALUE: json.dumps(value)}, {}
        if (dispute := store.compare(self._processes, topics)) is None:
            return [value] * len(self._processes)
        if dispute.topic != _VALUE:
            self.in_step = False
            raise RedistError(agreement.explain(dispute))
        return [json.loads(dispute.words[process]) for process in self._processes]

    def broadcast(self, value: Any, root: int) -> Any:
        return self.gather(value if self._processes[root] == jax.process_index() else None)[root]

    def run(self, move: Callable[..., object], *arguments: Any) -> None:
        self.gather(None)
        move(*arguments)
