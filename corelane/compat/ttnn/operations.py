"""ttnn's own operations. They are host calls, not kernels, so torch does the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from corelane.compat import gaps
from corelane.compat.ttnn.devices import Layout, MemoryConfig, MeshDevice
from corelane.compat.ttnn.tensors import (
    DataType,
    Tensor,
    by_torch,
    checked,
    converted,
    from_torch,
    on_each_device,
    reshaped,
)
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.dtypes import Format

_SCHEDULING = (
    *("compute_kernel_config", "program_config", "core_grid", "use_multicore", "fast_and_approximate_mode"),
    "numeric_stable",
)
_ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
}


class UnaryOpType(gaps.Choice):
    RELU, SILU, GELU, SIGMOID, TANH, EXP = _ACTIVATIONS


def activated(x: Any, *activations: str | UnaryOpType | None) -> Any:
    """`x` after these functions in turn."""
    for each in filter(None, activations):
        x = _ACTIVATIONS[(each if isinstance(each, UnaryOpType) else getattr(UnaryOpType, str(each).upper())).value](x)
    return x


def copy(input_a: Tensor, input_b: Tensor) -> Tensor:
    if checked(input_a).shape != checked(input_b).shape or input_a.mesh != input_b.mesh:
        raise ArgumentError(f"cannot copy shape {input_a.shape} into {input_b.shape}, or between meshes", caller_span())
    for source, shard in zip(converted(input_a, input_b.dtype).shards, input_b.shards, strict=True):
        shard.copy_(source)
    return input_b


def lifted(function: Any) -> Callable[..., Tensor]:
    def operation(
        *operands: Any, dtype: DataType | None = None, memory_config: MemoryConfig | None = None, **keywords: Any
    ) -> Tensor:
        output = keywords.pop("output_tensor", None) or keywords.pop("optional_output_tensor", None)
        meant = {name: value for name, value in keywords.items() if name not in _SCHEDULING}

        def on_shards(*shards: Any) -> Any:
            return function(*shards[: len(operands)], **dict(zip(meant, shards[len(operands) :], strict=True)))

        result = on_each_device(on_shards, *operands, *meant.values(), dtype=dtype)
        return copy(result, output) if output else replace(result, config=memory_config or result.config)

    return operation


def _maker(make: Any) -> Callable[..., Tensor]:
    def operation(
        shape: Sequence[int],
        dtype: DataType = torch.bfloat16,
        layout: Layout = Layout.TILE,
        device: MeshDevice | None = None,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        with by_torch():
            values = make(tuple(shape), dtype=torch.float32 if isinstance(dtype, Format) else dtype)
            return from_torch(values, dtype, layout, device, memory_config)

    return operation


def _product(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, activation: Any = None) -> Any:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    # Narrow floats accumulate in float32, which is also far quicker on CPUs that lack them.
    is_narrow = a.is_floating_point() and a.itemsize < 4
    return activated(a.float() @ b.float() if is_narrow else a @ b, activation).to(a.dtype)


def _binary(function: Any) -> Callable[..., Tensor]:
    def operation(
        a: Any,
        b: Any,
        activations: Any = None,
        input_tensor_a_activations: Any = None,
        input_tensor_b_activations: Any = None,
        **rest: Any,
    ) -> Any:
        a, b = activated(a, *input_tensor_a_activations or ()), activated(b, *input_tensor_b_activations or ())
        return activated(function(a, b, **rest), *activations or ())

    return lifted(operation)


add, subtract, multiply, divide = map(_binary, (torch.add, torch.sub, torch.mul, torch.div))
relu, exp, sqrt, sigmoid, tanh = map(lifted, (torch.relu, torch.exp, torch.sqrt, torch.sigmoid, torch.tanh))
neg, abs, log, rsqrt, reciprocal = map(lifted, (torch.neg, torch.abs, torch.log, torch.rsqrt, torch.reciprocal))
maximum, minimum, gelu, silu = map(lifted, (torch.maximum, torch.minimum, functional.gelu, functional.silu))
softmax = lifted(lambda x, dim=-1: x.float().softmax(dim).to(x.dtype))
matmul, repeat = map(lifted, (_product, torch.Tensor.repeat))
rand, empty, zeros, ones = map(_maker, (torch.rand, torch.empty, torch.zeros, torch.ones))


def reshape(
    input_tensor: Tensor, shape: Sequence[int], *, dtype: DataType | None = None, memory_config: Any = None
) -> Tensor:
    result = reshaped(lambda shard: shard.clone().reshape(shape), converted(checked(input_tensor), dtype))
    return replace(result, config=memory_config or result.config)


def squeeze(input_tensor: Tensor, dim: int | None = None) -> Tensor:
    return reshaped(lambda shard: shard.squeeze() if dim is None else shard.squeeze(dim), input_tensor)


def to_memory_config(tensor: Tensor, memory_config: MemoryConfig, dtype: DataType | None = None) -> Tensor:
    return replace(on_each_device(torch.clone, tensor, dtype=dtype), config=memory_config)


def get_memory_config(tensor: Tensor) -> MemoryConfig:
    return checked(tensor).config


def is_sharded(tensor: Tensor) -> bool:
    return checked(tensor).is_sharded()


def _collective(tensor: Tensor, axis: int | None, combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Tensor:
    """Give each device the combination of its group: the devices along one axis of the mesh, or all of them."""
    if axis not in (None, 0, 1):
        raise ArgumentError(f"`cluster_axis` is 0, 1 or None, not {axis!r}", caller_span())
    groups: dict[int, list[int]] = {}
    for number in range(len(checked(tensor).shards)):
        groups.setdefault(0 if axis is None else divmod(number, tensor.mesh.shape.cols)[1 - axis], []).append(number)
    shards = list(tensor.shards)
    for members in groups.values():
        with by_torch():
            combined = combine([tensor.shards[number] for number in members])
        for number in members:
            shards[number] = combined.clone()
    return replace(tensor, shards=shards)


def all_reduce(
    input_tensor: Tensor, cluster_axis: int | None = None, *, dtype: DataType | None = None, **_: object
) -> Tensor:
    wanted = dtype or checked(input_tensor).dtype
    exact = replace(checked(input_tensor), block_float=None)
    return converted(_collective(exact, cluster_axis, lambda shards: torch.stack(shards).sum(0)), wanted)


def all_gather(input_tensor: Tensor, dim: int, cluster_axis: int | None = None, **_: object) -> Tensor:
    return _collective(input_tensor, cluster_axis, lambda shards: torch.cat(shards, dim))
