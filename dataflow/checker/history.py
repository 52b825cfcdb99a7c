"""The accesses to one memory that a later access could still race with."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, product
from operator import le, lt, rshift, sub
from typing import Any

import numpy as np

from corelane.dataflow.checker.findings import Findings, race
from corelane.dataflow.checker.ordering import Ordering, Sketch
from corelane.dataflow.errors import RaceError
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import BoxAccess, Event, Point
from corelane.dataflow.stepping.lanes import elements_of, probed_elements

_CONFLICTS: dict[Mode, tuple[Mode, ...]] = {
    "read": ("write", "atomic"),
    "write": ("read", "write", "atomic"),
    "atomic": ("read", "write"),
}
VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_FEW = 8  # touches that are quicker to scan than to index


@dataclass(slots=True, eq=False)
class Touch:
    """An access, from the event that starts it to the one that ends it. `end` is None while a transfer is in flight."""

    start: Event
    end: Event | None
    access: BoxAccess
    low: Point
    high: Point
    # Where the box is only a bound: a function that gives the sorted positions of any touch of the same memory.
    positions: Callable[[Touch], Any] | None = None
    home: tuple[Point, Iterable[Point]] | None = None

    def may_overlap(self, other: Touch) -> bool:
        return all(map(lt, self.low, other.high)) and all(map(lt, other.low, self.high))

    def overlaps(self, other: Touch) -> bool:
        """Of two touches that may."""
        positions = self.positions or other.positions
        return positions is None or bool(np.intersect1d(positions(self), positions(other), assume_unique=True).size)

    def sharpen(self) -> int:
        """Make it exact if no data is needed for that. Give the number of elements that this took looking at."""
        access = self.access
        if access.exact or access.probe is None:
            return 0
        access.elements, access.exact = probed_elements(access), True
        self.positions = self.positions or element_positions
        return len(access.elements)

    def covers(self, other: Touch) -> bool:
        inside = all(map(le, self.low, other.low)) and all(map(le, other.high, self.high))
        return inside and self.access.exact and self.positions is None

    def repeats(self, other: Touch) -> bool:
        """Whether its thread has finished one just like it, which is then before all that this one is before."""
        a, b = self.access, other.access
        same = (self.start.thread, self.low, self.high, a.mode, a.exact)
        if (
            other.end is None
            or (a.probe and not a.exact)
            or same != (other.start.thread, other.low, other.high, b.mode, b.exact)
        ):
            return False
        return self.positions is None or (a.elements is None and (a.memory, a.box()) == (b.memory, b.box()))

    def describe(self) -> str:
        """Such as `starts a copy that writes [0:32, 0:32]`."""
        verb, box = VERBS[self.access.mode], self.access.box()
        elements = ", ".join(str(a) if b == a + 1 else f"{a}:{b}" for a, b in zip(*box, strict=True))
        text = f"{verb} {'elements in ' * (self.access.elements is not None)}{self.access.memory.name}[{elements}]"
        if self.start.kind in ("compute", "scalar"):
            return text
        return f"starts a {self.start.kind.replace('_', ' ')} that {text}"

    def sketch(self, sketch: Sketch) -> Hashable:
        return sketch.event(self.start), sketch.event(self.end), self.low, self.high, self.access.exact


def element_positions(touch: Touch) -> Any:
    return elements_of(touch.access)


def touch_of(event: Event, access: BoxAccess, over: bool) -> Touch | None:
    """None if no element is touched. `over` says that the access ends with its event."""
    low, high = access.box()
    if not all(map(lt, low, high)):
        return None
    return Touch(
        event, event if over else None, access, low, high, None if access.elements is None else element_positions
    )


class _Index:
    """Touches of one mode, by place. Each lies in the cells that it overlaps, in a grid of about its own size."""

    __slots__ = ("grids", "latest")

    def __init__(self) -> None:
        self.latest: dict[Hashable, Touch] = {}
        self.grids: dict[Point, dict[Point, dict[Touch, None]]] = {}

    def add(self, touch: Touch) -> None:
        last = self.latest.get(key := _key(touch))
        if last is not None and touch.repeats(last):
            self.remove(last)
        self.latest[key] = touch
        shifts, cells = _home(touch)
        grid = self.grids.setdefault(shifts, {})
        for cell in cells:
            grid.setdefault(cell, {})[touch] = None

    def remove(self, touch: Touch) -> None:
        if self.latest.get(key := _key(touch)) is touch:
            del self.latest[key]
        shifts, cells = _home(touch)
        for cell in cells:
            self.grids.get(shifts, {}).get(cell, {}).pop(touch, None)

    def near(self, touch: Touch) -> dict[Touch, None]:
        found: dict[Touch, None] = {}
        home, own = _home(touch)
        for shifts, grid in self.grids.items():
            cells = own
            if shifts != home:
                ranges = _ranges(touch, shifts)
                cells = product(*ranges) if math.prod(map(len, ranges)) <= len(grid) else grid
            for cell in cells:
                if cell in grid:
                    found.update(grid[cell])
        return found

    def touches(self) -> dict[Touch, None]:
        return {touch: None for grid in self.grids.values() for cell in grid.values() for touch in cell}


def _key(touch: Touch) -> Hashable:
    return touch.start.thread, touch.low, touch.high


def _home(touch: Touch) -> tuple[Point, Iterable[Point]]:
    """The touch's own grid, as the logarithms of a cell's sides, and its cells there."""
    if touch.home is None:
        last = [end - 1 for end in touch.high]
        shifts = tuple(map(int.bit_length, map(sub, last, touch.low)))
        first = tuple(map(rshift, touch.low, shifts))
        alone = first == tuple(map(rshift, last, shifts))
        touch.home = shifts, (first,) if alone else tuple(product(*_ranges(touch, shifts)))
    return touch.home


def _ranges(touch: Touch, shifts: Point) -> list[range]:
    return [range(a >> n, ((b - 1) >> n) + 1) for a, b, n in zip(touch.low, touch.high, shifts, strict=True)]


class History:
    __slots__ = ("by_mode", "few", "what")

    def __init__(self, what: str) -> None:
        self.what = what
        self.few: list[Touch] = []  # until there are enough to index
        self.by_mode: dict[Mode, _Index] | None = None

    def touches(self) -> list[Touch]:
        if self.by_mode is None:
            return self.few
        return [touch for index in self.by_mode.values() for touch in index.touches()]

    def add(self, touch: Touch) -> None:
        if self.by_mode is not None:
            self.by_mode[touch.access.mode].add(touch)
            return
        self.few = [*filterfalse(touch.repeats, self.few), touch] if self.few else [touch]
        if len(self.few) > _FEW:
            self.by_mode = {mode: _Index() for mode in _CONFLICTS}
            while self.few:
                self.add(self.few.pop(0))

    def remove(self, touch: Touch) -> None:
        if self.by_mode is None:
            self.few = [other for other in self.few if other is not touch]
        else:
            self.by_mode[touch.access.mode].remove(touch)

    def compare(self, touch: Touch, ordering: Ordering, findings: Findings, supersede: bool = True) -> int:
        """Report any earlier touch that conflicts with this one and is not over by now. Give a measure of the work.

        `supersede` says that this touch will be added, so a write may stand in for the earlier ones that it covers.
        """
        thread, mode = touch.start.thread, touch.access.mode
        if self.by_mode is None:
            others = [other for other in self.few if other.access.mode in _CONFLICTS[mode]]
        else:
            others = []
            for conflicting in _CONFLICTS[mode]:
                if (index := self.by_mode[conflicting]).grids:
                    others += index.near(touch)
        work = len(others)
        for other in others:
            if other.end is not None and ordering.knows(thread, other.end):
                if supersede and mode == "write" and touch.covers(other):
                    self.remove(other)
            elif touch.may_overlap(other):
                work += (touch.sharpen() + other.sharpen()) // 8 + 16 * bool(touch.positions or other.positions)
                if not touch.overlaps(other):
                    continue
                if not (touch.access.exact and other.access.exact):
                    spans = " and ".join(dict.fromkeys(str(each.start.statement.span) for each in (other, touch)))
                    findings.depends_on_data(f"which elements of {self.what} are touched at {spans}")
                    break  # one doubt is enough, and a touch of unknown place is near all the others
                if other.end is None:
                    raise self._race(touch, other)
                findings.unordered(other.end, touch.start, partial(self._race, touch, other))
        return work

    def _race(self, touch: Touch, other: Touch) -> RaceError:
        if other.start is touch.start:
            hint = "A copy's source and destination must not overlap."
        elif other.start.thread is touch.start.thread and other.start.kind == "shared_load":
            hint = "The data of a shared load is there only when its slot is pushed."
        elif other.start.thread is touch.start.thread:
            hint = "That transfer has not been waited for, so it may still be under way. Wait for it first."
        else:
            hint = (
                "Nothing orders the two. Keep them to different elements, or have one finish (and wait for its copy), "
            )
            hint += "then signal or push, and the other wait for that."
        return race(self.what, touch.start, touch.describe(), other.start, other.describe(), hint)

    def sketch(self, sketch: Sketch) -> Hashable:
        return tuple([(touch.access.mode, touch.sketch(sketch)) for touch in self.touches()])
