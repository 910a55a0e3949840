"""Lowers all pieces of a call inside `jit`, as one program on every device's tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import lowering, shardings
from redist._jax.request import Request, cache_key, shares
from redist._jax.via import routes
from redist.backends.jax import compat, pieces, program
from redist.backends.jax.devices import Devices
from redist.backends.jax.pieces import PieceRun, Sharded
from redist.synthesis import Options
from redist.typesys import RedistError, interop
from redist.typesys.errors import OverBudget
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.moves import PieceMove


@dataclass(frozen=True, repr=False)
class Assembly:
    """Results that are made of pieces of operands; also the primitive's parameter.

    Attributes:
        unknown: as in a `Request`. Operands past the sources then tell how the gradients lie.
        adds: whether pieces are added to zeros, so that they may overlap and leave gaps.
    """

    sources: tuple[NamedSharding, ...]
    targets: tuple[NamedSharding, ...]
    results: tuple[Pieced, ...]
    options: Options
    unknown: Literal["src", "dst"] | None = None
    adds: bool = False

    @property
    def avals(self) -> list[ShapedArray]:
        return [ShapedArray(made.shape, made.dtype) for made in self.results]

    def in_one_program(self) -> Assembly:
        """With every side on the devices that any names."""
        sides = [*self.targets, *self.sources]
        first = next((side for side in sides if shardings.devices(side.mesh)), sides[0])
        placed = tuple(Request(side, first, self.options).in_one_program().src for side in sides)
        return replace(
            self, targets=placed[: len(self.targets)], sources=placed[len(self.targets) :]
        )

    def __repr__(self) -> str:
        count = sum(len(made.pieces) for made in self.results)
        return f"{count} pieces->{','.join(str(side.spec) for side in self.targets)}"


def lower(platform: str, ctx: Any, *operands: Any, assembly: Assembly, devices: Any) -> Any:
    assembly = assembly.in_one_program()
    count, first = len(assembly.sources), assembly.targets[0]
    lowering.check_devices(ctx, first.mesh)
    avals = [ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    plain = shardings.on_common_mesh(*map(lowering.untyped, assembly.targets + assembly.sources))
    targets, sources = plain[: len(assembly.targets)], plain[len(assembly.targets) :]
    if assembly.unknown:
        exporting = ctx.module_context.lowering_parameters.for_export
        sides = assembly.sources if assembly.unknown == "src" else assembly.targets
        typed = ctx.avals_in if assembly.unknown == "src" else ctx.avals_in[count:]
        requests = (Request(side, first, assembly.options, unknown="src") for side in sides)
        asks = functools.partial(lowering.asks, platform=platform, exporting=exporting)
        if any(map(asks, requests, typed)):
            return _lower_unknown(platform, ctx, operands, assembly, targets)

    old, new = map(Sharded, avals, assembly.sources), map(Sharded, assembly.avals, assembly.targets)
    on_tiles = _on_tiles(assembly, list(old), list(new), platform)
    mesh = targets[0].mesh.abstract_mesh
    move = functools.partial(on_tiles, interop.mesh_from_jax(first.mesh), mesh.axis_names)

    @jax.named_scope(lowering.SCOPE)
    def run(*arrays: jax.Array) -> list[jax.Array]:
        given = [
            program.entering(x, side, mesh, platform)
            for x, side in zip(arrays, sources, strict=True)
        ]
        specs = [
            [program.spec_on(mesh, side, aval.ndim) for side, aval in zip(*each, strict=False)]
            for each in ((sources, avals), (targets, assembly.avals))
        ]
        with jax.sharding.use_abstract_mesh(mesh):
            made = program.on_tiles(move, mesh, (specs[0],), specs[1])(given)
        ends = zip(made, assembly.avals, targets, strict=True)
        return [program.leaving(y, aval.shape, side, mesh, platform) for y, aval, side in ends]

    types = list(map(compat.array_type, avals, sources))
    return compat.lower_fun(run, ctx, types, operands[:count])


def _on_tiles(
    assembly: Assembly, sources: Sequence[Sharded], targets: Sequence[Sharded], platform: str
) -> Callable[..., list[jax.Array]]:
    """A compiler may run all pieces at once, so they share the budget."""
    found = []
    for j, (made, dst) in enumerate(zip(assembly.results, targets, strict=True)):
        for piece in made.pieces:
            src = sources[piece.source] if isinstance(piece.source, int) else dst.constant
            each = routes.planned(piece, src, dst, assembly.options, platform)
            found += [(piece.source, j, *part) for part in each]
    buffers = {move: routes.in_a_program(move, platform, assembly.adds) for _, _, move, _ in found}
    needs = {m: (routes.least_bytes(m, b), routes.ample_bytes(m, b)) for m, b in buffers.items()}
    spare = sum(routes.spare_bytes(dst, platform) for dst in targets)
    spare += sum(routes.unpacked_bytes(src, platform) for src in sources)
    least = spare + sum(needs[move][0] for _, _, move, _ in found)
    if (budget := assembly.options.max_temp_bytes) is None:
        tiles = (sum(side.tile_bytes for side in sides) for sides in (sources, targets))
        budget = max(2 * max(tiles), 2 * least)
    if budget < least:
        raise OverBudget(budget, f"the {len(found)} pieces of via inside jit", least)
    # Loops run one after another, so each may take the half that the other pieces do not share.
    turns = (budget - spare) // 2 if found[1:] and budget >= 2 * least else 0
    limits = shares([needs[move] for _, _, move, _ in found], budget - spare - turns)

    @functools.cache
    def fitted(move: PieceMove, limit: int) -> PieceRun:
        ample, own = (routes.fitted(move, buffers[move], n, assembly.adds) for n in (turns, limit))
        return (ample if limit < ample[1] <= turns and routes.is_looped(ample[0]) else own)[0]

    runs = [
        fitted(move, limit)._replace(source=source, result=j)
        for (source, j, move, _), limit in zip(found, limits, strict=True)
    ]

    def run(mesh: Any, axes: Sequence[str], tiles: Sequence[jax.Array]) -> list[jax.Array]:
        origins, blank = [each[-1] for each in found], [None] * len(targets)
        return pieces.run(runs, tiles, blank, targets, origins, Devices.of(mesh, axes), platform)

    return run


def _lower_unknown(
    platform: str, ctx: Any, operands: Any, assembly: Assembly, targets: Sequence[NamedSharding]
) -> Any:
    if len({side.mesh for side in targets}) > 1:
        raise RedistError(
            "x lies on Auto axes, where only the compiler can tell how, and the meshes of dst have "
            "no axes in common; pass src="
        )
    count, devices = len(assembly.sources), shardings.devices(assembly.targets[0].mesh)
    given = ctx.avals_in if assembly.unknown == "dst" else ctx.avals_in[:count]
    avals = [ShapedArray(aval.shape, aval.dtype) for aval in given]
    mesh = lowering.counted(targets[0].mesh, devices)

    def planned(old: Sequence[Any], new: Sequence[Any]) -> Callable[..., Any]:
        def sides(types: Sequence[ShapedArray], told: Sequence[Any]) -> list[Sharded]:
            return [
                Sharded(a, shardings.named(s, a.ndim, mesh))
                for a, s in zip(types, told, strict=False)
            ]

        run = _on_tiles(assembly, sides(avals[:count], old), sides(assembly.avals, new), platform)
        return lambda *tiles: run(interop.mesh_from_jax(mesh), mesh.axis_names, tiles)

    def factors(name: str, types: Sequence[ShapedArray]) -> list[str]:
        return [" ".join(f"{name}{i}_{d}" for d in range(a.ndim)) for i, a in enumerate(types)]

    ends = (
        factors("in", avals[:count]) + factors("out", avals[count:]),
        factors("out", assembly.avals),
    )
    keyed = lowering.partitioned(
        lambda *_: [jax.numpy.zeros(aval.shape, aval.dtype) for aval in assembly.avals],
        " -> ".join(map(", ".join, ends)),
        mesh,
        cache_key((assembly.options, assembly.results, assembly.adds), devices),
        planned,
    )

    @jax.named_scope(lowering.SCOPE)
    def run(*arrays: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            made: list[jax.Array] = keyed(*arrays)
            if assembly.unknown == "src":
                return list(jax.lax.with_sharding_constraint(made, [side.spec for side in targets]))
            return made

    return compat.lower_fun(run, compat.with_devices(ctx, mesh), avals, operands[: len(avals)])
