"""`redistribute` outside any transformation: a job for each leaf, and their order.

Making the jobs checks, plans and compiles everything, and is cached. Running them can no longer
refuse, so no source is deleted by a call that is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from redist._jax import agreement, arguments, buckets, compiled, shardings
from redist._jax.arguments import Leaf
from redist._jax.request import Request, check_side
from redist.backends.jax import compat, host_offload, program
from redist.backends.jax.cpu_memcpy import HostCopy
from redist.backends.jax.cross_mesh import CrossMesh
from redist.backends.jax.program import Spec
from redist.synthesis import Options, synthesize
from redist.typesys import Layout, Plan, RedistError, bounds, dtypes, memory
from redist.typesys.errors import OverBudget
from redist.typesys.plan import check_ends


class Job(NamedTuple):
    """One leaf, or several that move together.

    Attributes:
        leaves: their places in the flattened tree.
        run: takes their values and returns their results.
        growth: the bytes by which a device's share grows once the sources are gone.
        reuses: whether the results are made of the sources' own buffers.
    """

    leaves: tuple[int, ...]
    run: Callable[..., Sequence[jax.Array]]
    growth: int = 0
    reuses: bool = False

    @classmethod
    def of(cls, leaf: int, run: Callable[[Any], Any], growth: int = 0, reuses: bool = False) -> Job:
        return cls((leaf,), lambda x: (run(x),), growth, reuses)


class Call:
    """Jobs to run in turn. If `bounded`, each ends before the next, so temporaries never add up."""

    def __init__(self, jobs: Iterable[Job], bounded: bool) -> None:
        # What shrinks goes first, to make room for what grows.
        self.jobs = sorted(jobs, key=lambda job: job.growth)
        self.bounded = bounded and len(self.jobs) > 1

    def run(self, values: Sequence[Any], donate: bool) -> list[Any]:
        results = list(values)
        spent = self._spent(values) if donate else {}
        for turn, job in enumerate(self.jobs):
            moved = job.run(*[values[i] for i in job.leaves])
            for i, result in zip(job.leaves, moved, strict=True):
                results[i] = result
            if donate or self.bounded:
                jax.block_until_ready(moved)
            for source in spent.get(turn, ()):
                source.delete()
        return results

    def _spent(self, values: Sequence[Any]) -> dict[int, list[jax.Array]]:
        """The sources that can be deleted after each job.

        Leaves may share buffers, as tied weights do. Those go after their last use, or never if a
        leaf that stays is among them.
        """
        never = len(self.jobs)
        turns = {i: t for t, job in enumerate(self.jobs) if not job.reuses for i in job.leaves}
        held = {i: compat.addresses(v) for i, v in enumerate(values) if isinstance(v, jax.Array)}
        last: dict[object, int] = {}
        for i, addresses in held.items():
            for address in addresses:
                last[address] = max(last.get(address, 0), turns.get(i, never))
        spent: dict[int, list[jax.Array]] = {}
        for i, addresses in held.items():
            spent.setdefault(max(last[address] for address in addresses), []).append(values[i])
        return spent


Run = Callable[[Any], jax.Array]


def prepare(leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options) -> Call:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(leaves, plan, options, context)


@functools.lru_cache(maxsize=512)
def _prepare(
    leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options, _: object
) -> Call:
    jobs, left, over = [], {}, {}
    for i, leaf in enumerate(leaves):
        if leaf is None:
            continue
        with arguments.at_leaf(i):
            request = _checked(leaf, plan, options)
            try:
                if job := _uncompiled(i, leaf, request):
                    jobs.append(job)
                else:
                    request.plan_for(leaf.aval, request.platform)
                    left[i] = leaf, request
            except OverBudget as error:
                over[i] = error
    if over:  # the leaf that needs most tells what the whole call needs
        raise arguments.AtLeaf(*max(over.items(), key=lambda item: item[1].least))
    jobs += _compiled(left)
    return Call(jobs, bounded=plan is not None or options.max_temp_bytes is not None)


def _compiled(leaves: dict[int, tuple[Leaf, Request]]) -> Iterator[Job]:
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
                single = compiled.single(leaf.aval, request)
            yield _job(i, leaf, request, single)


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
    check_ends(actual, Layout.from_jax(dst, shape), np.dtype(aval.dtype))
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
    if plan is not None:
        if not shardings.same_platform(src, dst) and {*plan.src.mesh.order} & {
            *plan.dst.mesh.order
        }:
            raise RedistError(
                f"plan = {plan!r} takes equal ids for one device, but x and dst lie on different "
                "platforms; leave out plan"
            )
        check_side(plan, "dst", dst, aval)
        if leaf.committed or plan.src.sums:
            check_side(plan, "src", src, aval)
    devices = compat.device_order(src) + compat.device_order(dst)
    platform = next((d.platform for d in devices if d.platform != "cpu"), "cpu")
    Request(src, dst, options, plan).check_direct(aval, platform, devices, exporting=False)
    return Request(src, dst, options, plan if leaf.committed else None)


def _uncompiled(i: int, leaf: Leaf, request: Request) -> Job | None:
    """The job for a leaf that no single program moves, or that needs none."""
    aval, src, dst = leaf.aval, request.src, request.dst
    if leaf.committed and leaf.sharding == _label(leaf, request):
        return Job.of(i, lambda x: x, reuses=True)
    on_host = leaf.sharding is None or not (leaf.committed or dst.is_fully_addressable)
    if on_host or not (aval.size or dst.spec.unreduced):
        return _job(i, leaf, request, _from_numpy(aval, dst))
    if _in_place(aval, src, dst):
        reuse = functools.partial(compat.relabel, like=aval, sharding=_label(leaf, request))
        return Job.of(i, reuse, reuses=True)
    if _copies_serve(aval, request):
        if request.budget is not None:  # they need none, but every platform refuses alike
            request.plan_for(aval, request.platform)
        return _job(i, leaf, request, _host_copy(aval, src, dst, request.budget))
    if src.device_set != dst.device_set:
        return _job(i, leaf, request, _cross_mesh(aval, request))
    return None


def _exchange(aval: Any, src: NamedSharding, dst: NamedSharding) -> Plan:
    old, new = shardings.layouts(src, dst, aval.shape)
    return synthesize(old, new, aval.dtype, Options(strategy="exchange"))


@program.cached
def _from_numpy(aval: Any, dst: NamedSharding) -> Run:
    return host_offload.from_numpy(_exchange(aval, NamedSharding(dst.mesh, Spec()), dst), aval, dst)


@program.cached
def _host_copy(aval: Any, src: NamedSharding, dst: NamedSharding, budget: int | None) -> Run:
    return HostCopy(_exchange(aval, src, dst), aval, dst, budget)


@program.cached
def _cross_mesh(aval: Any, request: Request) -> Run:
    plan = request.fitted_plan(aval, request.platform, memory.CROSS_MESH, "on other devices")
    sides = request.src, request.dst
    if not shardings.same_platform(*sides) and not all(s.is_fully_addressable for s in sides):
        raise RedistError(
            "x and dst lie on different platforms and in several processes, and no collective "
            "joins those; move each process's tiles by itself"
        )
    agreement.check([plan], sum(map(compat.device_order, sides), ()))
    return CrossMesh(plan, aval, request.src, request.dst)


def _copies_serve(aval: Any, request: Request) -> bool:
    """Whether plain copies can make a move, and the caller has not asked for another way."""
    chosen = request.plan or request.options.strategy != "auto" or request.options.topology
    if chosen and not request.direct:
        return False
    if request.host_kind or request.has_sums or dtypes.bits(aval.dtype) < 8:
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


def _job(i: int, leaf: Leaf, request: Request, run: Run) -> Job:
    label, (before, after) = _label(leaf, request), request.tile_bytes(leaf.aval)
    if label is request.dst:
        return Job.of(i, run, after - before)
    return Job.of(i, lambda x: compat.relabel(run(x), leaf.aval, label), after - before)
