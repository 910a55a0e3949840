"""Compiles edited copies of an audited program, to see what each would move."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax.errors import JaxRuntimeError

from redist._audit.advice.expressions import Edit, edited
from redist._jax import targets
from redist._pass.entry.contest import Contest
from redist._pass.entry.program import Program
from redist._pass.rewrite.draft import Draft
from redist._xla import aborts, propagation
from redist._xla.compiling import quickly, with_flags
from redist._xla.figures import Figures
from redist._xla.mlir import Module
from redist.typesys.errors import RedistError


class Trials:
    """Use it only while `working_on` its `module`. A trial that does not compile gives None."""

    def __init__(self, program: Program, draft: Draft, compiled: object) -> None:
        self._compiled = compiled  # without which JAX would forget the module's callbacks
        self.definition, self.limit = draft.definition, draft.options.max_memory_bytes
        self._plain, self._asked = draft.plain, (draft.options, draft.target, draft.definition)
        self._compile = program.compile
        # The other processes of a job need not be reading the advice.
        self._options = with_flags(program.compile_options, xla_gpu_shard_autotuning=False)
        self._is_safe = functools.cache(self._survives)
        self._hasty = quickly(self._options)
        if program.devices[0] in targets.HOSTS:  # an absent GPU loads nothing, so needs no kernels
            self._hasty = with_flags(self._hasty, xla_early_exit_with_layouts=True)

    @functools.cached_property
    def module(self) -> Module:
        return propagation.without_calls(self._plain)

    def draft(self, edits: Sequence[Edit] = ()) -> Draft:
        return Draft(edited(self.module, edits) if edits else self.module, *self._asked)

    def glance(self, edits: Sequence[Edit]) -> int | None:
        """About the traffic under `jax.jit`, in a fraction of the time."""
        figures = self._by_xla(edits, self._hasty)
        return figures.traffic_bytes if figures else None

    def under_xla(self, edits: Sequence[Edit]) -> Figures | None:
        return self._by_xla(edits, self._options)

    def under_the_pass(self, edits: Sequence[Edit]) -> Figures | None:
        if not self._is_safe(tuple(edits)):  # the contest compiles XLA's version too
            return None
        try:
            verdict = Contest(self.draft(edits)).run(self._compile, self._options, audited=False)
        except (JaxRuntimeError, RedistError):
            return None
        return Figures.of_executable(verdict.executable)

    def _by_xla(self, edits: Sequence[Edit], options: Any) -> Figures | None:
        if not self._is_safe(tuple(edits)):
            return None
        try:
            return Figures.of_executable(self._compile(edited(self.module, edits), options))
        except JaxRuntimeError:
            return None

    def _survives(self, edits: tuple[Edit, ...]) -> bool:
        """Nobody has run these layouts, and XLA aborts on more of them than `aborts` can list."""
        return not aborts.xla_aborts(edited(self.module, edits))
