"""Happens-before, as vector clocks: which events of other threads each thread knows to be over, in every order."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Event, Thread

Clock: TypeAlias = Any
"""For each thread, one more than the index of its last event that is known. Never changed, so it can be shared."""


class Ordering:
    def __init__(self, launch: ir.Launch) -> None:
        threads = launch.grid[0] * launch.grid[1] * len(launch.programs)
        self.connected = any(map(walk.communicates, walk.launch_statements(launch)))
        # Cores that never signal each other can only ever know of their own programs.
        self.width = max(threads if self.connected else len(launch.programs), 1)
        self.clocks: list[Clock] = [np.zeros(self.width, np.int64 if self.width < 16 else np.uint32)] * threads

    def clock(self, thread: Thread) -> Clock:
        return self.clocks[thread.number]

    def knows(self, thread: Thread, event: Event, margin: int = 0) -> bool:
        """Whether an earlier event comes before this thread's next. A margin of 1 asks for the event after it too."""
        other = event.thread
        if other is thread:
            return True
        if not self.connected and other.core != thread.core:
            return False
        known: bool = self.clocks[thread.number].item(other.number % self.width) > event.index + margin
        return known

    def acquire(self, thread: Thread, event: Event, clock: Clock) -> None:
        """Order this thread's next steps after an event, whose own thread had this clock then."""
        if event.thread is not thread:
            mine, entry = self.clocks[thread.number], event.thread.number % self.width
            if mine.item(entry) <= event.index:
                joined = self.clocks[thread.number] = np.maximum(mine, clock)
                joined[entry] = event.index + 1


class Sketch:
    """Collects the events and clocks that a checker's state refers to, and keeps only how they are ordered.

    Two states with equal sketches answer every question alike from then on, whatever their event indices are.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.ordering = ordering
        self.events: dict[Event, int] = {}
        self.clocks: dict[int, tuple[int, Clock]] = {}

    def event(self, event: Event | None) -> int:
        return -1 if event is None else self.events.setdefault(event, len(self.events))

    def clock(self, clock: Clock) -> int:
        return self.clocks.setdefault(id(clock), (len(self.clocks), clock))[0]

    def release(self, event: Event, clock: Clock) -> int:
        """For an event that is only ever acquired. Who knows of it does not matter then, only what it passes on."""
        passed = clock.copy()
        passed[event.thread.number % self.ordering.width] = event.index + 1
        return self.clock(passed)

    def finish(self) -> Hashable:
        """What the numbers handed out stand for."""
        current = tuple(map(self.clock, self.ordering.clocks))
        events = list(self.events)
        # A multicast is known to have landed once a later event of its thread is known, so that needs a mark too.
        marks = [(e.thread.number, e.index) for e in events]
        marks += [(e.thread.number, e.index + 1) for e in events if e.kind == "signal" and e.cores and e.cores.size > 1]
        threads, indices = np.array(marks, np.int64).reshape(-1, 2).T
        clocks = np.array([clock for _, clock in self.clocks.values()])
        known = clocks.take(threads % self.ordering.width, axis=1) > indices.astype(clocks.dtype)
        order = np.lexsort((indices[: len(events)], threads[: len(events)]))
        what = tuple([(e.thread.number, e.kind, e.statement, e.cores) for e in events])
        return current, what, order.tobytes(), np.packbits(known).tobytes()
