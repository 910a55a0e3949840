"""`redist.plan` with `via`."""

from __future__ import annotations

import functools
from typing import Any

import jax

from redist._via import tracing
from redist.synthesis import Options, synthesize
from redist.synthesis.plan import ViaPlan
from redist.typesys import dtypes
from redist.typesys.via import moves
from redist.typesys.via.moves import Typed
from redist.typesys.via.plan import Part


def plan(src: Any, dst: Any, dtype: Any, via: Any, options: Options) -> ViaPlan:
    layouts, tree = jax.tree.flatten(src)
    types = jax.tree.leaves(jax.tree.broadcast(dtype, src))
    sources = tuple(map(Typed, layouts, map(dtypes.as_dtype, types)))
    with jax.enable_x64():
        shapes = [jax.ShapeDtypeStruct(each.layout.shape, each.dtype) for each in sources]
    traced = tracing.trace(via, tree, shapes, x64=True)
    targets = traced.tree.flatten_up_to(dst)
    results = tuple(Typed(t, made.dtype) for t, made in zip(targets, traced.results, strict=True))
    planner = functools.partial(synthesize, options=options)
    parts = []
    for number, (made, result) in enumerate(zip(traced.results, results, strict=True)):
        for piece in made.pieces:
            leaf = piece.source
            source = sources[leaf] if isinstance(leaf, int) else moves.constant(result)
            parts += [Part(number, *each) for each in moves.of(piece, source, result, planner)]
    trees = [each.unflatten(range(each.num_leaves)) for each in (tree, traced.tree)]
    return ViaPlan(sources, results, tuple(parts), (trees[0], trees[1]))
