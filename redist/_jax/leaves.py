"""The trees of one call, taken apart into leaves and put together again."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from redist._jax import arguments, eager, halos, outputs, traced
from redist._jax.arguments import Leaf
from redist._jax.jobs import Call
from redist.backends.jax import compat
from redist.synthesis import Options
from redist.typesys import Plan, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import show


class Trees:
    """`values` holds the data of each leaf, and an eager call puts its result in its place."""

    PARTIAL = (
        "a tree like x, with the result of each leaf that was moved, and the source of every other."
    )

    def __init__(self, x: Any) -> None:
        self._tree: Any
        self._x, (self._given, self._tree) = x, jax.tree.flatten(x)
        self.values, self.old = list(self._given), list[Any]()
        self._keys: dict[int, jax.Array] = {}

    def describe(self, dst: Any, src: Any, out: Any, *, shapes: bool = False) -> None:
        """With `shapes`, a `ShapeDtypeStruct` may stand for an array."""
        x, tree, described = self._x, self._tree, []
        targets = arguments.per_leaf("dst", dst, x, tree)
        sources = arguments.per_leaf("src", src, x, tree)
        if out is not None:
            self.old = arguments.per_leaf("out", out, x, tree, spreads=False)
        for i, value in enumerate(self._given):
            try:
                given = value, targets[i], sources[i], self.old[i] if self.old else None
                self.values[i], leaf = describe(*given, shapes=shapes, ghosts=not shapes)
            except RedistError as error:
                raise arguments.AtLeaf(i, error) from None
            described.append(leaf)
            if value is not self.values[i]:
                self._keys[i] = value
        self.leaves = tuple(described)

    def prepared(self, plan: Plan | None, options: Options, donate: bool) -> Call:
        return eager.prepare(self.leaves, plan, options, donate)

    def traced(self, plan: Plan | None, options: Options) -> list[Any]:
        return traced.redistribute(self.values, self.leaves, plan, options)

    def result(self, values: list[Any]) -> Any:
        return self._tree.unflatten(self._with_keys(values))

    def partial(self) -> Any:
        return self.result(self.values)

    def named(self, error: RedistError) -> RedistError:
        return arguments.named(error, self._x)

    def _with_keys(self, values: list[Any]) -> list[Any]:
        values = list(values)
        for i, key in self._keys.items():
            if values[i] is not None:
                values[i] = jax.random.wrap_key_data(values[i], impl=jax.random.key_impl(key))
        return values


def describe(
    value: Any,
    dst: Any,
    src: Any,
    out: Any = None,
    dtype: DType | None = None,
    *,
    shapes: bool = False,
    ghosts: bool = False,
) -> tuple[Any, Leaf | None]:
    """The data to move, which for PRNG keys is not the value itself, and its description.

    With `ghosts`, either end may be a halo.
    """
    if dst is None:
        return value, None
    ends = dst, src
    if ghosts:
        dst, src = halos.inner("dst", dst), halos.inner("src", src)
    if isinstance(dst, arguments.MESHES):
        arguments.check_placement("src", src)
        dst = arguments.keeping_spec(value, src, dst)
    if not isinstance(dst, outputs.MODELS):
        arguments.check_placement("dst", dst)
    arguments.check_placement("src", src)
    data, leaf = _described(value, dst, src, shapes)
    leaf = leaf and halos.around(leaf, *ends)
    return data, leaf and modelled(
        leaf if dtype is None else leaf._replace(dtype=dtype), value, out
    )


def modelled(leaf: Leaf, value: Any, out: Any) -> Leaf:
    """With what a `dst` that is an array, and any `out`, ask of the result."""
    if not isinstance(leaf.dst, arguments.PLACEMENTS):
        leaf = outputs.like(leaf, value, leaf.dst)
    return leaf if out is None else outputs.into(leaf, value, out)


def _described(value: Any, dst: Any, src: Any, shapes: bool) -> tuple[Any, Leaf | None]:
    if shapes and isinstance(value, jax.ShapeDtypeStruct):
        if isinstance(value.sharding, jax.sharding.NamedSharding):
            arguments.check_array("x", value.sharding, value.shape)
        with compat.no_context():
            plain = jax.eval_shape(compat.data, value.update(sharding=None))
        placed = value.sharding is not None
        return value, Leaf(jax.typeof(plain), value.shape, value.sharding, placed, dst, src)
    if isinstance(value, jax.Array):
        if not isinstance(value, Tracer) and value.is_deleted():
            raise RedistError(
                f"x, of type {jax.typeof(value)}, has been deleted; if it was donated, pass what "
                "that call returned"
            )
        data = compat.data(value)
        if isinstance(value, Tracer):
            return data, Leaf(jax.typeof(data), value.shape, None, False, dst, src)
        return data, Leaf(jax.typeof(data), value.shape, value.sharding, value.committed, dst, src)
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        raise RedistError(f"x must be an array, got {show(value)}; a dst of None leaves it alone")
    try:
        aval = jax.typeof(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise RedistError(f"JAX cannot hold x = {show(value)}: {error}") from None
    if aval.dtype == jax.dtypes.float0:  # the gradient of an integer, which has no data
        return value, None
    return value, Leaf(aval, aval.shape, None, False, dst, src)
