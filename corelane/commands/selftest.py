"""`corelane selftest`: small checked kernels on a target, and a table to paste into a bug report."""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

from corelane.dataflow.errors import ArgumentError, Error
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.targets.registry import TARGETS, synchronize
from corelane.runtime.version import VERSION

_PACKAGES = ("llvmlite", "numpy", "islpy", "wolfpine", "tt-umd", "ttnn")


class _Result(NamedTuple):
    outcome: str  # ok, WRONG, FAILED, CRASHED or HUNG
    error: float | None = None
    seconds: float | None = None
    detail: str = ""


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a time in seconds")
    return seconds


def register(commands: Any) -> None:
    parser = commands.add_parser("selftest", help="run small checked kernels, and print a table for a bug report")
    text = "one of %(choices)s; the default is %(default)s"
    parser.add_argument("--target", choices=TARGETS, default="host", metavar="TARGET", help=text)
    parser.add_argument("--mesh", help="a name from `corelane list-hardware`, or a hardware file")
    text = "the seconds after which a kernel counts as hung; the default is %(default)s"
    parser.add_argument("--timeout", type=_seconds, default=120, metavar="SECONDS", help=text)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the kernels whose names hold one of these")
    parser.set_defaults(action=_selftest)


def _selftest(options: argparse.Namespace) -> int:
    from corelane.commands.selftest_kernels import CASES

    names = [name for name in CASES if not options.words or any(word.lower() in name for word in options.words)]
    if not names:
        raise ArgumentError("no kernel's name holds one of those words", hint=f"The kernels are: {'; '.join(CASES)}.")
    mesh = Settings(options.target, options.mesh).mesh_for(None)
    print(*_setting(options.target, f"{mesh.name}, {mesh.grid[0]} x {mesh.grid[1]} cores"), sep="\n")
    width = max(map(len, names))
    print(f"\n| {'kernel':{width}} | outcome | error   | limit | seconds |")
    print(f"| {'-' * width} | ------- | ------- | ----- | ------- |", flush=True)
    failures: dict[str, list[str]] = {}  # the kernels that failed in each way
    with tempfile.TemporaryDirectory() as cache:  # so that each kernel is really compiled
        for name in names:
            result = _in_child(name, options, cache)
            error = "" if result.error is None else f"{result.error:.1e}" if result.error else "0"
            seconds = "" if result.seconds is None else f"{result.seconds:.2f}"
            limit = f"{CASES[name].tolerance:.0e}" if CASES[name].tolerance else "0"
            print(f"| {name:{width}} | {result.outcome:7} | {error:7} | {limit:5} | {seconds:>7} |", flush=True)
            if result.outcome != "ok":
                failures.setdefault(result.detail, []).append(name)
    for detail, failed in failures.items():
        print(f"\n{'; '.join(failed)}:", *(f"    {line}" for line in detail.splitlines()), sep="\n")
    print(f"\n{len(names) - sum(map(len, failures.values()))} of {len(names)} kernels passed")
    return int(bool(failures))


def _setting(target: str, mesh: str) -> list[str]:
    from importlib import metadata

    installed = []
    for package in _PACKAGES:
        try:
            installed.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    try:
        device = TARGETS[target].device_name()
    except Error as error:
        device = f"none ({str(error).splitlines()[0]})"
    return [
        f"- corelane {VERSION}, Python {platform.python_version()}, {platform.platform()}",
        f"- packages: {', '.join(installed)}",
        f"- target: {target}",
        f"- device: {device}",
        f"- mesh: {mesh}",
    ]


def _in_child(name: str, options: argparse.Namespace, cache: str) -> _Result:
    """Each kernel has a process and a device of its own, so nothing that one does can stop the next."""
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import run_one; run_one(*sys.argv[1:])"
    command = [sys.executable, "-c", start, name, options.target, options.mesh or ""]
    environment = os.environ | {"CORELANE_CACHE_DIR": cache}
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=options.timeout
        )
    except subprocess.TimeoutExpired:
        return _Result("HUNG", detail=f"it had not finished after {options.timeout:g} seconds")
    if child.returncode or not child.stdout:
        said = child.stderr.splitlines()[-8:]
        return _Result("CRASHED", detail="\n".join([f"the process ended with status {child.returncode}", *said]))
    return _Result(*json.loads(child.stdout.splitlines()[-1]))


def run_one(name: str, target: str, mesh: str) -> None:
    """The child's work."""
    PROCESS.defaults = Settings(target, mesh or None)
    print(json.dumps(judged(name, PROCESS.defaults.mesh_for(None).grid)))


def judged(name: str, machine: tuple[int, int]) -> _Result:
    """The time is that of compiling the kernel, opening the device and running it."""
    import numpy as np

    from corelane.commands.selftest_kernels import CASES

    start = time.perf_counter()
    try:
        found, wanted = (np.asarray(each, np.float64) for each in CASES[name].run(machine))
        synchronize()
    except Exception as error:
        return _Result("FAILED", None, time.perf_counter() - start, f"{type(error).__name__}: {error}")
    seconds = time.perf_counter() - start
    errors = np.nan_to_num(abs(found - wanted) / abs(wanted).max(), nan=math.inf, posinf=math.inf)
    wrong = np.argwhere(errors > CASES[name].tolerance)
    if not len(wrong):
        return _Result("ok", errors.max(), seconds)
    first = tuple(map(int, wrong[0]))
    detail = f"{len(wrong)} of {found.size} elements are wrong. At {first} is {found[first]:g}, not {wanted[first]:g}"
    return _Result("WRONG", errors.max(), seconds, detail)
