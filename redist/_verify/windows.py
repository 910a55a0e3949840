"""The claims about chunks: the windows cover each cell once, and make up the smaller array."""

from collections.abc import Iterator

from redist._verify import meaning, tables
from redist._verify.prover import Prover, Undecided
from redist._verify.slot import Slot, inside
from redist._verify.terms import Claim, every, known
from redist.typesys import Layout, Plan, Step, chunks
from redist.typesys.layout import Shape

_MOST_SWEEPS = 64


def prove_chunks(prover: Prover, plan: Plan, chunk: Shape) -> Iterator[tuple[Step, ...]]:
    """Yields the steps that move each shape of window, which remain to be proved."""
    cell = chunks.cell_shape(plan.steps)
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
        _covering(prover, chunks.cell_shape([exchange]), window)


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
    slot = Slot(prover, tables.symbolic(small))
    prover.prove(known(small.mesh == whole.mesh), lambda at: "the windows are on another mesh")
    held = meaning.holding(tables.symbolic(whole), slot.position)
    slot.prove_addend(tables.symbolic(whole), slot.position)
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
