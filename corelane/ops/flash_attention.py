"""Attention with a running softmax, so that the scores never leave the core."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, untyped-decorator"

from __future__ import annotations

import math
from functools import cache
from typing import Any

import corelane.tile as T
from corelane.ops.operands import broadcast, dense_rows, fitting, float_type, operation, require, sum_type, tiling_for
from corelane.ops.traced import Traced
from corelane.runtime.targets.tiling import Tiling

_LEAST_KEYS, _MOST_PARTS = 768, 32  # fewer keys take less time than merging parts would


@T.jit
def attention_kernel(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    mask_type: str,
    dtype: str,
    causal: bool,
    scale: float,
    bm: int,
    bn: int,
    levels: Any = None,
    heads_first: bool = False,
    parts: int = 1,
) -> Any:
    """`levels` gets the base-2 logarithm of each row's sum of weights, by which partial results can be merged.

    With several `parts`, blocks take the tiles of keys in turn, and a second launch merges their results.
    """
    batch, length, past = T.dynamic("batch, length, past")
    heads, kv_heads, dim, v_dim = T.const("heads, kv_heads, dim, v_dim")
    q: T.StridedTensor((batch, heads, length, dim), (*T.dynamic("q0, q1, q2"), 1), dtype)
    k: T.StridedTensor((batch, kv_heads, past, dim), (*T.dynamic("k0, k1, k2"), 1), dtype)
    v: T.StridedTensor((batch, kv_heads, past, v_dim), (*T.dynamic("v0, v1, v2"), 1), dtype)
    mask: T.StridedTensor((batch, heads, length, past), (*T.dynamic("m0, m1, m2"), 1), mask_type)
    levels: T.Tensor((batch, heads, length), sum_type(dtype))
    out = T.empty((batch, heads, length, v_dim) if heads_first else (batch, length, heads, v_dim), dtype)
    wide, group = sum_type(dtype), heads // kv_heads
    folded = mask is None and scale > 0  # the scale can wait until the exponent
    rate = T.cast((scale if folded else 1) * math.log2(math.e), wide)

    if parts > 1:
        shares = T.alloc_global((batch, heads, length, parts, v_dim), wide)
        share_levels = T.alloc_global((batch, heads, length, parts), wide)

    with T.Kernel(T.ceildiv(length, bm) * parts, heads, batch) as (number, head, item):
        block, part = (number // parts, number % parts) if parts > 1 else (number, 0)
        queries = T.alloc_shared((bm, dim), dtype)
        keys, values = T.alloc_shared((bn, dim), dtype), T.alloc_shared((bn, v_dim), dtype)
        scores, weights = T.alloc_fragment((bm, bn), wide), T.alloc_fragment((bm, bn), dtype)
        acc = T.alloc_fragment((bm, v_dim), wide)
        peak, fade, total = T.alloc_fragment(bm, wide), T.alloc_fragment(bm, wide), T.alloc_fragment(bm, wide)

        T.copy(q[item, head, block * bm, 0], queries)
        T.clear(acc)
        T.clear(total)
        T.fill(peak, T.min_value(wide))  # finite, so that a row whose keys are all hidden gives zeros
        seen = block * bm + past - length + 1 if causal else past  # how many keys the block's first query sees
        for turn in T.Pipelined(T.ceildiv(T.ceildiv(T.min(seen + bm - 1, past), bn) - part, parts), num_stages=2):
            step = turn * parts + part
            T.copy(k[item, head // group, step * bn, 0], keys)
            T.copy(v[item, head // group, step * bn, 0], values)
            T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
            if not folded:
                for i, j in T.Parallel(bm, bn):
                    given = 0 if mask is None else mask[item, head, block * bm + i, step * bn + j]
                    shift = T.if_then_else(given, 0, -T.infinity(wide)) if mask_type == "bool" else given
                    scores[i, j] = scores[i, j] * T.cast(scale, wide) + shift
            if (step + 1) * bn > seen:
                for i, j in T.Parallel(bm, bn):
                    visible = step * bn + j < (seen + i if causal else seen)
                    scores[i, j] = T.if_then_else(visible, scores[i, j], -T.infinity(wide))
            T.copy(peak, fade)
            T.reduce_max(scores, peak, clear=False)
            for i in T.Parallel(bm):
                fade[i] = T.exp2((fade[i] - peak[i]) * rate)
                total[i] *= fade[i]
            for i, j in T.Parallel(bm, bn):
                scores[i, j] = T.exp2((scores[i, j] - peak[i]) * rate)
            T.reduce_sum(scores, total, clear=False)
            for i, j in T.Parallel(bm, v_dim):
                acc[i, j] *= fade[i]
            T.copy(scores, weights)
            T.gemm(weights, values, acc)
        for i, j in T.Parallel(bm, v_dim):
            acc[i, j] *= T.if_then_else(total[i] == 0, 0, 1 / total[i])
        rows = slice(block * bm, (block + 1) * bm)
        if parts > 1:
            T.copy(acc, shares[item, head, rows, part, :])
            for i in T.Parallel(bm):
                share_levels[item, head, block * bm + i, part] = peak[i] * rate + T.log2(total[i])
        else:
            T.copy(acc, out[item, head, block * bm, 0] if heads_first else out[item, rows, head, :])
        if levels is not None:
            for i in T.Parallel(bm):
                levels[item, head, block * bm + i] = peak[i] * rate + T.log2(total[i])
    if parts > 1:
        _merge(shares, share_levels, out, dtype, heads_first)
    return out


@T.jit
def _merge(shares: Any, levels: Any, out: Any, dtype: str, heads_first: bool) -> None:
    """The mean of each row's partial results, weighted by their sums of weights."""
    (batch, length), (heads, parts, dim) = T.dynamic("batch, length"), T.const("heads, parts, dim")
    wide = sum_type(dtype)
    shares: T.Tensor((batch, heads, length, parts, dim), wide)
    levels: T.Tensor((batch, heads, length, parts), wide)
    out: T.Tensor((batch, heads, length, dim) if heads_first else (batch, length, heads, dim), dtype)

    with T.Kernel(length, heads, batch) as (row, head, item):
        tile, level = T.alloc_shared((parts, dim), wide), T.alloc_shared(parts, wide)
        weights, terms = T.alloc_fragment(parts, wide), T.alloc_fragment((parts, dim), wide)
        peak, total, result = T.alloc_fragment(1, wide), T.alloc_fragment(1, wide), T.alloc_fragment(dim, wide)
        T.copy(levels[item, head, row, 0], level)
        T.copy(shares[item, head, row, 0, 0], tile)
        T.fill(peak, T.min_value(wide))
        T.reduce_max(level, peak, clear=False)
        for part in T.Parallel(parts):
            weights[part] = T.exp2(level[part] - peak[0])
        T.reduce_sum(weights, total)
        for part, j in T.Parallel(parts, dim):
            terms[part, j] = tile[part, j] * T.exp2(level[part] - peak[0])
        T.reduce_sum(terms, result, dim=0)
        for j in T.Parallel(dim):
            result[j] *= T.if_then_else(total[0] == 0, 0, 1 / total[0])
        T.copy(result, out[item, head, row, 0] if heads_first else out[item, row, head, 0])


