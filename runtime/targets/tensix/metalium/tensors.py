"""ttnn's tensors, described where they lie."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from corelane.codegen.tensix.layout import TILE, PageLayout, Paging, Spread, lasting_paging, local_layout
from corelane.codegen.tensix.strips import FirstRow, Rows
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.sharding import Core, Sharding
from corelane.dataflow.machine.paging import BLOCK_FLOATS
from corelane.runtime.memory.packed import Packed, viewed
from corelane.runtime.memory.resident import DeviceTensor
from corelane.runtime.memory.shards import Shards
from corelane.runtime.targets.tensix.metalium.devices import host_of, library

_TYPES = {"BFLOAT16": dtypes.bfloat16, "FLOAT32": dtypes.float32, "INT32": dtypes.int32, "UINT32": dtypes.uint32}
_TYPES |= {dtype.name.upper(): dtype for dtype in BLOCK_FLOATS}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class Borrowed(DeviceTensor):
    """A tensor that ttnn owns. With a `sharding`, it is seen as the stacked shards."""

    paging: Paging
    formats = BLOCK_FLOATS

    def __init__(self, source: Any, shape: tuple[int, ...], paging: Paging, sharding: Sharding | None = None) -> None:
        self.source, self.host, self.start = source, host_of(source.device()), source.buffer_address()
        super().__init__(
            _TYPES[source.dtype.name], shape, self.host.label, self.start | bool(paging.spread.cores) << 40
        )
        self.paging, self.opened = paging, self.host.chip
        self._sharding = sharding

    @property
    def owner(self) -> Any:
        return self.source

    def cpu(self) -> Any:
        whole, dtype = self.host.ttnn.from_device(self.source), self._layout.dtype
        numbers = np.array(whole.to_list(), dtype.widened.numpy)
        values = Packed(numbers, dtype) if dtype.is_packed else numbers.astype(dtype.numpy)
        if self._sharding:
            return Shards(values, self._sharding.placement, self._sharding.grid)._stacked
        return values

    def write(self, values: Any) -> None:
        raise ArgumentError(f"{self} is ttnn's to write")

    def beside(self, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None) -> Borrowed:
        ttnn, handle = self.host.ttnn, self.host.handle
        if dtype not in _NAMES:
            raise ArgumentError(f"a kernel cannot make a ttnn tensor of {dtype}", hint=_usable())
        memory = _memory_config(sharding) if sharding else ttnn.DRAM_MEMORY_CONFIG
        whole, kind = ttnn.Shape(sharding.shape if sharding else shape), getattr(ttnn.DataType, _NAMES[dtype])
        if all(size % TILE == 0 for size in (1, 1, *whole)[-2:]):
            result = _described(ttnn.allocate_tensor_on_device(whole, kind, ttnn.TILE_LAYOUT, handle, memory))
        else:  # ttnn's operations may read the padding
            result = _described(ttnn.zeros(whole, kind, ttnn.TILE_LAYOUT, handle, memory))
        return result.as_shards(sharding) if sharding else result

    def as_shards(self, sharding: Sharding) -> Borrowed:
        if self.shape != sharding.shape or not _lies_as(self.paging, sharding):
            raise ArgumentError(
                f"{self} does not lie as {sharding}",
                hint="A placement with local=True takes a tensor in tiles that ttnn has sharded just so in L1. "
                "A parameter without a placement takes any.",
            )
        shape = (*sharding.grid, *sharding.local_shape)
        return Borrowed(self.source, shape, lasting_paging(shape, sharding), sharding)


def _usable() -> str:
    return f"A kernel takes {', '.join(map(str, _NAMES))}."


def borrowed(tensor: Any) -> Borrowed | Packed:
    """A `ttnn.Tensor` as a kernel's argument."""
    described = _described(tensor)
    return viewed(described) if described._layout.dtype.is_packed else described


