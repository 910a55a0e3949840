"""Finding messages in a log, and undoing what saving, wrapping and quoting did to them."""

import codecs
import html
import itertools
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from redist.typesys import limits

_LONGEST_MARGIN = 200
_MOST_LINES = 2**16

# XLA's shardings and shapes have none of these, so they can go wherever a line ends or begins.
_SIDES = " \t\xa0|\u2502\u2503"  # padding, and the sides of boxes
_MARKS = _SIDES + ">#+"  # of quotes, comments and diffs
_GAP = rf"[\r\n{_MARKS}]{{0,{2 * _LONGEST_MARGIN}}}+"
_PREFIX = rf"[^\r\n]{{0,{_LONGEST_MARGIN}}}?(?<![A-Za-z])"
_BREAK = rf"[{_MARKS}]{{0,{_LONGEST_MARGIN}}}+[\r\n]{{1,4}}+{_PREFIX}"
_LINE = re.compile(r"[^\r\n]++")
_FIELD = re.compile(r"\s*+(?:[^\s:>|\]]*+[:>|\]]|\S++(?=\s))")
_DIGITS = re.compile(r"[0-9]++")
_COLOUR = re.compile(r"(?:\x1b|\u241b|\\u001b|\\x1b|\\033)\[[0-9;]{0,32}+[mK]")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\{1,8}+([^\w\s]|_)|&#?\w{2,6};")
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def phrase(*wordings: str) -> re.Pattern[str]:
    """Any of these, broken anywhere by marks, or in one place by a line with any prefix."""
    patterns = []
    for words in wordings:
        patterns.append(_GAP.join(words.replace(" ", "")))
        patterns += (words[:k].strip() + _BREAK + words[k:].strip() for k in range(1, len(words)))
    return re.compile("|".join(patterns))


def messages(
    stream: BinaryIO, start: re.Pattern[str], end: re.Pattern[str]
) -> Iterator[tuple[int, str]]:
    """The line of each `start`, and its text up to `end`, the next one or the limit on texts."""
    block = stream.read(limits.TEXT)
    # PowerShell's `>` writes UTF-16, which this tells from UTF-8.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(block))(errors="replace")
    text, at, line, newline = "", 0, 1, ""
    while block or at < len(text):
        text = text[:at] + _COLOUR.sub("", text[at:] + decoder.decode(block, final=not block))
        newline = newline or _newline(text)
        settled = max(len(text) - limits.TEXT, at) if block else len(text)
        starts = (match.start() for match in start.finditer(text, at))
        for first, after in itertools.pairwise(itertools.chain(starts, [len(text)])):
            if first >= settled:
                break
            line, at = line + text.count(newline, at, first), first
            last = min(after, first + limits.TEXT)
            ending = end.search(text, first, last)
            whole = _unwrapped(text[first : ending.start() if ending else last], _head(text, first))
            yield line, _ESCAPE.sub(_unescaped, whole).translate(_STRAIGHT)
        line += text.count(newline, at, settled)
        at = min(settled, 2 * _LONGEST_MARGIN)  # kept for the head of the next message
        text, block = text[settled - at :], block and stream.read(limits.TEXT)


def _newline(text: str) -> str:
    """Among line feeds, a bare CR is a progress bar's, and grep -n does not count it."""
    body = text.rstrip()
    return "\r" if "\r" in body and "\n" not in body else "\n"


def _head(text: str, at: int) -> str:
    """What stands before `at` on its line."""
    return text[max(at - 2 * _LONGEST_MARGIN, 0) : at].replace("\r", "\n").rpartition("\n")[2]


def _unwrapped(text: str, head: str) -> str:
    """One line. The margin is as much of `head` as each later line repeats, numbers aside.

    A terminal breaks lines inside words and an editor between them, so no space is put back.
    """
    lines = (match[0].lstrip(_MARKS).rstrip(_SIDES) for match in _LINE.finditer(text))
    pieces, margin = [next(lines, "")], _fields(head.lstrip(_MARKS) + " ")
    for line in itertools.islice(filter(None, lines), _MOST_LINES):
        pairs = zip(margin, _fields(line) if margin else (), strict=False)
        shared = list(itertools.takewhile(_alike, pairs))
        margin = margin[: len(shared)]
        pieces.append(line[sum(len(own) for _, own in shared) :].lstrip(_MARKS))
    return "".join(pieces)


def _fields(line: str) -> list[str]:
    """The pieces of which a prefix may be made: `[rank 3]` has two, and `12:30:` too."""
    return _FIELD.findall(line[:_LONGEST_MARGIN])


def _alike(fields: tuple[str, str]) -> bool:
    return len({_DIGITS.sub("0", field.strip()) for field in fields}) == 1


def _unescaped(match: re.Match[str]) -> str:
    """JSON's, Markdown's and HTML's escapes."""
    return chr(int(match[1], 16)) if match[1] else match[2] or html.unescape(match[0])
