"""What the pass has to say of one module: its reshards, and what no budget binds."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from redist._pass.planner import InexpressibleError, Planner, ReshardSpec
from redist._pass.search.choices import Choice
from redist._pass.search.graph import Graph
from redist._pass.search.prices import breaks_budget
from redist._xla import locations, mlir
from redist._xla.frames import Stack, users_frame
from redist._xla.locations import Site
from redist._xla.mlir import Op
from redist.synthesis import fitting
from redist.typesys import Plan, RedistError, memory


class Listed(NamedTuple):
    """A reshard, and whether the pass has taken it from XLA."""

    spec: ReshardSpec
    site: Site
    planned: bool
    in_step: bool = True


class Remarks:
    """A reshard that stays with XLA is planned only if an audit asks for it."""

    def __init__(self, planner: Planner, platform: str, definition: str) -> None:
        self.over_budget: list[str] = []  # what no budget binds
        self.planner, self._budget, self._definition = planner, planner.budget, definition
        self.platform, self._buffers = platform, memory.compiled_for(platform)
        self.moves: list[Listed] = []

    def review(self, graph: Graph, chosen: Sequence[Choice]) -> None:
        """Note the operations that break the budget."""
        self._helpers = functools.cache(lambda: locations.helpers(graph.module))
        for vertex, choice in zip(graph.vertices, chosen, strict=True):
            if breaks_budget(choice, self._budget):
                self.over_budget.append(f"{self._name(vertex.op)} holds its messages whole")

    def add(self, op: Op, planned: bool) -> Plan | None:
        """List a reshard, and return its plan if it is to run by one and can."""
        move = Listed(ReshardSpec.of(op), Site.of(op), planned, locations.in_step(op))
        self.moves.append(move)
        plan = self.plan(move)[0] if planned else None
        if plan is None and self._exceeds_budget(mlir.size_bytes(op.result)):
            self.over_budget.append(f"{self._name(op)} stays with XLA")
        return plan

    def plan(self, move: Listed) -> tuple[Plan | None, str | None]:
        """Its plan, or else the reason why it has none."""
        plan = None
        try:
            plan = self.planner.plan(move.spec)
            plan = fitting.in_a_program(plan, self._buffers, self._budget, branch=not move.in_step)
        except InexpressibleError as error:
            return plan, str(error)
        except RedistError as error:
            if move.planned:
                raise RedistError(f"{self._line(move.site.stack)}: {error}") from None
            return plan, str(error)
        return plan, None

    def _exceeds_budget(self, size: float) -> bool:
        return size > (math.inf if self._budget is None else self._budget)

    def _name(self, op: Op) -> str:
        return f"{self._line(locations.stack(op))}: the {mlir.kind(op)}"

    def _line(self, stack: Stack) -> str:
        """Helpers are looked for only now, as most programs need no line."""
        return str(users_frame(self._helpers().outside(stack)) or self._definition)
