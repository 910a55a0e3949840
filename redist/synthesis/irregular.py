"""Plans that padded collectives cannot make: for custom layouts, and for unevenly cut pencils."""

from dataclasses import replace

from redist.synthesis import reductions, schedules
from redist.synthesis.options import Options
from redist.synthesis.plan import Plan
from redist.synthesis.problem import tails
from redist.synthesis.topology import PRESETS
from redist.typesys import AnyLayout, AnyStep, Layout, Schedule, Step, addends, memory
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget, RedistError
from redist.typesys.steps import Kind


def custom_steps(src: AnyLayout, dst: AnyLayout, dtype: DType, op: str) -> tuple[AnyStep, ...]:
    """One exchange. Any partial sums are added before it, and any new addends made after it."""
    first: tuple[AnyStep, ...] = ()
    kind: Kind = "exchange_add" if op == "add" else "exchange"
    if isinstance(src, Layout) and src.sums:
        summed = Layout(src.mesh, src.shape, src.axes, split=src.partitions)
        ways = (builder.steps for builder in reductions.reductions(src, summed, dtype, ()))
        first = min(ways, key=lambda steps: sum(step.most_received for step in steps))
        src = first[-1].after
    if origin := addends.origin(src, dst):
        last = Step("unreduce", origin.layout, dst, dtype, origin.emptied)
        return Step(kind, src, origin.layout, dtype), last
    return *first, Step(kind, src, dst, dtype)


def turn(src: Layout, dst: Layout, dtype: DType) -> Step | None:
    """The one all-to-all that leads to `dst`, for tiles that the search cannot pad."""
    if all(cut.style == "fixed" for cut in src.partitions + dst.partitions):
        return None
    lost, gained = tails(src.dims, dst.dims)
    try:
        return Step("all_to_all", src, dst, dtype, sum(lost, ()), lost, gained)
    except RedistError:  # the typing rule is the test
        return None


def scheduled(
    src: AnyLayout, dst: AnyLayout, steps: tuple[AnyStep, ...], options: Options
) -> Plan[AnyLayout]:
    """The plan, with as much to pack its messages into as is useful and keeps the budget."""
    dtype, budget = steps[0].dtype, options.max_temp_bytes
    plan = Plan(src, dst, dtype, steps)
    held = memory.temp_bytes(steps, plan.schedule)
    room = min(PRESETS["mpi"].scratch_bytes or 0, schedules.most_bytes(steps, None))
    least = 2 * max(map(memory.least_piece, steps)) * dtype.itemsize
    if budget is not None:
        if budget < held + least:
            raise OverBudget(budget, f"{src} -> {dst}", held + least)
        room = min(room, budget - held)
    piece = max(room, least) // 2 // dtype.itemsize
    return replace(plan, schedule=Schedule(piece=piece or None))
