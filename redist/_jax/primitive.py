"""The primitive, with its rules for types, derivatives and batching.

It is linear in its first operand. Where the source is unknown until the program is compiled, so is
the target of the transpose: the primal then goes along as a second operand, `like`, whose value is
never read, and the gradient is laid out as it is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import Mesh, NamedSharding

from redist._jax import compat, lowering, shardings
from redist._jax.moves import Move
from redist.typesys import RedistError

redistribute_p = Primitive("redistribute")


def bind(move: Move, x: Any, *like: Any) -> jax.Array:
    placed = [side for side in (move.dst, move.src) if isinstance(side.mesh, Mesh)]
    witness = compat.device_witness(placed[0].mesh, move.host_kind) if placed else None
    result: jax.Array = redistribute_p.bind(x, *like, move=move, devices=witness)
    return result


def _type(x: ShapedArray, *like: ShapedArray, move: Move, devices: Any) -> Any:
    return compat.array_type(x, move.dst)


def _jvp(primals: Any, tangents: Any, *, move: Move, devices: Any) -> tuple[Any, Any]:
    (x, *like), tangent = primals, tangents[0]
    result = bind(move, x, *like)
    if type(tangent) is ad.Zero:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if move.unknown and not like:
        move, like = replace(move, ties=tuple(range(x.ndim))), [x]
    return result, bind(move, tangent, *like)


def _transpose(cotangent: Any, x: Any, *like: Any, move: Move, devices: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * (1 + len(like))
    back = replace(
        move,
        src=shardings.cotangent(move.dst),
        dst=shardings.cotangent(move.src),
        plan=None,
        # `linear_transpose` has no primal to go by, so its result is laid out as its type says.
        unknown="dst" if move.unknown == "src" and like else move.unknown and "src",
    )
    return [bind(back, cotangent, *like), *[None] * len(like)]


def _batch(axis: Any, operands: Any, dims: Any, *, move: Move, devices: Any) -> tuple[Any, Any]:
    (x, *like), (dim, *like_dim) = operands, dims
    if all(d is None for d in dims):
        return bind(move, *operands), None
    if dim is None:
        x, dim = batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    names = tuple(axis.explicit_mesh_axis or axis.spmd_name or ())
    if move.plan is not None and names:
        raise RedistError(
            f"plan = {move.plan!r} is for one array, and vmap splits a batch of them over "
            f"{names}; leave out plan, or plan for the whole batch outside vmap"
        )
    src, dst = (_with_batch(side, x.ndim - 1, dim, names) for side in (move.src, move.dst))
    if move.plan is not None:
        move = replace(move, src=src, dst=dst, plan=move.plan.batched(dim, x.shape[dim]))
        return jax.jit(lambda x: bind(move, x))(x), dim  # which brings a split batch to `src`

    ties = [d + (d >= dim) for d in move.ties]
    if like and like_dim[0] is not None:
        ties.insert(like_dim[0], dim)
    left = [d + (d >= dim) for d in move.batch] + [dim] * bool(move.unknown and not names)
    return bind(replace(move, src=src, dst=dst, ties=tuple(ties), batch=tuple(left)), x, *like), dim


def _with_batch(side: NamedSharding, rank: int, dim: int, names: tuple[str, ...]) -> NamedSharding:
    axes = shardings.entries(side, rank)
    for name in names:
        if name not in side.mesh.axis_names or name in sum(axes, ()):
            raise RedistError(
                f"vmap splits its batch over mesh axis {name!r}, so src and dst must have that "
                f"axis and leave it free, but one is {side.spec} on {dict(side.mesh.shape)}"
            )
    return shardings.with_entries(side, (*axes[:dim], names, *axes[dim:]))


redistribute_p.def_abstract_eval(_type)
ad.primitive_jvps[redistribute_p] = _jvp
ad.primitive_transposes[redistribute_p] = _transpose
batching.fancy_primitive_batchers[redistribute_p] = _batch
compat.hide_parameter(redistribute_p, "devices")
compat.register_lowering(redistribute_p, lowering.lower)
