"""`load` and `save` on JAX.

Where each process can read or write its own tiles in slabs, it copies them on the host. Any other
store goes through the devices, in rounds.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding

from redist._jax import agreement, api, arguments, halos, leaves, placed, shardings
from redist._jax.arguments import Leaf
from redist._storage import ends, host_tiles, links, meetings, pipeline
from redist._storage.ends import Keys
from redist._storage.host_tiles import OwnShare
from redist._storage.links import Linked
from redist._storage.pipeline import Budget, SlabStage, Task, Team
from redist._storage.staging import Stager, leaf_of
from redist._storage.stores import attempt
from redist._via import rules, tracing
from redist.backends.jax import carrier, compat, host_offload, store
from redist.backends.jax.pieces import Sharded
from redist.synthesis import Options
from redist.typesys import Layout, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import show
from redist.typesys.via import slabs
from redist.typesys.via.arrays import Pieced
from redist.typesys.via.slabs import Ranges

_READ_AGAIN = 0.02  # the part of a checkpoint that may be, so that small arrays need no program
_SHARE_BYTES = 2**20  # the least that each of the processes with the same tile writes of it


class _ToLoad(NamedTuple):
    """A result is built as `side`. If its `dst` asks for more, a move to that gives it."""

    side: Sharded
    made: Pieced
    dst: Any


def load(source: Any, dst: Any, via: Any, given: dict[str, Any]) -> Any:
    processes = agreement.involved(None, dst, None, paired=False) or [jax.process_index()]
    with meetings.team("load", processes, given) as team:
        stores, results = ends.sources(source, dst, via, team, _ON_JAX)
        outline: Any = jax.tree.structure(results.tree)
        wanted, side_for = {}, functools.cache(_side)
        targets = arguments.per_leaf("dst", dst, results.tree, outline, of=results.name)
        for j, target in enumerate(targets):
            if isinstance(shape := getattr(target, "shape", None), tuple):
                results.check_shape(j, shape, stores)
            if target is not None:
                with attempt(f"load {results.name}{ends.path_of(results.keys[j])}"):
                    wanted[j] = _wanted(results.made[j], target, side_for)
        linked = links.to_load(stores, {j: w.made for j, w in wanted.items()})
        _state(team, [w.side for w in wanted.values()], [w.made for w in wanted.values()])
        budget, loaded = _agreed(linked, team), dict[int, Any]()
        with _precision(each.store.dtype for each in linked):
            pipeline.run(list(_loading(linked, wanted, loaded, budget, team)), budget, team.votes)
        return outline.unflatten(map(loaded.get, range(len(targets))))


def _wanted(made: Pieced, dst: Any, side_for: Callable[[Leaf], tuple[Sharded, bool]]) -> _ToLoad:
    if not tracing.has_dtype(made.dtype):
        raise RedistError(f"it has dtype {made.dtype}, which JAX lacks")
    like, inner = np.broadcast_to(np.zeros((), made.dtype), made.shape), halos.inner("dst", dst)
    _, leaf = leaves.describe(like, inner, None)
    if leaf is None or (leaf.aval.dtype != made.dtype and not hasattr(dst, "dtype")):
        raise RedistError(
            f"it has dtype {made.dtype}, which JAX would narrow; set jax_enable_x64, or convert it "
            "with via, or with a dst that has a dtype"
        )
    side, is_all = side_for(leaf)
    rest = None if is_all and inner is dst else dst
    return _ToLoad(side, rules.cast(made, side.aval.dtype), rest)


def _side(leaf: Leaf) -> tuple[Sharded, bool]:
    request = placed.checked(leaf, None, Options())
    plain = _plain(request.dst)
    is_all = placed.label(leaf, request) is request.dst and request.dst == plain
    side = Sharded(ShapedArray(leaf.shape, request.result(leaf.aval).dtype), plain)
    return side, is_all and leaf.device_layout is None


def _plain(sharding: NamedSharding) -> NamedSharding:
    """The same tiles, as whole values in device memory."""
    return NamedSharding(sharding.mesh, jax.P(*sharding.spec.partitions))


def _loading(
    linked: Sequence[Linked],
    wanted: dict[int, _ToLoad],
    results: dict[int, Any],
    budget: Budget,
    team: Team,
) -> Iterator[SlabStage]:
    boxes = {j: _own_boxes(w.side) for j, w in wanted.items()}
    own: Any = {j: (w.made.shape, {*boxes[j].values()}) for j, w in wanted.items()}
    groups = _connected(linked, wanted)
    shares = [[OwnShare(each, own) for each in stores] for stores, _ in groups]
    needed = [sum(each.nbytes for each in stores) for stores, _ in groups]
    read = team.votes.gather([sum(share.nbytes for share in each) for each in shares])
    again = np.sum(read, axis=0, dtype=np.int64) - needed
    order = np.argsort(again, kind="stable")
    affordable = set(order[np.cumsum(again[order].clip(0)) <= _READ_AGAIN * sum(needed)].tolist())

    def on_host(numbers: Sequence[int], shares: Sequence[OwnShare]) -> Iterator[list[Task]]:
        tiles = {
            j: host_tiles.empty(own[j][1], wanted[j].made.dtype, wanted[j].side.tile_shape)
            for j in numbers
        }
        device = next((device for j in numbers for device in boxes[j]), None)
        tasks = [task for share in shares for task in share.tasks(tiles, budget, device)]
        yield tasks + [
            functools.partial(host_tiles.fill, wanted[j].made, tiles[j]) for j in numbers
        ]
        for j in numbers:
            place(j, tiles[j])

    def place(j: int, tiles: host_tiles.Tiles) -> None:
        each = [tiles[box] for box in boxes[j].values()]
        results[j] = host_tiles.put(wanted[j].side, each, list(boxes[j]))

    def finish(numbers: Sequence[int]) -> None:
        for j in numbers:
            if (built := results[j]).sharding.num_devices < wanted[j].side.sharding.num_devices:
                views, held = compat.host_views(built), boxes[j].items()
                place(j, {box: views[device.id] for device, box in held if device.id in views})
            if (dst := wanted[j].dst) is not None:
                results[j] = api.redistribute(results[j], dst, None, None, None, None, True, {})

    for k, (stores, numbers) in enumerate(groups):
        held = sum(_host_bytes(wanted[j].side) for j in numbers)
        if k in affordable and held <= 2 * budget.slab:
            yield SlabStage(held, on_host(numbers, shares[k]))
        else:
            sides = {j: (_distinct(wanted[j].side), wanted[j].made) for j in numbers}
            stager = Stager(compat.device_order(sides[numbers[0]][0].sharding), budget)
            yield from stager.loading(stores, sides, results)
        yield SlabStage(0, pipeline.step(functools.partial(finish, numbers)))


def _connected(
    linked: Sequence[Linked], results: Iterable[int]
) -> list[tuple[list[Linked], list[int]]]:
    """The stores and the results in groups, such that no piece leads from one group to another."""
    group_of: dict[Any, tuple[list[Linked], list[int]]] = {j: ([], [j]) for j in results}
    for each in linked:
        first, *others = {id(group_of[j]): group_of[j] for j in each.pieces}.values()
        for stores, numbers in [*others, ([each], [])]:
            first[0].extend(stores)
            first[1].extend(numbers)
            group_of.update(dict.fromkeys(numbers, first))
    return list({id(group): group for group in group_of.values()}.values())


@functools.lru_cache(maxsize=256)
def _boxes(side: Sharded) -> dict[Any, Ranges]:
    """The tile of each device, in the order of the mesh."""
    index = side.sharding.devices_indices_map(shape := side.aval.shape)
    return {
        device: tuple(range(n)[cut] for n, cut in zip(shape, index[device], strict=True))
        for device in compat.device_order(side.sharding)
    }


@functools.lru_cache(maxsize=256)
def _own_boxes(side: Sharded) -> dict[Any, Ranges]:
    return {device: _boxes(side)[device] for device in carrier.own_devices(side.sharding.mesh)}


def _holders(side: Sharded) -> dict[Ranges, dict[int, Any]]:
    """For each tile, the first device that has it in each process."""
    holders = defaultdict[Ranges, dict[int, Any]](dict)
    for device, box in _boxes(side).items():
        holders[box].setdefault(device.process_index, device)
    return holders


@functools.lru_cache(maxsize=256)
def _distinct(side: Sharded) -> Sharded:
    """Without the replicas that can share a buffer, as CPU devices of one process can."""
    if _has_device_memory(side.sharding) or not side.aval.size:
        return side
    holders = _holders(side)
    replicas = {len(devices) for devices in holders.values()}
    kept = [[*holders[box].values()] for box in sorted(holders, key=lambda b: [r.start for r in b])]
    if len(replicas) > 1 or len(kept) * max(replicas) == side.sharding.num_devices:
        return side
    counts = [size // tile for size, tile in zip(side.aval.shape, side.tile_shape, strict=True)]
    names = [f"tiles{d}" for d in range(len(counts))]
    mesh = Mesh(np.reshape(kept, (*counts, -1)), (*names, "replicas"))
    return side._replace(sharding=NamedSharding(mesh, jax.P(*names)))


@functools.lru_cache(maxsize=256)
def _host_bytes(side: Sharded) -> int:
    """The most that a process's tiles take on its host. On a CPU, they are the result."""
    tiles = Counter(process for devices in _holders(side).values() for process in devices)
    return side.tile_bytes * max(tiles.values()) * _has_device_memory(side.sharding)


