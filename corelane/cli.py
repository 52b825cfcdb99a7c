"""The `corelane` command."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import traceback
from collections.abc import Sequence

from corelane.commands import build, check, roofline, run, selftest, view
from corelane.dataflow.errors import Error
from corelane.runtime.version import VERSION

_COMMANDS = (run, check, build, view, selftest, roofline)
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE
_MACHINERY = ("corelane", "importlib", "runpy")
# A flag that could be abbreviated today would stop working when a later one began alike.
_Parser = functools.partial(argparse.ArgumentParser, allow_abbrev=False)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="corelane", description="A dataflow compiler for grids of cores.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Parser)  # type: ignore[call-overload]
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        status = int(options.action(options) or 0)
        sys.stdout.flush()
        return status
    except Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not hasattr(options, "script"):  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        _show_traceback(error)
        return 1


def _show_traceback(error: Exception) -> None:
    """Leave out our own frames, unless the error arose in one: then it is our bug, and they are the evidence."""
    report = traceback.TracebackException.from_exception(error)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [module.partition(".")[0] in _MACHINERY for module in modules]
    misspelt = isinstance(error, AttributeError) and report.stack[-1].name == "__getattr__" and not ours[-2]
    if not ours[-1] or misspelt or isinstance(error, SyntaxError | ModuleNotFoundError):
        report.stack[:] = [frame for frame, hidden in zip(report.stack, ours, strict=False) if not hidden]
    print(*report.format(), sep="", end="", file=sys.stderr)
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        print("Corelane does not install torch by itself. Run: pip install torch", file=sys.stderr)
