"""What the commands that run a user's script share."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Callable

from corelane import compat
from corelane.runtime import pipeline
from corelane.runtime.target import TARGETS, synchronize


def _existing(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path!r}")
    return path


def add_script_arguments(parser: argparse.ArgumentParser, *, target: bool) -> None:
    if target:
        parser.add_argument("--target", choices=list(TARGETS), help="the default is the tensors' own device")
    parser.add_argument("--mesh", help="a machine's name, or a mesh file; the default is the target's")
    parser.add_argument("script", type=_existing, metavar="SCRIPT")
    parser.add_argument("args", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script").required = False


def run_script(
    options: argparse.Namespace,
    settings: pipeline.Settings,
    observer: Callable[[pipeline.Invocation], None] | None = None,
) -> None:
    """Run the script as `python` would, with our adapters in place. A call of `sys.exit(0)` just ends it."""
    if settings.mesh:
        settings.mesh_for(None)  # a bad mesh is reported before the script starts
    pipeline.defaults = settings
    pipeline.observers += [observer] if observer else []
    compat.install()
    sys.argv = [options.script, *options.args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    try:
        runpy.run_path(options.script, run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (0, None):
            raise
    synchronize()  # a GPU kernel's failure must fail the command
