"""Reads the values of a hardware file. Each reader raises ValueError with what the value must be."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BYTES = {
    "b": 1,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": 1 << 30,
    "tib": 1 << 40,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
}
_QUANTITY = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?(?:[eE][+-]?\d+)?)\s*+([A-Za-z/ ]*)")
_SMALLEST, _LARGEST = 1e-100, 1e21  # so that no time that is computed from them overflows


class Rate(NamedTuple):
    amount: float
    per_second: bool  # else per cycle


def _prefixed(*names: str) -> dict[str, float]:
    return {prefix + name: scale for prefix, scale in _DECIMAL.items() for name in names}


def _quantity(value: object, units: Mapping[str, float], wanted: str) -> tuple[float, str]:
    found = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if found and re.match(r"[KMGT]i?b", found[2]):
        raise ValueError(f"in bytes, with a capital B: {wanted}")
    unit = found[2].lower().replace(" ", "") if found else ""
    if not found or unit not in units or not float(found[1]):
        raise ValueError(wanted)
    if not _SMALLEST < float(found[1]) * units[unit] < _LARGEST:
        raise ValueError(f"of a size that a machine could have: {wanted}")
    return float(found[1]) * units[unit], unit


def size(value: object) -> int:
    wanted = 'a positive number of bytes, or a size such as "228 KiB", "1.5 MiB" or "12 GB"'
    amount, _ = _quantity(f"{value} B" if type(value) is int else value, _BYTES, wanted)
    if amount < 1:
        raise ValueError(wanted)
    return round(amount)


def frequency(value: object) -> float:
    return _quantity(value, _prefixed("hz"), 'a positive frequency such as "1.35 GHz"')[0]


def _rate(units: Mapping[str, float], wanted: str) -> Callable[[object], Rate]:
    def read(value: object) -> Rate:
        amount, unit = _quantity(value, units, wanted)
        return Rate(amount, not unit.endswith("/cycle"))

    return read


_TIMES = "/s", "/cycle"
_OPERATIONS = "flop/s", "flop/cycle", "flops", "op/s", "op/cycle", "ops"
bandwidth = _rate(
    {name + time: scale for name, scale in {**_prefixed("b"), **_BYTES}.items() for time in _TIMES},
    'a positive rate such as "288 GB/s" or "32 B/cycle"',
)
operations = _rate(_prefixed(*_OPERATIONS), 'a positive rate such as "989 TFLOP/s" or "1024 FLOP/cycle"')


def count(value: object) -> int:
    if type(value) is not int or not 0 < value <= 1 << 20:
        raise ValueError("a positive whole number")
    return value


def _number(accepts: Callable[[float], bool], wanted: str) -> Callable[[object], float]:
    def read(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not accepts(value) or math.isinf(value):
            raise ValueError(wanted)
        return float(value)

    return read


delay = _number(lambda value: 0 <= value < _LARGEST, "a number of cycles, zero or more")
efficiency = _number(lambda value: 0.001 <= value <= 1, "a number above 0 and at most 1")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some text in quotes")
    return value.strip()


def choice(*names: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value.strip().lower()

    return read


def _whole_numbers(value: object, least: int, length: int | None, wanted: str) -> tuple[int, ...]:
    if not isinstance(value, list) or not value or len(value) != (length or len(value)):
        raise ValueError(wanted)
    if any(type(item) is not int or item < least for item in value):
        raise ValueError(wanted)
    return tuple(value)


def extent(value: object) -> tuple[int, ...]:
    return _whole_numbers(value, 1, 2, "[rows, columns], both positive, such as [8, 8]")


def rising(value: object) -> tuple[int, ...]:
    wanted = "a list of rising whole numbers, such as [1, 2, 4]"
    numbers = _whole_numbers(value, 0, None, wanted)
    if list(numbers) != sorted(set(numbers)):
        raise ValueError(wanted)
    return numbers


def numbers(value: object) -> tuple[int, ...]:
    """It may be empty, as may the other lists of faults."""
    return () if value == [] else _whole_numbers(value, 0, None, "a list of whole numbers from 0, such as [3]")


def cores(value: object) -> tuple[tuple[int, ...], ...]:
    return () if value == [] else positions(value)


def _links(example: str, **readers: Callable[[object], object]) -> Callable[[object], tuple[tuple[object, ...], ...]]:
    wanted = f"a list of tables such as [{{ between = [[1, 2], [1, 3]]{example} }}]"

    def read(value: object) -> tuple[tuple[object, ...], ...]:
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise ValueError(wanted)
        found = []
        for item in value:
            entry = {key.strip().lower(): figure for key, figure in item.items()}
            ends = entry.get("between")
            if (
                entry.keys() != {"between", *readers}
                or len(entry) < len(item)
                or not isinstance(ends, list)
                or len(ends) != 2
            ):
                raise ValueError(wanted)
            pair = tuple(_whole_numbers(end, 0, 2, wanted) for end in ends)
            found.append((pair, *(reader(entry[key]) for key, reader in readers.items())))
        return tuple(found)

    return read


slow_links, missing_links = _links(', link = "8 B/cycle"', link=bandwidth), _links("")


def positions(value: object) -> tuple[tuple[int, ...], ...]:
    wanted = "a list of [row, column] pairs, such as [[0, 0], [5, 0]]"
    if not isinstance(value, list) or not value:
        raise ValueError(wanted)
    return tuple(_whole_numbers(item, 0, 2, wanted) for item in value)
