"""Words for quantities, in the unit that suits their size."""

from __future__ import annotations

from collections.abc import Mapping


def scaled(value: float, units: Mapping[str, float], digits: int = 3) -> str:
    """The value in the first of the units that it reaches, or else the last."""
    unit = next((unit for unit, scale in units.items() if value >= scale), list(units)[-1])
    number = value / units[unit]
    return f"{number:,.0f} {unit}" if number >= 10 ** (digits - 1) else f"{number:.{digits}g} {unit}"


def size_text(nbytes: float) -> str:
    """Of a memory, in binary units."""
    return scaled(nbytes, {"MiB": 2**20} if nbytes >= 4 << 20 else {"KiB": 1024, "B": 1}, digits=4)


def rate_text(per_second: float) -> str:
    return scaled(per_second, {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "MFLOP/s": 1e6})


def time_text(seconds: float) -> str:
    return scaled(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def bytes_text(nbytes: float) -> str:
    """Of traffic, in decimal units."""
    return scaled(nbytes, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})
