"""Running a test's kernels for a GPU, whether or not there is one.

Without one the host stands in, so the test's own assertions still run, and every kernel is compiled to PTX, which is
assembled too where ptxas is installed.
"""

import hashlib
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.targets.cuda import CUDA, driver
from corelane.runtime.targets.registry import TARGETS

PRESENT = driver.available()
PTXAS = shutil.which("ptxas")
PATHS = ("native", "sm_80")
needs_gpu = pytest.mark.skipif(not PRESENT, reason="there is no GPU")

_built = set()  # digests of the kernels that `build_by_both_paths` has seen


def assemble(ptx, optimise=False):
    """What ptxas says of the code, or None if there is no ptxas."""
    if PTXAS is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_bytes(ptx)
        name = "sm_90a" if b".target sm_90a" in ptx else "sm_80"
        level = "-O3" if optimise else "-O0"
        command = [PTXAS, "-v", level, "-arch", name, source, "-o", source.with_suffix(".cubin")]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stderr


def build_by_both_paths(compiled, aliased):
    """Compile and assemble a kernel that may have run on another target, unless an equal one came before."""
    digest = hashlib.sha256(f"{compiled.text} {sorted(aliased)}".encode()).digest()
    if digest not in _built:
        _built.add(digest)
        for path in PATHS:
            job = replace(compiled.job(aliased, TARGETS["cuda"]), options={"gpu": path})
            assemble(CUDA.build(job, listings=False).files["ptx"])


class Builds:
    """The kernels that were launched."""

    def __init__(self):
        self.compiled, self._artifacts = {}, {}

    def __call__(self, invocation):
        key = invocation.compiled, invocation.aliased
        if key not in self.compiled:
            self.compiled[key] = invocation.compiled.job(invocation.aliased, TARGETS["cuda"])
            if not PRESENT:
                assemble(self.last.files["ptx"])

    @property
    def last(self):
        key = next(reversed(self.compiled))
        if key not in self._artifacts:
            self._artifacts[key] = CUDA.build(self.compiled[key], listings=False)
        return self._artifacts[key]

    @property
    def notes(self):
        return "\n".join(self.last.notes)

    @property
    def hopper(self):
        return b".target sm_90a" in self.last.files["ptx"]


@contextmanager
def _observed(observer):
    with mock.patch.object(PROCESS, "observers", [*PROCESS.observers, observer]):
        yield observer


def cuda_by_default(path="native"):
    return mock.patch.object(PROCESS, "defaults", Settings("cuda", options={"gpu": path}, on_host=not PRESENT))


@contextmanager
def on_gpu(path="native"):
    with cuda_by_default(path), _observed(Builds()) as builds:
        yield builds


@contextmanager
def also_built():
    """The kernels that are launched meanwhile. Without a GPU, they are built for one at the end."""
    launched = {}
    with _observed(lambda invocation: launched.setdefault((invocation.compiled, invocation.aliased))):
        yield launched
    for compiled, aliased in () if PRESENT else launched:
        build_by_both_paths(compiled, aliased)


def cases(quick, *more):
    """Parameters of a test: the `quick` ones everywhere, and the rest where there is a GPU."""
    return [*quick, *more] if PRESENT else list(quick)
