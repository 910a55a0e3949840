"""Checks that run on every rank of an mpirun. tests/test_mpi.py starts them."""
