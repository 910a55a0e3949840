"""The private communicator that all traffic uses, and what its ranks share and know."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from redist.backends.mpi import cma
from redist.typesys.errors import RedistError, show

_DIRECTORY = "/dev/shm"
# AMD's `rep movsb` is three times slower if, within a page, the target lies a few bytes after the
# source. Large NumPy arrays start 16 bytes into a page, so buffers must not start at 0.
_SKEW_BYTES = 17 * 64


@dataclass(frozen=True)
class SharedMemory:
    """A node's memory. This rank writes the `rank_bytes` from `start` on, and may read it all."""

    bytes: NDArray[np.uint8]
    start: int
    rank_bytes: int


NO_MEMORY = SharedMemory(np.empty(0, np.uint8), 0, 0)


def share(comm: MPI.Intracomm, hosts: tuple[int, ...], nbytes: int) -> SharedMemory | None:
    """Collectively map `nbytes` for each rank of a node; None everywhere if any rank cannot.

    It is a mapped file rather than an MPI window: a full /dev/shm is then an answer instead of a
    SIGBUS, and letting go of it is not collective, so the garbage collector may do it.
    """
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[comm.rank]]
    rank_bytes = -(-(_SKEW_BYTES + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    start, total = neighbours.index(comm.rank) * rank_bytes, len(neighbours) * rank_bytes
    path = memory = None
    with ExitStack() as unlink:  # the file has a name only until everyone has mapped it
        if comm.rank == neighbours[0]:
            with suppress(OSError):
                file = unlink.enter_context(
                    tempfile.NamedTemporaryFile(prefix=f"redist-{os.getpid()}-", dir=_DIRECTORY)
                )
                file.truncate(total)
                path = file.name
        path = comm.allgather(path)[neighbours[0]]
        if path is not None:
            with suppress(OSError), open(path, "r+b") as mapped:
                # Each rank allocates its own part, which places the pages near its core.
                os.posix_fallocate(mapped.fileno(), start, rank_bytes)
                data = np.frombuffer(mmap.mmap(mapped.fileno(), total), np.uint8)
                memory = SharedMemory(data, start + _SKEW_BYTES, rank_bytes - _SKEW_BYTES)
        return memory if comm.allreduce(memory is not None, MPI.LAND) else None


class _Handle(Protocol):
    def free(self) -> None: ...


_Owned = TypeVar("_Owned", bound=_Handle)


class Handles:
    """Owns MPI handles: frees them on `free()`, when it is collected, or else at exit."""

    def __init__(self) -> None:
        self._handles: list[_Handle] = []
        weakref.finalize(self, _free_all, self._handles)

    def own(self, handle: _Owned) -> _Owned:
        self._handles.append(handle)
        return handle

    def free(self) -> None:
        _free_all(self._handles)


def _free_all(handles: list[_Handle]) -> None:
    while handles:
        handles.pop().free()  # does nothing after MPI_Finalize


class Group(NamedTuple):
    """The members of a collective, in the order of their communicator."""

    ranks: list[int]
    comm: MPI.Intracomm


class Context:
    """A duplicate of a user's communicator. Making one is collective.

    `hosts[rank]` numbers the node of each rank. If a machine is `oversubscribed`, with more ranks
    than cores, a rank that spins inside MPI keeps the one it waits for off the processor.
    `pids[rank]` is its process, if the ranks of a node can copy to and from each other's memory.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        hosts: tuple[int, ...],
        oversubscribed: bool,
        pids: tuple[int, ...],
    ) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.hosts, self.oversubscribed, self.pids = hosts, oversubscribed, pids
        self.wait: Callable[[list[MPI.Request]], object] = (
            _wait_yielding if oversubscribed else MPI.Request.Waitall
        )
        self.memory = NO_MEMORY
        self.cache: dict[Hashable, Any] = {}  # its values are freed with the context
        self._handles = Handles()
        self.comm, request = comm.Idup()
        self.wait([request])
        self._handles.own(self.comm)

    def duplicate(self) -> Context:
        return Context(self.comm, self.hosts, self.oversubscribed, self.pids)

    def collective(self, name: str, *buffers: Any, comm: MPI.Intracomm | None = None) -> None:
        """Run the collective `name`, such as "Allreduce", in the form that suits the machine."""
        comm = comm or self.comm
        if self.oversubscribed:
            self.wait([getattr(comm, "I" + name.lower())(*buffers)])
        else:
            getattr(comm, name)(*buffers)

    def group(self, ranks: list[int], size: int, owner: Handles) -> Group | None:
        """Collectively split into groups of `size`. Each rank names its own, sorted, or none."""
        if size == self.size:
            return Group(ranks, self.comm)
        comm = self.comm.Split(ranks[0] if ranks else MPI.UNDEFINED, self.rank)
        return Group(ranks, owner.own(MPI.Intracomm(comm))) if ranks else None

    def reserve_shared(self, nbytes: int) -> bool:
        """Collectively give each rank at least `nbytes` in `self.memory`, if the system can."""
        if self.memory.rank_bytes < nbytes:
            memory = share(self.comm, self.hosts, nbytes)
            if memory is None:
                return False
            self.memory = memory
        return True

    def close(self) -> None:
        while self.cache:
            self.cache.popitem()[1].free()
        self.memory = NO_MEMORY
        self._handles.free()


def _wait_yielding(requests: list[MPI.Request]) -> None:
    while not MPI.Request.Testall(requests):
        os.sched_yield()


# The context hangs on the user's communicator as an attribute, so it goes when that is freed.
_CONTEXT_KEY = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, context: context.close())


def context_of(comm: object) -> Context:
    """The context of a user's communicator. The first call for a communicator is collective."""
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        shown = "MPI.COMM_NULL" if isinstance(comm, MPI.Comm) and not comm else show(comm)
        raise RedistError(f"comm is {shown}; pass an intracommunicator, such as MPI.COMM_WORLD")
    context = comm.Get_attr(_CONTEXT_KEY)
    if not isinstance(context, Context):
        hosts, oversubscribed = _survey(comm)
        context = Context(comm, hosts, oversubscribed, cma.reachable(comm, hosts))
        comm.Set_attr(_CONTEXT_KEY, context)
    return context


def _survey(comm: MPI.Intracomm) -> tuple[tuple[int, ...], bool]:
    """Each rank's node, and whether any machine is oversubscribed."""
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    leader = node.bcast(comm.rank)
    node.Free()
    # Cores are counted by machine name, not by node: several nodes may be one machine's guests.
    places = comm.allgather((leader, MPI.Get_processor_name(), _usable_cores()))
    ranks = Counter(machine for _, machine, _ in places)
    cores: dict[str, set[int]] = defaultdict(set)
    numbers: dict[int, int] = {}
    for leader, machine, usable in places:
        cores[machine] |= usable
        numbers.setdefault(leader, len(numbers))
    oversubscribed = hasattr(os, "sched_yield") and any(ranks[m] > len(cores[m]) for m in ranks)
    return tuple(numbers[leader] for leader, _, _ in places), oversubscribed


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
