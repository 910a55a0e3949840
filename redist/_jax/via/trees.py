"""One call with `via`: `src` is a tree like `x`, and `dst` and `out` are trees like `via(x)`."""

from __future__ import annotations

from typing import Any

import jax
from jax.sharding import NamedSharding

from redist._jax import arguments, leaves, outputs
from redist._jax.arguments import AtLeaf, Leaf
from redist._jax.jobs import Call
from redist._jax.via import eager, ends, traced
from redist._jax.via.ends import ResultLeaf
from redist._via import rules, tracing
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError
from redist.typesys.errors import show
from redist.typesys.via.arrays import Pieced


class ViaTrees(leaves.Trees):
    """Its `values` are the sources, and after them a place for each result."""

    PARTIAL = (
        "a pair of trees: one like x, with None for each source that is deleted, and one like "
        "via(x), with None for each result that is not finished."
    )

    def __init__(self, x: Any, via: Any) -> None:
        super().__init__(x)
        self._via, self._count = via, len(self._given)

    def describe(self, dst: Any, src: Any, out: Any, *, shapes: bool = False) -> None:
        self.sources, types = self._sources(src, shapes)
        results, self._results, self._others = tracing.trace(self._via, self._tree, types)
        self._made = self._results.unflatten(range(len(results)))
        like = self._made, self._results
        targets = arguments.per_leaf("dst", dst, *like, of="via(x)")
        old = arguments.per_leaf("out", out, *like, spreads=False, of="via(x)")
        self.old = [] if out is None else [None] * self._count + old
        self.wanted = list[ResultLeaf]()
        for j, each in enumerate(zip(results, targets, old, strict=True), self._count):
            with arguments.at_leaf(j):
                stays = j - self._count in self._others
                i, leaf = ResultLeaf(each[0], None) if stays else self._wanted(*each, shapes)
            self.wanted.append(ResultLeaf(i, leaf))
            self.values.append(self.values[i] if isinstance(i, int) and not leaf else None)
            if isinstance(i, int) and self._given[i] is not self.values[i]:
                self._keys[j] = self._given[i]

    def _sources(self, src: Any, shapes: bool) -> tuple[list[Any], list[Any]]:
        """The description of each array of `x`, and what `via` is to get for each leaf."""
        sources, types = list[Leaf | None]([None] * self._count), list(self._given)
        for i, source in enumerate(arguments.per_leaf("src", src, self._x, self._tree)):
            if isinstance(x := self._given[i], (*tracing.ARRAYS, jax.ShapeDtypeStruct)):
                with arguments.at_leaf(i):
                    self.values[i], sources[i] = leaves.describe(x, Spec(), source, shapes=shapes)
            if leaf := sources[i]:
                dtype = outputs.dtype_of(leaf, x)
                types[i] = jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=leaf.aval.weak_type)
        return sources, types

    def _wanted(self, made: Pieced, dst: Any, out: Any, shapes: bool) -> ResultLeaf:
        for name, model in (("dst", dst), ("out", out)):
            shaped = isinstance(model, jax.Array | jax.ShapeDtypeStruct | Layout)
            if shaped and model.shape != made.shape:
                raise RedistError(f"{name} has shape {model.shape}, but via gives {made.shape}")
        if (i := made.unchanged) is not None and self.sources[i].shape == made.shape:
            cast = made.dtype if made.pieces[0].chain else None
            if cast is None or (dst is not None and getattr(dst, "dtype", cast) == cast):
                x, src = self._given[i], self.sources[i].src
                return ResultLeaf(i, leaves.describe(x, dst, src, out, cast, shapes=shapes)[1])

        read = [self.sources[i] for i in made.sources]
        if any(leaf.shape != leaf.aval.shape for leaf in read):
            raise RedistError("via may rename PRNG keys, but to change them, pass their key_data")
        for dtype in (leaf.aval.dtype for leaf in read):
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise RedistError(f"via reads an array of {dtype}; set jax_enable_x64")
        if dst is None or isinstance(dst, arguments.MESHES):
            raise RedistError(f"via changes it, so dst must say how it lies, but is {show(dst)}")
        if not isinstance(dst, outputs.MODELS):
            arguments.check_placement("dst", dst)
        # A `PartitionSpec` may mean the mesh of a source, so the result starts out on that.
        near = next(filter(None, map(_whole, [*read, *filter(None, self.sources)])), None)
        leaf = leaves.modelled(ends.leaf_for(made, dst, near), None, out)
        return ResultLeaf(made if leaf.dtype is None else rules.cast(made, leaf.dtype), leaf)

    def prepared(self, plan: Plan | None, options: Options, donate: bool) -> Call:
        return eager.prepare(self.sources, self.wanted, options)

    def traced(self, plan: Plan | None, options: Options) -> list[Any]:
        return traced.redistribute(self.values, self.sources, self.wanted, options)

    def result(self, values: list[Any]) -> Any:
        made = enumerate(self._with_keys(values)[self._count :])
        return self._results.unflatten([self._others.get(j, y) for j, y in made])

    def partial(self) -> Any:
        gone = (isinstance(x, jax.Array) and x.is_deleted() for x in self.values)
        sources = [None if deleted else x for x, deleted in zip(self._given, gone, strict=False)]
        return self._tree.unflatten(sources), self.result(self.values)

    def named(self, error: RedistError) -> RedistError:
        if isinstance(error, AtLeaf) and error.place >= self._count:
            return arguments.named(AtLeaf(error.place - self._count, error), self._made, "via(x)")
        return super().named(error)


def _whole(leaf: Leaf) -> NamedSharding | None:
    """Replicated on the mesh of `leaf`, if it shows one."""
    named = (
        s for s in (leaf.sharding, leaf.src, leaf.aval.sharding) if isinstance(s, NamedSharding)
    )
    return next((NamedSharding(s.mesh, Spec()) for s in named if not s.mesh.empty), None)
