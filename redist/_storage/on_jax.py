"""`load` and `save` on JAX.

Where each process can read or write its own tiles in slabs, it copies them on the host. Any other
store goes through the devices, in rounds.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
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
from redist._storage.staging import Stager
from redist._storage.stores import attempt
from redist._via import rules, tracing
from redist.backends.jax import compat, host_offload, store
from redist.backends.jax.pieces import Sharded
from redist.synthesis import Options
from redist.typesys import Layout, RedistError
from redist.typesys.dtypes import DType
from redist.typesys.errors import show
from redist.typesys.layout import Shape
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
    with meetings.team("load", processes) as team, ExitStack() as files:
        options, of = pipeline.parsed(given), "source" if via is None else "via(source)"
        stored = ends.sources(source, dst if via is None else True, _tree_map, files, team)
        stores, numbers = ends.numbered(stored, _tree_map)
        tree, made = links.converted(via, numbers, [(s.shape, s.dtype) for s in stores], x64=False)
        outline: Any = jax.tree.structure(tree)
        wanted, side_for = {}, functools.cache(_side)
        targets = arguments.per_leaf("dst", dst, tree, outline, of=of)
        for j, keys in enumerate(names := ends.keyed(tree, _tree_map)):
            if isinstance(shape := getattr(targets[j], "shape", None), tuple):
                links.check_shape("dst" + ends.path_of(keys), shape, made[j], stores)
            if targets[j] is not None:
                with attempt(f"load {of}{ends.path_of(keys)}"):
                    wanted[j] = _wanted(made[j], targets[j], side_for)
        linked = list(links.to_load(stores, {j: w.made for j, w in wanted.items()}).values())
        budget, results = Budget.of(options, (each.store for each in linked)), dict[int, Any]()
        _state(team, options, [w.side for w in wanted.values()], [w.made for w in wanted.values()])
        ends.state_keys(names, team)
        team.votes.state("stores", store.digest([each.store.storage for each in linked]))
        with _precision(each.store.dtype for each in linked):
            stages = _loading(linked, wanted, results, options, budget, team)
            pipeline.run(list(stages), budget, team.votes)
        return outline.unflatten(map(results.get, range(len(made))))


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
    options: Options,
    budget: Budget,
    team: Team,
) -> Iterator[SlabStage]:
    boxes = {j: _boxes(w.side.sharding, w.side.aval.shape) for j, w in wanted.items()}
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
            stager = Stager(compat.device_order(sides[numbers[0]][0].sharding), options, budget)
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
def _boxes(sharding: NamedSharding, shape: Shape, everywhere: bool = False) -> dict[Any, Ranges]:
    """The tile of each of this process's devices, in the order of the mesh."""
    index = sharding.devices_indices_map(shape)
    return {
        device: tuple(range(n)[cut] for n, cut in zip(shape, index[device], strict=True))
        for device in compat.device_order(sharding)
        if everywhere or device in sharding.addressable_devices
    }


@functools.lru_cache(maxsize=256)
def _distinct(side: Sharded) -> Sharded:
    """Without the replicas that can share a buffer, as CPU devices of one process can."""
    if _has_device_memory(side.sharding) or not side.aval.size:
        return side
    holders = defaultdict[Ranges, dict[int, Any]](dict)
    for device, box in _boxes(side.sharding, side.aval.shape, True).items():
        holders[box].setdefault(device.process_index, device)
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
    tiles = defaultdict(set)
    for device, box in _boxes(side.sharding, side.aval.shape, True).items():
        tiles[device.process_index].add(box)
    return side.tile_bytes * max(map(len, tiles.values())) * _has_device_memory(side.sharding)


def _has_device_memory(sharding: NamedSharding) -> bool:
    return host_offload.has_device_memory(compat.device_order(sharding)[0].platform)


