"""What the commands that run a user's script share."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Callable

from corelane import compat
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.targets.registry import TARGETS, synchronize


def _existing(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}")
    return path


def add_script_arguments(parser: argparse.ArgumentParser, *, target: bool) -> None:
    if target:
        text = "one of %(choices)s; the default is the tensors' own device"
        parser.add_argument("--target", choices=TARGETS, metavar="TARGET", help=text)
    parser.add_argument("--mesh", help="a name from `corelane list-hardware`, or a hardware file")
    parser.add_argument("script", type=_existing, metavar="SCRIPT")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script").required = False
    parser.set_defaults(flags=[flag for action in parser._actions for flag in action.option_strings])


def _note_misplaced_flags(options: argparse.Namespace) -> None:
    """`corelane run a.py --target cuda` would otherwise use the host without a word."""
    for word in options.args:
        if (flag := word.partition("=")[0]) in options.flags and flag not in ("-h", "--help"):
            print(f"note: {flag} goes to the script. If it is meant for corelane, put it first.", file=sys.stderr)


def run_script(options: argparse.Namespace, settings: Settings, *observers: Callable[[Invocation], None]) -> None:
    """Run the script as `python` would, with our adapters in place. A call of `sys.exit(0)` just ends it."""
    if settings.mesh:
        settings.mesh_for(None)  # a bad mesh is reported before the script starts
    _note_misplaced_flags(options)
    PROCESS.defaults, PROCESS.observers = settings, observers  # for good: the script's threads may outlast it
    compat.install(real_ttnn=getattr(options, "real_ttnn", False))
    sys.argv = [options.script, *options.args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    try:
        # A kernel's source is read when it is first called, and the script may have changed folder by then.
        runpy.run_path(os.path.abspath(options.script), run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (0, None):
            raise
    synchronize()  # a GPU kernel's failure must fail the command
