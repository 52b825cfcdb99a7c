"""A product's tiles on a CPU, from its caches and instructions and from how many CPUs there are.

Only their depth and the split of the sum shape the result's bits, and those do not depend on the number of CPUs.
"""

from __future__ import annotations

from itertools import product

from corelane.ops.operands import fitting

_HEIGHTS, _WIDTHS = (24, 64, 128, 256), (16, 32, 64, 128, 256)
_TILE_HEIGHTS = 32, 64, 128, 256  # of whole AMX registers
_PACKING = 8  # an element of an operand costs as much as so many multiply-adds
_MOST_PARTS, _LEAST_PART = 8, 4096  # of a split sum, and the depth of one


def _evenly(size: int, most: int, is_static: bool) -> int:
    """An edge that leaves little overhang. If the size is not compiled in, the answers are few."""
    if not is_static:
        return fitting(size, tuple(edge for edge in (16, 64, 128, 256, 768, 1024, 2048, 4096) if edge <= most))
    pieces = max(-(-size // most), 1)
    return max(-(-size // (32 * pieces)) * 32, 32) if size > 16 else 16


def cpu_parts(m: int, n: int, k: int) -> int:
    """Into how many parts to split the sum, where the result alone has too few good tiles."""
    tiles = -(-m // 64) * -(-n // (64 if m > 4 else 32))
    parts = min(_MOST_PARTS // max(tiles, 1), k // _LEAST_PART)
    return 1 << max(parts.bit_length() - 1, 0)


def cpu_tiles(dtype: str, m: int, n: int, k: int, flipped: bool, is_static: bool) -> tuple[int, int, int, int]:
    """Rows, columns, depth and stages. `n` and `k` are compiled in if `is_static`."""
    from corelane.codegen.host.cpu import cpu_count, find_cpu

    cpu, cpus = find_cpu(), max(cpu_count() // cpu_parts(m, n, k), 1)
    if (bm := fitting(m, (1, 4, 24))) <= 4 and min(n, k) >= 256:  # all the time goes into reading b, along its rows
        if flipped:
            return bm, 32, _evenly(k, 4096, is_static), 2
        return bm, fitting(n // min(cpus, 8), (128, 256, 384, 512, 1152, 1536)), 8, 2
    on_tiles = dtype == "bfloat16" and "amx" in cpu.dots
    heights = (bm,) if m <= 4 else (16,) if m <= 16 else _TILE_HEIGHTS if on_tiles else _HEIGHTS
    sum_bytes, packing = 8 if dtype == "float64" else 4, _PACKING * (8 if on_tiles else 1)

    def cost(shape: tuple[int, int]) -> float:
        """The time of the busiest CPU, which may have started a third of a tile late."""
        count = -(-m // shape[0]) * -(-n // shape[1])
        return (-(-count // cpus) + (cpus > 1) / 3) * (shape[0] * shape[1] + packing * sum(shape))

    most = max(cpu.caches.second // 4 // sum_bytes, 64 * 64)
    bm, bn = min((shape for shape in product(heights, _WIDTHS) if shape[0] * shape[1] <= most), key=cost)
    return bm, bn, _evenly(k, 512 if on_tiles else 256, is_static), 2
