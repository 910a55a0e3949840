"""A lowered function and its rewrite: compiles both, and keeps the one that moves less.

Measuring is what makes "never more traffic than `jax.jit`" hold for every program. It costs a
second compilation, of programs that have a reshard to replace.
"""

from __future__ import annotations

import textwrap
import warnings
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from redist._jax import request
from redist._pass import mlir, pipeline
from redist._pass.audit import Figures, Report
from redist._pass.pipeline import Rewrite
from redist._pass.probe import Probe
from redist._pass.propagation import UnknownOperationError
from redist.backends.jax import compat
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.printing import format_bytes


class Choice(NamedTuple):
    """The executable to run, with the figures of XLA's own program if that was compiled too."""

    compiled: Compiled
    xla: Figures | None = None
    note: str | None = None


class Program:
    """`original` is JAX's lowering, and `module` the code that the pass offers in its place."""

    def __init__(self, lowered: Lowered, options: Options, definition: str) -> None:
        module: Any = lowered.compiler_ir()
        self.original = compat.with_module(lowered, module)
        self._options = options
        self._platforms, device_count, self._devices = compat.lowered_for(lowered)
        self._probe = Probe(module, device_count, self._devices)
        self._choice: Choice | None = None
        self._rewrite = self._run_pass(module, definition)
        self.module = module if self._rewrite.module is None else self._rewrite.module

    def compile(self, compiler_options: Any = None, **arguments: Any) -> Choice:
        if compiler_options is not None or any(arguments.values()):
            return self._choose(compiler_options=compiler_options, **arguments)
        self._choice = self._choice or self._choose()
        return self._choice

    def report(self) -> Report:
        choice = self.compile()
        figures = Figures.of(choice.compiled)
        unplanned = figures if self._rewrite.module is None else choice.xla
        notes = (*self._rewrite.notes, *filter(None, [choice.note]))
        return Report.of(self._rewrite.reshards, notes, figures, unplanned)

    def _run_pass(self, module: Any, definition: str) -> Rewrite:
        if self._probe.device_count == 1:
            return Rewrite()
        if not compat.uses_shardy():
            return Rewrite(notes=(_give_up("jax_use_shardy_partitioner is off"),))
        if len(self._platforms) > 1:
            return Rewrite(notes=(_give_up("a plan is for one platform"),))
        if compat.has_symbolic_shapes(self.original):
            return Rewrite(notes=(_give_up("a plan needs shapes that are numbers"),))
        try:
            return pipeline.rewrite(
                module, self._synthesize, self._platforms[0], self._probe, definition
            )
        except RedistError:
            raise
        except UnknownOperationError as error:
            return Rewrite(notes=(_give_up(str(error)),))
        except Exception as error:  # a fault of the pass must not cost the user their program
            return Rewrite(notes=(_give_up(f"the pass failed on it with {error!r}"),))

    def _synthesize(self, src: Layout, dst: Layout, dtype: DType) -> Plan:
        devices = self._devices if src.mesh.size == len(self._devices) else None
        return request.plan_on(src, dst, dtype, self._options, self._platforms[0], devices)

    def _choose(self, **arguments: Any) -> Choice:
        if self._rewrite.module is None:
            return Choice(self.original.compile(**arguments))
        try:
            ours = compat.with_module(self.original, self.module).compile(**arguments)
        except jax.errors.JaxRuntimeError as error:
            theirs = self.original.compile(**arguments)  # raises if the fault is not the pass's
            note = _give_up(f"its rewrite does not compile ({error})")
            return Choice(theirs, Figures.of(theirs), note)

        if self._probe.xla_aborts:
            return Choice(ours, None, "XLA by itself aborts the process on this program.")
        # A copy, or JAX would cache this quiet compilation for `jax.jit` of the same function.
        unplanned = mlir.copy_module(self.original.compiler_ir())
        try:
            with compat.no_xla_warnings():
                theirs = compat.with_module(self.original, unplanned).compile(**arguments)
        except jax.errors.JaxRuntimeError as error:  # as when it would run out of memory
            return Choice(ours, None, f"XLA by itself cannot compile this program: {_gist(error)}")

        planned, figures = Figures.of(ours).traffic_bytes, Figures.of(theirs)
        if self._prefers_plans(planned, figures.traffic_bytes):
            return Choice(ours, figures)
        cost = "as much" if planned == figures.traffic_bytes else format_bytes(planned)
        note = f"The whole program stays with XLA: with these plans it would move {cost}."
        return Choice(theirs, figures, note)

    def _prefers_plans(self, planned: int, unplanned: int) -> bool:
        """Only traffic decides, as it is the same in every process. Temporaries may not be."""
        if self._options.max_temp_bytes is not None:  # XLA knows nothing of a budget
            return True
        return planned < unplanned or (planned == unplanned and self._options.strategy != "auto")


def _give_up(reason: str) -> str:
    note = f"The whole program stays with XLA: {_gist(reason)}."
    warnings.warn(f"redist.jit: {note}", RuntimeWarning, stacklevel=2)
    return note


def _gist(message: object) -> str:
    return textwrap.shorten(str(message), 400, placeholder=" ...")
