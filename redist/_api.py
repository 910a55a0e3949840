"""`redist.plan`, and `redist.redistribute`, which hands a call to the JAX or the MPI front end."""

from dataclasses import replace
from typing import Any

from redist.synthesis import Plan, synthesize
from redist.synthesis.options import checked_options
from redist.typesys import RedistError


def plan(
    src: Any, dst: Any, dtype: Any = None, *, via: Any = None, op: str = "copy", **options: Any
) -> Any:
    """Find a memory-bounded way from one layout to another. It needs no devices.

    Args:
        src: the `Layout` or `CustomLayout` that the array has.
        dst: the one that it should have.
        dtype: the element type, such as "float32", "bf16" or a NumPy dtype. It is required.
        via: a function as for `redistribute`. `src` and `dtype` may then be trees like its
            argument, and `dst` one like its result. Such a plan is for MPI and the reference.
        op: "copy", or "add" to sum the copies of each element, as for `redistribute`.
        **options: `strategy` is "auto" (the quickest under the cost model), "collectives" (native
            collectives with the least traffic), "exchange" (every block straight to its receiver),
            "direct" (an exchange as one copy, on CPU devices) or "in_place" (in the source's
            memory). `max_temp_bytes` bounds each device's temporaries. `topology` is "cpu" (the
            default), "gpu", "tpu", "mpi" or a `Topology`.

    >>> from redist import Layout, Mesh
    >>> mesh = Mesh({"x": 2, "y": 3})
    >>> src, dst = Layout(mesh, (6,), ["x"]), Layout(mesh, (6,), ["y"])
    >>> [step.kind for step in plan(src, dst, "float32", strategy="collectives").steps]
    ['slice', 'permute', 'all_gather']
    """
    chosen = replace(checked_options(None, False, {"op": op, **options}, via), portable=True)
    if via is None:
        return synthesize(src, dst, dtype, chosen)
    from redist._via import planning

    return planning.plan(src, dst, dtype, via, chosen)


def redistribute(
    x: Any,
    dst: Any,
    *,
    src: Any = None,
    comm: Any = None,
    plan: Plan | None = None,
    donate: bool = False,
    out: Any = None,
    via: Any = None,
    op: str = "copy",
    **options: Any,
) -> Any:
    """Lay `x` out as `dst`, exactly, with no tile on the way larger than the source's or target's.

    On JAX it works eagerly and under `jit`, `grad`, `jvp`, `vmap`, `scan` and `checkpoint`.

    Args:
        x: an array or a pytree of arrays. With `comm`, this rank's tile on the host.
        dst: a `NamedSharding`, a `Layout`, or a `PartitionSpec` on `jax.set_mesh`'s mesh, else on
            that of `x`; or an array, a `ShapeDtypeStruct` or a `Format`, whose sharding, dtype and
            device layout the result takes; or a `Mesh`, on which `x` keeps its spec. For a pytree,
            also a tree of those shaped like `x` or like its top levels; None leaves a leaf alone.
            With `comm`, a `Layout`, a `CustomLayout` or a `redist.Mesh`.
        src: how `x` lies now, as a sharding, a spec or a layout. On JAX it is found if left out.
        comm: an mpi4py communicator, whose ranks are the device ids. All of them must call.
        plan: a plan to run as it is, from `redist.plan` or `redist.tune`. It excludes the options.
        donate: give up `x`. Eagerly on JAX, each source is deleted as soon as it has been moved.
        out: arrays like the results, in a tree like `x`. Eagerly on JAX the results take over their
            memory, and they are deleted. With `comm` they are filled, and are the results.
        via: a function in `jax.numpy` that rearranges and casts the elements of whole arrays. The
            result is `via(x)`, which is built nowhere else. `dst` and `out` are trees like that.
        op: "add" sums the copies of each element that `src` has, in ghost cells and in tiles that
            overlap. Replicas along unused mesh axes count once. Ghost cells of `dst` become zero.
        **options: `strategy`, `max_temp_bytes` and `topology`, as for `redist.plan`. The topology
            is by default that of the devices or the communicator.

    Returns:
        The values, carrying `dst`. With `comm`, this rank's new tile.

    Raises:
        RedistError: for bad input, before anything is moved or deleted. Any other exception from
            an eager call on JAX with `donate` or `out` has the attribute `partial`: a tree like
            `x`, with each leaf's result or else its source; with `via`, `(sources, results)`.

    >>> import jax, redist
    >>> mesh = jax.make_mesh((4, 2), ("x", "y"))
    >>> x = jax.device_put(jax.numpy.ones((8, 8)), jax.NamedSharding(mesh, jax.P("x", "y")))
    >>> print(jax.typeof(redist.redistribute(x, jax.P(None, ("y", "x")))))
    float32[8,8@(y,x)]
    """
    if not (isinstance(op, str) and op == "copy"):
        options["op"] = op
    if comm is not None:
        from redist import _mpi

        return _mpi.redistribute(
            x, dst, src=src, comm=comm, via=via, plan=plan, donate=donate, out=out, **options
        )

    try:
        from redist._jax import api
    except ModuleNotFoundError as error:
        if error.name != "jax":
            raise
        raise RedistError("without comm=, redistribute needs JAX, which is not installed") from None
    return api.redistribute(x, dst, src, out, via, plan, donate, options)
