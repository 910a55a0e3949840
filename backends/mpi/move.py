"""Prepared moves: the back end's public face."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from redist.backends.mpi.checks import Claims, check_meshes, check_plan, check_writable
from redist.backends.mpi.comm import Context, context_of
from redist.backends.mpi.in_place import InPlaceProgram
from redist.backends.mpi.methods.binding import Binding
from redist.backends.mpi.program import Fields, Order, RankProgram, abandon
from redist.backends.mpi.recent import Known, RecentCalls
from redist.backends.mpi.request import MoveRequest, StagedRequest
from redist.backends.mpi.via import ViaProgram, identify
from redist.typesys import AnyPlan, RedistError
from redist.typesys.custom.forms import checked_order
from redist.typesys.errors import show
from redist.typesys.trees import Tree, filled
from redist.typesys.via.plan import ViaPlan

_LISTS = (list, tuple)
_UNKNOWN: Known = (), None, None

# A call's tiles and outputs as arrays, any binding to them, and what the call returns.
_Arguments = tuple[Fields, Fields, Binding | None, Any]


def prepare(
    plan: AnyPlan | ViaPlan, comm: MPI.Intracomm, check: bool = True, order: Order = "C"
) -> Move:
    """Set `plan` up on `comm` once, to run it many times. A device id is a rank.

    All ranks of `comm` call this, with the same arguments, and then call the result together.

    Args:
        plan: from `redist.plan` or `redist.tune`. With `via=`, the move takes and gives trees.
        comm: an mpi4py communicator.
        check: whether each call shares bad input with all ranks, which synchronises them. If not,
            a rank with bad input raises alone, and its peers may wait for it.
        order: "F" makes new results column-major, and expects tiles to be so.

    Example:
        with prepare(redist.plan(src, dst, dtype="float32"), MPI.COMM_WORLD) as move:
            fresh = move(tile)
            move(tile, out=padded[1:-1, 1:-1])

    Raises:
        RedistError: on every rank, if the ranks' plans differ or do not fit `comm`, or if any
            rank fails to set the move up.
    """
    context = context_of(comm)
    with context.call("prepare") as agreement:
        if isinstance(plan, ViaPlan):
            agreement.state("the plan", identify(plan))
            kind: Callable[..., Any] = ViaProgram
        else:
            check_plan(plan, agreement)
            check_meshes((plan.src.mesh, plan.dst.mesh), context.size)
            kind = InPlaceProgram if plan.schedule.in_place else RankProgram
        if not isinstance(check, bool):
            raise RedistError(f"check must be True or False, got {show(check)}")
        agreement.state("check", check)
        agreement.state("order", checked_order(order))
        own = context.duplicate(agreement)
        program = kind(plan, own, agreement, order=order)
        return (_ViaMove if kind is ViaProgram else Move)(program, own, check, order)


class Move:
    """A prepared plan. It has its own communicator and buffers, and frees them on `close()`."""

    def __init__(self, program: Any, context: Context, check: bool, order: Order) -> None:
        self._program, self._plan, self._context = program, program.plan, context
        self._check, self._order, self._closed = check, order, False
        self._scratch = np.empty(self._program.scratch_bytes, np.uint8)
        self._recent, self._wait = RecentCalls(watches=not check), context.wait
        self._posting = self._recent.known if self._program.run_posts and not check else {}
        self._may_post = isinstance(self._program, RankProgram) and self._program.may_post
        self._ballot = functools.cache(functools.partial(_ballot, context))
        self._last: weakref.ref[MoveRequest] | None = None

    def __call__(self, tile: Any, out: Any = None) -> Any:
        """Collectively turn this rank's source tile into its target tile.

        Args:
            tile: an array on the host with any strides, which is only read; None outside the
                source's mesh. Or a list of such fields: unless they are streamed or all-reduced,
                they go in one message to each peer.
            out: where to write the result, or a list of such. If the layouts differ at most in a
                halo, it may share its interior with `tile`.

        Returns:
            `out`, or else a new array or a list of them; None on a rank outside the target's mesh.

        Raises:
            RedistError: before anything is written, if `tile` or `out` does not fit; with `check`,
                on every rank. The move stays usable.
        """
        # A small move takes a few microseconds, so `_checked` is spelt out for a known call.
        looks, binding, _ = self._posting.get((id(tile), id(out)), _UNKNOWN)
        if (
            binding
            and looks == (tile.strides, tile.dtype, out.strides, out.dtype, out.flags.writeable)
            and binding.live  # none is, after `close` or MPI_Finalize
            and self._last is None
        ):
            result = out
        else:
            tiles, outs, binding, result = self._checked(tile, out, at_once=False)
            if binding is None:
                self._program(tiles, outs, self._scratch)
                return result
            if self._may_post and not self._program.in_order(tiles, outs):
                self._program.in_stages(tiles, outs, self._scratch)
                return result
        try:
            binding.run(self._wait)
        except BaseException as error:
            abandon(error, self, tile, result)
            raise
        return result

    def start(self, tile: Any, out: Any = None) -> MoveRequest:
        """Post the messages of a call, and return a request with `test()` and `wait()`.

        Until that is complete, `tile` may be read but not written, and `out` is the move's. A move
        has one request at a time: whatever it is next asked to do, it first waits for that.
        """
        tiles, outs, binding, result = self._checked(tile, out, at_once=True)
        if binding is None:
            work = self._program.work(tiles, outs, self._scratch, at_once=True)
            request: MoveRequest = StagedRequest(work, self._wait, result, (self, tiles, outs))
        else:
            request = MoveRequest(binding.work(), self._wait, result, (self, tiles, outs))
        self._last = weakref.ref(request)
        return request

    def _checked(self, tile: Any, out: Any, *, at_once: bool) -> _Arguments:
        if self._closed:
            raise RedistError("this move is closed; prepare the plan again")
        if MPI.Is_finalized():
            raise RedistError("MPI is finalized; call the move before MPI.Finalize()")
        self._settle()
        try:
            arguments = self._arguments(tile, out, at_once)
        except Exception:
            with self._context.agreement() if self._check else contextlib.nullcontext():
                raise
        if self._check:
            self._ballot(at_once, len(arguments[0]))()
        return arguments

    def _arguments(self, tile: Any, out: Any, at_once: bool) -> _Arguments:
        several = isinstance(tile, _LISTS) or isinstance(out, _LISTS)
        given, wanted = _fields(tile, out) if several else ((tile,), (out,))
        binds = self._program.start_posts if at_once else self._program.run_posts or self._may_post
        looks, binding, _ = self._recent.recall(given, wanted) or _UNKNOWN
        if looks and (not binds or (binding and binding.live)):
            return tuple(given), tuple(wanted), binding if binds else None, out

        tiles, outs = self._arrays(given, wanted, several)
        together = 1 if self._plan.schedule.in_place else len(tiles)  # fields
        if self._scratch.size < (needed := together * self._program.scratch_bytes):
            self._recent.known.clear()
            self._scratch = np.empty(0, np.uint8)  # or both would be held at once
            self._scratch = np.empty(needed, np.uint8)
        binding = self._program.bind(tiles, outs, self._scratch) if binds else None
        self._recent.remember(given, wanted, binding)
        results = [new if old is None else old for old, new in zip(wanted, outs, strict=True)]
        if out is not None and all(map(operator.is_, results, wanted)):
            return tiles, outs, binding, out
        return tiles, outs, binding, results if several else results[0]

    def _arrays(
        self, given: Sequence[Any], wanted: Sequence[Any], several: bool
    ) -> tuple[Fields, Fields]:
        """The tiles as arrays, and where their results go."""
        claims, tiles, outs = Claims(self._context.rank, self._order), [], []
        for number, pair in enumerate(zip(given, wanted, strict=True)):
            tile, out = claims.add(self._plan, *pair, "tile", f"[{number}]" * several)
            tiles.append(tile)
            outs.append(self._program.new_tile() if out is None else out)
        if claims.written:
            check_writable(claims.written, claims.read)
        return tiles, outs

    def _settle(self) -> None:
        if self._last is not None and (request := self._last()):
            request.wait()
        self._last = None

    def close(self) -> None:
        """Wait for any request, and free all handles and buffers. Closing again does nothing."""
        if not self._closed:
            if not MPI.Is_finalized():
                self._settle()
            self._closed = True
            self._recent.known.clear()
            self._program.free()
            self._context.close()
            self._scratch = np.empty(0, np.uint8)

    def __enter__(self) -> Move:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        # After an error the peers may never do their part, so a request is left to keep the move.
        if error is None or not (self._last and (request := self._last()) and request.pending):
            self.close()

    def __repr__(self) -> str:
        return f"<{'Closed move' if self._closed else 'Move'} of {self._plan!r}>"


class _ViaMove(Move):
    """Its lists are parts of a tree, and no fields."""

    def _arguments(self, tile: Any, out: Any, at_once: bool) -> _Arguments:
        plan, program = self._plan, self._program
        tiles, outs, results = program.checked(plan.trees, tile, "tile", out)
        Tree(tile, "tile", src=plan.trees[0])  # one array must not stand for several
        for number, result in enumerate(plan.results):
            if results[number] is None:
                results[number] = outs[number] = program.new_tile(result)
        return tiles, outs, None, filled(plan.trees[1], results)


def _fields(tile: Any, out: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Two lists of one length. None stands for a list of None."""
    count = len(tile if isinstance(tile, _LISTS) else out)
    given, wanted = ([None] * count if side is None else side for side in (tile, out))
    if not count or not all(isinstance(s, _LISTS) and len(s) == count for s in (given, wanted)):
        outline = [
            f"a list of {len(s)}" if isinstance(s, _LISTS) else "no list" for s in (tile, out)
        ]
        raise RedistError(
            f"tile is {outline[0]} and out is {outline[1]}; for several fields pass one or more "
            "tiles, and as many outputs or None"
        )
    return given, wanted


def _ballot(context: Context, at_once: bool, fields: int) -> Callable[[], None]:
    call = f"{'move.start' if at_once else 'move'}() of {fields} field{'s' * (fields > 1)}"
    return context.agreement().ballot("the call", call)
