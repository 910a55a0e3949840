"""What `audit` returns: data, which prints as a table."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.errors import JaxRuntimeError

from redist._pass import hlo
from redist.typesys import Plan
from redist.typesys.printing import format_bytes, table


class Figures(NamedTuple):
    traffic_bytes: int
    temp_bytes: int | None
    doubts: tuple[str, ...]

    @classmethod
    def of(cls, compiled: Any) -> Figures:
        return cls._read(compiled.as_text(), compiled.memory_analysis())

    @classmethod
    def of_executable(cls, executable: Any) -> Figures:
        """Of one that JAX has not wrapped. A back end may implement neither method."""
        text = memory = None
        with contextlib.suppress(JaxRuntimeError):
            text = compiled_text(executable)
        with contextlib.suppress(JaxRuntimeError):
            memory = executable.get_compiled_memory_stats()
        return cls._read(text, memory)

    @classmethod
    def _read(cls, text: str | None, memory: Any) -> Figures:
        if text:
            received, _, doubts = hlo.read(text)
        else:
            received, doubts = (
                (0,),
                ("this back end shows no compiled code, so traffic counts as 0",),
            )
        if memory is None:
            return cls(max(received), None, (*doubts, "this back end reports no temporaries"))
        return cls(max(received), memory.temp_size_in_bytes, doubts)


def compiled_text(executable: Any) -> str:
    return "\n\n".join(module.to_string() for module in executable.hlo_modules())


@dataclass(frozen=True)
class Reshard:
    """One reshard that moves data, after the rewrite rules.

    Attributes:
        location: the user's file and line, as "model.py:12" with the file's whole path.
        src: the type before it, as text.
        dst: the type after it.
        plan: its plan, or None if the planner cannot express it.
        count: how often it runs in one call, if every branch around it is taken.
        open_ended: whether a loop around it has trips that depend on data. That counts as one.
        reason: why there is no plan.
    """

    location: str
    src: str
    dst: str
    plan: Plan | None
    count: int
    open_ended: bool
    reason: str | None


@dataclass(frozen=True, repr=False)
class Report:
    """The reshards of a program, and its figures for one device, read from the compiled code.

    Attributes:
        reshards: in the program's order.
        notes: what else stays with XLA, and why; and why the totals are not exact.
        traffic_bytes: what the busiest device receives under `redist.jit`, in all collectives.
        temp_bytes: the temporaries under `redist.jit`, or None if the back end reports none.
        xla_traffic_bytes: the traffic under `jax.jit`, or None if that cannot compile the program.
        xla_temp_bytes: the temporaries under `jax.jit`, or None for either reason.
        exact: whether the compiled code settles all of these totals.
    """

    reshards: tuple[Reshard, ...]
    notes: tuple[str, ...]
    traffic_bytes: int
    temp_bytes: int | None
    xla_traffic_bytes: int | None
    xla_temp_bytes: int | None
    exact: bool = True

    @classmethod
    def of(
        cls,
        reshards: tuple[Reshard, ...],
        notes: tuple[str, ...],
        ours: Figures,
        xla: Figures | None,
    ) -> Report:
        doubts = dict.fromkeys(ours.doubts + (xla.doubts if xla else ()))
        notes += tuple(f"The totals are not exact: {doubt}." for doubt in doubts)
        traffic, temp = (xla.traffic_bytes, xla.temp_bytes) if xla else (None, None)
        return cls(reshards, notes, ours.traffic_bytes, ours.temp_bytes, traffic, temp, not doubts)

    def __repr__(self) -> str:
        heading = ["where", "source", "target", "runs", "plan", "traffic", "bound"]
        listed = table([heading, *map(_row, self.reshards)], "<<<><>>")
        totals = [
            ["whole program", "traffic", "temporaries"],
            ["jax.jit", _bytes(self.xla_traffic_bytes), _bytes(self.xla_temp_bytes)],
            ["redist.jit", _bytes(self.traffic_bytes), _bytes(self.temp_bytes)],
        ]
        refused = [
            f"{r.location}: the reshard stays with XLA: {r.reason}."
            for r in self.reshards
            if r.reason
        ]
        parts = [
            listed if self.reshards else ["No reshard to plan."],
            table(totals, "<>>"),
            [_from_here(note) for note in (*refused, *self.notes)],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _row(reshard: Reshard) -> list[str]:
    runs = f"{reshard.count}{' a trip' if reshard.open_ended else ''}"
    row, plan = [_from_here(reshard.location), reshard.src, reshard.dst, runs], reshard.plan
    if plan is None:
        return [*row, "stays with XLA", "-", "-"]
    steps = ", ".join(step.kind for step in plan.steps)
    return [*row, steps, _bytes(plan.traffic_bytes), _bytes(plan.lower_bound_bytes)]


def _bytes(count: int | None) -> str:
    return "-" if count is None else format_bytes(count)


def _from_here(line: str) -> str:
    """Shortens a leading path that lies under the working directory."""
    return line.removeprefix(os.path.join(os.getcwd(), ""))
