"""The reshards behind XLA's "Involuntary full rematerialization" warnings in a log."""

import codecs
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from redist._cli import shardings
from redist._cli.shardings import HloSharding
from redist.typesys import Layout, Mesh, RedistError, dtypes, limits, notation, subaxes
from redist.typesys.dtypes import DType
from redist.typesys.layout import Shape
from redist.typesys.notation import Scanner


class LoggedReshard(NamedTuple):
    src: Layout
    dst: Layout
    dtype: DType
    named: bool  # whether XLA or the user named the axes
    notes: tuple[str, ...]  # what had to be assumed


@functools.lru_cache(maxsize=64)
def reshard(source: str, target: str, result: str | None, given: Mesh | None) -> LoggedReshard:
    """The problem behind one warning, which tells less than a plan needs.

    `result` is the type of one device's tile under `source`, such as f32[8,16,4].
    """
    src, dst = shardings.parse(source), shardings.parse(target)
    rank = max(len(src.dims), len(dst.dims))
    src, dst = (end._replace(dims=end.dims or ((),) * rank) for end in (src, dst))
    if len(src.dims) != len(dst.dims):
        raise RedistError(f"the shardings have ranks {len(src.dims)} and {len(dst.dims)}")
    if subaxes.size(src.manual) != subaxes.size(dst.manual):
        raise RedistError("the shardings differ in their manual axes")
    dtype, shape, note = _array(src, dst, result)
    notes = [note]
    if src.manual:
        shape = (subaxes.size(src.manual), *shape)
        src, dst = (end._replace(dims=(end.manual, *end.dims)) for end in (src, dst))
        notes.append("Dimension 0 stands for the manual axes of the enclosing shard_map.")

    known = [end.mesh for end in (src, dst) if end.mesh and end.named] + [given] * bool(given)
    layouts, named = [], True
    for end, other in ((src, dst), (dst, src)):
        own = end.mesh or other.mesh or given or Mesh({})
        fitting = [mesh for mesh in known if mesh and mesh.size == own.size]
        if end.named:
            mesh = own
        elif fitting:
            mesh = Mesh(fitting[0].shape, own.order)
        else:
            alike = [e.subaxes for e in (src, dst) if e.mesh and e.mesh.order == own.order]
            mesh, named = shardings.invent_mesh(own, sum(alike, ())), False
        spec = [notation.name_axes(dim, mesh) for dim in end.dims]
        layouts.append(Layout(mesh, shape, spec, unreduced=notation.name_axes(end.unreduced, mesh)))
    if not named:
        remedy = f"--mesh has {given.size} devices" if given else "pass yours with --mesh"
        notes.append(f"The warning names no axes, so these names are invented; {remedy}.")
    return LoggedReshard(layouts[0], layouts[1], dtype, named, tuple(notes))


def _array(src: HloSharding, dst: HloSharding, result: str | None) -> tuple[DType, Shape, str]:
    parts = [subaxes.size(dim) for dim in src.dims]
    dtype, tile = _tile(result) if result else (dtypes.as_dtype("float32"), None)
    if tile is not None and (len(tile) == len(parts) or not parts):
        shape = tuple(n * count for n, count in zip(tile, parts or [1] * len(tile), strict=True))
        return (
            dtype,
            shape,
            f"The shape is XLA's tile, {result}, times the tiles, padding included.",
        )
    least = tuple(math.lcm(n, subaxes.size(dim)) for n, dim in zip(parts, dst.dims, strict=True))
    return dtype, least, "The warning gives no shape, so this is the least that splits evenly."


def _tile(result: str) -> tuple[DType, Shape]:
    scanner = Scanner(result, "shape")
    name = scanner.expect(r"\w+\[", "a type such as f32[8,16]")[:-1]
    sizes: list[int] = []
    while not scanner.take(r"\]"):
        scanner.take("<=")  # a dynamic dimension's bound
        sizes.append(scanner.number("a dimension's size"))
        scanner.take(",")
        limits.check(len(sizes), limits.RANK, "the rank")
    return dtypes.from_xla(name), tuple(sizes)


_MOST_RESHARDS = 1000
_MOST_OPERATIONS = 4


