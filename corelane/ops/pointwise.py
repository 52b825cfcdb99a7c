"""Activations and embeddings."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

import math
from typing import Any

import corelane.tile as T
from corelane.ops.formulas import ACTIVATIONS, evaluated
from corelane.ops.operands import contiguous, dense_rows, float_type, operation, require, sum_type, tiling_for


@T.jit
def pointwise_kernel(x: Any, formula: str, dtype: str, width: int) -> Any:
    n = T.dynamic("n")
    x: T.Tensor((n,), dtype)
    out = T.empty((n,), dtype)
    with T.Kernel(T.ceildiv(n, width)) as block:
        tile, result = T.alloc_shared((width,), dtype), T.alloc_fragment((width,), dtype)
        T.copy(x[block * width], tile)
        for i in T.Parallel(width):
            result[i] = evaluated(formula, T.cast(tile[i], sum_type(dtype)))
        T.copy(result, out[block * width])
    return out


def pointwise(x: Any, formula: str) -> Any:
    size = math.prod(x.shape)
    width = 1024 if size < 1 << 16 else min(tiling_for(x).longest_row, 8192)
    out = pointwise_kernel(contiguous(x).reshape(size), formula, float_type(x), width)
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
