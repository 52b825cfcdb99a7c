"""The two matmuls of tensor parallelism. Each multiplies one block while another is on its way."""

from __future__ import annotations

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import corelane.tile as T
from corelane.distributed.ranks import Ring, agree, chunks, distributed, local_part
from corelane.ops import matmul
from corelane.ops.operands import float_type, require

_RUN = 8192  # elements that one block of the addition takes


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
    ring, left, right = Ring(mesh), local_part(a, [Shard(0)]), local_part(b, [Shard(1)])
    out = left.new_empty(a.shape[0], right.shape[1])
    for rows, (block,) in ring.circulate([left], 0, a.shape[0]):
        product = matmul(block, right)
        out = product if product.shape == out.shape else out
        out[rows.start : rows.stop] = product
    return distributed(out, mesh, [Shard(1)], (a.shape[0], b.shape[1]))


def matmul_reduce_scatter(a: DTensor, b: DTensor) -> DTensor:
    """`a @ b`, with both split along the axis that is summed over, and the result by rows.

    The sum for each rank's rows starts at the next rank, and grows on its way round.
    """
    mesh = _checked("matmul_reduce_scatter", a, b)
    ring, left, right = Ring(mesh), local_part(a, [Shard(1)]), local_part(b, [Shard(0)])
    parts = [left[rows.start : rows.stop] for rows in chunks(a.shape[0], ring.size)]
    total = matmul(parts[ring.rank - 1], right)
    for step in range(2, ring.size + 1):
        block = parts[ring.rank - step]
        arrival = left.new_empty(len(block), right.shape[1])
        with ring.passing([total], [arrival]):
            product = matmul(block, right)
        add_kernel(product.view(-1), arrival.view(-1), float_type(product))
        total = product
    return distributed(total, mesh, [Shard(0)], (a.shape[0], b.shape[1]))
