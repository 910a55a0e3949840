"""Prepared moves: the back end's public face."""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

from redist.backends.copy import Array
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.checks import check_meshes, check_plan, check_tile, check_writable
from redist.backends.mpi.comm import Context, context_of
from redist.backends.mpi.program import RankProgram
from redist.typesys import Plan, RedistError


def prepare(plan: Plan, comm: MPI.Intracomm) -> Move:
    """Set `plan` up on `comm` once, to run it many times. A device id is a rank.

    All ranks of `comm` call this, with the same plan, and then call the result together.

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
        check_plan(plan, agreement)
        check_meshes((plan.src.mesh, plan.dst.mesh), context.size)
        return Move(plan, context.duplicate(agreement), agreement)


class Move:
    """A prepared plan. It has its own communicator and buffers, and frees them on `close()`."""

    def __init__(self, plan: Plan, context: Context, agreement: Agreement) -> None:
        self._plan, self._context = plan, context
        program = RankProgram(plan, context, agreement)
        self._scratch = np.empty(program.scratch_bytes, np.uint8)
        self._program: RankProgram | None = program

    def __call__(self, tile: Array | None, out: Array | None = None) -> Array | None:
        """Collectively turn this rank's source tile into its target tile.

        Args:
            tile: an array with any strides, which is only read; None outside the source's mesh.
            out: where to write the result, such as the interior of an array with ghost cells.

        Returns:
            `out`, or else a new array; None on a rank outside the target's mesh.

        Raises:
            RedistError: on every rank, before anything is written, if any rank's `tile` or `out`
                does not fit. The move stays usable.
        """
        if self._program is None:
            raise RedistError("this move is closed; prepare the plan again")
        if MPI.Is_finalized():
            raise RedistError("MPI is finalized; call the move before MPI.Finalize()")
        plan, target_shape = self._plan, self._program.target_shape
        with self._context.agreement():
            source = check_tile(tile, "tile", plan.src, self._program.source_shape, plan.dtype)
            if out is None:
                target = out = None if target_shape is None else np.empty(target_shape, plan.dtype)
            else:
                target = check_tile(out, "out", plan.dst, target_shape, plan.dtype)
                check_writable({"out": out}, {} if source is None else {"the input tile": source})
        self._program(source, target, self._scratch)
        return out

    def close(self) -> None:
        """Free the communicators, datatypes and buffers. Closing again does nothing."""
        if self._program is not None:
            self._program.free()
            self._context.close()
            self._program = None
            del self._scratch

    def __enter__(self) -> Move:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'Closed move' if self._program is None else 'Move'} of {self._plan!r}>"
