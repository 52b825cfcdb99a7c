"""`corelane build`: every stage of each kernel that a script launches, as files."""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from corelane.commands.scripts import add_script_arguments, run_script
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import printer
from corelane.dataflow.passes.lists import LEGALISE, PREPARE
from corelane.dataflow.passes.manager import PASS, run_passes
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.driver.session import Settings


def register(commands: Any) -> None:
    parser = commands.add_parser("build", help="write each kernel's IR and machine code; needs no device")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to write to")
    parser.add_argument("--passes", action="store_true", help="also write the IR after each pass")
    add_script_arguments(parser, target=True)
    parser.set_defaults(action=_build)


def _files(launch: Invocation, passes: bool) -> dict[str, bytes]:
    """By the endings of their names."""
    compiled = launch.compiled
    shared = replace(compiled.context(compiled.target), listings=True)
    run_passes(compiled.traced, (*LEGALISE, *PREPARE), shared)
    artifact = compiled.target.build(compiled.job(launch.aliased, compiled.target), listings=True)
    report = "".join(f"{note}\n" for note in (*artifact.notes, *dict.fromkeys(shared.notes)))
    texts = {**compiled.sources, "ir": compiled.text, "report.txt": report}
    files = {ending: text.encode() for ending, text in texts.items()} | shared.files | dict(artifact.files)
    stages = {"traced.ir": printer.kernel(compiled.traced).encode()}
    stages |= {ending.removeprefix(PASS): files.pop(ending) for ending in list(files) if ending.startswith(PASS)}
    return files | {f"{number}-{name}": text for number, (name, text) in enumerate(stages.items()) if passes}


def _build(options: argparse.Namespace) -> None:
    folder: Path = options.output.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot make the folder {options.output}: {error.strerror}") from None
    seen: set[object] = set()
    counts = Counter[str]()

    def write(launch: Invocation) -> None:
        compiled = launch.compiled
        if (compiled.text, launch.aliased) in seen:
            return
        seen.add((compiled.text, launch.aliased))
        name = compiled.kernel.name
        counts[name] += 1
        stem = name if counts[name] == 1 else f"{name}-{counts[name]}"
        files = _files(launch, options.passes)
        for ending, content in files.items():
            path = folder / f"{stem}.{ending}"
            if path.exists() and path.samefile(script):
                raise ArgumentError(f"{path} would overwrite the script", hint="Choose another folder with -o.")
            path.write_bytes(content)
        print(f"{options.output / stem}.{{{','.join(files)}}}")

    script = Path(options.script).absolute()
    run_script(options, Settings(options.target, options.mesh, on_host=True), write)
    if not seen:
        raise ArgumentError(f"{options.script} launched no kernel")
