"""Has Shardy give each value its sharding, and at the end hides from XLA what the pass has added.

The shardings must be those that XLA would give, but XLA shows Shardy a simpler program than JAX
wrote: one without calls, and without CHLO, the dialect of such operations as `square`, `erf` and
`top_k`. Shardy carries no sharding past an operation that it does not know, so all that follows one
would be computed on every device.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo, sdy

from redist._xla import locations, mlir
from redist._xla.mlir import Module, Op, Value
from redist._xla.sdy import (
    ALL_REDUCE,
    ANNOTATION,
    CONSTRAINT,
    RESHARD,
    RULE,
    WRITTEN,
    Constraint,
    has_builtin_rule,
    has_own_devices,
    sharding_of,
)


def propagate(module: Module) -> None:
    inline_calls(module)
    for op in filter(mlir.is_chlo, mlir.walk(module)):
        if (rule := _rule(op)) is not None:
            op.attributes[RULE] = rule
    written = _marked_constraints(module)
    mlir.run_passes(module, "symbol-dce,sdy-propagation-pipeline")
    apart = {mlir.symbol(op) for op in mlir.meshes(module) if has_own_devices(op)}
    for op in mlir.walk(module):
        if op.name == RESHARD:
            # Shardy adds some of its own, such as gathers around a concatenation.
            mark = op.location.name_str if isinstance(op.location, ir.NameLoc) else None
            if (constraint := written.pop(mark, None)) is not None:
                op.location = op.location.child_loc
                if any(Constraint.read(constraint).open):
                    op.attributes[WRITTEN] = constraint
            if _says_nothing(op, apart, constraint is not None):
                mlir.replace(op, op.operands)
        elif op.name == ALL_REDUCE:
            mlir.replace(op, op.operands)


def without_calls(original: Module) -> Module:
    """A copy, in which each operation has its whole stack."""
    with original.context, ir.Location.unknown():
        inline_calls(module := mlir.copy_module(original))
        mlir.run_passes(module, "symbol-dce")
    return module


def _marked_constraints(module: Module) -> dict[str | None, Any]:
    """Shardy makes a closed reshard of each one, and keeps nothing but its location."""
    written: dict[str | None, Any] = {}
    for op in mlir.walk(module):
        if op.name in (CONSTRAINT, RESHARD):
            written[mark := f"written {len(written)}"] = op.attributes["sharding"]
            op.location = ir.Location.name(mark, op.location)
    return written


def _says_nothing(reshard: Op, apart: set[str], is_written: bool) -> bool:
    """In a `shard_map` JAX constrains even scalars, which would hide counters and comparators."""
    ends = list(map(sharding_of, mlir.values(reshard)))
    if any(end.unreduced or end.mesh in apart for end in ends):
        return False
    return not (is_written and ends[0].dims)


def _rule(op: Op) -> Any:
    """Which dimensions of a CHLO operation are split alike, or None if that is not known.

    Expanding the operation instead would change its rounding, and lose XLA's own kernel.
    """
    sizes = list(mlir.shape(op.operands[0]))
    given = list(range(len(sizes)))
    dims = [given] * len(mlir.values(op))
    whole: list[int] = []
    along: list[int] = []
    if op.name == "chlo.top_k":
        dims[1:], whole = [[*given[:-1], len(sizes)]] * 2, [given[-1], len(sizes)]
        sizes.append(mlir.shape(op.results[0])[-1])
    elif op.name == "chlo.scan" and len(dims) == 4 and len(mlir.walk(op)) == 2:  # a GPU's cumsum
        along = [int(op.attributes["dimension"])]
        dims[1::2] = [[d for d in given if d not in along]] * 2
    elif op.name == "chlo.ragged_dot" and (ragged := _ragged_factors(op)):
        dims, sizes = ragged
    elif op.regions or len({mlir.shape(value) for value in mlir.values(op)}) > 1:
        return None

    def mapping(factors: list[int]) -> Any:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([f]) for f in factors])

    mappings, n = list(map(mapping, dims)), len(op.operands)
    kinds: Any = {"need_replication_factors": whole, "permutation_factors": along}
    return sdy.OpShardingRuleAttr.get(sizes, mappings[:n], mappings[n:], is_custom=True, **kinds)


def _ragged_factors(op: Op) -> tuple[list[list[int]], list[int]] | None:
    """Rows in groups times a matrix for each group, and the two gradients of that."""
    numbers: Any = chlo.RaggedDotDimensionNumbers(op.attributes["ragged_dot_dimension_numbers"])
    if numbers.lhs_batching_dimensions:
        return None
    shapes = list(map(mlir.shape, op.operands))
    counter = itertools.count()
    left, right, groups = ([next(counter) for _ in shape] for shape in shapes)
    for a, b in zip(
        numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True
    ):
        right[b] = left[a]
    kept = [f for f in left if f not in right]
    kept += [
        f for d, f in enumerate(right) if f not in left and d not in numbers.rhs_group_dimensions
    ]
    made = [*groups[: len(mlir.shape(op.result)) - len(kept)], *kept]
    used = sorted({*left, *right, *groups})
    sizes = [size for shape in shapes for size in shape]
    dims = [[used.index(f) for f in each] for each in (left, right, groups, made)]
    return dims, [sizes[f] for f in used]


def inline_calls(module: Module) -> None:
    """Left in, calls would also hide chains from the rules, and Shardy would reshard every uneven
    argument to something even, which spoils a halo exchange."""
    symbols = ir.SymbolTable(module.operation)
    while calls := [(op, name) for op in mlir.walk(module) if (name := _plain_callee(op))]:
        for call, name in calls:
            _inline(call, symbols[name].operation)


def _plain_callee(op: Op) -> str | None:
    """XLA has kernels for its own composites, and heeds a call's attributes, as of `compute_on`."""
    if op.name == "stablehlo.composite" and not mlir.symbol(op, "name").startswith("xla."):
        return mlir.symbol(op, "decomposition")
    is_plain = op.name == "func.call" and list(op.attributes) == ["callee"]
    return mlir.symbol(op, "callee") if is_plain else None


