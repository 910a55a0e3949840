"""A 3-D FFT by pencils over MPI, checked against numpy.fft.fftn.

    mpirun -n 4 python examples/fft_mpi.py --shape 64 60 50

Each rank holds a pencil: all of one dimension, and a part of the other two. It transforms along
that dimension, and redist turns the pencils so that the next dimension is whole.
"""

import argparse

import numpy as np
from mpi4py import MPI

import redist
from redist.backends.mpi import prepare


def main() -> None:
    parser = argparse.ArgumentParser(description="A 3-D FFT by pencils over MPI.")
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 60, 50))
    shape = tuple(parser.parse_args().shape)

    comm = MPI.COMM_WORLD
    mesh = redist.Mesh(dict(zip("pq", MPI.Compute_dims(comm.size, 2), strict=True)))
    along_z, along_y, along_x = (
        redist.Layout(mesh, shape, spec, split="balanced")
        for spec in [("p", "q", None), ("p", None, "q"), (None, "p", "q")]
    )

    # Only the check needs the whole array; a real code would make its own tile alone.
    rng = np.random.default_rng(0)
    whole = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    tile = whole[along_z.index(comm.rank)]

    with (
        prepare(redist.plan(along_z, along_y, "complex128", topology="mpi"), comm) as z_to_y,
        prepare(redist.plan(along_y, along_x, "complex128", topology="mpi"), comm) as y_to_x,
    ):
        tile = z_to_y(np.fft.fft(tile, axis=2))
        tile = y_to_x(np.fft.fft(tile, axis=1))
        tile = np.fft.fft(tile, axis=0)

    expected = np.fft.fftn(whole)[along_x.index(comm.rank)]
    error = comm.allreduce(np.abs(tile - expected).max(initial=0), MPI.MAX)
    if not error < 1e-10 * np.sqrt(whole.size):
        raise SystemExit(f"the FFT differs from numpy.fft.fftn by {error:.1e}")
    if comm.rank == 0:
        print(f"FFT of {shape} on {mesh} equals numpy.fft.fftn to within {error:.1e}")


if __name__ == "__main__":
    main()
