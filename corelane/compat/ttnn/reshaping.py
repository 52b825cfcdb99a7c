"""ttnn's host calls that move, cut and reduce tensors. Each device does them to its own shard."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from corelane.compat.ttnn.devices import Layout, MemoryConfig, MeshDevice
from corelane.compat.ttnn.operations import lifted
from corelane.compat.ttnn.tensors import DataType, Tensor, by_torch, checked, from_torch, on_each_device


def as_tensor(tensor: torch.Tensor, dtype: DataType | None = None, cache_file_name: Any = None, **rest: Any) -> Tensor:
    return from_torch(tensor, dtype, **rest)


def typecast(input_tensor: Tensor, dtype: DataType, *, memory_config: MemoryConfig | None = None) -> Tensor:
    return clone(input_tensor, dtype=dtype, memory_config=memory_config)


def to_layout(tensor: Tensor, layout: Layout, **settings: Any) -> Tensor:
    return replace(clone(tensor, **settings), layout=layout)


def to_device(tensor: Tensor, device: MeshDevice, memory_config: MemoryConfig | None = None) -> Tensor:
    shards = checked(tensor).shards * (device.num_devices if len(tensor.shards) == 1 else 1)
    return clone(replace(tensor, shards=shards, mesh=device), memory_config=memory_config)


def deallocate(tensor: Tensor, force: bool = True) -> None:
    """Python frees a tensor when nothing refers to it."""


def concat(tensors: Sequence[Tensor], dim: int = 0, *, memory_config: MemoryConfig | None = None) -> Tensor:
    return lifted(lambda *shards: torch.cat(shards, dim))(*tensors, memory_config=memory_config)


def _slice(x: torch.Tensor, slice_start: Any, slice_end: Any, slice_step: Any = None) -> torch.Tensor:
    steps = slice_step or [1] * len(slice_start)
    return x[tuple(builtins.slice(*each) for each in zip(slice_start, slice_end, steps, strict=True))].clone()


def _pad(x: torch.Tensor, padding: Sequence[Sequence[int]], value: float = 0.0) -> torch.Tensor:
    return torch.nn.functional.pad(x, [size for sides in reversed(padding) for size in sides], value=value)


def _upsample(x: torch.Tensor, scale_factor: Any) -> torch.Tensor:
    """To the nearest pixel, with the channels last."""
    down, across = (scale_factor,) * 2 if isinstance(scale_factor, int) else scale_factor
    return x.repeat_interleave(down, 1).repeat_interleave(across, 2)


def _reduction(function: Any) -> Callable[..., Tensor]:
    def reduced(x: torch.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        return function(x, tuple(range(x.ndim)) if dim is None else dim, keepdim)

    return lifted(reduced)


def argmax(input_tensor: Tensor, dim: int | None = None, keepdim: bool = False, **hints: object) -> Tensor:
    return on_each_device(lambda shard: shard.argmax(dim, keepdim), input_tensor, dtype=torch.uint32)


def full(shape: Sequence[int], fill_value: float, dtype: DataType = torch.bfloat16, *args: Any, **rest: Any) -> Tensor:
    with by_torch():
        return from_torch(torch.full(tuple(shape), fill_value, dtype=torch.float64), dtype, *args, **rest)


clone = from_device = lifted(torch.clone)
slice, pad, upsample, repeat_interleave = map(lifted, (_slice, _pad, _upsample, torch.repeat_interleave))
transpose = lifted(lambda x, dim1, dim2: x.transpose(dim1, dim2).clone())
permute, unsqueeze = lifted(lambda x, dims: x.permute(dims).clone()), lifted(lambda x, dim: x.unsqueeze(dim).clone())
sum, mean, max, min = map(_reduction, (torch.sum, torch.mean, torch.amax, torch.amin))
zeros_like, ones_like = map(lifted, (torch.zeros_like, torch.ones_like))
