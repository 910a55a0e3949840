"""From the arguments to stored arrays and results, for JAX and MPI. Only `via` imports JAX."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redist._storage import formats
from redist._storage.drafts import Unpublished
from redist._storage.pipeline import Team
from redist._storage.stores import InFile, Sliced, Stored, attempt, flushing
from redist.typesys import RedistError, limits
from redist.typesys.dtypes import DType
from redist.typesys.errors import nearest, show
from redist.typesys.layout import Shape
from redist.typesys.via.arrays import Pieced

Keys = tuple[Any, ...]
TreeMap = Callable[[Callable[[Keys, Any], Any], Any], Any]  # gives a function each leaf's keys too
Types = Sequence[tuple[Shape, DType]]


class FrontEnd(NamedTuple):
    """How it walks a tree, and whether `via` has 64-bit types whatever JAX is set to."""

    tree_map: TreeMap
    x64: bool


def path_of(keys: Keys) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def _dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def numbered(tree: Any, tree_map: TreeMap) -> tuple[list[tuple[Keys, Any]], Any]:
    """Its leaves with their keys, and a tree of their numbers."""
    leaves = list[tuple[Keys, Any]]()

    def number(keys: Keys, leaf: Any) -> int:
        leaves.append((keys, leaf))
        return len(leaves) - 1

    return leaves, tree_map(number, tree)


class Results(NamedTuple):
    """A `tree` of their numbers, which is called `name`, and each one's keys and pieces."""

    name: str
    tree: Any
    keys: list[Keys]
    made: list[Pieced]

    @classmethod
    def of(
        cls, name: str, numbers: Any, types: Types, via: Any, team: Team, front: FrontEnd
    ) -> Results:
        """From such a tree of the sources."""
        if via is None:
            made = [Pieced.whole(i, *each) for i, each in enumerate(types)]
        else:
            from redist._via import tracing

            name = f"via({name})"
            numbers, made = tracing.converted(via, numbers, types, x64=front.x64)
        leaves, tree = numbered(numbers, front.tree_map)
        for keys, leaf in leaves:
            if not isinstance(leaf, int):
                raise RedistError(
                    f"{name}{path_of(keys)} is a {type(leaf).__name__}, but off JAX a tree has "
                    "only dicts, lists and tuples"
                )
        # Arrays of one shape could else be mixed up, as by ordered dicts that differ in order.
        names = repr([_dotted(keys) for keys, _ in leaves])
        team.votes.state("the keys", f"{zlib.crc32(names.encode()):08x}")
        return cls(name, tree, [keys for keys, _ in leaves], [made[j] for _, j in leaves])

    def check_shape(self, j: int, shape: Shape, stores: Sequence[Stored]) -> None:
        """Refuse a `dst` of this `shape` for a result."""
        if shape != (made := self.made[j]).shape:
            i = made.unchanged
            same = i is not None and stores[i].shape == made.shape
            raise RedistError(
                f"dst{path_of(self.keys[j])} has shape {shape}, but "
                f"{stores[i or 0].name if same else 'what it is for'} has shape {made.shape}"
            )


def _is_array(node: Any) -> bool:
    names = "shape", "dtype", "__getitem__"  # as properties, they may raise
    return all(hasattr(type(node), name) or hasattr(node, name) for name in names)


def _has_keys(node: Any) -> bool:
    """As a dict has, or a group of HDF5 or Zarr. A field that is called `keys` does not count."""
    return callable(getattr(node, "keys", None)) and not _is_array(node)


def _entry(tree: Any, keys: Keys, name: str) -> Any:
    """What `tree`, which is called `name`, has under these keys."""
    if isinstance(tree, formats.Tensors):
        if not keys:
            return dict(tree)
        keys, start = (_dotted(keys),), _dotted(keys) + "."
        if keys[0] not in tree and (below := [key for key in tree if key.startswith(start)]):
            return {key.removeprefix(start): tree[key] for key in below}
    for key in keys:
        if isinstance(tree, Stored) or _is_array(tree):
            raise RedistError(f"{name} is one array, so it has no {show(key)}")
        with attempt(f"list {name}"):
            found = _child(tree, key)
            hint = "" if found else nearest(key, tree.keys() if _has_keys(tree) else ())
        if not found:
            raise RedistError(f"{name} has no {show(key)}{hint}")
        [tree], name = found, name + path_of((key,))
    return tree


def _child(node: Any, key: Any) -> list[Any]:
    """One or none. A group has only strings for names, so it has `0` as "0"."""
    for name in (key, str(key)):
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            is_field = isinstance(name, str) and not _has_keys(node)
            return [getattr(node, name) if is_field else node[name]]
    return []


def _stored(array: Any, name: str, *, writes: bool) -> Stored:
    if not _is_array(array):
        raise RedistError(
            f"{name} must be a stored array, with shape, dtype and slicing, but is {show(array)}"
        )
    with attempt(f"use {name}"):
        return Sliced(name, array, writes=writes)


