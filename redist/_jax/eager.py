"""`redistribute` outside any transformation: a job for each leaf, or for several.

Making the jobs checks, plans and compiles everything, and is cached. Running them can no longer
refuse, so no source is deleted by a call that is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from redist._jax import arguments, batches, buckets, compiled, outputs, shardings
from redist._jax.arguments import Leaf
from redist._jax.jobs import Call, Job, Old, Run
from redist._jax.request import Request, check_side
from redist.backends.jax import compat, host_offload, program
from redist.backends.jax.cpu_memcpy import HostCopy
from redist.backends.jax.program import Spec
from redist.synthesis import Options, synthesize
from redist.typesys import Layout, Plan, RedistError, bounds, dtypes
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget
from redist.typesys.layout import Shape
from redist.typesys.plan import check_ends

_SMALL_BYTES = 2**14

Checked = dict[int, tuple[Leaf, Request]]  # by their places in the tree


def prepare(leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options) -> Call:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(leaves, plan, options, context)


@functools.lru_cache(maxsize=512)
def _prepare(
    leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options, _: object
) -> Call:
    jobs, staying, leaving, over = [], {}, {}, {}
    for i, leaf in enumerate(leaves):
        if leaf is None:
            continue
        with arguments.at_leaf(i):
            request = _checked(leaf, plan, options)
            try:
                if job := _uncompiled(i, leaf, request):
                    jobs.append(job)
                elif request.src.device_set == request.dst.device_set:
                    request.plan_for(leaf.aval, request.platform)
                    staying[i] = leaf, request
                else:
                    batches.check(leaf.aval, request)
                    leaving[i] = leaf, request
            except OverBudget as error:
                over[i] = error
    if over:  # the leaf that needs most tells what the whole call needs
        raise arguments.AtLeaf(*max(over.items(), key=lambda item: item[1].least))
    jobs += [*_compiled(staying), *_crossing(leaving)]
    return Call(jobs, bounded=plan is not None or options.max_temp_bytes is not None)


def _compiled(leaves: Checked) -> Iterator[Job]:
    """Jobs for leaves that stay on their devices: a program for each, or for a bucket of them."""
    members = {
        i: buckets.Member(leaf.aval, request)
        for i, (leaf, request) in leaves.items()
        if _label(leaf, request) is request.dst
    }
    packed: set[int] = set()
    for bucket in buckets.gather(members):
        if run := buckets.together(tuple(members[i] for i in bucket)):
            packed.update(bucket)
            yield Job(bucket, run)
    for i, (leaf, request) in leaves.items():
        if i not in packed:
            with arguments.at_leaf(i):
                single = compiled.single(leaf.aval, request, leaf.out is not None)
            yield _job({i: (leaf, request)}, single, overwrites=True)


def _crossing(leaves: Checked) -> Iterator[Job]:
    """Jobs for leaves that go to other devices, in batches."""
    members = {i: (leaf.aval, request) for i, (leaf, request) in leaves.items()}
    for batch, run in batches.gather(members) if members else ():
        yield _job({i: leaves[i] for i in batch}, run, overwrites=True)


def _checked(leaf: Leaf, plan: Plan | None, options: Options) -> Request:
    """The move that a leaf asks for. A value that is whole on the host counts as replicated."""
    aval, shape = leaf.aval, leaf.aval.shape
    own = leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else None
    meshes = arguments.meshes_at_hand(own, leaf.dst, leaf.src)
    dst = arguments.resolve("dst", leaf.dst, leaf.shape, meshes)
    arguments.check_array("dst", dst, shape)
    if leaf.sharding is None:
        src = NamedSharding(dst.mesh, Spec())
    else:
        src = shardings.named(leaf.sharding, aval.ndim, dst.mesh)
    if not compat.is_sum(src.spec):
        raise RedistError(f"x has the type {aval}, and redist reduces partial sums only")
    actual = Layout.from_jax(src, shape)
    if leaf.committed and own is None and not dst.is_fully_addressable:
        raise RedistError(
            f"x lies on {leaf.sharding}, which the other processes of dst cannot know of; give it "
            "a NamedSharding that all of them name, or pass it as a NumPy array"
        )

    if leaf.src is not None:
        given = arguments.resolve("src", leaf.src, leaf.shape, meshes)
        arguments.check_array("src", given, shape)
        claimed = Layout.from_jax(given, shape)
        if (leaf.committed or claimed.sums) and not bounds.same_tiles(claimed, actual):
            raise RedistError(
                f"src is {claimed} on {claimed.mesh}, but x lies as {actual} on {actual.mesh}; "
                "leave out src, and x's own sharding is used"
            )
    request = Request(src, dst, options, plan, dtype=leaf.dtype)
    arguments.check_conversion(leaf, src, dst)
    check_ends(actual, Layout.from_jax(dst, shape), np.dtype(request.sent(aval).dtype))
    outputs.check_layout(leaf, dst)
    if plan is not None:
        shared_ids = {*plan.src.mesh.order} & {*plan.dst.mesh.order}
        if shared_ids and not shardings.same_platform(src, dst):
            raise RedistError(
                f"plan = {plan!r} takes equal ids for one device, but x and dst lie on different "
                "platforms; leave out plan"
            )
        check_side(plan, "dst", dst, request.sent(aval))
        if leaf.committed or plan.src.sums:
            check_side(plan, "src", src, request.sent(aval))
    devices = compat.device_order(src) + compat.device_order(dst)
    platform = next((d.platform for d in devices if d.platform != "cpu"), "cpu")
    request.check_direct(aval, platform, devices, exporting=False)
    return request if leaf.committed else replace(request, plan=None)


def _uncompiled(i: int, leaf: Leaf, request: Request) -> Job | None:
    """The job for a leaf that needs no program to move it."""
    aval, src, dst = leaf.aval, request.src, request.dst
    result, alone = request.result(aval), {i: (leaf, request)}
    if leaf.committed and leaf.sharding == _label(leaf, request) and request.dtype is None:
        return _reusing(i, leaf, request, lambda x: x)
    on_host = leaf.sharding is None or not (leaf.committed or dst.is_fully_addressable)
    if on_host or not aval.size:
        put = _from_numpy(result, dst)
        return _job(alone, lambda values, _: [put(*values)])
    in_place = _in_place(aval, src, dst)
    if in_place and not request.converts(aval):
        label = _label(leaf, request)
        return _reusing(i, leaf, request, lambda x: compat.relabel(x, result, label))
    if in_place or not _copies_serve(aval, request):
        return None
    if request.budget is not None and not request.converts(aval):
        request.plan_for(aval, request.platform)  # they need none, but every platform refuses alike
    copy = _host_copy(request.sent(aval).dtype, result, src, dst, request.budget)
    return _job(alone, lambda values, old: [copy(*values, *old)], overwrites=copy.overwrites)


def _reusing(i: int, leaf: Leaf, request: Request, reuse: Callable[[Any], jax.Array]) -> Job:
    """The job for a leaf whose tiles are in place. Given memory of its own, it is copied there, so
    that it outlives a source which is donated later."""
    if leaf.out is None:
        return Job((i,), lambda values, _: [reuse(*values)], reuses=True)
    result, dst = request.result(leaf.aval), request.dst
    single = compiled.single(result, Request(dst, dst, Options()), True)
    copy = _job({i: (leaf, request)}, single).run

    def run(values: Sequence[Any], old: Old) -> Sequence[jax.Array]:
        y = reuse(*values)
        return [y] if old[0] is None else copy([compat.laid_out(y, result, dst)], old)

    return Job((i,), run, reuses=True, overwrites=True)


def _exchange(shape: Shape, dtype: DType, src: NamedSharding, dst: NamedSharding) -> Plan:
    return synthesize(*shardings.layouts(src, dst, shape), dtype, Options(strategy="exchange"))


@program.cached
def _from_numpy(aval: Any, dst: NamedSharding) -> Callable[[Any], jax.Array]:
    plan = _exchange(aval.shape, aval.dtype, NamedSharding(dst.mesh, Spec()), dst)
    return host_offload.from_numpy(plan, aval, dst)


@program.cached
def _host_copy(
    sent: DType, result: Any, src: NamedSharding, dst: NamedSharding, budget: int | None
) -> HostCopy:
    return HostCopy(_exchange(result.shape, sent, src, dst), result, src, dst, budget)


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


def _in_place(aval: Any, src: NamedSharding, dst: NamedSharding) -> bool:
    """Whether every device of the target holds its tile already."""
    if src.memory_kind != dst.memory_kind or dst.device_set - src.device_set:
        return False
    old, new = (Layout.from_jax(side, aval.shape) for side in (src, dst))
    if src.spec.unreduced or dst.spec.unreduced:
        return bounds.same_tiles(old, new) and src.spec.unreduced == dst.spec.unreduced
    return old.tile_shape == new.tile_shape and not bounds.most_missing(old, new)


def _label(leaf: Leaf, request: Request) -> Sharding:
    """The sharding that the result carries: `dst` itself, if that is one with devices."""
    if isinstance(leaf.dst, jax.Device):
        single: Sharding = jax.sharding.make_single_device_sharding(leaf.dst)
        return single
    return request.dst if isinstance(leaf.dst, NamedSharding | PartitionSpec | Layout) else leaf.dst


def _job(leaves: Checked, run: Run, overwrites: bool = False) -> Job:
    """A job whose results carry the shardings that were asked for."""
    sizes = [request.tile_bytes(leaf.aval) for leaf, request in leaves.values()]
    labels = {
        k: (request.result(leaf.aval), label)
        for k, (leaf, request) in enumerate(leaves.values())
        if (label := _label(leaf, request)) is not request.dst
    }

    def labelled(values: Sequence[Any], old: Old) -> list[jax.Array]:
        moved = enumerate(run(values, old))
        return [compat.relabel(y, *labels[k]) if k in labels else y for k, y in moved]

    growth = sum(after - before for before, after in sizes)
    return Job(tuple(leaves), labelled if labels else run, growth, overwrites=overwrites)
