"""Ring attention: each rank keeps its queries, and the keys and values go round."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, var-annotated, operator"

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

import corelane.tile as T
from corelane.distributed.ranks import RankRing, agree, chunks, distributed, local_part
from corelane.ops.flash_attention import attention_kernel, default_tiles
from corelane.ops.operands import float_type, require, sum_type, tiling_for

_ROWS = 32


@T.jit
def merge_kernel(
    total: Any, level: Any, part: Any, part_level: Any, dtype: str, part_type: str, result_type: str
) -> Any:
    """Attention over two sets of keys, from that over each. `level` is updated in place."""
    batch, length = T.dynamic("batch, length")
    heads, dim = T.const("heads, dim")
    wide = sum_type(part_type)
    total: T.Tensor((batch, length, heads, dim), dtype)
    level: T.Tensor((batch, heads, length), wide)
    part: T.Tensor((batch, length, heads, dim), part_type)
    part_level: T.Tensor((batch, heads, length), wide)
    out = T.empty((batch, length, heads, dim), result_type)

    with T.Kernel(T.ceildiv(length, _ROWS), heads, batch) as (block, head, item):
        old, new = T.alloc_fragment(_ROWS, wide), T.alloc_fragment(_ROWS, wide)
        T.copy(level[item, head, block * _ROWS], old)
        T.copy(part_level[item, head, block * _ROWS], new)
        for i in T.Parallel(_ROWS):
            both = T.max(old[i], new[i]) + T.log2(1 + T.exp2(-T.abs(old[i] - new[i])))
            old[i], new[i] = T.exp2(old[i] - both), T.exp2(new[i] - both)
            level[item, head, block * _ROWS + i] = both
        for i, j in T.Parallel(_ROWS, dim):
            at = item, block * _ROWS + i, head, j
            out[at] = total[at] * old[i] + part[at] * new[i]
    return out


def _check_shapes(q: DTensor, k: DTensor, v: DTensor, causal: bool) -> None:
    got = f"got {', '.join(str(tuple(x.shape)) for x in (q, k, v))}"
    require(q.ndim == k.ndim == v.ndim == 4, f"expected (batch, heads, positions, features); {got}")
    require(0 not in v.shape and q.shape[3], f"there must be keys and values to attend to; {got}")
    require(k.shape[:3] == v.shape[:3], f"k and v may differ only in their features; {got}")
    require((q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]), f"q and k need equal batches and features; {got}")
    require(q.shape[1] % k.shape[1] == 0, f"k's heads must divide q's; {got}")
    require(not causal or q.shape[2] == k.shape[2], f"causal attention needs as many queries as keys; {got}")


def ring_attention(q: DTensor, k: DTensor, v: DTensor, *, causal: bool = False, scale: float | None = None) -> DTensor:
    """Attention over (batch, heads, positions, features), split by positions. `k` and `v` may have fewer heads."""
    scale = None if scale is None else float(scale)
    mesh, dtype = agree("ring_attention", (q, k, v), causal=bool(causal), scale=scale), float_type(q, k, v)
    _check_shapes(q, k, v, causal)
    (batch, heads, length, dim), past, v_dim = q.shape, k.shape[2], v.shape[3]
    ring = RankRing(mesh)
    queries, *own = (local_part(x, [Shard(2)]) for x in (q, k, v))
    mine = chunks(length, ring.size)[ring.rank]
    factor = dim**-0.5 if scale is None else scale
    needed = [part for part in chunks(past, ring.size) if part and not (causal and part.start > mine.start)]
    tiles = default_tiles(tiling_for(queries), dtype, len(mine), dim)
    total, level = queries.new_empty(batch, len(mine), heads, v_dim), None
    for positions, (keys, values) in ring.circulate(own, 2, past):
        if not mine or positions not in needed:
            continue
        needed.remove(positions)
        part_level = queries.new_empty(queries.shape[:3], dtype=getattr(torch, sum_type(dtype)))
        diagonal = bool(causal) and positions == mine
        part = attention_kernel(queries, keys, values, None, dtype, dtype, diagonal, factor, *tiles, part_level)
        if level is None:
            total, level = part, part_level
        else:  # the running result stays wide until its last merge
            result_type = sum_type(dtype) if needed else dtype
            total = merge_kernel(total, level, part, part_level, float_type(total), dtype, result_type)
    return distributed(total.swapaxes(1, 2), mesh, [Shard(2)], (batch, heads, length, v_dim))
