"""The primitive that puts results together from pieces, with its rules for types, derivatives and
batching. Its transpose is the same pieces in reverse, adding."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching
from jax.sharding import Mesh, NamedSharding

from redist._jax import primitive
from redist._jax.via import lowering
from redist._jax.via.lowering import Assembly
from redist._via import arithmetic
from redist.backends.jax import compat, conversion
from redist.typesys import RedistError
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Loop, Piece

Operands = Mapping[int, tuple[Any, NamedSharding]]  # by the number that pieces know them by

assemble_p = compat.Primitive("redistribute_via")
assemble_p.multiple_results = True


def bind(assembly: Assembly, *operands: Any) -> list[jax.Array]:
    meshes = (side.mesh for side in assembly.targets + assembly.sources)
    placed = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    witness = placed and compat.device_witness(placed, None)
    return list(assemble_p.bind(*operands, assembly=assembly, devices=witness))


def _types(*operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    return list(map(compat.array_type, assembly.avals, assembly.targets))


def bind_read(
    assembly: Assembly, operands: Operands, like: Mapping[int, Any] | None = None
) -> list[jax.Array]:
    """Bind `assembly` to those `operands` that its pieces read, with what is `like` them or, if
    those are unknown, like its results."""
    read = sorted({i for made in assembly.results for i in made.sources})
    numbers = {i: k for k, i in enumerate(read)}
    sources = tuple(operands[i][1] for i in read)
    results = tuple(made.renumbered(numbers) for made in assembly.results)
    models = [like[i] for i in (like if assembly.unknown == "dst" else read)] if like else []
    assembly = replace(assembly, sources=sources, results=results)
    return bind(assembly, *(operands[i][0] for i in read), *models)


def _jvp(primals: Any, tangents: Any, *, assembly: Assembly, devices: Any) -> tuple[Any, Any]:
    """Casts and scales are linear, and shifts drop out. Through other arithmetic, elements and
    their tangents go as they are, and JAX differentiates it where they arrive."""
    results, count = bind(assembly, *primals), len(assembly.sources)
    like = dict(enumerate(primals[:count] if assembly.unknown == "src" else primals[count:]))
    given, changes = (
        dict(enumerate(zip(x, assembly.sources, strict=False))) for x in (primals, tangents)
    )
    linear = {}
    for j, (made, dst) in enumerate(zip(assembly.results, assembly.targets, strict=True)):
        pieces, computed = [], defaultdict(list)
        for piece in made.pieces if jnp.issubdtype(made.dtype, jnp.inexact) else ():
            if isinstance(i := piece.source, bytes) or type(tangents[i]) is ad.Zero:
                continue
            slope = arithmetic.without_shifts(piece.chain)
            if arithmetic.transposed(slope, primals[i].dtype) is None:
                computed[piece.chain, primals[i].dtype].append(piece._replace(chain=()))
            else:
                pieces.append(piece._replace(chain=slope))
        for (chain, dtype), some in computed.items():
            raw = (Pieced(made.shape, dtype, tuple(some)),)
            arrival = replace(assembly, results=raw, targets=(dst,), adds=True)
            x, dx = (bind_read(arrival, each, like) for each in (given, changes))
            _, tangent = jax.jvp(functools.partial(conversion.apply, chain), x, dx)
            pieces += [_in_place(piece, len(changes)) for piece in some]
            like |= {len(changes): x[0]} if like else {}
            changes[len(changes)] = tangent, dst
        if pieces or assembly.unknown == "dst":
            linear[j] = made._replace(pieces=tuple(pieces))

    moved = {}
    if linear:
        gaps = any(_size(made) < math.prod(made.shape) for made in linear.values())
        targets, adds = tuple(assembly.targets[j] for j in linear), assembly.adds or gaps
        assembly = replace(assembly, targets=targets, results=(*linear.values(),), adds=adds)
        moved = dict(zip(linear, bind_read(assembly, changes, like), strict=True))
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [moved.get(j, zero) for j, zero in enumerate(zeros)]


def _size(made: Pieced) -> int:
    return sum(piece.size for piece in made.pieces)


def _in_place(piece: Piece, source: int) -> Piece:
    """From an operand like the result, the elements that `piece` writes."""
    loops = tuple(loop._replace(read=loop.write) for loop in piece.loops)
    return Piece(source, piece.write, piece.write, loops).merged()


def _transpose(cotangents: Any, *operands: Any, assembly: Assembly, devices: Any) -> list[Any]:
    back, count = defaultdict(list), len(assembly.sources)
    for j, made in enumerate(assembly.results):
        for piece in made.pieces if type(cotangents[j]) is not ad.Zero else ():
            if isinstance(i := piece.source, int) and ad.is_undefined_primal(operands[i]):
                chain = arithmetic.transposed(piece.chain, operands[i].aval.dtype)
                if chain is None:
                    raise RedistError("via has arithmetic that is not linear, and so no transpose")
                back[i].append(piece.reverse._replace(source=j, chain=chain))
    if not back:
        return [None] * len(operands)
    # `linear_transpose` has no primals to go by, so its results are laid out as their types say.
    told = assembly.unknown == "src" and operands[count:]
    like = {i: operands[count + i] for i in back} if told else {}
    types = {i: operands[i].aval for i in back}
    reverse = replace(
        assembly,
        targets=tuple(assembly.sources[i] for i in back),
        results=tuple(Pieced(a.shape, a.dtype, tuple(back[i])) for i, a in types.items()),
        unknown="dst" if like else assembly.unknown and "src",
        adds=True,
    )
    given = dict(enumerate(zip(cotangents, assembly.targets, strict=True)))
    gradients = dict(zip(back, bind_read(reverse, given, like), strict=True))
    return [gradients.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Any, dims: Any, *, assembly: Assembly, devices: Any) -> Any:
    """The batch is one more loop around every piece."""
    if all(d is None for d in dims):
        return bind(assembly, *operands), [None] * len(assembly.results)

    def leading(x: Any, d: int | None) -> Any:
        if d is None:
            return batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis)
        return jnp.moveaxis(x, d, 0)

    batched = list(map(leading, operands, dims))
    sizes: dict[int | bytes, int] = {i: math.prod(x.shape[1:]) for i, x in enumerate(batched)}

    def stacked(made: Pieced) -> Pieced:
        size, each = math.prod(made.shape), made.pieces if axis.size else ()
        pieces = tuple(p.inside(Loop(axis.size, sizes.get(p.source, 0), size)) for p in each)
        return Pieced((axis.size, *made.shape), made.dtype, pieces)

    names = tuple(axis.explicit_mesh_axis or axis.spmd_name or ())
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
