"""Tensors on a mesh of devices: one torch tensor for each device, and the ways in and out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch

from corelane.compat import gaps
from corelane.compat.ttnn import block_floats
from corelane.compat.ttnn.devices import DRAM_MEMORY_CONFIG, SINGLE, TILE_SIZE, Layout, MemoryConfig, MeshDevice
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.dtypes import Format

Dims = tuple[int | None, int | None]
DataType = torch.dtype | Format


def padded(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    """The shape in whole tiles."""
    if layout is Layout.ROW_MAJOR:
        return tuple(shape)
    return (*shape[:-2], *(size + -size % TILE_SIZE for size in shape[-2:]))


@contextmanager
def by_torch() -> Iterator[None]:
    """Report what torch refuses at the caller's line."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError) as error:
        if gaps.unknown_keyword(error):
            raise  # the call that was given it says so
        raise ArgumentError(str(error).partition("\n")[0], caller_span()) from None


def checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        hint = "Convert with ttnn.from_torch(), and make ttnn's calls outside of operations."
        raise ArgumentError(f"expected a ttnn.Tensor, not a {type(tensor).__name__}", caller_span(), hint)
    return tensor


def _operator(function: Any, swapped: bool = False) -> Callable[..., Tensor]:
    return lambda *operands: on_each_device(function, *operands[:: -1 if swapped else 1])


