"""One line of progress, on a terminal only."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator

from redist._tune.race import Runner, Standing

_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(*, shown: bool) -> Iterator[Callable[[list[Runner]], None]]:
    """A function that shows the state of a race. The line is wiped at the end."""
    # Open MPI gives its ranks a terminal as standard output, but not as standard error.
    terminal = next((s for s in (sys.stderr, sys.stdout) if shown and s and s.isatty()), None)

    def write(text: str) -> None:
        if terminal is not None:
            width = shutil.get_terminal_size().columns - 1
            print(_CLEAR_LINE + text[:width], end="", file=terminal, flush=True)

    try:
        yield lambda runners: write(describe(runners))
    finally:
        write("")


def describe(runners: list[Runner]) -> str:
    timed = [runner for runner in runners if runner.log_times]
    best = 1e3 * math.exp(min(runner.estimate for runner in timed))
    counts = Counter(runner.standing for runner in runners)
    standings = ", ".join(f"{counts[standing]} {standing.value}" for standing in Standing)
    return f"redist.tune: {len(timed)}/{len(runners)} timed; {standings}; best {best:.3g} ms"
