"""An eager move within one set of devices, as one compiled program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import compat, moves, primitive, shardings
from redist._jax.moves import Move
from redist.typesys import dtypes


@functools.lru_cache(maxsize=1024)
def single(aval: ShapedArray, move: Move) -> Callable[[jax.Array], jax.Array]:
    """A program has one device order, the source's. If the target has another, the plan still
    brings each device the tile that it is to have, and only the result's label is put right."""
    settled = in_source_order(move, aval)
    program: Callable[[jax.Array], jax.Array] = compile_for(
        functools.partial(primitive.bind, settled), [aval], [move.src], settled.dst
    )
    if settled.dst.mesh == move.dst.mesh:
        return program
    return lambda x: compat.relabel(program(x), aval, move.dst)


def in_source_order(move: Move, aval: ShapedArray) -> Move:
    order = compat.device_order(move.src)
    dst = shardings.on_mesh(move.dst, shardings.on_devices(move.dst.mesh, order))
    return replace(move, dst=dst, plan=moves.plan_for(move, aval, order[0].platform))


def compile_for(
    fun: Callable[..., Any], avals: Sequence[ShapedArray], src: Sequence[NamedSharding], dst: Any
) -> Any:
    operands = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
        for aval, sharding in zip(avals, src, strict=True)
    ]

    def redistribute(*arrays: jax.Array) -> Any:  # its name shows in profiles
        return fun(*arrays)

    with compat.no_context():
        jitted = jax.jit(redistribute, out_shardings=dst)
        program = jitted.lower(*operands).compile()
    # JAX 0.10 mislabels the memory layout of int4 and the like, which only `jit` forgives.
    return compat.no_context()(jitted) if dtypes.bits(avals[0].dtype) < 8 else program
