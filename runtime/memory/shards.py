"""A tensor as one shard for each core."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.explicit.functions import as_grid
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.ir.sharding import Core, Sharding
from corelane.runtime.memory.packed import Packed, in_main_memory, with_planes
from corelane.runtime.memory.resident import DeviceTensor, whole_value
from corelane.runtime.memory.storage import check_storage
from corelane.runtime.memory.tensors import (
    LIBRARIES,
    Library,
    TensorLayout,
    adopt,
    as_array,
    is_torch,
    layout_of,
    named_layout,
)


def indexable(tensor: Any) -> Any:
    if isinstance(tensor, Shards):
        raise ArgumentError(f"expected a whole tensor, not {tensor}", caller_span(), "Pass its gather().")
    if isinstance(tensor, Packed):
        return tensor
    if not is_torch(tensor):
        return as_array(tensor)
    check_storage(tensor)
    return tensor.detach()


def zeros_like(like: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(like, Packed):
        return like._new_zeros(shape)
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def _check_groups(sharding: Sharding, dtype: DType) -> None:
    steps = [sharding.step(n) for n, axis in enumerate(sharding.axes) if axis == len(sharding.shape) - 1]
    if isinstance(dtype, Format) and any(size % dtype.group for size in (sharding.local_shape[-1], *steps)):
        message = f"{dtype} has groups of {dtype.group} along the last axis, which the shards of {sharding} would cut"
        raise ArgumentError(message, hint="Pad that axis with zeros, or split another.")


def is_on_device(tensor: Any) -> bool:
    """Whether the host cannot address it."""
    return isinstance(tensor.codes if isinstance(tensor, Packed) else tensor, DeviceTensor)


def _read_back(tensor: Any) -> Any:
    """A copy that is read-only, since a write would not reach the device."""
    if isinstance(tensor, Packed):
        return with_planes(tensor, _read_back)
    array = np.asarray(tensor)
    array.flags.writeable = False
    return array


class Shards:
    """A copy of a tensor, cut up for a grid of cores. A kernel that places it the same way takes it as it is."""

    def __init__(self, tensor: object, placement: ir.Placement, grid: tuple[int, int]) -> None:
        if not isinstance(placement, ir.Placement):
            raise ArgumentError(f"expected a placement, such as full_shard(0, 1), not {placement!r}", caller_span())
        try:
            self.shape = layout_of(adopt(tensor)).shape
            self._sharding, whole = Sharding(self.shape, placement, as_grid(grid)), indexable(tensor)
            _check_groups(self._sharding, layout_of(whole).dtype)
        except ArgumentError as error:
            error.span = error.span or caller_span()
            raise
        self._boxes = {core: self._sharding.box(core) for core in self._sharding.cores()}
        self._stacked = zeros_like(whole, (*self._sharding.grid, *self._sharding.local_shape))
        for core, box in self._boxes.items():
            self[core][...] = whole[box]

    def __repr__(self) -> str:
        where = f" on {self._stacked.device}" if is_on_device(self._stacked) else ""
        return f"<shards of {self._sharding}{where}>"

    @classmethod
    def _of(cls, sharding: Sharding, stacked: Any) -> Shards:
        shards = object.__new__(cls)
        shards.shape, shards._sharding, shards._stacked = sharding.shape, sharding, stacked
        shards._boxes = {core: sharding.box(core) for core in sharding.cores()}
        return shards

    def _readable(self) -> Shards:
        return Shards._of(self._sharding, _read_back(self._stacked)) if is_on_device(self._stacked) else self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError(f"{self} cannot be read without a copy")
        whole = self.gather()
        return np.asarray(in_main_memory(whole.unpack() if isinstance(whole, Packed) else whole), dtype)

    def __setitem__(self, key: object, values: Any) -> None:
        """`shards[...] = tensor` gives every core new values."""
        dtype = layout_of(self._stacked).dtype
        if not (dtype.is_packed and isinstance(values, Packed) and values.dtype is dtype and key is Ellipsis):
            values = whole_value(self, dtype.computed, key, values)
            values = Packed(values, dtype) if dtype.is_packed else values
        if values.shape != self.shape:
            raise ArgumentError(f"cannot put shape {values.shape} into {self}", caller_span())
        stacked = Shards(values, self._sharding.placement, self._sharding.grid)._stacked
        if is_torch(self._stacked):
            stacked = sys.modules["torch"].from_numpy(stacked.view(np.uint8)).view(self._stacked.dtype)
        self._stacked[...] = stacked

    def __getitem__(self, core: Core) -> Any:
        """A view of one core's elements, without its padding. From a device, it is a read-only copy."""
        if not isinstance(core, tuple) or not all(isinstance(n, Integral) for n in core) or core not in self._boxes:
            rows, columns = self._sharding.grid
            raise ArgumentError(f"expected a (row, column) on the {rows} x {columns} grid, not {core!r}", caller_span())
        return self._readable()._stacked[(*core, *(slice(part.stop - part.start) for part in self._boxes[core]))]

    def gather(self, out: Any = None) -> Any:
        """The whole tensor. Of the cores that hold an element, the first gives its value."""
        if is_on_device(self._stacked):
            return self._readable().gather(out)
        out = zeros_like(self._stacked, self.shape) if out is None else out
        layout, dtype = named_layout("out", adopt(out)), layout_of(self._stacked).dtype
        if layout.shape != self.shape:
            raise ArgumentError(f"`out` must have shape {self.shape}, not {layout.shape}", caller_span())
        if layout.dtype is not dtype or not layout.writable:
            raise ArgumentError(f"`out` must be a writable tensor of {dtype}", caller_span())
        whole, repeats = indexable(out), [not self._sharding.splits(axis) for axis in (0, 1)]
        mixed = isinstance(whole, np.ndarray) != isinstance(self._stacked, np.ndarray)
        whole = as_array(whole) if mixed else whole
        # A kernel may write to a tensor that was made in inference mode, and torch allows that only there.
        with sys.modules["torch"].inference_mode() if is_torch(whole) else nullcontext():
            for core, box in self._boxes.items():
                if not (core[0] and repeats[0]) and not (core[1] and repeats[1]):
                    whole[box] = as_array(self[core]) if mixed else self[core]
        return out


def _as_if_whole(shards: Shards) -> TensorLayout:
    strides = constant_strides(shards.shape)
    return layout_of(shards._stacked)._replace(shape=shards.shape, strides=strides)


def _no_address(shards: Shards) -> NoReturn:
    raise ArgumentError(f"this kernel does not place its tensors, and got {shards}", hint="Pass its gather().")


LIBRARIES[Shards] = Library(
    lambda shards: (shards._sharding, shards._stacked.dtype, getattr(shards._stacked, "device", "cpu")),
    _as_if_whole,
    _no_address,
)
