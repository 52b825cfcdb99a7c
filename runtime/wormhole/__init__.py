"""The Wormhole target: Tenstorrent machine code, run on a simulator or a card."""

from __future__ import annotations

from corelane.codegen.wormhole.compiler import compile_kernel
from corelane.dataflow.mesh import Mesh, find_mesh
from corelane.runtime.target import Artifact, Executable, Job
from corelane.runtime.wormhole.launcher import Launcher


def default_mesh(grid: tuple[int, int] | None) -> Mesh:
    return find_mesh("n150", grid)


def fingerprint() -> str:
    return ""


def build(job: Job, listings: bool) -> Artifact:
    binaries = compile_kernel(job.kernel, job.aliased, job.options, listings)
    return Artifact(binaries.files, binaries.facts, binaries.notes)


def load(job: Job, artifact: Artifact) -> Executable:
    return Launcher(job, artifact)
