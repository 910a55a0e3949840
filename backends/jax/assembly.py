"""Eager programs that write pieces into results: from arrays on the same devices, or from NumPy.

Like `CrossMesh`, each takes an array for every piece, the results so far, which it donates, and
the table of origins.
"""

from collections.abc import Sequence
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


class _Assembler:
    """Its program runs on the mesh of the results."""

    def __init__(self, targets: Sequence[Sharded], specs: Any) -> None:
        self._targets, self._mesh = targets, targets[0].sharding.mesh
        self._platform, self._own = (
            self._mesh.devices.flat[0].platform,
            carrier.own_devices(self._mesh),
        )
        new = [side.sharding.spec for side in targets]

        def on_tiles(given: Any, tiles: Tiles, *rest: Any) -> list[jax.Array]:
            devices = Devices.of(interop.mesh_from_jax(self._mesh), self._mesh.axis_names)
            return self._written(devices, given, tiles, *rest)

        def redistribute(given: Any, tiles: Tiles, *rest: Any) -> Any:  # its name shows in profiles
            old = specs, new, *[Spec()] * len(rest)
            return program.on_tiles(on_tiles, self._mesh, old, new)(given, tiles, *rest)

        outputs = [side.sharding for side in targets]
        self._jitted = jax.jit(
            redistribute, out_shardings=outputs, donate_argnums=1, keep_unused=True
        )

    def _written(self, devices: Devices, given: Any, tiles: Tiles, *rest: Any) -> list[jax.Array]:
        raise NotImplementedError

    def _run(self, given: Any, old: Tiles, *rest: Any) -> list[jax.Array]:
        tiles = [
            y if y is None else compat.laid_out(y, *s)
            for y, s in zip(old, self._targets, strict=True)
        ]
        if not self._own:
            return [compat.assemble(*side, []) for side in self._targets]
        with compat.no_context(), jax.transfer_guard("allow"):
            # Otherwise the temporaries of the next program may be made beside these.
            made: list[jax.Array] = jax.block_until_ready(self._jitted(given, tiles, *rest))
        return made


class FromDevices(_Assembler):
    """Sources on another mesh of the same devices enter as stacks of their tiles."""

    def __init__(
        self, runs: Sequence[PieceRun], sources: Sequence[Sharded], targets: Sequence[Sharded]
    ) -> None:
        mesh = targets[0].sharding.mesh
        self._runs, self._sources = runs, [_seen_on(mesh, side) for side in sources]
        super().__init__(targets, [side.sharding.spec for side in self._sources])

    def __call__(self, arrays: Sequence[Any], old: Tiles, origins: Any) -> list[jax.Array]:
        given = zip(arrays, self._sources, strict=True)
        return self._run(
            [x if x is None else compat.laid_out(x, *side) for x, side in given], old, origins
        )

    def _written(self, devices: Devices, given: Any, tiles: Tiles, *rest: Any) -> list[jax.Array]:
        origins = [pieces.origins_of(run, rest[0], i) for i, run in enumerate(self._runs)]
        return pieces.run(self._runs, given, tiles, self._targets, origins, devices, self._platform)


def _seen_on(mesh: Any, side: Sharded) -> Sharded:
    if side.sharding.mesh == mesh:
        return side
    tile, spec = side.tile_shape, program.spec_on(mesh, side.sharding, side.aval.ndim)
    shape = (*(mesh.size * n for n in tile[:1]), *tile[1:])
    return Sharded(side.aval.update(shape=shape), NamedSharding(mesh, spec))


class FromHost(_Assembler):
    """Each device is given its part of one piece, chunk by chunk."""

    def __init__(self, run: PieceRun, target: Sharded) -> None:
        self._piece, self._stacked = run, carrier.stacked(target.sharding.mesh)
        super().__init__([target], self._stacked.spec)

    def __call__(self, arrays: Sequence[Any], old: Tiles, origins: Any) -> list[jax.Array]:
        move, tiles = self._piece.move, list[Any](old)
        dst, held = move.plan.dst, move.dtypes[0]
        origin = tuple(origins[0, 0, : len(move.source.edges)].tolist())
        box = host.ViewAt(move.source, origin, dst.shape).within(np.asarray(arrays[0]))
        for start, extent in Chunks(dst.tile_shape, move.plan.schedule.chunk or dst.tile_shape):
            rows = [np.zeros((1, *extent), held) for _ in self._own]
            for row, device in zip(rows, self._own, strict=True):
                part = box[dst.index(device) or ...][chunks.box(start, extent) or ...]
                row[0, ...][tuple(map(slice, part.shape)) or ...] = part
            stack = compat.array_type(ShapedArray((self._mesh.size, *extent), held), self._stacked)
            given = rows and compat.from_host(stack, self._stacked, rows, self._own)
            tiles = self._run(given, tiles, origins, list(start))
        return tiles

    def _written(self, devices: Devices, given: Any, tiles: Tiles, *rest: Any) -> list[jax.Array]:
        (origins, start), run, [target] = rest, self._piece, self._targets
        form = run.writer(
            tiles[0], given, pieces.origins_of(run, origins, 0)[1], devices, self._platform
        )
        box = conversion.apply(run.move.before, given[0])
        sent, held = (
            platforms.lowering_for(self._platform, d) for d in (box.dtype, target.aval.dtype)
        )
        written = form.write(start, sent.encode(box)).finished(target.tile_shape)
        return [held.decode(written, target.aval.dtype)]
