"""Matrix products, with a bias, an activation and a residual added before the result leaves the core."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

import corelane.tile as T
from corelane.ops import gpu_tiles, row_products
from corelane.ops.cpu_tiles import cpu_parts, cpu_tiles
from corelane.ops.formulas import ACTIVATIONS, evaluated
from corelane.ops.operands import (
    broadcast,
    contiguous,
    dense_rows,
    fitting,
    float_type,
    is_dense_along,
    operation,
    require,
    sum_type,
    tiling_for,
)
from corelane.runtime.targets.tiling import Tiling

_SMALL = 1 << 17  # elements in both operands, which a CPU packs sooner than it fetches another's copy


@T.jit
def product_kernel(
    a: Any,
    b: Any,
    bias: Any,
    residual: Any,
    formula: str,
    dtype: str,
    flipped: bool,
    weights: bool,
    tiles: Any,
    into: Any = None,
    turned: bool = False,
) -> Any:
    """`a` is (k, m) if `turned`, and `b` is (n, k) if `flipped`. The result is new, unless it is written `into` one.

    Weights have no batch, and sizes that are compiled in; else every size is dynamic.
    """
    m, a_pitch, b_pitch = T.dynamic("m, a_pitch, b_pitch")
    n, k = T.const("n, k") if weights else T.dynamic("n, k")
    batch, a_step, b_step = ((), (), ()) if weights else [(size,) for size in T.dynamic("batch, a_step, b_step")]
    a: T.StridedTensor((*batch, k, m) if turned else (*batch, m, k), (*a_step, a_pitch, 1), dtype)
    b: T.StridedTensor((*batch, n, k) if flipped else (*batch, k, n), (*b_step, b_pitch, 1), dtype)
    bias: T.Tensor((n,), dtype)
    residual: T.Tensor((*batch, m, n), dtype)
    into: T.Tensor((*batch, m, n), dtype)
    out = T.empty((*batch, m, n), dtype) if into is None else into
    bm, bn, bk, stages = tiles

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), *batch) as (column, row, *item):
        left = T.alloc_shared((bk, bm) if turned else (bm, bk), dtype)
        top = T.alloc_shared((bn, bk) if flipped else (bk, bn), dtype)
        acc = T.alloc_fragment((bm, bn), sum_type(dtype))
        T.clear(acc)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
            T.copy(a[*item, step * bk, row * bm] if turned else a[*item, row * bm, step * bk], left)
            T.copy(b[*item, column * bn, step * bk] if flipped else b[*item, step * bk, column * bn], top)
            T.gemm(left, top, acc, transpose_A=turned, transpose_B=flipped)
        for i, j in T.Parallel(bm, bn):
            value = acc[i, j] if bias is None else acc[i, j] + bias[column * bn + j]
            value = evaluated(formula, value)
            acc[i, j] = value if residual is None else value + residual[*item, row * bm + i, column * bn + j]
        T.copy(acc, out[*item, row * bm, column * bn])
    return out if into is None else None


@lru_cache(maxsize=16)
def _unshared(kernel: Any, parts: int) -> Any:
    """Few tiles have nothing worth sharing, and cores with no tile of their own need not follow the others' loads."""
    return kernel.using(mapping={"share": False, "split": parts > 1 and parts})


