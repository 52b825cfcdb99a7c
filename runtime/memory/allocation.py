"""Making the tensors that a kernel returns."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow.ir.dtypes import Format, uint8
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.ir.sharding import Sharding
from corelane.runtime.memory import packed
from corelane.runtime.memory.resident import DeviceTensor
from corelane.runtime.memory.shards import Shards
from corelane.runtime.memory.tensors import TensorLayout, is_torch

_LARGE = 4 << 20  # bytes


def allocator_for(tensors: Sequence[Any], device: str) -> Callable[[TensorLayout], Callable[[], Any]]:
    """Results are NumPy's if they lie in main memory and torch is not in use, or has no part in a call's tensors."""
    in_use = (
        any(is_torch(x.codes if isinstance(x, packed.Packed) else x) for x in tensors)
        if tensors
        else sys.modules.get("torch")
    )
    return torch_allocator if in_use or device != "cpu" else numpy_allocator


def numpy_allocator(layout: TensorLayout) -> Callable[[], Any]:
    """Makes arrays with undefined contents."""
    dtype, shape, strides = layout[:3]
    if isinstance(dtype, Format):
        return partial(packed.zeros, shape, dtype, None)
    if strides == constant_strides(shape):
        return partial(np.empty, shape, dtype.numpy)
    nbytes, steps = layout.reach[1], [stride * dtype.itemsize for stride in strides]
    return lambda: np.ndarray(shape, dtype.numpy, np.empty(nbytes, np.uint8), 0, steps)


def torch_allocator(layout: TensorLayout) -> Callable[[], Any]:
    """Makes tensors with undefined contents, by torch.compile's own allocator if it can: that takes half the time."""
    import torch

    shape, strides = layout.shape, layout.strides
    if isinstance(layout.dtype, Format):
        return partial(packed.zeros, shape, layout.dtype, torch.empty(0, device=layout.device))
    dtype, device = getattr(torch, layout.dtype.name), torch.device(layout.device)
    public = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if quick is None or torch.are_deterministic_algorithms_enabled():  # torch then fills what it allocates
        return public
    if device.type == "cpu":
        allocate = partial(quick, shape, strides, dtype)
        is_large = layout.reach[1] >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE")
        return partial(_in_huge_pages, allocate, layout.reach[1]) if is_large else allocate
    torch.cuda.current_device()  # which starts CUDA, as the quick allocator does not
    current, ordinal = torch._C._cuda_getDevice, device.index
    return lambda: quick(shape, strides, dtype) if current() == ordinal else public()


def _in_huge_pages(allocate: Callable[[], Any], nbytes: int) -> Any:
    """NumPy asks for them too. Faulting in small pages can take longer than computing what goes in them."""
    tensor = allocate()
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(nbytes - skipped)
    ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)  # it is only advice, so a refusal does not matter
    return tensor


def resident_part(tensor: Any) -> DeviceTensor | None:
    """What holds a tensor, or some of it, in memory that the host cannot address."""
    tensor = tensor._stacked if isinstance(tensor, Shards) else tensor
    tensor = tensor.codes if isinstance(tensor, packed.Packed) else tensor
    return tensor if isinstance(tensor, DeviceTensor) else None


def allocate_beside(layout: TensorLayout, sharding: Sharding | None, other: Any) -> Any:
    """A result on the device that another tensor stays on. One that is placed on the cores is made as Shards."""
    anchor, dtype = resident_part(other), layout.dtype
    assert anchor is not None
    shape = (*sharding.grid, *sharding.local_shape) if sharding else layout.shape
    if dtype in anchor.formats:
        result: Any = packed.viewed(anchor.beside(dtype, shape, sharding))
    elif isinstance(dtype, Format):
        result = packed.with_planes(
            packed.zeros(shape, dtype, None), lambda plane: anchor.beside(uint8, plane.shape, sharding)
        )
    else:
        result = anchor.beside(dtype, shape, sharding)
    return Shards._of(sharding, result) if sharding else result


def as_returned(tensor: Any) -> Any:
    """A result in the form that its device's own library gives it."""
    part = resident_part(tensor)
    return tensor if part is None or part.owner is part else part.owner
