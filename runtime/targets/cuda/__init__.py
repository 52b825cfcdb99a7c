"""The cuda target: a core is a thread block of an NVIDIA GPU."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from corelane.dataflow import ir
from corelane.dataflow.machine.mesh import Mesh, find_mesh, generic_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.measurable import Call, Measurable
from corelane.runtime.targets.registry import Executable, Job, Target
from corelane.runtime.targets.tiling import WARPS, Tiling

if TYPE_CHECKING:
    from corelane.runtime.targets.recordings import Recording


class CudaTarget(Target, Measurable):
    name, options, devices = "cuda", ("gpu", "timeout"), ("cuda",)

    @property
    def tiling(self) -> Tiling:  # type: ignore[override]
        from corelane.runtime.targets.cuda import building

        gpu = building.default_gpu()
        return WARPS._replace(shared_bytes=gpu.shared_bytes, cores=gpu.multiprocessors)

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        """A core has as much memory as the host's, since what shared memory cannot hold goes to global memory."""
        from corelane.runtime.targets.cuda import building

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

    def default_device(self) -> str | None:
        torch = sys.modules.get("torch")
        return f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_available() else None

    def device_name(self) -> str:
        from corelane.runtime.targets.cuda import devices

        gpu = devices.properties(devices.default_ordinal())
        return f"{gpu.name}, of compute capability {gpu.capability[0]}.{gpu.capability[1]}"

    def fingerprint(self) -> str:
        from corelane.runtime.targets.cuda import building

        return building.fingerprint()

    def product_parts(self, x: ir.Region, weights: ir.Region) -> int:
        from corelane.codegen.cuda.packed_shapes import parts

        return parts(x, weights)

    def build(self, job: Job, listings: bool) -> Artifact:
        from corelane.runtime.targets.cuda import building

        return building.artifact(building.context(job, building.default_gpu()), listings)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        from corelane.runtime.targets.cuda.launcher import Loaded

        return Loaded(job, artifact)

    def measure(self, job: Job, plain: Callable[[], Executable], call: Call) -> Recording:
        from corelane.runtime.targets.cuda import measuring

        return measuring.measure(job, plain(), call)

    def synchronize(self) -> None:
        if devices := sys.modules.get(f"{__name__}.devices"):
            devices.synchronize()


CUDA = CudaTarget()
