"""`redistribute` outside any transformation: choose a way for each leaf, then run them in turn.

Choosing checks, plans and compiles everything, and is cached. Running can no longer refuse, so no
source is deleted by a call that is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from redist._jax import (
    arguments,
    bundles,
    compat,
    compiled,
    copies,
    moves,
    shardings,
    transfer,
    trees,
)
from redist._jax.arguments import Leaf
from redist._jax.jobs import Job, Program
from redist._jax.moves import Move
from redist.synthesis import Options
from redist.typesys import Layout, Plan, RedistError, volumes
from redist.typesys.errors import OverBudget
from redist.typesys.plan import check_ends

Run = Callable[[Any], jax.Array]


def prepare(leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options) -> Program:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(leaves, plan, options, context)


@functools.lru_cache(maxsize=512)
def _prepare(
    leaves: tuple[Leaf | None, ...], plan: Plan | None, options: Options, _: object
) -> Program:
    jobs, left, over = [], {}, {}
    for i, leaf in enumerate(leaves):
        if leaf is None:
            continue
        with trees.at(i):
            move = _checked(leaf, plan, options)
            try:
                if job := _uncompiled(i, leaf, move):
                    jobs.append(job)
                else:
                    moves.plan_for(move, leaf.aval, move.platform)
                    left[i] = leaf, move
            except OverBudget as error:
                over[i] = error
    if over:  # the leaf that needs most tells what the whole call needs
        raise trees.AtLeaf(*max(over.items(), key=lambda item: item[1].least))
    jobs += _compiled(left)
    return Program(jobs, bounded=plan is not None or options.max_temp_bytes is not None)


def _compiled(leaves: dict[int, tuple[Leaf, Move]]) -> Iterator[Job]:
    """Jobs for leaves that stay on their devices: a program for each, or for a bundle of them."""
    members = {
        i: bundles.Member(leaf.aval, move)
        for i, (leaf, move) in leaves.items()
        if _label(leaf, move) is move.dst
    }
    bundled: set[int] = set()
    for bundle in bundles.gather(members):
        if run := bundles.together(tuple(bundle.values())):
            bundled.update(bundle)
            yield Job(tuple(bundle), run)
    for i, (leaf, move) in leaves.items():
        if i not in bundled:
            with trees.at(i):
                single = compiled.single(leaf.aval, move)
            yield _job(i, leaf, move, single)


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
    arguments.check_sums(src, dst)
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
        return _job(i, leaf, move, _from_whole(aval, dst))
    if not aval.size and not dst.spec.unreduced:
        empty = _from_whole(aval, dst)
        return _job(i, leaf, move, lambda _: empty(np.empty(aval.shape, aval.dtype)))
    if _in_place(aval, move):
        reuse = functools.partial(compat.relabel, like=aval, sharding=_label(leaf, move))
        return Job.of(i, reuse, reuses=True)
    if copies.serve(aval, move):
        if move.budget is not None:  # they need none, but a call is refused alike on any platform
            moves.plan_for(move, aval, move.platform)
        return _job(i, leaf, move, copies.Copies(aval, leaf.sharding, dst))
    if src.device_set != dst.device_set:
        return _job(i, leaf, move, transfer.Transfer(aval, move))
    return None


def _from_whole(aval: Any, dst: NamedSharding) -> Run:
    """From a value that every process has whole, send each local device its own tile."""
    boxes = dst.addressable_devices_indices_map(aval.shape)
    devices, result = list(boxes), compat.array_type(aval, dst)

    def run(value: Any) -> Any:
        whole = np.asarray(value)
        tiles = [np.asarray(whole[box], aval.dtype) for box in boxes.values()]
        return compat.from_host(result, dst, tiles, devices)

    return run


def _in_place(aval: Any, move: Move) -> bool:
    """Whether every device of the target holds its tile already."""
    if move.src.memory_kind != move.dst.memory_kind or move.dst.device_set - move.src.device_set:
        return False
    src, dst = (Layout.from_jax(side, aval.shape) for side in (move.src, move.dst))
    if move.src.spec.unreduced:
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
