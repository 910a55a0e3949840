"""Why each gather stays in the program that runs under the pass.

The search's choices tell which arrays it gathers, and for whose sake. A compiled gather is matched
with these by its line. If none is near that line, the search would have avoided it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from redist._audit.report.rows import Collective, by_line
from redist._pass.entry.contest import Verdict
from redist._pass.entry.program import Program
from redist._pass.ops.native import Native
from redist._pass.rewrite.draft import Draft
from redist._pass.search.choices import Menu, ends, native_of
from redist._pass.search.vertices import Port, Vertex
from redist._xla import locations, mlir
from redist._xla.factors import PRODUCTS
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import MANUAL, RESHARD, Axes, Sharding, is_held, working_on

_CHEAPEST = "the search found nothing cheaper"


class _Cause(NamedTuple):
    """One that is not `notable` gets a note only if the gather is wasteful."""

    why: str | None = None
    notable: bool = False
    op: Op | None = None


# A product gathers its weights as a matter of course, and wastes nothing of them.
_FOR_A_PRODUCT = _Cause(_CHEAPEST)


def reasons(program: Program, rows: Iterable[Collective]) -> dict[str, str]:
    """For each line that is worth a note, the dearest last."""
    if not (lines := by_line(row for row in rows if row.kind == "all-gather")):
        return {}
    with working_on(program.plain):
        draft, verdict = program.draft, program.verdict
        found = list(_Gathers(draft, verdict).causes()) if draft and verdict.ideal else []
        found += _written(program.plain)
    causes, said = defaultdict[str, list[_Cause]](list), {}
    for near, cause in found:
        causes[locations.line(near) or program.definition].append(cause)
    for line in sorted(lines, key=lambda line: lines[line].traffic_bytes):
        likely = [c for c in causes[line] if not (c is _FOR_A_PRODUCT and lines[line].wasteful)]
        why, notable, op = (likely or causes[line] or [_Cause()])[-1]
        if notable or lines[line].wasteful:
            there = locations.line(op) if op else None
            place = f" ({there})" if there and there != line else ""
            said[line] = (why or _unforeseen(program, verdict)) + place
    return said


def _written(module: Module) -> Iterator[tuple[Op, _Cause]]:
    """The causes that no layout shows."""
    for op in mlir.walk(module):
        target = mlir.symbol(op, "call_target_name") if mlir.kind(op) == "custom_call" else ""
        if op.name == "stablehlo.all_gather" or locations.is_move(op):
            yield op, _Cause("your code asks for it")
        elif "callback" in target:
            yield op, _Cause("a callback gets its arrays whole", notable=True)


def _unforeseen(program: Program, verdict: Verdict) -> str:
    if program.gave_up:
        return "the pass gave up on this program"
    if verdict.cramped and program.draft and program.draft.options.max_memory_bytes is not None:
        return "max_memory_bytes leaves no room to avoid it"
    if verdict.cramped:
        return "avoiding it takes more temporaries, which max_memory_bytes can allow"
    if verdict.planned or not program.draft:
        return "XLA adds it, though the layouts need none"
    return "no way around it saves enough"


class _Gathers:
    """Those that the search would make if memory were ample."""

    def __init__(self, draft: Draft, verdict: Verdict) -> None:
        self._draft, self._chosen, self._runs_kernels = draft, verdict.ideal, verdict.planned
        self._users = defaultdict[Port, list[Port]](list)
        for edge in draft.graph.edges:
            self._users[edge.source].append(edge.target)

    def causes(self) -> Iterator[tuple[Op, _Cause]]:
        """Each with an operation whose line its gather may get. The likelier come later.

        A gather's own line beats one near it. Then larger arrays beat smaller ones, those beat a
        product's weights, and these beat an operation for which XLA only may gather.
        """
        near, own, tile = [], [], self._draft.planner.tile_bytes
        for vertex, choice in zip(self._draft.graph.vertices, self._chosen, strict=True):
            if vertex.along_a_split:
                near.append((0, vertex.op, _Cause(notable=True)))
            if choice.own_bytes and (self._runs_kernels or native_of(vertex).gathered):
                own.append((0, vertex.op, _Cause(_CHEAPEST)))
            if vertex.factors is None and vertex.clashes:
                own.append((1, vertex.op, self._of_fixed(vertex)))
        for edge in self._draft.graph.edges:
            move, value = ends(edge, self._chosen), edge.source.value
            if move and (size := tile(value, move[1])) > tile(value, move[0]):
                cause, reached = self._follow(edge.target, *move)
                size = 2 if cause is _FOR_A_PRODUCT else size
                own += [(size, op, cause) for op in (edge.target.user, cause.op) if op]
                near += [(size, op, cause) for op in (mlir.owner(value), *reached)]
        for found in (near, own):
            yield from (each[1:] for each in sorted(found, key=lambda each: each[0]))

    def _follow(self, start: Port, old: Sharding, new: Sharding) -> tuple[_Cause, list[Op]]:
        """What needs the gathered dimensions whole, and the operations on the way there."""
        queue = [(start, d, axes) for d, axes in enumerate(old.dims) if {*axes} - {*new.axes}]
        cause, reached = _Cause(_CHEAPEST), []
        for port, d, axes in queue:
            vertex, op = port.vertex, port.vertex.op
            reached.append(op)
            if vertex.factors is None or (vertex.constraint and not vertex.constraint.open[d]):
                after = (user for value in op.results for user in mlir.users(value))
                return self._of_fixed(vertex), [*reached, *mlir.walk(op), *after]
            dims = dict(zip(vertex.own, vertex.factors.dims, strict=True))
            whole = set(dims[port.place][d] if port.place in dims else ())
            is_product = vertex.is_operation and op.name in PRODUCTS
            if (bound := whole & vertex.factors.bound) and not cause.op:
                is_lookup = op.name == "stablehlo.gather"  # whose table is as weights are
                cause = _Cause(_CHEAPEST, notable=not is_lookup)
                if bound - native_of(vertex).factors and not self._has_kernel(port, d, old, axes):
                    why = f"the {locations.name(op)} needs a split dimension whole"
                    cause = _Cause(why, True, op)
            if is_product:
                return cause if cause.op else _FOR_A_PRODUCT, reached
            for place, target in self._whole_at(vertex, axes, _size(start.value)):
                steps = ((target, e, axes) for e, own in enumerate(dims[place]) if whole & {*own})
                queue += [step for step in steps if step not in queue]
        return cause, reached

    def _whole_at(self, vertex: Vertex, axes: Axes, least: int) -> Iterator[tuple[int, Port]]:
        """The users of its results that take them unsplit. A smaller result explains no gather."""
        for place in (p for p in vertex.results if _size(vertex.values[p]) >= least):
            for target in self._users[Port(vertex, place)]:
                lying = self._chosen[target.vertex.number].shardings[target.place]
                if lying and {*axes} - {*lying.axes}:
                    yield place, target

    def _has_kernel(self, port: Port, d: int, old: Sharding, axes: Axes) -> bool:
        """Whether one could work along this dimension, were it split over `axes`."""
        given, rank = list(port.vertex.given), len(mlir.shape(port.value))
        given[port.place] = Sharding(old.mesh, tuple(axes * (e == d) for e in range(rank)))
        split = replace(port.vertex, given=given)
        return any(c.kernel for c in Menu(split, Native(), False, self._draft.planner).first)

    def _of_fixed(self, vertex: Vertex) -> _Cause:
        op = vertex.op
        if op.name == RESHARD:
            what = "a constraint" if locations.is_constraint(op) else "an Explicit type or a jit"
            return _Cause(f"{what} asks for it", op=op)
        if op.name in (MANUAL, "sdy.return"):
            return _Cause("the specs of a shard_map ask for it", op=op)
        if op.name != "func.return":
            return _Cause(f"the pass must leave the {locations.name(op)} to XLA", True, op)
        if is_held(mlir.main(self._draft.plain), vertex.uses[0][1]):
            return _Cause("the sharding of a result asks for it")
        return _Cause("a result has no out_shardings, and so lies as under jax.jit", notable=True)


def _size(value: Value) -> int:
    return math.prod(mlir.shape(value))
