"""Running the `redist` command inside the test's process."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from redist._cli import main

DATA = Path(__file__).parent / "data"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main(list(map(str, arguments)))
    return Outcome(status, out.getvalue(), err.getvalue())


def refusal(*arguments, stdin=b""):
    """The one line with which the command refuses."""
    status, out, err = command(*arguments, stdin=stdin)
    assert (status, out, err.count("\n")) == (2, "", 1), (status, out, err)
    return err
