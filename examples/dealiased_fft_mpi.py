"""The square of a field without aliasing, by the 3/2 rule over MPI, checked against NumPy.

    mpirun -n 4 python examples/dealiased_fft_mpi.py --shape 64 60 50

A dimension is padded with zeros in the move that makes it whole, and truncated in the move that
splits it again. So the zeros and the dropped modes never travel.
"""

import argparse
import functools
from typing import Any

import numpy as np

import redist

# The spectrum, and then the pencils along x, y and z.
SPECS = ("p", None, "q"), (None, "p", "q"), ("p", None, "q"), ("p", "q", None)


def resized(spectrum: Any, axis: int, size: int) -> Any:
    """With `size` modes along `axis`. The highest lie in the middle, where zeros go or modes do."""
    xp, old = spectrum.__array_namespace__(), spectrum.shape[axis]
    kept = min(old, size)
    low, _, high = xp.split(spectrum, [(kept + 1) // 2, old - kept // 2], axis)
    zeros = xp.zeros([size - kept if d == axis else n for d, n in enumerate(low.shape)], low.dtype)
    return xp.concatenate([low, zeros, high], axis)


def layouts(mesh: redist.Mesh, shape: tuple[int, ...]) -> list[redist.Layout]:
    """Each has one more dimension padded."""
    shapes = ([3 * n // 2 if d < k else n for d, n in enumerate(shape)] for k in range(4))
    return [
        redist.Layout(mesh, *each, split="balanced") for each in zip(shapes, SPECS, strict=True)
    ]


def turn(src: redist.Layout, dst: redist.Layout, axis: int) -> Any:
    via = functools.partial(resized, axis=axis, size=dst.shape[axis])
    return redist.plan(src, dst, "complex128", via=via, topology="mpi")


def main() -> None:
    from mpi4py import MPI

    from redist.backends.mpi import prepare

    parser = argparse.ArgumentParser(description="A dealiased square by pencils over MPI.")
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 60, 50))
    shape = tuple(parser.parse_args().shape)

    comm = MPI.COMM_WORLD
    mesh = redist.Mesh(dict(zip("pq", MPI.Compute_dims(comm.size, 2), strict=True)))
    ends = layouts(mesh, shape)
    pads = [prepare(turn(ends[d], ends[d + 1], d), comm) for d in range(3)]
    truncations = [prepare(turn(ends[d + 1], ends[d], d), comm) for d in range(3)]

    # Only the check needs the whole array; a real code would make its own tile alone.
    whole = np.fft.fftn(np.random.default_rng(0).normal(size=shape), norm="forward")
    tile = whole[ends[0].index(comm.rank)]
    for d in range(3):
        tile = np.fft.ifft(pads[d](tile), axis=d, norm="forward")
    tile = tile**2
    for d in reversed(range(3)):
        tile = truncations[d](np.fft.fft(tile, axis=d, norm="forward"))

    modes = np.ix_(*(np.fft.fftfreq(n, 1 / n).round().astype(int) for n in shape))
    padded = np.zeros(ends[3].shape, complex)
    padded[modes] = whole
    expected = np.fft.fftn(np.fft.ifftn(padded, norm="forward") ** 2, norm="forward")[modes]
    error = np.abs(tile - expected[ends[0].index(comm.rank)]).max(initial=0)
    if not (error := comm.allreduce(error, MPI.MAX)) < 1e-12:
        raise SystemExit(f"the square differs from NumPy's by {error:.1e}")
    if comm.rank == 0:
        print(f"dealiased square of {shape} on {mesh} equals NumPy's to within {error:.1e}")


if __name__ == "__main__":
    main()
