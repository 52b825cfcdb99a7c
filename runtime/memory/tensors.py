"""NumPy, torch and DLPack tensors, seen as an address and a layout. Nothing is copied."""

from __future__ import annotations

import ctypes
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir.dtypes import DType, as_dtype
from corelane.dataflow.ir.expressions import constant_strides
from corelane.runtime.memory.dlpack import Imported
from corelane.runtime.memory.storage import USE_AN_OPERATOR, check_storage, check_untraced, has_memory, traced

_HEADER, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


class TensorLayout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str  # "cpu", "cuda:0", ...
    writable: bool

    @property
    def reach(self) -> tuple[int, int]:
        """Where its bytes start and end, counted from its address. Those of a packed tensor are its codes."""
        if 0 in self.shape:
            return 0, 0
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, end = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + 1
        return first * self.dtype.bits // 8, end * self.dtype.bits // 8


class Library(NamedTuple):
    """How to read one library's tensors. `key` is quick, and differs whenever `layout` would."""

    key: Callable[[Any], object]
    layout: Callable[[Any], TensorLayout]
    address: Callable[[Any], int]


def _numpy_layout(array: np.ndarray[Any, Any]) -> TensorLayout:
    if not array.dtype.isnative or not array.flags.aligned or any(step % array.itemsize for step in array.strides):
        raise ArgumentError("its elements are unaligned or byte-swapped", hint="Pass a copy made with astype().")
    dtype, strides = as_dtype(array.dtype), tuple(step // array.itemsize for step in array.strides)
    if dtype.is_packed:  # it has a byte for each element, and a kernel is given a packed copy
        strides = constant_strides(array.shape)
    return TensorLayout(dtype, array.shape, strides, "cpu", array.flags.writeable)


def _numpy_address(array: np.ndarray[Any, Any]) -> int:
    """NumPy's ABI puts it right after the object's header. `array.ctypes.data` takes five times as long."""
    return _word_at(id(array) + _HEADER).value


def _torch_key(tensor: Any) -> object:
    try:
        return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_neg()
    except RuntimeError:  # it has no strides, and `_torch_layout` will say so
        return tensor.layout


def _symbolic_key(tensor: Any) -> object:
    """For a subclass that may have symbolic sizes, which cannot be hashed."""
    return type(tensor), str(_torch_key(tensor))


def _torch_layout(tensor: Any) -> TensorLayout:
    check_untraced()
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_neg():
        raise ArgumentError("it is not a plain strided tensor", hint="Pass a dense copy.")
    check_storage(tensor, "it")
    layout = TensorLayout(as_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride(), str(tensor.device), True)
    if 0 not in layout.shape and not tensor.is_meta and not has_memory(tensor):
        raise ArgumentError("it has no memory of its own: it is fake, or wraps other tensors", hint=USE_AN_OPERATOR)
    return _in_pairs(tensor, layout) if layout.dtype.is_packed else layout


def _in_pairs(tensor: Any, layout: TensorLayout) -> TensorLayout:
    """torch counts the bytes of a tensor of float4_e2m1fn_x2, and we count its elements."""
    if not str(tensor.dtype).endswith("_x2") or layout.strides[-1:] != (1,):
        hint = "Pass corelane.Packed(values, dtype)."
        raise ArgumentError(f"its {tensor.dtype} elements are not packed along the last axis", hint=hint)
    strides = (*(2 * stride for stride in layout.strides[:-1]), 1)
    return layout._replace(shape=(*layout.shape[:-1], 2 * layout.shape[-1]), strides=strides)


def _imported_layout(tensor: Imported) -> TensorLayout:
    return TensorLayout(tensor.dtype, tensor.shape, tensor.strides, tensor.device, tensor.writable)


NUMPY = Library(attrgetter("dtype", "shape", "strides", "flags.num"), _numpy_layout, _numpy_address)
IMPORTED = Library(_imported_layout, _imported_layout, attrgetter("address"))
LIBRARIES: dict[type, Library] = {np.ndarray: NUMPY, Imported: IMPORTED}
"""By the tensor's exact class. It grows as `library_of` meets subclasses."""


_READERS = {("ttnn._ttnn.tensor", "Tensor"): "corelane.runtime.targets.tensix.metalium.tensors:borrowed"}
"""For the classes of libraries that have no DLPack, the function that describes a tensor."""


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def library_of(value: object) -> Library | None:
    kind = type(value)
    if kind not in LIBRARIES:
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray):
            LIBRARIES[kind] = NUMPY
        elif torch and isinstance(value, torch.Tensor):
            if hasattr(kind, "device_mesh"):  # its address is null
                raise ArgumentError("a DTensor lies on several ranks", hint="Use corelane.distributed.on_shards().")
            key = _torch_key if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else _symbolic_key  # type: ignore[attr-defined]
            LIBRARIES[kind] = Library(key, _torch_layout, torch.Tensor.data_ptr)
        elif torch and isinstance(value, torch.fx.Proxy):
            raise traced()
    return LIBRARIES.get(kind)


def adopt(value: Any) -> Any:
    """The value in a form that `library_of` knows, if it is a tensor of any kind; else the value itself."""
    if library_of(value):
        return value
    if reader := _READERS.get((type(value).__module__, type(value).__name__)):
        return pkgutil.resolve_name(reader)(value)
    return Imported(value) if hasattr(value, "__dlpack__") else value


def layout_of(tensor: object) -> TensorLayout:
    library = library_of(tensor)
    if library is None:
        raise ArgumentError(f"a {type(tensor).__name__} is not a NumPy, torch or DLPack tensor")
    return library.layout(tensor)


def as_array(tensor: Any) -> np.ndarray[Any, Any]:
    """A NumPy view of a tensor in main memory. It is valid while the tensor lives."""
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    tensor = adopt(tensor)
    layout = layout_of(tensor)
    if layout.dtype.is_packed:
        raise ArgumentError(f"a packed tensor of {layout.dtype} cannot be used here", hint="Pass what unpack() gives.")
    if layout.device != "cpu":
        raise ArgumentError(f"a tensor on {layout.device} cannot be read from the CPU")
    start, end = layout.reach
    if start == end:
        return np.empty(layout.shape, layout.dtype.numpy)
    memory: Any = (ctypes.c_char * (end - start)).from_address(LIBRARIES[type(tensor)].address(tensor) + start)
    memory.owner = tensor
    strides = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype.numpy, memory, -start, strides)


def named_layout(name: str, tensor: object) -> TensorLayout:
    try:
        return layout_of(tensor)
    except ArgumentError as error:
        raise ArgumentError(f"`{name}`: {error.message}", hint=error.hint) from None
