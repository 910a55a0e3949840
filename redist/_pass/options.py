"""The options of the pass, checked once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from redist.synthesis import Options, options
from redist.typesys.errors import RedistError, show

NAMES = ("constraints", "max_memory_bytes", *options.NAMES)
_CONSTRAINTS = ("keep", "hint")


@dataclass(frozen=True)
class PassOptions:
    """Those of the search, and those for the `planner` of each reshard."""

    planner: Options
    constraints: str
    max_memory_bytes: int | None

    @classmethod
    def parse(cls, **given: Any) -> PassOptions:
        options.check_names(given, NAMES)
        constraints, limit = given.pop("constraints", "keep"), given.pop("max_memory_bytes", None)
        if not (isinstance(constraints, str) and constraints in _CONSTRAINTS):
            raise RedistError(
                f"constraints must be one of {show(_CONSTRAINTS)}, got {show(constraints)}"
            )
        return cls(
            Options.parse(**given).not_in_place("the compiler pass"),
            constraints,
            options.in_bytes(limit, "max_memory_bytes"),
        )

    @property
    def limits(self) -> dict[str, int]:
        """Those on memory that the user has set, by name."""
        names = ("max_temp_bytes", "max_memory_bytes")
        return {name: self[name] for name in names if self[name] is not None}

    def __getitem__(self, name: str) -> Any:
        return getattr(self.planner if name in options.NAMES else self, name)
