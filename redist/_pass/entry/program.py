"""A module under the pass: runs the search, and has the rewrite compete with XLA's version."""

from __future__ import annotations

import functools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax

from redist._jax import planners, request
from redist._pass.entry.contest import STAYS, Contest, Verdict
from redist._pass.entry.switch import Setting
from redist._pass.options import PassOptions
from redist._pass.rewrite.draft import Draft, Target
from redist._xla import cudnn, frames, locations, mlir
from redist._xla.compiling import Compile
from redist._xla.figures import Figures
from redist._xla.mlir import Module
from redist._xla.sdy import working_on
from redist.backends.jax import compat, cpu_direct
from redist.synthesis.topology import Machine
from redist.typesys import Layout, Mesh, Plan, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverMemory

_Result = TypeVar("_Result")


class Program:
    """`plain` is XLA's version. On an abstract mesh there are no `devices`.

    Direct moves add to the module's `host_callbacks`, which are None if it is being exported.
    `choose` leaves its `verdict`, and the way to `compile` other modules with `compile_options`.
    """

    def __init__(
        self,
        original: Module,
        setting: Setting,
        platforms: Sequence[str],
        devices: Any,
        host_callbacks: list[Any] | None,
    ) -> None:
        self._audited, self.options = setting.listener is not None, setting.options
        self.original = original
        self.plain = locations.with_own_lines(original) if self._audited else original
        self._platforms, self._warned, self._callbacks = platforms, False, None
        self.devices = tuple(devices or ())
        self.definition = setting.definition or frames.caller()
        self.notes: list[str] = []
        self.draft: Draft | None = None
        self.gave_up = False
        if self.options.planner.direct and mlir.partitions(original) > 1:
            cpu_direct.check_devices(platforms[0], self.devices, host_callbacks is None)
            assert host_callbacks is not None
            self._callbacks = compat.Callbacks(host_callbacks)
        self._target = target(self.options, platforms[0], self.devices, self._callbacks)

    @property
    def cacheable(self) -> bool:
        """A cache on disk would lose a warning, and the functions that direct moves call."""
        lost = self._warned and self.options.limits
        return not (lost or (self._callbacks and self._callbacks.used))

    def module(self, exporting: bool) -> Module:
        """The code that the pass offers, with nothing compiled."""
        if exporting and (limit := self.options.max_memory_bytes) is not None:
            self._warn(f"Nothing is compiled, so max_memory_bytes={limit} is only estimated.")
        return self._in_a_contest(Contest.uncontested) or self.plain

    def choose(self, compile: Compile, options: Any) -> None:
        self.compile, self.compile_options = cudnn.StandIn(compile, self._audited), options
        verdict = self._in_a_contest(lambda each: each.run(self.compile, options, self._audited))
        self.verdict = verdict or Verdict(self._by_xla())
        self.notes += [cudnn.NOTE] * self.compile.used

    def _by_xla(self) -> Any:
        """This raises if the fault that ended a contest is not the pass's."""
        executable = self.compile(self.plain, self.compile_options)
        if (limit := self.options.max_memory_bytes) is not None:
            held = Figures.of_executable(executable).memory_bytes or 0
            if held > limit:
                raise OverMemory(limit, held, self.definition)
        return executable

    def _in_a_contest(self, use: Callable[[Contest], _Result]) -> _Result | None:
        """None if the program has nothing to gain, or the pass cannot take it."""
        if mlir.partitions(self.plain) == 1:
            return None
        if obstacle := self._obstacle():
            self._give_up(obstacle)
            return None
        try:
            with working_on(self.plain):
                draft = Draft(self.plain, self.options, self._target, self.definition)
                self.plain = draft.plain
                bounded = self.options.max_memory_bytes is not None
                if not (draft.planner.meshes and (draft.moves or draft.is_suspect or bounded)):
                    return None
                result = use(contest := Contest(draft))
        except RedistError:
            raise
        except jax.errors.JaxRuntimeError as error:
            self._give_up(f"its rewrite does not compile ({error})")
            return None
        except Exception as error:  # a fault of the pass must not cost the user their program
            self._give_up(f"the pass failed on it with {error!r}")
            return None
        self.draft = draft = contest.draft
        if draft.remarks:
            for what in dict.fromkeys(draft.remarks.over_budget):
                self._warn_of_budget(f"{what}.")
        return result

    def _obstacle(self) -> str | None:
        types = mlir.main(self.plain).type
        if not jax.config.values["jax_use_shardy_partitioner"]:
            return "jax_use_shardy_partitioner is off"
        if len(self._platforms) > 1:
            return "a plan is for one platform"
        if not all(getattr(t, "has_static_shape", True) for t in (*types.inputs, *types.results)):
            return "a plan needs shapes that are numbers"
        return None

    def _give_up(self, reason: str) -> None:
        gist = textwrap.shorten(reason, 400, placeholder=" ...")
        self.gave_up = True
        self._warn_of_budget(f"{STAYS}: {gist}.")

    def _warn_of_budget(self, note: str) -> None:
        budget = self.options.planner.max_temp_bytes
        lost = "" if budget is None else f" max_temp_bytes={budget} does not hold there."
        self._warn(note + lost)

    def _warn(self, note: str) -> None:
        self._warned = True
        self.notes.append(note)
        warnings.warn(f"redist.jit: {note}", RuntimeWarning, stacklevel=2)


def target(
    options: PassOptions,
    platform: str,
    devices: Sequence[Any],
    callbacks: compat.Callbacks | None = None,
) -> Target:
    def on(mesh: Mesh) -> Sequence[Any] | None:
        return devices if mesh.size == len(devices) else None

    def synthesize(src: Layout, dst: Layout, dtype: DType) -> Plan:
        own = options.planner
        if own.direct and (src.sums or dst.sums or not cpu_direct.in_whole_bytes(dtype)):
            own = replace(own, strategy=own.steps)  # no copy can make these moves
        return request.plan_on(src, dst, dtype, own, platform, on(src.mesh))

    def machine(mesh: Mesh) -> Machine:
        return request.options_on(options.planner, mesh, platform, on(mesh)).machine(mesh, mesh)

    agree = functools.partial(planners.agreed, devices)
    return Target(platform, synthesize, machine, agree, callbacks)
