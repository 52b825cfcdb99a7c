"""`corelane check`: a full verdict for each kernel that a script launches."""

from __future__ import annotations

import argparse
from typing import Any

from corelane.commands.scripts import add_script_arguments, run_script
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError
from corelane.progress import progress_bar
from corelane.runtime.driver.pipeline import Compiled, Invocation
from corelane.runtime.driver.session import Settings

_SOUND = "has no deadlock or race in any order"


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="prove that each kernel of a script cannot deadlock or race")
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless every kernel is proved")
    add_script_arguments(parser, target=False)
    parser.set_defaults(action=_check)


def _check(options: argparse.Namespace) -> int:
    verdicts: dict[tuple[Compiled, object], Verdict] = {}

    def judge(launch: Invocation) -> None:
        compiled, guard = launch.compiled, launch.compiled.checker
        key = compiled, guard.key(launch)
        if (verdict := verdicts.get(key)) is None:
            with progress_bar(f"checking {compiled.kernel.name}") as progress:
                verdict = verdicts[key] = compiled.with_warnings(guard.check_fully(launch, progress))
            _show(verdict, str(verdict))
            if verdict.status == "not proved":
                run = guard.check_run(launch)
                finding = _SOUND if run.status == "proved" else f"is not proved: {run.reason}"
                _show(run, f"{run.kernel}: with this launch's data, it {finding}")
        elif verdict.error is not None:
            raise verdict.error

    run_script(options, Settings(None, options.mesh, False, on_host=True), judge)
    if not verdicts:
        raise ArgumentError(f"{options.script} launched no kernel")
    passing = ("proved",) if options.strict else ("proved", "not proved")
    return int(any(verdict.status not in passing for verdict in verdicts.values()))


def _show(verdict: Verdict, text: str) -> None:
    print(text if verdict.error is None else f"{verdict.kernel}: faulty", flush=True)
    if verdict.error is not None:
        raise verdict.error
    for warning in verdict.warnings:
        print(f"warning: {warning}")
