"""The arguments of `redistribute` that mean the same on JAX and on MPI."""

from typing import Any

from redist.synthesis import Options
from redist.typesys import RedistError
from redist.typesys.errors import show

_DEFAULTS = Options.parse()


def checked_options(plan: object, donate: object, options: dict[str, Any]) -> Options:
    if not isinstance(donate, bool):
        raise RedistError(f"donate must be True or False, got {show(donate)}")
    if not options:
        return _DEFAULTS
    chosen = Options.parse(**options)
    if plan is not None:
        raise RedistError(
            f"plan= runs a plan as it is, so it excludes the options {show(options)}; pass them to "
            "redist.plan instead"
        )
    return chosen
