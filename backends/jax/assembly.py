"""Eager programs that write pieces into results: from arrays on the same devices, or from NumPy.

Like `CrossMesh`, each takes an array for every piece, the results so far, which it donates, and
the table of origins.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.host import pieces as host
from redist.backends.jax import carrier, compat, conversion, pieces, program
from redist.backends.jax.compilers import platforms
from redist.backends.jax.cross_mesh import Tiles
from redist.backends.jax.devices import Devices
from redist.backends.jax.pieces import PieceRun, Sharded
from redist.backends.jax.program import Spec
from redist.typesys import chunks, interop
from redist.typesys.chunks import Chunks

Runner = Callable[..., list[jax.Array]]


def from_devices(
    runs: Sequence[PieceRun], sources: Sequence[Sharded], targets: Sequence[Sharded]
) -> Runner:
    """Sources on another mesh of the same devices enter as stacks of their tiles."""
    seen = [_seen_on(targets[0].sharding.mesh, side) for side in sources]

    def written(devices: Devices, platform: str, given: Any, tiles: Tiles, table: Any) -> Any:
        origins = [pieces.origins_of(run, table, i) for i, run in enumerate(runs)]
        return pieces.run(runs, given, tiles, targets, origins, devices, platform)

    compiled = _compiled(written, [side.sharding.spec for side in seen], targets)
    return lambda arrays, old, table: compiled(_laid_out(arrays, seen), old, table)


def _seen_on(mesh: Any, side: Sharded) -> Sharded:
    if side.sharding.mesh == mesh:
        return side
    tile, spec = side.tile_shape, program.spec_on(mesh, side.sharding, side.aval.ndim)
    shape = (*(mesh.size * n for n in tile[:1]), *tile[1:])
    return Sharded(side.aval.update(shape=shape), NamedSharding(mesh, spec))


def from_host(piece: PieceRun, target: Sharded) -> Runner:
    """Each device is given its part of one piece, chunk by chunk."""
    move, mesh, dtype = piece.move, target.sharding.mesh, target.aval.dtype
    own, stacked = carrier.own_devices(mesh), carrier.stacked(mesh)

    def written(devices: Devices, platform: str, given: Any, tiles: Tiles, *place: Any) -> Any:
        origin, start = pieces.origins_of(piece, place[0], 0)[1], place[1]
        form = piece.writer(tiles[0], given, origin, devices, platform)
        box = conversion.apply(move.before, given[0])
        sent, held = (platforms.lowering_for(platform, each) for each in (box.dtype, dtype))
        return [held.decode(form.write(start, sent.encode(box)).finished(target.tile_shape), dtype)]

    compiled = _compiled(written, stacked.spec, [target])

    def run(arrays: Sequence[Any], tiles: Any, table: Any) -> Any:
        dst, held = move.plan.dst, move.dtypes[0]
        origin = tuple(pieces.origins_of(piece, table, 0)[0])
        box = host.ViewAt(move.source, origin, dst.shape).within(np.asarray(arrays[0]))
        for start, extent in Chunks(dst.tile_shape, move.plan.schedule.chunk or dst.tile_shape):
            rows = [np.zeros((1, *extent), held) for _ in own]
            for row, device in zip(rows, own, strict=True):
                part = box[dst.index(device) or ...][chunks.box(start, extent) or ...]
                row[0, ...][tuple(map(slice, part.shape)) or ...] = part
            stack = compat.array_type(ShapedArray((mesh.size, *extent), held), stacked)
            given = rows and compat.from_host(stack, stacked, rows, own)
            tiles = compiled(given, tiles, table, list(start))
        return tiles

    return run


def _compiled(written: Callable[..., Any], specs: Any, targets: Sequence[Sharded]) -> Runner:
    """`written` on every device of the results' mesh. It takes what lies as `specs`, the results
    so far, and whatever else all devices share."""
    mesh, outputs = targets[0].sharding.mesh, [side.sharding for side in targets]
    new, own = [side.spec for side in outputs], carrier.own_devices(mesh)

    def on_tiles(*arguments: Any) -> Any:
        devices = Devices.of(interop.mesh_from_jax(mesh), mesh.axis_names)
        return written(devices, mesh.devices.flat[0].platform, *arguments)

    def redistribute(given: Any, tiles: Tiles, *rest: Any) -> Any:  # its name shows in profiles
        old = specs, new, *[Spec()] * len(rest)
        return program.on_tiles(on_tiles, mesh, old, new)(given, tiles, *rest)

    jitted = jax.jit(redistribute, out_shardings=outputs, donate_argnums=1, keep_unused=True)

    def run(given: Any, old: Tiles, *rest: Any) -> Any:
        if not own:
            return [compat.assemble(*side, []) for side in targets]
        with compat.no_context(), jax.transfer_guard("allow"):
            # Otherwise the temporaries of the next program may be made beside these.
            return jax.block_until_ready(jitted(given, _laid_out(old, targets), *rest))

    return run


def _laid_out(arrays: Tiles, sides: Sequence[Sharded]) -> Tiles:
    pairs = zip(arrays, sides, strict=True)
    return [x if x is None else compat.laid_out(x, *side) for x, side in pairs]
