"""The claims about a whole plan."""

import math
from collections.abc import Sequence

from redist._verify import meaning, moves, tables, windows
from redist._verify.prover import Prover
from redist._verify.slot import Slot
from redist._verify.terms import known
from redist.typesys import Layout, Plan, RedistError, Step
from redist.typesys.errors import show


def verify(plan: Plan) -> None:
    """Prove with Z3 that `plan` puts every element in its place and keeps the bound on tiles.

    The proof is about the index maps that the back ends run, for any device and any index, and
    does not rely on the typing rules. docs/proofs.md lists the claims.

    Raises:
        RedistError: with a counterexample, or if Z3 answers unknown.

    >>> import redist
    >>> mesh = redist.Mesh({"x": 256, "y": 256})
    >>> src, dst = (Layout(mesh, (2**20, 2**20), spec) for spec in (["x", "y"], ["y", "x"]))
    >>> verify(redist.plan(src, dst, "float32"))
    """
    prove(plan)


def prove(plan: Plan) -> int:
    """`verify`, which also counts the claims that it proved."""
    if not isinstance(plan, Plan):
        raise RedistError(
            f"plan must be a redist.Plan, got {show(plan)}; redist.plan and Plan.from_json make one"
        )
    if 0 in plan.src.shape and plan.src.shape == plan.dst.shape:
        return 0  # there is no element to misplace
    prover = Prover()
    piece = plan.schedule.piece
    _chain(prover, plan.src, plan.steps, plan.dst, piece)
    bound = max(math.prod(meaning.largest(end)) for end in (plan.src, plan.dst))
    for number, step in enumerate(plan.steps, 1):
        _bounded(prover, step.after, bound, f"step {number} ({step.title})")
    if plan.schedule.chunk is not None:
        for steps in windows.prove_chunks(prover, plan, plan.schedule.chunk):
            _chain(prover, steps[0].before, steps, steps[-1].after, piece, " of a chunk")
    return prover.proved


def _chain(
    prover: Prover, src: Layout, steps: Sequence[Step], dst: Layout, piece: int | None, of: str = ""
) -> None:
    layout = src
    for number, step in enumerate(steps, 1):
        name = f"step {number}{of} ({step.title})"
        if layout != step.before:
            moves.prove_same(prover, layout, step.before, f"the start of {name}")
        moves.prove_step(prover, step, name)
        if step.kind == "exchange":
            windows.prove_pieces(prover, step, piece)
        layout = step.after
    if layout != dst:
        moves.prove_same(prover, layout, dst, "the result")


def _bounded(prover: Prover, layout: Layout, bound: int, subject: str) -> None:
    """Every tile fits the buffer that a back end allocates, and that buffer fits the bound."""
    prover.begin(subject)
    slot, buffer = Slot(prover, tables.symbolic(layout)), layout.tile_shape
    for length, room in zip(slot.holding.length, buffer, strict=True):
        slot.prove(length <= room, lambda at: f"is in a tile larger than its buffer of {buffer}")
    size = math.prod(buffer)
    slot.prove(
        known(size <= bound), lambda at: f"is in a buffer of {size} elements; the bound is {bound}"
    )
