"""The pass over one module, from XLA's input to XLA's input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from redist._pass.linking import Kernel, Linker
from redist._pass.ops import fourier
from redist._pass.planner import Planner, ReshardSpec
from redist._pass.rewrite import assignment, clamping, rules
from redist._pass.rewrite.remarks import Remarks
from redist._pass.search.choices import Choice
from redist._pass.search.graph import Graph
from redist._xla import locations, mlir, propagation, sdy
from redist._xla.mlir import Module, Op
from redist._xla.sdy import MANUAL, RESHARD, Sharding, sharding_of
from redist.backends.jax import compat, program
from redist.typesys import Plan


def prepare(module: Module, planner: Planner, hints: bool) -> list[Sharding]:
    """Make a propagated module ready for the search. With `hints`, constraints go.

    Returns the shardings of those dropped constraints that moved something.
    """
    dropped = []
    for op in mlir.find(module, RESHARD):
        spec = ReshardSpec.of(op)
        needless = all(_is_overruled(use) for use in op.result.uses)
        if (needless or (hints and locations.is_constraint(op))) and planner.can_move(*spec.ends):
            dropped += [] if spec.is_noop else [spec.dst]
            mlir.replace(op, op.operands)
    fourier.separate(module, planner)
    mlir.run_passes(module, "func.func(sdy-populate-op-sharding-rules)")
    return dropped


def _is_overruled(use: Any) -> bool:
    """Whether a constraint's value is only used to be constrained again."""
    user = use.owner.operation
    if user.name == MANUAL:
        wanted = sdy.listed(user, "in_shardings")
    elif user.name == "func.return":
        wanted = sdy.result_shardings(user.parent)
    else:
        return bool(user.name == RESHARD)
    return not wanted[use.operand_number].same_as(sharding_of(user.operands[use.operand_number]))


def rewrite(
    graph: Graph,
    chosen: Sequence[Choice],
    remarks: Remarks,
    callbacks: compat.Callbacks | None,
    thorough: bool,
    frugal: bool,
) -> None:
    """Change the graph's module. Unless it is to be `thorough`, XLA keeps the plain reshards."""
    module, planner, main = graph.module, graph.planner, mlir.main(graph.module)
    linker = Linker(module, planner, remarks.platform)
    remarks.review(graph, chosen)
    assignment.assign(graph, chosen, linker, frugal)
    locations.blame_constraints(module)
    rules.apply_rules(module, planner)
    for op in mlir.find(module, RESHARD):
        if (spec := ReshardSpec.of(op)).is_noop:
            continue
        # XLA merges a dynamic slice with the one that splits its result, and in JAX 0.10 then lets
        # a start that is out of range slide further than the slice allows.
        if (sliced := mlir.made_by(op.operands[0], "stablehlo.dynamic_slice")) is not None:
            clamping.clamp(sliced)
        left = op.operands[0] in graph.on_host or (not thorough and _suits_xla(op, linker))
        if not (plan := remarks.add(op, planned=not left)):
            assert not spec.src.addends, "XLA would not sum these"
        elif plan.steps and plan.dst.tile_size:
            with ir.InsertionPoint(op), op.location:
                kernel = Kernel(_run_plan, (plan, callbacks))
                mlir.replace(op, linker.on_tiles(kernel, op.operands, op.results, spec.ends))
    sdy.hold_results(main, sdy.result_shardings(main), planner.main_mesh)
    propagation.conceal(module)
    mlir.verify(module)


def _run_plan(plan: Plan, callbacks: compat.Callbacks | None, platform: str, tile: Any) -> Any:
    return program.run_tile(plan, tile, tuple(plan.src.mesh.shape), platform, callbacks)


def _suits_xla(reshard: Op, linker: Linker) -> bool:
    """Whether XLA is sure to do as a plan would. In a branch, it might wait for all devices."""
    spec = ReshardSpec.of(reshard)
    if spec.src.addends or linker.widens(spec.dtype) or not locations.in_step(reshard):
        return False
    cuts = (
        (end.mesh, *each) for end in spec.ends for each in zip(end.dims, spec.shape, strict=False)
    )
    return spec.is_plain and not any(n % linker.planner.parts(mesh, axes) for mesh, axes, n in cuts)
