"""Traces `via`, and follows the pieces of its arguments through the jaxpr."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

from redist._via import rules
from redist._xla.frames import Frame, is_users, users_frame
from redist.backends.jax import compat
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, nearest, show
from redist.typesys.layout import Shape
from redist.typesys.via.arrays import Pieced

ARRAYS = (jax.Array, np.ndarray, np.generic, int, float, complex)
_CALLS = ("jit", "closed_call", "checkpoint", "remat2")

# What cannot be followed is refused only if a result depends on it.
Value = Pieced | RedistError


class Traced(NamedTuple):
    """The results of `via`. A piece's source is a leaf's place in the flattened argument.

    `others` has the leaves that are no arrays, by their places, where `results` have no elements.
    """

    results: tuple[Pieced, ...]
    tree: Any
    others: dict[int, Any]


@functools.cache
def has_dtype(dtype: DType) -> bool:
    try:
        jax.typeof(np.zeros((), dtype))
    except TypeError:
        return False
    return True


def trace(via: Any, tree: Any, leaves: Sequence[Any]) -> Traced:
    """`via` on a `tree` of `ShapeDtypeStruct`s, and of other values, which it gets as they are.

    A function may read variables that have changed, so it is traced every time. A jitted one has
    promised not to.
    """
    if not callable(via):
        raise RedistError(f"via must be a function from x to the result, got {show(via)}")
    arrays = all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    traced = _trace if arrays and isinstance(via, jax.stages.Wrapped) else _trace.__wrapped__
    return traced(via, tree, tuple(leaves), jax.config.values["jax_enable_x64"])


def converted(
    via: Any, numbers: Any, types: Sequence[tuple[Shape, DType]], *, x64: bool
) -> tuple[Any, list[Pieced]]:
    """The results of `via`, and a tree of their numbers, from such a tree of the sources.

    Without `x64`, 64-bit types are on only if a result is made from one, as they change promotion.
    """
    order, tree = flattened(numbers)
    for wide in (x64 or bool(jax.config.values["jax_enable_x64"]), True):
        with jax.enable_x64(wide):
            shapes = [
                jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
                if has_dtype(dtype)
                else f"an array of {dtype}, which JAX lacks"
                for shape, dtype in map(types.__getitem__, order)
            ]
            traced = trace(via, tree, shapes)
            read = {types[order[i]][1] for result in traced.results for i in result.sources}
            if all(jax.dtypes.canonicalize_dtype(dtype) == dtype for dtype in read):
                break
    for other in traced.others.values():
        raise RedistError(f"via must give arrays, but gives {show(other)}; drop that leaf")
    places = dict(enumerate(order))
    results = [result.renumbered(places) for result in traced.results]
    return traced.tree.unflatten(range(len(results))), results


def flattened(sources: Any) -> tuple[list[Any], Any]:
    try:
        leaves, tree = jax.tree.flatten(sources)
    except (TypeError, ValueError) as error:
        raise RedistError(
            f"JAX cannot take the tree of sources apart, so via cannot be traced on it: {error}"
        ) from None
    for leaf in leaves:
        if isinstance(leaf, Mapping | list | tuple):
            raise RedistError(
                f"the tree of sources has a {type(leaf).__name__}, which JAX takes for a leaf, so "
                "via cannot be traced on it; pass plain dicts, lists and tuples"
            )
    return leaves, tree


@functools.lru_cache(maxsize=32)
def _trace(via: Callable[[Any], Any], tree: Any, leaves: tuple[Any, ...], x64: bool) -> Traced:
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    others, trees = dict[int, Any](), []

    def flat(given: dict[int, Any]) -> list[Any]:
        made = via(tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)]))
        trees.append(jax.tree.structure(made))
        found = jax.tree.leaves(made)
        others.update((j, y) for j, y in enumerate(found) if not isinstance(y, ARRAYS))
        return [np.zeros(0) if j in others else y for j, y in enumerate(found)]

    with compat.no_context(), jax.enable_x64(x64):
        try:
            jaxpr = jax.make_jaxpr(flat)(arrays)
        except RedistError:
            raise
        except Exception as error:
            paths, _ = jax.tree.flatten_with_path(tree.unflatten(range(len(leaves))))
            keys = (getattr(key, "key", None) for path, _ in paths for key in path)
            hint = nearest(error.args[0], keys) if type(error) is KeyError and error.args else ""
            raise RedistError(
                f"via failed on arrays of the shapes of x, with {type(error).__name__}: {error}"
                + hint
            ) from error
        sources = [Pieced.whole(i, leaf.shape, leaf.dtype) for i, leaf in arrays.items()]
        results = _follow(jaxpr, sources, ())
    for result in results:
        if isinstance(result, RedistError):
            raise result
    return Traced(tuple(r for r in results if isinstance(r, Pieced)), trees[0], others)


def _follow(closed: Any, operands: Sequence[Value], calls: tuple[Any, ...]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = map(_constant, getattr(closed, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def value(var: Any) -> Value:
        dtype = var.aval.dtype
        return _constant(np.asarray(var.val, dtype)) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        given = list(map(value, eqn.invars))
        if eqn.primitive.name in _CALLS:
            made = _follow(_called(eqn), given, (*calls, eqn))
        else:
            made = _made(eqn, given, calls)
        values.update(zip(eqn.outvars, made, strict=True))
    return list(map(value, jaxpr.outvars))


def _made(eqn: Any, given: Sequence[Value], calls: tuple[Any, ...]) -> list[Value]:
    refused = [each for each in given if isinstance(each, RedistError)]
    if refused and not isinstance(refused[0], _Varying):
        return [*refused[:1] * len(eqn.outvars)]
    try:
        if refused:
            raise refused[0]
        return [*rules.apply(eqn, [each for each in given if isinstance(each, Pieced)])]
    except RedistError as error:
        return [RedistError(f"{_place([*calls, eqn])}: {error}")] * len(eqn.outvars)


def _place(eqns: Sequence[Any]) -> str:
    """The operation at the end of these calls, and its line in the innermost of the user's own."""
    while eqns[1:] and is_users(Frame(_body(eqns[0]).debug_info.func_filename or "", 0)):
        eqns = eqns[1:]
    stack = [Frame(f.file_name, f.line_num) for f in eqns[0].source_info.traceback.frames]
    names = dict.fromkeys([eqns[-1].primitive.name, *(e.params.get("name") for e in eqns[:-1][:1])])
    return f"via cannot run {' in '.join(filter(None, names))}, at {users_frame(stack)}"


def _called(eqn: Any) -> Any:
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def _body(eqn: Any) -> Any:
    return getattr(_called(eqn), "jaxpr", _called(eqn))


class _Varying(RedistError):
    """A value that `via` closes over. The refusal names the operation that uses it."""


def _constant(value: Any) -> Value:
    if isinstance(value, Tracer) or not isinstance(value.dtype, np.dtype):
        return _Varying(
            "via closes over a traced value, and a move takes only constants; apply it to x or to "
            "the result"
        )
    array = np.asarray(value)
    bits = array.view((np.void, array.itemsize))
    if array.size and (bits != bits.flat[0]).any():
        return _Varying(
            f"via closes over an array of shape {array.shape} whose elements differ, and a move "
            "takes only single numbers; make it a leaf of x, or apply it to the result"
        )
    return Pieced.whole(array.flat[:1].tobytes(), array.shape, array.dtype)
