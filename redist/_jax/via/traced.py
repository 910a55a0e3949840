"""`via` under a transformation: check what types show, and bind the primitive."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from redist._jax import agreement, arguments, leaves, outputs, shardings, traced
from redist._jax.via import eager, ends, primitive
from redist._jax.via.ends import ResultLeaf, Sources
from redist._jax.via.lowering import Assembly
from redist._via import rules
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import RedistError
from redist.typesys.via.arrays import Pieced


def redistribute(
    values: Sequence[Any], sources: Sources, wanted: Sequence[ResultLeaf], options: Options
) -> list[Any]:
    """`values`, with each result in its place after the sources."""
    if options.max_temp_bytes is not None and any(isinstance(w.made, Pieced) for w in wanted):
        wanted = list(map(_in_pieces, wanted))  # so that all share one budget
    plain, changed = ends.parted(sources, wanted)
    given = [values[w.made] if isinstance(w.made, int) else None for w in wanted]
    found = traced.redistribute([*values[: len(sources)], *given], plain, None, options)
    if not changed:
        return found

    requested = functools.partial(traced.requested, plan=None, options=options)
    results, read = ends.checked(sources, changed, requested)
    for j, each in results.items():
        if outputs.rearranging_bytes(*each):
            reason = RedistError("inside jit, via keeps no device layout; give it to out_shardings")
            raise arguments.AtLeaf(j, reason)
    operands = {i: (values[i], request.src) for (i, _), (_, request) in read.items()}
    unknown = any(request.unknown for _, request in read.values())
    targets = tuple(request.dst for _, request in results.values())
    made = tuple(made for made, _ in changed.values())
    assembly = Assembly((), targets, made, options, "src" if unknown else None)
    for j, y in zip(changed, primitive.bind_read(assembly, operands), strict=True):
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
    sources = [leaves.describe(x, Spec(), None)[1] for x in values]
    pairs = zip(assembly.results, targets, strict=True)
    wanted = [ResultLeaf(made, ends.leaf_for(made, dst)) for made, dst in pairs]
    call = eager.prepare(sources, wanted, assembly.options, assembly.adds)
    call.agree(agreement.involved(values, targets, None, paired=False), values)
    values += [None] * len(wanted)
    call.run(values, donate=False)
    return values[count:]


primitive.assemble_p.def_impl(_evaluate)
