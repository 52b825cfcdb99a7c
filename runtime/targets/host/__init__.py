"""The host target: every core's programs as native code, shared out over this machine's CPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from corelane.dataflow import ir
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.measurable import Call, Measurable
from corelane.runtime.targets.registry import Executable, Job, Target

if TYPE_CHECKING:
    from corelane.runtime.targets.recordings import Recording


class HostTarget(Target, Measurable):
    name, options, devices = "host", ("threads", "cpu"), ("cpu",)
    loads_unprepared = True  # it needs only parameters and grids, until it has something to report

    def device_name(self) -> str:
        from corelane.codegen.host.cpu import find_cpu

        return f"{find_cpu().name}, with vectors of {8 * find_cpu().vector_bytes} bits"

    def fingerprint(self) -> str:
        from corelane.codegen.host.cpu import find_cpu

        return repr(find_cpu())

    def product_parts(self, x: ir.Region, weights: ir.Region) -> int:
        from corelane.codegen.host.packed import parts

        return parts(x, weights)

    def build(self, job: Job, listings: bool) -> Artifact:
        from corelane.runtime.targets.host import launcher

        return launcher.build(job, listings)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        from corelane.runtime.targets.host import launcher

        return launcher.HostExecutable(job, artifact)

    def measure(self, job: Job, plain: Callable[[], Executable], call: Call) -> Recording:
        from corelane.runtime.targets.host import measuring

        return measuring.measure(job, plain(), call, "this machine's CPU")


HOST = HostTarget()
