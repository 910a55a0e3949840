"""A checkpoint that is being saved. One rename puts it in the place of the earlier one."""

from __future__ import annotations

import glob
import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from redist._storage import formats
from redist._storage.formats import INDEX, INDEX_SUFFIX, METADATA, NPY, SAFETENSORS, SINGLE
from redist._storage.stores import Stored, attempt
from redist.typesys import RedistError
from redist.typesys.errors import show

SHARD_BYTES = 5 * 10**9
_ABANDONED_SECONDS = 3600  # a draft that nobody has written for so long is that of a killed save


class Unpublished:
    """Every process makes one with the same `token`, and the first alone calls all but `opened`.

    Attributes:
        head: the file whose name stays, which for a folder is the index.
        files: the arrays by name in each file, under the name that it will have.
    """

    def __init__(
        self, path: Path, names: Sequence[str], arrays: Sequence[Stored], token: str
    ) -> None:
        self._token, self._names, self._suffix = token, names, path.suffix.lower()
        if not (named := dict(zip(names, arrays, strict=True))):
            raise RedistError(f"there is nothing to save to {path}: x, or via(x), has no arrays")
        if self._suffix == NPY and list(names) != [""]:
            raise RedistError(f"{path} can hold one array, but x is a tree; use .safetensors")
        if self._suffix != NPY:
            _check_names(names, arrays)
        if self._suffix in (NPY, SAFETENSORS):
            self.head, self.files = path, {path: named}
            return
        self.head = path if path.name.endswith(INDEX_SUFFIX) else path / INDEX
        shards, size = [dict[str, Stored]()], 0
        for name, array in named.items():
            nbytes = array.storage.nbytes(array.shape)
            if shards[-1] and size + nbytes > SHARD_BYTES:
                shards, size = [*shards, {}], 0
            shards[-1][name], size = array, size + nbytes
        stem = self.head.name.removesuffix(INDEX_SUFFIX)
        self.files = {
            self.head.with_name(f"{stem}-{k:05}-of-{len(shards):05}.{token}{SAFETENSORS}"): shard
            for k, shard in enumerate(shards, 1)
        }

    def _partial(self, path: Path) -> Path:
        number = [self.head, *self.files].index(path)
        return path.with_name(f".{self.head.name}.{self._token}-{number}.partial")

    def start(self) -> None:
        with attempt(f"save to {self.head}"):
            with suppress(FileExistsError):
                self.head.parent.mkdir(parents=True)
            if self.head.is_dir():
                raise RedistError("it is a folder")
            self._remove_abandoned()
            if self.head not in self.files:
                self._start_index()
            for path, arrays in self.files.items():
                if self._suffix == NPY:
                    formats.start_npy(self._partial(path), arrays[""])
                else:
                    formats.start_tensors(self._partial(path), arrays)

    def _remove_abandoned(self) -> None:
        """Before anything is written, which may need the room."""
        folder, hidden = self.head.parent, f".{self.head.name}."
        with suppress(OSError):
            for path in folder.glob(f"{glob.escape(hidden)}*.partial"):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    token = path.name.removeprefix(hidden).partition("-")[0]
                    renamed = {*folder.glob(f"*-of-*.{glob.escape(token)}{SAFETENSORS}")}
                    for each in [*renamed - self._listed(), path]:
                        each.unlink()

    def _listed(self) -> set[Path]:
        """The files that the index names now, if there is one."""
        with suppress(RedistError):
            return set() if self.head in self.files else {*formats.shards(self.head).values()}
        return set()

    def _start_index(self) -> None:
        arrays = [array for shard in self.files.values() for array in shard.values()]
        index = {
            "metadata": {"total_size": sum(array.storage.nbytes(array.shape) for array in arrays)},
            "weight_map": {name: path.name for path, shard in self.files.items() for name in shard},
        }
        with self._partial(self.head).open("x") as file:
            print(json.dumps(index, indent=2), file=file, flush=True)
            os.fsync(file.fileno())

    def opened(self, files: ExitStack) -> list[Stored]:
        """The arrays to write. Closing `files` puts them on the disk."""
        found: dict[str, Stored] = {}
        for path, partial in zip(self.files, map(self._partial, self.files), strict=True):
            if not partial.exists():
                raise RedistError(
                    f"this process does not see the files that were begun for {self.head}; "
                    "all must save to one path, on a file system that they share"
                )
            file = formats.written(partial, str(path), files)
            held = formats.npy if self._suffix == NPY else formats.tensors
            arrays = held(partial, file)
            for name, array in ({"": arrays} if isinstance(arrays, Stored) else arrays).items():
                found[name], array.name = array, f"{name!r} to {path}" if name else str(path)
        return [found[name] for name in self._names]

    def publish(self) -> None:
        folder, shards = self.head.parent, [path for path in self.files if path != self.head]
        with attempt(f"save to {self.head}"):
            for path in self.files.keys() | {self.head}:
                with suppress(OSError):  # what was private stays so
                    shutil.copymode(self.head, self._partial(path))
            for path in shards:
                self._partial(path).rename(path)
            if shards:
                _sync(folder)
            old = self._listed()
            self._partial(self.head).replace(self.head)
            _sync(folder)
            if self.head.name == INDEX:  # or that file would be loaded in its place
                (folder / SINGLE).unlink(missing_ok=True)
        with suppress(OSError):
            for path in old:
                if path.parent == folder and path.suffix == SAFETENSORS:
                    path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Once the head has been renamed, this does nothing."""
        with suppress(OSError):
            if self._partial(self.head).exists():
                fresh = self.files.keys() - {self.head}
                for path in [*fresh, *map(self._partial, [*fresh, self.head])]:
                    path.unlink(missing_ok=True)


def _check_names(names: Sequence[str], arrays: Sequence[Stored]) -> None:
    formats.check_installed()
    taken = {METADATA: "the format's metadata"}
    for name, array in zip(names, arrays, strict=True):
        if not name:
            raise RedistError(f"{array.name} has no name; pass a dict of arrays, or save to .npy")
        if name in taken:
            raise RedistError(f"{array.name} would be named {show(name)}, as is {taken[name]}")
        taken[name] = array.name


def _sync(folder: Path) -> None:
    """So that a loss of power cannot undo an earlier rename, and keep a later one."""
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
