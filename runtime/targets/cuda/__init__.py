"""The cuda target: a core is a thread block of an NVIDIA GPU."""

from __future__ import annotations

import math
from dataclasses import replace

from corelane.dataflow.machine.mesh import Mesh, find_mesh, generic_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.cuda import building
from corelane.runtime.targets.cuda.launcher import Loaded
from corelane.runtime.targets.registry import Executable, Job


def default_mesh(grid: tuple[int, int] | None) -> Mesh:
    """A core has as much memory as the host's, since what shared memory cannot hold goes to global memory."""
    gpu = building.default_gpu()
    rows = max(n for n in range(1, math.isqrt(gpu.multiprocessors) + 1) if gpu.multiprocessors % n == 0)
    model = next((name for name in ("h200", "a100", "b200") if name in gpu.name.lower()), "h100")
    return replace(
        find_mesh(model),
        name="cuda",
        grid=grid or (rows, gpu.multiprocessors // rows),
        memories=generic_mesh().memories,
        cache_bytes=gpu.cache_bytes,
        shared_bytes=gpu.shared_bytes,
    )


def fingerprint() -> str:
    return building.fingerprint()


def build(job: Job, listings: bool) -> Artifact:
    return building.artifact(building.context(job, building.default_gpu()), listings)


def load(job: Job, artifact: Artifact) -> Executable:
    return Loaded(job, artifact)
