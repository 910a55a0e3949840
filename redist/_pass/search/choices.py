"""What a vertex could do: run on its tiles, leave XLA a sum or a halo, or call a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from redist._pass.ops import in_place, reshapes
from redist._pass.ops.native import Native
from redist._pass.planner import InexpressibleError, Planner
from redist._pass.search.placements import Placement, Space, parts
from redist._pass.search.vertices import Edge, Vertex
from redist._pass.strategies import Finder, Strategy
from redist._xla import mlir
from redist._xla.factors import PRODUCTS, Factors
from redist._xla.mlir import Op, Value
from redist._xla.sdy import Axes, Sharding
from redist.typesys import limits

Lying = tuple[Sharding | None, ...]


@dataclass(frozen=True, eq=False)
class Choice:
    """A strategy, free of any one operation, so that equal operations can share it.

    Attributes:
        shardings: of the vertex's ports. None for a value that it does not read, or does not make.
        own_bytes: the traffic of the computation itself, over the axes `among`.
        on_tiles: whether the operation as it is, given tiles, makes tiles.
        flops: those of a product, on one device.
        chunked: whether its kernel keeps a budget.
        placement: that of its factors, if it has no kernel.
        kernel: gives the strategy for an operation, if that has a kernel.
    """

    shardings: Lying
    own_bytes: float = 0
    among: Axes = ()
    on_tiles: bool = False
    flops: int = 0
    chunked: bool = False
    placement: Placement | None = None
    kernel: Callable[[Op], Strategy] | None = None


Offer = tuple[Choice, ...]


def native_of(vertex: Vertex) -> Native:
    if not (vertex.is_operation and vertex.factors and vertex.factors.bound) or vertex.on_host:
        return Native()
    return Native.of(vertex.op, vertex.factors, [vertex.given[p] for p in vertex.own])


def ends(edge: Edge, chosen: Sequence[Choice]) -> tuple[Sharding, Sharding] | None:
    """From and to where an edge reshards under these choices, if it does."""
    old, new = (chosen[vertex.number].shardings[place] for vertex, place in edge[:2])
    return (old, new) if old and new and not old.same_as(new) else None


def repeated(edges: Iterable[Edge], chosen: Sequence[Choice]) -> Iterator[Edge]:
    """Those whose reshard an earlier one has made, as the search wants no copy kept."""
    seen = set()
    for edge in edges:
        if edge.source.vertex.is_copy and (move := ends(edge, chosen)):
            slices = all(b[: len(a)] == a for a, b in zip(*(e.dims for e in move), strict=True))
            if (key := (edge.source, edge.scope, move)) in seen and not slices:
                yield edge
            seen.add(key)


def signature(vertex: Vertex, native: Native, linear: bool) -> Hashable:
    """Equal for vertices that have the same choices."""
    op, values, scope = vertex.op, vertex.values, vertex.scope
    traits = vertex.role, vertex.skippable, vertex.on_host, vertex.constraint, native, linear
    ports = vertex.factors, vertex.reads, *vertex.given, *(value.type for value in values)
    common = traits, ports, scope.runs, scope.manual, scope.in_step, vertex.is_operation and op.name
    if not (vertex.is_operation and in_place.finders(op)):
        return common
    # A kernel may depend on anything about its operation, and about those that it reads past.
    skipped = (mlir.producer(value) for value in op.operands if len(vertex.own) < len(values))
    read = [tuple(mlir.attributes(each).values()) for each in (op, *filter(None, skipped))]
    regions = [inner.name for inner in mlir.walk(op)]
    used = [bool(mlir.users(value)) for value in op.results]
    return common, *read, *regions, *used, *map(_known, op.operands), *map(values.index, values)


def _known(value: Value) -> Hashable:
    is_index = mlir.dtype(value).kind in "iu" and math.prod(mlir.shape(value)) <= limits.RANK
    return tuple(mlir.indices(value) or ()) if is_index else mlir.uniform(value)


class Menu:
    """The choices of all vertices with the signature of `vertex`."""

    def __init__(self, vertex: Vertex, native: Native, linear: bool, planner: Planner) -> None:
        self.vertex, self._native, self._planner = vertex, native, planner
        self._local = functools.cache(self._on_tiles_or_by_xla)
        self._kernels = functools.cache(lambda sharding: list(self._with_kernels(sharding)))
        self._kernels_at = functools.cache(lambda p: self._kernels(*self._mains.shardings(p)))
        self._variations = functools.cache(self._placements)
        if (factors := vertex.factors) is None:
            return
        usable = (frozenset(range(len(factors.sizes))) - factors.bound) | native.factors
        if not vertex.scope.in_step:  # XLA permutes halos, which waits for all devices
            usable -= {factor for factor, reach in native.halos if reach}
        self._space = Space(factors, usable, planner.meshes, linear)
        self._finders = in_place.finders(vertex.op) if vertex.is_operation else []
        if self._finders and not vertex.on_host:
            main = max((vertex.reads, 0), key=lambda p: math.prod(mlir.shape(vertex.values[p])))
            shape, dims = mlir.shape(vertex.values[main]), factors.dims[vertex.own.index(main)]
            regroups = vertex.op.name in reshapes.LINKS
            along = [d for d, dim in enumerate(dims) if regroups or factors.bound & {*dim}]
            self._main, self._along = main, along
            every = frozenset(range(len(shape)))
            self._mains = Space(Factors.alike(shape, 1), every, planner.meshes)
        else:
            self._finders = []

    @functools.cached_property
    def first(self) -> Offer:
        """Those in which one of its values lies as Shardy has it, and the others to suit."""
        vertex = self.vertex
        if vertex.factors is None:
            return (Choice(tuple(vertex.given)),)
        given = [self._on_a_mesh(vertex.given[port]) for port in vertex.own]
        split = [pair for pair in enumerate(given) if not pair[1].replicated]
        starts = [*([pair] for pair in enumerate(given)), *([pair, *split] for pair in split)]
        found = [self._local(self._space.like(start)) for start in reversed(starts)]
        for sharding in dict.fromkeys(vertex.given if self._finders else ()):
            if len(sharding.dims) == len(vertex.given[self._main].dims):
                found += self._kernels(sharding)
        if vertex.skippable:
            found.append(Choice((None,) * len(vertex.values)))
        return tuple(dict.fromkeys(found))

    def around(self, current: Choice, axes: Mapping[str, Sequence[str]]) -> Offer:
        """Those, and all that differ from `current` only in the `axes` of its mesh."""
        vertex = self.vertex
        if vertex.factors is None:
            return self.first
        lying = [
            self._on_a_mesh(now or given)
            for now, given in zip(current.shardings, vertex.given, strict=True)
        ]
        own = list(enumerate(lying[port] for port in vertex.own))
        start = current.placement or self._space.like(own[::-1])
        names = tuple(name for name in axes[start.mesh] if name not in vertex.scope.manual)
        found = [
            *self.first,
            *map(self._local, self._variations(False, start.without(names), names)),
        ]
        if self._finders:
            start = self._mains.like([(0, lying[self._main]._replace(mesh=start.mesh))])
            for placement in self._variations(True, start.without(names), names):
                found += self._kernels_at(placement)
        return tuple(dict.fromkeys([*found, current]))

    def _placements(self, main: bool, start: Placement, names: Sequence[str]) -> list[Placement]:
        found = (self._mains if main else self._space).extended(start, names)
        if constraint := self.vertex.constraint:
            return [p for p in found if constraint.allows(self._space.shardings(p)[0])]
        if self.vertex.role != "end":
            return found
        # An argument or a result has even tiles, and whole axes.
        even = (p for p in found if self._space.is_even(p, self._space.usable))
        return [p for p in even if not any(a.size for a in self._space.shardings(p)[0].axes)]

    def _on_a_mesh(self, sharding: Sharding) -> Sharding:
        if not sharding.replicated:
            return sharding
        meshes = (each.mesh for each in self.vertex.given if not each.replicated)
        return sharding._replace(mesh=next(meshes, self._planner.main_mesh))

    def _on_tiles_or_by_xla(self, placement: Placement) -> Choice:
        vertex, space, native = self.vertex, self._space, self._native
        shardings, bound = space.shardings(placement), space.factors.bound
        if native.apart is not None and (haloed := placement.on(dict(native.halos))):
            as_given = all(map(self._planner.lie_alike, vertex.given, shardings))
            if placement.on(native.apart) or not as_given:
                return self._local(placement.without([axis.name for axis in haloed]))
        split = {factor for factor in bound if placement.axes[factor]}
        own_bytes, on_tiles = 0.0, not split
        if split and split <= native.summed and shardings[-1].dims:
            on_tiles = space.is_even(placement, split)  # or it would add up the padding
        if split and on_tiles:
            addends = space.written(placement.mesh, sorted(placement.on(split)))
            shardings[-1] = shardings[-1]._replace(addends=addends)
        elif split:
            own_bytes = self._xlas_traffic(placement, shardings)
        is_product = vertex.is_operation and vertex.op.name in PRODUCTS
        flops = 2 * space.steps(placement) if is_product else 0
        lying = self._by_port(vertex.own, shardings)
        return Choice(lying, own_bytes, placement.on(split), on_tiles, flops, placement=placement)

    def _by_port(self, ports: list[int], shardings: Sequence[Sharding]) -> Lying:
        found = dict(zip(ports, shardings, strict=True))
        return tuple(map(found.get, range(len(self.vertex.values))))

    def _xlas_traffic(self, placement: Placement, shardings: Sequence[Sharding]) -> float:
        native, values = self._native, mlir.values(self.vertex.op)
        tiles = list(map(self._planner.tile_bytes, values, shardings))
        made = sum(tiles[len(self.vertex.uses) :])
        combined, gathered = (parts(placement.on(f)) for f in (native.combined, native.gathered))
        traffic = made * (2 * (combined - 1) / combined + gathered - 1)
        for factor, reach in native.halos:
            if (n := parts(placement.axes[factor])) > 1:
                d = next(d for d, f in enumerate(self._space.factors.dims[0]) if factor in f)
                traffic += tiles[0] * reach / -(-mlir.shape(values[0])[d] // n)
        return traffic

    def _with_kernels(self, sharding: Sharding) -> Iterator[Choice]:
        among = tuple(axis for d in self._along for axis in sharding.dims[d])
        find = functools.partial(_strategies, self._finders, sharding, self._planner)
        for number, found in enumerate(find(self.vertex.op) if among else ()):
            lying = self._by_port(self.vertex.ports(found), found.shardings)
            kernel = functools.partial(lambda n, op: find(op)[n], number)
            yield Choice(lying, found.own_bytes, among, chunked=found.chunked, kernel=kernel)


def _strategies(finders: list[Finder], main: Sharding, planner: Planner, op: Op) -> list[Strategy]:
    try:
        return [each for find in finders for each in find(op, main, planner)]
    except InexpressibleError:
        return []
