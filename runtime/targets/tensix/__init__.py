"""The Wormhole target: Tenstorrent machine code, run on a simulator or a card."""

from __future__ import annotations

from corelane.codegen.tensix.chips import WORMHOLE
from corelane.codegen.tensix.compiler import compile_kernel
from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.registry import Executable, Job
from corelane.runtime.targets.tensix.launcher import TensixExecutable


def default_mesh(grid: tuple[int, int] | None) -> Mesh:
    return find_mesh("n150", grid)


def fingerprint() -> str:
    return ""


def build(job: Job, listings: bool) -> Artifact:
    binaries = compile_kernel(job.kernel, WORMHOLE, job.aliased, job.options, listings)
    return Artifact(binaries.files, binaries.facts, binaries.notes)


def load(job: Job, artifact: Artifact) -> Executable:
    return TensixExecutable(WORMHOLE, job, artifact)
