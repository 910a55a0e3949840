"""The MPI front end: `redist.redistribute` with `comm=`. Only `via` imports JAX."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from redist._mpi import via as converting
from redist._mpi.programs import cached, options_on, shared_dtypes
from redist.backends.host.copy import Array
from redist.backends.mpi.agreement import Agreement
from redist.backends.mpi.checks import (
    Claims,
    check_meshes,
    check_plan,
    check_planned,
    check_tile,
    check_writable,
)
from redist.backends.mpi.comm import Context, context_of
from redist.backends.mpi.in_place import InPlaceProgram
from redist.backends.mpi.messages import shape_on
from redist.backends.mpi.program import RankProgram
from redist.backends.mpi.tiles import NO_ARRAY, as_array
from redist.synthesis import Options, synthesize
from redist.synthesis.options import checked_options
from redist.typesys import AnyLayout, AnyPlan, Layout, Mesh, Plan, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import show
from redist.typesys.trees import Tree, TreeLeaf
from redist.typesys.via.plan import ViaPlan

__all__ = ["redistribute"]


@dataclass(slots=True)
class _Task:
    """A leaf to move. Without a given plan, a rank outside the source is told the dtype later."""

    leaf: TreeLeaf
    src: AnyLayout
    dst: AnyLayout
    dtype: DType | None
    plan: AnyPlan | None
    tile: Array | None = None
    out: Array | None = None

    def key(self, options: Options) -> Hashable:
        """Ranks agree on all that is in it, so their caches stay in step."""
        return self.plan or (self.src, self.dst, self.dtype, options)


def redistribute(
    x: Any,
    dst: Any,
    *,
    src: Any = None,
    comm: Any,
    via: Any = None,
    plan: Any = None,
    donate: bool = False,
    out: Any = None,
    **options: Any,
) -> Any:
    """`redist.redistribute` on the ranks of `comm`. What it refuses, it refuses on all."""
    if via is not None or isinstance(plan, ViaPlan):
        return converting.redistribute(x, dst, src, comm, via, plan, donate, out, options)
    context = context_of(comm)
    donated: list[str] = []
    try:
        with context.call("redistribute") as agreement:
            if dst is None:
                raise RedistError("dst is None; pass a redist.Layout, or a tree of them")
            chosen = checked_options(plan, donate, options)
            agreement.state("the options", chosen)
            tree = Tree(x, dst=dst, src=src, plan=plan, out=out)
            if donate:
                tree.rebuild()  # a container that cannot be rebuilt must fail while x is whole
            tasks = _tasks(tree, context, agreement)
            # Every leaf is planned before the first one moves, so a refusal leaves x as it was.
            plans = [_plan(task, chosen, context, agreement) for task in tasks]
            if out is not None or any(found.schedule.in_place for found in plans):
                _check_outputs(tasks, plans, tree, context)
            for task, found in zip(tasks, plans, strict=True):
                task.leaf.value = _move(task, found, chosen, context, agreement)
                if donate and task.leaf.write_back():
                    donated.append(task.leaf.path)
            return tree.rebuild()
    except BaseException as error:
        if donated:
            _tell_donated(error, donated)
        raise


def _tell_donated(error: BaseException, paths: list[str]) -> None:
    told = (
        f"With donate=True, these leaves already lie as dst: {', '.join('x' + p for p in paths)}. "
        "The rest of x is as it was."
    )
    if isinstance(error, RedistError):
        error.args = (f"{error}\n{told}",)
    else:
        error.add_note(told)


def _tasks(tree: Tree, context: Context, agreement: Agreement) -> list[_Task]:
    leaves = [leaf for leaf in tree.leaves if leaf.specs["dst"] is not None]
    agreement.state("which leaves to move", tuple("x" + leaf.path for leaf in leaves))
    tasks = [_task(leaf, agreement) for leaf in leaves]
    check_meshes([end.mesh for task in tasks for end in (task.src, task.dst)], context.size)
    private = []  # where some rank has neither a tile nor a plan to tell it the dtype
    for task in tasks:
        name, shape = "x" + task.leaf.path, shape_on(task.src, context.rank)
        task.tile = check_tile(task.leaf.value, name, task.src, shape, task.dtype)
        task.dtype = task.dtype if task.tile is None else task.tile.dtype
        if task.plan is None and task.src.mesh.size < context.size:
            private.append(task)
        else:
            agreement.state(f"the dtype of {name}", task.dtype)
    if private:
        own = {task.leaf.path: (task.src.mesh, task.dtype) for task in private}
        for task, dtype in zip(private, shared_dtypes(own, agreement), strict=True):
            task.dtype = dtype
    return tasks


def _task(leaf: TreeLeaf, agreement: Agreement) -> _Task:
    path, src, dst, plan = leaf.path, leaf.specs["src"], leaf.specs["dst"], leaf.specs["plan"]
    agreement.state(f"whether x{path} has a plan", plan is not None)
    if plan is not None:
        check_plan(plan, agreement)
        src = plan.src if src is None else src
    if isinstance(dst, Mesh) and isinstance(src, Layout):
        try:
            dst = Layout(dst, src.shape, src.spec, unreduced=src.unreduced, split=src.split)
        except RedistError as error:
            raise RedistError(f"dst{path} is a mesh, which keeps {src}: {error}") from None
    for name, layout in (("src", src), ("dst", dst)):
        if not isinstance(layout, AnyLayout):
            raise RedistError(
                f"with comm=, {name}{path} must be a redist.Layout, got {show(layout)}; a tile "
                "alone does not tell how the whole array lies"
            )
        if plan is not None:
            check_planned(layout, name + path, getattr(plan, name))
        agreement.state(name + path, layout)
    return _Task(leaf, src, dst, None if plan is None else plan.dtype, plan)


def _check_outputs(tasks: list[_Task], plans: list[AnyPlan], tree: Tree, context: Context) -> None:
    claims = Claims(context.rank)
    for leaf in tree.leaves:
        if leaf.specs["dst"] is None:
            with suppress(*NO_ARRAY):  # a leaf that stays may be anything
                claims.read["x" + leaf.path] = as_array(leaf.value)
    for task, plan in zip(tasks, plans, strict=True):
        leaf = task.leaf
        task.tile, task.out = claims.add(plan, leaf.value, leaf.specs["out"], "x", leaf.path)
    check_writable(claims.written, claims.read)


def _plan(task: _Task, options: Options, context: Context, agreement: Agreement) -> AnyPlan:
    if task.plan is not None:
        return task.plan
    known: RankProgram | None = context.cache.get(task.key(options))
    if known is not None:
        return known.plan
    try:
        placed = options_on(options, task.src.mesh, task.dst.mesh, context)
        plan = synthesize(task.src, task.dst, task.dtype, placed)
    except RedistError as error:
        if not task.leaf.path:
            raise
        raise RedistError(f"x{task.leaf.path}: {error}") from None
    return check_plan(plan, agreement)  # ranks with other versions of Z3 might plan apart


def _move(
    task: _Task, plan: AnyPlan, options: Options, context: Context, agreement: Agreement
) -> Any:
    """The leaf's new tile."""

    def compiled() -> Any:
        if plan.schedule.in_place:
            return InPlaceProgram(cast(Plan, plan), context, agreement)
        return RankProgram(plan, context, agreement, options.max_temp_bytes)

    program, given = cached(context, task.key(options), compiled), task.leaf.specs["out"]
    out = program.new_tile() if task.out is None else task.out
    scratch = np.empty(program.scratch_bytes, np.uint8)
    agreement.run(program, [task.tile], [out], scratch)
    task.tile = None  # a donated one can now go
    return out if given is None else given
