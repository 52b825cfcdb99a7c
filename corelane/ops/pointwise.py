"""Activations and embeddings."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

import math
from typing import Any

import corelane.tile as T
from corelane.ops.formulas import ACTIVATIONS, evaluated
from corelane.ops.operands import contiguous, dense_rows, float_type, operation, require, sum_type, tiling_for
from corelane.ops.traced import is_traced


@T.jit
def pointwise_kernel(x: Any, formula: str, dtype: str, tile: tuple[int, ...]) -> Any:
    """`x` is a line or a matrix, as the tile is."""
    shape = T.dynamic("m, n")[-len(tile) :]
    x: T.Tensor(shape, dtype)
    out = T.empty(shape, dtype)
    with T.Kernel(*map(T.ceildiv, shape[::-1], tile[::-1])) as (*blocks,):
        given, result = T.alloc_shared(tile, dtype), T.alloc_fragment(tile, dtype)
        corner = tuple(block * size for block, size in zip(blocks[::-1], tile, strict=True))
        T.copy(x[corner], given)
        for (*at,) in T.Parallel(*tile):
            result[*at] = evaluated(formula, T.cast(given[*at], sum_type(dtype)))
        T.copy(result, out[corner])
    return out


def pointwise(x: Any, formula: str) -> Any:
    size = math.prod(x.shape)
    if is_traced(x) and x.ndim > 1:  # its neighbours in the program take it in tiles, which a line cannot give
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        tile = tiling_for(x).unit or 8, min(x.shape[-1], 128)
        return pointwise_kernel(rows, formula, float_type(x), tile).reshape(*x.shape)
    width = 1024 if size < 1 << 16 else min(tiling_for(x).longest_row, 8192)
    out = pointwise_kernel(contiguous(x).reshape(size), formula, float_type(x), (width,))
    return out.reshape(*x.shape) if x.ndim else out.reshape(())  # torch takes twice as long over a tuple


@operation
def gelu(x: Any, approximate: str = "none") -> Any:
    """`approximate` is "none" or "tanh", as in torch."""
    require(approximate in ("none", "tanh"), f'`approximate` is "none" or "tanh", not {approximate!r}')
    return pointwise(x, ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"])


@T.jit
def embedding_kernel(indices: Any, table: Any, index_type: str, dtype: str) -> Any:
    count, pitch, (entries, width) = T.dynamic("count"), T.dynamic("pitch"), T.const("entries, width")
    indices: T.Tensor((count,), index_type)
    table: T.StridedTensor((entries, width), (pitch, 1), dtype)
    out = T.empty((count, width), dtype)
    piece = min(width, 4096)
    with T.Kernel(T.ceildiv(width, piece), count) as (part, token):
        row = T.alloc_shared((piece,), dtype)
        index = indices[token]
        assert 0 <= index < entries, f"index {index} is outside a table of {entries} rows"
        T.copy(table[index, part * piece], row)
        T.copy(row, out[token, part * piece])
    return out


@operation
def embedding(indices: Any, table: Any) -> Any:
    """The rows of `table` that `indices` name."""
    dtype, index_type = float_type(table), str(indices.dtype).removeprefix("torch.")
    require(index_type in ("int32", "int64"), f"indices must be int32 or int64, not {index_type}")
    require(table.ndim == 2 and table.shape[1] > 0, f"a table has rows and columns, not shape {tuple(table.shape)}")
    flat = contiguous(indices).reshape(math.prod(indices.shape))
    return embedding_kernel(flat, dense_rows(table), index_type, dtype).reshape(*indices.shape, table.shape[1])
