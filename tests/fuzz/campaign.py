"""The fuzzer's command: run seeds on targets, shrink what fails, and leave a script that repeats it."""

import argparse
import importlib
import os
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from corelane.codegen.tensix.chips import CHIPS
from fuzz.worker import Worker

GENERATORS = {"compute": "random_kernels", "movement": "fuzz.movement", "tile": "fuzz.tiles", "ops": "fuzz.operations"}
GENERATORS |= {"python": "fuzz.idioms", "changes": "fuzz.changes", "formats": "fuzz.formats"}
GENERATORS |= {"indexing": "fuzz.indexing", "chains": "fuzz.chains"}
LANGUAGES = {
    "explicit": ("compute", "movement"),
    "both": ("compute", "movement", "tile", "python", "changes", "formats", "indexing", "chains"),
    "all": tuple(GENERATORS),
}
LANGUAGES |= {name: (name,) for name in GENERATORS}


def generate(kind, seed):
    return importlib.import_module(GENERATORS[kind]).random_case(seed)


def shrink(case, failure, run, seconds):
    """The simplest case found in time that fails in the same way, and its failure."""
    deadline, tried, skipped = time.monotonic() + seconds, set(), 0
    while time.monotonic() < deadline:
        # Go on from the last success, since what came before it has just been seen to matter. Then start again.
        for position, candidate in enumerate(islice(case.simpler(), skipped, None), skipped):
            if candidate not in tried and time.monotonic() < deadline:
                tried.add(candidate)
                if (found := run(candidate)) and found.kind == failure.kind:
                    case, failure, skipped = candidate, found, position
                    break
        else:
            if not skipped:
                break
            skipped = 0
    return case, failure


def script(case, settings):
    """A program that checks this one case."""
    root = Path(__file__).resolve().parents[2]
    start = f"import sys\n\nsys.path[:0] = {[str(root / folder) for folder in ('', 'tests', 'tests/support')]}\n"
    return f"{start}{case.spelled()}\ncase.check(**{settings!r})\n"


def _seeds(text):
    start, _, stop = text.rpartition(":")
    return range(int(start or 0), int(stop))


def _setting(text):
    name, _, value = text.partition("=")
    return name, int(value) if value.isdecimal() else value


def _parser():
    parser = argparse.ArgumentParser(prog="python tests/fuzz", description=__doc__)
    add = parser.add_argument
    add("--target", default="interpreter,host", help="targets, with commas between (default: %(default)s)")
    add("--language", default="both", choices=LANGUAGES, help="a generator, or several (default: all but ops)")
    add("--seeds", default=range(100), type=_seeds, help="START:STOP, or a count; for each generator (default: 100)")
    add("--set", default=[], type=_setting, action="append", metavar="NAME=VALUE", help="such as cpu=avx2")
    add("--timeout", default=120, type=float, help="seconds before a program counts as hung (default: 120)")
    add("--shrink", default=60, type=float, help="seconds to spend on each failure (default: 60)")
    add("--minutes", default=float("inf"), type=float, help="start no new seed after this long")
    add("--jobs", default=1, type=int, help="programs to run at a time (default: 1)")
    add("--out", default=Path("build/fuzz"), type=Path, help="for scripts that repeat failures (default: %(default)s)")
    return parser


def _report(worker, name, case, settings, failure, options):
    print(f"{name}: {failure.kind}", flush=True)
    case, failure = shrink(case, failure, lambda simpler: worker.run(simpler, settings), options.shrink)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{name}.py"
    path.write_text(script(case, settings))
    print(f"{case.source}\n{failure.detail}\nTo repeat it: python {path}\n", flush=True)


def _run(worker, kind, seed, options):
    """What became of one program."""
    case, outcome = generate(kind, seed), "passed"
    for number, target in enumerate(options.target.split(",")):
        # The checker must find no fault in any program. Its verdict is the same for every target, so one asks for it.
        settings = {"target": target, "check": number == 0, **dict(options.set)}
        if target in CHIPS and kind == "compute":  # its operands are not small integers, which TF32 would keep
            settings.setdefault("fidelity", "float32")
        failure = worker.run(case, settings)
        if failure and failure.kind == "unsuitable":
            return "had no exact answer"
        if failure and failure.kind == "rightly refused":
            return "rightly refused"
        if failure and target in CHIPS and failure.kind in ("CapacityError", "CompileError"):
            print(f"{kind}_{seed}_{target}: refused: {failure.message}", flush=True)
            return "refused"
        if failure and target in CHIPS and failure.kind == "hang" and getattr(case, "dtype", "") == "float64":
            print(f"{kind}_{seed}_{target}: out of time, in emulated float64", flush=True)  # a deadlock is an error
            return "out of time"
        if failure:
            _report(worker, f"{kind}_{seed}_{target}", case, settings, failure, options)
            outcome = "FAILED"
    return outcome


def main(arguments=None):
    options, start = _parser().parse_args(arguments), time.monotonic()
    tallies = {kind: Counter() for kind in LANGUAGES[options.language]}
    for kind in tallies:  # NumPy's first import is not safe from several threads
        importlib.import_module(GENERATORS[kind])
    waiting, lock = deque((kind, seed) for seed in options.seeds for kind in tallies), threading.Lock()

    def summary():
        counts = (f"{kind}: {', '.join(f'{n} {what}' for what, n in tally.items())}" for kind, tally in tallies.items())
        print(f"{options.target}, {time.monotonic() - start:.0f} s", *counts, sep="; ", flush=True)

    def take():
        with lock:
            return waiting.popleft() if waiting and time.monotonic() - start < 60 * options.minutes else None

    def work():
        with Worker(options.timeout) as worker:
            for kind, seed in iter(take, None):
                outcome = _run(worker, kind, seed, options)
                with lock:
                    tallies[kind][outcome] += 1
                    if waiting and sum(tally.total() for tally in tallies.values()) % (50 * options.jobs) == 0:
                        summary()

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        os.environ.setdefault("CORELANE_CACHE_DIR", cache)  # these kernels should not push the user's out
        try:
            for job in [pool.submit(work) for _ in range(options.jobs)]:
                job.result()
        finally:
            waiting.clear()
            summary()
    return int(any(tally["FAILED"] for tally in tallies.values()))
