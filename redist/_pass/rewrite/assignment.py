"""Writes the search's choices into a module: annotations, reshards between them, and kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass.linking import Linker
from redist._pass.rewrite import local_ops
from redist._pass.search.choices import Choice, repeated
from redist._pass.search.graph import WHILE, Graph
from redist._pass.search.vertices import Port, Vertex
from redist._pass.strategies import Strategy
from redist._xla import locations, mlir
from redist._xla.mlir import Op, Value
from redist._xla.sdy import RESHARD, Sharding, reshard, set_shardings, sharding_of


def assign(graph: Graph, chosen: Sequence[Choice], linker: Linker, frugal: bool) -> None:
    """The graph is spent afterwards. If `frugal`, equal reshards are made again and not kept."""
    chosen = _with_plain_sums(graph, chosen)
    # A kernel is found from the program as it was.
    pairs = list(zip(graph.vertices, chosen, strict=True))
    kernels = {vertex: choice.kernel(vertex.op) for vertex, choice in pairs if choice.kernel}
    _annotate(graph, chosen)
    fed = _feed(graph, chosen)
    for edge in repeated(graph.edges, chosen) if frugal else ():
        if edge.target.vertex.is_operation and not chosen[edge.target.vertex.number].kernel:
            _delay(edge.target, graph.planner.main_mesh)
    # Users have their turn before their producers, whose values a kernel replaces.
    for vertex, choice in reversed(pairs):
        if choice.kernel:
            _call_kernel(vertex, kernels[vertex], fed, linker)
        elif not any(choice.shardings):  # a kernel has read past it
            vertex.op.erase()
        elif needs_tiles(vertex, choice):
            local_ops.substitute(vertex.op, list(filter(None, choice.shardings)), linker)
    mlir.erase_unused(graph.module, RESHARD)


def _with_plain_sums(graph: Graph, chosen: Sequence[Choice]) -> list[Choice]:
    """Where addends are only to be all-reduced at once, XLA can do that itself."""
    found = list(chosen)
    for (vertex, place), (user, read), *_ in graph.edges:
        choice = chosen[vertex.number]
        made = choice.shardings[place]
        if made and choice.among and choice.on_tiles and not local_ops.is_mistrusted(vertex.op):
            summed, wanted = made._replace(addends=()), chosen[user.number].shardings[read]
            if wanted and wanted.same_as(summed):
                shardings = (*choice.shardings[:place], summed)
                found[vertex.number] = replace(choice, shardings=shardings, on_tiles=False)
    return found


def _annotate(graph: Graph, chosen: Sequence[Choice]) -> None:
    made = defaultdict[Op, dict[Value, Sharding | None]](dict)
    for vertex, choice in zip(graph.vertices, chosen, strict=True):
        if vertex.factors and not vertex.is_copy:
            made[vertex.op].update(zip(vertex.made, choice.shardings[vertex.reads :], strict=True))
    for op, shardings in made.items():
        each = [shardings.get(value) or sharding_of(value) for value in op.results]
        set_shardings(op, each, graph.planner.main_mesh)


def _feed(graph: Graph, chosen: Sequence[Choice]) -> dict[Port, Value]:
    """Give each port its value as it wants that to lie."""
    fed: dict[Port, Value] = {}
    for source, target, *_ in graph.edges:
        vertex, value, user = target.vertex, target.value, target.user
        if (wanted := chosen[vertex.number].shardings[target.place]) is None:
            continue
        if source.vertex.is_copy and not sharding_of(value).same_as(wanted):
            value = fed[Port(source.vertex, 0)]
        passes_on = user.name == WHILE or user.name.endswith(".return")
        is_written = vertex.uses and user.name == RESHARD and sharding_of(user.result) == wanted
        if not (is_written or sharding_of(value).same_as(wanted)):
            with ir.InsertionPoint(user), (target.value if passes_on else user).location:
                value = locations.unwritten(reshard(value, wanted))
        fed[target] = value
        if target.place < len(vertex.uses):
            user.operands[vertex.uses[target.place][1]] = fed[target]
    return fed


def _delay(port: Port, mesh: str) -> None:
    """A barrier keeps its reshard from being merged with an earlier one, or from starting early."""
    user = port.user
    move = mlir.made_by(user.operands[port.place], RESHARD)
    if move is None or user.operands[port.place] == port.value:  # the value lies so by itself
        return
    others = [
        (user, p) for p, x in enumerate(user.operands) if p != port.place and sharding_of(x).dims
    ]
    uses = [(move, 0), *others]
    values = [op.operands[place] for op, place in uses]
    move.move_before(user)
    with ir.InsertionPoint(move), user.location:
        barrier = stablehlo.OptimizationBarrierOp(values).operation
    set_shardings(barrier, list(map(sharding_of, values)), mesh)
    for (op, place), value in zip(uses, barrier.results, strict=True):
        op.operands[place] = value


def needs_tiles(vertex: Vertex, choice: Choice) -> bool:
    """Whether XLA would sum the operation's addends, or might gather its operands."""
    if not (vertex.is_operation and choice.on_tiles) or vertex.on_host:
        return False
    is_split = any(each and not each.replicated for each in choice.shardings)
    return bool(choice.among) or (is_split and local_ops.is_mistrusted(vertex.op))


def _call_kernel(
    vertex: Vertex, strategy: Strategy, fed: dict[Port, Value], linker: Linker
) -> None:
    ports = (port for port in vertex.ports(strategy) if port < vertex.reads)
    operands = [fed.get(Port(vertex, port), vertex.values[port]) for port in ports]
    results = strategy.values[len(operands) :]
    with ir.InsertionPoint(vertex.op), vertex.op.location:
        made = linker.on_tiles(strategy.kernel, operands, results, strategy.shardings)
    for old, new in zip(results, made, strict=True):
        old.replace_all_uses_with(new)
    vertex.op.erase()
