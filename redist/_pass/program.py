"""A module and its rewrite: compiles both, and keeps the one that moves less.

Measuring is what makes "never more traffic than `jax.jit`" hold for every program. It costs a
second, quicker compilation, of programs in which the pass expects to save something.
"""

from __future__ import annotations

import functools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from redist._jax import request
from redist._pass import audit, frames, hook, locations, mlir, pipeline
from redist._pass.audit import Figures
from redist._pass.mlir import Module
from redist._pass.per_op import WORTHWHILE
from redist._pass.probe import Probe, quickly
from redist._pass.propagation import UnknownOperationError
from redist._pass.remarks import Remarks
from redist._pass.switch import Setting
from redist._report.report import Report
from redist.backends.jax import compat, cpu_direct
from redist.typesys import Layout, Plan, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.printing import format_bytes

_STAYS = "The whole program stays with XLA"


class Choice(NamedTuple):
    """The executable to run, and XLA's figures if another program of XLA's was compiled."""

    executable: Any
    planned: bool = False
    xla: Figures | None = None
    note: str | None = None


class Program:
    """`module` is the code that the pass offers. On an abstract mesh there are no `devices`.

    Direct moves add to the module's `host_callbacks`, which are None if it is being exported.
    """

    def __init__(
        self,
        original: Module,
        setting: Setting,
        platforms: Sequence[str],
        devices: Any,
        host_callbacks: list[Any] | None,
    ) -> None:
        self.breaks_budget, self._audited = False, setting.listener is not None
        original = locations.with_own_lines(original) if self._audited else original
        self._options, self._platforms, self._devices = setting.options, platforms, devices
        here = devices and tuple(platforms) == (devices[0].client.platform,)
        self._probe = Probe(original, devices if here else None)
        self._plain, self._planned = original, None
        self._remarks: Remarks | None = None
        self._notes: list[str] = []
        self._definition = setting.definition or frames.caller()
        self._callbacks = None
        if mlir.partitions(original) > 1:
            if self._options.direct:
                cpu_direct.check_devices(platforms[0], self._listed, host_callbacks is None)
                assert host_callbacks is not None
                self._callbacks = compat.Callbacks(host_callbacks)
            self._run_pass(original, self._definition)
        self.module = self._plain if self._planned is None else self._planned

    @property
    def cacheable(self) -> bool:
        """A cache on disk would lose a warning, and the functions that direct moves call."""
        return not (self.breaks_budget or (self._callbacks and self._callbacks.used))

    def choose(self, compile: Callable[[Module, Any], Any], options: Any) -> Choice:
        if self._planned is None:
            return Choice(compile(self._plain, options))
        try:
            ours = compile(self._planned, options)
        except jax.errors.JaxRuntimeError as error:
            theirs = compile(self._plain, options)  # raises if the fault is not the pass's
            self._give_up(f"its rewrite does not compile ({error})")
            return Choice(theirs)
        if self._options.max_temp_bytes is not None and not self._audited:
            return Choice(ours, True)
        if self._probe.xla_aborts:
            return Choice(ours, True, note="XLA by itself aborts the process on this program.")
        try:
            with hook.no_xla_warnings():
                theirs = compile(self._plain, options if self._audited else quickly(options))
        except jax.errors.JaxRuntimeError as error:  # as when it would run out of memory
            note = f"XLA by itself cannot compile this program: {_gist(error)}"
            return Choice(ours, True, note=note)

        planned, figures = Figures.of_executable(ours).traffic_bytes, Figures.of_executable(theirs)
        if self._prefers_plans(planned, figures.traffic_bytes):
            return Choice(ours, True, figures)
        cost = "as much" if planned == figures.traffic_bytes else format_bytes(planned)
        theirs = theirs if self._audited else compile(self._plain, options)
        return Choice(theirs, note=f"{_STAYS}: with these plans it would move {cost}.")

    def report(self, choice: Choice, figures: Figures) -> Report:
        """`figures` are those of the chosen program."""
        reshards, left = self._remarks.reshards() if self._remarks else ((), 0)
        notes = [*self._notes, *filter(None, [choice.note])]
        if left and self._planned is None:
            notes.append(f"{_STAYS}: with these plans it would move about as much.")
        elif left and choice.planned:
            notes.append(f"XLA keeps {left} of the reshards, for which it moves as little.")
        xla = choice.xla if choice.planned else figures
        ours, theirs = figures.temp_bytes, xla.temp_bytes if xla else None
        if ours and theirs is not None and ours > 1.05 * theirs:
            notes.append(
                f"The plans take more temporaries than jax.jit: {format_bytes(ours)}, against "
                f"{format_bytes(theirs)}. max_temp_bytes would bound those of each reshard."
            )
        lines = self._definition, self._remarks.causes if self._remarks else {}
        report = audit.report(reshards, tuple(dict.fromkeys(notes)), figures, xla, *lines)
        return replace(report, devices=f"{len(self._listed)} x {self._listed[0].device_kind}")

    def _run_pass(self, module: Module, definition: str) -> None:
        types = mlir.main(module).type
        if not jax.config.values["jax_use_shardy_partitioner"]:
            return self._give_up("jax_use_shardy_partitioner is off")
        if len(self._platforms) > 1:
            return self._give_up("a plan is for one platform")
        if not all(getattr(t, "has_static_shape", True) for t in (*types.inputs, *types.results)):
            return self._give_up("a plan needs shapes that are numbers")
        try:
            self._plain, self._planned, self._remarks = pipeline.rewrite(
                module,
                self._synthesize,
                self._options,
                self._platforms[0],
                self._probe,
                definition,
                self._callbacks,
            )
        except RedistError:
            raise
        except UnknownOperationError as error:
            return self._give_up(str(error))
        except Exception as error:  # a fault of the pass must not cost the user their program
            return self._give_up(f"the pass failed on it with {error!r}")
        self._notes += self._remarks.notes
        for what in dict.fromkeys(self._remarks.over_budget):
            self._warn(f"{what}.")
        return None

    def _synthesize(self, src: Layout, dst: Layout, dtype: DType) -> Plan:
        devices = self._listed if src.mesh.size == len(self._listed) else None
        options = self._options
        if options.direct and (src.sums or dst.sums or not cpu_direct.in_whole_bytes(dtype)):
            options = replace(options, strategy=options.steps)  # no copy can make these moves
        return request.plan_on(src, dst, dtype, options, self._platforms[0], devices)

    @functools.cached_property
    def _listed(self) -> tuple[Any, ...]:
        return tuple(self._devices or ())

    def _prefers_plans(self, planned: int, unplanned: int) -> bool:
        """Only traffic decides, as it is the same in every process. Temporaries may not be."""
        if self._options.max_temp_bytes is not None:  # XLA knows nothing of a budget
            return True
        if self._options.strategy != "auto":
            return planned <= unplanned
        return planned < (1 - WORTHWHILE) * unplanned

    def _give_up(self, reason: str) -> None:
        self._warn(f"{_STAYS}: {_gist(reason)}.")

    def _warn(self, note: str) -> None:
        if (budget := self._options.max_temp_bytes) is not None:
            self.breaks_budget = True
            note += f" max_temp_bytes={budget} does not hold there."
        self._notes.append(note)
        warnings.warn(f"redist.jit: {note}", RuntimeWarning, stacklevel=2)


def _gist(message: object) -> str:
    return textwrap.shorten(str(message), 400, placeholder=" ...")
