"""Tensors that stay in a device's memory between calls, and the count of what a device moves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.ir.sharding import Sharding
from corelane.runtime.memory.tensors import LIBRARIES, Library, TensorLayout, adopt, as_array, library_of


class DeviceTensor(ABC):
    """A tensor in memory that the host cannot address. It is read and written as a whole."""

    paging: Hashable  # how its elements lie, in its target's terms
    opened: Hashable = None  # its device as another library has set that up, if one has
    formats: Collection[DType] = ()  # the storage formats that its device keeps whole, and not as planes of bytes

    def __init__(self, dtype: DType, shape: tuple[int, ...], device: str, start: int) -> None:
        """`start` tells it from the device's other tensors: it is its address in each memory that holds some."""
        self.shape, self.device = shape, device
        self._layout = TensorLayout(dtype, shape, constant_strides(shape), device, True)
        self._address = (1 << 62) + (start << 12)  # no pointer is so high, and a tensor has fewer than 4,096 memories

    def __init_subclass__(cls) -> None:
        LIBRARIES[cls] = Library(attrgetter("_layout"), attrgetter("_layout"), attrgetter("_address"))

    @property
    def dtype(self) -> Any:
        return self._layout.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self._layout.dtype} tensor of shape {self.shape} on {self.device}>"

    @abstractmethod
    def cpu(self) -> Any:
        """A copy in main memory."""

    @abstractmethod
    def write(self, values: Any) -> None:
        """From a tensor in main memory, of this shape and type."""

    @abstractmethod
    def beside(self, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None) -> DeviceTensor:
        """A new tensor on its device, for a result. With a `sharding`, the shape is that of the stacked shards."""

    @property
    def owner(self) -> Any:
        """What the user knows it as."""
        return self

    def as_shards(self, sharding: Sharding) -> DeviceTensor:
        """The stacked shards, if it lies as they would."""
        raise ArgumentError(
            f"{self} is whole, and not {sharding}", hint="Pass to_device(Shards(tensor, placement, grid))."
        )

    def __getitem__(self, key: object) -> DeviceTensor:
        parts = zip(key if isinstance(key, tuple) else (key,), (*self.shape, 1), strict=False)
        if not all(x is Ellipsis or (isinstance(x, slice) and x.indices(n) == (0, n, 1)) for x, n in parts):
            raise ArgumentError(f"{self} has no views", caller_span(), "Read it with np.asarray(), and index that.")
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"{self} cannot be read without a copy")
        return np.asarray(self.cpu(), dtype)

    def __setitem__(self, key: object, values: object) -> None:
        self.write(whole_value(self, self._layout.dtype, key, values))

    def __reduce__(self) -> Any:
        raise TypeError(f"{self} cannot be copied or pickled. Read it with np.asarray().")


def whole_value(tensor: Any, dtype: DType, key: object, values: object) -> Any:
    """What `tensor[...] = values` stores: they are broadcast and cast, as NumPy would."""
    if key is not Ellipsis and not (isinstance(key, slice) and key == slice(None)):
        raise ArgumentError(f"{tensor} is written as a whole", caller_span(), "Assign to tensor[...].")
    values = (
        np.asarray(values) if isinstance(values, DeviceTensor) or not library_of(adopt(values)) else as_array(values)
    )
    try:
        return np.broadcast_to(values.astype(dtype.numpy, copy=False), tensor.shape)
    except (TypeError, ValueError):
        raise ArgumentError(f"cannot put {values.dtype}{list(values.shape)} into {tensor}", caller_span()) from None


@dataclass
class Traffic:
    """Bytes that have moved. The cores count their own requests to DRAM as they run, and the host its transfers."""

    dram_read: int = 0
    dram_written: int = 0
    to_device: int = 0  # of tensors' pages
    from_device: int = 0
    code: int = 0


_counts: ContextVar[tuple[Traffic, ...]] = ContextVar("traffic", default=())


@contextmanager
def device_traffic() -> Iterator[Traffic]:
    """Count what a Tenstorrent chip moves for the calls that this thread makes in a `with` block."""
    token = _counts.set((*_counts.get(), traffic := Traffic()))
    try:
        yield traffic
    finally:
        _counts.reset(token)


def count_traffic(**moved: int) -> None:
    for traffic in _counts.get():
        for kind, nbytes in moved.items():
            setattr(traffic, kind, getattr(traffic, kind) + nbytes)
