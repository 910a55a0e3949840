"""Under `jax.distributed`, the processes of an eager call see that they have made the same one.

They meet on every call, since none can know whether the others' arguments are the last ones again.
A process that refuses a call must leave the very meeting that the others come to, or its later
calls would pair with their earlier ones. So who meets is read from the unchecked arguments.
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from redist import typesys
from redist._jax import arguments, planners, shardings
from redist._jax.arguments import AtLeaf
from redist.backends.jax import carrier, compat, store
from redist.synthesis.options import Options
from redist.typesys import Layout, Plan, RedistError
from redist.typesys.text import planfile

_WHOLE, _VALUES = "call", "values"  # the other topics are the places of leaves


class Share(NamedTuple):
    """One leaf's share of a call.

    Attributes:
        words: the move that it asks for.
        devices: those that take part in it.
        on_host: whether each of their processes brings the whole array.
    """

    words: str
    devices: Sequence[Any]
    on_host: bool = False


class Terms:
    """What the processes of a call must agree on. A share within one process is left out."""

    def __init__(self, plans: Sequence[Plan], options: Options, shares: dict[int, Share]) -> None:
        groups = {i: shardings.processes(share.devices) for i, share in shares.items()}
        groups = {i: group for i, group in groups.items() if len(group) > 1}
        own = jax.process_index()
        if any(own in group for group in groups.values()):
            planners.join(False)
        self._on_host = [i for i, group in groups.items() if shares[i].on_host and own in group]
        code = store.digest([list(groups), [planfile.dumps(plan) for plan in plans]])
        self._topics = {_WHOLE: f"{len(groups)} array(s) and {plans[:1] or options} (#{code[:12]})"}
        self._topics |= {str(i): shares[i].words for i in groups}

    def check(self, processes: Sequence[int], values: Sequence[Any] = ()) -> None:
        """Raises in all of the `processes`, or in none."""
        if len(processes) < 2 or jax.process_index() not in processes:
            return
        contents = {f"{i} {_VALUES}": store.contents(values[i]) for i in self._on_host}
        if dispute := store.compare(processes, self._topics | contents):
            place = dispute.topic.split()[0]
            error = RedistError(explain(dispute))
            raise AtLeaf(int(place), error) if place.isdigit() else error


def involved(x: Any, dst: Any, src: Any, plan: object = None, *, paired: bool = True) -> list[int]:
    """The processes that meet for a call, if this is one of them. The arguments may be wrong.

    Unless leaves are `paired` with their targets, as they are not under `via`, any may go to any.
    """
    if not jax.distributed.is_initialized():
        return []
    leaves, tree = jax.tree.flatten(x)
    context = compat.context_mesh()

    def named(given: Any) -> frozenset[Any]:
        return frozenset(_named(each, context) for each in jax.tree.leaves(given)) - {None}

    moves = None
    if paired:
        with contextlib.suppress(RedistError):
            targets, sources = (arguments.per_leaf("", each, x, tree) for each in (dst, src))
            moves = [
                (leaf, named(target), named(source))
                for leaf, target, source in zip(leaves, targets, sources, strict=True)
                if target is not None
            ]
    if moves is None:
        moves = list(itertools.product(leaves or [None], [named(dst)], [named(src)]))
    sides = {(_sharding(leaf), *ends) for leaf, *ends in moves}
    found = sorted({process for each in sides for process in _spanned(*each, plan is None)})
    return found if jax.process_index() in found else []


def _sharding(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _named(given: Any, context: Any) -> Any:
    """The mesh or the one device that an argument names."""
    given = getattr(given, "sharding", given)
    if isinstance(given, NamedSharding | Layout):
        given = given.mesh
    if isinstance(given, jax.P | AbstractMesh):
        return None if context.empty else context
    if isinstance(given, Sharding) and given.num_devices == 1:
        [given] = given.device_set
    return given if isinstance(given, Mesh | typesys.Mesh | jax.Device) else None


@functools.lru_cache(maxsize=256)
def _spanned(
    own: NamedSharding | None, targets: frozenset[Any], sources: frozenset[Any], narrows: bool
) -> list[int]:
    """The processes of a move from the sharding `own`, or none if it stays within one."""
    meshes = [m for m in (own and own.mesh, *targets, *sources) if isinstance(m, Mesh)]
    known = next(
        (d for m in meshes for d in m.devices.flat if d), jax.devices()[0]
    ).client.devices()

    def members(named: Any) -> frozenset[Any]:
        if isinstance(named, typesys.Mesh):
            return frozenset(device for device in known if device.id in named)
        return frozenset(named.devices.flat if isinstance(named, Mesh) else [named]) - {None}

    receivers = frozenset[Any]().union(*map(members, targets))
    if own and isinstance(own.mesh, Mesh):
        sources = frozenset([(shardings.narrowed(own, receivers) if narrows else own).mesh])
    sets = set(map(members, targets | sources))
    devices: Collection[Any] = frozenset().union(*sets)
    if len(shardings.processes(devices)) < 2:
        return []
    if len(sets) > 1 and len({device.platform for device in devices}) == 1:
        devices = carrier.program_devices(devices)
    return shardings.processes(devices)


def withdraw(processes: Sequence[int], reason: BaseException) -> None:
    """In the place of `Terms.check`: pass on a failure that may be this process's alone."""
    if processes:
        store.leave(processes, str(reason) or type(reason).__name__)


def explain(dispute: store.Dispute) -> str:
    topic, words = dispute
    if topic == store.LEFT:
        [(process, reason)] = words.items()
        return f"process {process} has refused this call: {reason}"
    if topic == store.LATE:
        return (
            f"the processes {list(words)} have not made this call within "
            f"{store.PATIENCE_MS // 60_000} minutes; make the same call in every process"
        )
    own = jax.process_index() if jax.process_index() in words else min(words)
    others = [process for process, word in words.items() if word != words[own]]
    if topic.endswith(_VALUES):
        return (
            f"x is on the host, and has other values in the processes {others} than in process "
            f"{own}; give all the same, or join their tiles with "
            "jax.make_array_from_process_local_data"
        )
    return (
        f"process {own} has {words[own]}, but the processes {others} have another plan, such as "
        f"{words[others[0]]}; give all the same arguments"
    )
