"""The claims about a whole plan."""

import math
from collections.abc import Iterator, Sequence

from redist._verify import lookups, meaning
from redist._verify.prover import Prover, Slot, Undecided, inside
from redist._verify.steps import prove_same, prove_step
from redist._verify.terms import Claim, every, known
from redist.typesys import Layout, Plan, RedistError, Step, chunks
from redist.typesys.errors import show
from redist.typesys.layout import Shape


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
        for steps in prove_chunks(prover, plan, plan.schedule.chunk):
            _chain(prover, steps[0].before, steps, steps[-1].after, piece, " of a chunk")
    return prover.proved


def _chain(
    prover: Prover, src: Layout, steps: Sequence[Step], dst: Layout, piece: int | None, of: str = ""
) -> None:
    layout = src
    for number, step in enumerate(steps, 1):
        name = f"step {number}{of} ({step.title})"
        if layout != step.before:
            prove_same(prover, layout, step.before, f"the start of {name}")
        prove_step(prover, step, name)
        if step.kind == "exchange":
            prove_pieces(prover, step, piece)
        layout = step.after
    if layout != dst:
        prove_same(prover, layout, dst, "the result")


def _bounded(prover: Prover, layout: Layout, bound: int, subject: str) -> None:
    """Every tile fits the buffer that a back end allocates, and that buffer fits the bound."""
    prover.begin(subject)
    slot, buffer = Slot(prover, lookups.symbolic(layout)), layout.tile_shape
    for length, room in zip(slot.holding.length, buffer, strict=True):
        slot.prove(length <= room, lambda at: f"is in a tile larger than its buffer of {buffer}")
    size = math.prod(buffer)
    slot.prove(
        known(size <= bound), lambda at: f"is in a buffer of {size} elements; the bound is {bound}"
    )


_MOST_SWEEPS = 64


def prove_chunks(prover: Prover, plan: Plan, chunk: Shape) -> Iterator[tuple[Step, ...]]:
    """Yields the steps that move each shape of window, which remain to be proved."""
    cell = chunks.block_shape(plan.steps)
    sweeps = _covering(prover, cell, chunk)
    if chunks.lone_exchange(plan.steps):
        return
    for extent in (sweep.extent for sweep in sweeps):
        steps = chunks.shrink(plan.steps, extent)
        _embeds(prover, steps[0].before, plan.steps[0].before, cell, extent)
        _embeds(prover, steps[-1].after, plan.steps[-1].after, cell, extent)
        yield steps


def prove_pieces(prover: Prover, exchange: Step, piece: int | None) -> None:
    """An exchange among other steps may send its messages in windows of its own."""
    if (window := chunks.piece_window(exchange, piece)) is not None:
        _covering(prover, chunks.block_shape([exchange]), window)


def _covering(prover: Prover, cell: Shape, chunk: Shape) -> list[chunks.Sweep]:
    """The sweeps over a cell, once they are proved to cover each of its indices once."""
    if 2 ** sum(size % length > 0 for size, length in zip(cell, chunk, strict=True)) > _MOST_SWEEPS:
        raise Undecided(
            f"the chunk {chunk} cuts cells of {cell} into more than {_MOST_SWEEPS} shapes of "
            "window; the plan is neither proved nor refuted"
        )
    sweeps = chunks.sweeps(cell, chunk)
    algebra = prover.begin("the chunking")
    index = [algebra.variable(size) for size in cell]

    def covers(sweep: chunks.Sweep) -> Claim:
        return every((i - o).below(n * count) for i, o, n, count in zip(index, *sweep, strict=True))

    one, zero = algebra.term(1), algebra.term(0)
    times = sum((algebra.either(covers(sweep), one, zero, 0, 1) for sweep in sweeps), zero)
    prover.prove(
        times == 1, lambda at: f"index {at(index)} of a cell of {cell} lies in {at(times)} windows"
    )
    for sweep in sweeps:
        if not all(0 <= o <= size - n * k for size, o, n, k in zip(cell, *sweep, strict=True)):
            prover.refute(f"the windows of {sweep} reach outside a cell of {cell}")
    return sweeps


def _embeds(prover: Prover, small: Layout, whole: Layout, cell: Shape, extent: Shape) -> None:
    """Taking a window out of each cell of a tile gives that tile of the array of windows."""
    algebra = prover.begin(f"the chunking by windows of {extent}")
    slot = Slot(prover, lookups.symbolic(small))
    prover.prove(known(small.mesh == whole.mesh), lambda at: "the windows are on another mesh")
    held = meaning.holding(lookups.symbolic(whole), slot.position)
    slot.prove_addend(lookups.symbolic(whole), slot.position)
    shape = chunks.by_cells(whole.tile_shape, cell, extent)
    for d, (size, length) in enumerate(zip(cell, extent, strict=True)):
        first, (cells, pitch) = algebra.variable(size - length + 1), shape[2 * d : 2 * d + 2]
        index, element = slot.index[d], slot.element[d]
        if length == size:
            complete = held.length[d] == slot.holding.length[d]
        else:
            complete = (held.length[d] == cells * size) & (slot.holding.length[d] == cells * length)
            index = index // length * pitch + first + index % length
            element = element // length * size + first + element % length
        prover.prove(complete, lambda at: f"the cells do not make up the tile of {slot.device(at)}")
        slot.prove(
            inside([index], [held.length[d]]) & (held.start[d] + index == element),
            lambda at: f"is not the same element of {small} as of {whole}",
        )
