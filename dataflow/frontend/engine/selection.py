"""Finding elements by their rank, and joining blocks. All is made of Maps and reductions, so every target has it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.blocks import Block, Lazy, View, allocate
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import as_axis, as_size, describe, meeting_type, where
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import identity


def _positions(shape: tuple[int, ...], axis: int | None) -> Block:
    """Each element's index along an axis, or its row-major position."""
    return Lazy(
        shape, dtypes.int32, lambda at: ex.cast(ex.flattened(at, shape) if axis is None else at[axis], dtypes.int32)
    )


def _first(matches: Block, axis: int | None, keepdims: bool) -> Any:
    candidates = where(matches, _positions(matches.shape, axis), math.prod(matches.shape))
    return candidates.reduced("min", axis, keepdims, dtypes.int32)


def _equal(block: Any, extreme: Any) -> Any:
    """Here NaN equals NaN."""
    return (block == extreme) | ((block != block) & (extreme != extreme)) if block.dtype.is_float else block == extreme


def position_of(op: str, block: Block, axis: int | None, keepdims: bool) -> Any:
    """Of the first least or greatest element. As in NumPy, a NaN wins."""
    values, along = block.stored(), None if axis is None else as_axis(axis, block.ndim, describe(block))
    return _first(_equal(values, values.reduced(op, along, True, values.dtype.widened)), along, keepdims)


def top(block: Block, k: object, axis: int, largest: bool) -> tuple[View, View]:
    """A selection sort that stops after `k` steps. As in torch, a NaN is larger than any number."""
    along, count = as_axis(axis, block.ndim, describe(block)), as_size(k, "`k`")
    if count > block.shape[along]:
        raise CompileError(f"axis {along} of {describe(block)} has fewer than {count} elements")
    source, wide = block.stored(), block.dtype.widened
    op = "max" if largest else "fmin" if wide.is_float else "min"
    shape = tuple(count if d == along else size for d, size in enumerate(block.shape))
    values, indices = allocate(shape, block.dtype, "top_values"), allocate(shape, dtypes.int32, "top_indices")
    left = allocate(block.shape, dtypes.bool_, "untaken")
    for each, start in ((values, 0), (indices, 0), (left, True)):
        each.store(start)
    with Range(0, count).iterations("rank") as rank:
        neutral = Lazy((), wide, lambda _: ex.const(identity(op, wide), wide))
        best = where(left, source.astype(wide), neutral).reduced(op, along, True, wide)
        at, now = _first(left & _equal(source, best), along, True), _positions(shape, along) == rank
        values.store(where(now, best, values))
        indices.store(where(now, at, indices))
        left.store(left & (_positions(block.shape, along) != at))
    return values, indices


def concatenate(blocks: Sequence[Block], axis: int = 0) -> View:
    """Blocks joined along an axis that they have, in the type in which they meet."""
    parts = list(blocks) if isinstance(blocks, list | tuple) else []
    if not parts or not all(isinstance(part, Block) for part in parts):
        given = ", ".join(map(describe, parts or [blocks]))
        raise CompileError(f"concatenate takes a list of blocks, not {given}")
    along = as_axis(axis, parts[0].ndim, describe(parts[0]))
    if len({(part.ndim, part.shape[:along], part.shape[along + 1 :]) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise CompileError(f"blocks of shapes {shapes} differ along another axis than {along}")
    shape = (*parts[0].shape[:along], sum(part.shape[along] for part in parts), *parts[0].shape[along + 1 :])
    joined, start = allocate(shape, meeting_type(parts), "joined"), 0
    for part in parts:
        joined[(*[slice(None)] * along, slice(start, start := start + part.shape[along]))] = part
    return joined
