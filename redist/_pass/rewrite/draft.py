"""A program under the pass: its search, and the module that the search's choices make."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from redist._pass.linking import Linker
from redist._pass.options import PassOptions
from redist._pass.planner import Planner, ReshardSpec, Synthesize
from redist._pass.rewrite import assignment, clamping, pipeline, stencils
from redist._pass.rewrite.local_ops import is_mistrusted
from redist._pass.rewrite.remarks import Remarks
from redist._pass.search.choices import ends
from redist._pass.search.graph import Graph
from redist._pass.search.prices import Prices
from redist._pass.search.search import Agree, Search
from redist._pass.search.vertices import Vertex
from redist._xla import mlir
from redist._xla.mlir import Module
from redist._xla.sdy import Sharding, from_xla, hold_results, result_shardings, sharding_of
from redist.backends.jax import compat
from redist.synthesis.topology import Machine
from redist.typesys import Mesh


class Target(NamedTuple):
    """What the pass knows of where a program will run."""

    platform: str
    synthesize: Synthesize
    machine: Callable[[Mesh], Machine]
    agree: Agree
    callbacks: compat.Callbacks | None = None


class Draft:
    """Use it only while `working_on` the original. A reshard with no line gets `definition`."""

    def __init__(
        self, original: Module, options: PassOptions, target: Target, definition: str
    ) -> None:
        self.options, self.target, self.definition = options, target, definition
        self._module = module = mlir.copy_module(original)
        self.plain = clamping.propagate(module, original)  # XLA's version
        self.planner = Planner(module, target.synthesize, options.planner.max_temp_bytes)
        self._dropped = pipeline.prepare(module, self.planner, options.constraints == "hint")
        self.graph = Graph(self._module, self.planner)
        self.has_stencils = bool(stencils.find(self._module, self.planner))
        self._untold = self.has_stencils or bool(self._dropped)  # moves that the graph lacks
        self.remarks: Remarks | None = None  # on the last rewrite

    @functools.cached_property
    def moves(self) -> bool:
        """Whether Shardy's layouts move any array, other than as the user's own collectives do."""
        for vertex in self._split():
            factors, given = vertex.factors, [vertex.given[port] for port in vertex.own]
            if vertex.clashes or (factors and factors.split(given, factors.reduced)):
                return True
        pairs = ([vertex.given[place] for vertex, place in edge[:2]] for edge in self.graph.edges)
        return self._untold or not all(old.same_as(new) for old, new in pairs)

    @property
    def is_suspect(self) -> bool:
        """Whether XLA may move one all the same."""
        return any(vertex.is_operation and is_mistrusted(vertex.op) for vertex in self._split())

    def _split(self) -> Iterator[Vertex]:
        return (v for v in self.graph.vertices if not all(each.replicated for each in v.given))

    @property
    def shardings(self) -> list[Sharding]:
        """All that XLA's version has."""
        return [*self._dropped, *(each for vertex in self.graph.vertices for each in vertex.given)]

    @property
    def ends_bytes(self) -> int:
        """What a device holds of the arguments, and of the results that reuse none of them."""
        main, tile = mlir.main(self._module), self.planner.tile_bytes
        arguments = list(mlir.body(main).arguments)
        kept = [value for value in arguments if not mlir.is_donated(value)]
        given, left = (sum(tile(v, sharding_of(v)) for v in vs) for vs in (arguments, kept))
        results = zip(mlir.returned(main), result_shardings(main), strict=True)
        return max(given, left + sum(tile(*each) for each in results))

    def begin(self) -> Search:
        """The search, at Shardy's layouts."""
        return Search(self.graph, Prices(self.graph, self.target.machine), self.target.agree)

    def with_halos(self) -> Draft:
        """Another draft, whose padded arrays are halos. Its search does not count ghost cells."""
        other = copy.copy(self)
        other._module = module = mlir.copy_module(self._module)
        stencils.localize(module, Linker(module, self.planner, self.target.platform))
        other.graph, other.has_stencils = Graph(module, self.planner), False
        return other

    def hold_results(self, xlas: Sequence[Any]) -> bool:
        """Have the results lie as these `OpSharding`s say. False if they do already."""
        main, meshes = mlir.main(self._module), self.planner.meshes
        old, new = result_shardings(main), []
        if len(xlas) != len(old):
            return False
        for own, given in zip(old, xlas, strict=True):
            found = (from_xla(given, len(own.dims), *mesh) for mesh in meshes.items())
            theirs = next(filter(None, found), own) if self.planner.can_move(own) else own
            new.append(own if self.planner.lie_alike(own, theirs) else theirs)
        if old == new:
            return False
        hold_results(main, new, self.planner.main_mesh)
        self.graph = Graph(self._module, self.planner)
        return True

    def beats_xla(self, search: Search) -> bool:
        """Whether the choices hold a kernel, or a reshard for which XLA is known to gather."""
        chosen = search.chosen
        for vertex, choice in zip(self.graph.vertices, chosen, strict=True):
            if choice.kernel or (not choice.among and assignment.needs_tiles(vertex, choice)):
                return True
        moves = ((edge.source.value, ends(edge, chosen)) for edge in self.graph.edges)
        specs = (ReshardSpec.between(value, *move) for value, move in moves if move)
        return self._untold or not all(spec.is_plain for spec in specs)

    def rewritten(self, search: Search, thorough: bool, frugal: bool) -> Module:
        graph = Graph(mlir.copy_module(self._module), self.planner)
        remarks = Remarks(self.planner, self.target.platform, self.definition)
        pipeline.rewrite(graph, search.chosen, remarks, self.target.callbacks, thorough, frugal)
        self.remarks = remarks
        return graph.module
