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
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.ir.sharding import Core, Sharding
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
    if not is_torch(tensor):
        return as_array(tensor)
    check_storage(tensor)
    return tensor.detach()


def zeros_like(like: Any, shape: tuple[int, ...]) -> Any:
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


class Shards:
    """A copy of a tensor, cut up for a grid of cores. A kernel that places it the same way takes it as it is."""

    def __init__(self, tensor: object, placement: ir.Placement, grid: tuple[int, int]) -> None:
        if not isinstance(placement, ir.Placement):
            raise ArgumentError(f"expected a placement, such as full_shard(0, 1), not {placement!r}", caller_span())
        try:
            self.shape = layout_of(adopt(tensor)).shape
            self._sharding, whole = Sharding(self.shape, placement, as_grid(grid)), indexable(tensor)
        except ArgumentError as error:
            error.span = error.span or caller_span()
            raise
        self._boxes = {core: self._sharding.box(core) for core in self._sharding.cores()}
        self._stacked = zeros_like(whole, (*self._sharding.grid, *self._sharding.local_shape))
        for core, box in self._boxes.items():
            self[core][...] = whole[box]

    def __repr__(self) -> str:
        return f"<shards of {self._sharding}>"

    def __getitem__(self, core: Core) -> Any:
        """A view of one core's elements, without its padding."""
        if not isinstance(core, tuple) or not all(isinstance(n, Integral) for n in core) or core not in self._boxes:
            rows, columns = self._sharding.grid
            raise ArgumentError(f"expected a (row, column) on the {rows} x {columns} grid, not {core!r}", caller_span())
        return self._stacked[(*core, *(slice(part.stop - part.start) for part in self._boxes[core]))]

    def gather(self, out: Any = None) -> Any:
        """The whole tensor. Of the cores that hold an element, the first gives its value."""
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
        with nullcontext() if isinstance(whole, np.ndarray) else sys.modules["torch"].inference_mode():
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
    lambda shards: (shards._sharding, shards._stacked.dtype, shards._stacked.device), _as_if_whole, _no_address
)
