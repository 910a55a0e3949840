"""The ends of a call's pieces, and their refusals. A call has a list of places: its sources, and
after them its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import arguments
from redist._jax.arguments import Leaf
from redist._jax.eager import Checked
from redist._jax.request import Request
from redist.backends.jax.program import Spec
from redist.typesys import RedistError
from redist.typesys.via.arrays import Pieced

Sources = Sequence[Leaf | None]  # None for what is no array
Changed = Mapping[int, tuple[Pieced, Leaf]]  # the results that have pieces, by their places
Read = dict[tuple[int, Any], tuple[Leaf, Request]]  # sources, by their places and a result's mesh


class ResultLeaf(NamedTuple):
    """A result: its pieces, or the place of the source that it is. Without a leaf, that stays."""

    made: Pieced | int
    leaf: Leaf | None


def leaf_for(made: Pieced, dst: Any, near: NamedSharding | None = None) -> Leaf:
    """That of a result, as if it lay whole on the host, or as `near`."""
    return Leaf(ShapedArray(made.shape, made.dtype), made.shape, near, bool(near), dst, None)


def parted(sources: Sources, wanted: Sequence[ResultLeaf]) -> tuple[Sources, Changed]:
    """The leaves of the results that are whole sources, in their places, and the others."""
    whole = [leaf if isinstance(made, int) else None for made, leaf in wanted]
    placed = enumerate(wanted, len(sources))
    changed = {j: (made, leaf) for j, (made, leaf) in placed if leaf and isinstance(made, Pieced)}
    return [None] * len(sources) + whole, changed


def checked(
    sources: Sources, changed: Changed, requested: Callable[[Leaf], Request]
) -> tuple[Checked, Read]:
    """The results, and each source as if it were to be replicated on their meshes."""
    results, read = {}, {}
    for j, (made, leaf) in changed.items():
        with arguments.at_leaf(j):
            results[j] = leaf, (request := requested(leaf))
            _check("dst", request.dst, request)
        whole = NamedSharding(request.dst.mesh, Spec())
        for i in made.sources:
            if (source := sources[i]) and (i, whole.mesh) not in read:
                with arguments.at_leaf(i):
                    source = source._replace(dst=whole)
                    read[i, whole.mesh] = source, (request := requested(source))
                    _check("x", request.src, request)
    return results, read


def _check(name: str, sharding: NamedSharding, request: Request) -> None:
    if sharding.spec.unreduced or sharding.spec.reduced or sharding.mesh.manual_axes:
        raise RedistError(
            f"via changes whole values outside any shard_map, but {name} is {sharding.spec} on "
            f"{sharding.mesh.abstract_mesh}; use a call of redistribute without via for that part"
        )
    if sharding.memory_kind not in (None, "device"):
        raise RedistError(
            f"via changes arrays in device memory or in NumPy, but {name} is in "
            f"{sharding.memory_kind} memory; use a call of redistribute without via for that part"
        )
    if request.direct:
        raise RedistError('strategy="direct" copies whole tiles, so it excludes via')
