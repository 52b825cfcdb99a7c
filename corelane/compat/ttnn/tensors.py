"""Tensors on a mesh of devices: one torch tensor for each device, and the ways in and out."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from corelane.compat.ttnn.devices import DRAM_MEMORY_CONFIG, SINGLE, TILE_SIZE, Layout, MemoryConfig, MeshDevice
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.builder import caller_span

Dims = tuple[int | None, int | None]


def padded(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    """The shape in whole tiles."""
    if layout is Layout.ROW_MAJOR:
        return tuple(shape)
    return (*shape[:-2], *(size + -size % TILE_SIZE for size in shape[-2:]))


def _operator(function: Any, swapped: bool = False) -> Callable[..., Tensor]:
    return lambda *operands: on_each_device(function, *operands[:: -1 if swapped else 1])


@dataclass(eq=False, repr=False)
class Tensor:
    """`shards` are in the mesh's row-major order. `dims` are the axes split over its rows and its columns."""

    shards: list[torch.Tensor]
    layout: Layout = Layout.TILE
    mesh: MeshDevice = SINGLE
    dims: Dims = (None, None)
    config: MemoryConfig = DRAM_MEMORY_CONFIG

    def __post_init__(self) -> None:
        if isinstance(self.shards, torch.Tensor):
            self.shards = [self.shards]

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
    def dtype(self) -> torch.dtype:
        return self.shards[0].dtype

    def device(self) -> MeshDevice:
        return self.mesh

    def memory_config(self) -> MemoryConfig:
        return self.config

    def to_torch(self) -> Any:
        return to_torch(self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __mod__, __pow__ = map(_operator, (operator.floordiv, operator.mod, operator.pow))
    __matmul__, __neg__, __abs__ = map(_operator, (operator.matmul, operator.neg, operator.abs))


def common_mesh(values: Sequence[object]) -> MeshDevice:
    meshes = {value.mesh for value in values if isinstance(value, Tensor)}
    if len(meshes) > 1:
        shapes = " and ".join(sorted(f"{mesh.shape.rows} x {mesh.shape.cols}" for mesh in meshes))
        raise ArgumentError(f"the tensors are on different meshes of devices: {shapes}", caller_span())
    return meshes.pop() if meshes else SINGLE


def on_device(values: Sequence[Any], number: int) -> list[Any]:
    return [value.shards[number] if isinstance(value, Tensor) else value for value in values]


def on_each_device(function: Callable[..., torch.Tensor], *operands: Any) -> Tensor:
    """Apply a torch function to each device's shards."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        raise ArgumentError("expected a ttnn.Tensor", caller_span(), "Convert with ttnn.from_torch().")
    shards = [function(*on_device(operands, n)).contiguous() for n in range(common_mesh(tensors).num_devices)]
    split = next((tensor for tensor in tensors if tensor.dims != (None, None)), tensors[0])
    return replace(split, shards=shards)


class Mapper(NamedTuple):
    """How a whole tensor lies on a mesh."""

    mesh: MeshDevice
    dims: Dims


def ShardTensorToMesh(mesh_device: MeshDevice, dim: int) -> Mapper:
    return Mapper(mesh_device, (dim, dim))


def ShardTensor2dMesh(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Dims) -> Mapper:
    if tuple(mesh_shape) != mesh_device.shape:
        raise ArgumentError(f"the mesh's shape is {tuple(mesh_device.shape)}, not {tuple(mesh_shape)}", caller_span())
    return Mapper(mesh_device, (dims[0], dims[1]))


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
    dtype: torch.dtype | None = None,
    layout: Layout = Layout.TILE,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    mesh_mapper: Mapper | None = None,
) -> Tensor:
    """A copy on the device. Without a mapper, each device of a mesh gets all of it."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"expected a torch tensor, not a {type(tensor).__name__}", caller_span())
    mesh, dims = mesh_mapper or Mapper(device or SINGLE, (None, None))
    parts = [part for row in _split(tensor, dims[0], mesh.shape.rows) for part in _split(row, dims[1], mesh.shape.cols)]
    shards = [torch.empty(part.shape, dtype=dtype or part.dtype).copy_(part.detach()) for part in parts]
    return Tensor(shards, layout, mesh, dims, memory_config or DRAM_MEMORY_CONFIG)


def to_torch(tensor: Tensor | torch.Tensor, dtype: torch.dtype | None = None, mesh_composer: Any = None) -> Any:
    """A copy on the host. Without a composer, the shards are joined as they were split."""
    if isinstance(tensor, torch.Tensor):
        return tensor
    (across, along), width = mesh_composer.dims if mesh_composer else tensor.dims, tensor.mesh.shape.cols
    rows = [tensor.shards[at : at + width] for at in range(0, len(tensor.shards), width)]
    joined = [row[0] if along is None else torch.cat(row, along) for row in rows]
    whole = joined[0].clone() if across is None else torch.cat(joined, across)
    return whole.to(dtype or whole.dtype)
