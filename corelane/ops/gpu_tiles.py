"""A product's tiles on a GPU, and the split of its sum, by a rough model of the time of the busiest multiprocessor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from corelane.runtime.targets.tiling import Tiling

# Fitted to an H100 and an H200; `benchmarks/gpu_ops.py rivals` checks the choices. A multiprocessor, in a nanosecond:
_MULTIPLY_ADDS, _WARP_MULTIPLY_ADDS, _RESULTS = 3500, 900, 10  # by wgmma, and by mma.sync
_SHARED, _FROM_CACHE, _FROM_DRAM, _TO_ANOTHER = 250, 100, 20, 35  # bytes
_PADDING = 27  # elements that a load makes up, beyond a tensor's edge
# Nanoseconds: the least for a step, and for one of mma.sync's depth; a partial result, and more if it is staged.
_STEP, _CHAIN, _HOP, _STAGING = 160, 1.5, 1800, 3000
_SHAPES = [*product((16, 32), (8, 16, 32, 64, 128)), *product((64, 128), (16, 48, *range(32, 257, 32)))]
_PARTS = 1, 2, 4, 8
_SLOT_BYTES = 32 << 10  # smaller tiles go deeper, up to this, so that enough bytes are in flight
_MOST_STAGES, _CONTROL_BYTES = 8, 2048


class Choice(NamedTuple):
    nanoseconds: float
    tiles: tuple[int, int, int, int]  # rows, columns, depth and stages
    parts: int


@lru_cache(maxsize=4096)
def ranked(tiling: Tiling, dtype: str, batch: int, m: int, n: int, k: int, most_parts: int = 8) -> list[Choice]:
    """Those that fit shared memory, the quickest first."""
    if dtype not in ("float16", "bfloat16"):  # multiply-adds: a larger tile reads shared memory less for each
        is_large = dtype == "float32" and batch * (m // 128) * (n // 128) >= tiling.cores
        depth = next((bk for bk in (64, 32) if tiling.shared_bytes > 4 * 128 * (128 + 4 * bk)), 0)
        return [Choice(0, (128, 128, depth, 2) if is_large and depth else (64, 64, 16, 3), 1)]
    return sorted(_choices(tiling, batch, m, n, k, most_parts)) or [Choice(0, (64, 32, 32, 2), 1)]


def _choices(tiling: Tiling, batch: int, m: int, n: int, k: int, most_parts: int) -> Iterator[Choice]:
    reading = 2 * batch * (m * k + k * n + m * n) / (_FROM_DRAM * tiling.cores)
    for (bm, bn), parts in product(_SHAPES, _PARTS):
        bk = max(bk for bk in (64, 128, 256, 512) if bk == 64 or bk <= min(_SLOT_BYTES / 2 / (bm + bn), k / 4 / parts))
        # Shared memory holds the result, two partial results in float32, and slots of the operands.
        room = tiling.shared_bytes - _CONTROL_BYTES - bm * bn * (2 if parts == 1 else 10)
        stages = min(room // (2 * bk * (bm + bn)), _MOST_STAGES)
        if stages < (2 if parts == 1 else 4) or parts > min(most_parts, tiling.cores):
            continue
        rows = math.ceil(m / bm)
        rounds = math.ceil(batch * rows * math.ceil(n / bn) / (tiling.cores // parts))
        step = max(_for_unit_depth(bm, bn, -m % bm / (rows if rounds > 1 else 1)) * bk, _STEP)
        working = rounds * (math.ceil(k / bk / parts) * step + bm * bn / _RESULTS)
        adding = rounds * math.log2(parts) * (_HOP + 4 * bm * bn / _TO_ANOTHER) + _STAGING * (parts > 2)
        yield Choice((working**4 + reading**4) ** 0.25 + adding, (bm, bn, bk, stages), parts)


def _for_unit_depth(bm: int, bn: int, padding: float) -> float:
    """The time of the busiest of the loads, the tensor cores and shared memory; loads always count a little."""
    loading = 2 * (bm + bn) / _FROM_CACHE + padding / _PADDING
    if bm < 64:
        return max(loading, bm * bn / _WARP_MULTIPLY_ADDS, _CHAIN)
    return 0.8 * max(loading, bm * bn / _MULTIPLY_ADDS, 2 * (bm // 64 * (64 + bn) + bm + bn) / _SHARED) + 0.2 * loading


@lru_cache(maxsize=32)
def split(kernel: Any, parts: int, cores: int) -> Any:
    """A block's parts make a row of the grid, so that few multiprocessors are left over."""
    return kernel if parts == 1 else kernel.using(mapping={"split": parts, "grid": (cores // parts, parts)})