def _phrase(*wordings: str) -> re.Pattern[str]:
    """A log that was copied from a terminal can break its lines anywhere."""
    return re.compile("|".join(r"\s{0,8}+".join(words.replace(" ", "")) for words in wordings))


_START = _phrase("Involuntary full rematerialization")
_SOURCE = _phrase("go from sharding")
_TARGET = re.compile(r"(?<=\})\s{0,8}to\s{0,8}(?=\{)")
_REST = _phrase("efficiently for", "without doing")
_END = _phrase("As the last resort", "You probably want")
_RESULT = re.compile(r"[^%=]{0,80}%?[\w.-]{1,200}\s*+=\s*+(\w+\[[^\]]*\])")
_OPERATION = re.compile(r'op_name=\\?"([^"\\]{1,200})')
_LINE = re.compile(r'source_file=\\?"([^"\\]{1,200})\\?"\s*source_line=(\d{1,9})')
_NOISE = re.compile(r"[\r\n]|\x1b\[[0-9;]{0,16}m")  # line breaks and colours


@dataclass
class Sightings:
    first: str  # the place in the log
    count: int = 0
    operations: list[str] = field(default_factory=list)


@dataclass
class Findings:
    """The distinct reshards in some logs. One warning that is cut short spoils no other."""

    mesh: Mesh | None
    reshards: dict[LoggedReshard, Sightings] = field(default_factory=dict)
    unread: int = 0
    fault: str = ""  # of the first unread warning

    def read(self, stream: BinaryIO, name: str) -> None:
        for line, text in _warnings(stream):
            place = f"{name}, line {line}"
            try:
                found, operation = _parse(text, self.mesh)
            except RedistError as error:
                self.unread, self.fault = self.unread + 1, self.fault or f"{place}: {error}"
                continue
            seen = self.reshards.setdefault(found, Sightings(place))
            seen.count += 1
            if operation and operation not in seen.operations:
                seen.operations = [*seen.operations, operation][:_MOST_OPERATIONS]
            limits.check(len(self.reshards), _MOST_RESHARDS, "the number of distinct warnings")

    def check(self) -> None:
        """Refuse if no warning could be read, or if the user's mesh fits none."""
        if self.unread and not self.reshards:
            raise RedistError(self.fault)
        if self.mesh and self.reshards and not any(found.named for found in self.reshards):
            found, seen = next(iter(self.reshards.items()))
            raise RedistError(
                f"--mesh has {self.mesh.size} devices, but the warning at {seen.first} has "
                f"{found.src.mesh.size}"
            )


def _warnings(stream: BinaryIO) -> Iterator[tuple[int, str]]:
    """Each warning's line, and the text from its start to the next, up to the limit on texts."""
    block = stream.read(limits.TEXT)
    # PowerShell's `>` writes UTF-16, which this tells from UTF-8.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(block))(errors="replace")
    text, line = "", 1
    while block or text:
        text += decoder.decode(block, final=not block)
        settled, counted = max(len(text) - limits.TEXT, 0) if block else len(text), 0
        starts = (match.start() for match in _START.finditer(text))
        for start, end in itertools.pairwise(itertools.chain(starts, [len(text)])):
            if start >= settled:
                break
            line, counted = line + text.count("\n", counted, start), start
            yield line, text[start : min(end, start + limits.TEXT)]
        line += text.count("\n", counted, settled)
        text, block = text[settled:], block and stream.read(limits.TEXT)


def _parse(text: str, mesh: Mesh | None) -> tuple[LoggedReshard, str | None]:
    rest, pieces = _NOISE.sub("", _END.split(text, maxsplit=1)[0]), []
    for separator in (_SOURCE, _TARGET, _REST):
        piece, *more = separator.split(rest, maxsplit=1)
        if not more:
            raise RedistError("the warning is cut short, or does not give two shardings")
        rest = more[0]
        pieces.append(piece.strip())
    result, line, name = _RESULT.match(rest), _LINE.search(rest), _OPERATION.search(rest)
    operation = " at ".join(filter(None, [name and name[1], line and f"{line[1]}:{line[2]}"]))
    return reshard(pieces[1], pieces[2], result[1] if result else None, mesh), operation
