"""Lowers and compiles whatever the user calls a jitted function, without running it."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import jax
import numpy as np


class Lowerable(NamedTuple):
    """A function that has a `lower`, and all of its arguments."""

    jitted: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowerable:
        """A framework's jitted method is a partial function of its module."""
        call = cls(fun, args, kwargs)
        while not hasattr(type(inner := call.jitted), "lower"):
            if inspect.ismethod(inner):
                call = cls(inner.__func__, (inner.__self__, *call.args), call.kwargs)
            elif all(hasattr(inner, name) for name in ("func", "args", "keywords")):
                call = cls(inner.func, (*inner.args, *call.args), inner.keywords | call.kwargs)
            else:
                return cls(jax.jit(fun), args, kwargs)
        return call._on_shapes() if type(inner).__module__.startswith("equinox.") else call

    def compile(self) -> Any:
        compiled = self.jitted.lower(*self.args, **self.kwargs).compile()
        return getattr(compiled, "compiled", compiled)  # as Flax and Equinox wrap it

    def _on_shapes(self) -> Lowerable:
        """Equinox takes a `ShapeDtypeStruct` for a static argument, but a tracer for an array."""
        leaves, tree = jax.tree.flatten((self.args, self.kwargs))
        if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
            return self
        arrays = jax.Array | np.ndarray | jax.ShapeDtypeStruct

        def around(traced: dict[int, Any]) -> list[Any]:
            filled = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(tree, filled)
            results = jax.tree.leaves(self.jitted(*args, **kwargs))
            return [result for result in results if isinstance(result, jax.Array)]

        given = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, arrays)}
        return Lowerable(jax.jit(around), (given,), {})
