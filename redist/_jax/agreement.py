"""Under `jax.distributed`, see that the processes of an eager move have the same plans.

With different ones, they would hang in a collective, or swap the wrong boxes.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from redist.backends.jax import compat, program
from redist.typesys import Plan, RedistError

# Never evicted, so that either all processes skip a check or none does.
_agreed: set[tuple[frozenset[int], bytes]] = set()


def check(plans: Sequence[Plan], devices: Iterable[Any]) -> None:
    """Collective over the processes that have any of `devices`, the first time for these plans."""
    leaders = {device.process_index: device for device in devices}
    if len(leaders) == 1 or jax.process_index() not in leaders:
        return
    digest = hashlib.sha256("".join(plan.to_json() for plan in plans).encode()).digest()
    if (key := (frozenset(leaders), digest)) in _agreed:
        return
    processes = sorted(leaders)
    with compat.no_context():
        digests = program.from_each([leaders[p] for p in processes], np.frombuffer(digest, "u1"))
    if others := [p for p, d in zip(processes, digests, strict=True) if d.tobytes() != digest]:
        raise RedistError(
            f"process {jax.process_index()} has {plans[0]!r}, but the processes {others} have "
            "another plan; give all the same arguments and the same versions of redist and "
            "z3-solver, or plan once and pass that as plan="
        )
    _agreed.add(key)
