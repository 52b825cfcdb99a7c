"""The accesses to one memory that a later access could still race with."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import le, lt, rshift
from typing import Any

import numpy as np

from corelane.dataflow.checker.findings import Findings, race
from corelane.dataflow.checker.ordering import Ordering, Sketch
from corelane.dataflow.errors import RaceError
from corelane.dataflow.stepping.events import Access, Event, Mode, Point

_CONFLICTS: dict[Mode, tuple[Mode, ...]] = {
    "read": ("write", "atomic"),
    "write": ("read", "write", "atomic"),
    "atomic": ("read", "write"),
}
_VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_FEW = 8  # touches that are quicker to scan than to index


@dataclass(slots=True, eq=False)
class Touch:
    """An access, from the event that starts it to the one that ends it. `end` is None while a transfer is in flight."""

    start: Event
    end: Event | None
    access: Access
    low: Point
    high: Point
    # Where the box is only a bound: a function that gives the sorted positions of any touch of the same memory.
    positions: Callable[[Touch], Any] | None = None

    def overlaps(self, other: Touch) -> bool:
        if not (all(map(lt, self.low, other.high)) and all(map(lt, other.low, self.high))):
            return False
        positions = self.positions or other.positions
        return positions is None or bool(np.intersect1d(positions(self), positions(other), assume_unique=True).size)

    def covers(self, other: Touch) -> bool:
        inside = all(map(le, self.low, other.low)) and all(map(le, other.high, self.high))
        return inside and self.access.exact and self.positions is None

    def describe(self) -> str:
        """Such as `starts a copy that writes [0:32, 0:32]`."""
        verb, box = _VERBS[self.access.mode], self.access.box()
        cells = ", ".join(str(a) if b == a + 1 else f"{a}:{b}" for a, b in zip(*box, strict=True))
        text = f"{verb} {'cells in ' * (self.access.cells is not None)}{self.access.memory.name}[{cells}]"
        if self.start.kind in ("compute", "scalar"):
            return text
        return f"starts a {self.start.kind.replace('_', ' ')} that {text}"

    def sketch(self, sketch: Sketch) -> Hashable:
        return sketch.event(self.start), sketch.event(self.end), self.low, self.high, self.access.exact


def cell_positions(touch: Touch) -> Any:
    """The row-major positions of the cells touched, in order."""
    access = touch.access
    if access.cells is not None or not access.bounds:
        return np.zeros(1, np.int64) if access.cells is None else access.cells
    return np.ravel_multi_index(np.ix_(*map(np.arange, *access.box())), access.bounds).ravel()


def touch_of(event: Event, access: Access, over: bool) -> Touch | None:
    """None if no cell is touched. `over` says that the access ends with its event."""
    low, high = access.box()
    if not all(map(lt, low, high)):
        return None
    return Touch(event, event if over else None, access, low, high, None if access.cells is None else cell_positions)


class _Index:
    """Touches by place. Each lies in the cells that it overlaps, in a grid whose cells are about its own size."""

    __slots__ = ("grids", "latest", "touches")

    def __init__(self) -> None:
        self.touches: dict[Touch, None] = {}
        self.latest: dict[Hashable, Touch] = {}
        self.grids: dict[Point, dict[Point, dict[Touch, None]]] | None = None

    def add(self, touch: Touch) -> None:
        if touch.positions is None:
            # Whatever is ordered after this touch is ordered after its thread's last one just like it.
            key = _key(touch)
            if (last := self.latest.get(key)) is not None and last.end is not None:
                self.remove(last)
            self.latest[key] = touch
        self.touches[touch] = None
        if self.grids is not None:
            self._place(touch)
        elif len(self.touches) > _FEW:
            self.grids = {}
            for each in self.touches:
                self._place(each)

    def remove(self, touch: Touch) -> None:
        if touch in self.touches:
            del self.touches[touch]
            if self.latest.get(key := _key(touch)) is touch:
                del self.latest[key]
            if self.grids is not None:
                shifts = _shifts(touch)
                for cell in _cells(touch, shifts)[1]:
                    del self.grids[shifts][cell][touch]

    def _place(self, touch: Touch) -> None:
        assert self.grids is not None
        shifts = _shifts(touch)
        grid = self.grids.setdefault(shifts, {})
        for cell in _cells(touch, shifts)[1]:
            grid.setdefault(cell, {})[touch] = None

    def near(self, touch: Touch) -> list[Touch]:
        if self.grids is None:
            return list(self.touches)
        found: dict[Touch, None] = {}
        for shifts, grid in self.grids.items():
            count, cells = _cells(touch, shifts)
            for cell in cells if count <= len(grid) else grid:
                if cell in grid:
                    found.update(grid[cell])
        return list(found)


def _key(touch: Touch) -> Hashable:
    return touch.start.thread, touch.low, touch.high, touch.access.exact


def _shifts(touch: Touch) -> Point:
    return tuple([(b - a - 1).bit_length() for a, b in zip(touch.low, touch.high, strict=True)])


def _cells(touch: Touch, shifts: Point) -> tuple[int, Iterable[Point]]:
    first = tuple(map(rshift, touch.low, shifts))
    last = tuple([(end - 1) >> shift for end, shift in zip(touch.high, shifts, strict=True)])
    if first == last:
        return 1, (first,)
    ranges = [range(a, b + 1) for a, b in zip(first, last, strict=True)]
    return math.prod(map(len, ranges)), (cell for _ in (0,) for cell in product(*ranges))


class History:
    __slots__ = ("by_mode", "what")

    def __init__(self, what: str) -> None:
        self.what = what
        self.by_mode: dict[Mode, _Index] = {}

    def touches(self) -> list[Touch]:
        return [touch for index in self.by_mode.values() for touch in index.touches]

    def add(self, touch: Touch) -> None:
        if (index := self.by_mode.get(touch.access.mode)) is None:
            index = self.by_mode[touch.access.mode] = _Index()
        index.add(touch)

    def remove(self, touch: Touch) -> None:
        if (index := self.by_mode.get(touch.access.mode)) is not None:
            index.remove(touch)

    def compare(self, touch: Touch, ordering: Ordering, findings: Findings, supersede: bool = True) -> int:
        """Report any earlier touch that conflicts with this one and is not over by now. Give the number looked at.

        `supersede` says that this touch will be added, so a write may stand in for the earlier ones that it covers.
        """
        thread, mode, looked = touch.start.thread, touch.access.mode, 0
        for other_mode in _CONFLICTS[mode]:
            if (index := self.by_mode.get(other_mode)) is None:
                continue
            for other in index.near(touch):
                looked += 1
                if other.end is not None and ordering.knows(thread, other.end):
                    if supersede and mode == "write" and touch.covers(other):
                        index.remove(other)
                elif touch.overlaps(other):
                    if not (touch.access.exact and other.access.exact):
                        spans = dict.fromkeys(str(each.start.statement.span) for each in (other, touch))
                        findings.doubt(
                            f"which cells of {self.what} are touched at {' and '.join(spans)} depends on data"
                        )
                        if findings.reason:
                            return looked  # one doubt is enough, and a touch of unknown place is near all the others
                    elif other.end is None:
                        raise self._race(touch, other)
                    else:
                        findings.unordered(other.end, touch.start, partial(self._race, touch, other))
        return looked

    def _race(self, touch: Touch, other: Touch) -> RaceError:
        if other.start is touch.start:
            hint = "A copy's source and destination must not overlap."
        elif other.start.thread is touch.start.thread and other.start.kind == "shared_load":
            hint = "The data of a shared load is there only when its slot is pushed."
        elif other.start.thread is touch.start.thread:
            hint = "That transfer has not been waited for, so it may still be under way. Wait for it first."
        else:
            hint = "Nothing orders the two. Keep them to different cells, or have one finish (and wait for its copy), "
            hint += "then signal or push, and the other wait for that."
        return race(self.what, touch.start, touch.describe(), other.start, other.describe(), hint)

    def sketch(self, sketch: Sketch) -> Hashable:
        return tuple([(touch.access.mode, touch.sketch(sketch)) for touch in self.touches()])
