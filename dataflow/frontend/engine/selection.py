"""Finding elements by their rank. All is made of Maps and reductions, so every target has it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import as_axis, as_size, describe, where
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.operations import identity


def _positions(block: Any, axis: int | None) -> Any:
    """Each element's index along an axis, or its row-major position."""

    def at(indices: Sequence[ir.Expr]) -> ir.Expr:
        return ex.cast(ex.flattened(indices, block.shape) if axis is None else indices[axis], dtypes.int32)

    return block.derived(block.shape, dtypes.int32, at)


def _first(matches: Any, axis: int | None, keepdims: bool) -> Any:
    candidates = where(matches, _positions(matches, axis), math.prod(matches.shape))
    return candidates.reduced("min", axis, keepdims, dtypes.int32)


def _equal(block: Any, extreme: Any) -> Any:
    """Here NaN equals NaN."""
    return (block == extreme) | ((block != block) & (extreme != extreme)) if block.dtype.is_float else block == extreme


def position_of(op: str, block: Any, axis: int | None, keepdims: bool) -> Any:
    """Of the first least or greatest element. As in NumPy, a NaN wins."""
    values, along = block.stored(), None if axis is None else as_axis(axis, block.ndim, describe(block))
    return _first(_equal(values, values.reduced(op, along, True, values.dtype.widened)), along, keepdims)


def top(block: Any, k: object, axis: int, largest: bool) -> tuple[Any, Any]:
    """A selection sort that stops after `k` steps. As in torch, a NaN is larger than any number."""
    along, count = as_axis(axis, block.ndim, describe(block)), as_size(k, "`k`")
    if count > block.shape[along]:
        raise CompileError(f"axis {along} of {describe(block)} has fewer than {count} elements")
    source, wide = block.stored(), block.dtype.widened
    op = "max" if largest else "fmin" if wide.is_float else "min"
    shape = tuple(count if d == along else size for d, size in enumerate(block.shape))

    def full(sizes: tuple[int, ...], value: float, dtype: DType) -> Any:
        return block.derived(sizes, dtype, lambda _: ex.const(value, dtype))

    values, indices = (
        full(shape, 0, block.dtype).stored("top_values"),
        full(shape, 0, dtypes.int32).stored("top_indices"),
    )
    left, neutral = full(block.shape, True, dtypes.bool_).stored("untaken"), full((), identity(op, wide), wide)
    with Range(0, count).iterations("rank") as rank:
        best = where(left, source.astype(wide), neutral).reduced(op, along, True, wide)
        at, now = _first(left & _equal(source, best), along, True), _positions(values, along) == rank
        values.store(where(now, best, values))
        indices.store(where(now, at, indices))
        left.store(left & (_positions(left, along) != at))
    return values, indices
