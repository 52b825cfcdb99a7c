"""Running one file of another project in a process of its own, and saying what became of it."""

import gc
import importlib.util
import multiprocessing
import os
import pkgutil
import re
import runpy
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from shadow import Shadow

import corelane as cl
from corelane import compat
from corelane.compat import availability
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.memory.tensors import as_array, is_torch
from corelane.tile import kernels

MISMATCHES = []  # many files only print that a comparison failed
BY_NORM = []  # for each comparison that the runner made, whether every element was close as well


@dataclass(frozen=True)
class Case:
    path: str  # in the checkout, without `.py`
    drive: object = None  # is given the imported file. Without it, pytest runs the file
    select: str = ""  # pytest's -k
    flags: tuple = ("--noconftest",)  # and its other options
    fixture: str = ""  # if some tests take a fixture with this in its name, only those run
    note: str = ""
    group: str = "examples"  # it is counted with these
    script: bool = False  # run it as `__main__`
    before: object = None  # is given the file's path, before that is imported
    edits: tuple = ()  # pairs of a pattern and its replacement, which shrink the sizes that its script gives
    complaint: str = ""  # a pattern for what it prints in place of failing
    refusal: str = ""  # it is broken, and must raise the error of this name
    verdict: tuple = ()  # what is known without running it


def noted(compare):
    def check(*args, **kwargs):
        try:
            return compare(*args, **kwargs)
        except AssertionError as error:
            MISMATCHES.append(error)
            raise

    return check


@noted
def close(found, wanted, tolerance=2e-2):
    """By the norm of the difference."""
    found, wanted = (torch.as_tensor(x).detach().double() for x in (found, wanted))
    assert found.shape == wanted.shape, f"the shapes differ: {tuple(found.shape)} and {tuple(wanted.shape)}"
    BY_NORM.append(torch.isclose(found, wanted, rtol=1e-2, atol=1e-2).all())
    error = (found - wanted).norm() / wanted.norm().clamp(1e-30)
    assert error < tolerance, f"the relative error is {error:.2g}"


class WideProducts(torch.overrides.TorchFunctionMode):
    """Sums the references' half-precision products in float32, as a GPU does. On a CPU that is also far quicker."""

    NAMES = ("matmul", "__matmul__", "mm", "bmm", "einsum", "conv2d")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        halves = [a for a in args if isinstance(a, torch.Tensor) and a.dtype in (torch.float16, torch.bfloat16)]
        if getattr(func, "__name__", "") not in self.NAMES or not halves:
            return func(*args, **kwargs or {})
        wide = [a.float() if isinstance(a, torch.Tensor) else a for a in args]
        return func(*wide, **kwargs or {}).to(halves[0].dtype)


