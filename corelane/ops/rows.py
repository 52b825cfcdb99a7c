"""Softmax and the norms. A row that fits a tile is read once; a longer one is gone through in pieces, once a pass."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

import math
from typing import Any

import corelane.tile as T
from corelane.ops.operands import contiguous, dense_rows, float_type, operation, require, sum_type, tiling_for


def _tile(x: Any, width: int) -> tuple[int, int]:
    tiling = tiling_for(x)
    width = max(min(width, tiling.longest_row), 1)
    if (tiling.unit or tiling.warps) and math.prod(x.shape[:-1]) == 1:
        return 1, width
    if tiling.warps:  # a power of two, so that warps can take whole rows
        return min(1 << max(4096 // width, 1).bit_length() - 1, 64), width
    return tiling.unit or min(max(1024 // width, 1), 64), width


def _as_rows(x: Any) -> Any:
    require(x.ndim > 0, "a scalar has no rows")
    return dense_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


@T.jit
def softmax_kernel(x: Any, dtype: str, rows: int, width: int, whole: bool) -> Any:
    m, n, pitch = T.dynamic("m, n, pitch")
    x: T.StridedTensor((m, n), (pitch, 1), dtype)
    out = T.empty((m, n), dtype)
    wide, pieces = sum_type(dtype), 1 if whole else T.ceildiv(n, width)

    with T.Kernel(T.ceildiv(m, rows)) as block:
        T.annotate_safe_value({x: -math.inf})
        tile, work = T.alloc_shared((rows, width), dtype), T.alloc_fragment((rows, width), wide)
        peak, total = T.alloc_fragment((rows,), wide), T.alloc_fragment((rows,), wide)

        def load(piece: Any) -> None:
            T.copy(x[block * rows, piece * width], tile)

        def weigh() -> None:
            for i, j in T.Parallel(rows, width):
                work[i, j] = T.exp(tile[i, j] - peak[i])

        T.fill(peak, -math.inf)
        T.clear(total)
        if whole:
            load(0)
        for piece in T.serial(pieces):
            if not whole:
                load(piece)
            T.reduce_max(tile, peak, clear=False)
        for piece in T.serial(pieces):
            if not whole:
                load(piece)
            weigh()
            T.reduce_sum(work, total, clear=False)
        for piece in T.serial(pieces):
            if not whole:
                load(piece)
                weigh()
            for i, j in T.Parallel(rows, width):
                work[i, j] = work[i, j] * (1 / total[i])
            T.copy(work, out[block * rows, piece * width])
    return out


@operation
def softmax(x: Any, dim: int = -1) -> Any:
    """The length is rounded up to a power of two when the kernel is chosen, so a growing one rarely compiles again."""
    require(-x.ndim <= dim < x.ndim, f"a tensor of shape {tuple(x.shape)} has no dimension {dim}")
    if dim % x.ndim != x.ndim - 1:
        return contiguous(softmax(x.swapaxes(dim, -1)).swapaxes(dim, -1))
    rows, width = _tile(x, max(64, 1 << (x.shape[-1] - 1).bit_length()))
    return softmax_kernel(_as_rows(x), float_type(x), rows, width, x.shape[-1] <= width).reshape(*x.shape)


@T.jit
def norm_kernel(
    x: Any, weight: Any, bias: Any, dtype: str, centred: bool, eps: float, rows: int, width: int, branches: bool
) -> Any:
    (m, pitch), n = T.dynamic("m, pitch"), T.const("n")
    x: T.StridedTensor((m, n), (pitch, 1), dtype)
    weight: T.Tensor((n,), dtype)
    bias: T.Tensor((n,), dtype)
    out = T.empty((m, n), dtype)
    wide, pieces = sum_type(dtype), T.ceildiv(n, width)

    with T.Kernel(T.ceildiv(m, rows)) as block:
        tile, work = T.alloc_shared((rows, width), dtype), T.alloc_fragment((rows, width), wide)
        total, mean, squares = (T.alloc_fragment((rows,), wide) for _ in range(3))

        def load(piece: Any, first: bool = False) -> None:
            if first == (pieces == 1):
                T.copy(x[block * rows, piece * width], tile)

        def deviation(i: Any, j: Any) -> Any:
            return T.cast(tile[i, j], wide) - (mean[i] if centred else 0)

        def inside(piece: Any, j: Any) -> Any:
            return n % width == 0 or piece * width + j < n

        T.clear(squares)
        load(0, first=True)
        if centred:
            # Shifted data: what is summed is the distance from a guess, which is exact for a constant row. The guess
            # is zero unless two elements nearly agree, so an outlier cannot spoil it, and most rows need no shift.
            T.clear(total)
            load(0)
            for i in T.Parallel(rows):
                a, b = T.cast(tile[i, 0], wide), T.cast(tile[i, min(1, width - 1)], wide)
                mean[i] = a if T.abs(a - b) < T.abs(a) / 64 else 0
            for piece in T.serial(pieces):
                load(piece)
                if branches and not T.any_of(mean):
                    T.reduce_sum(tile, total, clear=False)
                else:
                    for i, j in T.Parallel(rows, width):
                        work[i, j] = deviation(i, j) if inside(piece, j) else 0
                    T.reduce_sum(work, total, clear=False)
            for i in T.Parallel(rows):
                mean[i] += total[i] / n
        for piece in T.serial(pieces):
            load(piece)
            for i, j in T.Parallel(rows, width):
                work[i, j] = deviation(i, j) * deviation(i, j) if inside(piece, j) else 0
            T.reduce_sum(work, squares, clear=False)
        for piece in T.serial(pieces):
            load(piece)
            for i, j in T.Parallel(rows, width):
                value = deviation(i, j) * T.rsqrt(squares[i] / n + T.cast(eps, wide))
                value = value if weight is None else value * weight[piece * width + j]
                work[i, j] = value if bias is None else value + bias[piece * width + j]
            T.copy(work, out[block * rows, piece * width])
    return out


def _norm(x: Any, weight: Any, bias: Any, centred: bool, eps: float) -> Any:
    if not hasattr(eps, "__float__"):
        require(False, f"`eps` must be a number, not {eps!r}")
    dtype, rows, eps = float_type(x, weight, bias), _as_rows(x), float(eps)
    tiling = tiling_for(x)
    tile = *_tile(x, x.shape[-1]), not (tiling.warps or tiling.unit)  # a branch pays only on a CPU
    return norm_kernel(rows, contiguous(weight), contiguous(bias), dtype, centred, eps, *tile).reshape(*x.shape)


@operation
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Along the last axis."""
    return _norm(x, weight, bias, True, eps)


@operation
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """Along the last axis."""
    return _norm(x, weight, None, False, eps)