@cache
def _for_few_rows(cores: int) -> Any:
    """The mapper takes dynamic sizes to be large, and would start many idle cores for the merge."""
    return attention_kernel.using(mapping={"grid": (1, cores), "split": False})


def default_tiles(tiling: Tiling, dtype: str, length: int, dim: int) -> tuple[int, int]:
    if tiling.unit:
        wide = max(min(16384 // dim, 256) // tiling.unit, 1) * tiling.unit  # each step costs one row a lot
        return (1, wide) if length == 1 else (tiling.unit, 2 * tiling.unit)
    if tiling.warps:
        itemsize, bm = {"float16": 2, "bfloat16": 2, "float32": 4}.get(dtype, 8), fitting(length, (16, 64, 128))
        tiles = [(bm, 128)] * (dim <= 128) + [(bm, 64), (64, 64), (64, 32), (64, 16)] if itemsize == 2 else [(32, 32)]
        # Shared memory holds two stages of keys and values, the weights, and the queries or else the result.
        fit = ((m, n) for m, n in tiles if ((m + 4 * n) * dim + m * n * (m < 128)) * itemsize < tiling.shared_bytes)
        return next(fit, (64 if itemsize == 2 else 16, 16))
    return fitting(length, (1, 4, 24, 64, 128)), 64 if length < 1024 else 128


@operation
def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, mask: Any = None) -> Any:
    """Attention over (batch, heads, positions, features). `k` and `v` may have fewer heads, and more positions.

    With `causal`, the queries are the last positions, so decoding against a cache is just a short `q`. A bool `mask`
    says which keys a query may see, and any other is added to the scores.
    """
    dtype = float_type(q, k, v)
    if not (
        q.ndim == k.ndim == v.ndim == 4 and k.shape[1] and q.shape[1] % k.shape[1] == 0 and q.shape[3] * v.shape[3]
    ):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        require(False, f"expected (batch, heads, positions, features), with k's heads dividing q's; got {shapes}")
    mask_type = dtype
    if mask is not None:
        mask = dense_rows(broadcast(mask, (*mask.shape[:-1], k.shape[2])))
        mask, mask_type = broadcast(mask, (*q.shape[:3], k.shape[2])), str(mask.dtype).removeprefix("torch.")
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    (batch, heads, length, dim), groups, tiling = q.shape, k.shape[1], tiling_for(q)
    # As the rows of one tile, a group's heads read its keys once. On a mesh they share them by multicast.
    if packed := length == 1 and heads > groups and not tiling.unit:
        rows, causal = (batch, groups, heads // groups), False
        q, mask = q.reshape(*rows, dim), mask if mask is None else mask.reshape(*rows, k.shape[2])
    tiles = default_tiles(tiling, dtype, q.shape[2], dim)
    q, k, v = map(dense_rows, (q, k, v))
    kernel, parts = attention_kernel, 1
    if tiling.warps and length <= tiles[0] and k.shape[2] >= _LEAST_KEYS:  # a block for each head may be too few
        parts = min(max(tiling.cores // max(batch * q.shape[1], 1), 1), _MOST_PARTS)
        if parts > 1 and tiles[0] == 16 and type(q) is not Traced:
            kernel = _for_few_rows(tiling.cores)
    out = kernel(q, k, v, mask, mask_type, dtype, causal, scale, *tiles, None, packed, parts)
    return out.reshape(batch, heads, 1, v.shape[3]) if packed else out.swapaxes(1, 2)  # as the next layer wants it