def _described(tensor: Any) -> Borrowed:
    ttnn, shape = library(), tuple(tensor.shape)
    if tensor.storage_type() != ttnn.StorageType.DEVICE or not tensor.is_allocated():
        raise ArgumentError("a ttnn tensor is not on a device, or has been deallocated", hint="Use ttnn.to_device().")
    if tensor.dtype.name not in _TYPES:
        raise ArgumentError(f"a ttnn tensor holds {tensor.dtype.name.lower()}", hint=_usable())
    host, memory, page = host_of(tensor.device()), tensor.memory_config(), tensor.buffer_aligned_page_size()
    spec, padded = memory.shard_spec, (1, 1, *tensor.padded_shape)
    if memory.is_sharded() and (spec is None or tensor.is_per_core_allocated()):
        raise ArgumentError("a ttnn tensor is sharded in an experimental way", hint="Shard by height, width or block.")
    if tensor.layout == ttnn.TILE_LAYOUT:
        tile = tensor.tile
        if list(tile.tile_shape) != [TILE, TILE] or tile.transpose_of_faces or tile.transpose_within_face:
            raise ArgumentError(f"a ttnn tensor has tiles of {tile.tile_shape}, or turned ones, and not of 32 x 32")
        rank, sides = len(shape), (TILE, TILE)
        layout = PageLayout(rank - 2, rank - 1) if rank > 1 else FirstRow(None, rank - 1 if rank else None)
    else:
        sides = 1, spec.shape[1] if spec else padded[-1]
        layout = Rows(None, len(shape) - 1 if shape else None, sides[1])
    if (
        math.prod(padded) != math.prod(-(-n // layout.side(a)) * layout.side(a) for a, n in enumerate(shape))
        and shape[1:]
    ):
        if spec is None or tensor.layout == ttnn.TILE_LAYOUT:
            raise ArgumentError(
                f"a ttnn tensor of shape {shape} is padded further than its pages need, to {padded[2:]}"
            )
    in_l1 = memory.buffer_type != ttnn.BufferType.DRAM
    if spec is None:
        spread = Spread(host.l1_banks if in_l1 else ())
    else:
        shard, width = (spec.shape[0] // sides[0], spec.shape[1] // sides[1]), -(-padded[-1] // sides[1])
        cores = _shard_cores(memory, -(-width // shard[1]))
        if not in_l1 and cores != tuple((0, bank) for bank in range(len(cores))):
            raise ArgumentError("a ttnn tensor is sharded over banks of DRAM that are not the first ones, in order")
        spread = Spread(cores if in_l1 else (), shard, width)
    return Borrowed(tensor, shape, Paging(layout, None, True, spread, page))


def _shard_cores(memory: Any, across: int) -> tuple[Core, ...]:
    """The core of each shard, when those are `across` to a row and are counted row by row."""
    ttnn, spec = library(), memory.shard_spec
    by_rows = spec.orientation == ttnn.ShardOrientation.ROW_MAJOR
    if memory.memory_layout != ttnn.TensorMemoryLayout.BLOCK_SHARDED:
        return tuple((core.y, core.x) for core in ttnn.corerange_to_cores(spec.grid, None, by_rows))
    box = spec.grid.bounding_box()
    rows, columns = range(box.start.y, box.end.y + 1), range(box.start.x, box.end.x + 1)
    if by_rows:
        return tuple((row, column) for row in rows for column in columns[:across])
    return tuple((row, column) for column in columns for row in rows[:across])


@lru_cache(maxsize=256)
def _lies_as(paging: Paging, sharding: Sharding) -> bool:
    """Whether each core holds its shard's tiles, in the order of a block of that shape."""
    spread, own = paging.spread, local_layout(sharding.local_shape)
    if not (sharding.is_local and spread.cores and spread.shard and own.tiled and paging.layout == own):
        return False
    if math.prod(spread.shard) != ex.constant(own.pages(sharding.local_shape)):
        return False
    for core in sharding.cores():
        box = sharding.box(core)
        if any(part.start == part.stop for part in box):
            return False
        if any(box[axis].start % TILE for axis in own.axes):
            return False
        # Both orders are affine in a tile's place, so it is enough to go to the end of each axis.
        for far in range(-1, len(box)):
            offsets = [part.stop - part.start - 1 if axis == far else 0 for axis, part in enumerate(box)]
            at = [ex.index(part.start + offset) for part, offset in zip(box, offsets, strict=True)]
            memory, place = spread.locate(own.page(sharding.shape, at), 0)
            if spread.cores[ex.constant(memory) or 0] != core:
                return False
            if place != own.page(sharding.local_shape, list(map(ex.index, offsets))):
                return False
    return True


def _memory_config(sharding: Sharding) -> Any:
    """ttnn's name for a placement. `as_shards` refuses the result if there is none."""
    ttnn, (rows, columns), shape = library(), sharding.grid, (1, *sharding.local_shape)
    cut = [part < whole for part, whole in zip(sharding.local_shape, sharding.shape, strict=True)]
    layouts = ttnn.TensorMemoryLayout
    kind = layouts.HEIGHT_SHARDED if not cut[-1] else layouts.BLOCK_SHARDED if any(cut[:-1]) else layouts.WIDTH_SHARDED
    height, width = (-(-size // TILE) * TILE for size in shape[-2:])
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(columns - 1, rows - 1))])
    spec = ttnn.ShardSpec(cores, [math.prod(shape[:-2]) * height, width], ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(kind, ttnn.BufferType.L1, spec)
