"""Which frame of a stack is the user's."""

from __future__ import annotations

import linecache
import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_FOLDERS = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
_LIBRARY = re.compile(
    "|".join([".*/(site|dist)-packages/", *(re.escape(f"{f}/") for f in _FOLDERS)])
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def users_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame outside installed packages, or else the innermost one."""
    own = [frame for frame in stack if not _LIBRARY.match(frame.file)]
    return next(iter(own or stack), None)


def caller() -> str:
    """The user's line that this thread is running."""
    stack = [Frame(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    return str(users_frame(stack))
