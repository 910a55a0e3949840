"""`redistribute` outside any transformation: a job for each leaf, or for several.

Making the jobs checks, plans and compiles everything, and is cached. Running them can no longer
refuse, so no source is deleted by a call that is refused.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
from jax.sharding import NamedSharding

from redist._jax import across, agreement, arguments, compiled, outputs, packing, placed, shardings
from redist._jax.arguments import Leaf
from redist._jax.jobs import Call, Job, Old, Run
from redist._jax.request import Request
from redist.backends.jax import compat, conversion, formats, host_offload, program
from redist.backends.jax.cpu_memcpy import HostCopy
from redist.backends.jax.program import Spec
from redist.synthesis import Options, synthesize
from redist.typesys import Plan, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget
from redist.typesys.layout import Shape

_SMALL_BYTES = 2**14

Checked = dict[int, tuple[Leaf, Request]]  # by their places in the tree
Way = Literal["staying", "host", "copies", "program", "crossing", "halo"]


def prepare(
    leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options, donate: bool
) -> Call:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(leaves, plan, options, donate, context)


@functools.lru_cache(maxsize=512)
def _prepare(
    leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options, donate: bool, _: object
) -> Call:
    checked, found = jobs(leaves, plan, options, donate)
    terms = None
    if jax.distributed.is_initialized():
        shares = {i: placed.share(*each) for i, each in checked.items()}
        terms = agreement.Terms([plan] if plan else [], options, shares)
    return Call(found, plan is not None or options.max_temp_bytes is not None, terms)


def jobs(
    leaves: Sequence[Leaf | None], plan: Plan | None, options: Options, donate: bool
) -> tuple[Checked, list[Job]]:
    checked, ways = routed(leaves, plan, options)
    found = []
    for i, (leaf, request) in checked.items():
        with arguments.at_leaf(i):
            if i in ways["staying"]:
                found.append(_staying(i, leaf, request, donate))
            elif i in ways["host"] or i in ways["copies"]:
                found.append(_uncompiled(i, leaf, request))
            elif i in ways["halo"] or request.in_place:
                ways["program"].pop(i, None)
                found.append(_updating(i, leaf, request, donate))
    found += _compiled(ways["program"])
    found = [each._replace(awaited=checked[each.leaves[0]][1].platform == "cpu") for each in found]
    found += _crossing(ways["crossing"])
    if fewer := {i: each for i, each in checked.items() if placed.narrows(*each)}:
        found = [_narrowing(each, fewer) for each in found]
    return checked, found


def routed(
    leaves: Sequence[Leaf | None], plan: Plan | None, options: Options
) -> tuple[Checked, dict[Way, Checked]]:
    """All leaves, checked and planned, and those that take each way. It compiles nothing."""
    checked, over = {}, {}
    ways: dict[Way, Checked] = defaultdict(dict)
    for i, leaf in enumerate(leaves):
        if leaf is not None:
            with arguments.at_leaf(i):
                checked[i] = leaf, placed.checked(leaf, plan, options)
                try:
                    ways[_way(*checked[i])][i] = checked[i]
                except OverBudget as error:
                    over[i] = error
    if over:  # the leaf that needs most tells what the whole call needs
        raise arguments.AtLeaf(*max(over.items(), key=lambda item: item[1].least))
    return checked, ways


def _way(leaf: Leaf, request: Request) -> Way:
    aval, budget = leaf.aval, request.budget
    if request.halos:
        request.halo_move(aval, request.platform, _dealt_bytes(leaf, request))
        return "halo"
    if placed.stays(leaf, request):
        return "staying"
    _within(budget, outputs.rearranging_bytes(leaf, request), outputs.REARRANGING)
    if placed.on_host(leaf, request):
        if aval.size and request.converts(aval):
            least = conversion.element_bytes(aval.dtype, request.result(aval).dtype)
            _within(budget, least, "a conversion")
        return "host"
    if not placed.is_held(leaf, request) and _copies_serve(aval, request):
        if budget is not None and not request.converts(aval):
            request.plan_for(aval, request.platform)  # unused, but every platform refuses alike
        return "copies"
    if request.src.device_set == request.dst.device_set:
        request.program_plan(aval, request.platform)
        return "program"
    across.check(aval, request)
    return "crossing"


def small_groups(leaves: Checked) -> Iterator[tuple[tuple[int, ...], tuple[packing.Member, ...]]]:
    """Those of the leaves in programs that may be packed together."""
    members = {
        i: packing.Member(leaf.aval, request)
        for i, (leaf, request) in leaves.items()
        if placed.label(leaf, request) is request.dst and not request.in_place
    }
    return ((group, tuple(members[i] for i in group)) for group in packing.gather(members))


def _narrowing(plain: Job, leaves: Checked) -> Job:
    """The same job, on only those replicas of these `leaves` that their requests name."""

    def run(values: Sequence[Any], old: Old) -> Sequence[jax.Array]:
        given = [
            compat.relabel(x, leaves[i][0].aval, leaves[i][1].src) if i in leaves else x
            for i, x in zip(plain.leaves, values, strict=True)
        ]
        return plain.run(given, old)

    return plain._replace(run=run)


def _compiled(leaves: Checked) -> Iterator[Job]:
    """Jobs for leaves that stay on their devices: a program for each, or for a group of them."""
    packed: set[int] = set()
    for group, members in small_groups(leaves):
        if run := packing.together(members):
            packed.update(group)
            yield Job(group, run)
    for i, (leaf, request) in leaves.items():
        if i not in packed:
            with arguments.at_leaf(i):
                single = compiled.single(leaf.aval, request, leaf.out is not None)
            yield job({i: (leaf, request)}, single, overwrites=True)


def _crossing(leaves: Checked) -> Iterator[Job]:
    """Jobs for leaves that go to other devices, in groups."""
    members = {i: (leaf.aval, request) for i, (leaf, request) in leaves.items()}
    for group, run in across.gather(members) if members else ():
        yield job({i: leaves[i] for i in group}, run, overwrites=True)


def _uncompiled(i: int, leaf: Leaf, request: Request) -> Job:
    """The job for a leaf that needs no program to move it."""
    aval, src, dst = leaf.aval, request.src, request.dst
    result, alone, budget = request.result(aval), {i: (leaf, request)}, request.budget
    if placed.on_host(leaf, request):
        put = _from_numpy(aval.dtype, result, dst, budget)
        return job(alone, lambda values, _: [put(*values)])
    copy = _host_copy(request.sent(aval).dtype, result, src, dst, budget)
    return job(alone, lambda values, old: [copy(*values, *old)], overwrites=copy.overwrites)


def _updating(i: int, leaf: Leaf, request: Request, donate: bool) -> Job:
    """The job for a halo or for `strategy="in_place"`, which writes into a donated source if it
    can. A source that something else still needs is copied."""
    aval, budget = leaf.aval, request.budget
    dealt = _dealt_bytes(leaf, request)
    rest = request.within(budget - dealt) if budget and dealt else request
    spent = donate and leaf.committed and leaf.out is None
    updates = spent and (request.in_place or rest.halo_move(aval, request.platform).update)
    compiled.single(aval, rest, leaf.out is not None, updates)

    def run(values: Sequence[Any], old: Old) -> Sequence[jax.Array]:
        if not leaf.committed:
            values = [_from_numpy(aval.dtype, aval, request.src, budget)(*values)]
        if old[0] is values[0]:
            return compiled.single(aval, rest, False, True)(values)
        return compiled.single(aval, rest, leaf.out is not None, False)(values, old)

    return job({i: (leaf, request)}, run, overwrites=True)._replace(updates=updates)


def _dealt_bytes(leaf: Leaf, request: Request) -> int:
    """The tile of a value from the host, which a device holds until the program has run."""
    return 0 if leaf.committed else request.tile_bytes(leaf.aval)[0]


def _within(budget: int | None, least: int, task: str) -> None:
    if budget is not None and budget < least:
        raise OverBudget(budget, task, least)


def _staying(i: int, leaf: Leaf, request: Request, donate: bool) -> Job:
    """The job for a leaf whose tiles are in place. Unless they are donated, they are copied, so
    that the source and the result outlive each other."""
    alone, label = {i: (leaf, request)}, placed.label(leaf, request)
    result, dst = request.result(leaf.aval), request.dst
    as_it_is = leaf.committed and leaf.sharding == label and request.dtype is None

    def reuse(x: Any) -> Any:
        return x if as_it_is else compat.relabel(x, result, label)

    def keep(values: Sequence[Any], _: Old) -> list[jax.Array]:
        return [reuse(*values) if donate else compat.copied(reuse(*values))]

    rearranges = outputs.rearranging_bytes(leaf, request)
    if rearranges and not leaf.arranged:
        return job(alone, lambda values, _: [compat.relabel(values[0], result, dst)])
    if rearranges or (leaf.out is None and leaf.arranged):
        return Job((i,), keep, reuses=donate)
    single = compiled.single(result, Request(dst, dst, Options()), leaf.out is not None)
    copy = job(alone, single).run

    def run(values: Sequence[Any], old: Old) -> Sequence[jax.Array]:
        if old[0] is None and leaf.arranged:
            return keep(values, old)
        return copy([compat.laid_out(reuse(*values), result, dst)], old)

    return Job((i,), run, reuses=donate and leaf.arranged, overwrites=True)


def exchange(shape: Shape, dtype: DType, src: NamedSharding, dst: NamedSharding) -> Plan:
    return synthesize(*shardings.layouts(src, dst, shape), dtype, Options(strategy="exchange"))


@program.cached
def _from_numpy(
    held: DType, result: Any, dst: NamedSharding, budget: int | None
) -> Callable[[Any], jax.Array]:
    plan = exchange(result.shape, held, NamedSharding(dst.mesh, Spec()), dst)
    return host_offload.from_numpy(plan, result, dst, budget)


@program.cached
def _host_copy(
    sent: DType, result: Any, src: NamedSharding, dst: NamedSharding, budget: int | None
) -> HostCopy:
    return HostCopy(exchange(result.shape, sent, src, dst), result, src, dst, budget)


def _copies_serve(aval: Any, request: Request) -> bool:
    """Whether plain copies can make a move, and the caller has not asked for another way."""
    chosen = request.plan or request.options.strategy != "auto" or request.options.topology
    if chosen and not request.direct:
        return False
    if request.host_kind or request.has_sums or dtypes.bits(request.sent(aval).dtype) < 8:
        return False
    # A conversion is a program, on whole tiles. Small leaves had better share one.
    if (converted := request.converted_bytes(aval)) and not request.direct:
        small = request.budget is None and converted < _SMALL_BYTES
        if small or (request.budget is not None and converted > request.budget):
            return False
    return all(
        side.is_fully_addressable and compat.device_order(side)[0].platform == "cpu"
        for side in (request.src, request.dst)
    )


def job(leaves: Checked, run: Run, overwrites: bool = False) -> Job:
    """A job whose results have the shardings and the device layouts that were asked for."""
    sizes = [request.tile_bytes(leaf.aval) for leaf, request in leaves.values()]
    labels, copiers = {}, {}
    for k, (leaf, request) in enumerate(leaves.values()):
        if (label := placed.label(leaf, request)) is not request.dst:
            labels[k] = request.result(leaf.aval), label
        layout = leaf.device_layout
        if layout and outputs.rearranging_bytes(leaf, request) and label.addressable_devices:
            copiers[k] = formats.copier(layout, label)

    def finished(values: Sequence[Any], old: Old) -> list[jax.Array]:
        moved = list(run(values, old))
        for k, label in labels.items():
            moved[k] = compat.relabel(moved[k], *label)
        for k, copier in copiers.items():
            moved[k] = copier(moved[k]).block_until_ready()
        return moved

    growth = sum(after - before for before, after in sizes)
    whole = finished if labels or copiers else run
    return Job(tuple(leaves), whole, growth, overwrites=overwrites and not copiers)
