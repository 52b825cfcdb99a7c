"""`corelane run`: a script, with its kernels on a chosen target."""

from __future__ import annotations

import argparse
from typing import Any

from corelane.commands.scripts import add_script_arguments, run_script
from corelane.runtime.driver.session import Settings


def register(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a script, whether written for Corelane, TT-Lang or TileLang")
    parser.add_argument("--no-check", action="store_true", help="skip the proof against deadlocks and races")
    parser.add_argument("--real-ttnn", action="store_true", help="leave Tenstorrent's ttnn in place of our stand-in")
    add_script_arguments(parser, target=True)
    parser.set_defaults(action=_run)


def _run(options: argparse.Namespace) -> None:
    run_script(options, Settings(options.target, options.mesh, False if options.no_check else None))
