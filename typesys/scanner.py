"""Reading text token by token, with errors that point at the place."""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from redist.typesys import limits
from redist.typesys.errors import RedistError, show

T = TypeVar("T")

_MOST_TOKENS = 2**14  # a list of numbers counts as one


class Scanner:
    """A place in `text`, which should be a `subject` such as "layout". Spaces are passed over."""

    def __init__(self, text: str, subject: str) -> None:
        limits.check(len(text), limits.TEXT, f"the length of the {subject}'s text")
        self.text, self.subject, self.at, self._tokens = text, subject, 0, 0

    def take(self, pattern: str) -> str | None:
        match = re.compile(rf"\s*+({pattern})").match(self.text, self.at)
        if not match:
            return None
        self.at, self._tokens = match.end(), self._tokens + 1
        limits.check(self._tokens, _MOST_TOKENS, f"the number of tokens in the {self.subject}")
        return match[1]

    def expect(self, pattern: str, what: str) -> str:
        token = self.take(pattern)
        if token is None:
            self.fail(f"expected {what}")
        return token

    def fail(self, problem: str, at: int | None = None) -> NoReturn:
        rest = self.text[self.at if at is None else at :].lstrip()
        column = len(self.text) - len(rest) + 1
        place = f"column {column} ({show(rest[:16])})" if rest else "the end"
        raise RedistError(f"cannot read {self.subject} {show(self.text)} at {place}: {problem}")

    def whole(self, rule: Callable[[], T]) -> T:
        result = rule()
        self.expect(r"\Z", "nothing more")
        return result

    def items(self, rule: Callable[[], T], close: str, most: int, what: str) -> list[T]:
        """A list up to its closing bracket; a trailing comma is fine."""
        found: list[T] = []
        while not self.take(re.escape(close)):
            found.append(rule())
            limits.check(len(found), most, what)
            self.expect(f",|(?={re.escape(close)})", f"',' or '{close}'")
        return found

    def number(self, what: str) -> int:
        return int(self.expect(r"[0-9]{1,19}(?![0-9])", what))

    def numbers(self, most: int, what: str) -> list[int]:
        """Any numbers with commas between them. There may be one for each device, so be quick."""
        text = self.expect(r"(?:[0-9]{1,19}+\s*+(?:,\s*+|(?![0-9])))*+", what)
        limits.check(text.rstrip().rstrip(",").count(",") + 1, most, f"the number of {what}")
        return list(map(int, text.replace(",", " ").split()))
