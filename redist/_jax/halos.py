"""A `src` or a `dst` that is a halo: its inner layout gives the sharding, and `Halos` the rest."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress
from typing import Any

from redist._jax import shardings
from redist._jax.arguments import Leaf
from redist._jax.request import Request
from redist.typesys import Layout, RedistError, dtypes
from redist.typesys.custom.layout import halo_of
from redist.typesys.errors import show
from redist.typesys.ghosts import Ghosts, Halos


def inner(name: str, end: Any) -> Any:
    """The layout of a halo. Any other end stays as it is."""
    if (halo := _halo(end)) is None:
        return end
    if not halo.inner.even or any(compress(halo.inner.dims, halo.clip)):
        raise RedistError(
            f"{name} = {end} has tiles that differ in shape or in their ghost cells, which JAX "
            "cannot represent; give it sizes that the mesh divides and clip=False, or run it on MPI"
        )
    return halo.inner


def around(leaf: Leaf, dst: Any, src: Any) -> Leaf:
    """`leaf` with the ghost cells of these ends, and the shape of the array without any."""
    if not (_halo(dst) or _halo(src)):
        return leaf
    old, new = (_ghosts(end, leaf.aval.ndim) for end in (src, dst))
    if halo := _halo(src):
        if leaf.shape != (held := old.added(halo.shape, halo.inner)):
            raise RedistError(
                f"src = {src} has tiles of shape {src.tile_shape}, which make up an array of shape "
                f"{held}, but x has shape {leaf.shape}; if x has no ghost cells, leave out src"
            )
        leaf = leaf._replace(shape=halo.shape)
    return leaf._replace(halos=Halos(old, new)) if old.any or new.any else leaf


def attached(request: Request, leaf: Leaf) -> Request:
    """`request` with the leaf's halos, if they go with all that it asks."""
    if leaf.halos is None:
        return request
    here, there = (shardings.devices(side.mesh) for side in (request.src, request.dst))
    halos = leaf.halos._replace(adds=leaf.halos.adds or request.options.op == "add")
    if halos.adds and not dtypes.has_zero(leaf.aval.dtype):
        raise RedistError(f'op="add" needs numbers, but x has dtype {leaf.aval.dtype}')
    if request.unknown and request.budget is not None:
        raise RedistError(
            f"only the compiler can tell how x, of type {leaf.aval}, lies; to fill a halo within "
            "max_temp_bytes, pass src= or use Explicit axes"
        )
    strategy = request.options.strategy
    for asked, what in (
        (here and there and {*here} != {*there}, "a move to other devices"),
        (request.has_sums, "partial sums"),
        (request.host_kind, "host memory"),
        (request.converts(leaf.aval), f"a change of dtype to {request.dtype}"),
        (request.plan, f"plan = {show(request.plan)}"),
        (strategy not in ("auto", "exchange"), f'strategy="{strategy}"'),
    ):
        if asked:
            raise RedistError(
                f"on JAX, a halo does not go with {what}; do that in a call of its own, on the "
                "array without ghost cells"
            )
    return replace(request, halos=halos, options=replace(request.options, op="copy"))


def _halo(end: Any) -> Any:
    halo = halo_of(end)
    return halo if halo and isinstance(halo.inner, Layout) else None


def _ghosts(end: Any, rank: int) -> Ghosts:
    """The data of PRNG keys has one more dimension than their layout."""
    halo = _halo(end)
    given = zip(halo.widths, halo.periodic, halo.clip, strict=True) if halo else ()
    dims = [(0, 0, False) if clip else (*widths, ring) for widths, ring, clip in given]
    return Ghosts((*dims, *[(0, 0, False)] * (rank - len(dims))), not halo or halo.corners)
