"""`redist.estimate`: the plans of an eager call, and the sums of their figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from redist._jax import across, api, arguments, eager, outputs, packing, shardings, targets
from redist._jax.arguments import Leaf
from redist._jax.request import Request, host
from redist._xla.hlo import HloCollective
from redist.backends.jax.program import Spec
from redist.synthesis import Options
from redist.typesys import Plan, RedistError, Step, indexing
from redist.typesys.mesh import Ints
from redist.typesys.steps import POINT_TO_POINT
from redist.typesys.text.printing import format_bytes, table
from redist.typesys.transfers import Transfers

Move = tuple[Plan, int]  # with the temporaries that are in use while it runs


def estimate(x: Any, dst: Any, **options: Any) -> Estimate:
    """What an eager `redistribute(x, dst, **options)` would take, from shapes alone.

    Args:
        x: a pytree of arrays, or of `ShapeDtypeStruct`s with shardings. Their devices may be those
            of `redist.target_devices`.
        dst: as for `redistribute`.
        **options: `strategy`, `max_temp_bytes` and `topology`, as for `redistribute`.

    Returns:
        An object that prints, with `traffic_bytes`, `sent_bytes`, `network_bytes` and `temp_bytes`.

    >>> import jax, redist
    >>> mesh = jax.make_mesh((4, 2), ("x", "y"))
    >>> x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    >>> redist.estimate({"w": x}, jax.P()).traffic_bytes
    192
    """
    chosen = Options.parse(**options)
    values, tree = jax.tree.flatten(x)
    try:
        places = arguments.per_leaf("dst", dst, x, tree)
        _, leaves = api.describe_all(values, places, [None] * len(values), [], shapes=True)
        return Estimate(*moves_of(leaves, chosen))
    except RedistError as error:
        raise arguments.named(error, x) from None


def moves_of(leaves: Sequence[Leaf | None], options: Options) -> tuple[list[Move], dict[int, int]]:
    """What an eager call runs for these leaves, and the host of each device id in its plans."""
    sides = {side for leaf in leaves if leaf for side in (leaf.sharding, leaf.dst)}
    meshes = {side.mesh for side in sides if isinstance(side, NamedSharding)}
    if (
        len({d.client for m in meshes for d in shardings.devices(m) or () if d in targets.HOSTS})
        > 1
    ):
        raise RedistError(
            "x and dst lie on the devices of several targets, but a job has one list of devices; "
            "take all meshes from one call of target_devices"
        )
    checked, ways = eager.routed(leaves, None, options)
    hosts: dict[int, int] = {}
    for pair in {(request.src.mesh, request.dst.mesh) for _, request in checked.values()}:
        src, dst = (NamedSharding(mesh, Spec()) for mesh in pair)
        for end, mesh in zip(shardings.layouts(src, dst, ()), pair, strict=True):
            hosts.update(zip(end.mesh.order, map(host, shardings.devices(mesh) or ()), strict=True))
    return list(_moves(ways)), hosts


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
