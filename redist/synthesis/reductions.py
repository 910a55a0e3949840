"""Ways to add up partial sums. Each leaves an ordinary redistribution for the rest of the plan.

A reduce-scatter is a slice that costs something, so it belongs with the slices, at the start, and
is the cheaper the more of them come before it.
"""

from collections.abc import Iterator

from redist.synthesis.builder import Builder
from redist.synthesis.problem import Stacks, padded_shape, tails
from redist.typesys import Layout, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.subaxes import SubAxes


def reductions(src: Layout, dst: Layout, dtype: DType, fast: SubAxes) -> Iterator[Builder]:
    """Steps from `src` to layouts with no more to sum. `fast` are the sub-axes with quick links."""
    start = Builder(src, dtype, padded_shape(src, dst))
    wanted = tuple(subaxes.roots(sum(dst.dims, ())))
    slices = [(), subaxes.within(src.free, wanted)]
    # Sharing the work among replicas takes more steps, which pays only if there are several.
    if fast or subaxes.size(subaxes.without(src.free, wanted)) >= 4:
        slices.append(src.free)
    for spare in dict.fromkeys(slices):
        aligned = _align(start, dst, summing=False)
        left = subaxes.within(aligned.layout.free, spare)
        sliced = aligned.split(aligned.deal(left, dst.dims)[0])
        # Summing over quick links first shrinks the tile before it meets a slow one.
        near = sliced.placements(subaxes.within(_pending(sliced, dst), fast), dst.dims)
        for builder in (sliced, *(sliced.split(gained, summing=True) for gained in near)):
            yield from _endings(_align(builder, dst, summing=True), dst)


def _pending(builder: Builder, dst: Layout) -> SubAxes:
    return subaxes.without(builder.layout.sums, dst.sums)


def _align(builder: Builder, dst: Layout, *, summing: bool) -> Builder:
    """Slice, and if `summing` reduce-scatter, for as long as that puts sub-axes in their places."""
    while True:
        gained = _next_in_place(builder, dst, builder.layout.free)
        if any(gained):
            builder = builder.split(gained)
        elif summing and any(gained := _next_in_place(builder, dst, _pending(builder, dst))):
            builder = builder.split(gained, summing=True)
        else:
            return builder


def _next_in_place(builder: Builder, dst: Layout, available: SubAxes) -> Stacks:
    """The sub-axes that the target has next in each dimension, as far as they are `available`."""
    now = builder.layout
    if now.mesh.order != dst.mesh.order:
        return ()
    edges = sum(now.dims + dst.dims, available)
    here, there = (tuple(subaxes.refine(dim, edges) for dim in end.dims) for end in (now, dst))
    gained = []
    for padded, extra, missing in zip(builder.padded, *tails(here, there), strict=True):
        ready = [
            padded is not None and not extra and bool(subaxes.within((a,), available))
            for a in missing
        ]
        gained.append(missing[: [*ready, False].index(False)])
    return tuple(gained)


def _endings(builder: Builder, dst: Layout) -> Iterator[Builder]:
    """Sum what has no place in the target: by all-reduce only where the target is replicated."""
    pending = _pending(builder, dst)
    if not pending:
        yield builder
        return
    same_devices = builder.layout.mesh.order == dst.mesh.order
    everywhere = not any(dst.dims)
    replicated = (
        pending if everywhere else subaxes.within(pending, dst.free) if same_devices else ()
    )
    for reduced in dict.fromkeys([replicated, ()]):
        scattered = subaxes.without(pending, reduced)
        if builder.layout.shape or not scattered:
            dealt = builder.deal_all(scattered, dst.dims)
            yield builder.split(dealt, summing=True).all_reduce(reduced)
