"""The Tensix targets: Tenstorrent machine code, run on a simulator or a card."""

from __future__ import annotations

from typing import TYPE_CHECKING

from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.registry import Executable, Job, Target
from corelane.runtime.targets.tiling import SCRATCHPAD

if TYPE_CHECKING:
    from corelane.codegen.tensix.chips import Chip


class TensixTarget(Target):
    """One generation of chip, by its name in `CHIPS`."""

    options, tiling = ("fidelity",), SCRATCHPAD
    counts_memory = True
    has_clock = False  # it would time the simulator

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def chip(self) -> Chip:
        from corelane.codegen.tensix.chips import CHIPS

        return CHIPS[self.name]

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        return find_mesh(self.chip.machine, grid)

    def build(self, job: Job, listings: bool) -> Artifact:
        from corelane.codegen.tensix.compiler import compile_kernel

        binaries = compile_kernel(job.kernel, self.chip, job.aliased, job.options, listings)
        return Artifact(binaries.files, binaries.facts, binaries.notes)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        from corelane.runtime.targets.tensix.launcher import TensixExecutable

        return TensixExecutable(self.chip, job, artifact)


WORMHOLE = TensixTarget("wormhole")
BLACKHOLE = TensixTarget("blackhole")
