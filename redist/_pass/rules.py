"""Rewrite rules over reshards.

A rule's pattern names a chain of operations in one block, each the first operand of the next. Its
function gets a planner and those operations, and returns the value that replaces the last one, or
None to decline. It builds at the last one's place, and what it leaves unused is removed.

No rule may add traffic, and none may undo another's work, or rewriting would not end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from redist._pass import ops
from redist._pass.ops import Module, Op, Value
from redist._pass.planner import Move, Planner
from redist._pass.sharding import ALL_REDUCE, RESHARD, annotate, reshard, sharding_of
from redist._pass.sums import Contraction
from redist.typesys import dtypes

CAST = "stablehlo.convert"
BROADCAST = "stablehlo.broadcast_in_dim"

Replace = Callable[..., "Value | None"]


class Rule(NamedTuple):
    pattern: tuple[str, ...]
    replace: Replace


RULES: list[Rule] = []


def rule(*pattern: str) -> Callable[[Replace], Rule]:
    """Declare a rule. Where several match, the one declared first has its turn first."""

    def declare(replace: Replace) -> Rule:
        RULES.append(Rule(pattern, replace))
        return RULES[-1]

    return declare


@rule(RESHARD)
def drop_noop(planner: Planner, op: Op) -> Value | None:
    """A -> A is nothing. On an unreduced array, though, it keeps XLA from summing it early."""
    move = Move.of(op)
    return op.operands[0] if move.is_noop and not move.src.unreduced else None


@rule(RESHARD, RESHARD)
def fuse_chain(planner: Planner, first: Op, second: Op) -> Value | None:
    """A -> B -> C is A -> C. If B has other users it stays, so its cost is not saved."""
    one, two = Move.of(first), Move.of(second)
    fused = planner.cost(two._replace(src=one.src))
    if len(ops.users(first.result)) == 1:
        pays = fused <= planner.cost(one) + planner.cost(two) < math.inf
    else:
        pays = fused < planner.cost(two) < math.inf and not one.src.addends
    return reshard(first.operands[0], two.dst) if pays else None


@rule(RESHARD)
def share(planner: Planner, op: Op) -> Value | None:
    """After A -> B, another A -> B is that B, and A -> C is a slice of it if B covers C."""
    move = Move.of(op)
    if not 0 < planner.cost(move) < math.inf:
        return None
    for other in ops.users(op.operands[0]):
        earlier = other.name == RESHARD and other.block == op.block and other.is_before_in_block(op)
        if earlier and planner.cost(move._replace(src=sharding_of(other.result))) == 0:
            return reshard(other.result, move.dst)
    return None


@rule(CAST, RESHARD)
def reshard_before_widening(planner: Planner, cast: Op, op: Op) -> Value | None:
    """Send the narrow values, and widen them where they arrive."""
    move, [narrow] = Move.of(op), cast.operands
    if not _narrower(planner, move, narrow):
        return None
    return annotate(ops.clone(cast, [reshard(narrow, move.dst)]), move.dst)


@rule(RESHARD, CAST)
def reshard_after_narrowing(planner: Planner, op: Op, cast: Op) -> Value | None:
    """Narrow the values before they are sent, unless the wide ones must be sent anyway."""
    move = Move.of(op)
    if len(ops.users(op.result)) > 1 or not _narrower(planner, move, cast.result):
        return None
    return reshard(annotate(ops.clone(cast, op.operands), move.src), sharding_of(cast.result))


@rule(BROADCAST, RESHARD)
def reshard_before_broadcast(planner: Planner, broadcast: Op, op: Op) -> Value | None:
    """Send the values once, and repeat them where they arrive. A scalar is everywhere already."""
    move, [small] = Move.of(op), broadcast.operands
    places = zip(ops.shape(small), broadcast.attributes["broadcast_dimensions"], strict=True)
    dims = tuple(move.dst.dims[d] if size == move.shape[d] else () for size, d in places)
    early = move._replace(
        shape=ops.shape(small), src=sharding_of(small), dst=move.dst._replace(dims=dims)
    )
    if not (early.is_noop or planner.cost(early) < planner.cost(move)):
        return None
    return annotate(ops.clone(broadcast, [reshard(small, early.dst)]), move.dst)


@rule(ALL_REDUCE, RESHARD)
def fuse_sum(planner: Planner, all_reduce: Op, op: Op) -> Value | None:
    """A sum of which each device keeps a part is planned whole, as a reduce-scatter."""
    contraction = Contraction.behind(all_reduce, planner)
    if contraction is None or len(ops.users(all_reduce.result)) > 1:
        return None
    move = Move.of(op)
    summing = move._replace(src=contraction.sharding, dst=move.src)
    fused = planner.cost(move._replace(src=contraction.sharding))
    if fused >= planner.cost(summing) + planner.cost(move):
        return None
    return reshard(contraction.addends(), move.dst)


def _narrower(planner: Planner, move: Move, other: Value) -> bool:
    """Whether the move is cheaper on the elements of `other`."""
    narrow = move._replace(dtype=ops.dtype(other))
    if dtypes.bits(narrow.dtype) >= dtypes.bits(move.dtype):
        return False
    return planner.cost(narrow) < planner.cost(move)


def apply_rules(module: Module, planner: Planner, rules: Sequence[Rule] = RULES) -> None:
    """Rewrite until no rule fires."""
    last = {rule.pattern[-1] for rule in rules}
    while True:
        # A rewrite erases only what comes before it, so the rest of this list stays valid.
        candidates = [op for op in ops.walk(module) if op.name in last]
        if not sum(any(_fire(rule, op, planner) for rule in rules) for op in candidates):
            return


def _fire(rule: Rule, op: Op, planner: Planner) -> bool:
    chain = _match(rule.pattern, op)
    if chain is None:
        return False
    blamed = next((link for link in reversed(chain) if link.name == RESHARD), op)
    with ir.InsertionPoint(op), blamed.location:
        value = rule.replace(planner, *chain)
    if value is None:
        return False
    ops.replace(op, [value])
    for link in reversed(chain[:-1]):
        if not ops.users(link.result):
            link.erase()
    return True


def _match(pattern: Sequence[str], op: Op) -> list[Op] | None:
    if op.name != pattern[-1]:
        return None
    chain = [op]
    for name in reversed(pattern[:-1]):
        link = ops.made_by(chain[0].operands[0], name)
        if link is None or link.block != op.block:
            return None
        if name == RESHARD and op.name != RESHARD and Move.of(link).src.addends:
            return None  # this reshard is a sum too, and no operation may pass that
        chain.insert(0, link)
    return chain
