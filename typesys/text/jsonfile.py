"""JSON files with a format and a version, read so that an error says what is wrong, and where."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

from redist.typesys import limits
from redist.typesys.errors import RedistError, integer, show

T = TypeVar("T")

_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    bool: "true or false",
}


class FileFormat(NamedTuple):
    """`noun` is what errors call such a file. `most_marks` bounds its brackets and quotes."""

    name: str
    version: int
    noun: str
    most_marks: int


def dumps(fields: Mapping[str, object]) -> str:
    lines = (f'  "{key}": {_one_a_line(value)}' for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _one_a_line(value: object) -> str:
    """So that a file can be read and compared line by line."""
    if not (isinstance(value, list) and value):
        return json.dumps(value)
    return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"


def loads(text: str | bytes, expected: FileFormat) -> Entry:
    fields, noun = parse(text, expected), expected.noun
    if not isinstance(fields, dict) or fields.get("format") != expected.name:
        article = "an" if noun[0] in "aeiou" else "a"
        raise RedistError(f'this is not {article} {noun}: it lacks "format": "{expected.name}"')
    version = integer(fields.get("version"), f"the {noun}'s version", least=1)
    if version > expected.version:
        raise RedistError(
            f"the {noun} has format version {show(version)}, newer than this redist's "
            f"{expected.version}; upgrade redist to read it"
        )
    return Entry(fields, "", noun)


def parse(text: str | bytes, expected: FileFormat) -> object:
    file = f"the {expected.noun}"
    if not isinstance(text, str | bytes | bytearray):
        raise RedistError(f"{file}'s text must be str or bytes, got {show(text)}")
    limits.check(len(text), limits.FILE, f"the length of {file}")
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        # Anything but a number takes many times its length in memory.
        marks = sum(map(text.count, '[{"'))
        limits.check(marks, expected.most_marks, "the number of brackets and quotes")
        return json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_object)
    except RedistError as error:
        raise RedistError(f"{file} is damaged: {error}") from None
    except RecursionError:
        raise RedistError(f"{file} is damaged: it is nested too deeply") from None
    except ValueError as error:
        raise RedistError(f"{file} is not valid JSON: {error}") from None


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, times in Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise RedistError(f"an object has the key {show(key)} {times} times")
    return dict(pairs)


class Entry(NamedTuple):
    """A value in the file, and the path to it, for error messages."""

    value: Any
    path: str
    noun: str

    def fail(self, problem: str) -> NoReturn:
        place = f" at {self.path.lstrip('.')}" if self.path else ""
        raise RedistError(f"the {self.noun} is damaged{place}: {problem}") from None

    def build(self, make: Callable[..., T], *arguments: object) -> T:
        try:
            return make(*arguments)
        except RedistError as error:
            self.fail(str(error))

    def typed(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            self.fail(f"expected {_JSON_NAMES[kind]}, got {show(self.value)}")
        return self.value

    def fields(self, *keys: str) -> list[Entry]:
        """Exactly these: a misspelt key must not pass for an absent one."""
        found, known = self.typed(dict), set(keys)
        for key in (*keys, *found):
            if key not in found or key not in known:
                self.fail(f"{show(key)} is {'unknown' if key in found else 'missing'}")
        return [Entry(found[key], f"{self.path}.{key}", self.noun) for key in keys]

    def entries(self, most: int) -> list[Entry]:
        found = self.typed(list)
        self.build(limits.check, len(found), most, "the length of the list")
        return [Entry(value, f"{self.path}[{k}]", self.noun) for k, value in enumerate(found)]