def _has_device_memory(sharding: NamedSharding) -> bool:
    return host_offload.has_device_memory(compat.device_order(sharding)[0].platform)


def save(target: Any, x: Any, via: Any, src: Any, given: dict[str, Any]) -> None:
    keyed, numbers = ends.numbered(x, _tree_map)
    values = [value for _, value in keyed]
    named = (getattr(value, "sharding", None) for value in values)
    meshes = {s.mesh for s in named if isinstance(s, NamedSharding) and isinstance(s.mesh, Mesh)}
    everyone = list(dict.fromkeys(d for m in sorted(meshes, key=str) for d in m.devices.flat))
    processes = shardings.processes(everyone) or [jax.process_index()]
    if jax.process_index() not in processes:
        return
    with meetings.team("save", processes, given) as team:
        claims, described = arguments.per_leaf("src", src, x, jax.tree.structure(x)), list[Any]()
        for i, (keys, value) in enumerate(keyed):
            with attempt(f"save x{ends.path_of(keys)}"):
                values[i], leaf = _source(value, claims[i], alone=team.size == 1)
                described.append(leaf)
        types = [(value.shape, value.dtype) for value in values]
        results = ends.Results.of("x", numbers, types, via, team, _ON_JAX)
        _state(team, [Sharded(e.aval, e.sharding) for e in described if e.sharding], results.made)
        with (
            ends.targets(target, results, jax.tree.leaves(x), team) as (stores, ranks),
            _precision(dtype for _, dtype in types),
        ):
            linked = links.to_save(stores, results.made)
            budget, writers = _agreed(linked, team), tuple(processes[rank] for rank in ranks)
            stager = Stager([d for d in everyone if d.process_index in writers], budget)
            stages = _saving(linked, values, described, writers, stager, team)
            pipeline.run(list(stages), budget, team.votes)


