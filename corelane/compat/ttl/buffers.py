"""Tensors and dataflow buffers, whose last two axes count 32 x 32 tiles unless their layout is row-major."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from corelane.compat import gaps
from corelane.compat.ttl.state import state
from corelane.compat.ttnn import TILE_SIZE, Layout, Tensor
from corelane.compat.ttnn.tensors import padded
from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError, ProtocolError
from corelane.dataflow.frontend.engine.blocks import Block, SlotView, View
from corelane.dataflow.frontend.engine.builder import caller_span, current, outside_programs, tracing
from corelane.dataflow.frontend.engine.indexing import entries, slice_length
from corelane.dataflow.frontend.engine.values import Symbol, as_index, as_shape, describe
from corelane.dataflow.frontend.explicit.movement import CircularBuffer
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import as_dtype

TILE_SHAPE = (TILE_SIZE, TILE_SIZE)


def units(rank: int, tiled: bool) -> tuple[int, ...]:
    """How many elements an index stands for, along each axis."""
    return ((1,) * rank + TILE_SHAPE)[2:] if tiled else (1,) * rank


def in_elements(shape: object, tiled: bool = True) -> tuple[int, ...]:
    sizes = as_shape(shape)
    return tuple(size * unit for size, unit in zip(sizes, units(len(sizes), tiled), strict=True))


def is_tiled(block: Block) -> bool:
    """A slot has its buffer's layout. A temporary has that of the thread's blocks that it could have come from."""
    layouts = state().tiled
    if isinstance(block, View) and isinstance(block.memory, ir.Slot):
        return layouts[block.memory.ring]
    if not _fills_tiles(block.shape):
        return False
    possible = {layouts[ring] for ring in state().acquired if _fills_tiles(ring.shape)}
    if len(possible) > 1:
        raise CompileError(
            "this block may be tiled or row-major, since its thread has blocks of both kinds that fill whole tiles",
            hint="Store it in a buffer first.",
        )
    return possible.pop() if possible else not layouts or any(layouts.values())


def _fills_tiles(shape: Sequence[int]) -> bool:
    return not any(size % TILE_SIZE for size in shape[-2:])


def in_units(block: Block) -> tuple[int, ...]:
    """A block's shape as the dialect counts it."""
    return tuple(size // unit for size, unit in zip(block.shape, units(block.ndim, is_tiled(block)), strict=True))


class TensorSlice(TensorView):
    """A box of a tensor, ready to be copied. Its own indices count tiles too."""

    def __init__(self, tensor: ir.Tensor, origin: Sequence[ir.Expr], sizes: Any, tiled: bool) -> None:
        super().__init__(tensor, origin, sizes)
        self.tiled = tiled

    def bound(self, name: str) -> TensorSlice:
        return TensorSlice(self.tensor, super().bound(name).origin, self.sizes, self.tiled)

    def __getitem__(self, key: object) -> TensorSlice:
        return _sliced(self.tensor, self.origin, self.shape, self.tiled, key)


class TensorArgument(Symbol):
    """A tensor as an operation sees it. Its shape is rounded up to whole tiles; the padding reads as zero."""

    def __init__(self, view: TensorView, layout: Layout, dtype: object) -> None:
        self.tensor, self.layout, self.dtype = view.tensor, layout, dtype
        self.shape = self.padded_shape = padded(view.shape, layout)

    def __getitem__(self, key: object) -> TensorSlice:
        return _sliced(self.tensor, [ex.ZERO] * len(self.shape), self.shape, self.layout is Layout.TILE, key)


gaps.check_class(TensorArgument, "ttl.TensorArgument")


def _sliced(
    tensor: ir.Tensor, corner: Sequence[ir.Expr], shape: Sequence[int], tiled: bool, key: object
) -> TensorSlice:
    """A part of the box that has this corner and shape."""
    origin, sizes = [], {}
    for axis, (item, unit) in enumerate(zip(entries(key, len(shape)), units(len(shape), tiled), strict=True)):
        count = shape[axis] // unit
        if isinstance(item, slice):
            start = as_index(0 if item.start is None else item.start)
            length = slice_length(start, as_index(count if item.stop is None else item.stop), item.step)
        else:
            start, length = as_index(item), 1
        _check_slice(f"axis {axis} of `{tensor.name}`", start, length, count, "tiles" if unit > 1 else "elements")
        origin.append(ex.add(corner[axis], ex.mul(start, unit)))
        sizes[axis] = length * unit
    return TensorSlice(tensor, origin, sizes, tiled)


def _check_slice(axis: str, start: ir.Expr, length: int, count: int, unit: str) -> None:
    message = f"a slice of {length} from {{}} leaves {axis}, which has {count} {unit}"
    inside = ex.all_of(ex.le(0, start), ex.le(start, count - length))
    if inside == ex.FALSE and not tracing():  # in a thread, the slice may lie on a path that no core takes
        raise BoundsError(message.format(ex.constant(start)), caller_span())
    if inside != ex.TRUE:
        current().emit(ir.Check(inside, "bounds", message, (start,)))


class BufferBlock(SlotView):
    """A slot that notes whether the source releases it. If not, the adapter will."""

    def push(self, *, kernel: object = None) -> None:
        state().released.add(self.slot)
        super().push()

    def pop(self, *, kernel: object = None) -> None:
        state().released.add(self.slot)
        super().pop()

    def __exit__(self, *_: object) -> None:
        if self.slot not in state().released:  # some programs also release it by hand
            super().__exit__()

    def store(self, value: object, acc: bool = False) -> None:
        if acc:
            accumulate(self, value)
        else:
            super().store(
                self.copied() if value is self else value
            )  # which the checker must see, if a copy is under way


def accumulate(block: SlotView, value: object) -> None:
    """`block += value`. If nothing has been written to a reserved block yet, that overwrites it."""
    if block.reserved:
        state().accumulated.add(block.slot.ring)
    block += value


def data_type(dtype: Any) -> Any:
    """As ttnn has it, from that or from a name."""
    names = {"bf16": "bfloat16", "fp32": "float32", "f32": "float32", "bfp8": "bfloat8_b", "bfp4": "bfloat4_b"}
    found = as_dtype(names.get(dtype, dtype) if isinstance(dtype, str) else dtype)
    return found if found.is_packed else getattr(torch, found.name)


class DataflowBuffer(Symbol):
    def __init__(self, tensor: object, shape: object, block_count: int = 2) -> None:
        if not isinstance(tensor, TensorArgument | Tensor | _Kind):
            raise CompileError(f"a buffer takes its type from a ttnn tensor, not {describe(tensor)}", caller_span())
        self.shape, self.block_count, self.dtype = as_shape(shape), block_count, tensor.dtype
        self.buffer_factor, self._tiled, span = block_count, tensor.layout is Layout.TILE, caller_span()
        with outside_programs() if state().is_unified else nullcontext():
            self._ring = CircularBuffer(in_elements(self.shape, self._tiled), tensor.dtype, block_count)
        self._ring._span = span

    def seen_as(self, name: str) -> None:
        self._ring.seen_as(name)

    def _block(self, view: SlotView) -> BufferBlock:
        state().tiled[view.slot.ring] = self._tiled
        state().acquired.add(view.slot.ring)
        state().latest[view.slot.ring, view.reserved] = block = BufferBlock(view.slot, view.reserved)
        return block

    def reserve(self) -> BufferBlock:
        return self._block(self._ring.reserve())

    def wait(self) -> BufferBlock:
        return self._block(self._ring.wait())

    def _held(self, reserved: bool) -> BufferBlock:
        block: BufferBlock | None = state().latest.get((self._ring.node, reserved))
        if block is None:
            verbs = "push() needs a reserve()" if reserved else "pop() needs a wait()"
            raise ProtocolError(f"{verbs} on `{self._ring.node.name}` before it, in this thread")
        state().by_hand.add((block.slot.ring, reserved))
        return block

    def push(self) -> None:
        """Until February 2026 the buffer was pushed and popped, and not its block."""
        self._held(True).push()

    def pop(self) -> None:
        self._held(False).pop()


class _Kind(NamedTuple):
    dtype: object
    layout: Layout = Layout.TILE


@gaps.also_named(tensor="likeness_tensor", element="likeness_tensor", buffer_factor="block_count")
def make_dataflow_buffer_like(likeness_tensor: object, shape: object, block_count: int = 2) -> DataflowBuffer:
    return DataflowBuffer(likeness_tensor, shape, block_count)


def make_dfb(dtype: object, shape: object, block_count: int = 2, tile: object = TILE_SHAPE) -> DataflowBuffer:
    if as_shape(tile) != TILE_SHAPE:
        hint = "Use whole tiles, or a buffer like a row-major tensor."
        raise CompileError(f"Corelane's adapter has only tiles of {TILE_SHAPE}, not {tile}", caller_span(), hint)
    return DataflowBuffer(_Kind(data_type(dtype)), shape, block_count)
