"""What `redist explain` says around each plan."""

import math

from redist._cli.logs import Sightings
from redist._cli.reshards import Reshard
from redist.typesys import Plan, dtypes, pictures, volumes
from redist.typesys.report import format_bytes

NOTHING = 'The log has no "Involuntary full rematerialization" warning.'

REMEDY = """\
To run such plans in place of XLA's, change jax.jit(f) to redist.jit(f).
To find the line behind each reshard, print(redist.audit(f, *args))."""


def heading(number: int, total: int, reshard: Reshard, sightings: Sightings) -> str:
    times = "once" if sightings.count == 1 else f"{sightings.count} times, first"
    lines = [
        f"Reshard {number} of {total}, seen {times} in {sightings.first}",
        *(f"  in {operation}" for operation in sightings.operations),
        *(f"  {note}" for note in reshard.notes),
    ]
    return "\n".join(map(pictures.printable, lines))


def comparison(plan: Plan) -> str:
    """A last row for the plan's totals: what replicating the array takes."""
    whole = math.prod(plan.src.shape)
    received = dtypes.nbytes(whole - int(volumes.held(plan.src).min()), plan.dtype)
    held = format_bytes(whole * plan.dtype.itemsize)
    return f"XLA replicates the array: a device receives {format_bytes(received)} and holds {held}."
