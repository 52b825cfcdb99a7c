"""The Tensix targets: Tenstorrent machine code, run on a simulator or a card."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, warn
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import as_dtype, float64
from corelane.dataflow.ir.sharding import Sharding
from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.dataflow.machine.paging import BLOCK_FLOATS
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.resident import DeviceTensor
from corelane.runtime.targets.measurable import Call, Measurable
from corelane.runtime.targets.registry import Executable, Job, Options, Target
from corelane.runtime.targets.tiling import SCRATCHPAD

if TYPE_CHECKING:
    from corelane.codegen.tensix.chips import Chip
    from corelane.dataflow.machine.description import Hardware
    from corelane.dataflow.timing.code import BackEnd
    from corelane.runtime.targets.recordings import Recording


class Homes(NamedTuple):
    """How each of a launch's tensors lies on the chip, if it is there, and the chip as ttnn has it, if ttnn has."""

    pagings: tuple[Any, ...] = ()
    opened: Any = None


class TensixTarget(Target, Measurable):
    """One generation of chip, by its name in `CHIPS`."""

    options, tiling = ("fidelity",), SCRATCHPAD
    has_memory = has_shards = counts_memory = True
    formats = BLOCK_FLOATS
    has_clock = False  # it would time the simulator

    def __init__(self, name: str) -> None:
        self.name, self.devices = name, (name,)

    @property
    def chip(self) -> Chip:
        from corelane.codegen.tensix.chips import CHIPS

        return CHIPS[self.name]

    def describes(self, mesh: Mesh) -> bool:
        """Whether a mesh is a card with this chip. Cards differ in what is disabled, and never in their network."""
        own = self.default_mesh(None).hardware
        return (mesh.hardware.topology, mesh.hardware.routers) == (own.topology, own.routers)

    def chip_of(self, mesh: Mesh) -> Chip:
        """Without the banks of DRAM that a card has disabled, which are numbered last."""
        banks = len(mesh.hardware.banks) if self.describes(mesh) else 0
        return self.chip._replace(dram_banks=self.chip.dram_banks[: banks or None])

    def _warn_of_other_chip(self, job: Job) -> None:
        for other in (WORMHOLE, BLACKHOLE):
            if other.name != self.name and other.describes(job.mesh):
                text = f"the mesh {job.mesh.name} is a {other.chip.title}, but the code is for {self.chip.title}"
                warn(f'{text}. For that chip, use target="{other.name}".', job.kernel.span)

    def _warn_of_float64(self, job: Job) -> None:
        """NumPy's arrays are float64 unless they are told otherwise, so it is seldom meant."""
        for s in (s for launch in job.kernel.launches for s in walk.launch_statements(launch)):
            kinds = (ir.Op, ir.Cast, *[ir.Region] * isinstance(s, ir.Matmul | ir.Reduce | ir.Scan))
            if any(node.dtype is float64 for node in walk.find(s, kinds, nested=False)):
                text = f"{self.chip.title} has no float64, so a processor does this in software"
                return warn(f"{text}, hundreds of times more slowly than float32, or worse.", s.span)

    def default_mesh(self, grid: tuple[int, int] | None) -> Mesh:
        return find_mesh(self.chip.machine, grid)

    def store(self, values: Any, sharding: Sharding | None, mesh: Mesh) -> DeviceTensor:
        from corelane.runtime.targets.tensix.board import stored

        return stored(self.chip_of(mesh), as_dtype(values.dtype), values.shape, sharding, values)

    def homes(self, tensors: Sequence[Any]) -> Hashable:
        staying = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        if not staying:
            return None
        pagings = tuple(tensor.paging if isinstance(tensor, DeviceTensor) else None for tensor in tensors)
        return Homes(pagings, staying[0].opened)

    def mesh_of(self, device: str) -> Mesh | None:
        """ttnn keeps some cores for itself."""
        if found := re.fullmatch(r"\w+:ttnn\d+:(\d+)x(\d+)", device):
            mesh, grid = self.default_mesh(None), (int(found[1]), int(found[2]))
            return replace(mesh, grid=grid)
        return None

    def keeps_packed(self, kernel: ir.Kernel, options: Options) -> Collection[ir.Tensor | ir.Ring | ir.Buffer]:
        from corelane.codegen.tensix.block_floats import kept

        return kept(kernel)

    def device_name(self) -> str:
        from corelane.runtime.targets.tensix.connection import chosen_device

        name, library = chosen_device(self.chip), os.environ.get("TT_METAL_SIMULATOR")
        if name == "umd" and not library:
            return f"the first {self.chip.title} card, through tt-umd"
        return f"a simulator, not a card: {name}" + f" with {library}" * (name != "wolfpine")

    def planned(self, job: Job) -> ir.Kernel:
        from corelane.codegen.tensix.compiler import planned_kernel

        return planned_kernel(job.kernel, self.chip_of(job.mesh), job.options)

    def prices(self, mesh: Mesh) -> BackEnd | None:
        def cores(chip: Hardware) -> object:
            rates = chip.matrix, chip.passes, chip.vector, chip.timing.matmul, chip.timing.matmul_tile
            return *rates, chip.tiled, chip.multicast, chip.private_dram, chip.cache_bytes

        if not self.describes(mesh) or cores(mesh.hardware) != cores(self.default_mesh(None).hardware):
            return None
        from corelane.codegen.tensix.pricing import TensixCode

        return partial(TensixCode, self.chip_of(mesh), mesh)

    def build(self, job: Job, listings: bool) -> Artifact:
        from corelane.codegen.tensix.compiler import compile_kernel

        pagings, opened = job.homes or Homes()
        chip = opened or self.chip_of(job.mesh)
        binaries = compile_kernel(job.kernel, chip, job.aliased, job.options, listings, pagings)
        return Artifact(binaries.files, binaries.facts, binaries.notes)

    def load(self, job: Job, artifact: Artifact) -> Executable:
        from corelane.runtime.targets.tensix.launcher import TensixExecutable

        self._warn_of_other_chip(job)
        self._warn_of_float64(job)
        if job.homes and job.homes.opened:
            from corelane.runtime.targets.tensix.metalium.launcher import GuestExecutable

            return GuestExecutable(job.homes.opened, job, artifact)
        return TensixExecutable(self.chip_of(job.mesh), job, artifact)

    def measure(self, job: Job, plain: Callable[[], Executable], call: Call) -> Recording:
        from corelane.runtime.targets.tensix import measuring

        pagings, opened = job.homes or Homes()
        if opened:
            message = f"`{job.kernel.name}` cannot be measured inside ttnn, which owns the chip's L1"
            raise ArgumentError(message, job.kernel.span, "Measure it on NumPy's or torch's tensors.")
        return measuring.measure(self.chip_of(job.mesh), job, pagings, call)


WORMHOLE = TensixTarget("wormhole")
BLACKHOLE = TensixTarget("blackhole")
