"""The JAX back end: plans as `shard_map` and `lax` collectives. `redist.redistribute` uses it."""

from redist.backends.jax.program import run, run_tile

__all__ = ["run", "run_tile"]
