"""One call of `redistribute`: take it apart into leaves, and hand them on."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from redist._jax import agreement, arguments, eager, outputs, traced
from redist._jax.arguments import Leaf
from redist.backends.jax import compat
from redist.synthesis.options import checked_options
from redist.typesys import Plan, RedistError
from redist.typesys.errors import not_for_jax, show
from redist.typesys.steps import regular

_PARTIAL = (
    "redistribute stopped midway. The attribute `partial` of this exception is a tree like x, with "
    "the result of each leaf that was moved, and the source of every other."
)


def redistribute(
    x: Any, dst: Any, src: Any, out: Any, plan: Plan | None, donate: bool, given: dict[str, Any]
) -> Any:
    tree: Any
    leaves, tree = jax.tree.flatten(x)
    is_eager = compat.is_eager()
    processes = agreement.involved(x, dst, src, plan) if is_eager else []
    try:
        if plan is not None and not isinstance(plan, Plan):
            raise RedistError(f"plan must be a redist.Plan, as from redist.plan, got {show(plan)}")
        options = checked_options(plan, donate, given)
        if plan is not None and not regular(plan.steps):
            raise not_for_jax(f"plan = {show(plan)}")
        targets = arguments.per_leaf("dst", dst, x, tree)
        sources = arguments.per_leaf("src", src, x, tree)
        old = [] if out is None else arguments.per_leaf("out", out, x, tree, spreads=False)
        values, described = describe_all(leaves, targets, sources, old)
        keys = [i for i, leaf in enumerate(leaves) if leaf is not values[i]]

        def rebuilt(data: list[Any]) -> Any:
            data = list(data)
            for i in keys:
                data[i] = jax.random.wrap_key_data(data[i], impl=jax.random.key_impl(leaves[i]))
            return tree.unflatten(data)

        if not is_eager:
            return rebuilt(traced.redistribute(values, described, plan, options))
        call = eager.prepare(described, plan, options, donate)
    except RedistError as error:
        refusal = arguments.named(error, x)
        agreement.withdraw(processes, refusal)
        raise refusal from refusal.__cause__
    except BaseException as error:
        agreement.withdraw(processes, error)
        raise

    try:
        call.agree(processes, values)
    except RedistError as error:
        raise arguments.named(error, x) from None
    try:
        call.run(values, donate, old)
        return rebuilt(values)
    except BaseException as error:
        if not (donate or old):
            raise
        raise _with_partial(error, rebuilt(values)) from error.__cause__


def _with_partial(error: BaseException, partial: Any) -> BaseException:
    if isinstance(error, MemoryError):
        error = MemoryError(str(error))  # NumPy's own kind shows no message but its own
    if len(error.args) <= 1 and all(isinstance(message, str) for message in error.args):
        error.args = ("\n".join([*filter(None, error.args), _PARTIAL]),)
    else:
        error.add_note(_PARTIAL)
    vars(error).update(partial=partial)
    return error


def describe_all(
    leaves: list[Any], targets: list[Any], sources: list[Any], old: list[Any], shapes: bool = False
) -> tuple[list[Any], tuple[Leaf | None, ...]]:
    """With `shapes`, a `ShapeDtypeStruct` may stand for an array."""
    values, described = list(leaves), []
    for i, (value, target, source) in enumerate(zip(leaves, targets, sources, strict=True)):
        try:
            if isinstance(target, arguments.MESHES):
                arguments.check_placement("src", source)
                target = arguments.keeping_spec(value, source, target)
            values[i], leaf = _describe(value, target, source, shapes)
            if leaf and not isinstance(target, arguments.PLACEMENTS):
                leaf = outputs.like(leaf, value, target)
            if leaf and old and old[i] is not None:
                leaf = outputs.into(leaf, value, old[i])
        except RedistError as error:
            raise arguments.AtLeaf(i, error) from None
        described.append(leaf)
    return values, tuple(described)


def _describe(value: Any, dst: Any, src: Any, shapes: bool) -> tuple[Any, Leaf | None]:
    """The data to move, which for PRNG keys is not the value itself, and its description."""
    if dst is None:
        return value, None
    if not isinstance(dst, outputs.MODELS):
        arguments.check_placement("dst", dst)
    arguments.check_placement("src", src)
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
