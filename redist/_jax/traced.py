"""`redistribute` under a transformation: check what types show, and bind the primitive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.experimental.layout import with_layout_constraint
from jax.sharding import NamedSharding, Sharding

from redist._jax import agreement, arguments, eager, halos, outputs, primitive, shardings
from redist._jax.arguments import Leaf
from redist._jax.request import Request, check_side, shares
from redist.backends.jax import compat
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError, bounds
from redist.typesys.errors import OverBudget


def redistribute(
    values: Sequence[Any], leaves: Sequence[Leaf | None], plan: Plan | None, options: Options
) -> list[Any]:
    checked, copies = {}, {}
    for i, leaf in enumerate(leaves):
        if leaf is not None:
            with arguments.at_leaf(i):
                checked[i] = requested(leaf, plan, options), leaf.aval
                if nbytes := outputs.rearranging_bytes(leaf, checked[i][0]):
                    copies[i] = _constraint(leaf), nbytes
    budget, results = options.max_temp_bytes, list(values)
    if budget is not None and (copied := sum(nbytes for _, nbytes in copies.values())):
        least = copied + sum(_least(request, aval) for request, aval in checked.values())
        if budget < least:
            raise OverBudget(budget, outputs.REARRANGING, least)
        budget -= copied
    together = len(checked) > 1 and compat.is_staging()
    limits = _shares(checked, budget) if together and budget is not None else {}
    for i, (request, _) in checked.items():
        with arguments.at_leaf(i):
            request = request.within(limits.get(i, budget))
            if request.halos and request.unknown:  # mostly it lies so already, and this is free
                results[i] = primitive.bind(replace(request, halos=None), results[i])
                request = replace(request, src=request.dst, unknown=None)
            results[i] = primitive.bind(request, results[i])
    for i, (layout, _) in copies.items():
        results[i] = with_layout_constraint(results[i], layout)
    return results


def _constraint(leaf: Leaf) -> Any:
    if compat.is_staging() and not compat.KEEPS_LAYOUT_CONSTRAINTS:
        raise RedistError(
            f"dst has the device layout {leaf.device_layout}, which JAX {jax.__version__} cannot "
            "keep inside jit; leave it out of dst, and give it to jit's out_shardings"
        )
    return leaf.device_layout


def _shares(leaves: dict[int, tuple[Request, Any]], budget: int) -> dict[int, int]:
    """The leaves' shares of the budget, since a compiler may run them all at once."""
    needs = [
        (_least(r, a), 6 * a.size * max(a.dtype.itemsize, 4) + (2**15 if r.in_place else 2**12))
        for r, a in leaves.values()
    ]
    if budget < (least := sum(least for least, _ in needs)):
        raise OverBudget(budget, f"{len(leaves)} leaves inside jit", least)
    return dict(zip(leaves, shares(needs, budget), strict=True))


def _least(request: Request, aval: Any) -> int:
    """The least budget that a move can meet, as far as that is known before it is compiled."""
    try:
        if not request.unknown:
            request = request.within(0).in_one_program()
            placed = shardings.devices(request.src.mesh)
            planned = request.halo_move if request.halos else request.plan_for
            planned(aval, request.platform if placed else jax.default_backend())
    except OverBudget as error:
        return error.least
    return 0


def requested(leaf: Leaf, plan: Plan | None, options: Options) -> Request:
    aval, src = leaf.aval, leaf.src if leaf.src is not None or plan is None else plan.src
    meshes = arguments.meshes_at_hand(aval.sharding.mesh, leaf.sharding, leaf.dst, src)
    dst = _in_context("dst", arguments.resolve("dst", leaf.dst, leaf.shape, meshes), plan)
    typed = _typed(aval, [*meshes, dst.mesh], dst)
    if src is None:
        # Outside jit, the array itself will tell, and with it the devices that a type leaves out.
        shown = not (aval.sharding.mesh.empty or shardings.hides_axes(typed.mesh))
        known = shown and (leaf.halos is not None or compat.is_staging())
        request = Request(typed, dst, options, unknown=None if known else "src")
    else:
        name = "plan.src" if leaf.src is None else "src"
        given = arguments.resolve(name, src, aval.shape if leaf.src is None else leaf.shape, meshes)
        given = _in_context(name, given, plan)
        _check_source(name, given, aval)
        request = Request(given.update(memory_kind=typed.memory_kind), dst, options, plan)
    request = halos.attached(replace(request, dtype=leaf.dtype), leaf)
    arguments.check_conversion(leaf, request.src, dst)
    outputs.check_in_place(leaf, request)
    if plan is not None:
        check_side(plan, "src", request.src, request.sent(aval))
        check_side(plan, "dst", request.dst, request.sent(aval))
    if compat.is_staging():
        request.in_one_program()
    return request


