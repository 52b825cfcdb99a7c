"""Which products with packed weights are unpacked in registers, and how their work is shared among warps."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import Format, bfloat16, float16, mxfp8_e5m2

LANE_BYTES, CHUNK_BYTES = 16, 64  # of one row of weights: what a lane unpacks at once, and what four lanes do
_MOST_ROWS = 32  # of `x`. With more, it pays to unpack the weights into shared memory, for all warps to use
_WARPS, _MOST_PARTS = 16, 8  # adding up more parts would take more registers than a thread has


def rows_a_warp(rows: int) -> int:
    """Of the weights. The more there are, the less of `x` is loaded for each."""
    return 16 if rows % 32 else 32


def parts(x: ir.Region, weights: ir.Region) -> int:
    """Of the inner dimension, so that every warp has work. 0 if the product takes the general way."""
    (rows, depth), dtype = weights.shape, weights.dtype
    assert isinstance(dtype, Format)
    holds = x.dtype is bfloat16 or (x.dtype is float16 and not dtype.is_scaled)
    chunks, rest = divmod(depth // dtype.divisors[0], CHUNK_BYTES)
    if not holds or dtype is mxfp8_e5m2 or rest or rows % 16 or x.shape[0] > _MOST_ROWS:
        return 0
    most = min(max(_WARPS * rows_a_warp(rows) // rows, 1), _MOST_PARTS)
    return max(n for n in range(1, most + 1) if chunks % n == 0)


def threads(sums: ir.Region) -> int:
    """Those that one such product keeps busy, in whole warpgroups."""
    count, _, rows = sums.shape
    warps = count * rows // rows_a_warp(rows)
    return 32 * next(n for n in (4, 8, _WARPS) if n >= min(warps, _WARPS))
