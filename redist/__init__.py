"""redist: type-directed, memory-bounded redistribution of arrays, on JAX and MPI."""

import importlib
from typing import TYPE_CHECKING, Any

from redist import backends
from redist._api import plan, redistribute
from redist._version import __version__ as __version__
from redist.synthesis import Plan, Topology
from redist.typesys import CustomLayout, Layout, Mesh, RedistError

if TYPE_CHECKING:
    from redist._audit.api import audit
    from redist._estimate import estimate
    from redist._jax.targets import target_devices
    from redist._pass.entry.api import enabled, jit, suggest
    from redist._storage.api import load, save
    from redist._tune import tune
    from redist._verify import verify

__all__ = [
    "CustomLayout",
    "Layout",
    "Mesh",
    "Plan",
    "RedistError",
    "Topology",
    "audit",
    "backends",
    "enabled",
    "estimate",
    "jit",
    "load",
    "plan",
    "redistribute",
    "save",
    "suggest",
    "target_devices",
    "tune",
    "verify",
]

# Loaded on first use, so that `import redist` loads none of JAX, Z3, mpi4py and Hypothesis.
_LAZY = {
    "audit": "_audit.api",
    "enabled": "_pass.entry.api",
    "estimate": "_estimate",
    "jit": "_pass.entry.api",
    "load": "_storage.api",
    "save": "_storage.api",
    "suggest": "_pass.entry.api",
    "target_devices": "_jax.targets",
    "tune": "_tune",
    "verify": "_verify",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("redist.testing")
    if name not in _LAZY:
        raise AttributeError(f"module 'redist' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"redist.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__", "testing"]
