"""`redistribute` under a transformation: check what types show, and bind the primitive."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from redist._jax import arguments, compat, moves, primitive, shardings
from redist._jax.arguments import Leaf
from redist._jax.moves import Move
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError, volumes


def shares(leaves: Sequence[Leaf | None], options: Options) -> Iterator[tuple[int, Leaf, Options]]:
    """The leaves to move, with their places and shares of the budget.

    A compiler may run them all at once. Small leaves go first, and leave what they cannot use.
    """
    moving = [(i, leaf) for i, leaf in enumerate(leaves) if leaf is not None]
    left = options.max_temp_bytes
    if left is None or len(moving) == 1 or not compat.is_staging():
        yield from ((i, leaf, options) for i, leaf in moving)
        return
    for done, (i, leaf) in enumerate(sorted(moving, key=lambda pair: _ample(pair[1]))):
        share = min(left // (len(moving) - done), _ample(leaf))
        left -= share
        yield i, leaf, replace(options, max_temp_bytes=share)


def _ample(leaf: Leaf) -> int:
    """A budget that the leaf's plan is sure to meet."""
    return int(6 * leaf.aval.size * max(leaf.aval.dtype.itemsize, 4)) + 2**12


def redistribute(x: Any, leaf: Leaf, plan: Plan | None, options: Options) -> jax.Array:
    if manual := jax.sharding.get_abstract_mesh().manual_axes:
        raise RedistError(
            f"x is one device's block inside a shard_map over {manual}; redistribute the whole "
            "array, outside it"
        )
    aval, src = leaf.aval, leaf.src if leaf.src is not None or plan is None else plan.src
    meshes = arguments.meshes_at_hand(aval.sharding.mesh, leaf.sharding, leaf.dst, src)
    dst = arguments.resolve("dst", leaf.dst, leaf.shape, meshes)
    typed = _typed(aval, [*meshes, dst.mesh], dst)
    if src is None:
        # Outside jit, the array itself will tell, and with it the devices that a type leaves out.
        hidden = shardings.hides_axes(typed.mesh) or not compat.is_staging()
        move = Move(typed, dst, options, unknown="src" if hidden else None)
    else:
        name = "plan.src" if leaf.src is None else "src"
        given = arguments.resolve(name, src, leaf.shape, meshes)
        _check_source(name, given, aval)
        move = Move(given.update(memory_kind=typed.memory_kind), dst, options, plan)
    if plan is not None:
        moves.check_side(plan, "src", move.src, aval)
        moves.check_side(plan, "dst", move.dst, aval)
    if compat.is_staging():
        moves.in_one_program(move)
    return primitive.bind(move, x)


def _typed(aval: Any, meshes: list[shardings.AnyMesh], dst: NamedSharding) -> NamedSharding:
    """What the type of a value says of where it lies."""
    kind = "pinned_host" if aval.memory_space == jax.memory.Space.Host else None
    own = aval.sharding.mesh
    if own.empty:
        return NamedSharding(dst.mesh, shardings.Spec(), memory_kind=kind)
    return NamedSharding(arguments.with_devices(own, meshes), aval.sharding.spec, memory_kind=kind)


def _check_source(name: str, given: NamedSharding, aval: Any) -> None:
    """Refuse a source that the type contradicts, on the Explicit axes that it shows."""
    own = aval.sharding.mesh
    if own.empty and not given.spec.unreduced:
        return
    if own.shape_tuple == given.mesh.shape_tuple:
        axes = shardings.entries(given, aval.ndim)
        shown = shardings.with_entries(
            given, [tuple(a for a in entry if a in own.explicit_axes) for entry in axes]
        )
    elif own.are_all_axes_explicit or given.spec.unreduced or aval.sharding.spec.unreduced:
        shown = given
    else:
        return
    claimed = Layout.from_jax(shardings.on_mesh(shown, shown.mesh.abstract_mesh), aval.shape)
    if not volumes.same_tiles(claimed, Layout.from_jax(aval.sharding, aval.shape)):
        raise RedistError(
            f"{name} is {given.spec} on {dict(given.mesh.shape)}, but x has the type {aval}; "
            f"leave out {name.removesuffix('.src')}, and the type is used"
        )
