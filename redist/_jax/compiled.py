"""An eager move within one set of devices, as one compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import agreement, primitive, shardings
from redist._jax.request import Request
from redist.backends.jax import compat
from redist.backends.jax.program import cached

Arrays = Sequence[jax.Array]


class Compiled:
    """`fun` compiled to take arrays of types `avals` to their targets by `group`, a request each.

    A program has one device order, the source's. If the target has another, the plan still brings
    each device the tile that it is to have, and only the result's label needs putting right.
    """

    def __init__(
        self, fun: Callable[..., Arrays], avals: Sequence[ShapedArray], group: Sequence[Request]
    ) -> None:
        self.avals, self.targets = avals, [request.dst for request in group]
        self.reordered = target_in_source_order(group[0]).mesh != group[0].dst.mesh
        self.on_cpu = group[0].platform == "cpu"
        operands = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=r.src, weak_type=aval.weak_type)
            for aval, r in zip(avals, group, strict=True)
        ]

        def redistribute(*arrays: jax.Array) -> Arrays:  # its name shows in profiles
            return tuple(fun(*arrays))

        self.jitted = jax.jit(redistribute, out_shardings=tuple(map(target_in_source_order, group)))
        with compat.no_context():
            self.program = self.jitted.lower(*operands).compile()

    def __call__(self, *arrays: jax.Array) -> Arrays:
        # `jit` finds the program compiled above, and makes another for any other order in memory.
        with compat.no_context():
            results: Arrays = self.jitted(*arrays)
        if self.on_cpu:  # JAX 0.10's runtime deadlocks with some 32 collective programs in flight
            results[0].block_until_ready()
        if self.reordered:
            return list(map(compat.relabel, results, self.avals, self.targets))
        return results


@cached
def single(aval: ShapedArray, request: Request) -> Callable[[jax.Array], jax.Array]:
    settled = settle(request, aval)
    program = Compiled(lambda x: [primitive.bind(settled, x)], [aval], [request])
    return lambda x: program(x)[0]


def settle(request: Request, aval: ShapedArray) -> Request:
    """`request` with its plan made, as a program on the source's devices sees it."""
    plan = request.plan_for(aval, request.platform)
    agreement.check([plan], compat.device_order(request.src))
    return replace(request, dst=target_in_source_order(request), plan=plan)


def target_in_source_order(request: Request) -> NamedSharding:
    mesh = shardings.on_devices(request.dst.mesh, compat.device_order(request.src))
    return shardings.on_mesh(request.dst, mesh)
