"""The capacity check: what the fullest core holds in each of its memories, against what the mesh has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType

from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy
from corelane.dataflow.analysis.occupancy import Holders, Storage
from corelane.dataflow.errors import CapacityError, CompileError, Span, located
from corelane.dataflow.ir.sharding import Core, is_local, shard_shape
from corelane.dataflow.machine import paging
from corelane.dataflow.machine.mesh import Mesh

PADDING = "Blocks are padded to 32 x 32 tiles, and types other than bfloat16 and float8 take at least 32 bits."
_MOST_GROWTH = 16  # four bits may be held as 32, and have their values beside them
SMALLER = "Use smaller blocks or shallower buffers."


@dataclass(frozen=True)
class Usage:
    """One memory of the core that has the most in it."""

    space: str
    capacity: int
    nbytes: int
    core: Core | None  # None if all cores that hold anything hold the same
    parts: Mapping[ir.Named, int]  # the largest first

    @classmethod
    def of(
        cls,
        space: str,
        capacity: int,
        nbytes: int,
        sizes: Mapping[Storage, int],
        held: Holders,
        fixed: Mapping[ir.Named, int] = MappingProxyType({}),
    ) -> Usage:
        core, own = occupancy.fullest(sizes, held)
        alike = len({held[storage] for storage in sizes if held[storage]}) <= 1 and core == (0, 0)
        parts = sorted([*((storage, sizes[storage]) for storage in own), *fixed.items()], key=lambda part: -part[1])
        return cls(space, capacity, nbytes, None if alike else core, dict(parts))

    @property
    def overflows(self) -> bool:
        return self.nbytes > self.capacity

    @property
    def where(self) -> str:
        return "each core" if self.core is None else f"core {self.core}"

    @property
    def span(self) -> Span | None:
        return next((part.span for part in self.parts), None)

    def listed(self) -> str:
        return "".join(f"\n  {part.name}: {size:,} ({part.span})" for part, size in list(self.parts.items())[:6])


def shard_bytes(kernel: ir.Kernel, padded: bool) -> dict[ir.Named, int]:
    """What each core holds of the tensors that lie in local memory."""
    shards = {t: ir.Buffer(t.name, t.dtype, shard_shape(t)) for t in kernel.tensors if is_local(t)}
    return {tensor: paging.storage_bytes(block) if padded else block.nbytes for tensor, block in shards.items()}


class Footprint:
    """One launch's use of local memory. A core pays only for what it holds."""

    def __init__(self, kernel: ir.Kernel, launch: ir.Launch, mesh: Mesh) -> None:
        self.kernel, self.launch, self.mesh, self.capacities = kernel, launch, mesh, dict(mesh.memories)
        self.spaces: dict[str, list[Storage]] = {space: [] for space in self.capacities}
        for storage in occupancy.storages(launch):
            # A mesh with one memory puts everything there, so a kernel that names spaces still runs on it.
            space = storage.space if storage.space and len(self.capacities) > 1 else mesh.memories[0][0]
            if space not in self.capacities:
                known = ", ".join(self.capacities)
                raise CompileError(f"the {mesh.name} mesh has no memory {space!r}, only {known}", storage.span)
            self.spaces[space].append(storage)

    @cached_property
    def _holders(self) -> Holders:
        return occupancy.holders(self.kernel, self.launch)

    def _sizes(self, space: str, padded: bool) -> dict[Storage, int]:
        size: Callable[[Storage], int] = paging.storage_bytes if padded else attrgetter("nbytes")
        return {storage: size(storage) for storage in self.spaces[space]}

    def _fixed(self, space: str, padded: bool) -> dict[ir.Named, int]:
        """What every core has in a memory besides the launch's buffers."""
        if space != self.mesh.memories[0][0]:
            return {}
        code = {ir.Named("code", span=self.kernel.span): self.mesh.hardware.reserved_bytes} if padded else {}
        return shard_bytes(self.kernel, padded) | code

    def usage(self, space: str, padded: bool) -> Usage:
        """If `padded`, it is as a Tenstorrent chip lays them out: in pages, each at one address on all cores."""
        sizes, fixed = self._sizes(space, padded), self._fixed(space, padded)
        if padded:
            nbytes = occupancy.Overlay(sizes, self._holders).nbytes
        else:
            nbytes = sum(sizes[storage] for storage in occupancy.fullest(sizes, self._holders)[1])
        return Usage.of(space, self.capacities[space], nbytes + sum(fixed.values()), sizes, self._holders, fixed)

    def overflows(self, padded: bool) -> Iterator[Usage]:
        for space, capacity in self.capacities.items():
            # Most kernels fit even if every core holds everything, which spares them the analysis.
            if sum(self._sizes(space, padded).values()) + sum(self._fixed(space, padded).values()) > capacity:
                if (usage := self.usage(space, padded)).overflows:
                    yield usage


def check_memory(kernel: ir.Kernel, launch: ir.Launch, mesh: Mesh) -> None:
    for usage in Footprint(kernel, launch, mesh).overflows(padded=False):
        raise CapacityError(
            f"the buffers need {usage.nbytes:,} bytes of {usage.space} memory on {usage.where}, "
            f"and the {mesh.name} mesh has {usage.capacity:,}{usage.listed()}",
            usage.span,
            SMALLER,
        )


def padding_warnings(kernel: ir.Kernel, mesh: Mesh) -> list[str]:
    """For the launches that fit the mesh only until they are padded. Other targets than the chip still run those."""
    launches = kernel.launches if mesh.tiled else ()
    return [
        located(
            f"`{kernel.name}` would not fit the chip: it needs {usage.nbytes:,} bytes of {usage.space} memory "
            f"on {usage.where} there, and the {mesh.name} mesh has {usage.capacity:,}{usage.listed()}\n"
            f"{PADDING} {SMALLER}",
            usage.span,
        )
        for launch in launches
        for usage in Footprint(kernel, launch, mesh).overflows(padded=True)
    ]


def fullest_memory(kernel: ir.Kernel, mesh: Mesh) -> Usage | None:
    """Of all launches and memories, the one that is nearest to full, as the mesh's chip counts."""
    footprints = [Footprint(kernel, launch, mesh) for launch in kernel.launches]
    usages = (footprint.usage(space, mesh.tiled) for footprint in footprints for space in footprint.spaces)
    return max(usages, key=lambda usage: usage.nbytes / max(usage.capacity, 1), default=None)


def is_crowded(kernel: ir.Kernel, mesh: Mesh) -> bool:
    """Whether it uses so much of a Tenstorrent core that the back end's scratch blocks might not fit beside its own."""
    usage = fullest_memory(kernel, mesh) if mesh.tiled else None
    return usage is not None and (usage.nbytes - mesh.hardware.reserved_bytes) * _MOST_GROWTH > usage.capacity