def _source(value: Any, src: Any, *, alone: bool) -> tuple[Any, Leaf]:
    """An array that the other processes cannot know of is taken to be the same in all."""
    if not isinstance(value, tracing.ARRAYS):
        raise RedistError(f"it must be an array, but is {show(value)}")
    if (inner := halos.inner("src", src)) is not src:
        value, src = api.redistribute(value, inner, src, None, None, None, False, {}), None
    if isinstance(value, jax.Array):
        data, leaf = leaves.describe(value, value.sharding, src)
        if leaf is None or data is not value:
            raise RedistError(f"it has dtype {value.dtype}; pass its jax.random.key_data")
        if alone or isinstance(value.sharding, NamedSharding):
            sharding = placed.checked(leaf, None, Options()).dst
            if sharding.spec.unreduced:
                raise RedistError("it is unreduced; add it up first, with redistribute")
            return value, leaf_of(ShapedArray(value.shape, value.dtype), _plain(sharding))
    plain = np.asarray(value, None if hasattr(value, "dtype") else jax.typeof(value).dtype)
    plain = plain.astype(plain.dtype.newbyteorder("="), copy=False)
    return plain, leaf_of(ShapedArray(plain.shape, plain.dtype), None)


def _saving(
    linked: Sequence[Linked],
    values: Sequence[Any],
    described: Sequence[Any],
    writers: tuple[int, ...],
    stager: Stager,
    team: Team,
) -> Iterator[SlabStage]:
    own = {i: _to_write(leaf.sharding, leaf.aval, writers) for i, leaf in enumerate(described)}
    boxes: Any = {i: (described[i].shape, each) for i, each in own.items()}
    boxes[None] = (), [()] * (writers[0] == jax.process_index())
    shares = [OwnShare(each, boxes) for each in linked]
    written = team.votes.gather([share.nbytes * share.is_full for share in shares])

    def on_host(each: Linked, share: OwnShare) -> Iterator[list[Task]]:
        tiles, device = defaultdict[Any, dict[Ranges, Any]](dict), None
        for i in own.keys() & each.pieces:
            views = described[i].sharding and compat.host_views(values[i])
            for box, (device, rows) in own[i].items():
                tiles[i][box] = (views[device.id] if views else values[i])[rows]
        yield list(share.tasks(tiles, stager.budget, device or jax.local_devices()[0]))

    for each, share, total in zip(linked, shares, np.sum(written, axis=0), strict=True):
        if total == each.nbytes:
            yield SlabStage(0, on_host(each, share))
            continue
        sides = (described[i].sharding for i in each.pieces if i is not None)
        orders = (compat.device_order(side) for side in sides if side)
        near = (order for order in orders if set(shardings.processes(order)) & set(writers))
        near_by = stager._replace(devices=next(near, stager.devices))
        yield from near_by.saving(each, values, described, writers)


