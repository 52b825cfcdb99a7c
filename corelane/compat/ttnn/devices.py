"""Devices, meshes of them, and the descriptions of cores and memories. All devices share this process's memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from corelane.compat import gaps
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.machine.mesh import find_mesh
from corelane.runtime.driver.session import Settings

TILE_SIZE = 32
_available = 4


class Layout(gaps.Choice):
    TILE, ROW_MAJOR = range(1, 3)


class FabricConfig(gaps.Choice):
    DISABLED, FABRIC_1D, FABRIC_1D_RING, FABRIC_2D = range(1, 5)


class FabricReliabilityMode(gaps.Choice):
    STRICT_INIT, RELAXED_INIT = range(1, 3)


class MathFidelity(gaps.Choice):
    LoFi, HiFi2, HiFi3, HiFi4 = range(1, 5)


class BufferType(gaps.Choice):
    DRAM, L1 = range(1, 3)


class ShardStrategy(gaps.Choice):
    HEIGHT, WIDTH, BLOCK = range(1, 4)


class ShardOrientation(gaps.Choice):
    ROW_MAJOR, COL_MAJOR = range(1, 3)


class TensorMemoryLayout(gaps.Choice):
    INTERLEAVED, HEIGHT_SHARDED, WIDTH_SHARDED, BLOCK_SHARDED = range(1, 5)


class CoreCoord(NamedTuple):
    x: int
    y: int


@dataclass(frozen=True, kw_only=True)
class CoreGrid:
    y: int
    x: int

    @property
    def num_cores(self) -> int:
        return self.x * self.y


class CoreRange(NamedTuple):
    """A rectangle that includes both corners."""

    start: CoreCoord
    end: CoreCoord

    def cores(self, row_wise: bool) -> list[CoreCoord]:
        xs, ys = range(self.start.x, self.end.x + 1), range(self.start.y, self.end.y + 1)
        return sorted((CoreCoord(x, y) for x in xs for y in ys), key=lambda core: core[::-1] if row_wise else core)

    def num_cores(self) -> int:
        return len(self.cores(False))

    def grid_size(self) -> CoreCoord:
        return CoreCoord(self.end.x - self.start.x + 1, self.end.y - self.start.y + 1)


class CoreRangeSet:
    def __init__(self, ranges: Iterable[CoreRange]) -> None:
        self._ranges = sorted(ranges) if isinstance(ranges, set | frozenset) else list(ranges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoreRangeSet) and self._ranges == other._ranges

    def __hash__(self) -> int:
        return hash(tuple(self._ranges))

    def ranges(self) -> list[CoreRange]:
        return list(self._ranges)

    def num_cores(self) -> int:
        return sum(part.num_cores() for part in self._ranges)

    def bounding_box(self) -> CoreRange:
        if not self._ranges:
            raise ArgumentError("an empty set of cores has no bounding box", caller_span())
        xs, ys = zip(*(corner for part in self._ranges for corner in part), strict=True)
        return CoreRange(CoreCoord(min(xs), min(ys)), CoreCoord(max(xs), max(ys)))


def split_work_to_cores(
    core_grid: CoreCoord | CoreRangeSet, units_to_divide: int, row_wise: bool = False
) -> tuple[int, CoreRangeSet, CoreRangeSet, CoreRangeSet, int, int]:
    """How many cores work, all the cores, those with the larger share and the smaller, and the two shares."""
    if isinstance(core_grid, CoreCoord):
        core_grid = CoreRangeSet([CoreRange(CoreCoord(0, 0), CoreCoord(core_grid.x - 1, core_grid.y - 1))])
    cores = [CoreRange(core, core) for part in core_grid.ranges() for core in part.cores(row_wise)][:units_to_divide]
    if not cores:
        return 0, CoreRangeSet([]), CoreRangeSet([]), CoreRangeSet([]), 0, 0
    share, extra = divmod(units_to_divide, len(cores))
    if not extra:
        return len(cores), core_grid, CoreRangeSet(cores), CoreRangeSet([]), share, 0
    return len(cores), core_grid, CoreRangeSet(cores[:extra]), CoreRangeSet(cores[extra:]), share + 1, share


def num_cores_to_corerangeset(target_num_cores: int, grid_size: CoreCoord, row_wise: bool = False) -> CoreRangeSet:
    cores = CoreRange(CoreCoord(0, 0), CoreCoord(grid_size.x - 1, grid_size.y - 1)).cores(row_wise)
    return CoreRangeSet(CoreRange(core, core) for core in cores[:target_num_cores])


class ShardSpec(NamedTuple):
    grid: Any
    shard_shape: Sequence[int]
    shard_orientation: Any = ShardOrientation.ROW_MAJOR


class MemoryConfig(NamedTuple):
    """Where a chip would keep a tensor. It changes no value."""

    memory_layout: Any = TensorMemoryLayout.INTERLEAVED
    buffer_type: Any = BufferType.DRAM
    shard_spec: ShardSpec | None = None

    def is_sharded(self) -> bool:
        return self.shard_spec is not None


DRAM_MEMORY_CONFIG, L1_MEMORY_CONFIG = MemoryConfig(), MemoryConfig(buffer_type=BufferType.L1)


def _sides(grid: Any) -> tuple[int, int]:
    """The rows of a set of cores, and the cores in each."""
    if isinstance(grid, CoreGrid | CoreCoord):
        return grid.y, grid.x
    if not isinstance(grid, CoreRangeSet | CoreRange):
        return (1, 1) if grid is None else (grid[0], grid[-1])
    cores = [
        core for part in (grid.ranges() if isinstance(grid, CoreRangeSet) else [grid]) for core in part.cores(True)
    ]
    rows = len({core.y for core in cores}) or 1
    return rows, max(len(cores) // rows, 1)


def create_sharded_memory_config(
    shape: Sequence[int],
    core_grid: object,
    strategy: ShardStrategy,
    orientation: ShardOrientation | None = None,
    use_height_and_width_as_shard_shape: bool = False,
) -> MemoryConfig:
    *leading, width = shape
    height, (rows, columns) = math.prod(leading), _sides(core_grid)
    if not use_height_and_width_as_shard_shape:
        block = (columns, rows) if orientation is ShardOrientation.COL_MAJOR else (rows, columns)
        down, across = {"HEIGHT": (rows * columns, 1), "WIDTH": (1, rows * columns), "BLOCK": block}[strategy.name]
        height, width = math.ceil(height / down), math.ceil(width / across)
    spec = ShardSpec(core_grid, (height, width), orientation or ShardOrientation.ROW_MAJOR)
    return MemoryConfig(TensorMemoryLayout[f"{strategy.name}_SHARDED"], BufferType.L1, spec)


class _Sides(NamedTuple):
    rows: int
    cols: int


class MeshShape(_Sides):
    """`MeshShape(rows, cols)`, or of the pair."""

    def __new__(cls, rows: Any, cols: int | None = None) -> MeshShape:
        return super().__new__(cls, *(rows if cols is None else (rows, cols)))


class SystemMeshDescriptor:
    def shape(self) -> MeshShape:
        return MeshShape(1, _available)


@dataclass(frozen=True)
class MeshDevice:
    """A grid of devices. A single device is a 1 x 1 mesh."""

    shape: MeshShape

    @property
    def num_devices(self) -> int:
        return self.shape.rows * self.shape.cols

    def get_num_devices(self) -> int:
        return self.num_devices

    def compute_with_storage_grid_size(self) -> CoreCoord:
        rows, columns = Settings().resolved().mesh_for(None).grid
        return CoreCoord(columns, rows)

    @property
    def core_grid(self) -> CoreGrid:
        return CoreGrid(**self.compute_with_storage_grid_size()._asdict())

    def enable_program_cache(self) -> None:
        """Kernels are always cached."""


Device = MeshDevice
SINGLE = MeshDevice(MeshShape(1, 1))


def GetNumAvailableDevices() -> int:
    return _available


def set_num_devices(count: int) -> None:
    global _available
    if count < 1:
        raise ArgumentError(f"there must be at least one device, not {count}", caller_span())
    _available = count


def open_device(device_id: int = 0, **_: object) -> MeshDevice:
    return SINGLE


def get_max_worker_l1_unreserved_size() -> int:
    return find_mesh("wormhole").memories[0][1]


def open_mesh_device(mesh_shape: Sequence[int], **_: object) -> MeshDevice:
    if len(mesh_shape) != 2 or min(mesh_shape) < 1:
        raise ArgumentError(f"a mesh's shape is two positive integers, not {tuple(mesh_shape)}", caller_span())
    return MeshDevice(MeshShape(*mesh_shape))


def close_device(device: MeshDevice) -> None:
    """A device holds nothing but its tensors, which Python frees."""


def synchronize_device(device: MeshDevice, **_: object) -> None:
    """Every call has finished by the time it returns."""


def set_fabric_config(config: FabricConfig, reliability_mode: FabricReliabilityMode | None = None) -> None:
    """Devices exchange data through memory, whatever the fabric."""