@lru_cache(maxsize=4096)
def default_tiles(
    tiling: Tiling, dtype: str, m: int, n: int, k: int, flipped: bool, weights: bool = False
) -> tuple[int, int, int, int]:
    """Rows, columns and depth of a tile, and the number of stages. There are few answers, so there are few compiles."""
    if tiling.unit and m == 1:  # a whole tile of rows would be mostly padding, which is slow to move
        depth = -(-k // (tiling.unit * max(-(-k // 1024), 1))) * tiling.unit
        return 1, tiling.unit * (2 if n > 64 * tiling.unit else 1), max(depth, tiling.unit) if weights else 512, 2
    if tiling.unit:  # the largest tile of which there is one for most cores
        shapes = [(rows * tiling.unit, columns * tiling.unit) for rows, columns in ((2, 4), (2, 2), (1, 2), (1, 1))]
        bm, bn = next(((bm, bn) for bm, bn in shapes if (m // bm) * (n // bn) >= 64), shapes[-1])
        return bm, bn, fitting(k, (64, 8192 // bn)), 2
    if tiling.warps:
        return gpu_tiles.ranked(tiling, dtype, 1, m, n, k, 1)[0].tiles
    return cpu_tiles(dtype, m, n, k, flipped, weights)


def _product(a: Any, b: Any, bias: Any, residual: Any, formula: str, weights: bool) -> Any:
    dtype, (k, n) = float_type(a, b, bias, residual), b.shape[-2:]
    if a.shape[-1] != k:
        require(False, f"cannot multiply rows of {a.shape[-1]} by columns of {k}")
    flipped = not is_dense_along(b, -1) and is_dense_along(b, -2)
    b = b.swapaxes(-1, -2) if flipped else dense_rows(b)
    tiling, kernel, m = tiling_for(a), product_kernel, a.shape[-2]
    if tiling.warps and weights and flipped and m == 1 and row_products.fits(tiling, k, dtype):
        return row_products.row_kernel(contiguous(a), b, contiguous(bias), residual, formula, dtype, tiling.cores)
    if tiling.warps:
        _, tiles, parts = gpu_tiles.ranked(tiling, dtype, math.prod(a.shape[:-2]), m, n, k)[0]
        kernel = gpu_tiles.split(kernel, parts, tiling.cores)
    else:
        tiles, parts = default_tiles(tiling, dtype, m, n, k, flipped, weights), cpu_parts(math.prod(a.shape[:-1]), n, k)
        if not tiling.unit and (parts > 1 or m <= tiles[0] or (m + n) * k <= _SMALL):
            kernel = _unshared(kernel, parts)
    turned = not is_dense_along(a, -1) and is_dense_along(a, -2)
    a = a.swapaxes(-1, -2) if turned else dense_rows(a)
    return kernel(a, b, contiguous(bias), residual, formula, dtype, flipped, weights, tiles, None, turned)


def affine(x: Any, matrix: Any, bias: Any = None, formula: str = "", residual: Any = None) -> Any:
    """`formula(x @ matrix + bias) + residual`, for a matrix whose shape will be seen again."""
    *rows, k = x.shape
    m, n = math.prod(rows), matrix.shape[1]
    if bias is not None and bias.shape != (n,):
        require(False, f"the bias must have shape ({n},), not {tuple(bias.shape)}")
    if residual is not None:
        residual = contiguous(broadcast(residual, (*rows, n))).reshape(m, n)
    if len(rows) == 1:
        return _product(x, matrix, bias, residual, formula, True)
    return _product(x.reshape(m, k), matrix, bias, residual, formula, True).reshape(*rows, n)


@operation
def linear(x: Any, weight: Any, bias: Any = None, *, activation: str | None = None, residual: Any = None) -> Any:
    """`activation(x @ weight.T + bias) + residual`. Either layout of `weight` is used where it lies."""
    require(weight.ndim == 2 and x.ndim > 0, "`weight` must have two dimensions, and `x` at least one")
    if activation is not None and activation not in ACTIVATIONS:
        require(False, f"the activations are {', '.join(ACTIVATIONS)}, not {activation!r}")
    return affine(x, weight.T, bias, ACTIVATIONS[activation] if activation else "", residual)


@operation
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches."""
    require(a.ndim and b.ndim, "a scalar is no operand for matmul")
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :] if b.ndim > 1 else matmul(a[None], b)[0]
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if b.ndim == 2 and a.ndim > 2:  # the batch is just more rows
        return matmul(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    try:
        batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        require(False, f"the batches of shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast")
    a, b = (broadcast(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return _product(a, b, None, None, "", False).reshape(*batch, a.shape[1], b.shape[2])
