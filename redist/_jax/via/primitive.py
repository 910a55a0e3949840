"""The primitive that puts results together from pieces, with its rules for types, derivatives and
batching. Its transpose is the same pieces in reverse, adding."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.sharding import Mesh

from redist._jax import primitive
from redist._jax.via import lowering
from redist._jax.via.lowering import Assembly
from redist.backends.jax import compat, conversion
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Cast, Loop, Piece

assemble_p = compat.Primitive("redistribute_via")
assemble_p.multiple_results = True


def bind(assembly: Assembly, *operands: Any) -> list[jax.Array]:
    meshes = (side.mesh for side in assembly.targets + assembly.sources)
    placed = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    witness = placed and compat.device_witness(placed, None)
    return list(assemble_p.bind(*operands, assembly=assembly, devices=witness))


def _types(*operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    return list(map(compat.array_type, assembly.avals, assembly.targets))


def reading(
    assembly: Assembly, operands: Sequence[Any], like: Sequence[Any], **changes: Any
) -> list[jax.Array]:
    """The results of a changed `assembly`, from only those `operands` that its pieces read."""
    assembly = replace(assembly, **changes)
    read = {piece.source for made in assembly.results for piece in made.pieces}
    used = {i: k for k, i in enumerate(i for i in range(len(operands)) if i in read)}
    results = tuple(
        made._replace(
            pieces=tuple(p._replace(source=used.get(p.source, p.source)) for p in made.pieces)
        )  # type: ignore[arg-type]
        for made in assembly.results
    )
    assembly = replace(assembly, sources=tuple(assembly.sources[i] for i in used), results=results)
    like = [like[i] for i in used] if like and assembly.unknown == "src" else like
    return bind(assembly, *(operands[i] for i in used), *like)


def _inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def _jvp(primals: Any, tangents: Any, *, assembly: Assembly, devices: Any) -> tuple[Any, Any]:
    """A piece with more than a cast is no longer linear. Its elements and their tangents then go
    as they are, and JAX differentiates the arithmetic where they arrive."""
    results, count = bind(assembly, *primals), len(assembly.sources)
    like = list(primals[:count] if assembly.unknown == "src" else primals[count:])
    operands, sources, linear = list(tangents[:count]), list(assembly.sources), {}
    for j, (made, dst) in enumerate(zip(assembly.results, assembly.targets, strict=True)):
        plain, computed = [], defaultdict(list)
        for piece in made.pieces if _inexact(made.dtype) else ():
            if isinstance(piece.source, bytes) or type(operands[piece.source]) is ad.Zero:
                continue
            if piece.chain in ((), (Cast(made.dtype),)):
                plain.append(piece)
            else:
                computed[piece.chain, primals[piece.source].dtype].append(piece._replace(chain=()))
        for (chain, dtype), some in computed.items():
            raw = {
                "results": (Pieced(made.shape, dtype, tuple(some)),),
                "targets": (dst,),
                "adds": True,
            }
            ends = [reading(assembly, x[:count], like, **raw) for x in (primals, tangents)]
            _, tangent = jax.jvp(functools.partial(conversion.apply, chain), *ends)
            if type(tangent) is not ad.Zero:
                plain += [_in_place(piece, len(operands)) for piece in some]
                operands, sources, like = (
                    [*operands, tangent],
                    [*sources, dst],
                    like and like + ends[0],
                )
        if plain or assembly.unknown == "dst":
            linear[j] = made._replace(pieces=tuple(plain))

    found = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    if linear:
        whole = all(_size(made) == math.prod(made.shape) for made in linear.values())
        moved = reading(
            assembly,
            operands,
            like,
            sources=tuple(sources),
            targets=tuple(assembly.targets[j] for j in linear),
            results=tuple(linear.values()),
            adds=assembly.adds or not whole,
        )
        found = [dict(zip(linear, moved, strict=True)).get(j, zero) for j, zero in enumerate(found)]
    return results, found


def _size(made: Pieced) -> int:
    return sum(math.prod(piece.shape) for piece in made.pieces)


def _in_place(piece: Piece, source: int) -> Piece:
    """From an operand like the result, the elements that `piece` writes."""
    loops = tuple(loop._replace(read=loop.write) for loop in piece.loops)
    return Piece(source, piece.write, piece.write, loops).merged()


def _transpose(cotangents: Any, *operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    count = len(assembly.sources)
    back: list[list[Piece]] = [[] for _ in range(count)]
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands[:count]]
    for j, made in enumerate(assembly.results):
        for piece in made.pieces if type(cotangents[j]) is not ad.Zero else ():
            if isinstance(piece.source, int) and ad.is_undefined_primal(operands[piece.source]):
                chain = (Cast(types[piece.source].dtype),) if piece.chain else ()
                back[piece.source].append(piece.reverse._replace(source=j, chain=chain))
    wanted = [i for i in range(count) if back[i]]
    like = (
        [operands[count + i] for i in wanted]
        if assembly.unknown == "src" and operands[count:]
        else []
    )
    found = wanted and reading(
        assembly,
        cotangents,
        like,
        sources=assembly.targets,
        targets=tuple(assembly.sources[i] for i in wanted),
        results=tuple(Pieced(types[i].shape, types[i].dtype, tuple(back[i])) for i in wanted),
        unknown="dst" if like else assembly.unknown and "src",
        adds=True,
    )
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Any, dims: Any, *, assembly: Assembly, devices: Any) -> Any:
    """The batch is one more loop around every piece."""
    if all(d is None for d in dims):
        return bind(assembly, *operands), [None] * len(assembly.results)
    names = tuple(axis.explicit_mesh_axis or axis.spmd_name or ())
    batched = [
        batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis)
        if d is None
        else jnp.moveaxis(x, d, 0)
        for x, d in zip(operands, dims, strict=True)
    ]

    def stacked(made: Pieced) -> Pieced:
        def around(piece: Piece) -> Piece:
            read = (
                math.prod(batched[piece.source].shape[1:]) if isinstance(piece.source, int) else 0
            )
            loop = Loop(axis.size, read, math.prod(made.shape))
            return piece._replace(loops=(loop, *piece.loops)).merged()

        return Pieced(
            (axis.size, *made.shape), made.dtype, tuple(map(around, made.pieces * bool(axis.size)))
        )

    sources, targets = (
        tuple(primitive.with_batch(side, 0, 0, names) for side in sides)
        for sides in (assembly.sources, assembly.targets)
    )
    results = tuple(map(stacked, assembly.results))
    made = bind(replace(assembly, sources=sources, targets=targets, results=results), *batched)
    return made, [0] * len(made)


assemble_p.def_abstract_eval(_types)
ad.primitive_jvps[assemble_p] = _jvp
ad.primitive_transposes[assemble_p] = _transpose
batching.fancy_primitive_batchers[assemble_p] = _batch
compat.register_lowering(assemble_p, lowering.lower, cacheable=True)
