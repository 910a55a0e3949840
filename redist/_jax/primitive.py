"""The primitive, with its rules for types, derivatives and batching.

It is linear in its first operand. Where the source is unknown until the program is compiled, so is
the target of the transpose: the primal then goes along as a second operand, `like`, whose value is
never read, and the gradient is laid out as it is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching
from jax.sharding import Mesh, NamedSharding

from redist._jax import lowering, shardings
from redist._jax.request import Request
from redist.backends.jax import compat
from redist.backends.jax.compilers import cpu
from redist.typesys import RedistError
from redist.typesys.ghosts import Halos

redistribute_p = compat.Primitive("redistribute")
# The same in a `shard_map`, where JAX must lower each call in its place, to show what is around it.
_manual_p = compat.Primitive("redistribute")
_manual_p.def_impl(redistribute_p.bind)


def bind(request: Request, x: Any, *like: Any) -> jax.Array:
    sides = () if request.dst.mesh.manual_axes else (request.dst, request.src)
    placed = [side for side in sides if isinstance(side.mesh, Mesh)]
    witness = compat.device_witness(placed[0].mesh, request.host_kind) if placed else None
    primitive = redistribute_p if sides else _manual_p
    result: jax.Array = primitive.bind(x, *like, request=request, devices=witness)
    return result


def _type(x: ShapedArray, *like: ShapedArray, request: Request, devices: Any) -> Any:
    result = compat.array_type(request.result(x), request.dst)
    return result.update(manual_axis_type=x.manual_axis_type)


def _jvp(primals: Any, tangents: Any, *, request: Request, devices: Any) -> tuple[Any, Any]:
    (x, *like), tangent = primals, tangents[0]
    result = bind(request, x, *like)
    if type(tangent) is ad.Zero or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if request.unknown and not like:
        request, like = replace(request, ties=tuple(range(x.ndim))), [x]
    return result, bind(request, tangent, *like)


def _transpose(cotangent: Any, x: Any, *like: Any, request: Request, devices: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(like))
    back = replace(
        request,
        src=shardings.cotangent(request.dst),
        dst=shardings.cotangent(request.src),
        options=replace(request.options, strategy="in_place")
        if request.in_place
        else request.options,
        plan=None,
        dtype=None if request.dtype is None else x.aval.dtype,
        # `linear_transpose` has no primal to go by, so its result is laid out as its type says.
        unknown="dst" if request.unknown == "src" and like else request.unknown and "src",
    )
    if halos := request.halos:  # filling and adding trade places
        back = replace(back, halos=Halos(halos.dst, halos.src, not halos.adds))
    return [bind(back, cotangent, *like), *[None] * len(like)]


def _batch(
    axis: Any, operands: Any, dims: Any, *, request: Request, devices: Any
) -> tuple[Any, Any]:
    (x, *like), (dim, *like_dim) = operands, dims
    if all(d is None for d in dims):
        return bind(request, *operands), None
    if dim is None:
        x, dim = batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    names = tuple(axis.explicit_mesh_axis or axis.spmd_name or ())
    if request.plan is not None and names:
        raise RedistError(
            f"plan = {request.plan!r} is for one array, and vmap splits a batch of them over "
            f"{names}; leave out plan, or plan for the whole batch outside vmap"
        )
    src, dst = (with_batch(side, x.ndim - 1, dim, names) for side in (request.src, request.dst))
    if request.plan is not None:
        # Without the spare tile, each member would cost a pass over the whole batch.
        plan = request.plan.batched(dim, x.shape[dim], recast=cpu.widens_to_write(x.dtype))
        request = replace(request, src=src, dst=dst, plan=plan)
        return jax.jit(lambda x: bind(request, x))(x), dim  # which brings a split batch to `src`

    if halos := request.halos:
        halos = halos._replace(src=halos.src.batched(dim), dst=halos.dst.batched(dim))
        request = replace(request, halos=halos)
    ties = [d + (d >= dim) for d in request.ties]
    if like and like_dim[0] is not None:
        ties.insert(like_dim[0], dim)
    left = [d + (d >= dim) for d in request.batch] + [dim] * bool(request.unknown and not names)
    return bind(
        replace(request, src=src, dst=dst, ties=tuple(ties), batch=tuple(left)), x, *like
    ), dim


def with_batch(side: NamedSharding, rank: int, dim: int, names: tuple[str, ...]) -> NamedSharding:
    axes = shardings.entries(side, rank)
    for name in names:
        if name not in side.mesh.axis_names or name in sum(axes, ()):
            raise RedistError(
                f"vmap splits its batch over mesh axis {name!r}, so src and dst must have that "
                f"axis and leave it free, but one is {side.spec} on {dict(side.mesh.shape)}"
            )
    return shardings.with_entries(side, (*axes[:dim], names, *axes[dim:]))


for _each in (redistribute_p, _manual_p):
    _each.def_abstract_eval(_type)
    ad.primitive_jvps[_each] = _jvp
    ad.primitive_transposes[_each] = _transpose
    batching.fancy_primitive_batchers[_each] = _batch
    compat.register_lowering(_each, lowering.lower, cacheable=_each is redistribute_p)
