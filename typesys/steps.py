"""Steps: the collectives as typing rules. A step that breaks its rule cannot be built."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, TypeGuard

import numpy as np

from redist.typesys import bounds, coverage, dtypes, subaxes
from redist.typesys.custom.layout import AnyLayout, End, filled
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, show
from redist.typesys.layout import Layout
from redist.typesys.mesh import Ints
from redist.typesys.subaxes import Number, SubAxes
from redist.typesys.text import notation

Kind = Literal[
    "slice",
    "all_gather",
    "all_to_all",
    "reduce_scatter",
    "all_reduce",
    "unreduce",
    "permute",
    "exchange",
    "exchange_add",
]

SUMMING = ("reduce_scatter", "all_reduce")
POINT_TO_POINT = ("permute", "exchange", "exchange_add")


@dataclass(frozen=True)
class Step(Generic[End]):
    """One collective, with the types before and after it. It stores nothing for each device.

    Attributes:
        kind: the collective.
        subaxes: those on which the members of a group differ; a member's coordinate on them is its
            place in the group. A permute has none. For an exchange, they are the ones
            that a sender shares with its receiver wherever replicas leave the choice.
        lost: the minor sub-axes that each dimension gives up.
        gained: the sub-axes that become the minor ones of each dimension.
    """

    kind: Kind
    before: End
    after: End
    dtype: DType
    subaxes: SubAxes = ()
    lost: tuple[SubAxes, ...] = ()
    gained: tuple[SubAxes, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in _RULES:
            raise RedistError(f"unknown kind of step {show(self.kind)}; one of {', '.join(_RULES)}")
        nothing = ((),) * len(self.before.shape)
        vars(self).update(lost=self.lost or nothing, gained=self.gained or nothing)
        _require(self, self.before.shape == self.after.shape, "the global shape must stay")
        independent = subaxes.complement(self.subaxes, self.before.mesh.size) is not None
        _require(self, independent, "its sub-axes overlap")
        if on_meshes(self):
            _RULES[self.kind](self)
        else:
            _custom(self)

    @property
    def group_size(self) -> int:
        return subaxes.size(self.subaxes)

    @property
    def local(self) -> bool:
        """Whether each device makes its new tile from its own."""
        return self.kind in ("slice", "unreduce")

    @cached_property
    def ragged(self) -> bool:
        """Whether it is an all-to-all whose messages no padding makes equal, as MPI's may be."""
        if self.kind != "all_to_all" or not on_meshes(self):
            return False
        pairs = zip(self.before.partitions, self.after.partitions, strict=True)
        return any(old.ragged(new) or new.ragged(old) for old, new in pairs)

    @property
    def emptied(self) -> SubAxes:
        """The sub-axes along which an unreduce leaves zeros on all devices but the first."""
        return self.subaxes[sum(map(len, self.lost)) :] if self.kind == "unreduce" else ()

    @cached_property
    def rounds(self: "Step") -> int:
        """How often devices wait for each other. For an uneven exchange, an upper bound."""
        if self.kind != "exchange":
            return 1
        blocks = math.prod(
            a.parts // math.gcd(a.parts, b.parts)
            if a.even and b.even
            else min(a.parts, b.longest // max(a.longest - 1, 1) + 2)
            for a, b in zip(self.before.partitions, self.after.partitions, strict=True)
        )
        return blocks * -(-self.after.mesh.size // self.before.mesh.size)

    @cached_property
    def traffic_bytes(self) -> int:
        """What the busiest device receives."""
        return dtypes.nbytes(self.most_received, self.dtype)

    @cached_property
    def most_received(self) -> int:
        """The elements that the busiest device receives."""
        if self.local:
            return 0
        if self.kind in SUMMING:
            return int(self._summed(self.after.tile_size))
        if self.kind == "exchange_add" or (self.kind == "permute" and not self.after.even):
            return int(self.received().max())
        return bounds.most_missing(self.before, self.after)

    def received(self) -> Ints:
        """The elements received at each position of `after`."""
        if self.kind == "exchange_add":
            return bounds.added(self.before, self.after)
        if not on_meshes(self):
            return bounds.missing(self.before, self.after)
        if self.local:
            return np.zeros(self.after.mesh.size, np.int64)
        if self.kind in SUMMING:
            return np.asarray(self._summed(bounds.held(self.after)))
        if self.kind == "permute":
            senders = permute_source(self.before, self.after, np.arange(self.after.mesh.size))
            moves = self.before.mesh.ids[senders] != self.after.mesh.ids
            return np.where(moves, bounds.held(self.after), 0)
        return bounds.missing(self.before, self.after)

    def _summed(self, tile: int | Ints) -> int | Ints:
        n = self.group_size
        if self.kind == "reduce_scatter":
            return (n - 1) * tile
        return 2 * tile - 2 * tile // n  # as a reduce-scatter and a gather, rounded up

    @property
    def title(self) -> str:
        """The kind, and the axes that it runs over."""
        if self.kind in POINT_TO_POINT:
            return self.kind
        axes = notation.name_axes(subaxes.canonical(self.subaxes), self.before.mesh)
        return f"{self.kind} {notation.format_axes(axes, self.before.mesh)}"

    def __str__(self) -> str:
        return f"{self.title}: {self.before} -> {self.after}"

    def __repr__(self) -> str:
        return f"<Step {self}>"


Steps = tuple[Step, ...]
AnyStep = Step[AnyLayout]


def on_meshes(step: AnyStep) -> TypeGuard[Step]:
    """Whether neither end of the step is a custom layout."""
    return isinstance(step.before, Layout) and isinstance(step.after, Layout)


def regular(steps: Sequence[AnyStep]) -> TypeGuard[Steps]:
    """Whether the steps work on tiles padded to one shape. Only such have chunks, or run on JAX."""
    return all(on_meshes(step) and not step.ragged for step in steps)


def around_crossing(steps: Steps) -> tuple[Steps, Step, Steps]:
    """The one step that leads to another set of devices, with those before and after it."""
    found = [i for i, s in enumerate(steps) if not s.before.mesh.same_devices(s.after.mesh)]
    if len(found) != 1:
        raise RedistError(
            f"the plan changes its set of devices {len(found)} times, and on JAX it may do so "
            "once; make it with redist.plan"
        )
    return steps[: found[0]], steps[found[0]], steps[found[0] + 1 :]


def permute_source(before: Layout, after: Layout, receiver: Number) -> Number:
    """The position in `before` whose tile goes to position `receiver` of `after`.

    Sub-axes that hold replicas on both sides keep their coordinate, so no tile crosses their links.
    The other replica sub-axes of one side become those of the other, which makes the map a
    bijection.
    """
    old, new = subaxes.refine(before.free, after.free), subaxes.refine(after.free, before.free)
    shared = tuple(a for a in old if a in new) + before.sums
    matched = [
        *zip(before.dims, after.dims, strict=True),
        (shared, shared),
        (tuple(a for a in old if a not in new), tuple(a for a in new if a not in old)),
    ]
    source = subaxes.position(
        (there, subaxes.coordinate(here, receiver)) for there, here in matched
    )
    return source + receiver * 0


def _require(step: AnyStep, holds: bool, rule: str) -> None:
    if not holds:
        raise RedistError(f"{step.kind} cannot lead from {step.before} to {step.after}: {rule}")


def _collective(*, loses: bool, gains: bool, sums: bool) -> Callable[[Step], None]:
    """The rule of a collective whose sub-axes leave dimensions, join dimensions, or are summed."""

    def rule(step: Step) -> None:
        _in_groups(step)
        lost, gained = sum(step.lost, ()), sum(step.gained, ())
        _require(step, lost == (step.subaxes if loses else ()), "wrong sub-axes leave")
        # Members are ordered by the sub-axes lost, or else by those gained.
        arrive = sorted(gained) == sorted(lost) if loses else gained == step.subaxes
        _require(step, arrive if gains else not gained, "wrong sub-axes arrive")
        left = subaxes.canonical_set(step.after.sums + (step.subaxes if sums else ()))
        _require(step, step.before.sums == left, "wrong unreduced axes")
        _require(step, not sums or dtypes.summable(step.dtype), f"{step.dtype} cannot be summed")
        _by_minor_subaxes(step, step.after.sums)

    return rule


def _unreduce(step: Step) -> None:
    """Its sub-axes are those that the dimensions lose, and then any free ones."""
    _in_groups(step)
    lost = sum(step.lost, ())
    _require(step, lost == step.subaxes[: len(lost)], "wrong sub-axes leave")
    _require(step, not any(step.gained), "wrong sub-axes arrive")
    sums = subaxes.canonical_set(step.before.sums + step.subaxes)
    _require(step, step.after.sums == sums, "wrong unreduced axes")
    _require(step, dtypes.has_zero(step.dtype), f"{step.dtype} has no zero to add")
    _by_minor_subaxes(step, step.before.sums)


def _in_groups(step: Step) -> None:
    _require(step, step.before.mesh.order == step.after.mesh.order, "the devices must stay")
    _require(step, step.group_size > 1, "it has no sub-axes")
    _require(step, len(step.lost) == len(step.gained) == len(step.before.shape), "wrong rank")


def _by_minor_subaxes(step: Step, kept: SubAxes) -> None:
    """Each dimension changes as `lost` and `gained` say. `kept` are unreduced on both sides."""
    before, after = step.before, step.after
    for d, (out, into) in enumerate(zip(step.lost, step.gained, strict=True)):
        _require(step, not (out and into), f"dimension {d} both loses and gains")
        coarse, fine = (after, before) if out else (before, after)
        minor = subaxes.canonical(coarse.dims[d] + out + into) == fine.dims[d]
        _require(step, minor, f"dimension {d} must change by its minor sub-axes alone")
        whole, cut = coarse.partitions[d], fine.partitions[d]
        nests = whole.nests(cut) or (step.kind == "all_to_all" and whole.ragged(cut))
        _require(step, nests, f"dimension {d}'s partitions must nest")
        kept += coarse.dims[d]
    independent = subaxes.complement(kept + step.subaxes, before.mesh.size) is not None
    _require(step, independent, "its sub-axes overlap those that stay")


def _exchange(step: AnyStep) -> None:
    before, after = step.before, step.after
    _require(step, not any(step.lost + step.gained), "it moves no sub-axes")
    _require(step, before.sums == after.sums, "the unreduced axes must stay")
    same_devices = before.mesh.order == after.mesh.order
    _require(step, same_devices or not before.sums, "partial sums must stay on their devices")


def _custom(step: AnyStep) -> None:
    plain = step.kind in ("exchange", "exchange_add") and not step.subaxes
    _require(step, plain, "a custom layout takes part only in an exchange, without groups")
    _exchange(step)
    src, dst = step.before, step.after
    if step.kind == "exchange_add":  # an element that has no copy is zero
        _require(step, dtypes.has_zero(step.dtype), f"{step.dtype} cannot be summed")
        return
    for part in () if isinstance(src, Layout) else filled(dst):
        if found := coverage.lacking(src.read, part, math.prod(src.shape)):
            raise RedistError(
                f"src {src} lacks element {found[0]}, which device {found[1]} needs for dst "
                f"{dst}; give it to a tile of src, or leave it out of dst"
            )


def _permute(step: Step) -> None:
    _exchange(step)
    _require(step, not step.subaxes, "it has no groups")
    _require(
        step, step.before.partitions == step.after.partitions, "the tiles must keep their shape"
    )
    _require(step, step.before.mesh.size == step.after.mesh.size, "the meshes must be of one size")


_RULES: dict[Kind, Callable[[Step], None]] = {
    "slice": _collective(loses=False, gains=True, sums=False),
    "all_gather": _collective(loses=True, gains=False, sums=False),
    "all_to_all": _collective(loses=True, gains=True, sums=False),
    "reduce_scatter": _collective(loses=False, gains=True, sums=True),
    "all_reduce": _collective(loses=False, gains=False, sums=True),
    "unreduce": _unreduce,
    "permute": _permute,
    "exchange": _exchange,
    "exchange_add": lambda step: _require(step, False, "without a custom layout, copy instead"),
}
