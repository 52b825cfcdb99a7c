"""A packed tensor that a device keeps in a form of its own, seen as the planes of a `Packed`."""

from __future__ import annotations

from typing import Any

from corelane.dataflow.ir.dtypes import DType, Format, uint8
from corelane.dataflow.ir.sharding import Sharding
from corelane.runtime.memory.resident import DeviceTensor


class PlaneView(DeviceTensor):
    """The codes or the scales of `whole`. A kernel that wants them apart gets a copy, by way of main memory."""

    paging = None

    def __init__(self, whole: DeviceTensor, number: int) -> None:
        dtype = whole._layout.dtype
        assert isinstance(dtype, Format)
        super().__init__(uint8, (*whole.shape[:-1], whole.shape[-1] // dtype.divisors[number]), whole.device, 0)
        self.whole, self.number, self.formats, self._address = whole, number, whole.formats, whole._address
        self.opened = whole.opened

    def cpu(self) -> Any:
        return self.whole.cpu()._planes[self.number]

    def write(self, values: Any) -> None:
        packed = self.whole.cpu()
        packed._planes[self.number][...] = values
        self.whole.write(packed)

    def beside(self, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None) -> DeviceTensor:
        return self.whole.beside(dtype, shape, sharding)

    def as_shards(self, sharding: Sharding) -> DeviceTensor:
        return PlaneView(self.whole.as_shards(sharding), self.number)

    @property
    def owner(self) -> Any:
        return self if self.whole.owner is self.whole else self.whole.owner
