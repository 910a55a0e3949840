"""The `redist` command. It needs no devices and never imports JAX."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import redist
from redist._cli import commands
from redist.synthesis.options import STRATEGIES
from redist.typesys import RedistError

__all__ = ["main"]


_EXAMPLES = """examples:
  redist plan --mesh x=4,y=2 'f32[16@y,16,16@x]' 'f32[16,16@(x,y),16]'
  redist plan --mesh 4x2 --shape 16,16 --dtype bf16 'P("x", "y")' 'P("y", "x")' --show
  python train.py 2>&1 | redist explain
  redist verify plan.json
  redist compare main.json branch.json
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 1 for a failed proof or comparison, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 0
    try:
        arguments = _parser().parse_args(argv)
        status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        commands.complain(f"{error.filename or 'input or output'}: {error.strerror or error}")
        return 2
    except RedistError as error:
        commands.complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            message += " (a value with spaces needs quotes)"
        raise RedistError(f"{message}; see '{self.prog} --help'")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="redist",
        description="Plan, explain and prove redistributions of arrays, without any devices.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"redist {redist.__version__}")
    add = parser.add_subparsers(required=True, metavar="{plan,explain,verify,compare}").add_parser

    plan = add("plan", help="find the way from one layout to another")
    plan.set_defaults(run=commands.plan)
    plan.add_argument("src", help="""a type, 'f32[16@x,8]', or a spec, 'P("x", None)'""")
    plan.add_argument("dst", help="the same, for the target")
    plan.add_argument("--mesh", help="x=4,y=2, or 4x2 for axes named x, y, z, w")
    plan.add_argument("--shape", help="the global shape, such as 16,8, if no type gives it")
    plan.add_argument("--dtype", help="such as f32 or float32, if no type gives it")
    plan.add_argument("--devices", metavar="IDS", help="the mesh's ids in row-major order")
    plan.add_argument("--dst-mesh", metavar="MESH", help="the target's mesh, if it is another")
    plan.add_argument("--dst-devices", metavar="IDS", help="the target's ids, if they are others")
    _add_options(plan)
    output = plan.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print a plan file")
    output.add_argument("--show", action="store_true", help="draw which device holds which tile")
    plan.add_argument("--svg", metavar="FILE", help="write that picture to a file")

    explain = add("explain", help="plan each reshard that XLA warns about in a log")
    explain.set_defaults(run=commands.explain)
    explain.add_argument("logs", nargs="*", metavar="LOG", help="by default, standard input")
    explain.add_argument("--mesh", help="such as x=4,y=2, for warnings that name no axes")
    _add_options(explain)
    explain.add_argument("--show", action="store_true", help="draw which device holds which tile")

    verify = add("verify", help="prove a plan file right")
    verify.set_defaults(run=commands.verify)
    verify.add_argument("file", nargs="?", default="-", help="by default, standard input")

    compare = add("compare", help="show what has changed between two audits, and fail if it grew")
    compare.set_defaults(run=commands.compare)
    compare.add_argument("old", help="a file from report.to_json()")
    compare.add_argument("new", help="the same")
    compare.add_argument(
        "--tolerance", default="0.01", help="the fraction by which a total may grow (0.01)"
    )
    return parser


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strategy", choices=STRATEGIES, default="auto")
    parser.add_argument(
        "--max-temp", "--max-temp-bytes", metavar="SIZE", help="for temporaries, such as 64MiB"
    )
    parser.add_argument(
        "--topology", help="cpu, gpu, tpu or mpi; or links, such as x=12.5GB/s:20us,y=300GB/s:5us"
    )
