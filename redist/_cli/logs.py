"""XLA's warnings that it replicates an array, as they are found in logs."""

import re
from dataclasses import dataclass, field
from typing import BinaryIO

from redist._cli import pasted
from redist._cli.reshards import LoggedReshard, reshard
from redist.typesys import Mesh, RedistError, limits

_MOST_RESHARDS = 1000
_MOST_OPERATIONS = 4


def _words(*wordings: str) -> re.Pattern[str]:
    """Spaces are lost where lines are joined, and gained where a browser has joined them."""
    return re.compile("|".join(r"\s{0,8}+".join(words.replace(" ", "")) for words in wordings))


# So few letters that no wrapping breaks them twice.
_START = pasted.phrase("Involuntary full re", "Falling back to rep")
_FFT = _words("tiled FFT")
_END = pasted.phrase("As the last resort", "You probably want")
_SOURCE = _words("go from sharding")
_TARGET = re.compile(r"(?<=\})\s{0,8}t\s?o\s{0,8}(?=\{)")
_REST = _words("efficiently for", "without doing")
_INSTRUCTION = _words("HLO operation", "Operation:")
_NEXT_INSTRUCTION = re.compile(r"%[\w.-]{1,200}+\s?=")
_RESULT = re.compile(
    r":?\s{0,8}+%?[\w.-]{1,200}+\s{0,8}+=\s{0,8}+(\w{1,40}+\[(?:(?:<=)?[0-9]{1,19}+(?:,\s?|(?=\])))*+\])"
)
_FFT_REST = re.compile(
    r"[^=]{0,400}+=\s?\w{3,5},\s?fft_length=\{([0-9,]{1,200}+)\},\s?"
    r"sharding=(\{(?:[^{}]++|\{[^{}]*+\})*+\})"
)
_OPERATION = re.compile(r'op_name="([^"]{1,200})')
_LINE = re.compile(r'source_file="([^"]{1,200})"\s*source_line=(\d{1,9})')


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
        for line, text in pasted.messages(stream, _START, _END):
            fft = text.startswith("F")
            if fft and not _FFT.search(text, 0, 500):  # something else falls back
                continue
            place = f"{name}, line {line}"
            try:
                found, operation = _parse(text, fft, self.mesh)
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


def _parse(text: str, fft: bool, mesh: Mesh | None) -> tuple[LoggedReshard, str]:
    """The reshard behind one warning, and the operation that it names."""
    prose, *instruction = _INSTRUCTION.split(text, maxsplit=1)
    result = _RESULT.match(instruction[0]) if instruction else None
    # A warning without an end runs on into the log, whose operations are not its own.
    rest = _NEXT_INSTRUCTION.split(instruction[0][result.end() :], maxsplit=1)[0] if result else ""
    if fft:
        if not result or not (more := _FFT_REST.match(rest)):
            raise RedistError("the warning is cut short, or does not give the FFT's sharding")
        lengths, sharding = more.groups()
        found = reshard(sharding, sharding, result[1], mesh, lengths.count(",") + 1)
    else:
        source, target = _shardings(prose)
        found = reshard(source, target, result[1] if result else "" if instruction else None, mesh)
    line, name = _LINE.search(rest), _OPERATION.search(rest)
    return found, " at ".join(filter(None, [name and name[1], line and f"{line[1]}:{line[2]}"]))


def _shardings(text: str) -> list[str]:
    pieces = []
    for separator in (_SOURCE, _TARGET, _REST):
        piece, *more = separator.split(text, maxsplit=1)
        if not more:
            raise RedistError("the warning is cut short, or does not give two shardings")
        text = more[0]
        pieces.append(piece.strip())
    return pieces[1:]