@dataclass(eq=False, repr=False)
class Tensor:
    """`shards` are in the mesh's row-major order. `dims` are the axes split over its rows and its columns.

    They count from the end, so that broadcasting keeps them true.
    """

    shards: list[torch.Tensor]
    layout: Layout = Layout.TILE
    mesh: MeshDevice = SINGLE
    dims: Dims = (None, None)
    config: MemoryConfig = DRAM_MEMORY_CONFIG
    block_float: Format | None = None  # to which the shards are rounded

    def __post_init__(self) -> None:
        if isinstance(self.shards, torch.Tensor):
            self.shards = [self.shards]
        if self.block_float:
            self.shards = [block_floats.rounded(shard, self.block_float) for shard in self.shards]

    def __repr__(self) -> str:
        return f"ttnn.Tensor({', '.join(map(repr, self.shards))}, layout={self.layout})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape on one device."""
        return tuple(self.shards[0].shape)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return padded(self.shape, self.layout)

    @property
    def dtype(self) -> DataType:
        return self.block_float or self.shards[0].dtype

    def __getitem__(self, key: object) -> NoReturn:
        hint = "Pass it to the operation as an argument of its own, or convert it with ttnn.to_torch()."
        raise ArgumentError("only an operation's arguments can be sliced", caller_span(), hint)

    def deallocate(self, force: bool = True) -> None:
        """Python frees it when nothing refers to it."""

    def device(self) -> MeshDevice:
        return self.mesh

    def memory_config(self) -> MemoryConfig:
        return self.config

    def is_sharded(self) -> bool:
        return self.config.is_sharded()

    def cpu(self) -> Tensor:
        return on_each_device(torch.clone, self)

    def to_torch(self) -> Any:
        return to_torch(self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __mod__, __pow__ = map(_operator, (operator.floordiv, operator.mod, operator.pow))
    __matmul__, __neg__, __abs__ = map(_operator, (operator.matmul, operator.neg, operator.abs))


def converted(tensor: Tensor, dtype: DataType | None) -> Tensor:
    if dtype is None:
        return tensor
    if isinstance(dtype, Format):
        return replace(tensor, block_float=dtype)
    with by_torch():
        return replace(tensor, shards=[shard.to(dtype) for shard in tensor.shards], block_float=None)


def common_mesh(values: Sequence[object]) -> MeshDevice:
    meshes = {value.mesh for value in values if isinstance(value, Tensor)}
    if len(meshes) > 1:
        shapes = " and ".join(sorted(f"{mesh.shape.rows} x {mesh.shape.cols}" for mesh in meshes))
        raise ArgumentError(f"the tensors are on different meshes of devices: {shapes}", caller_span())
    return meshes.pop() if meshes else SINGLE


def on_device(values: Sequence[Any], number: int) -> list[Any]:
    return [value.shards[number] if isinstance(value, Tensor) else value for value in values]


def on_each_device(function: Callable[..., torch.Tensor], *operands: Any, dtype: DataType | None = None) -> Tensor:
    """Apply a torch function to each device's shards. Without a `dtype`, a first operand's block float is kept."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    first = tensors[0] if tensors else checked(operands[0] if operands else None)
    with by_torch():
        shards = [function(*on_device(operands, n)).contiguous() for n in range(common_mesh(tensors).num_devices)]
    across, along = (next((t.dims[axis] for t in tensors if t.dims[axis] is not None), None) for axis in (0, 1))
    return converted(replace(first, shards=shards, dims=(across, along), block_float=None), dtype or first.block_float)


def reshaped(function: Callable[[torch.Tensor], torch.Tensor], tensor: Tensor) -> Tensor:
    """Give the shards another shape. A split passes to the axis that starts where its own did, if there is one."""
    result = on_each_device(function, tensor)
    before, after = tensor.shape, result.shape

    def successor(dim: int | None) -> int | None:
        if dim is None:
            return None
        axes = [axis for axis in range(-len(after), 0) if math.prod(after[:axis]) == math.prod(before[:dim])]
        return next((axis for axis in axes if after[axis] == before[dim]), max(axes, default=None))

    return replace(result, dims=(successor(tensor.dims[0]), successor(tensor.dims[1])))


class Mapper(NamedTuple):
    """How a whole tensor lies on a mesh."""

    mesh: MeshDevice
    dims: Dims


@gaps.also_named(mesh="mesh_device")
def ShardTensorToMesh(mesh_device: MeshDevice, dim: int) -> Mapper:
    return Mapper(mesh_device, (dim, dim))


@gaps.also_named(mesh="mesh_device")
def ShardTensor2dMesh(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Dims) -> Mapper:
    if tuple(mesh_shape) != mesh_device.shape:
        raise ArgumentError(f"the mesh's shape is {tuple(mesh_device.shape)}, not {tuple(mesh_shape)}", caller_span())
    return Mapper(mesh_device, (dims[0], dims[1]))


@gaps.also_named(mesh="mesh_device")
def ReplicateTensorToMesh(mesh_device: MeshDevice) -> Mapper:
    return Mapper(mesh_device, (None, None))


def _split(tensor: torch.Tensor, dim: int | None, count: int) -> Sequence[torch.Tensor]:
    if dim is None:
        return [tensor] * count
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] % count:
        raise ArgumentError(f"axis {dim} of {tuple(tensor.shape)} does not divide among {count} devices", caller_span())
    return tensor.tensor_split(count, dim)


def from_torch(
    tensor: torch.Tensor,
    dtype: DataType | None = None,
    layout: Layout = Layout.TILE,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    mesh_mapper: Mapper | None = None,
) -> Tensor:
    """A copy on the device. Without a mapper, each device of a mesh gets all of it."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"expected a torch tensor, not a {type(tensor).__name__}", caller_span())
    if not isinstance(layout, Layout):
        raise ArgumentError(f"`layout` is TILE_LAYOUT or ROW_MAJOR_LAYOUT, not {layout!r}", caller_span())
    mesh, dims = mesh_mapper or Mapper(device or SINGLE, (None, None))
    parts = [part for row in _split(tensor, dims[0], mesh.shape.rows) for part in _split(row, dims[1], mesh.shape.cols)]
    with by_torch():
        shards = [torch.empty(part.shape, dtype=part.dtype).copy_(part.detach()) for part in parts]
    across, along = (None if dim is None else dim % tensor.ndim - tensor.ndim for dim in dims)
    return converted(Tensor(shards, layout, mesh, (across, along), memory_config or DRAM_MEMORY_CONFIG), dtype)


def get_device_tensors(tensor: Tensor) -> list[Tensor]:
    """Each device's shard."""
    return [replace(tensor, shards=[shard], mesh=SINGLE, dims=(None, None)) for shard in checked(tensor).shards]


def to_torch(
    tensor: Tensor | torch.Tensor, dtype: torch.dtype | None = None, mesh_composer: Any = None, device: object = None
) -> Any:
    """A copy on the host. Without a composer, the shards are joined as they were split."""
    if isinstance(tensor, torch.Tensor):
        return tensor
    width = checked(tensor).mesh.shape.cols
    across, along = mesh_composer.dims if mesh_composer else tensor.dims

    def joined(parts: list[torch.Tensor], dim: int | None) -> torch.Tensor:
        if dim is not None:
            return torch.cat(parts, dim)
        if not mesh_composer and not all(torch.equal(_bytes(part), _bytes(parts[0])) for part in parts[1:]):
            hint = "Say how to join them, as in mesh_composer=ttnn.ConcatMeshToTensor(mesh, dim=0)."
            message = "the devices hold different values, and no axis is split among them"
            raise ArgumentError(message, caller_span(), hint)
        return parts[0].clone()

    with by_torch():
        rows = [joined(tensor.shards[at : at + width], along) for at in range(0, len(tensor.shards), width)]
        return joined(rows, across).to(dtype if isinstance(dtype, torch.dtype) else rows[0].dtype)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