def _in_context(name: str, side: NamedSharding, plan: Plan | None) -> NamedSharding:
    """Inside a `shard_map`, a side lies on its mesh, and on the axes that it leaves open."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return side
    used = {*sum(shardings.entries(side, 0), ()), *side.spec.unreduced, *side.spec.reduced}
    taken = mesh.are_all_axes_manual or used.intersection(mesh.manual_axes)
    if taken or side.mesh.shape_tuple != mesh.shape_tuple:
        raise RedistError(
            f"x is a block inside a shard_map over {mesh.manual_axes}, so {name} can only use the "
            f"other axes of {dict(mesh.shape)}, but it is {side.spec} on {dict(side.mesh.shape)}; "
            "redistribute the whole array, outside it"
        )
    if plan is not None:
        raise RedistError("plan= is for a whole array; inside a shard_map, leave it out")
    return shardings.on_mesh(side, arguments.with_devices(mesh, [side.mesh]))


def _typed(aval: Any, meshes: list[shardings.AnyMesh], dst: NamedSharding) -> NamedSharding:
    """What the type of a value says of where it lies."""
    kind = "pinned_host" if aval.memory_space == jax.memory.Space.Host else None
    own = aval.sharding.mesh
    if own.empty:
        return NamedSharding(dst.mesh, Spec(), memory_kind=kind)
    return NamedSharding(arguments.with_devices(own, meshes), aval.sharding.spec, memory_kind=kind)


def _check_source(name: str, given: NamedSharding, aval: Any) -> None:
    """Refuse a source that the type contradicts, on the Explicit axes that it shows."""
    own = aval.sharding.mesh
    if own.empty and not given.spec.unreduced:
        return
    if own.shape_tuple == given.mesh.shape_tuple:
        axes = shardings.entries(given, aval.ndim)
        shown = shardings.with_entries(
            given, [tuple(a for a in entry if a in own.explicit_axes) for entry in axes]
        )
    elif own.are_all_axes_explicit or given.spec.unreduced or aval.sharding.spec.unreduced:
        shown = given
    else:
        return
    claimed = Layout.from_jax(shardings.on_mesh(shown, shown.mesh.abstract_mesh), aval.shape)
    if not bounds.same_tiles(claimed, Layout.from_jax(aval.sharding, aval.shape)):
        raise RedistError(
            f"{name} is {given.spec} on {dict(given.mesh.shape)}, but x has the type {aval}; "
            f"leave out {name.removesuffix('.src')}, and the type is used"
        )


def _evaluate(x: Any, *like: Any, request: Request, devices: Any) -> jax.Array:
    """The primitive with no `jit` around it: the arrays tell what their types left open."""
    if request.halos and request.halos.src.any and getattr(x, "sharding", None) != request.src:
        placing = replace(request, dst=request.src, halos=None)  # as of a cotangent on Auto axes
        x = _evaluate(x, request=placing, devices=devices)
    own = getattr(x, "sharding", None)
    dst, aval = request.dst, jax.typeof(x)
    if request.unknown == "dst" and getattr(like[0], "committed", False):
        dst = _laid_out_like(like[0].sharding, request, aval.ndim)
    elif shardings.devices(dst.mesh) is None and isinstance(own, NamedSharding):
        dst = shardings.on_mesh(dst, arguments.with_devices(dst.mesh, [own.mesh]))
    if isinstance(own, NamedSharding) and own.mesh == dst.mesh:
        left = [d for d in request.batch if request.unknown == "src" or d not in request.ties]
        dst = _keeping(dst, own, left, aval.ndim)
    leaf = Leaf(aval, aval.shape, own, getattr(x, "committed", False), dst, None, request.dtype)
    if request.halos:
        shape = request.halos.src.added(aval.shape, Layout.from_jax(request.src, aval.shape), -1)
        leaf = leaf._replace(shape=shape, halos=request.halos)
    call, leaves = eager.prepare((leaf,), request.plan, request.options, donate=False), [x]
    call.agree(agreement.involved(x, dst, None), leaves)
    call.run(leaves, donate=False)
    result: jax.Array = leaves[0]
    return result


def _laid_out_like(sharding: Sharding, request: Request, rank: int) -> NamedSharding:
    primal = shardings.named(sharding, len(request.ties))
    axes = list(shardings.entries(request.dst, rank))
    for d, entry in zip(request.ties, shardings.entries(primal, len(request.ties)), strict=True):
        axes[d] = entry
    # A tangent has the primal's unreduced axes and a gradient their duals: the request has which.
    return primal.update(spec=request.dst.spec.update(partitions=tuple(axes)))


def _keeping(
    dst: NamedSharding, src: NamedSharding, dims: Sequence[int], rank: int
) -> NamedSharding:
    """`dst`, with `dims` split as in `src` by the axes that it leaves free."""
    if not dims:
        return dst
    axes = list(shardings.entries(dst, rank))
    taken = {*sum(axes, ()), *dst.spec.unreduced, *dst.spec.reduced}
    for d in dims:
        axes[d] = tuple(axis for axis in shardings.entries(src, rank)[d] if axis not in taken)
    return shardings.with_entries(dst, axes)


primitive.redistribute_p.def_impl(_evaluate)
