"""Reads the function `via` as pieces. It is the one part of `via=` that needs JAX on MPI too."""
