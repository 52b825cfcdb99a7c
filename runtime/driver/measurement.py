"""A launch's way to a measured run. Its code is made afresh, and reaches neither the cache nor an ordinary launch."""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import collector
from corelane.dataflow.errors import ArgumentError
from corelane.runtime.driver.pipeline import Invocation
from corelane.runtime.memory.packed import in_planes
from corelane.runtime.targets.measurable import Call, Measurable
from corelane.runtime.targets.recordings import Recording
from corelane.runtime.targets.registry import TARGETS


def measure(launch: Invocation) -> Recording:
    compiled, target = launch.compiled, launch.compiled.runs_on
    if not isinstance(target, Measurable):
        others = ", ".join(name for name in TARGETS if isinstance(TARGETS[name], Measurable))
        message = f"the {target.name} target has no clock to measure `{compiled.kernel.name}` by"
        raise ArgumentError(message, compiled.kernel.span, f"Use one of {others}.")
    call = Call(*in_planes(compiled.planes, launch.addresses, launch.scalars, launch.tensors))
    job = replace(compiled.job(launch.aliased), homes=target.homes(call.tensors))
    with collector.paused():
        return target.measure(job, lambda: target.load(job, compiled.artifact(job)), call)
