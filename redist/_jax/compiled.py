"""An eager move within one set of devices, as one compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import primitive, shardings
from redist._jax.request import Request
from redist.backends.jax import compat
from redist.backends.jax.program import cached

Arrays = Sequence[jax.Array]


class Compiled:
    """`fun` compiled to take arrays of types `avals` to their targets by `group`, a request each.

    A program has one device order, the source's. If the target has another, the plan still brings
    each device the tile that it is to have, and only the result's label needs putting right.

    The results take the memory of old arrays if it `overwrites`, or of the sources if it `updates`.
    """

    def __init__(
        self,
        fun: Callable[..., Arrays],
        avals: Sequence[ShapedArray],
        group: Sequence[Request],
        overwrites: bool = False,
        updates: bool = False,
    ) -> None:
        self.results = [request.result(aval) for aval, request in zip(avals, group, strict=True)]
        self.targets = [request.dst for request in group]
        self.outputs = tuple(map(target_in_source_order, group))
        self.reordered = self.outputs[0].mesh != group[0].dst.mesh

        def redistribute(arrays: Arrays, old: Arrays) -> Arrays:  # its name shows in profiles
            return tuple(fun(*arrays))

        self.jitted = jax.jit(
            redistribute,
            out_shardings=self.outputs,
            donate_argnums=int(not updates),
            keep_unused=True,
        )
        operands = tuple(map(_struct, avals, (request.src for request in group)))
        old = tuple(map(_struct, self.results, self.outputs)) if overwrites else ()
        with compat.no_context():
            self.program = self.jitted.lower(operands, old).compile()

    def __call__(self, arrays: Arrays, old: Sequence[jax.Array | None] = ()) -> Arrays:
        """The results, in the memory of any `old` arrays, which are donated."""
        given = zip(old, self.results, self.outputs, strict=False)
        donated = tuple(compat.laid_out(y, aval, side) for y, aval, side in given if y is not None)
        # `jit` finds the program compiled above, and makes another for any other order in memory.
        with compat.no_context():
            results: Arrays = self.jitted(tuple(arrays), donated)
        if self.reordered:
            return list(map(compat.relabel, results, self.results, self.targets))
        return results


def _struct(aval: ShapedArray, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


@cached
def single(
    aval: ShapedArray, request: Request, overwrites: bool, updates: bool = False
) -> Compiled:
    settled = settle(request, aval)
    return Compiled(lambda x: [primitive.bind(settled, x)], [aval], [request], overwrites, updates)


def settle(request: Request, aval: ShapedArray) -> Request:
    """`request` with its plan made, as a program on the source's devices sees it."""
    if request.halos:
        plan = request.halo_move(aval, request.platform).plan
    else:
        plan, _ = request.program_plan(aval, request.platform)  # a given one is fitted in lowering
    return replace(request, dst=target_in_source_order(request), plan=request.plan or plan)


def target_in_source_order(request: Request) -> NamedSharding:
    mesh = shardings.on_devices(request.dst.mesh, compat.device_order(request.src))
    return shardings.on_mesh(request.dst, mesh)
