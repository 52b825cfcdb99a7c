"""The two matmuls of tensor parallelism. Each multiplies one block while another is on its way."""
# A tile program declares its tensors with calls in annotations, which mypy takes for malformed types.
# mypy: disable-error-code="valid-type, no-redef, var-annotated"

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import corelane.tile as T
from corelane.distributed.ranks import RankRing, agree, chunks, distributed, empty, local_part
from corelane.ops.operands import float_type, require, tiling_for
from corelane.ops.products import default_tiles, product_kernel

_RUN = 8192  # elements that one block of the addition takes


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    (m, k), n, dtype = a.shape, b.shape[1], float_type(a)
    out = empty(a, m, n) if out is None else out
    tiles = default_tiles(tiling_for(a), dtype, m, n, k, flipped=False)
    product_kernel(a[None], b[None], None, None, "", dtype, flipped=False, weights=False, tiles=tiles, into=out[None])
    return out


@T.jit
def add_kernel(total: Any, part: Any, dtype: str) -> None:
    n = T.dynamic("n")
    total: T.Tensor((n,), dtype)
    part: T.Tensor((n,), dtype)
    with T.Kernel(T.ceildiv(n, _RUN)) as block:
        for i in T.Parallel(_RUN):
            total[block * _RUN + i] += part[block * _RUN + i]


def _checked(name: str, a: DTensor, b: DTensor) -> DeviceMesh:
    mesh = agree(name, (a, b))
    float_type(a, b)
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    return mesh


def all_gather_matmul(a: DTensor, b: DTensor) -> DTensor:
    """`a @ b`, with `a` split by rows, and `b` and the result by columns. The rows of `a` go round the ranks."""
    mesh = _checked("all_gather_matmul", a, b)
    ring, left, right = RankRing(mesh), local_part(a, [Shard(0)]), local_part(b, [Shard(1)])
    out = empty(left, a.shape[0], right.shape[1])
    for rows, (block,) in ring.circulate([left], 0, a.shape[0]):
        _multiply(block, right, out[rows.start : rows.stop])
    return distributed(out, mesh, [Shard(1)], (a.shape[0], b.shape[1]))


def matmul_reduce_scatter(a: DTensor, b: DTensor) -> DTensor:
    """`a @ b`, with both split along the axis that is summed over, and the result by rows.

    The sum for each rank's rows starts at the next rank, and grows on its way round.
    """
    mesh = _checked("matmul_reduce_scatter", a, b)
    ring, left, right = RankRing(mesh), local_part(a, [Shard(1)]), local_part(b, [Shard(0)])
    parts = [left[rows.start : rows.stop] for rows in chunks(a.shape[0], ring.size)]
    total = _multiply(parts[ring.rank - 1], right)
    for step in range(2, ring.size + 1):
        block = parts[ring.rank - step]
        arrival = empty(left, len(block), right.shape[1])
        with ring.passing([total], [arrival]):
            product = _multiply(block, right)
        add_kernel(product.view(-1), arrival.view(-1), float_type(product))
        total = product
    return distributed(total, mesh, [Shard(0)], (a.shape[0], b.shape[1]))
