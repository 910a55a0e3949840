"""Plans: well-typed sequences of steps, and their figures."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Self

from redist.typesys import addends, bounds, chunks, dtypes, in_place, limits, memory, transfers
from redist.typesys.chunks import Buffers, Chunks, Schedule
from redist.typesys.custom.layout import AnyLayout, End, without_halo
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, show
from redist.typesys.layout import Layout
from redist.typesys.mesh import Ints, Mesh
from redist.typesys.steps import POINT_TO_POINT, AnyStep, Kind, Step, regular


@dataclass(frozen=True)
class Plan(Generic[End]):
    """Steps from one layout to another in which no tile exceeds the larger of the two.

    Steps that do not lead from `src` to `dst`, or that break the bound, are refused. All figures
    are for one device. This is what a back end runs; `redist.Plan` adds text, files and a prover.
    """

    src: End
    dst: End
    dtype: DType
    steps: tuple[Step[End], ...]
    schedule: Schedule = field(default_factory=Schedule)

    def __post_init__(self) -> None:
        vars(self).update(dtype=dtypes.as_dtype(self.dtype), steps=tuple(self.steps))
        check_ends(self.src, self.dst, self.dtype)
        limits.check(len(self.steps), limits.STEPS, "the number of steps")
        bound, layout = max(self.src.tile_size, self.dst.tile_size), self.src
        for number, step in enumerate(self.steps, 1):
            if not isinstance(step, Step) or step.dtype != self.dtype:
                raise RedistError(f"step {number} must be a Step on {self.dtype}, got {show(step)}")
            if not bounds.same_tiles(layout, step.before):
                raise RedistError(f"step {number} starts from {step.before}, but gets {layout}")
            if step.after.tile_size > bound:
                raise RedistError(
                    f"step {number} makes tiles of {step.after.tile_size} elements, more than the "
                    f"{bound} of the larger of the source and the target"
                )
            if step.kind == "unreduce":
                self._check_addends(number, step)
            layout = step.after
        if not self.steps and not isinstance(self.dst, Layout):
            raise RedistError(f"a plan to {self.dst} needs an exchange, but it has no steps")
        if not bounds.same_tiles(layout, self.dst):
            raise RedistError(f"the steps end at {layout}, not at the target {self.dst}")
        self._check_schedule()

    def _check_addends(self, number: int, unreduce: AnyStep) -> None:
        origin = addends.origin(self.src, self.dst)
        if origin is None or number < len(self.steps):
            raise RedistError(
                f"step {number} is an unreduce, which may only end a plan whose target gains "
                "unreduced axes"
            )
        if not bounds.same_tiles(unreduce.before, origin.layout):
            raise RedistError(
                f"step {number} makes addends from {unreduce.before}, but those of {self.src} -> "
                f"{self.dst} come from {origin.layout}"
            )

    def _check_schedule(self) -> None:
        chunk, piece = self.schedule.chunk, self.schedule.piece
        if piece is not None and piece < 1:
            raise RedistError(f"a piece must have at least 1 element, got {show(piece)}")
        if self.schedule.in_place:
            in_place.check(self.src, self.dst)
            in_place.check_run(self.steps, self.schedule)
        if chunk is None:
            return
        if not self.steps or not regular(self.steps):
            which = "that only MPI runs" if self.steps else "without steps"
            raise RedistError(f"a plan {which} has no chunks, got {show(chunk)}")
        block, divisible = chunks.block_shape(self.steps), chunks.divisible(self.steps)
        least = tuple(1 if may else size for size, may in zip(block, divisible, strict=True))
        if len(chunk) != len(block) or not all(
            0 < low <= n <= high for low, n, high in zip(least, chunk, block, strict=True)
        ):
            raise RedistError(f"the chunk {show(chunk)} must lie between {least} and {block}")

    @property
    def op(self) -> str:
        """It is "add" if the plan sums the copies of each element, and else "copy"."""
        return "add" if any(step.kind == "exchange_add" for step in self.steps) else "copy"

    @cached_property
    def traffic_bytes(self) -> int:
        """What the busiest device receives over all steps."""
        # If all steps but one load every device alike, the busiest devices' figures add up.
        skewed = [
            step.kind in POINT_TO_POINT or not (step.before.even and step.after.even)
            for step in self.steps
        ]
        if sum(skewed) <= 1 and len({step.after.mesh.order for step in self.steps}) <= 1:
            return dtypes.nbytes(sum(step.most_received for step in self.steps), self.dtype)
        return max(self.received().values(), default=0)

    @cached_property
    def sent_bytes(self) -> int:
        """What the device that sends most sends over all steps."""
        return max(self.sent().values(), default=0)

    def received(self) -> Counter[int]:
        """The bytes that each device receives, by its id."""
        return self.by_device((step.after.mesh, step.received()) for step in self.steps)

    def sent(self) -> Counter[int]:
        """The bytes that each device sends, by its id."""
        return self.by_device((step.before.mesh, transfers.sent(step)) for step in self.steps)

    def by_device(self, counts: Iterable[tuple[Mesh, Ints]]) -> Counter[int]:
        totals: Counter[int] = Counter()
        for mesh, elements in counts:
            totals.update(dict(zip(mesh.order, elements.tolist(), strict=True)))
        return Counter({device: dtypes.nbytes(n, self.dtype) for device, n in totals.items() if n})

    @cached_property
    def lower_bound_bytes(self) -> int:
        """What the busiest device receives under any plan whatever."""
        adding = [step for step in self.steps if step.kind == "exchange_add"]
        if adding and not self.src.sums:
            return dtypes.nbytes(bounds.least_added(self.src, adding[0].after), self.dtype)
        dst = without_halo(self.dst) if adding else self.dst
        return dtypes.nbytes(bounds.lower_bound(self.src, dst), self.dtype)

    @property
    def peak_tile_bytes(self) -> int:
        """The largest tile on the way, the source and the target included."""
        layouts = (self.src, *(step.after for step in self.steps))
        return max(layout.tile_size for layout in layouts) * self.dtype.itemsize

    @cached_property
    def temp_bytes(self) -> int:
        """An upper bound on the memory needed besides the source and target tiles."""
        return memory.temp_bytes(self.steps, self.schedule)

    @property
    def chunks(self) -> Chunks:
        if self.schedule.chunk is None or not regular(self.steps):
            return Chunks.whole(self.src.shape)
        return Chunks.of(self.steps, self.schedule.chunk)

    def fitted(self, buffers: Buffers, budget: int | None) -> Self:
        """The plan for a back end that holds `buffers`: its chunks, or smaller ones that fit.

        Chunks only bound buffers, so a back end that holds none for these steps takes them whole.
        """
        if not regular(self.steps):
            return self
        schedule = Schedule(method=self.schedule.method, in_place=self.schedule.in_place)
        if self.steps and buffers.temp_bytes(self.steps, schedule):
            most = math.inf if budget is None else budget
            schedule = chunks.fit(self.steps, self.schedule, buffers, most)
        return self if schedule == self.schedule else replace(self, schedule=schedule)

    def as_exchange(self) -> Self:
        """The same move as one exchange of whole tiles. It must keep its unreduced axes."""
        kind: Kind = "exchange_add" if self.op == "add" else "exchange"
        exchange = Step(kind, self.src, self.dst, self.dtype)
        return replace(self, steps=(exchange,), schedule=Schedule(in_place=self.schedule.in_place))

    def batched(self: "Plan", dim: int, size: int, *, recast: bool) -> "Plan":
        """The plan for `size` such arrays stacked along `dim`, which moves one at a time."""

        def insert(entries: tuple[Any, ...], entry: Any) -> tuple[Any, ...]:
            return (*entries[:dim], entry, *entries[dim:])

        def stack(one: Layout) -> Layout:
            shape, spec = insert(one.shape, size), insert(one.axes, ())
            split = insert(one.partitions, "ceil")
            return Layout(one.mesh, shape, spec, unreduced=one.unreduced, split=split)

        steps = tuple(
            replace(
                step,
                before=stack(step.before),
                after=stack(step.after),
                lost=insert(step.lost, ()),
                gained=insert(step.gained, ()),
            )
            for step in self.steps
        )
        schedule = self.schedule
        if schedule.in_place:
            elements = math.prod(self.chunks.chunk)
            moves = steps and steps[0].before.tile_size
            schedule = schedule._replace(
                chunk=chunks.chunk_shape(steps, elements) if moves else None
            )
        elif steps and steps[0].before.tile_size:
            chunk = insert(schedule.chunk or chunks.block_shape(self.steps), 1)
            schedule = schedule._replace(chunk=chunk, recast=recast)
        else:
            schedule = Schedule()
        return type(self)(stack(self.src), stack(self.dst), self.dtype, steps, schedule)

    def __repr__(self) -> str:
        kinds = ", ".join(step.kind for step in self.steps) or "no steps"
        return f"<Plan {dtypes.short_name(self.dtype)}{self.src} -> {self.dst}: {kinds}>"


AnyPlan = Plan[AnyLayout]


def check_problem(function: str, src: AnyLayout, dst: AnyLayout, dtype: Any) -> DType:
    """The dtype of the arguments of `redist.plan` or `redist.tune`, once they are checked."""
    if dtype is None:
        raise RedistError(f"dtype is required, as in redist.{function}(src, dst, dtype='float32')")
    check_ends(src, dst, element := dtypes.as_dtype(dtype))
    return element


def check_ends(src: AnyLayout, dst: AnyLayout, dtype: DType) -> None:
    """Refuse a source and a target that no plan connects."""
    for name, layout in (("src", src), ("dst", dst)):
        if not isinstance(layout, AnyLayout):
            raise RedistError(
                f"{name} must be a redist.Layout, got {show(layout)}; Layout.from_jax and "
                "Layout.parse make one, and a CustomLayout serves too"
            )
    if src.shape != dst.shape:
        raise RedistError(
            f"src has shape {src.shape} and dst has shape {dst.shape}; they must agree"
        )
    if src.sums and dst.sums and src.mesh.order != dst.mesh.order:
        raise RedistError(
            f"src {src} and dst {dst} are both unreduced, but partial sums stay on their devices; "
            "give both the same devices in the same order, or sum them on the way"
        )
    if addends.origin(src, dst) and not dtypes.has_zero(dtype):
        raise RedistError(
            f"dst {dst} gains unreduced axes, whose addends are filled up with zeros, but dtype "
            f"{dtype} has no zero to add; convert the array to a type of numbers that has one"
        )
    if src.sums != dst.sums and not dtypes.summable(dtype):
        raise RedistError(f"src {src} is unreduced, but dtype {dtype} cannot be summed")
