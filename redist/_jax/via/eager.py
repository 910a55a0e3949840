"""`via` outside any transformation: a job for each result, or for a few that are small."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from redist._jax import agreement, eager, groups, placed
from redist._jax.agreement import Share
from redist._jax.jobs import Call, Job, Old
from redist._jax.via import itinerary
from redist._jax.via.itinerary import Itinerary, Leg, ResultLeaf, SourceLeaves
from redist.backends.jax import assembly, compat, pieces, program, store
from redist.backends.jax.cross_mesh import CrossMesh
from redist.backends.jax.crossing import Crossing
from redist.backends.jax.pieces import Sharded
from redist.synthesis import Options


def prepare(
    sources: SourceLeaves,
    wanted: tuple[ResultLeaf, ...],
    options: Options,
    adds: bool = False,
) -> Call:
    """A call on a list of the sources, and after them a place for each result."""
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(sources, wanted, options, adds, context)


@functools.lru_cache(maxsize=64)
def _prepare(
    sources: SourceLeaves,
    wanted: Sequence[ResultLeaf],
    options: Options,
    adds: bool,
    _: object,
) -> Call:
    routing, made = (
        itinerary.routed(sources, wanted, options, adds),
        dict(enumerate(wanted, sources.size)),
    )
    whole = {j: i for j, (i, _) in made.items() if isinstance(i, int)}
    # A source may go into several results, so none may take over its buffers.
    checked, plain = eager.jobs(itinerary.unchanged(sources, wanted), None, options, donate=False)
    jobs = [
        job._replace(leaves=(*(whole[j] for j in job.leaves),), makes=job.leaves) for job in plain
    ]
    jobs += piece_jobs(routing)
    terms = None
    if jax.distributed.is_initialized():
        read = routing.sources | {whole[j]: each for j, each in checked.items()}
        shares = {i: placed.share(*each) for i, each in read.items()}
        for j, (leaf, request) in (checked | routing.results).items():
            words, devices, _ = placed.share(leaf, request)
            if j in routing.results:
                sides = {request.dst, *(each.leg.src.sharding for each in routing.deliveries[j])}
                devices = [device for side in sides for device in compat.device_order(side)]
            shares[j] = Share(f"{words} by via (#{store.digest(made[j].made)[:12]})", devices)
        terms = agreement.Terms([], options, shares)
    return Call(jobs, options.max_temp_bytes is not None, terms)


def piece_jobs(routing: Itinerary) -> list[Job]:
    """They keep those elements of an old array that no piece writes."""
    return [_job(group, routing) for group in itinerary.dealt(routing)]


def _job(group: groups.Group, routing: Itinerary) -> Job:
    reads = itinerary.sources_of([each for j in group for each in routing.deliveries[j]])
    steps = []
    for batch in itinerary.batches(routing, group):
        written, legs = list(dict.fromkeys(j for j, _ in batch)), []
        for k, (j, (source, _, leg)) in enumerate(batch):
            run = leg.run._replace(
                source=k if isinstance(source, int) else source, result=written.index(j)
            )
            legs.append(leg._replace(run=run))
        origins = pieces.table([delivery.origins for _, delivery in batch])
        steps.append((_runner(tuple(legs)), [each.source for _, each in batch], written, origins))
    for j in group:
        if not routing.deliveries[j]:
            leaf, request = routing.results[j]
            steps.append((_zeros(Sharded(request.result(leaf.aval), request.dst)), [], [j], None))

    def assembled(values: Sequence[Any], old: Old) -> list[Any]:
        given: dict[Any, Any] = dict(zip(reads, values, strict=True))
        made = dict(zip(group, old, strict=True))
        for runner, sources, written, origins in steps:
            moved = runner(list(map(given.get, sources)), [made[j] for j in written], origins)
            made.update(zip(written, moved, strict=True))
        return list(made.values())

    job = eager.job({j: routing.results[j] for j in group}, assembled, overwrites=True)
    return job._replace(leaves=reads, makes=group, growth=0)


@program.cached
def _runner(legs: tuple[Leg, ...]) -> Callable[..., list[Any]]:
    runs = [leg.run for leg in legs]
    if legs[0].path == "host":
        return assembly.FromHost(runs[0], legs[0].dst)
    if legs[0].path == "program":
        targets = list({leg.run.result: leg.dst for leg in legs}.values())
        return assembly.FromDevices(runs, [leg.src for leg in legs], targets)
    return CrossMesh(
        [
            Crossing(run.move.plan, src.aval, dst.aval, src.sharding, dst.sharding, run)
            for run, src, dst, *_ in legs
        ]
    )


@program.cached
def _zeros(dst: Sharded) -> Callable[..., list[Any]]:
    return assembly.FromDevices([], [], [dst])
