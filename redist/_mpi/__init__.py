"""The MPI front end: `redist.redistribute` with `comm=`. It never imports JAX."""

from redist._mpi.front import redistribute

__all__ = ["redistribute"]
