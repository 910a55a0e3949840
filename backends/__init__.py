"""The back ends: `reference` (NumPy), `jax` and `mpi`. Each runs a plan and plans nothing."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # On first use, so that nobody pays for a framework that they do not run on.
    if name in ("reference", "jax", "mpi"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
