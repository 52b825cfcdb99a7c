"""What becomes of each file of TileLang's `examples/` that `run_tilelang.py` leaves out, on a target.

    python tests/conformance/survey_tilelang.py CHECKOUT [--target T] [--mode build|compare|run] [WORD ...]

Every file with a kernel in it is listed, and those in `tilelang_examples.py` are run, each in its own process.

build    The host runs the kernels as they are derived for the target, and each is also compiled for it.
compare  Each kernel's first launch is also repeated on the target, a simulator, and must agree with the host's.
run      The file runs on the target, and is held to its own tolerances.

A file that fails without the target's help is "not on the host", and does not count. Some references need einops.
"""

import argparse
import importlib.abc
import importlib.machinery
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import run_tilelang
import torch
from tilelang_examples import CHECKED, UNCHECKED

from corelane import compat
from corelane.compat.tilelang import autotuner
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.tile import profiler
from corelane.tuning import stopwatch

TOLERANCE = 2e-2  # of a tensor's norm
COUNTED = ("ok", "refused", "wrong", "failed", "timed out")


class GpuPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets a file import what only its reference or its progress bar needs, if that is not installed."""

    NAMES = ("fla", "flash_attn", "mamba_ssm", "triton", "tqdm")

    def find_spec(self, name, path, target=None):
        absent = name.partition(".")[0] in self.NAMES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="1.0", __file__=spec.name)

    def exec_module(self, module):
        pass


class Shadow:
    """Gives each kernel that the host launches to the target too, and keeps the first fault."""

    def __init__(self, mode, report):
        self.mode, self.report, self.seen = mode, report, set()
        self.fault, self.worst = None, 0.0

    def launch(self, compiled, launch, on_host):
        if self.fault or compiled.text in self.seen:
            return on_host(compiled, launch)
        self.seen.add(compiled.text)
        copies = {id(x): x.detach().clone() for x in launch.tensors}
        tensors = [copies[id(x)] for x in launch.tensors]
        on_host(compiled, launch)
        self.report("timed out", f"in `{compiled.kernel.name}`")
        job = compiled.job(launch.aliased)
        try:
            artifact = compiled.target.build(job, listings=False)
            if self.mode == "compare":
                compiled.target.load(job, artifact)([x.data_ptr() for x in tensors], launch.scalars, tensors)
                self.compare(compiled, tensors, launch.tensors)
        except Exception as error:
            traceback.print_exc(limit=-8)
            self.fault = verdict(error)

    def compare(self, compiled, found, wanted):
        """Where the host leaves no finite value, as in the parts of an output that nothing writes, any will do."""
        for tensor, ours, theirs in zip(compiled.kernel.tensors, found, wanted, strict=True):
            ours, theirs = ours.double(), theirs.detach().double()
            finite = theirs.isfinite()
            error = float((ours - theirs)[finite].norm() / theirs[finite].norm().clamp(1e-30))
            assert error <= TOLERANCE, f"`{tensor.name}` of `{compiled.kernel.name}` is off by {error:.2g} of its norm"
            assert (ours == theirs)[theirs.isinf()].all(), f"`{tensor.name}` lacks the host's infinities"
            self.worst = max(self.worst, error)


def verdict(error):
    refused = type(error).__name__ in ("CompileError", "CapacityError")
    first_line = (str(error).strip() or "no message").splitlines()[0]
    return "refused" if refused else "wrong" if isinstance(error, AssertionError) else "failed", first_line


def run_file(name, settings, mode, checkout, log, pipe):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    path = checkout / "examples" / f"{name}.py"
    sys.dont_write_bytecode, sys.argv = True, [str(path)]
    sys.path.insert(0, str(path.parent))
    sys.meta_path.append(GpuPackages())
    PROCESS.defaults = settings
    shadow, launch, launches = Shadow(mode, lambda *outcome: pipe.send(outcome)), Compiled.launch, []
    PROCESS.observers = [lambda each: launches.append(each.compiled.text)]
    if settings.on_host:
        Compiled.launch = lambda compiled, each: shadow.launch(compiled, each, launch)
    compat.install()
    torch.manual_seed(0)
    try:
        with run_tilelang.WideProducts():
            (CHECKED | UNCHECKED)[name](SimpleNamespace(**runpy.run_path(str(path), run_name=path.stem)))
        assert launches, "no kernel was launched"
        detail = f"{len(set(launches))} kernels" + f", off by {shadow.worst:.1e}" * (mode == "compare")
        pipe.send(shadow.fault or ("ok", detail + ", no reference" * (name in UNCHECKED)))
    except (Exception, SystemExit) as error:
        traceback.print_exc(limit=-8)
        pipe.send(shadow.fault or verdict(error))


def outcome(name, settings, options):
    """A verdict, a detail, and what the file printed."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        arguments = (name, settings, options.mode, options.checkout, log, theirs)
        child = multiprocessing.get_context("fork").Process(target=run_file, args=arguments)
        child.start()
        child.join(options.timeout)
        late = child.is_alive()
        child.kill()
        child.join()
        found = ("timed out", "")
        while ours.poll():
            found = ours.recv()
        log.seek(0)
        return (*(found if late or not child.exitcode else ("failed", "the process died")), log.read())


