"""Ways to add up partial sums. Each leaves an ordinary redistribution for the rest of the plan.

A reduce-scatter is a slice that costs something, so it belongs with the slices, at the start, and
is the cheaper the more of them come before it.
"""

from collections.abc import Iterator

from redist.synthesis.problem import Stacks, padded_shape, tails
from redist.synthesis.route import Route
from redist.typesys import Layout, volumes
from redist.typesys import factors as digits
from redist.typesys.dtypes import DType
from redist.typesys.factors import Factors


def reductions(src: Layout, dst: Layout, dtype: DType, fast: Factors) -> Iterator[Route]:
    """Routes from `src` to layouts with no more to sum. `fast` are the digits with quick links."""
    start = Route(src, dtype, padded_shape(src, dst))
    wanted = tuple(digits.roots(sum(dst.dims, ())))
    slices = [(), digits.within(src.free, wanted)]
    # Sharing the work among replicas takes more steps, which pays only if there are several.
    if fast or digits.size(digits.without(src.free, wanted)) >= 4:
        slices.append(src.free)
    for spare in dict.fromkeys(slices):
        aligned = _align(start, dst, summing=False)
        left = digits.within(aligned.layout.free, spare)
        sliced = aligned.split(aligned.deal(left, dst.dims)[0])
        # Summing over quick links first shrinks the tile before it meets a slow one.
        near = sliced.placements(digits.within(_pending(sliced, dst), fast), dst.dims)
        for route in (sliced, *(sliced.split(gained, summing=True) for gained in near)):
            yield from _endings(_align(route, dst, summing=True), dst)


def _pending(route: Route, dst: Layout) -> Factors:
    return volumes.summed(route.layout, dst) or ()


def _align(route: Route, dst: Layout, *, summing: bool) -> Route:
    """Slice, and if `summing` reduce-scatter, for as long as that puts factors in their places."""
    while True:
        gained = _next_in_place(route, dst, route.layout.free)
        if any(gained):
            route = route.split(gained)
        elif summing and any(gained := _next_in_place(route, dst, _pending(route, dst))):
            route = route.split(gained, summing=True)
        else:
            return route


def _next_in_place(route: Route, dst: Layout, available: Factors) -> Stacks:
    """The factors that the target has next in each dimension, as far as they are `available`."""
    now = route.layout
    if now.mesh.order != dst.mesh.order:
        return ()
    edges = sum(now.dims + dst.dims, available)
    here, there = (tuple(digits.refine(dim, edges) for dim in end.dims) for end in (now, dst))
    gained = []
    for padded, extra, missing in zip(route.padded, *tails(here, there), strict=True):
        ready = [
            padded is not None and not extra and bool(digits.within((f,), available))
            for f in missing
        ]
        gained.append(missing[: [*ready, False].index(False)])
    return tuple(gained)


def _endings(route: Route, dst: Layout) -> Iterator[Route]:
    """Sum what has no place in the target: by all-reduce only where the target is replicated."""
    pending = _pending(route, dst)
    if not pending:
        yield route
        return
    same_devices = route.layout.mesh.order == dst.mesh.order
    everywhere = not any(dst.dims)
    replicated = pending if everywhere else digits.within(pending, dst.free) if same_devices else ()
    for reduced in dict.fromkeys([replicated, ()]):
        scattered = digits.without(pending, reduced)
        dealt, left = route.deal(scattered, dst.dims)
        if left and route.layout.shape:  # no dimension divides: cut the longest unevenly
            tile = [
                n // digits.size(f) for n, f in zip(route.layout.tile_shape, dealt, strict=True)
            ]
            longest = tile.index(max(tile))
            dealt = tuple(f + left if d == longest else f for d, f in enumerate(dealt))
        if route.layout.shape or not left:
            yield route.split(dealt, summing=True).all_reduce(reduced)
