"""`via` under a transformation: check what types show, and bind the primitive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from redist._jax import agreement, arguments, leaves, outputs, shardings, traced
from redist._jax.arguments import Leaf
from redist._jax.request import Request
from redist._jax.via import eager, itinerary, primitive, routes
from redist._jax.via.itinerary import ResultLeaf, SourceLeaves
from redist._jax.via.lowering import Assembly
from redist._via import rules
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import RedistError
from redist.typesys.via.arrays import Pieced


def redistribute(
    values: Sequence[Any], sources: SourceLeaves, wanted: Sequence[ResultLeaf], options: Options
) -> list[Any]:
    """`values`, with each result in its place after the sources."""
    if options.max_temp_bytes is not None and any(isinstance(w.made, Pieced) for w in wanted):
        wanted = list(map(_in_pieces, wanted))  # so that all share one budget
    given = [values[w.made] if isinstance(w.made, int) else None for w in wanted]
    plain = itinerary.unchanged(sources, wanted)
    found = traced.redistribute([*values[: sources.size], *given], plain, None, options)

    results, targets, described = {}, [], dict(sources.leaves)
    requests: dict[int, Request] = {}
    for j, (made, leaf) in enumerate(wanted, sources.size):
        if isinstance(made, int) or leaf is None:
            continue
        with arguments.at_leaf(j):
            request = traced.requested(leaf, None, options)
            routes.check("dst", request.dst, options)
            if outputs.rearranging_bytes(leaf, request):
                raise RedistError(
                    "inside jit, via keeps no device layout; give it to out_shardings"
                )
        results[j], whole = made, NamedSharding(request.dst.mesh, Spec())
        targets.append(request.dst)
        for i in set(made.sources).difference(requests):
            with arguments.at_leaf(i):
                requests[i] = traced.requested(described[i]._replace(dst=whole), None, options)
                routes.check("x", requests[i].src, options)
    if results:
        operands = {i: (values[i], request.src) for i, request in requests.items()}
        unknown = any(request.unknown for request in requests.values())
        assembly = Assembly(
            (), tuple(targets), (*results.values(),), options, "src" if unknown else None
        )
        for j, y in zip(results, primitive.bind_read(assembly, operands), strict=True):
            found[j] = y
    return found


def _in_pieces(wanted: ResultLeaf) -> ResultLeaf:
    made, leaf = wanted
    if not isinstance(made, int) or leaf is None:
        return wanted
    whole = Pieced.whole(made, leaf.aval.shape, leaf.aval.dtype)
    return ResultLeaf(whole if leaf.dtype is None else rules.cast(whole, leaf.dtype), leaf)


def _evaluate(*operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    """The primitive with no `jit` around it: the arrays tell what their types left open."""
    count = len(assembly.sources)
    own = [
        getattr(x, "sharding", None) if getattr(x, "committed", False) else None for x in operands
    ]
    meshes = arguments.meshes_at_hand(None, *own)
    targets = [
        shardings.on_mesh(t, arguments.with_devices(t.mesh, meshes)) for t in assembly.targets
    ]
    values = list(operands[:count])
    if assembly.adds:  # which only devices do
        whole = NamedSharding(targets[0].mesh, Spec())
        values = [
            x if lies else jax.device_put(x, whole) for x, lies in zip(values, own, strict=False)
        ]
    if assembly.unknown == "dst":
        targets = [lies or typed for lies, typed in zip(own[count:], targets, strict=True)]
    described = (leaves.describe(x, Spec(), None)[1] for x in values)
    sources = SourceLeaves(count, tuple((i, leaf) for i, leaf in enumerate(described) if leaf))
    wanted = tuple(
        ResultLeaf(made, Leaf(aval, aval.shape, None, False, dst, None))
        for made, aval, dst in zip(assembly.results, assembly.avals, targets, strict=True)
    )
    call = eager.prepare(sources, wanted, assembly.options, assembly.adds)
    call.agree(agreement.involved(values, targets, None, paired=False), values)
    values += [None] * len(wanted)
    call.run(values, donate=False)
    return values[count:]


primitive.assemble_p.def_impl(_evaluate)