def _inline(call: Op, callee: Op) -> None:
    copy = callee.clone(ip=False).operation
    for op in mlir.walk(copy):
        op.location = locations.called_from(op.location, call.location)
    for argument, operand in zip(mlir.body(copy).arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *statements, end = mlir.statements(mlir.body(copy))
    for op in statements:
        op.move_before(call)
    mlir.replace(call, list(end.operands))
    copy.erase()


# XLA's importer knows none of these, but makes each of them again from a sharding constraint.
_NOTES = (
    RESHARD,
    ALL_REDUCE,
    "sdy.reduce_scatter",
    "sdy.replicated_to_unreduced",
    "sdy.sharded_to_unreduced",
)


_ELEMENTWISE = {
    f"stablehlo.{name}"
    for name in ("add", "compare", "convert", "divide", "multiply", "negate", "select", "subtract")
}


def conceal(module: Module) -> None:
    """Turn what is still explicit back into constraints, so that XLA takes the module as usual.

    XLA discards the annotations of ordinary operations and propagates again, so results get
    constraints too, but for those that it is sure to find again.
    """
    for op in mlir.walk(module):
        for name in [name for name in op.attributes if name.startswith("redist.")]:
            del op.attributes[name]
        if has_builtin_rule(op):
            del op.attributes[RULE]
        expands = mlir.is_chlo(op) or mlir.calls(op, "ApproxTopK")
        if ANNOTATION in op.attributes and not op.name.startswith(("sdy.", "stablehlo.while")):
            for value in op.results:
                if not (sharding_of(value).unreduced or _follows(op)):
                    _pin(value, ir.InsertionPoint.after(op), op.location)
        if expands:  # XLA makes other operations of it, and would drop its annotation or refuse it
            for name in {ANNOTATION, RULE} & set(op.attributes):
                del op.attributes[name]
        if op.name in _NOTES:
            with ir.InsertionPoint(op), op.location:
                mlir.replace(
                    op, [sdy.sharding_constraint(op.operands[0], sharding_of(op.result).write())]
                )
    for loop in mlir.find(module, "stablehlo.while"):
        if ANNOTATION in loop.attributes:
            _pin_state(loop)


def _follows(op: Op) -> bool:
    """Whether propagation is sure to find its sharding again. Each constraint slows XLA down."""
    if op.name not in _ELEMENTWISE and op.name != "stablehlo.broadcast_in_dim":
        return False
    return all(user.name in _ELEMENTWISE for user in mlir.users(op.result))


def _pin_state(loop: Op) -> None:
    """Trade a loop's annotation for constraints on its state, which XLA would else place anew.

    XLA takes the arrays that a loop only passes on out of its state, and then crashes on an
    annotation that still lists them.
    """
    blocks = [mlir.body(loop, region) for region in (0, 1)]
    ends = [mlir.statements(block)[-1] for block in blocks]
    states = [(block.arguments, ir.InsertionPoint.at_block_begin(block)) for block in blocks]
    for values, place in (*states, (loop.results, ir.InsertionPoint.after(loop))):
        for value in values:
            _pin(value, place, loop.location, ends)
    del loop.attributes[ANNOTATION]


def _pin(value: Value, place: Any, location: Any, spared: Sequence[Op] = ()) -> None:
    """Give the users of `value`, but for those `spared`, a constraint to the sharding it has."""
    if (sharding := sharding_of(value)).mesh and sharding.dims:
        with place, location:
            pin = sdy.ShardingConstraintOp(value, sharding.write()).operation
        value.replace_all_uses_except(pin.result, [pin, *spared])
