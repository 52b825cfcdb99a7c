"""`ttl.block`: making, masking and reshaping blocks. Shapes count tiles."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from corelane.compat import gaps
from corelane.compat.ttl.buffers import in_elements, in_units, is_tiled
from corelane.compat.ttl.state import state
from corelane.compat.ttnn import TILE_SIZE
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import values
from corelane.dataflow.frontend.engine.blocks import Block, Lazy, View
from corelane.dataflow.frontend.engine.builder import current
from corelane.dataflow.frontend.explicit import functions
from corelane.dataflow.ir import dtypes

__all__ = ["broadcast", "fill", "mask", "mask_posinf", "squeeze", "transpose", "unsqueeze", "where"]
__getattr__ = gaps.absent(__name__)


class _Value(View):
    """A view that is copied when it is given a name, since it must then outlive its slot."""

    def bound(self, name: str) -> View:
        return Block.stored(self, name)


def _value(block: Block) -> Block:
    if not isinstance(block, View):
        return block
    return values.kept(_Value(block.memory, block.origin, block.shape, block.axes))


def axes_of(block: object, dims: Sequence[int], extra: int = 0) -> list[int]:
    if not isinstance(block, Block):
        raise CompileError(f"expected a block, not {values.describe(block)}")
    if not isinstance(dims, Sequence):
        raise CompileError(f"`dims` is a list of dimensions, not {values.describe(dims)}")
    rank = block.ndim + extra
    if not dims or not all(-rank <= dim < rank for dim in dims):
        raise CompileError(f"`dims` must name some of {rank} dimensions, and is {list(dims)}")
    return sorted({dim % rank for dim in dims})


def fill(value: object, shape: Sequence[int], dtype: object = dtypes.float32) -> Block:
    layouts, kind = state().tiled.values(), dtypes.as_dtype(dtype or dtypes.float32).computed
    return functions.full(in_elements(shape, not layouts or any(layouts)), value, kind)


def raw_element_read(block: Block, *coords: object) -> Any:
    return current().engine.settle(block[coords], "element")


def read_index(block: Block, *coords: object) -> Any:
    """An element as an integer, truncated."""
    return current().engine.settle(functions.cast(block[coords], dtypes.int32), "index")


def raw_element_write(block: View, *coords_and_value: object) -> None:
    block[coords_and_value[:-1]] = coords_and_value[-1]


@gaps.also_named(input="block")
def broadcast(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    """Repeat the first row or column, or the one batch, along `dims`."""
    axes, have = axes_of(block, dims), in_units(block)
    if len(shape) != len(have) or any(n != (1 if d in axes else shape[d]) for d, n in enumerate(have)):
        raise CompileError(f"cannot broadcast shape {have} along {list(dims)} to {tuple(shape)}")
    sources = [None if d in axes else d for d in range(block.ndim)]
    spread = block.rearranged(in_elements(shape, is_tiled(block)), sources)
    return values.kept(Lazy(spread.shape, spread.dtype, spread.element))


def where(condition: Any, true_value: object, false_value: object) -> Any:
    return values.where(condition == 1, true_value, false_value)


def mask(expr: object, mask_blk: object) -> Any:
    return where(mask_blk, 0.0, expr)


def mask_posinf(expr: object, mask_blk: object) -> Any:
    return where(mask_blk, float("inf"), expr)


@gaps.also_named(input="block")
def transpose(block: Block, output: object = None) -> Block:
    """February's took the block that the result was for."""
    return _value(block.transpose())


def _regrouped(block: Block, shape: Sequence[int]) -> Block:
    """The same tiles, in the same order, under another shape."""
    if not is_tiled(block):
        return _value(block.reshape(shape))
    wanted = in_elements((1,) * (2 - len(shape)) + tuple(shape))
    if wanted[-2:] == block.shape[-2:]:
        return _value(block.reshape(wanted))
    count, before, after = prod(shape), block.shape[-1] // TILE_SIZE, wanted[-1] // TILE_SIZE
    tiles = block.reshape(count // before, TILE_SIZE, before, TILE_SIZE).transpose(0, 2, 1, 3)
    return _value(tiles.reshape(count // after, after, TILE_SIZE, TILE_SIZE).transpose(0, 2, 1, 3).reshape(wanted))


def squeeze(block: Block, dims: Sequence[int]) -> Block:
    axes, have = axes_of(block, dims), in_units(block)
    if any(have[axis] != 1 for axis in axes):
        raise CompileError(f"cannot squeeze {list(dims)} out of shape {have}")
    return _regrouped(block, [size for d, size in enumerate(have) if d not in axes])


def unsqueeze(block: Block, dims: Sequence[int]) -> Block:
    axes, shape = axes_of(block, dims, len(dims)), list(in_units(block))
    for axis in axes:
        shape.insert(axis, 1)
    return _regrouped(block, shape)
