"""Runs the messages of `typesys.runs`: an exchange of boxes along one dimension after another."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from redist.backends.jax.line import Line, along, take
from redist.backends.jax.platforms import lowering_for
from redist.typesys.runs import Shift

Shifts = Sequence[tuple[Shift, Line]]


def exchange(shifts: Shifts, platform: str, fill: jax.Array, *tiles: jax.Array) -> jax.Array:
    """The result's tile, with `fill` where no run leads. Only one shift may have several tiles."""
    lowering = lowering_for(platform, fill.dtype)
    tiles = tuple(map(lowering.encode, tiles))
    for shift, line in shifts:
        tiles = (_shift(shift, line, platform, lowering.encode(fill), tiles),)
    return lowering.decode(tiles[0], fill.dtype)


def rearrange(shifts: Shifts, platform: str, *tiles: jax.Array) -> jax.Array:
    """An `exchange` whose runs fill the result."""
    return exchange(shifts, platform, jnp.zeros((), tiles[0].dtype), *tiles)


def _shift(
    shift: Shift, line: Line, platform: str, result: jax.Array, tiles: Sequence[jax.Array]
) -> jax.Array:
    dim, shape = shift.dim, tiles[0].shape
    for each in shift.rounds:
        run, x = each.run, tiles[each.run.operand]
        first, longest = line.own(each.table("read", "sender", line.size)), each.messages[0].length
        # A step that no message takes may be too large for an offset.
        step, to_step = (run.step, run.to_step) if longest > 1 else (1, 1)
        if not each.is_local:
            x = take(x, first + step * jnp.arange(longest), dim)
            x = line.send(x, [(m.sender, m.receiver) for m in each.messages], platform)
            first, step = 0, 1
        write, length = (each.table(field, "receiver", line.size) for field in ("write", "length"))
        i, between = jnp.divmod(jnp.arange(shift.extent) - line.own(write), to_step)
        met = (between == 0) & (i >= 0) & (i < line.own(length))
        result = jnp.where(along(met, dim, x.ndim), take(x, first + step * i, dim), result)
    return jnp.broadcast_to(result, (*shape[:dim], shift.extent, *shape[dim + 1 :]))
