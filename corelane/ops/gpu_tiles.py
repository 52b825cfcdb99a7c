"""A product's tiles on a GPU, and the split of its sum, by a rough model of the time of the busiest multiprocessor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from corelane.runtime.targets.tiling import Tiling

# For one multiprocessor of an H100, in a nanosecond. Other cards have much the same proportions.
_MULTIPLY_ADDS, _SHARED, _FROM_DRAM, _TO_ANOTHER = 3200, 240, 28, 35  # and then bytes
_START, _STEP, _HOP, _STAGING = 500, 170, 800, 4000  # nanoseconds: a block, the least step, a partial result
_HEIGHTS, _WIDTHS, _PARTS = (16, 32, 64, 128), (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256), (1, 2, 4, 8)
_SLOT_BYTES = 32 << 10  # smaller tiles go deeper, up to this, so that enough bytes are in flight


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
    for bm, bn, parts in product(_HEIGHTS, _WIDTHS, _PARTS):
        bk = max(bk for bk in (64, 128, 256, 512) if bk == 64 or bk <= min(_SLOT_BYTES / 2 / (bm + bn), k / 4 / parts))
        # Shared memory holds the result, two partial results in float32, and slots of the operands.
        stages = min((tiling.shared_bytes - 2048 - bm * bn * (2 if parts == 1 else 10)) // (2 * bk * (bm + bn)), 8)
        if stages < (2 if parts == 1 else 4) or parts > min(most_parts, tiling.cores):
            continue
        rounds = math.ceil(batch * math.ceil(m / bm) * math.ceil(n / bn) / (tiling.cores // parts))
        step = max(_step(bm, bn, -m % bm) * bk, _STEP)
        working = rounds * (math.ceil(k / bk / parts) * step + _START + bm * bn / 40)
        adding = rounds * math.log2(parts) * (_HOP + 4 * bm * bn / _TO_ANOTHER) + _STAGING * (parts > 2)
        yield Choice((working**4 + reading**4) ** 0.25 + adding, (bm, bn, bk, stages), parts)


def _step(bm: int, bn: int, padding: int) -> float:
    loading = (2 * (bm + bn) / 140) + padding / 20
    if bm < 64:
        return max(1.06, bm * bn / 1200, loading, (8 * bm + 4 * bn) / _SHARED)
    return max(bm * bn / _MULTIPLY_ADDS, 2 * (bm // 64 * (64 + bn) + bm + bn) / _SHARED, loading)


@lru_cache(maxsize=32)
def split(kernel: Any, parts: int, cores: int) -> Any:
    """A block's parts make a row of the grid, so that few multiprocessors are left over."""
    return kernel if parts == 1 else kernel.using(mapping={"split": parts, "grid": (cores // parts, parts)})
