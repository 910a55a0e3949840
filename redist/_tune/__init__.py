"""`redist.tune`: race candidate plans on the machine that will run them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from redist._tune import progress, race
from redist._tune.testbed import Stopwatch, Testbed
from redist.synthesis import Plan
from redist.typesys import AnyLayout

__all__ = ["tune"]


def tune(
    src: AnyLayout, dst: AnyLayout, dtype: Any = None, comm: Any = None, **options: Any
) -> Plan[Any]:
    """Time plans, chunk sizes and MPI methods on the real devices, and return the fastest.

    It allocates a source and a target tile on each device. With `comm`, or under
    `jax.distributed`, all processes call it together and get the same plan.

    Args:
        src: the layout that the array has.
        dst: the layout that it should have.
        dtype: the element type. It is required.
        comm: an mpi4py communicator to race on. By default, JAX's devices with the meshes' ids.
        **options: as for `redist.plan`. Every candidate keeps within `max_temp_bytes`.

    >>> import redist
    >>> from redist import Layout
    >>> mesh = redist.Mesh({"x": 2})
    >>> src, dst = Layout(mesh, (64, 64), ("x", None)), Layout(mesh, (64, 64), (None, "x"))
    >>> best = tune(src, dst, dtype="float32")
    >>> best.dst == dst
    True
    """
    with (
        open_testbed(src, dst, dtype, comm, options) as testbed,
        progress.progress(shown=testbed.leads) as report,
    ):
        return testbed.plans[race.race(len(testbed.plans), Stopwatch(testbed), report)]


def open_testbed(
    src: Any, dst: Any, dtype: Any, comm: Any, options: dict[str, Any]
) -> AbstractContextManager[Testbed]:
    """Each side imports its framework only when it is the one in use."""
    if comm is None:
        from redist._tune import on_jax

        return on_jax.testbed(src, dst, dtype, options)
    from redist._tune import on_mpi

    return on_mpi.testbed(src, dst, dtype, options, comm)
