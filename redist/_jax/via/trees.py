"""One call with `via`: `src` is a tree like `x`, and `dst` and `out` are trees like `via(x)`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import agreement, arguments, leaves, outputs, shardings, traced
from redist._jax.arguments import AtLeaf, Leaf
from redist._jax.jobs import Call
from redist._jax.via import eager, primitive, routes
from redist._jax.via.eager import Wanted
from redist._jax.via.lowering import Assembly
from redist._via import rules, tracing
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import Plan, RedistError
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
        self._via, self._made = via, None

    def describe(self, dst: Any, src: Any, out: Any, *, shapes: bool = False) -> None:
        given, count = self._given, len(self._given)
        sources, described = arguments.per_leaf("src", src, self._x, self._tree), []
        for i, (value, source) in enumerate(zip(given, sources, strict=True)):
            with arguments.at_leaf(i):
                is_array = isinstance(value, (*leaves.ARRAYS, jax.ShapeDtypeStruct))
                self.values[i], leaf = leaves.describe(
                    value, Spec() if is_array else None, source, shapes=shapes
                )
                described.append(leaf)
        self.sources = tuple(described)
        types = [
            value if leaf is None else (leaf.shape, outputs.dtype_of(leaf, value))
            for value, leaf in zip(given, described, strict=True)
        ]
        results, tree = tracing.trace(
            self._via,
            self._tree,
            [
                t if leaf is None else jax.ShapeDtypeStruct(*t)
                for t, leaf in zip(types, described, strict=True)
            ],
        )
        self._made = tree.unflatten(results := list(map(_Result, results)))
        self._results = tree
        targets = arguments.per_leaf("dst", dst, self._made, tree, of="via(x)")
        old = arguments.per_leaf("out", out, self._made, tree, spreads=False, of="via(x)")
        self.old = [] if out is None else [*[None] * count, *old]
        self.values += [None] * len(results)
        wanted = []
        for j, each in enumerate(zip(results, targets, old, strict=True), count):
            with arguments.at_leaf(j):
                wanted.append(self._wanted(each[0].made, *each[1:], shapes))
            if isinstance(i := wanted[-1].made, int):
                self._keys |= {j: given[i]} if given[i] is not self.values[i] else {}
                self.values[j] = None if wanted[-1].leaf else self.values[i]
        self.wanted = tuple(wanted)

    def _wanted(self, made: Pieced, dst: Any, out: Any, shapes: bool) -> Wanted:
        for name, model in (("dst", dst), ("out", out)):
            if getattr(model, "shape", made.shape) != made.shape and not isinstance(
                model, arguments.MESHES
            ):
                raise RedistError(f"{name} has shape {model.shape}, but via gives {made.shape}")
        i = made.unchanged
        if i is not None and (source := self.sources[i]) and source.shape == made.shape:
            cast = made.dtype if made.pieces[0].chain else None
            if cast is None or (dst is not None and getattr(dst, "dtype", cast) == cast):
                return Wanted(
                    i, leaves.describe(self._given[i], dst, source.src, out, cast, shapes=shapes)[1]
                )

        read = [self.sources[p.source] for p in made.pieces if isinstance(p.source, int)]
        if any(leaf and leaf.shape != leaf.aval.shape for leaf in read):
            raise RedistError(
                "via may rename PRNG keys, but not change them; pass jax.random.key_data of them"
            )
        if not isinstance(dst, (*arguments.PLACEMENTS, *outputs.MODELS)):
            if not isinstance(dst, arguments.MESHES):
                arguments.check_placement("dst", dst)
            raise RedistError(
                f"via makes it anew, so dst must say how it is to lie, but is {show(dst)}"
            )
        # A `PartitionSpec` may mean the mesh of a source.
        meshes = (_mesh(leaf) for leaf in (*read, *self.sources) if leaf)
        near = next((NamedSharding(mesh, Spec()) for mesh in meshes if mesh is not None), None)
        leaf = Leaf(
            ShapedArray(made.shape, made.dtype), made.shape, near, near is not None, dst, None
        )
        leaf = leaves.modelled(leaf, None, out)
        return Wanted(rules.cast(made, leaf.dtype or made.dtype), leaf)

    def prepared(self, plan: Plan | None, options: Options, donate: bool) -> Call:
        return eager.prepare(self.sources, self.wanted, options, donate)

    def traced(self, plan: Plan | None, options: Options) -> list[Any]:
        """Unchanged leaves and pieces share the budget equally."""
        count, plain = len(self.sources), eager.unchanged(self.sources, self.wanted)
        wanted = dict(enumerate(self.wanted, count))
        changed = {
            j: (made, leaf)
            for j, (made, leaf) in wanted.items()
            if leaf and isinstance(made, Pieced)
        }
        if options.max_temp_bytes is not None and changed and any(plain):
            options = replace(options, max_temp_bytes=options.max_temp_bytes // 2)
        values = self.values[:count] + [
            self.values[w.made] if isinstance(w.made, int) else None for w in self.wanted
        ]
        values = traced.redistribute(values, plain, None, options)
        if not changed:
            return values

        targets, requests = [], {}
        for j, (made, leaf) in changed.items():
            with arguments.at_leaf(j):
                targets.append(traced.requested(leaf, None, options).dst)
                routes.check("dst", targets[-1], options)
                if outputs.rearranging_bytes(leaf, traced.requested(leaf, None, options)):
                    raise RedistError(
                        "inside jit, via keeps no device layout; give it to jit's out_shardings"
                    )
            for i in {
                piece.source for piece in made.pieces if isinstance(piece.source, int)
            } - requests.keys():
                with arguments.at_leaf(i):
                    whole = self.sources[i]._replace(dst=NamedSharding(targets[-1].mesh, Spec()))  # type: ignore[union-attr]
                    requests[i] = traced.requested(whole, None, options)
                    routes.check("x", requests[i].src, options)
        assembly = Assembly(
            tuple(requests[i].src if i in requests else targets[0] for i in range(count)),
            tuple(targets),
            tuple(made for made, _ in changed.values()),
            options,
            "src" if any(request.unknown for request in requests.values()) else None,
        )
        for j, y in zip(changed, primitive.reading(assembly, values[:count], ()), strict=True):
            values[j] = y
        return values

    def result(self, values: list[Any]) -> Any:
        return self._results.unflatten(self._with_keys(values)[len(self._given) :])

    def partial(self) -> Any:
        gone = (isinstance(x, jax.Array) and x.is_deleted() for x in self.values)
        sources = [None if deleted else x for x, deleted in zip(self._given, gone, strict=False)]
        return self._tree.unflatten(sources), self.result(self.values)

    def named(self, error: RedistError) -> RedistError:
        if isinstance(error, AtLeaf) and error.place >= len(self._given):
            return arguments.named(
                AtLeaf(error.place - len(self._given), error), self._made, "via(x)"
            )
        return super().named(error)


class _Result:
    """A leaf of `via(x)`, which a `Pieced` would not be to JAX."""

    def __init__(self, made: Pieced) -> None:
        self.made = made


def _mesh(leaf: Leaf) -> shardings.AnyMesh | None:
    named = (leaf.sharding, leaf.src, leaf.aval.sharding)
    return next((s.mesh for s in named if isinstance(s, NamedSharding) and not s.mesh.empty), None)


def _evaluate(*operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    """The primitive with no `jit` around it: the arrays tell what their types left open."""
    count, options = len(assembly.sources), assembly.options
    own = [
        x.sharding.mesh for x in operands if isinstance(getattr(x, "sharding", None), NamedSharding)
    ]
    own = arguments.meshes_at_hand(None) + own
    targets: list[Any] = [
        shardings.on_mesh(t, arguments.with_devices(t.mesh, own)) for t in assembly.targets
    ]
    if assembly.unknown == "dst":
        targets = [
            x.sharding if getattr(x, "committed", False) else t
            for x, t in zip(operands[count:], targets, strict=True)
        ]
    values = list(operands[:count])
    if assembly.adds:  # only devices add up copies
        whole = NamedSharding(
            shardings.named(targets[0], len(assembly.results[0].shape)).mesh, Spec()
        )
        values = [x if getattr(x, "committed", False) else jax.device_put(x, whole) for x in values]
    sources = tuple(leaves.describe(x, Spec(), None)[1] for x in values)
    wanted = tuple(
        Wanted(made, Leaf(aval, aval.shape, None, False, dst, None))
        for made, aval, dst in zip(assembly.results, assembly.avals, targets, strict=True)
    )
    call = eager.prepare(sources, wanted, options, False, assembly.adds)
    call.agree(agreement.involved(values, targets, None, paired=False), values)
    call.run(values := values + [None] * len(wanted), donate=False)
    return values[count:]


primitive.assemble_p.def_impl(_evaluate)
