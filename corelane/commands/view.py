"""`corelane view`: the predicted or measured timing and the picture of each kernel that a script launches."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from corelane.commands.scripts import add_script_arguments, run_script
from corelane.dataflow.errors import ArgumentError, Error
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import Settings

_MOST_KERNELS = 32
_IN_FULL = 3  # later kernels have fewer of their events simulated, to bound the time and the memory


def register(commands: Any) -> None:
    parser = commands.add_parser("view", help="predict each kernel's timing on a mesh, and draw it")
    parser.add_argument(
        "-o",
        "--output",
        default=Path("view.html"),
        type=Path,
        metavar="FILE",
        help=".html, .svg, .dot or Perfetto .json",
    )
    parser.add_argument("--rank", action="store_true", help="also time the runners-up of a tile program's mapping")
    parser.add_argument("--measure", action="store_true", help="also run each on its target, with time stamps")
    parser.add_argument("--values", action="store_true", help="find where NaNs begin in every launch, however large")
    add_script_arguments(parser, target=True)
    parser.set_defaults(action=_view)


def _view(options: argparse.Namespace) -> None:
    from corelane.dataflow.timing.prediction import EVENTS
    from corelane.viewer import files, formats, labels, summary
    from corelane.viewer.measured import Measurement
    from corelane.viewer.study import Study

    write, output = formats.writer_for(options.output), options.output.absolute()
    studies: dict[object, Study] = {}
    shown: list[Study] = []
    left_out: set[object] = set()
    latest: Study | None = None

    def observe(launch: Invocation) -> None:
        nonlocal latest
        compiled, guard = launch.compiled, launch.compiled.checker
        key = compiled.text, compiled.mesh, compiled.settings.options.get("fidelity"), guard.key(launch)
        key += (compiled.settings.key,) * options.measure
        if (latest := studies.get(key)) is None:
            if len(studies) >= _MOST_KERNELS:
                with suppress(Error):  # a faulty kernel is always shown
                    guard.admit(launch)
                    left_out.add(key)
                    return
            events = EVENTS if len(studies) < _IN_FULL else EVENTS // 5
            latest = studies[key] = Study(launch, events)
            is_run = options.measure and latest.verdict.error is None
            shown.extend(Measurement(latest, launch, events).beside if is_run else [latest])
        if options.values:
            latest.look_at_values(launch)
        if error := latest.verdict.error:
            raise error  # launching it could hang

    try:
        run_script(options, Settings(options.target, options.mesh, False, on_host=not options.measure), observe)
    except KeyboardInterrupt:
        shown.clear()
        raise
    except Error as error:
        if latest is not None:
            latest.blame(error)
            shown += [latest] * (latest not in shown)
        raise
    finally:  # what was launched is worth seeing, most of all when the script then fails
        sound = [study for study in shown if study.verdict.error is None]
        for study in sound if options.rank else ():
            if study in studies.values() or study.mesh.hardware.name == "generic":  # a prediction beside it has them
                study.rank_mappings()
        if shown:
            files.write_text(output, write(shown))
            print(*map(summary.text, sound, labels.qualifiers(sound)), f"Wrote {options.output}", sep="\n", flush=True)
        if left_out:
            print(f"Only the first {_MOST_KERNELS} kernels are shown; {len(left_out)} more ran.", file=sys.stderr)
    if not studies:
        raise ArgumentError(f"{options.script} launched no kernel")
