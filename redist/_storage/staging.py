"""The rounds of a store on JAX: its slabs are a staged array on devices, and move as pieces."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding

from redist._jax.arguments import AtLeaf, Leaf
from redist._jax.jobs import Job
from redist._jax.via import eager, itinerary
from redist._jax.via.ends import Changed, Sources, leaf_for
from redist._storage import host_tiles, links, pipeline
from redist._storage.links import Linked, Pieces, SlabRound
from redist._storage.pipeline import Budget, SlabStage, Task
from redist.backends.jax import carrier, compat
from redist.backends.jax.pieces import Sharded
from redist.backends.jax.program import Spec
from redist.typesys import RedistError
from redist.typesys.errors import OverBudget
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Rounds


class _Staged(NamedTuple):
    """A store's rounds, their array, this process's readers, and the most that a process holds."""

    rounds: Rounds
    side: Sharded
    readers: list[int]
    nbytes: int


class Stager(NamedTuple):
    """Makes the stages of stores whose slabs go through `devices`."""

    devices: Sequence[Any]
    budget: Budget

    def loading(
        self, linked: Sequence[Linked], wanted: Mapping[int, tuple[Sharded, Pieced]], made: Any
    ) -> list[SlabStage]:
        """Stages that build the `wanted` results in `made`, a dict by their numbers."""
        stages, uses = [], Counter[int]()

        def jobs(sources: Sources, pieces: Pieces, name: str) -> list[Job]:
            results = {j: _result(wanted[j][0], own) for j, own in pieces.items()}
            return self._jobs(sources, results, name)

        def move(jobs: list[Job], staged: Any = None) -> None:
            for job in jobs:
                moved = job.run([staged] * len(job.leaves), [made.pop(j, None) for j in job.makes])
                made.update(zip(job.makes, moved, strict=True))

        def steps(each: SlabRound, staged: _Staged, jobs: list[Job]) -> Iterator[list[Task]]:
            rounds, side, readers, _ = staged
            boxes = [each.slab(reader) for reader in readers]
            held = host_tiles.empty(boxes, each.store.dtype, rounds.padded)
            yield [task for box in held for task in each.reads(box, held[box])]
            tiles = [t for box in boxes for t in np.split(held[box], rounds.devices, rounds.along)]
            move(jobs, host_tiles.put(side, tiles, carrier.own_devices(side.sharding.mesh)))

        for link in linked:
            staged = self._staged(link)
            source = leaf_of(*staged.side)
            for each in link.rounds(staged.rounds):
                moves = jobs([source], each.pieces, each.store.name)
                stages.append(SlabStage(staged.nbytes, steps(each, staged, moves)))
                uses.update(each.pieces.keys())
        # A result of several rounds starts as zeros, so that its first needs no program of its own.
        constants = {j: links.constants(result) for j, (_, result) in wanted.items()}
        begun = {j: own for j, own in constants.items() if own or uses[j] != 1}
        begin = functools.partial(move, jobs([], begun, "constants"))
        return [SlabStage(0, pipeline.step(begin)), *stages]

    def saving(
        self, linked: Linked, values: Sequence[Any], leaves: Sequence[Leaf], writers: Sequence[int]
    ) -> Iterator[SlabStage]:
        rounds, side, readers, nbytes = self._staged(linked, writers)

        @functools.cache
        def source(i: int) -> Any:
            """Pieces move only from device memory. A copy there goes after the store's rounds."""
            there = leaves[i].sharding
            is_there = not there or there.is_equivalent_to(values[i].sharding, values[i].ndim)
            return values[i] if is_there else jax.device_put(values[i], there)

        def steps(each: SlabRound, job: Job) -> Iterator[list[Task]]:
            [staged] = job.run(list(map(source, job.leaves)), [None])
            tiles, count = compat.buffers(staged), rounds.devices
            own = ((each.slab(r), tiles[k * count :][:count]) for k, r in enumerate(readers))
            yield [task for box, held in own if held for task in each.writes(box, held)]

        for each in linked.rounds(rounds):
            [job] = self._jobs(leaves, {0: _result(side, each.written)}, each.store.name)
            yield SlabStage(nbytes, steps(each, job))

    def _staged(self, linked: Linked, only: Sequence[int] = ()) -> _Staged:
        """A process reads for all its devices at once, if one round will do or chunks are large.
        Else each device is a reader, so that every round brings some of every tile."""
        storage, box, most = linked.store.storage, linked.box, self.budget.slab
        own = self._by_process()
        active = [devices for process, devices in own.items() if not only or process in only]
        count, shared = math.gcd(*map(len, own.values())), 1
        order = [device for devices in active for device in devices[:count]]
        rounds = Rounds.of(storage, box, most, len(active), len(self.devices) // count, count)
        largest = max(map(len, active))
        if rounds.slab != rounds.tile and storage.nbytes(storage.grain) * largest <= most:
            order, count, shared = [device for devices in active for device in devices], 1, largest
            rounds = Rounds.of(storage, box, most // shared, len(order), len(self.devices))
        order = list(dict.fromkeys([*order, *(d for devices in own.values() for d in devices)]))

        layout, me = rounds.layout(range(len(order))), jax.process_index()
        mesh = Mesh(np.reshape(order, [*layout.mesh.shape.values()]), (*layout.mesh.shape,))
        aval = ShapedArray(layout.shape, linked.store.dtype)
        readers = [k for k, device in enumerate(order[::count]) if device.process_index == me]
        side = Sharded(aval, NamedSharding(mesh, Spec(*layout.spec)))
        return _Staged(rounds, side, readers, rounds.nbytes * shared)

    def _by_process(self) -> dict[int, list[Any]]:
        found = defaultdict(list)
        for device in self.devices:
            found[device.process_index].append(device)
        return found

    def _jobs(self, sources: Sources, results: Changed, name: str) -> list[Job]:
        try:
            return eager.piece_jobs(self._routed(sources, results))
        except AtLeaf as error:
            raise RedistError(f"cannot move {name}: {error}") from None

    def _routed(self, sources: Sources, results: Changed) -> itinerary.Itinerary:
        """A CPU copies whole tiles of some narrow types, so a default budget grows by those."""
        budget, on_cpu = self.budget, self.devices[0].platform == "cpu"
        sharing = max(map(len, self._by_process().values())) if on_cpu else 1
        route = functools.partial(itinerary.routed, sources, results)
        try:
            return budget.planned(route, sharing)
        except OverBudget as error:
            if budget.options.max_temp_bytes is not None:
                raise
            return budget._replace(total=budget.total + error.least).planned(route, sharing)


def leaf_of(aval: ShapedArray, sharding: NamedSharding | None) -> Leaf:
    """A source of pieces. Without a sharding, it is on the host."""
    return Leaf(aval, aval.shape, sharding, sharding is not None, None, None)


def _result(side: Sharded, pieces: Sequence[Piece]) -> tuple[Pieced, Leaf]:
    made = Pieced(side.aval.shape, side.aval.dtype, tuple(pieces))
    return made, leaf_for(made, side.sharding)
