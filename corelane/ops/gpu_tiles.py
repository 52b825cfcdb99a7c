"""A product's tiles on a GPU, and the split of its sum, by a rough model of the time of the busiest multiprocessor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from corelane.runtime.targets.tiling import Tiling

# For one multiprocessor of an H100, in a nanosecond. Other cards have much the same proportions.
_MULTIPLY_ADDS, _FROM_CACHE, _FROM_DRAM, _TO_ANOTHER = 3000, 80, 23, 35  # and then bytes
_START, _HOP = 500, 1500  # nanoseconds, for a block and for a partial result
_HEIGHTS, _WIDTHS, _PARTS = (64, 128), (32, 64, 128, 192, 256), (1, 2, 4, 8, 16)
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
        fits = tiling.shared_bytes > 4 * 128 * (128 + 4 * 32)
        return [Choice(0, (128, 128, 32, 2) if is_large and fits else (64, 64, 16, 3), 1)]
    return sorted(_choices(tiling, batch, m, n, k, most_parts)) or [Choice(0, (64, 32, 32, 2), 1)]


def _choices(tiling: Tiling, batch: int, m: int, n: int, k: int, most_parts: int) -> Iterator[Choice]:
    reading = 2 * batch * (m * k + k * n + m * n) / (_FROM_DRAM * tiling.cores)
    for bm, bn, parts in product(_HEIGHTS, _WIDTHS, _PARTS):
        bk = 128 if 256 * (bm + bn) <= _SLOT_BYTES and k >= 512 * parts else 64
        # Shared memory holds the result, slots of the operands, and three partial results in float32.
        needed = 2 * bm * bn + 4 * bk * (bm + bn) if parts == 1 else 14 * bm * bn + 8 * bk * (bm + bn)
        if needed >= tiling.shared_bytes or parts > min(most_parts, tiling.cores):
            continue
        rounds = math.ceil(batch * math.ceil(m / bm) * math.ceil(n / bn) / (tiling.cores // parts))
        step = max(bm * max(bn, 32 + bn / 2) / _MULTIPLY_ADDS, 2 * (bm + bn) / _FROM_CACHE) * bk
        working = rounds * (math.ceil(k / bk / parts) * step + _START + 2 * bm * bn / _FROM_CACHE)
        adding = rounds * math.log2(parts) * (_HOP + 4 * bm * bn / _TO_ANOTHER)
        yield Choice((working**4 + reading**4) ** 0.25 + adding, (bm, bn, bk, 4), parts)


def parts_to_fill(cores: int, blocks: int, most: int) -> int:
    """Into how many parts to split each of a few blocks, so that all can still run at once."""
    return max(parts for parts in _PARTS if parts == 1 or (parts <= most and parts * blocks <= cores))


@lru_cache(maxsize=32)
def split(kernel: Any, parts: int, cores: int) -> Any:
    """A block's parts make a row of the grid, so that few multiprocessors are left over."""
    return kernel if parts == 1 else kernel.using(mapping={"split": parts, "grid": (cores // parts, parts)})
