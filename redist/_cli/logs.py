"""Finding XLA's "Involuntary full rematerialization" warnings in a log of any size."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from redist._cli.reshards import Reshard, reshard
from redist.typesys import Mesh, RedistError, limits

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
    reshards: dict[Reshard, Sightings] = field(default_factory=dict)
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


def _parse(text: str, mesh: Mesh | None) -> tuple[Reshard, str | None]:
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
