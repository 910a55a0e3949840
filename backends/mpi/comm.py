"""The private communicator that all traffic uses, and what its ranks share and know."""

from __future__ import annotations

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

from mpi4py import MPI

from redist.backends.mpi.agreement import Agreement, Wait
from redist.backends.mpi.handles import Handles, free_dropped, watch_finalize
from redist.backends.mpi.shared import NO_MEMORY, share
from redist.typesys.errors import RedistError, show

# Something under way. It goes on when it is asked for more, once what it yielded is complete.
Work = Iterator[list[MPI.Request]]


class Context:
    """A duplicate of `agreement`'s communicator. Making one is collective.

    `hosts[rank]` numbers the node of each rank. If a machine is `oversubscribed`, with more ranks
    than cores, a rank that spins inside MPI keeps the one it waits for off the processor.
    """

    def __init__(self, agreement: Agreement, hosts: tuple[int, ...], oversubscribed: bool) -> None:
        self.rank, self.size = agreement.comm.rank, agreement.comm.size
        self.hosts, self.oversubscribed = hosts, oversubscribed
        self.wait: Wait = _wait_yielding if oversubscribed else MPI.Request.Waitall
        self.memory = NO_MEMORY
        self.cache: dict[Hashable, Any] = {}  # its values are freed with the context
        self._handles = Handles()
        agreement.on_failure(self.close)
        self.comm = self._handles.communicator(agreement, agreement.comm.Dup)  # MS-MPI has no Idup

    def duplicate(self, agreement: Agreement) -> Context:
        return Context(agreement, self.hosts, self.oversubscribed)

    def agreement(self) -> Agreement:
        return Agreement(self.comm, self.wait if self.oversubscribed else None)

    def call(self, name: str) -> Agreement:
        """The agreement for the whole of the public function `name`."""
        agreement = self.agreement()
        agreement.state("which function to call", name)
        agreement.on_failure(self._forget)  # ranks stop at different places, with different caches
        return agreement

    def group(
        self, agreement: Agreement, ranks: list[int], size: int, owner: Handles
    ) -> MPI.Intracomm | None:
        """Collectively split into groups of `size`. Each rank names its own, in order, or none."""
        if size == self.size and ranks == sorted(ranks):
            return self.comm
        color, place = (ranks[0], ranks.index(self.rank)) if ranks else (MPI.UNDEFINED, 0)
        comm = owner.communicator(agreement, self.comm.Split, color, place)
        return comm if ranks else None

    def reserve_shared(self, agreement: Agreement, nbytes: int) -> bool:
        """Collectively give each rank at least `nbytes` in `self.memory`, if the system can."""
        if self.memory.rank_bytes < nbytes:
            memory = share(agreement, self.hosts, nbytes)
            if memory is None:
                return False
            self.memory = memory
        return True

    def close(self) -> None:
        self._forget()
        self._handles.free()

    def _forget(self) -> None:
        while self.cache:
            self.cache.popitem()[1].free()
        self.memory = NO_MEMORY


def _wait_yielding(requests: list[MPI.Request]) -> None:
    while not MPI.Request.Testall(requests):
        os.sched_yield()


_KEY_LOCK = threading.Lock()


@cache
def _context_key() -> int:
    """A context hangs on the user's communicator as an attribute, so it goes when that is freed."""
    watch_finalize()
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, context: context.close())


def context_of(comm: object) -> Context:
    """The context of a user's communicator. The first call for a communicator is collective."""
    comm = _checked(comm)
    with _KEY_LOCK:
        key = _context_key()
    context = comm.Get_attr(key)
    free_dropped()
    if not isinstance(context, Context):
        with Agreement(comm) as agreement:
            context = Context(agreement, *_survey(agreement))
            comm.Set_attr(key, context)
            agreement.on_failure(partial(comm.Delete_attr, key))
    return context


def _checked(comm: object) -> MPI.Intracomm:
    if not MPI.Is_initialized():
        raise RedistError("MPI is not initialized; call MPI.Init() first")
    if MPI.Is_finalized():
        raise RedistError("MPI is finalized; make this call before MPI.Finalize()")
    if isinstance(comm, MPI.Intercomm) and comm:
        raise RedistError(
            "comm is an intercommunicator, whose ranks number two groups apart; pass "
            "comm.Merge(), and give each group a mesh that lists its ranks there"
        )
    if not isinstance(comm, MPI.Intracomm) or not comm:
        shown = "MPI.COMM_NULL" if isinstance(comm, MPI.Comm) and not comm else show(comm)
        raise RedistError(f"comm is {shown}; pass an intracommunicator, such as MPI.COMM_WORLD")
    return comm


def _survey(agreement: Agreement) -> tuple[tuple[int, ...], bool]:
    """Each rank's node, and whether any machine is oversubscribed and all ranks can yield."""
    comm, handles = agreement.comm, Handles()
    agreement.on_failure(handles.free)
    node = handles.communicator(agreement, comm.Split_type, MPI.COMM_TYPE_SHARED)
    leader = agreement.together(node.bcast, comm.rank)
    handles.free()
    # Cores are counted by machine name, not by node: several nodes may be one machine's guests.
    places = agreement.gather((leader, MPI.Get_processor_name(), _usable_cores()))
    ranks = Counter(machine for _, machine, _ in places)
    cores: dict[str, set[int]] = defaultdict(set)
    numbers: dict[int, int] = {}
    for leader, machine, usable in places:
        cores[machine] |= usable
        numbers.setdefault(leader, len(numbers))
    yields = agreement.everywhere(hasattr(os, "sched_yield"))
    oversubscribed = yields and any(ranks[m] > len(cores[m]) for m in ranks)
    return tuple(numbers[leader] for leader, _, _ in places), oversubscribed


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
