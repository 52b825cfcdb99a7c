"""The way from traced IR to a running kernel, stage by stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.dataflow.passes.lists import LEGALISE, PREPARE
from corelane.dataflow.passes.manager import MeshContext, run_passes
from corelane.runtime import cache
from corelane.runtime.cache import Artifact
from corelane.runtime.driver.verdicts import LaunchChecker
from corelane.runtime.targets.registry import Direct, Executable, Job, Native, get_target


@dataclass(frozen=True)
class Settings:
    """How to compile a kernel. None leaves a choice to the process's `defaults`, and then to the tensors."""

    target: str | None = None
    mesh: str | Mesh | None = None
    check: bool | str | None = None
    options: Mapping[str, bool | int | str] = field(default_factory=dict)
    on_host: bool = False  # compile for the target, but let the host stand in for its device

    def resolved(self, device: str) -> Settings:
        """With every choice made, for tensors on this device."""
        target = self.target or defaults.target or ("cuda" if device.startswith("cuda") else "host")
        check = next(choice for choice in (self.check, defaults.check, True) if choice is not None)
        return Settings(
            target, self.mesh or defaults.mesh, check, {**defaults.options, **self.options}, defaults.on_host
        )

    def mesh_for(self, grid: tuple[int, int] | None) -> Mesh:
        if isinstance(self.mesh, Mesh):
            return self.mesh
        return find_mesh(self.mesh, grid) if self.mesh else get_target(self.target or "host").default_mesh(grid)


defaults = Settings()
"""The command line's choices. It sets them before any kernel runs."""


@dataclass(frozen=True)
class Invocation:
    """One launch, about to happen."""

    compiled: Compiled
    addresses: Sequence[int]
    scalars: Sequence[int | float]
    tensors: Sequence[Any]
    aliased: frozenset[str]


APART: frozenset[str] = frozenset()
"""The aliased tensors of a launch in which none share memory."""

observers: list[Callable[[Invocation], None]] = []
"""Called before every launch. The commands that report on a script's kernels add themselves here."""


class Compiled:
    """A kernel for one target and mesh. Code is made when it is first needed, once for each way its tensors alias."""

    def __init__(self, traced: ir.Kernel, settings: Settings, mesh: Mesh, sources: Mapping[str, str] | None = None):
        self.traced, self.kernel = traced, run_passes(traced, LEGALISE, MeshContext(mesh))
        self.settings, self.mesh, self.target = settings, mesh, settings.target or "host"
        self.runs_on = "host" if settings.on_host else self.target
        self.sources = sources or {}  # earlier stages, for `corelane build`, by the ending of their file's name
        self.written = walk.written_tensors(*self.kernel.launches)
        self._guard = LaunchChecker(self.kernel, lambda: self.text, settings.check) if settings.check else None
        self._executables: dict[frozenset[str], Executable] = {}

    @cached_property
    def _guarded(self) -> ir.Kernel:
        return run_passes(self.kernel, PREPARE, MeshContext(self.mesh))

    @cached_property
    def text(self) -> str:
        return printer.kernel(self.kernel)

    def job(self, aliased: frozenset[str] = APART) -> Job:
        return Job(self._guarded, self.mesh, aliased, self.settings.options)

    def artifact(self, job: Job) -> Artifact:
        target = get_target(self.runs_on)
        choices = repr((self.mesh, sorted(job.aliased), sorted(job.options.items())))
        key = cache.key(self.runs_on, target.fingerprint(), choices, self.text)
        artifact = cache.fetch(key)
        if artifact is None:
            artifact = target.build(job, listings=False)
            if artifact.files:
                cache.store(key, artifact)
        return artifact

    def admit(
        self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any], aliased: frozenset[str]
    ) -> None:
        """Raise the fault that the checker finds in this launch, if any."""
        if self._guard is not None:
            self._guard.admit(addresses, scalars, tensors, aliased)

    def launch(
        self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any], aliased: frozenset[str]
    ) -> None:
        for observer in tuple(observers):  # other threads may come and go meanwhile
            observer(Invocation(self, addresses, scalars, tensors, aliased))
        self.admit(addresses, scalars, tensors, aliased)
        executable = self._executables.get(aliased)
        if executable is None:
            job = self.job(aliased)
            executable = self._executables[aliased] = get_target(self.runs_on).load(job, self.artifact(job))
        executable(addresses, scalars, tensors)

    def direct(self, tensors: Sequence[Any]) -> Direct | None:
        """A way to repeat a launch on tensors like these at other addresses, past the observers and the checker.

        It holds for tensors that share no memory, and for scalars that the checker has admitted.
        """
        executable = self._executables.get(APART)
        return executable.direct(tensors) if isinstance(executable, Native) and self.settings.check != "run" else None
