"""One leaf of an eager call, where both sides have devices: its request, and how far it goes."""

from __future__ import annotations

from dataclasses import replace

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from redist._jax import arguments, halos, outputs, shardings
from redist._jax.agreement import Share
from redist._jax.arguments import Leaf
from redist._jax.request import Request, check_side
from redist.backends.jax import compat
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError, bounds
from redist.typesys.in_place import check as check_layouts
from redist.typesys.in_place import refusal
from redist.typesys.plan import check_ends


def checked(leaf: Leaf, plan: Plan | None, options: Options) -> Request:
    """The move that a leaf asks for. A value that is whole on the host counts as replicated."""
    aval, shape = leaf.aval, leaf.aval.shape
    own = leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else None
    meshes = arguments.meshes_at_hand(own, leaf.dst, leaf.src)
    dst = arguments.resolve("dst", leaf.dst, leaf.shape, meshes)
    arguments.check_array("dst", dst, leaf.shape)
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
    if plan is None:
        src = shardings.narrowed(src, dst.device_set)
    if leaf.halos and not leaf.committed:  # it is first dealt out, with the ghost cells that it has
        src = given if leaf.src is not None and leaf.halos.src.any else dst
    request = halos.attached(Request(src, dst, options, plan, dtype=leaf.dtype), leaf)
    arguments.check_conversion(leaf, src, dst)
    check_ends(actual, Layout.from_jax(dst, shape), np.dtype(request.sent(aval).dtype))
    outputs.check_layout(leaf, dst)
    outputs.check_in_place(leaf, request)
    if options.in_place and not (leaf.shape and aval.size):  # as a step count: no tile to save
        request = replace(request, options=replace(options, strategy="auto"))
    if request.in_place:
        if not leaf.committed and aval.size:
            raise refusal("needs x to lie on devices; place it with another strategy")
        check_layouts(actual, Layout.from_jax(dst, shape))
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


def label(leaf: Leaf, request: Request) -> Sharding:
    """The sharding that the result carries: `dst` itself, if that is one with devices."""
    if isinstance(leaf.dst, jax.Device):
        single: Sharding = jax.sharding.make_single_device_sharding(leaf.dst)
        return single
    return request.dst if isinstance(leaf.dst, NamedSharding | PartitionSpec | Layout) else leaf.dst


def narrows(leaf: Leaf, request: Request) -> bool:
    """Whether only some of the source's replicas take part."""
    return leaf.sharding is not None and request.src.num_devices < leaf.sharding.num_devices


def on_host(leaf: Leaf, request: Request) -> bool:
    """Whether each process has all of it at hand, as it has of an array without elements."""
    apart = not (leaf.committed or request.dst.is_fully_addressable)
    return leaf.sharding is None or apart or not leaf.aval.size


def is_held(leaf: Leaf, request: Request) -> bool:
    """Whether every device of the target holds its tile already, if in another dtype."""
    src, dst = request.src, request.dst
    if on_host(leaf, request) or src.memory_kind != dst.memory_kind:
        return False
    if dst.device_set - src.device_set:
        return False
    old, new = (Layout.from_jax(side, leaf.aval.shape) for side in (src, dst))
    if request.has_sums:
        return bounds.same_tiles(old, new) and src.spec.unreduced == dst.spec.unreduced
    return old.tile_shape == new.tile_shape and not bounds.most_missing(old, new)


def stays(leaf: Leaf, request: Request) -> bool:
    """Whether the source's own tiles would do for the result."""
    return not request.converts(leaf.aval) and is_held(leaf, request)


def share(leaf: Leaf, request: Request) -> Share:
    """What the processes compare."""
    old, new = shardings.layouts(request.src, request.dst, leaf.aval.shape)
    source = f"{leaf.aval.dtype}{old} on {old.mesh} in {request.src.memory_kind} memory"
    dtype = request.result(leaf.aval).dtype
    target = f"{dtype}{new} on {new.mesh} in {request.dst.memory_kind} memory"
    target += f" with {request.halos}" * bool(request.halos)
    senders, receivers = map(compat.device_order, (request.src, request.dst))
    if on_host(leaf, request):
        return Share(f"{leaf.aval.dtype} on the host -> {target}", receivers, bool(leaf.aval.size))
    return Share(f"{source} -> {target}", senders + receivers)
