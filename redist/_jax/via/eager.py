"""`via` outside any transformation: a job for each result, or for a few that are small."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from redist._jax import agreement, eager, placed
from redist._jax.agreement import Share
from redist._jax.jobs import Call, Job, Old
from redist._jax.via import ends, itinerary
from redist._jax.via.ends import ResultLeaf, Sources
from redist._jax.via.itinerary import Batch, Itinerary, Leg
from redist.backends.jax import assembly, compat, pieces, program, store
from redist.backends.jax.cross_mesh import CrossMesh
from redist.backends.jax.crossing import Crossing
from redist.backends.jax.pieces import Sharded
from redist.synthesis import Options


def prepare(
    sources: Sources, wanted: Sequence[ResultLeaf], options: Options, adds: bool = False
) -> Call:
    context = compat.context_mesh(), jax.sharding.get_abstract_mesh()
    return _prepare(tuple(sources), tuple(wanted), options, adds, context)


@functools.lru_cache(maxsize=64)
def _prepare(
    sources: Sources, wanted: Sequence[ResultLeaf], options: Options, adds: bool, _: object
) -> Call:
    plain, changed = ends.parted(sources, wanted)
    routing = itinerary.routed(sources, changed, options, adds)
    made: dict[int, Any] = {j: each.made for j, each in enumerate(wanted, len(sources))}
    # A source may go into several results, so none may take over its buffers.
    whole, jobs = eager.jobs(plain, None, options, donate=False)
    jobs = [e._replace(leaves=(*(made[j] for j in e.leaves),), makes=e.leaves) for e in jobs]
    terms = None
    if jax.distributed.is_initialized():
        terms = agreement.Terms([], options, _shares(made, whole, routing))
    return Call(jobs + piece_jobs(routing), options.max_temp_bytes is not None, terms)


def _shares(made: dict[int, Any], whole: eager.Checked, routing: Itinerary) -> dict[int, Share]:
    """What the processes compare. A result concerns the devices of all that it is `made` of."""
    read = {key: placed.share(*each) for key, each in routing.sources.items()}
    shares = {i: share for (i, _), share in read.items()}
    for j, (leaf, request) in (whole | routing.results).items():
        words, devices, _ = share = placed.share(leaf, request)
        if j in whole:
            shares[made[j]] = share
        else:
            senders = (read[i, request.dst.mesh].devices for i in made[j].sources)
            devices = [*request.dst.device_set.union(*senders)]
        shares[j] = Share(f"{words} by via (#{store.digest(made[j])[:12]})", devices)
    return shares


def piece_jobs(routing: Itinerary) -> list[Job]:
    """They keep those elements of an old array that no piece writes."""
    results = routing.results
    return [_job({j: results[j] for j in group}, each) for group, each in routing.jobs.items()]


def _job(results: eager.Checked, batches: Sequence[Batch]) -> Job:
    reads, steps, blank = itinerary.sources_of(itertools.chain(*batches)), [], dict(results)
    for batch in batches:
        written, legs = list(dict.fromkeys(each.result for each in batch)), []
        for k, (i, j, _, leg) in enumerate(batch):
            run = leg.run._replace(source=k if isinstance(i, int) else i, result=written.index(j))
            legs.append(leg._replace(run=run))
            blank.pop(j, None)
        origins = pieces.table([each.origins for each in batch])
        steps.append((_runner(tuple(legs)), [each.source for each in batch], written, origins))
    for j, (leaf, request) in blank.items():
        steps.append((_zeros(Sharded(request.result(leaf.aval), request.dst)), [], [j], None))

    def assembled(values: Sequence[Any], old: Old) -> list[Any]:
        given: dict[Any, Any] = dict(zip(reads, values, strict=True))
        made = dict(zip(results, old, strict=True))
        for runner, sources, written, origins in steps:
            moved = runner(list(map(given.get, sources)), [made[j] for j in written], origins)
            made.update(zip(written, moved, strict=True))
        return list(made.values())

    job = eager.job(results, assembled, overwrites=True)
    return job._replace(leaves=reads, makes=tuple(results), growth=0)


@program.cached
def _runner(legs: tuple[Leg, ...]) -> Callable[..., list[Any]]:
    runs = [leg.run for leg in legs]
    if legs[0].path == "host":
        return assembly.from_host(runs[0], legs[0].dst)
    if legs[0].path == "program":
        targets = list({leg.run.result: leg.dst for leg in legs}.values())
        return assembly.from_devices(runs, [leg.src for leg in legs], targets)
    return CrossMesh(
        [
            Crossing(run.move.plan, src.aval, dst.aval, src.sharding, dst.sharding, run)
            for run, src, dst, *_ in legs
        ]
    )


@program.cached
def _zeros(dst: Sharded) -> Callable[..., list[Any]]:
    return assembly.from_devices([], [], [dst])
