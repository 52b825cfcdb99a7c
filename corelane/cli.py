"""The `corelane` command."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from corelane.commands import build, check, roofline, run, view
from corelane.dataflow.errors import Error
from corelane.runtime.version import VERSION

_COMMANDS = (run, check, build, view, roofline)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="corelane", description="A dataflow compiler for grids of cores.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.action(options) or 0)
    except Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        _show_from_script(error, getattr(options, "script", None))
        return 1


def _show_from_script(error: Exception, script: str | None) -> None:
    """Print a traceback as Python would have, had it run the script itself."""
    step = error.__traceback__
    while step and script and os.path.abspath(step.tb_frame.f_code.co_filename) != os.path.abspath(script):
        step = step.tb_next
    traceback.print_exception(
        type(error), error, step if step or isinstance(error, SyntaxError) else error.__traceback__
    )
