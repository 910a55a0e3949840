"""What each command does and says. Bad input leaves as a `RedistError`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import redist
from redist._audit.report import comparison, reportfile
from redist._cli import ends, explanations, flags, logs
from redist.synthesis import Plan
from redist.typesys import RedistError, limits
from redist.typesys.errors import printable
from redist.typesys.text import printing
from redist.typesys.text.pictures import svg, terminal

T = TypeVar("T")


def plan(arguments: Namespace) -> int:
    found = redist.plan(*ends.read(arguments), **_options(arguments))
    if arguments.svg is not None:
        Path(arguments.svg).write_text(svg.draw(printing.stages(found)), encoding="utf-8")
    print(found.to_json().rstrip() if arguments.json else _report(found, arguments.show))
    return 0


def explain(arguments: Namespace) -> int:
    options = _options(arguments)
    findings = logs.Findings(None if arguments.mesh is None else flags.mesh(arguments.mesh))
    for path in arguments.logs or ["-"]:
        with _opened(path) as stream:
            findings.read(stream, _name(path))
    findings.check()
    for number, (reshard, sightings) in enumerate(findings.reshards.items(), 1):
        print(explanations.heading(number, len(findings.reshards), reshard, sightings), end="\n\n")
        if reshard.transformed:
            print(explanations.fft(reshard), end="\n\n")
            continue
        try:
            found = redist.plan(reshard.src, reshard.dst, reshard.dtype, **options)
        except RedistError as error:
            raise RedistError(f"{sightings.first}: {error}") from None
        print(_report(found, arguments.show), explanations.comparison(found), sep="\n", end="\n\n")
    print(explanations.remedies(findings.reshards))
    if findings.unread:
        complain(f"passed over {findings.unread} of the warnings; the first: {findings.fault}")
    return 0


def verify(arguments: Namespace) -> int:
    from redist._verify import prove

    found = _loaded(arguments.file, Plan.from_json)
    try:
        claims, tables = prove(found)
    except RedistError as error:
        complain(f"{_name(arguments.file)}: {error}")
        return 1
    print(found, end="\n\n")
    print(f"proved ({claims} claims): every element arrives, and no tile breaks the bound")
    steps = sum(len(each.steps) for each in getattr(found, "plans", [found]))
    print(f"tables of transfers checked: {tables} of {steps}")
    return 0


def compare(arguments: Namespace) -> int:
    tolerance = flags.fraction(arguments.tolerance)
    old, new = (_loaded(path, reportfile.loads) for path in (arguments.old, arguments.new))
    text, grown = comparison.compare(old, new, tolerance)
    with contextlib.suppress(BrokenPipeError):  # a gate must fail even if nobody reads why
        print(text)
    return int(grown)


def _loaded(path: str, parse: Callable[[bytes], T]) -> T:
    with _opened(path) as stream:
        text = stream.read(limits.FILE + 1)
    try:
        return parse(text)
    except RedistError as error:
        raise RedistError(f"{_name(path)}: {error}") from None


def complain(message: str) -> None:
    print(f"redist: {printable(message)}", file=sys.stderr)


def _options(arguments: Namespace) -> dict[str, Any]:
    return {
        "strategy": arguments.strategy,
        "max_temp_bytes": None if arguments.max_temp is None else flags.size(arguments.max_temp),
        "topology": None if arguments.topology is None else flags.topology(arguments.topology),
    }


def _report(found: Plan, show: bool) -> str:
    return f"{found}\n\n{terminal.draw(printing.stages(found))}" if show else str(found)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    if path != "-":
        with open(path, "rb") as stream:
            yield stream
    elif sys.stdin is None or sys.stdin.isatty():
        raise RedistError("name a file, or pipe one in")
    else:
        yield sys.stdin.buffer


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