def survey(name, options):
    if name not in CHECKED | UNCHECKED:
        return "no driver", "", ""
    settings = Settings(options.target, on_host=options.mode != "run")
    found = outcome(name, settings, options)
    if found[0] != "ok":
        on_host = found if options.target == "host" else outcome(name, replace(settings, target="host"), options)
        if on_host[0] != "ok":
            return "not on the host", *on_host[1:]
    return found


def shorten():
    """Nothing is timed twice, a tuner tries only its first candidate, and new tensors start as NaN."""
    candidates = autotuner._Tuned._candidates
    autotuner._Tuned._candidates = lambda *args: candidates(*args)[:1]
    profiler.do_bench = stopwatch.do_bench = lambda function, *args, **kwargs: (function(), 1.0)[1]
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.compile = lambda function=None, **options: function or torch.compile  # it would take a stand-in for triton
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*", metavar="WORD", help="take only the files whose paths hold one of these")
    parser.add_argument("--target", default="host")
    parser.add_argument("--mode", choices=("build", "compare", "run"), default="build")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each file")
    parser.add_argument("--verbose", action="store_true", help="show the end of what a failing file printed")
    options = parser.parse_intermixed_args()
    examples = options.checkout / "examples"
    if not examples.is_dir():
        parser.error(f"{options.checkout} is not a checkout of TileLang: it has no examples")
    paths = sorted(path for path in examples.rglob("*.py") if "T.Kernel" in path.read_text(errors="replace"))
    names = [path.relative_to(examples).with_suffix("").as_posix() for path in paths]
    names = [name for name in names if all(case.path != f"examples/{name}" for case in run_tilelang.CASES)]
    shorten()
    counts, families = Counter(), set()
    for name in (name for name in names if not options.words or any(word in name for word in options.words)):
        start = time.perf_counter()
        word, detail, printed = survey(name, options)
        counts[word] += 1
        families |= {name.partition("/")[0]} if word == "ok" else set()
        detail = detail.replace(f"{examples.absolute()}{os.sep}", "")[:200]
        print(f"{word:15} {time.perf_counter() - start:5.1f} s  {name}.py  {detail}", flush=True)
        if options.verbose and word != "ok":
            print(*(f"       {line[:200]}" for line in printed.splitlines()[-30:]), sep="\n", flush=True)
    total = sum(counts[word] for word in COUNTED)
    print(f"{counts['ok']} of the {total} files that run on the host pass, from {len(families)} families")
    print(", ".join(f"{word}: {count}" for word, count in counts.most_common()))
    return counts["ok"] != total


if __name__ == "__main__":
    sys.exit(main())
