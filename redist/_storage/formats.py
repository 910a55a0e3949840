"""`.npy`, `.safetensors`, and folders of those as Hugging Face publishes them: their headers.

The formats' libraries check the files. They take and give only whole arrays, and only of NumPy's
own dtypes, so the elements are left to `InFile`.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np

from redist._storage.stores import InFile, Stored, attempt, flushing, is_packed
from redist.typesys import RedistError, dtypes, limits
from redist.typesys.errors import nearest, show
from redist.typesys.text import jsonfile

NPY, SAFETENSORS, INDEX_SUFFIX = ".npy", ".safetensors", ".safetensors.index.json"
SINGLE, INDEX = "model" + SAFETENSORS, "model" + INDEX_SUFFIX
METADATA = "__metadata__"

_INDEX = jsonfile.FileFormat("", 0, "index", 2**22)
_OTHERS = ".bin .gguf .h5 .hdf5 .msgpack .nc .npz .pkl .pt .pth .zarr".split()  # noqa: SIM905
_CODES = {
    "BOOL": "bool",
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{code: code.lower() for code in ("BF16", "F16", "F32", "F64", "C64")},
    **{code: code.lower() for code in ("F8_E5M2", "F8_E5M2FNUZ", "F8_E4M3FNUZ")},
    "F8_E4M3": "f8e4m3fn",
    "F8_E8M0": "f8e8m0fnu",
    "F4": "f4e2m1fn",
    "F6_E2M3": "f6e2m3fn",
    "F6_E3M2": "f6e3m2fn",
}
_DTYPES = {code: dtypes.as_dtype(name) for code, name in _CODES.items()}


class Tensors(dict[str, InFile]):
    """By name. A leaf of a deeper tree is named by its keys, with dots between them."""


def checked_path(given: Any, argument: str) -> Path:
    path = Path(given).expanduser()
    foreign = path.suffix.lower() in _OTHERS and (path.suffix == ".zarr" or not path.is_dir())
    url = "://" in str(given) or re.match(r"\w{2,}:/", str(given))  # as `Path` leaves it
    if foreign or url or not str(given):
        raise RedistError(
            f"{argument} is {show(str(given))}, but a path must be that of a .safetensors file, a "
            "folder of such, or a .npy file, on a mounted file system; open anything else with its "
            "own library, and pass its arrays"
        )
    return path


def version(path: Path) -> list[int]:
    """What changes when a checkpoint is replaced."""
    with attempt(f"open {path}"):
        heads = (path, path / SINGLE, path / INDEX)
        return [head.stat().st_mtime_ns for head in heads if head.is_file()]


def opened(path: Path, files: ExitStack) -> InFile | Tensors:
    """The files stay open, so a save that replaces them meanwhile does not mix two versions."""
    if path.suffix.lower() == NPY:
        return npy(path, file(path, files))
    if path.is_dir():
        index, single = path / INDEX, path / SINGLE
        if not (index.exists() or single.exists()):
            others = sorted(each.name for each in path.glob(f"*{SAFETENSORS}*"))
            raise RedistError(
                f"the folder {path} has neither {SINGLE} nor {INDEX}"
                + f"; name one of {show(others)}" * bool(others)
            )
        # As in `transformers`, which leaves an old index behind when it saves a single file.
        is_shard = single.exists() and index.exists() and {single} < {*shards(index).values()}
        path = single if single.exists() and not is_shard else index
    if not path.name.endswith(INDEX_SUFFIX):
        return tensors(path, file(path, files))
    listed, found = shards(path), Tensors()
    held = {shard: tensors(shard, file(shard, files)) for shard in dict.fromkeys(listed.values())}
    for name, shard in listed.items():
        if name not in held[shard]:
            raise RedistError(
                f"{path} lists {show(name)} in {shard.name}, which lacks it"
                + nearest(name, held[shard])
            )
        found[name] = held[shard][name]
    return found


def file(path: Path, files: ExitStack, mode: str = "rb") -> Any:
    with attempt(f"open {path}"):
        if path.exists() and not path.is_file():  # a pipe would wait for ever
            raise RedistError("it is not a regular file")
        return files.enter_context(open(path, mode))


def written(path: Path, name: str, files: ExitStack) -> Any:
    """A file that is on the disk once `files` has been closed."""
    found = file(path, files, "r+b")
    files.enter_context(flushing(lambda: os.fsync(found.fileno()), name))
    return found


def shards(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    with ExitStack() as files, attempt(f"read {index}"):
        fields = jsonfile.parse(file(index, files).read(limits.FILE + 1), _INDEX)
        listed = fields.get("weight_map") if isinstance(fields, dict) else None
        if not (isinstance(listed, dict) and all(isinstance(v, str) for v in listed.values())):
            raise RedistError('it must have a "weight_map" from the names of tensors to files')
        for name in set(listed.values()):
            parsed = PureWindowsPath(name)  # which knows both kinds of slash
            if parsed.anchor or ".." in parsed.parts:
                raise RedistError(f"it names {show(name)}, but may name only files in its folder")
        paths = {name: index.parent / name for name in set(listed.values())}
        return {tensor: paths[name] for tensor, name in listed.items()}


def npy(path: Path, file: BinaryIO) -> InFile:
    with attempt(f"read {path} as a .npy file"):
        try:
            array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            cut = "mmap length is greater" in str(error)
            raise RedistError("it is shorter than its header says" if cut else str(error)) from None
        return InFile(str(path), array.shape, array.dtype, file, array.offset, array.flags.fnc)


def tensors(path: Path, file: BinaryIO) -> Tensors:
    check_installed()
    import safetensors

    with attempt(f"read {path} as a .safetensors file"):
        length = int.from_bytes(start := file.read(8), "little")
        if start == b"version ":
            raise RedistError("it is only a pointer of Git LFS; run `git lfs pull`")
        limits.check(length, limits.FILE, "the length that it gives for its header")
        with safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(length))
        found = Tensors()
        for name in sorted(header.keys() - {METADATA}):
            shape, code, (offset, _) = map(header[name].get, ("shape", "dtype", "data_offsets"))
            dtype = _DTYPES.get(code, np.dtype("V0"))  # which is refused if it is needed
            found[name] = InFile(f"{name!r} in {path}", shape, dtype, file, 8 + length + offset)
        return found


def check_installed() -> None:
    if not importlib.util.find_spec("safetensors"):
        raise RedistError(
            "this needs the package safetensors, which redist's extra of that name has"
        )


def start_npy(path: Path, array: Stored) -> None:
    if dtypes.narrow(array.dtype):
        raise RedistError(f"a .npy file cannot tell that it holds {array.dtype}; use .safetensors")
    np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)


def start_tensors(path: Path, arrays: Mapping[str, Stored]) -> None:
    """A file with the header, and with room for the elements. The widest go first, to align."""
    codes = {dtype: code for code, dtype in _DTYPES.items() if not is_packed(dtype)}
    header: dict[str, Any] = {METADATA: {"format": "pt"}}  # which `transformers` asks for
    size = 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        if array.dtype not in codes:
            raise RedistError(f"{array.name} has dtype {array.dtype}, which the format lacks")
        offsets = [size, size := size + math.prod(array.shape) * array.dtype.itemsize]
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as new:
        new.write(len(text).to_bytes(8, "little") + text)
        new.truncate(8 + len(text) + size)