@functools.lru_cache(maxsize=256)
def _to_write(
    sharding: NamedSharding | None, aval: ShapedArray, writers: tuple[int, ...]
) -> dict[Ranges, tuple[Any, Any]]:
    """This process's part of what writers have on their hosts: a device, and rows of its tile."""
    me, found = jax.process_index(), {}
    if sharding is None:
        return {slabs.whole(aval.shape): (None, ...)} if me == writers[0] else {}
    if _has_device_memory(sharding):
        return {}
    for box, devices in _holders(Sharded(aval, sharding)).items():
        nbytes = math.prod(slabs.extent(box)) * aval.dtype.itemsize
        sharing = [each for each in devices if each in writers][: max(nbytes // _SHARE_BYTES, 1)]
        if me in sharing and len(sharing) == 1:
            found[box] = devices[me], ...
        elif me in sharing:
            k, size = sharing.index(me), len(box[0])
            rows: Any = slice(size * k // len(sharing), size * (k + 1) // len(sharing))
            found[box[0][rows], *box[1:]] = devices[me], rows
    return found


def _state(team: Team, sides: Sequence[Sharded], made: Sequence[Pieced]) -> None:
    """Each process may name a device of its own for an array, so single ones are not compared."""
    if team.size > 1:
        words = {side: repr(Layout.from_jax(side.sharding, side.aval.shape)) for side in {*sides}}
        spread = [words[side] for side in sides if side.sharding.num_devices > 1]
        team.votes.state("shardings", store.digest(spread))
        team.votes.state("arrays or via", store.digest(made))


def _agreed(linked: Sequence[Linked], team: Team) -> Budget:
    """The budget for these stores. Their rounds must be the same in all processes."""
    stores = [each.store for each in linked]
    team.votes.state("stores", store.digest([(s.storage, s.dtype, s.fortran) for s in stores]))
    return Budget.of(team.options, stores)


def _precision(types: Iterable[DType]) -> Any:
    """Elements of 64 bits keep them until they are converted."""
    wide = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in types)
    return jax.enable_x64(wide or jax.config.values["jax_enable_x64"])


def _tree_map(function: Callable[[Keys, Any], Any], tree: Any) -> Any:
    def plain(key: Any) -> Any:
        return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))

    return jax.tree.map_with_path(lambda path, leaf: function((*map(plain, path),), leaf), tree)


_ON_JAX = ends.FrontEnd(_tree_map, x64=False)
