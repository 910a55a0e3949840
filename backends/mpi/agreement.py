"""Bad input: one rank finds it, and every rank raises the same error, so none is left waiting."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice
from types import TracebackType
from typing import TypeGuard, TypeVar

import numpy as np
from mpi4py import MPI

from redist.backends.copy import Array
from redist.backends.mpi.comm import Context
from redist.backends.mpi.select import METHODS
from redist.typesys import Layout, Mesh, Plan
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, show
from redist.typesys.layout import Shape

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


# What one rank can check by itself, inside an `Agreement`.


def check_plan(plan: object, agreement: Agreement) -> Plan:
    """`plan`, if this back end can run it. All ranks must have the same."""
    if not isinstance(plan, Plan):
        raise RedistError(f"plan must be a redist.Plan, got {show(plan)}; redist.plan makes one")
    if plan.schedule.method not in (None, *METHODS):
        raise RedistError(
            f"the plan's method is {show(plan.schedule.method)}, but on MPI it must be None or "
            f"one of {', '.join(map(repr, METHODS))}"
        )
    agreement.state("src", plan.src)
    agreement.state("dst", plan.dst)
    agreement.state("the dtype", plan.dtype)
    agreement.state("the plan", _identify(plan))
    return plan


@lru_cache(maxsize=128)
def _identify(plan: Plan) -> str:
    digest = hashlib.blake2b(plan.to_json().encode(), digest_size=8).hexdigest()
    return f"{', '.join(step.title for step in plan.steps)} with {plan.schedule}, digest {digest}"


def check_meshes(meshes: Collection[Mesh], size: int) -> None:
    """Refuse a communicator that lacks ranks, or that is larger than the one plain mesh in use.

    Ranks may stand idle only where the meshes say so: by differing, or by listing their devices.
    """
    orders = {mesh.order for mesh in meshes}
    if orders == {range(size)}:
        return
    for mesh in meshes:
        last = mesh.size - 1 if isinstance(mesh.order, range) else max(mesh.order)
        if last >= size:
            raise RedistError(
                f"comm has {size} ranks, but the mesh ({mesh}) has device {last}, and a device id "
                f"is a rank; run on {last + 1} ranks, or use a smaller mesh"
            )
        if orders == {range(mesh.size)}:
            raise RedistError(
                f"comm has {size} ranks, but the mesh ({mesh}) has {mesh.size} devices; use a mesh "
                f"of {size} devices, or split the communicator"
            )


def check_tile(
    tile: object, name: str, layout: Layout, shape: Shape | None, dtype: DType | None
) -> Array | None:
    """`tile` as an array, if it has `shape`, this rank's under `layout`, and `dtype`, if given."""
    if shape is None:
        if tile is not None:
            raise RedistError(
                f"{name} must be None on a rank outside the mesh of {layout} ({layout.mesh}), "
                f"got {_describe(tile)}"
            )
        return None
    if not _is_plain(tile):
        raise RedistError(
            f"{name} must be a plain NumPy array of shape {shape}, this rank's tile of {layout}, "
            f"got {_describe(tile)}"
        )
    if tile.shape != shape:
        raise RedistError(
            f"{name} has shape {tile.shape}, but this rank's tile of {layout} has shape {shape}"
        )
    if dtype is not None and tile.dtype != dtype:
        raise RedistError(
            f"{name} has dtype {tile.dtype}, but the plan is for {dtype}; convert it, or plan again"
        )
    return np.asarray(tile)


def check_writable(out: object, tile: Array | None) -> None:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise RedistError(f"out must be a writable array, got a read-only {type(out).__name__}")
    if 0 in out.strides and out.size and max(np.compress(np.equal(out.strides, 0), out.shape)) > 1:
        raise RedistError(f"out has strides {out.strides}, so its elements overlap; copy it")
    if tile is not None and _may_overlap(tile, out):
        raise RedistError("out overlaps the input tile; pass another array, or None for a new one")


def _may_overlap(a: Array, b: Array) -> bool:
    """Exact, so that interleaved views pass, unless that would take long."""
    try:
        return bool(np.shares_memory(a, b, 100_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _is_plain(tile: object) -> TypeGuard[Array]:
    """A mask would be lost on the way. The first test spares most calls the import of numpy.ma."""
    return type(tile) is np.ndarray or (
        isinstance(tile, np.ndarray | np.generic) and not isinstance(tile, np.ma.MaskedArray)
    )


def _describe(value: object) -> str:
    if value is None:
        return "None"
    shape = getattr(value, "shape", None)
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return show(value) if shape is None else f"a {kind} of shape {show(shape)}"
