"""One row times a matrix of weights on a GPU, where all the time goes into reading them.

Tensor cores would want 64 rows. This takes a few rows of the weights at a time instead, so the sum need not be split.
Its tiles are alike for all sizes, and so the stages of a fused decoder pass their weights through one circular buffer.
"""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

from typing import Any

import corelane.tile as T
from corelane.ops.formulas import evaluated
from corelane.ops.operands import sum_type
from corelane.runtime.targets.tiling import Tiling

_ROWS, _TILE_BYTES, _LANES = 8, 16 << 10, 256  # a warp sums a row, and each of its threads has eight lanes


@T.jit
def row_kernel(x: Any, weight: Any, bias: Any, residual: Any, formula: str, dtype: str, cores: int) -> Any:
    """Each of the `cores` keeps the row, and takes blocks of the weights in turn."""
    n, k = T.const("n, k")
    x: T.Tensor((1, k), dtype)
    weight: T.StridedTensor((n, k), (T.dynamic("pitch"), 1), dtype)
    bias: T.Tensor((n,), dtype)
    residual: T.Tensor((1, n), dtype)
    out, wide = T.empty((1, n), dtype), sum_type(dtype)
    depth = _TILE_BYTES // _ROWS // T.dtype(dtype).bytes

    with T.Kernel(cores) as core:
        row, weights = T.alloc_shared(T.ceildiv(k, depth) * depth, dtype), T.alloc_shared((_ROWS, depth), dtype)
        sums, total = T.alloc_fragment((_ROWS, _LANES), wide), T.alloc_fragment(_ROWS, wide)
        T.copy(x[0, 0], row)
        for block in T.serial(core, T.ceildiv(n, _ROWS), cores):
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=4):
                T.copy(weight[block * _ROWS, step * depth], weights)
                for i, j in T.Parallel(_ROWS, _LANES):
                    columns = [start + j for start in range(0, depth, _LANES)]
                    terms = (T.cast(weights[i, column], wide) * row[step * depth + column] for column in columns)
                    sums[i, j] = sum(terms, sums[i, j])
            T.reduce_sum(sums, total)
            for i in T.Parallel(_ROWS):
                value = evaluated(formula, total[i] if bias is None else total[i] + bias[block * _ROWS + i])
                total[i] = value if residual is None else value + residual[0, block * _ROWS + i]
            T.copy(total, out[0, block * _ROWS])
    return out


def fits(tiling: Tiling, k: int, dtype: str) -> bool:
    """Whether the row leaves most of shared memory to the weights."""
    return 4 * k * T.dtype(dtype).bytes <= tiling.shared_bytes
