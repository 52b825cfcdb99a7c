"""Guards on going behind torch's back: a tensor's storage must hold its elements, and no tracer may be recording.

A storage can be freed, shrunk or swapped while its tensors keep their shapes, and may come back at an old address. So
nothing is remembered about one: each call compares its length with the tensor's offset and extent.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from operator import mul
from typing import Any

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span

USE_AN_OPERATOR = "Under torch's tracers and transforms, register the kernel with corelane.pytorch.custom_op."


def traced() -> ArgumentError:
    return ArgumentError(
        "torch is tracing, and cannot record a direct call of a kernel", caller_span(), USE_AN_OPERATOR
    )


def check_untraced() -> None:
    """A tracer would keep a kernel's result as a constant. A mode that only watches, as a counter does, is harmless."""
    core = sys.modules["torch"]._C
    if core._is_tracing():
        raise traced()
    if core._len_torch_dispatch_stack() or core._len_torch_function_stack():
        modes = map(core._get_dispatch_mode, core._TorchDispatchModeKey.__members__.values())  # those of its compiler
        if any(modes) or core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch):
            raise traced()


def _extent(tensor: Any) -> int:
    """The bytes from its first element to the end of its last. torch has no negative strides."""
    if tensor.is_contiguous() or not tensor.numel():
        return int(tensor.nbytes)
    strides = tensor.stride()
    return int((sum(map(mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize)


def has_memory(tensor: Any) -> bool:
    try:
        storage = tensor.untyped_storage()
        return bool(storage.device == tensor.device and storage.data_ptr())
    except RuntimeError:
        return False


def check_storage(tensor: Any, subject: str = "a tensor") -> None:
    """Refuse a tensor that lies outside its storage, which torch's own operations would crash on too."""
    try:
        extent, length = _extent(tensor), len(tensor.untyped_storage())
        end = tensor.storage_offset() * tensor.itemsize + extent
    except RuntimeError:  # it is sparse, or wraps other tensors
        return
    if extent and length < end and not (tensor.is_meta or tensor._is_zerotensor()):
        raise ArgumentError(
            f"{subject} has no memory for its elements: they end at byte {end:,} of a storage of {length:,}",
            caller_span(),
            "Its storage was freed or shrunk.",
        )


def locator(tensor: Any) -> Callable[[Any], int | None]:
    """Gives the address of a tensor with this one's layout, or None if its elements are not all there."""
    itemsize, extent = tensor.itemsize, _extent(tensor)

    def locate(tensor: Any) -> int | None:
        try:
            address: int = tensor.data_ptr()
            offset = tensor.storage_offset() * itemsize
            return address if address != offset and len(tensor.untyped_storage()) >= offset + extent else None
        except RuntimeError:  # torch's way of saying that there is no storage
            return None

    return locate if extent else type(tensor).data_ptr


def inline_guards(tensors: Mapping[str, Any], names: dict[str, Any]) -> list[str]:
    """The same tests as expressions, over variables that have passed torch's guards for these tensors.

    Those notice every tracer that is not a dispatch mode. What the expressions need is added to `names`.
    """
    names["dispatch_modes"] = sys.modules["torch"]._C._len_torch_dispatch_stack
    pattern = "len({0}.untyped_storage()) >= {0}.storage_offset() * {1} + {2}"
    bounds = [pattern.format(name, x.itemsize, _extent(x)) for name, x in tensors.items() if x.numel()]
    return ["not dispatch_modes()", *bounds]


def versioned(tensor: Any) -> Any:
    """The tensor, or an alias of it if it was made in inference mode, where torch does not count writes."""
    if not tensor.is_inference() or not has_memory(tensor):
        return tensor
    check_storage(tensor)  # or `set_` would grow it
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
