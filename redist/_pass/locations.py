"""Where an operation stands in the user's source, and how often it runs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from redist._pass import mlir
from redist._pass.frames import Frame, Stack, users_frame
from redist._pass.mlir import Module, Op, Value
from redist._pass.sdy import RESHARD, sharding_of

_UNWRITTEN = "redist.unwritten"
_MOVE = re.compile(r"\bredistribute/")


class Site(NamedTuple):
    location: str | None
    count: int  # type: ignore[assignment]
    open_ended: bool  # inside a loop whose trips depend on data, which counts once

    @classmethod
    def of(cls, op: Op) -> Site:
        frame = users_frame(stack(op))
        return cls(str(frame) if frame else None, *_runs(op))


def called_from(inner: Any, call: Any) -> Any:
    """The location of an inlined operation: JAX's name for it, over both stacks of frames."""
    if not isinstance(inner, ir.NameLoc) or not isinstance(call, ir.NameLoc):
        return call if isinstance(inner, ir.UnknownLoc) else inner
    stack = call.child_loc
    if any(_frames(inner)):
        stack = ir.Location.callsite(inner.child_loc, [stack])
    return ir.Location.name(f"{call.name_str}/{inner.name_str}", stack)


def with_own_lines(original: Module) -> Module:
    """A copy in which no `redistribute` has the line of an equal one before it.

    JAX lowers equal operations once. A later one gets its own stack under that of the first, and
    what lies inside it gets the first's alone.
    """
    module = mlir.copy_module(original)
    with module.context:
        for op in mlir.walk(module):
            is_move = isinstance(op.location, ir.NameLoc) and _MOVE.search(op.location.name_str)
            stack = op.location.child_loc if is_move else None
            if isinstance(stack, ir.CallSiteLoc) and isinstance(stack.callee, ir.CallSiteLoc):
                for each in (op, *mlir.walk(op)):
                    if isinstance(each.location, ir.NameLoc):
                        each.location = ir.Location.name(each.location.name_str, stack.caller)
    return module


def stack(op: Op) -> Stack:
    return tuple(_frames(op.location))


def _frames(location: Any, function: str = "") -> Iterator[Frame]:
    """Files and lines, the innermost first."""
    if isinstance(location, ir.FileLineColLoc):
        yield Frame(location.filename, location.start_line, function)
    elif isinstance(location, ir.NameLoc):
        yield from _frames(location.child_loc, location.name_str)
    elif isinstance(location, ir.CallSiteLoc):
        yield from _frames(location.callee)
        yield from _frames(location.caller)


def runs(value: Value) -> int:
    """How often `value` is made in one call."""
    return _runs(mlir.producer(value) or value.owner.operations[0].operation)[0]


def _runs(op: Op) -> tuple[int, bool]:
    *around, function, module = mlir.ancestors(op)
    trips = [_trips(loop) for loop in around if loop.name == "stablehlo.while"]
    count, open_ended = 1, None in trips
    if mlir.symbol(function) != "main":
        calls = mlir.find(module, "func.call")
        callers = [_runs(c) for c in calls if mlir.symbol(c, "callee") == mlir.symbol(function)]
        count = sum(n for n, _ in callers) or 1
        open_ended |= any(unknown for _, unknown in callers)
    for n in trips:
        count *= 1 if n is None else n
    return count, open_ended


def _trips(loop: Op) -> int | None:
    """The trips of a loop that counts from one constant to another, as `scan` does."""
    tested, carried = (list(mlir.body(loop, region).arguments) for region in (0, 1))
    test = mlir.made_by(mlir.returned(loop, 0)[0], "stablehlo.compare")
    if test is None or test.operands[0] not in tested:
        return None
    place = tested.index(test.operands[0])
    advance = mlir.made_by(mlir.returned(loop, 1)[place], "stablehlo.add", "stablehlo.subtract")
    if advance is None or advance.operands[0] != carried[place]:
        return None
    numbers = [
        mlir.scalar(v) for v in (loop.operands[place], test.operands[1], advance.operands[1])
    ]
    if not all(isinstance(n, int) for n in numbers):
        return None
    start, limit, step = numbers
    step *= 1 if advance.name == "stablehlo.add" else -1
    stops = {"LT": limit, "LE": limit + 1} if step > 0 else {"GT": limit, "GE": limit - 1}
    stop = stops.get(
        stablehlo.ComparisonDirectionAttr(test.attributes["comparison_direction"]).value
    )
    return len(range(start, stop, step)) if step and stop is not None else None


def unwritten(value: Value) -> Value:
    """Mark the reshard that makes `value` as one that the user did not write."""
    mlir.owner(value).attributes[_UNWRITTEN] = ir.UnitAttr.get()
    return value


def blame_constraints(module: Module) -> None:
    """Give a reshard the line of the constraint that causes it, where a user would look for it."""
    for op in mlir.find(module, RESHARD):
        if _UNWRITTEN in op.attributes:
            op.location = (constraint_on(op.result) or op).location


def constraint_on(value: Value) -> Op | None:
    """The written reshard that Shardy carried up to `value`, through loops and unary operations."""
    target, reached = sharding_of(value), [value]
    for each in reached:
        for use in each.uses:
            op = use.owner.operation
            loop = op.parent if op.name == "stablehlo.return" else op
            if loop.name == "stablehlo.while":
                result = mlir.body(loop, 1).arguments[use.operand_number]
            elif len(op.results) == 1 and all(
                v == each or mlir.is_constant(v) for v in op.operands
            ):
                result = op.result
            else:
                continue
            if result not in reached and sharding_of(result) == target:
                if op.name == RESHARD and _UNWRITTEN not in op.attributes:
                    return op
                reached.append(result)
    return None
