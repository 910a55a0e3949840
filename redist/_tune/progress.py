"""One line of progress, on a terminal only."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TextIO

from redist._tune.race import Candidate, Standing

_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(*, shown: bool) -> Iterator[Callable[[list[Candidate]], None]]:
    """A function that shows the state of a race. The line is wiped at the end."""
    with contextlib.ExitStack() as stack:
        terminal = _terminal(stack) if shown else None

        def write(text: str) -> None:
            if terminal is not None:
                width = shutil.get_terminal_size().columns - 1
                print(_CLEAR_LINE + text[:width], end="", file=terminal, flush=True)

        stack.callback(write, "")
        yield lambda candidates: write(describe(candidates))


def _terminal(stack: contextlib.ExitStack) -> TextIO | None:
    if sys.stderr and sys.stderr.isatty():
        return sys.stderr
    # Open MPI makes a rank's standard output a terminal even if its own goes to a log.
    if sys.stdout and sys.stdout.isatty():
        with contextlib.suppress(OSError):
            return stack.enter_context(open("/dev/tty", "w"))
    return None


def describe(candidates: list[Candidate]) -> str:
    timed = [candidate for candidate in candidates if candidate.log_times]
    best = 1e3 * math.exp(min(candidate.estimate for candidate in timed))
    counts = Counter(candidate.standing for candidate in candidates)
    standings = ", ".join(f"{counts[standing]} {standing.value}" for standing in Standing)
    return f"redist.tune: {len(timed)}/{len(candidates)} timed; {standings}; best {best:.4g} ms"
