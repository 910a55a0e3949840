"""`redistribute` outside any transformation: choose a way for each leaf, then run them in turn.

Choosing checks, plans and compiles everything, and is cached. Running can no longer refuse, so no
source is deleted by a call that is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from redist._jax import (
    arguments,
    bundles,
    compat,
    compiled,
    host,
    moves,
    shardings,
    transfer,
    trees,
)
from redist._jax.arguments import Leaf
from redist._jax.jobs import Job, Program
from redist._jax.moves import Move
from redist._jax.primitive import redistribute_p
from redist._jax.trees import PyTreeDef
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError, volumes
from redist.typesys.plan import check_ends

Run = Callable[[Any], jax.Array]


def prepare(
    leaves: tuple[Leaf | None, ...], tree: PyTreeDef, plan: Plan | None, options: Options
) -> Program:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(leaves, tree, plan, options, context)


@functools.lru_cache(maxsize=512)
def _prepare(
    leaves: tuple[Leaf | None, ...], tree: PyTreeDef, plan: Plan | None, options: Options, _: object
) -> Program:
    names, jobs, small = trees.names(tree), [], {}
    for i, leaf in enumerate(leaves):
        if leaf is None:
            continue
        with arguments.about(names[i]):
            move = _checked(leaf, plan, options)
            if job := _uncompiled(i, leaf, move):
                jobs.append(job)
            elif _label(leaf, move) is move.dst and bundles.admits(bundles.Member(leaf.aval, move)):
                small[i] = bundles.Member(leaf.aval, move)
            else:
                jobs.append(_job(i, leaf, move, compiled.single(leaf.aval, move)))
    for members in bundles.gather(small):
        if run := bundles.together(tuple(members.values())):
            jobs.append(Job(tuple(members), run))
            continue
        for i, (aval, move) in members.items():
            with arguments.about(names[i]):
                jobs.append(Job.of(i, compiled.single(aval, move)))
    return Program(jobs, bounded=plan is not None or options.max_temp_bytes is not None)


def _checked(leaf: Leaf, plan: Plan | None, options: Options) -> Move:
    """The move that a leaf asks for. A value that is whole on the host counts as replicated."""
    aval, shape = leaf.aval, leaf.aval.shape
    own = leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else None
    meshes = arguments.meshes_at_hand(own, leaf.dst, leaf.src)
    dst = arguments.resolve("dst", leaf.dst, leaf.shape, meshes)
    arguments.check_array("dst", dst, shape)
    if leaf.sharding is None:
        src = NamedSharding(dst.mesh, shardings.Spec())
    else:
        src = shardings.named(leaf.sharding, aval.ndim, dst.mesh)
    if not compat.is_sum(src.spec):
        raise RedistError(f"x has the type {aval}, and redist reduces partial sums only")
    actual = Layout.from_jax(src, shape)
    check_ends(actual, Layout.from_jax(dst, shape), np.dtype(aval.dtype))
    if leaf.committed and own is None and not dst.is_fully_addressable:
        raise RedistError(
            f"x lies on {leaf.sharding}, which the other processes of dst cannot know of; give it "
            "a NamedSharding that all of them name, or pass it as a NumPy array"
        )

    if leaf.src is not None:
        given = arguments.resolve("src", leaf.src, leaf.shape, meshes)
        arguments.check_array("src", given, shape)
        claimed = Layout.from_jax(given, shape)
        if (leaf.committed or claimed.sums) and not volumes.same_tiles(claimed, actual):
            raise RedistError(
                f"src is {claimed} on {claimed.mesh}, but x lies as {actual} on {actual.mesh}; "
                "leave out src, and x's own sharding is used"
            )
    if plan is not None:
        moves.check_side(plan, "dst", dst, aval)
        if leaf.committed or plan.src.sums:
            moves.check_side(plan, "src", src, aval)
    return Move(src, dst, options, plan if leaf.committed else None)


def _uncompiled(i: int, leaf: Leaf, move: Move) -> Job | None:
    """The job for a leaf that no single program moves, or that needs none."""
    aval, src, dst = leaf.aval, move.src, move.dst
    if leaf.committed and leaf.sharding == _label(leaf, move):
        return Job.of(i, lambda x: x, reuses=True)
    if leaf.sharding is None or not (leaf.committed or dst.is_fully_addressable):
        return _job(i, leaf, move, host.place(aval, dst))
    if not aval.size and not dst.spec.unreduced:
        empty = host.place(aval, dst)
        return _job(i, leaf, move, lambda _: empty(np.empty(aval.shape, aval.dtype)))
    if _in_place(aval, move):
        reuse = functools.partial(compat.relabel, like=aval, sharding=_label(leaf, move))
        return Job.of(i, reuse, reuses=True)
    if host.copies(aval, move):
        return _job(i, leaf, move, host.copy(aval, src, dst))
    if src.device_set != dst.device_set:
        return _job(i, leaf, move, transfer.Transfer(aval, move))
    return None


def _in_place(aval: Any, move: Move) -> bool:
    """Whether every device of the target holds its tile already."""
    if move.src.memory_kind != move.dst.memory_kind or move.dst.device_set - move.src.device_set:
        return False
    src, dst = (Layout.from_jax(side, aval.shape) for side in (move.src, move.dst))
    if src.sums or dst.sums:
        return volumes.same_tiles(src, dst) and move.src.spec.unreduced == move.dst.spec.unreduced
    return src.tile_shape == dst.tile_shape and not volumes.most_missing(src, dst)


def _label(leaf: Leaf, move: Move) -> Sharding:
    """The sharding that the result carries: `dst` itself, if that is one with devices."""
    if isinstance(leaf.dst, jax.Device):
        return shardings.single(leaf.dst)
    return move.dst if isinstance(leaf.dst, NamedSharding | PartitionSpec | Layout) else leaf.dst


def _job(i: int, leaf: Leaf, move: Move, run: Run) -> Job:
    label, (before, after) = _label(leaf, move), moves.tile_bytes(move, leaf.aval)
    if label is move.dst:
        return Job.of(i, run, after - before)
    return Job.of(i, lambda x: compat.relabel(run(x), leaf.aval, label), after - before)


def _evaluate(x: Any, *like: Any, move: Move, devices: Any) -> jax.Array:
    """The primitive on actual arrays, as under `grad` or `vmap` with no `jit` around them."""
    own = getattr(x, "sharding", None)
    dst, aval = move.dst, jax.typeof(x)
    if move.unknown == "dst" and getattr(like[0], "committed", False):
        dst = _laid_out_like(like[0].sharding, move, aval.ndim)
    elif shardings.devices(dst.mesh) is None and isinstance(own, NamedSharding):
        dst = shardings.on_mesh(dst, arguments.with_devices(dst.mesh, [own.mesh]))
    if isinstance(own, NamedSharding) and own.mesh == dst.mesh:
        left = [d for d in move.batch if move.unknown == "src" or d not in move.ties]
        dst = _keeping(dst, own, left, aval.ndim)
    leaf = Leaf(aval, aval.shape, own, getattr(x, "committed", False), dst, None)
    program = prepare((leaf,), jax.tree.structure(0), move.plan, move.options)
    result: jax.Array = program.run([x], donate=False)[0]
    return result


def _laid_out_like(sharding: Sharding, move: Move, rank: int) -> NamedSharding:
    primal = shardings.named(sharding, len(move.ties))
    axes = list(shardings.entries(move.dst, rank))
    for d, entry in zip(move.ties, shardings.entries(primal, len(move.ties)), strict=True):
        axes[d] = entry
    # A tangent has the primal's unreduced axes and a gradient their duals: `move.dst` knows which.
    return primal.update(spec=move.dst.spec.update(partitions=tuple(axes)))


def _keeping(
    dst: NamedSharding, src: NamedSharding, dims: Sequence[int], rank: int
) -> NamedSharding:
    """`dst`, with `dims` split as in `src` by the axes that it leaves free."""
    if not dims:
        return dst
    axes = list(shardings.entries(dst, rank))
    taken = {*sum(axes, ()), *dst.spec.unreduced, *dst.spec.reduced}
    for d in dims:
        axes[d] = tuple(axis for axis in shardings.entries(src, rank)[d] if axis not in taken)
    return shardings.with_entries(dst, axes)


redistribute_p.def_impl(_evaluate)
