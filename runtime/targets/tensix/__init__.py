"""The Tensix targets: Tenstorrent machine code, run on a simulator or a card."""

from __future__ import annotations

import pkgutil

from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.registry import Executable, Job, Target
from corelane.runtime.targets.tiling import SCRATCHPAD


class TensixTarget(Target):
    """One generation of chip. `chip` is its `Chip` as "module:attribute", and `machine` names its default mesh."""

    options, tiling = ("fidelity",), SCRATCHPAD
    has_clock = False  # it would time the simulator

    def __init__(self, name: str, chip: str, machine: str) -> None:
        self.name, self._chip, self._machine = name, chip, machine

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        return find_mesh(self._machine, grid)

    def build(self, job: Job, listings: bool) -> Artifact:
        from corelane.codegen.tensix.compiler import compile_kernel

        binaries = compile_kernel(job.kernel, pkgutil.resolve_name(self._chip), job.aliased, job.options, listings)
        return Artifact(binaries.files, binaries.facts, binaries.notes)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        from corelane.runtime.targets.tensix.launcher import TensixExecutable

        return TensixExecutable(pkgutil.resolve_name(self._chip), job, artifact)


WORMHOLE = TensixTarget("wormhole", "corelane.codegen.tensix.chips:WORMHOLE", "n150")
