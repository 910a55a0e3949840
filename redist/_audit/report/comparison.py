"""What has changed from one report to another, and whether that is for the worse."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import NamedTuple

from redist._audit.report.printing import changed, shown_bytes, shown_text, shown_time
from redist._audit.report.rows import NETWORK_WEIGHT, LineTotal, ReportData, by_line, joined
from redist.typesys.text.printing import table


class _Source(NamedTuple):
    """What a line is known by. `path` runs from the file's name up, as checkouts differ on top."""

    path: tuple[str, ...]
    number: int
    function: str
    code: str
    moves: tuple[str, int]
    location: str

    @classmethod
    def of(cls, line: LineTotal) -> _Source:
        row = line.rows[0]
        match = re.fullmatch(r"(.*):(\d{1,9})", row.location)
        file, number = (match[1], int(match[2])) if match else (row.location, 0)
        path, moves = tuple(reversed(re.split(r"[/\\]", file))), (line.kinds(), line.traffic_bytes)
        return cls(path, number, row.function, "".join(row.code.split()), moves, row.location)


# From the surest match to the loosest. A line that is edited stays in its function.
_KEYS: list[Callable[[_Source], Hashable]] = [
    lambda s: (s.path[:2], s.function, s.code, s.moves),
    lambda s: (s.path[:1], s.function, s.code, s.moves),
    lambda s: s.code and (s.path[:1], s.function, s.code),
    lambda s: s.code,
    lambda s: (s.path[:1], s.function, s.moves),
    lambda s: (s.path[:1], s.function, s.number),
]


_MOST_LINES = 12
_GATED = {
    "traffic": "traffic_bytes",
    "network bytes": "network_bytes",
    "memory": "memory_bytes",
    "temporaries": "temp_bytes",
}


def compare(old: ReportData, new: ReportData, tolerance: Fraction) -> tuple[str, bool]:
    """The changes as text, and whether a total has grown by more than the fraction `tolerance`.

    XLA's program counts too, unless the new function runs under the pass.
    """
    programs = {"redist.jit": ("", "")}
    if not new.has_pass:
        programs["jax.jit"] = ("xla_", "xla_")
    if old.has_pass and not new.has_pass:
        programs["redist.jit, now jax.jit"] = ("", "xla_")
    has_network = old.network_bytes is not None and new.network_bytes is not None
    totals, parts, grown = [["whole program", "old", "new", "change"]], [], []
    for name, prefixes in programs.items():
        sides = list(zip((old, new), prefixes, strict=True))
        for what, field in _GATED.items():
            before, after = (getattr(report, prefix + field) for report, prefix in sides)
            title = f"{what} under {name}"
            totals.append([title, shown_bytes(before), shown_bytes(after), _change(before, after)])
            # XLA has no traffic for a program that it cannot compile.
            lost = field == "traffic_bytes" and after is None
            if before is not None and (lost or (after or 0) > before * (1 + tolerance)):
                grown.append(title)
        times = [getattr(report, f"{prefix}modelled_seconds") for report, prefix in sides]
        totals.append([f"modelled time under {name}", *map(shown_time, times), _change(*times)])
        lines = (by_line(getattr(report, f"{prefix}collectives")) for report, prefix in sides)
        parts.append(_changed_lines(name, has_network, *lines))
    margin = f"{float(100 * tolerance):g}%"
    verdict = f"Grown by more than {margin}: {'; '.join(grown)}."
    ending = [*_caveats(old, new), verdict if grown else f"No total has grown by over {margin}."]
    parts += [table(totals, "<>>>"), ending]
    return "\n\n".join("\n".join(part) for part in parts if part), bool(grown)


def _changed_lines(
    name: str, has_network: bool, old: dict[str, LineTotal], new: dict[str, LineTotal]
) -> list[str]:
    def change(pair: tuple[LineTotal, LineTotal]) -> int:
        a, b = pair
        far = abs(b.network_bytes - a.network_bytes) * has_network
        return abs(b.traffic_bytes - a.traffic_bytes) + NETWORK_WEIGHT * far

    pairs = sorted(filter(change, _pairs(old, new)), key=change, reverse=True)
    crosses = has_network and any(line.network_bytes for pair in pairs for line in pair)
    fields = ["traffic_bytes", *["network_bytes"] * crosses]

    def sizes(*lines: LineTotal) -> list[str]:
        return [shown_bytes(getattr(x, f) if x.rows else None) for f in fields for x in lines]

    rows = [
        [f"under {name}", "old", "new", *["old network", "new network"] * crosses, "collectives"]
    ]
    for a, b in pairs[:_MOST_LINES]:
        place = (b.rows or a.rows)[0].location
        rows.append([shown_text(place), *sizes(a, b), shown_text(changed(a.kinds(), b.kinds()))])
    if rest := pairs[_MOST_LINES:]:
        rows.append([f"{len(rest)} more lines", *sizes(*map(joined, zip(*rest, strict=True))), ""])
    return table(rows, f"<{'>>' * len(fields)}<") if pairs else []


def _pairs(
    old: dict[str, LineTotal], new: dict[str, LineTotal]
) -> Iterator[tuple[LineTotal, LineTotal]]:
    """Lines that are alike pair off in their order. One that is left gets an empty partner."""
    left, right = (
        dict(sorted((_Source.of(line), line) for line in lines.values())) for lines in (old, new)
    )
    for key in _KEYS:
        waiting: defaultdict[Hashable, deque[_Source]] = defaultdict(deque)
        for source in filter(key, left):
            waiting[key(source)].append(source)
        for source in list(right):
            if partners := waiting.get(key(source)):
                yield left.pop(partners.popleft()), right.pop(source)
    yield from ((line, LineTotal()) for line in left.values())
    yield from ((LineTotal(), line) for line in right.values())


def _change(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return "unknown"
    if before == after:
        return "none"
    return f"{after / before - 1:+z.1%}" if before else "new"


def _caveats(old: ReportData, new: ReportData) -> Iterator[str]:
    if old.devices != new.devices:
        yield shown_text(f"The old report is for {old.devices}, and the new for {new.devices}.")
    for name, report in (("old", old), ("new", new)):
        if report.network_bytes is None:
            yield f"The {name} report has version 1: network bytes and memory are not compared."
        if not report.exact:
            yield f"The {name} report's totals are not exact; its notes say why."
