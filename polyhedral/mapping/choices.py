"""The choices about a derived program that a user may make in the compiler's place."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from corelane.dataflow.errors import ArgumentError


@dataclass(frozen=True)
class Mapping:
    """How blocks go onto cores. The compiler chooses whatever is None. Axes are positions in the grid of blocks."""

    rows: tuple[int, ...] | None = None  # distributed over the rows of cores, the last fastest
    columns: tuple[int, ...] | None = None  # the same axes in both go over all the cores, as one line
    grid: tuple[int, int] | None = None  # the cores to use
    order: Literal["rows", "columns"] | None = None  # whose rounds are the outer loop
    blocked: bool | None = None  # a core takes neighbouring blocks, not every n-th one
    share: bool | None = None  # False: every core reads its own tiles
    resident: bool | None = None  # False: no tile is kept for reuse; True: panels are, even where caches would do
    split: bool | int | None = None  # whether a block's reduction is spread over cores, or over how many
    forward: bool | None = None  # a shared tile is passed from core to core, and not multicast
    exchange: bool | None = None  # neighbours pass each other halos, and tiles that they have just used
    candidate: int | None = None  # a place in the ranking of what the other fields leave open; 1 is the best
    fuse: bool | Literal["time", "space"] | None = None  # launches become one, and share the cores in that way

    def __post_init__(self) -> None:
        for name in ("rows", "columns", "grid"):
            value = getattr(self, name)
            numbers = tuple(value) if isinstance(value, tuple | list) else (value,)
            if value is None:
                continue
            if not all(type(number) is int for number in numbers):
                raise ArgumentError(f"a mapping's `{name}` holds integers, not {value!r}")
            object.__setattr__(self, name, numbers)
        if self.grid is not None and (len(self.grid) != 2 or min(self.grid) < 1):
            raise ArgumentError(f"a mapping's `grid` is two positive integers, not {self.grid}")
        if self.order not in (None, "rows", "columns"):
            raise ArgumentError(f'a mapping\'s `order` is "rows" or "columns", not {self.order!r}')
        for name in ("blocked", "share", "resident", "forward", "exchange"):
            if not isinstance(getattr(self, name), bool | None):
                raise ArgumentError(f"a mapping's `{name}` is True or False, not {getattr(self, name)!r}")
        if not isinstance(self.fuse, bool | None) and self.fuse not in ("time", "space"):
            raise ArgumentError(f'a mapping\'s `fuse` is True or False, "time" or "space", not {self.fuse!r}')
        if not isinstance(self.split, bool | None) and (type(self.split) is not int or self.split < 1):
            raise ArgumentError(f"a mapping's `split` is True, False or a number of parts, not {self.split!r}")
        if self.candidate is not None and (type(self.candidate) is not int or self.candidate < 1):
            raise ArgumentError(f"a mapping's `candidate` counts from 1, and cannot be {self.candidate!r}")
        named = (self.rows or ()) + (() if self.rows == self.columns else self.columns or ())
        if len(set(named)) < len(named):
            raise ArgumentError(
                f"a mapping names an axis twice: rows={self.rows}, columns={self.columns}",
                hint="Give each axis one place, or give both the same axes to use all cores as one line.",
            )

    def over(self, other: abc.Mapping[str, Any] | None) -> Mapping:
        """With another's choices where it makes none, except that of fusion, which concerns the whole program."""
        left = {name: value for name, value in (other or {}).items() if getattr(self, name, None) is None}
        return replace(as_mapping(vars(self) | left), fuse=self.fuse) if left else self


def as_mapping(value: Mapping | abc.Mapping[str, Any] | None) -> Mapping:
    if value is None or isinstance(value, Mapping):
        return value or Mapping()
    known = [field.name for field in fields(Mapping)]
    if not isinstance(value, abc.Mapping):
        raise ArgumentError(f"`mapping` is a dict such as {{'grid': (4, 4)}}, not {value!r}")
    if unknown := [key for key in value if key not in known]:
        raise ArgumentError(f"a mapping has no field {unknown[0]!r}", hint=f"The fields are {', '.join(known)}.")
    return Mapping(**value)
