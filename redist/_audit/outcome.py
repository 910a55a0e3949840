"""Tells what the pass has made of a program: its reshards, and what stays with XLA."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax

from redist._audit import capacity, causes, gathers, reading
from redist._audit.advice.adviser import Adviser
from redist._audit.advice.editor import Editor
from redist._audit.advice.trials import Trials
from redist._audit.network import Fabric
from redist._audit.report import Later, Report
from redist._audit.report.rows import Reshard, by_line
from redist._pass.entry.contest import Verdict
from redist._pass.entry.program import Program
from redist._pass.search.graph import Graph
from redist._xla import locations, mlir
from redist._xla.figures import Figures
from redist._xla.frames import users_frame
from redist._xla.sdy import RESHARD, sharding_of, working_on
from redist.typesys.text.printing import format_bytes

_NOTABLE = 0.05  # the least share of a program's traffic for which a line is called costly


def report(program: Program, compiled: Any, has_pass: bool) -> Report:
    verdict, draft = program.verdict, program.draft
    ours, found = Figures.of(compiled), list(_reshards(program))
    xla = verdict.xla if verdict.planned else ours
    meshes = [*ours.meshes, *(draft.planner.meshes.values() if draft else ())]
    fabric = Fabric(program.devices, meshes, program.options.planner.topology)
    lines = program.definition, causes.of(draft.graph) if draft else {}
    read = reading.report(tuple(row for row, _ in found), ours, xla, *lines, fabric)

    left = sum(bool(row.plan) and not planned for row, planned in found)
    notes = [
        *_about_lines(program, read),
        *program.notes,
        *_about_the_contest(verdict, read, left),
        *read.notes,
        *capacity.notes(read, compiled, program.devices),
    ]
    read = replace(read, notes=tuple(dict.fromkeys(notes)), has_pass=has_pass)
    now = ours if has_pass else xla
    if not (draft and now and now.traffic_bytes):
        return read
    trials = Trials(program, draft, compiled)
    named = (s.mesh for s in ours.shardings)
    editor = Editor(program.original, [jax.sharding.get_abstract_mesh(), *named])
    return replace(read, _later=Later(None, Adviser(read, now, ours, trials, editor, fabric)))


def _about_the_contest(verdict: Verdict, read: Report, left: int) -> Iterator[str]:
    if verdict.note:
        yield verdict.note
    if left and verdict.planned:
        yield f"XLA keeps {left} of the reshards, for which it moves as little."
    ours, theirs = read.temp_bytes, read.xla_temp_bytes
    if ours and theirs is not None and ours > 1.05 * theirs:
        yield (
            f"The plans take more temporaries than jax.jit: {format_bytes(ours)}, against "
            f"{format_bytes(theirs)}. max_memory_bytes would bound them."
        )


def _about_lines(program: Program, read: Report) -> Iterator[str]:
    stay = gathers.reasons(program, read.collectives)
    for line, times in _costly(program.draft.graph, read) if program.draft else ():
        if line not in stay:
            yield f"{line}: this moves {times:.1f} times its tiles."
    yield from (f"{line}: a gather stays: {why}." for line, why in stay.items())


def _costly(graph: Graph, report: Report) -> Iterator[tuple[str, float]]:
    """The lines whose work along a split moves over a tile for each split operand and result."""
    allowed = Counter[str | None]()
    with working_on(graph.module):
        for v in (vertex for vertex in graph.vertices if vertex.along_a_split):
            ports = (port for port in v.own if port >= v.reads or not v.given[port].replicated)
            size = sum(mlir.size_bytes(v.values[port]) for port in ports)
            parts = max(graph.planner.parts(each.mesh, each.axes) for each in v.given)
            allowed[locations.line(v.op)] += v.scope.runs * size // parts
        for op in (op for op in mlir.find(graph.module, RESHARD) if locations.line(op) in allowed):
            tile = graph.planner.tile_bytes(op.result, sharding_of(op.result))  # of a constraint
            allowed[locations.line(op)] += locations.runs(op.result) * tile
    for name, line in by_line(report.collectives).items():
        is_notable = line.traffic_bytes > _NOTABLE * report.traffic_bytes
        if is_notable and line.traffic_bytes > allowed[name] > 0:
            yield name, line.traffic_bytes / allowed[name]


def _reshards(program: Program) -> Iterator[tuple[Reshard, bool]]:
    """Those that run and move data, each with whether the pass has taken it from XLA."""
    if not (program.draft and (remarks := program.draft.remarks)):
        return
    for move in (move for move in remarks.moves if move.site.count):
        plan, reason = remarks.plan(move)
        if not plan or plan.traffic_bytes:
            stack, count, open_ended = move.site
            location = str(users_frame(stack) or program.definition)
            src, dst = remarks.planner.describe(move.spec)
            row = Reshard(location, src, dst, plan, count, open_ended, reason)
            yield row, move.planned
