"""Ring attention: each rank keeps its queries, and the keys and values go round."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, var-annotated, operator"

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

import corelane.tile as T
from corelane.distributed.ranks import Ring, agree, chunks, distributed, local_part
from corelane.ops.attending import attention_kernel, default_tiles
from corelane.ops.operands import float_type, require, sum_type, target_for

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


def ring_attention(q: DTensor, k: DTensor, v: DTensor, *, causal: bool = False, scale: float | None = None) -> DTensor:
    """Attention over (batch, heads, positions, features), split by positions. `k` and `v` may have fewer heads."""
    mesh, dtype = agree("ring_attention", (q, k, v, bool(causal))), float_type(q, k, v)
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    require(
        fits and 0 not in v.shape and q.shape[1] % k.shape[1] == 0 and (not causal or q.shape[2] == k.shape[2]),
        "expected (batch, heads, positions, features), with k's heads dividing q's and, if causal, equal positions; "
        f"got {', '.join(str(tuple(x.shape)) for x in (q, k, v))}",
    )
    ring, (queries, *own) = Ring(mesh), (local_part(x, [Shard(2)]) for x in (q, k, v))
    mine, factor = chunks(q.shape[2], ring.size)[ring.rank], q.shape[3] ** -0.5 if scale is None else float(scale)
    needed = [part for part in chunks(k.shape[2], ring.size) if part and not (causal and part.start > mine.start)]
    tiles = default_tiles(target_for(queries), dtype, len(mine), q.shape[3])
    total, level = queries.new_empty(q.shape[0], len(mine), q.shape[1], v.shape[3]), None
    for positions, (keys, values) in ring.circulate(own, 2, k.shape[2]):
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
    return distributed(total.swapaxes(1, 2).contiguous(), mesh, [Shard(2)], (*q.shape[:3], v.shape[3]))
