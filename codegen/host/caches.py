"""The sizes of a CPU's own caches, as the system reports them."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

_LINUX = Path("/sys/devices/system/cpu/cpu0/cache")


class Caches(NamedTuple):
    """Bytes of data that one CPU can count on. The defaults stand in where the system does not say."""

    first: int = 32 << 10
    second: int = 512 << 10
    last: int = 32 << 20  # the third level, whoever shares it


@cache
def find_caches() -> Caches:
    found = _on_macos() if sys.platform == "darwin" else on_linux(_LINUX)
    return Caches(*(found.get(level) or default for level, default in enumerate(Caches(), 1)))


def on_linux(folder: Path) -> dict[int, int]:
    """By level. A second level is divided among the CPUs that share it, such as a core's two hardware threads."""
    found = {}
    for entry in folder.glob("index*"):
        with contextlib.suppress(OSError, ValueError, KeyError, ZeroDivisionError):
            kind, level, size, sharers = (
                (entry / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_map")
            )
            share = int(sharers.replace(",", ""), 16).bit_count() if level == "2" else 1
            if kind != "Instruction":
                found[int(level)] = (int(size[:-1]) << {"K": 10, "M": 20}[size[-1:]]) // share
    return found


def _on_macos() -> dict[int, int]:
    """Those of the fastest kind of core."""

    def number(name: str) -> int:
        value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return value.value

    first, second, sharers = (number(f"hw.perflevel0.{each}") for each in ("l1dcachesize", "l2cachesize", "cpusperl2"))
    return {1: first, 2: second // max(sharers, 1)}
