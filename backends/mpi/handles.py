"""Making communicators, and freeing MPI handles on a thread that may call MPI."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol, TypeVar

from mpi4py import MPI

from redist.backends.mpi import progress
from redist.backends.mpi.agreement import Agreement
from redist.typesys.errors import RedistError


class _Handle(Protocol):
    def free(self) -> None: ...


_Owned = TypeVar("_Owned", bound=_Handle)

_OWNED: dict[weakref.ref[Handles], list[_Handle]] = {}
# The garbage collector runs on any thread, even within an MPI call, so it only lists handles here.
_DROPPED: list[_Handle] = []
_SELF_LOCK = threading.Lock()  # two threads must not make a collective call on COMM_SELF at once


class Handles:
    """Owns MPI handles until `free()`. If it is collected first, `free_dropped` frees them."""

    def __init__(self) -> None:
        self._handles: list[_Handle] = []
        # Not `weakref.finalize`, which fires at exit, before some of the user's handlers.
        _OWNED[weakref.ref(self, _drop)] = self._handles

    def own(self, handle: _Owned) -> _Owned:
        self._handles.append(handle)
        return handle

    def communicator(
        self, agreement: Agreement, make: Callable[..., MPI.Comm], *arguments: int
    ) -> MPI.Intracomm:
        """Collectively call `make`, such as a communicator's `Dup`, and own the result."""
        try:
            # Open MPI fails only on a rank that has run out, and leaves the others inside `make`.
            # So each first tries alone, twice, as a library may need a second one along the way.
            with _SELF_LOCK, ExitStack() as trials:
                for _ in range(2):
                    trials.callback(MPI.COMM_SELF.Split().Free)
            return self.own(MPI.Intracomm(agreement.together(make, *arguments)))
        except MPI.Exception as error:
            said = str(error).strip().rpartition("\n")[2]
            raise RedistError(
                "MPI cannot make another communicator, most likely because too many are in use. "
                f"Each prepared move holds one or more: close() those that are done. ({said})"
            ) from error

    def free(self) -> None:
        _free_all(self._handles)


def watch_finalize() -> None:
    """MPI_Finalize starts by deleting the attributes of COMM_SELF. Call this once."""
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _free_everything())
    MPI.COMM_SELF.Set_attr(key, True)


def _free_everything() -> None:
    """MPICH reports the handles that it finds at its end."""
    progress.stop()
    while _OWNED:
        _free_all(_OWNED.popitem()[1])
    free_dropped()


def _drop(owner: weakref.ref[Handles]) -> None:
    _DROPPED.extend(_OWNED.pop(owner, ()))


def free_dropped() -> None:
    """Free the handles whose owners were collected. The caller must be entitled to call MPI."""
    while _DROPPED:  # a handle may hold the last reference to another owner
        _free_all(_DROPPED)


def _free_all(handles: list[_Handle]) -> None:
    while True:
        try:
            handle = handles.pop()
        except IndexError:  # not tested first, as another thread may take the last one
            return
        handle.free()  # does nothing after MPI_Finalize


class _LastAtExit:
    """Frees all handles. mpi4py finalizes MPI only when no Python code can run any more.

    `atexit` lets go of its handlers after it has called them all, so `__del__` follows every one.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if os.getpid() == self._pid:  # multiprocessing clears the handlers in a forked child
            _free_everything()


atexit.register(_LastAtExit())
