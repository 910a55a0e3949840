"""`redist.estimate`: the plans of an eager call, and the sums of their figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding

from redist._jax import across, api, eager, outputs, packing, shardings, targets
from redist._jax.arguments import Leaf
from redist._jax.request import Request, host
from redist._jax.via import ends, itinerary
from redist._jax.via.itinerary import Leg
from redist._jax.via.trees import ViaTrees
from redist._xla.hlo import HloCollective
from redist.backends.jax.program import Spec
from redist.synthesis.options import checked_options
from redist.typesys import Plan, RedistError, Step, indexing
from redist.typesys.mesh import Ints
from redist.typesys.steps import POINT_TO_POINT
from redist.typesys.text.printing import format_bytes, table
from redist.typesys.transfers import Transfers

Move = tuple[Plan, int]  # with the temporaries that are in use while it runs


def estimate(x: Any, dst: Any, via: Any = None, **options: Any) -> Estimate:
    """What an eager `redistribute(x, dst, **options)` would take, from shapes alone.

    Args:
        x: a pytree of arrays, or of `ShapeDtypeStruct`s with shardings. Their devices may be those
            of `redist.target_devices`.
        dst, via: as for `redistribute`.
        **options: `strategy`, `max_temp_bytes` and `topology`, as for `redistribute`.

    Returns:
        An object that prints, with `traffic_bytes`, `sent_bytes`, `network_bytes` and `temp_bytes`.

    >>> import jax, redist
    >>> mesh = jax.make_mesh((4, 2), ("x", "y"))
    >>> x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    >>> redist.estimate({"w": x}, jax.P()).traffic_bytes
    192
    """
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(x)):
        raise RedistError(
            "estimate sizes an eager call, but x is traced, and shows no devices; call it outside "
            "jit, on arrays or on ShapeDtypeStructs with shardings"
        )
    chosen = replace(checked_options(None, False, options, via), frugal=via is not None)
    trees, programs = api.trees_of(x, via), list[list[Leg]]()
    try:
        trees.describe(dst, None, None, shapes=True)
        _check_targets(jax.tree.leaves([x, dst]))
        if isinstance(trees, ViaTrees):
            leaves, changed = ends.parted(trees.sources, trees.wanted)
            jobs = itinerary.routed(trees.sources, changed, chosen).jobs.values()
            programs = [[each.leg for each in batch] for job in jobs for batch in job]
        else:
            leaves = trees.leaves
        checked, ways = eager.routed(leaves, None, chosen)
    except RedistError as error:
        raise trees.named(error) from None
    pairs = {(request.src.mesh, request.dst.mesh) for _, request in checked.values()}
    pairs |= {(leg.src.sharding.mesh, leg.dst.sharding.mesh) for legs in programs for leg in legs}
    return Estimate([*_moves(ways), *_of_pieces(programs)], _hosts(pairs))


def _check_targets(given: list[Any]) -> None:
    sides = (getattr(each, "sharding", each) for each in given)
    meshes = {side.mesh for side in sides if isinstance(side, NamedSharding)}
    devices = (device for mesh in meshes for device in shardings.devices(mesh) or ())
    if len({device.client for device in devices if device in targets.HOSTS}) > 1:
        raise RedistError(
            "x and dst lie on the devices of several targets, but a job has one list of devices; "
            "take all meshes from one call of target_devices"
        )


def _hosts(pairs: set[tuple[Any, Any]]) -> dict[int, int]:
    """The host of each device id in the plans between these meshes."""
    hosts: dict[int, int] = {}
    for pair in pairs:
        src, dst = (NamedSharding(mesh, Spec()) for mesh in pair)
        for end, mesh in zip(shardings.layouts(src, dst, ()), pair, strict=True):
            hosts.update(zip(end.mesh.order, map(host, shardings.devices(mesh) or ()), strict=True))
    return hosts


def _of_pieces(programs: list[list[Leg]]) -> Iterator[Move]:
    for legs in programs:
        temp = sum(leg.shared_bytes for leg in legs) if legs[1:] else legs[0].temp_bytes
        yield from ((leg.run.move.plan, temp) for leg in legs)


def _moves(ways: dict[eager.Way, eager.Checked]) -> Iterator[Move]:
    for leaf, request in (ways["staying"] | ways["copies"]).values():
        sent = request.sent(leaf.aval)
        plan = eager.exchange(sent.shape, sent.dtype, request.src, request.dst)
        yield _alone(leaf, request, plan, request.converted_bytes(leaf.aval))
    single = dict(ways["program"])
    for group, members in eager.small_groups(single):
        if array := packing.packed(members):
            plan, temp = _in_a_program(*array)
            temp += 2 * sum(member.tile_bytes for member in members)
            yield plan, min(temp, array.request.budget or temp)  # or they go one by one
            single = {i: each for i, each in single.items() if i not in group}
    for leaf, request in single.values():
        yield _alone(leaf, request, *_in_a_program(leaf.aval, request))
    leaving = {i: (leaf.aval, request) for i, (leaf, request) in ways["crossing"].items()}
    for group, crossings in across.grouped(leaving) if leaving else ():
        plans = {i: crossing.plan for i, crossing in zip(group, crossings, strict=True)}
        apart = (
            across.buffers_of(*leaving[i]).temp_bytes(p.steps, p.schedule) for i, p in plans.items()
        )
        temp = sum(apart) * min(len(group), 2)  # a group's messages are joined too
        yield from (_alone(*ways["crossing"][i], plan, temp) for i, plan in plans.items())


def _alone(leaf: Leaf, request: Request, plan: Plan, temp: int) -> Move:
    """A result is copied into its device layout once the move is over."""
    return plan, max(temp, outputs.rearranging_bytes(leaf, request))


def _in_a_program(aval: Any, request: Request) -> Move:
    plan, buffers = request.program_plan(aval, request.platform)
    return plan, buffers.temp_bytes(plan.steps, plan.schedule) if plan.steps else 0


class Estimate:
    """The figures of plans that run in turn. Each is that of the device where it is largest.

    Attributes:
        traffic_bytes, sent_bytes: what a device receives, and what it sends.
        network_bytes: what it receives from other hosts.
        temp_bytes: a bound on its memory besides the sources and the results.
    """

    def __init__(self, moves: Sequence[Move], hosts: Mapping[int, int]) -> None:
        self._figures: list[Counter[int]] = [Counter(), Counter(), Counter()]
        for plan, count in Counter(plan for plan, _ in moves).items():
            far = plan.by_device((step.after.mesh, _from_afar(step, hosts)) for step in plan.steps)
            for total, own in zip(self._figures, (plan.received(), plan.sent(), far), strict=True):
                total.update({device: count * n for device, n in own.items()})
        busiest = (max(total.values(), default=0) for total in self._figures)
        self.traffic_bytes, self.sent_bytes, self.network_bytes = busiest
        self.temp_bytes = max((temp for _, temp in moves), default=0)

    def __repr__(self) -> str:
        rows = [["", "busiest device", "all devices"]]
        for name, total in zip(
            ("received", "sent", "from other hosts"), self._figures, strict=True
        ):
            rows.append([name, *map(format_bytes, (max(total.values(), default=0), total.total()))])
        return "\n".join(table([*rows, ["temporaries", format_bytes(self.temp_bytes), ""]], "<>>"))


def _from_afar(step: Step, hosts: Mapping[int, int]) -> Ints:
    """The elements that each position of `after` receives from other hosts."""
    old, new = step.before.mesh, step.after.mesh
    there, here = ([hosts[device] for device in mesh.order] for mesh in (old, new))
    total = np.zeros(new.size, np.int64)
    if step.local or len({*there, *here}) == 1:
        return total
    if step.kind not in POINT_TO_POINT:
        kind, received = step.kind.replace("_", "-"), tuple(step.received().tolist())
        groups = tuple(map(tuple, indexing.groups(step).tolist()))
        collective = HloCollective(kind, "", received, 1, (), np.ones(new.size, bool), groups)
        return np.array(collective.from_other_hosts(here))
    if {*there}.isdisjoint(here):
        return step.received()
    rows = Transfers.of(step, equal=True)
    sender, receiver = old.positions(rows.sender), new.positions(rows.receiver)
    np.add.at(total, receiver, rows.size * (np.take(there, sender) != np.take(here, receiver)))
    return total
