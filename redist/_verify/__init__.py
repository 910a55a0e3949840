"""`redist.verify`: proofs of plans.

`meaning` says what a layout is. The claims about a whole plan are here, and `steps` has the rest.
`terms` and `lookups` let the index maps run on symbols, and `prover` puts the claims to Z3.
`transfers` checks each step's table of transfers, `parts` a plan for `via=`, and `pages` one in
place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from redist._verify import lookups, meaning
from redist._verify.pages import check_pages
from redist._verify.parts import check_parts
from redist._verify.prover import Prover, Refuted, Slot, Undecided, inside
from redist._verify.steps import prove_step
from redist._verify.terms import Claim, every, known
from redist._verify.transfers import check_transfers
from redist.typesys import AnyLayout, AnyPlan, AnyStep, Layout, Plan, RedistError, chunks
from redist.typesys.chunks import Chunks
from redist.typesys.errors import show
from redist.typesys.in_place import Pages, even
from redist.typesys.layout import Shape
from redist.typesys.steps import on_meshes, regular
from redist.typesys.via.plan import ViaPlan

__all__ = ["verify"]

_MOST_SWEEPS = 64


def verify(plan: AnyPlan | ViaPlan) -> None:
    """Prove with Z3 that `plan` puts every element in its place and keeps the bound on tiles.

    The proof is about the index maps that the back ends run, for any device and any index, and
    does not rely on the typing rules. Each step's table of transfers is checked too, where it is
    small enough to list. With a custom layout there is only that check. A plan for `via=` is
    proved to copy what its pieces say, but not that they are what the function computes.
    docs/internals/proofs.md lists the claims.

    Raises:
        RedistError: with a counterexample, or if Z3 answers unknown.

    >>> import redist
    >>> mesh = redist.Mesh({"x": 256, "y": 256})
    >>> src, dst = (Layout(mesh, (2**20, 2**20), spec) for spec in (["x", "y"], ["y", "x"]))
    >>> verify(redist.plan(src, dst, "float32"))
    """
    prove(plan)


class Proof(NamedTuple):
    claims: int  # that Z3 proved
    tables: int  # steps whose tables of transfers were checked too


def prove(plan: AnyPlan | ViaPlan) -> Proof:
    """`verify`, which also counts what it did."""
    if isinstance(plan, ViaPlan):
        return _prove_parts(plan)
    if not isinstance(plan, Plan):
        raise RedistError(
            f"plan must be a redist.Plan, got {show(plan)}; redist.plan and Plan.from_json make one"
        )
    if 0 in plan.src.shape and plan.src.shape == plan.dst.shape:
        return Proof(0, len(plan.steps))  # there is no element to misplace
    prover = Prover()
    tables = _chain(prover, plan.src, plan.steps, plan.dst)
    bound = max(
        math.prod(meaning.largest(end)) if isinstance(end, Layout) else end.tile_size
        for end in (plan.src, plan.dst)
    )
    for number, each in enumerate(plan.steps, 1):
        if isinstance(each.after, Layout):
            _bounded(each.after, bound, f"step {number} ({each.title})")
    if not regular(plan.steps):
        return Proof(prover.proved, tables)
    for step in plan.steps:
        if chunk := chunks.message_chunk(step, plan.schedule, plan.steps):
            _covering(prover, Chunks.of((step,), chunk))
    extents: list[Shape] = []
    if plan.schedule.chunk is not None and not chunks.lone_exchange(plan.steps):
        extents = [sweep.extent for sweep in _covering(prover, plan.chunks)]
    if plan.schedule.in_place and plan.steps and even(plan.steps):
        check_pages(pages := Pages.of(plan.steps, plan.schedule.chunk))
        extents = [extent for extent in (pages.chunks.chunk, pages.rest) if extent]
    for extent in extents:
        steps = chunks.shrink(plan.steps, extent)
        view = Chunks.of(plan.steps, extent) if plan.schedule.in_place else plan.chunks
        _embeds(prover, steps[0].before, plan.steps[0].before, view, extent)
        _embeds(prover, steps[-1].after, plan.steps[-1].after, view, extent)
        _chain(prover, steps[0].before, steps, steps[-1].after, " of a chunk")
    return Proof(prover.proved, tables)


def _prove_parts(plan: ViaPlan) -> Proof:
    proofs: dict[AnyPlan, Proof] = {}
    for number, (_, _, move) in enumerate(plan.parts):
        try:
            proofs[move.plan] = proofs.get(move.plan) or prove(move.plan)
        except (Refuted, Undecided) as error:
            raise type(error)(f"in the plan of part {number}, {error}") from None
    check_parts(plan)  # last, as a custom layout that is too large to list is undecided by now
    return Proof(sum(p.claims for p in proofs.values()), sum(p.tables for p in proofs.values()))


def _chain(
    prover: Prover, src: AnyLayout, steps: Sequence[AnyStep], dst: AnyLayout, of: str = ""
) -> int:
    """Prove that `steps` lead from `src` to `dst`, and count the tables that could be listed."""
    layout, tables = src, 0
    for number, step in enumerate(steps, 1):
        name = f"step {number}{of} ({step.title})"
        _same(layout, step.before, f"the start of {name}")
        if on_meshes(step):
            prove_step(prover, step, name)
        tables += check_transfers(step, name)
        layout = step.after
    _same(layout, dst, "the result")
    return tables


def _same(have: AnyLayout, want: AnyLayout, subject: str) -> None:
    """The tiles of `have` must be, with nothing done to them, those of `want`.

    An order of devices is a list, with no formula behind it, so this goes device by device.
    """
    if have == want:
        return
    if not (isinstance(have, Layout) and isinstance(want, Layout)) or have.shape != want.shape:
        raise Refuted(f"{subject} is wrong: the array lies as {have!r}, not as {want!r}")
    if strangers := set(have.mesh.order) ^ set(want.mesh.order):
        raise Refuted(
            f"{subject} is wrong: device {min(strangers)} is in only one of {have.mesh} and "
            f"{want.mesh}"
        )
    a, b = (meaning.holding(end, np.argsort(end.mesh.order)) for end in (have, want))
    misplaced = np.not_equal([*a.start, a.addend], [*b.start, b.addend]).any(axis=0)
    misplaced |= meaning.addends(have) != meaning.addends(want)
    misshapen = np.not_equal(a.length, b.length).any(axis=0)
    wrong = misshapen | (misplaced & np.all(b.length, axis=0))  # empty tiles are alike
    for k in np.flatnonzero(wrong)[:1]:
        raise Refuted(
            f"{subject} is wrong: device {sorted(want.mesh.order)[k]} holds another tile or addend "
            f"in {have} on {have.mesh} than in {want} on {want.mesh}"
        )


def _bounded(layout: Layout, bound: int, subject: str) -> None:
    """Every tile fits the buffer that a back end allocates, and that buffer fits the bound."""
    buffer, size = layout.tile_shape, math.prod(layout.tile_shape)
    if np.greater(meaning.largest(layout), buffer).any():
        raise Refuted(f"{subject} is wrong: a tile is larger than its buffer of {buffer}")
    if size > bound:
        raise Refuted(
            f"{subject} is wrong: a tile is in a buffer of {size} elements; the bound is {bound}"
        )


def _covering(prover: Prover, each: Chunks) -> list[chunks.Sweep]:
    """The sweeps over a block, once they are proved to cover each of its indices once."""
    block, chunk = each.block, each.chunk
    if 2 ** int(np.count_nonzero(np.mod(block, chunk))) > _MOST_SWEEPS:
        raise Undecided(
            f"the chunk {chunk} cuts blocks of {block} into more than {_MOST_SWEEPS} shapes of "
            "chunk; the plan is neither proved nor refuted"
        )
    sweeps = each.sweeps()
    algebra = prover.begin("the chunking")
    index = [algebra.variable(size) for size in block]

    def covers(sweep: chunks.Sweep) -> Claim:
        return every((i - o).below(n * count) for i, o, n, count in zip(index, *sweep, strict=True))

    one, zero = algebra.term(1), algebra.term(0)
    times = sum((algebra.either(covers(sweep), one, zero, 0, 1) for sweep in sweeps), zero)
    prover.prove(
        times == 1, lambda at: f"index {at(index)} of a block of {block} lies in {at(times)} chunks"
    )
    for sweep in sweeps:
        if not all(0 <= o <= size - n * k for size, o, n, k in zip(block, *sweep, strict=True)):
            prover.refute(f"the chunks of {sweep} reach outside a block of {block}")
    return sweeps


def _embeds(prover: Prover, small: Layout, whole: Layout, each: Chunks, extent: Shape) -> None:
    """Taking a chunk out of each block of a tile gives that tile of the array of chunks."""
    algebra = prover.begin(f"the chunking by chunks of {extent}")
    slot = Slot(prover, lookups.symbolic(small))
    prover.prove(known(small.mesh == whole.mesh), lambda at: "the chunks are on another mesh")
    held = meaning.holding(lookups.symbolic(whole), slot.position)
    slot.prove_addend(lookups.symbolic(whole), slot.position)
    view = iter(each.view(whole.tile_shape))
    for d, (size, length) in enumerate(zip(each.block, extent, strict=True)):
        first, blocks = algebra.variable(size - length + 1), next(view)
        index, element = slot.index[d], slot.element[d]
        if length == size:
            complete = held.length[d] == slot.holding.length[d]
        else:
            complete = (held.length[d] == blocks * size) & (
                slot.holding.length[d] == blocks * length
            )
            index = index // length * next(view) + first + index % length
            element = element // length * size + first + element % length
        prover.prove(
            complete, lambda at: f"the blocks do not make up the tile of {slot.device(at)}"
        )
        slot.prove(
            inside([index], [held.length[d]]) & (held.start[d] + index == element),
            lambda at: f"is not the same element of {small} as of {whole}",
        )
