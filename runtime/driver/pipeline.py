"""The way from traced IR to a running kernel, stage by stage."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from corelane.dataflow import collector, ir
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import Error, warn
from corelane.dataflow.frontend.constants import Constants
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.formats import packed_memories
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.capacity import is_crowded, padding_warnings
from corelane.dataflow.passes.lists import LEGALISE, PREPARE
from corelane.dataflow.passes.manager import MeshContext, run_passes
from corelane.dataflow.passes.unpacking import PlaneArguments, TargetContext
from corelane.runtime import cache
from corelane.runtime.cache import Artifact
from corelane.runtime.driver.session import Settings, current_session
from corelane.runtime.driver.verdicts import Arguments, LaunchChecker
from corelane.runtime.memory.packed import in_planes
from corelane.runtime.targets.registry import TARGETS, Direct, Executable, Job, NativeExecutable, Target


@dataclass(slots=True)
class Invocation(Arguments):
    """One launch, about to happen."""

    compiled: Compiled


APART: frozenset[str] = frozenset()
"""The aliased tensors of a launch in which none share memory."""


class Compiled:
    """A kernel for one target and mesh. Code is made when it is first needed, once for each way its tensors alias."""

    constants: Constants = ()  # of the call that it was first traced for

    def __init__(self, traced: ir.Kernel, settings: Settings, mesh: Mesh, sources: Mapping[str, str] | None = None):
        self.traced, self.kernel = traced, run_passes(traced, LEGALISE, MeshContext(mesh))
        self.settings, self.mesh, self.target = settings, mesh, TARGETS[settings.target or "host"]
        self.runs_on = TARGETS["host"] if settings.on_host else self.target
        self.sources = sources or {}  # earlier stages, for `corelane build`, by the ending of their file's name
        self.written = walk.written_tensors(*self.kernel.launches)
        self.guard = LaunchChecker(self.kernel, lambda: self.text, settings.check) if settings.check else None
        self._executables: dict[tuple[frozenset[str], Hashable], Executable] = {}
        self._kernels: dict[Target, tuple[ir.Kernel, PlaneArguments]] = {}

    def context(self, target: Target) -> TargetContext:
        return TargetContext(
            self.mesh,
            lambda kernel: target.keeps_packed(kernel, self.settings.options),
            target.has_shards,
            target.product_parts,
        )

    def _prepared(self, target: Target) -> tuple[ir.Kernel, PlaneArguments]:
        if target not in self._kernels:
            context = self.context(target)
            self._kernels[target] = run_passes(self.kernel, PREPARE, context), context.arguments
        return self._kernels[target]

    @cached_property
    def _keeps_parameters(self) -> bool:
        """Only unpacking changes them."""
        return not packed_memories(self.kernel)

    @cached_property
    def planes(self) -> PlaneArguments:
        return PlaneArguments() if self._keeps_parameters else self._prepared(self.runs_on)[1]

    @property
    def signature(self) -> ir.Kernel:
        """A kernel with the parameters of the one that runs."""
        return self.kernel if self._keeps_parameters else self.job().kernel

    @cached_property
    def text(self) -> str:
        return printer.kernel(self.kernel)

    @cached_property
    def checker(self) -> LaunchChecker:
        """For those who ask for a verdict, whatever the settings say of the `guard` that stands before launches."""
        return LaunchChecker(self.kernel, lambda: self.text)

    @cached_property
    def warnings(self) -> list[str]:
        """What the mesh's own chip would refuse, although other targets run it."""
        return padding_warnings(self.kernel, self.mesh)

    @cached_property
    def on_chip(self) -> ir.Kernel:
        """With the buffers that the back end of the mesh's chip would add, if those could well matter."""
        if is_crowded(self.kernel, self.mesh) and not self.warnings:
            for target in (TARGETS[name] for name in TARGETS if TARGETS[name].describes(self.mesh)):
                with suppress(Error):  # the chip's own target is the one to refuse it
                    return target.planned(self.job(target=target))
        return self.kernel

    def with_warnings(self, verdict: Verdict) -> Verdict:
        return replace(verdict, warnings=(*verdict.warnings, *padding_warnings(self.on_chip, self.mesh)))

    def for_aliased(self, aliased: frozenset[str]) -> Compiled:
        """The kernel to launch when these tensors share memory."""
        return self

    def job(self, aliased: frozenset[str] = APART, target: Target | None = None) -> Job:
        """By default, for the target that runs it."""
        kernel, planes = self._prepared(target or self.runs_on)
        scales = zip(planes.scaled, kernel.tensors[len(self.kernel.tensors) :], strict=False)
        aliased |= {tensor.name for n, tensor in scales if kernel.tensors[n].name in aliased}
        return Job(kernel, self.mesh, aliased, self.settings.options)

    def _job_to_load(self, aliased: frozenset[str]) -> Job:
        """If the target allows, the last passes are put off, since code from the disk cache does not need them."""
        if self.runs_on.loads_unprepared and self._keeps_parameters:
            return Job(self.kernel, self.mesh, aliased, self.settings.options, prepare=lambda: self.job().kernel)
        return self.job(aliased)

    def artifact(self, job: Job) -> Artifact:
        choices = repr((self.mesh, sorted(job.aliased), sorted(job.options.items()), self.planes, job.homes))
        key = cache.key(self.runs_on.name, self.runs_on.fingerprint(), choices, self.text)
        artifact = cache.fetch(key)
        if artifact is None:
            artifact = self.runs_on.build(job.prepared(), listings=False)
            if artifact.files:
                cache.store(key, artifact)
        return artifact

    def launch(self, launch: Invocation) -> None:
        for observer in current_session().observers:
            observer(launch)
        if self.guard:
            self.guard.admit(launch)
        addresses, scalars, tensors = in_planes(self.planes, launch.addresses, launch.scalars, launch.tensors)
        key = launch.aliased, self.runs_on.homes(tensors)
        executable = self._executables.get(key)
        if executable is None:
            with collector.paused():
                job = replace(self._job_to_load(launch.aliased), homes=key[1])
                executable = self._executables[key] = self.runs_on.load(job, self.artifact(job))
            # The chip's own target counts exactly, and `corelane check` prints these with its verdict.
            for warning in () if self.runs_on.counts_memory or self.settings.on_host else self.warnings:
                warn(warning, self.kernel.span)
        executable(addresses, scalars, tensors)

    def direct(self, tensors: Sequence[Any]) -> Direct | None:
        """A way to repeat a launch on tensors like these at other addresses, past the observers and the checker.

        It holds for tensors that share no memory, and for scalars that the checker has admitted.
        """
        executable = self._executables.get((APART, None))
        return (
            executable.direct(tensors)
            if isinstance(executable, NativeExecutable) and self.settings.check != "run"
            else None
        )