class Tests:
    """A plugin of pytest that keeps the first failure. A skip is one, unless the file asks for it."""

    def __init__(self, most, fixture):
        self.most, self.fixture, self.error, self.passed = most, fixture, None, 0

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if not any(map(item.get_closest_marker, ("skip", "xfail")))]
        if self.fixture:
            items[:] = [item for item in items if any(self.fixture in name for name in item.fixturenames)] or items
        if self.most and len(items) > self.most:
            items[:] = [items[n * len(items) // self.most] for n in range(self.most)]

    def pytest_exception_interact(self, call):
        error = call.excinfo.value
        self.error = self.error or (error.__cause__ if isinstance(error, pytest.Collector.CollectError) else error)

    def pytest_runtest_logreport(self, report):
        self.passed += report.passed and report.when == "call"
        if report.skipped:
            self.error = self.error or RuntimeError(f"{report.nodeid} was skipped: {report.longrepr[-1]}")


def _edited(path, edits):
    text = path.read_text()
    for pattern, replacement in edits:
        text = re.sub(pattern, replacement, text)
    (copy := Path(path.name).absolute()).write_text(text)
    return copy


def _execute(case, path, options):
    if case.script:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"it exited with {ending.code}"
    elif case.drive:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        case.drive(module)
    else:
        tests = Tests(options.tests, case.fixture)
        flags = ["-q", "-x", "--tb=short", "-p", "no:cacheprovider", "-c", os.devnull]
        pytest.main([str(path), *flags, *case.flags, "-k", case.select], [tests])
        if tests.error or not tests.passed:
            raise tests.error or RuntimeError("no test ran")
        MISMATCHES.clear()  # a test may expect one


def _spoil(compiled, launch):
    """Make wrong all that a launch wrote."""
    for declared, tensor in zip(compiled.kernel.tensors, launch.tensors, strict=True):
        if declared in compiled.written and not declared.dtype.is_packed:
            array = as_array(tensor.detach() if is_torch(tensor) else tensor)
            noise = torch.rand(array.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).numpy()
            array[...] = (noise < 0.5) if array.dtype.kind in "biu" else 8 * noise - 4


def verdict(error):
    name, first_line = type(error).__name__, (str(error).strip() or "no message").splitlines()[0]
    if isinstance(error, cl.Error) or (isinstance(error, ImportError) and "Corelane's adapter" in str(error)):
        return "refused", f"{name}: {first_line}"
    return ("wrong", first_line) if isinstance(error, AssertionError) else ("failed", f"{name}: {first_line}")


def _child(case, options, spoiled, log, pipe):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    path = options.checkout.absolute() / f"{case.path}.py"
    sys.dont_write_bytecode, sys.argv = True, [str(path)]
    sys.path[0] = str(path.parent)
    del sys.modules[__name__]  # the project may have a module of this name
    PROCESS.defaults = Settings(options.target, on_host=options.mode != "run")
    if options.serial:
        make = kernels.Options.of
        kernels.Options.of = lambda *args, **kwargs: replace(make(*args, **kwargs), mapping="serial")
    shadow, launch, launches = Shadow(options.mode, lambda *outcome: pipe.send(outcome)), Compiled.launch, set()
    PROCESS.observers = [lambda each: launches.add(each.compiled)]
    if spoiled:
        Compiled.launch = lambda compiled, each: (launch(compiled, each), _spoil(compiled, each))
    elif options.mode != "run":
        Compiled.launch = lambda compiled, each: shadow.launch(compiled, each, launch)
    compat.install()
    availability.RUNNERS += (__name__,)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.testing.assert_close = noted(torch.testing.assert_close)
    try:
        with tempfile.TemporaryDirectory() as folder, WideProducts():
            os.chdir(folder)
            if case.before:
                case.before(path)
            _execute(case, _edited(path, case.edits) if case.edits else path, options)
        if MISMATCHES:
            raise MISMATCHES[0]
        detail = f"{len(launches)} kernels" + f", off by {shadow.worst:.1e}" * (options.mode == "compare")
        detail += ", by the runner's norm" * bool(BY_NORM) + " alone" * (not all(BY_NORM))
        detail = "; ".join([detail, *shadow.spills])
        found = ("ok", detail) if launches else ("unchecked", "it launches no kernel")
        found = ("wrong", f"it should raise {case.refusal}") if case.refusal else found
    except (Exception, SystemExit, pytest.fail.Exception) as error:
        traceback.print_exception(error, limit=-8)
        is_meant = case.refusal and case.refusal == type(error).__name__
        found = ("rightly refused", verdict(error)[1]) if is_meant else verdict(error)
    pipe.send(verdict(shadow.fault) if shadow.fault else found)


def _once(case, options, spoiled=False):
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # A fork spares each file the import of torch.
        child = multiprocessing.get_context("fork").Process(target=_child, args=(case, options, spoiled, log, theirs))
        child.start()
        child.join(options.timeout)
        late = child.is_alive()
        child.kill()
        child.join()
        found = ("timed out", "")
        while ours.poll():
            found = ours.recv()
        log.seek(0)
        printed = log.read()
    if found[0] == "ok" and case.complaint and (line := re.search(f".*({case.complaint}).*", printed)):
        found = "wrong", line[0]
    return (*(found if late or not child.exitcode else ("failed", "the process died")), printed)


def preload():
    """Import once what every file's process would."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("codegen.host", "dataflow.checker", "polyhedral", "compat.ttl"):
        package = importlib.import_module(f"corelane.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()  # or each child's collector would copy every page


def outcome(case, options):
    """A verdict, a detail, and what the file printed."""
    if case.verdict:
        return *case.verdict, ""
    found = _once(case, options)
    if found[0] == "ok" and options.audit:
        word, detail, _ = _once(case, options, spoiled=True)
        if word in ("ok", "timed out"):
            return "unchecked", f"with wrong results it is {word}", found[2]
        if word != "wrong":
            return "ok", f"{found[1]}; wrong results stop it with {detail}", found[2]
    if found[0] not in ("ok", "rightly refused") and options.target not in (None, "host"):
        on_host = _once(case, type(options)(**vars(options) | {"target": "host", "mode": "run"}))
        return found if on_host[0] == "ok" else ("not on the host", *on_host[1:])
    return found


def names(checkout: Path, folder: str, pattern: str = "**/*.py", having: str = ""):
    """The files in a folder, as cases name them."""
    paths = (path for path in sorted((checkout / folder).glob(pattern)) if having in path.read_text(errors="replace"))
    return [path.relative_to(checkout).with_suffix("").as_posix() for path in paths]
