"""`redist.load` and `redist.save`, which hand a call to the JAX or the MPI front end."""

from typing import Any


def load(source: Any, dst: Any, via: Any = None, comm: Any = None, **options: Any) -> Any:
    """Read stored arrays into the layouts `dst`. Over all processes, each byte is read once.

    Args:
        source: the path of a `.safetensors` file, of a folder with `model.safetensors` or
            `model.safetensors.index.json`, or of a `.npy` file. Or a tree of stored arrays, each
            anything with `shape`, `dtype` and slicing; an HDF5 or Zarr group is such a tree.
        dst: as for `redistribute`. Without `via`, a tree names the arrays that are to be read.
        via: as for `redistribute`. It gets the tree, or a dict of a checkpoint's tensors by name.
        comm: an mpi4py communicator. All its ranks must call, and each gets its tiles.
        **options: as for `redistribute`. `max_temp_bytes` also bounds each process's buffers on
            the host, by default to 256 MiB.

    Raises:
        RedistError: in every process, for bad input and for whatever keeps one from reading.
    """
    if comm is None:
        from redist._storage import on_jax

        return on_jax.load(source, dst, via, options)
    from redist._storage import on_mpi

    return on_mpi.load(source, dst, via, comm, options)


def save(
    target: Any, x: Any, via: Any = None, src: Any = None, comm: Any = None, **options: Any
) -> None:
    """Write `x`, or `via(x)`, to storage. All processes that hold any of it must call.

    Args:
        target: a path as for `load`, where an earlier checkpoint stays whole until the new one is.
            Or a tree of stored arrays like the results, which are written in place. A process that
            passes None leaves the writing to the others, as serial HDF5 needs.
        x: an array or a tree of arrays. With `comm`, this rank's tiles.
        via: as for `redistribute`. In a checkpoint, a leaf's name is its keys, joined by dots.
        src: with `comm`, the layouts of `x`.
        comm: an mpi4py communicator.
        **options: as for `load`.

    Raises:
        RedistError: in every process, for bad input and for whatever keeps one from writing.
    """
    if comm is None:
        from redist._storage import on_jax

        return on_jax.save(target, x, via, src, options)
    from redist._storage import on_mpi

    return on_mpi.save(target, x, via, src, comm, options)