def sources(
    source: Any, dst: Any, via: Any, team: Team, front: FrontEnd
) -> tuple[list[Stored], Results]:
    """The stored arrays that `dst` names, or with `via` all of them, and what they become."""
    name, tree_map = "source", front.tree_map
    if source is None:
        raise RedistError("source is None; every process reads, so each must open it and pass it")
    team.votes.state("whether source is a path", isinstance(source, str | os.PathLike))
    if isinstance(source, str | os.PathLike):
        path = formats.checked_path(source, name)
        before = formats.version(path)
        source, name = formats.opened(path, team.files), str(path)
        team.meet()
        if formats.version(path) != before:  # so the others may have opened another version
            raise RedistError(f"{path} was replaced while it was being opened; load it again")

    def wrapped(keys: Keys, node: Any) -> Any:
        limits.check(len(keys), limits.NESTING, "the depth of source")
        if isinstance(node, Stored):
            return node
        if _has_keys(node):
            with attempt(f"list source{path_of(keys)}"):
                members = {key: node[key] for key in sorted(node.keys())}
            return tree_map(lambda inner, leaf: wrapped(keys + inner, leaf), members)
        return _stored(node, "source" + path_of(keys), writes=False)

    def named(keys: Keys, _: Any) -> Any:
        return tree_map(lambda inner, leaf: wrapped(keys + inner, leaf), _entry(source, keys, name))

    leaves, numbers = numbered(tree_map(named, dst if via is None else True), tree_map)
    stores = [store for _, store in leaves]
    types = [(store.shape, store.dtype) for store in stores]
    return stores, Results.of("source", numbers, types, via, team, front)


Targets = tuple[Sequence[Stored], Sequence[int]]  # each result's store, and the ranks that write


@contextlib.contextmanager
def targets(target: Any, results: Results, x: Sequence[Any], team: Team) -> Iterator[Targets]:
    """Once the block has ended on every process, all that it wrote is in `target`."""
    named = zip(results.keys, results.made, strict=True)
    arrays = [Stored(results.name + path_of(keys), each.shape, each.dtype) for keys, each in named]
    is_path = isinstance(target, str | os.PathLike)
    team.votes.state("whether target is a path", is_path)
    if not is_path:
        yield _in_place(target, results.keys, arrays, x, team)
        return
    names, token = list(map(_dotted, results.keys)), team.votes.broadcast(secrets.token_hex(4), 0)
    draft = Unpublished(formats.checked_path(target, "target"), names, arrays, token)
    if not team.rank:
        team.files.callback(draft.discard)
        draft.start()
    team.meet()
    with ExitStack() as written:
        stores = draft.opened(written)
        team.meet()  # or a refusal in the first would take the files away
        yield stores, range(team.size)
    team.meet()
    if not team.rank:
        draft.publish()


def _in_place(
    target: Any, leaves: Sequence[Keys], arrays: Sequence[Stored], x: Sequence[Any], team: Team
) -> Targets:
    writers = [rank for rank, has in enumerate(team.votes.gather(target is not None)) if has]
    if not writers:
        raise RedistError("target is None; one process at least must pass a path or stored arrays")
    stores, mapped = [], set(map(_mapped_file, x)) - {None}
    for keys, array in zip(leaves, arrays, strict=True) if target is not None else ():
        given, name = _entry(target, keys, "target"), "target" + path_of(keys)
        if _mapped_file(given) in mapped:
            raise RedistError(f"{name} maps the file that x is read from; save a copy of x")
        stores.append(store := _writable(given, name, len(writers) > 1, team.files))
        if (store.shape, store.dtype) != (array.shape, array.dtype):
            raise RedistError(
                f"{name} has shape {store.shape} and dtype {store.dtype}, but {array.name} has "
                f"{array.shape} and {array.dtype}; create it with those, or convert with via"
            )
    forms = team.votes.broadcast([(s.storage.chunks, s.fortran) for s in stores], writers[0])
    absent = (
        Stored("target" + path_of(keys), a.shape, a.dtype, chunks and (*chunks,), fortran)
        for keys, a, (chunks, fortran) in zip(leaves, arrays, forms, strict=True)
    )
    return stores or list(absent), writers


def _mapped_file(array: Any) -> Path | None:
    name = array.filename if isinstance(array, np.memmap) else None
    return Path(name).resolve() if name else None


def _writable(array: Any, name: str, shared: bool, files: ExitStack) -> Stored:
    store = _stored(array, name, writes=True)
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise RedistError(f"{name} is read-only")
    mapped = isinstance(array, np.memmap) and array.mode != "c"
    path = _mapped_file(array)
    if mapped and isinstance(array.base, mmap.mmap) and path and path.is_file():
        file = formats.written(path, name, files)
        return InFile(name, array.shape, array.dtype, file, array.offset, store.fortran)
    driver = getattr(getattr(array, "file", None), "driver", "mpio")  # h5py's
    if shared and (driver != "mpio" or (isinstance(array, np.ndarray) and not mapped)):
        raise RedistError(
            f"{name} is {'in a file of serial HDF5' if driver != 'mpio' else 'in memory'}, which "
            "several processes cannot write; pass it in one process, and None in all others"
        )
    if flush := getattr(array, "flush", None):
        files.enter_context(flushing(flush, name))
    return store