def save(target: Any, x: Any, via: Any, src: Any, given: dict[str, Any]) -> None:
    tree: Any
    values, tree = jax.tree.flatten(x)
    named = (getattr(value, "sharding", None) for value in values)
    meshes = {s.mesh for s in named if isinstance(s, NamedSharding) and isinstance(s.mesh, Mesh)}
    everyone = list(dict.fromkeys(d for m in sorted(meshes, key=str) for d in m.devices.flat))
    processes = shardings.processes(everyone) or [jax.process_index()]
    if jax.process_index() not in processes:
        return
    with meetings.team("save", processes) as team:
        options, described = pipeline.parsed(given), list[Any]()
        numbers = tree.unflatten(range(len(values)))
        claims = arguments.per_leaf("src", src, x, tree)
        for i, keys in enumerate(ends.keyed(numbers, _tree_map)):
            with attempt(f"save x{ends.path_of(keys)}"):
                values[i], leaf = _source(values[i], claims[i], alone=team.size == 1)
                described.append(leaf)
        types = [(value.shape, value.dtype) for value in values]
        tree, made = links.converted(via, numbers, types, x64=False)
        sides = [Sharded(leaf.aval, leaf.sharding) for leaf in described if leaf.sharding]
        _state(team, options, sides, made)
        results = list(zip(ends.keyed(tree, _tree_map), made, strict=True))
        of = "x" if via is None else "via(x)"
        with (
            ends.targets(target, results, of, jax.tree.leaves(x), team) as (stores, ranks),
            _precision(dtype for _, dtype in types),
        ):
            linked = [each for each in map(links.to_save, stores, made) if each.pieces]
            budget, writers = Budget.of(options, stores), tuple(processes[rank] for rank in ranks)
            stager = Stager([d for d in everyone if d.process_index in writers], options, budget)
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
            aval = ShapedArray(value.shape, value.dtype)
            return value, Leaf(aval, value.shape, _plain(sharding), True, None, None)
    plain = np.asarray(value, None if hasattr(value, "dtype") else jax.typeof(value).dtype)
    plain = plain.astype(plain.dtype.newbyteorder("="), copy=False)
    return plain, Leaf(ShapedArray(plain.shape, plain.dtype), plain.shape, None, False, None, None)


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
    me, holders = jax.process_index(), defaultdict[Ranges, dict[int, Any]](dict)
    if sharding is None:
        return {slabs.whole(aval.shape): (None, ...)} if me == writers[0] else {}
    for device, box in _boxes(sharding, aval.shape, True).items():
        if device.process_index in writers and not _has_device_memory(sharding):
            holders[box][device.process_index] = device
    found = {}
    for box, devices in holders.items():
        nbytes = math.prod(slabs.extent(box)) * aval.dtype.itemsize
        sharing = list(devices)[: max(nbytes // _SHARE_BYTES, 1)]
        if me in sharing and len(sharing) == 1:
            found[box] = devices[me], ...
        elif me in sharing:
            k, size = sharing.index(me), len(box[0])
            rows: Any = slice(size * k // len(sharing), size * (k + 1) // len(sharing))
            found[box[0][rows], *box[1:]] = devices[me], rows
    return found


def _state(team: Team, options: Options, sides: Sequence[Sharded], made: Sequence[Pieced]) -> None:
    """Each process may name a device of its own for an array, so single ones are not compared."""
    if team.size > 1:
        words = {side: repr(Layout.from_jax(side.sharding, side.aval.shape)) for side in {*sides}}
        spread = [words[side] for side in sides if side.sharding.num_devices > 1]
        team.votes.state("options", (options.strategy, options.max_temp_bytes, options.topology))
        team.votes.state("shardings", store.digest(spread))
        team.votes.state("arrays or via", store.digest(made))


def _precision(types: Iterable[DType]) -> Any:
    """Elements of 64 bits keep them until they are converted."""
    wide = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in types)
    return jax.enable_x64(wide or jax.config.values["jax_enable_x64"])


def _tree_map(function: Callable[[Keys, Any], Any], tree: Any) -> Any:
    def plain(key: Any) -> Any:
        return next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))

    return jax.tree.map_with_path(lambda path, leaf: function((*map(plain, path),), leaf), tree)
