"""Runs plans on NumPy tiles over MPI. It needs mpi4py: `pip install 'redist[mpi]'`."""

try:
    import mpi4py  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("redist's MPI back end needs mpi4py: pip install 'redist[mpi]'")
    raise

from redist.backends.mpi.move import prepare

__all__ = ["prepare"]
