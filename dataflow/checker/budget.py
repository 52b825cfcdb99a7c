"""How much work a check may do. It is counted in events, so a verdict is the same on every machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import TooManyEvents
from corelane.dataflow.stepping.machine import Machine

M = TypeVar("M", bound=Machine)


class Budget:
    def __init__(self, events: int | None) -> None:
        """None is no limit."""
        self.total = self.left = events
        self.stepped = 0

    def spend(self, events: int) -> None:
        if self.left is not None:
            self.left -= events
            if self.left < 0:
                raise TooManyEvents(self.total or 0)

    @contextmanager
    def metering(self, machine: M) -> Iterator[M]:
        """Let a machine use what is left, and take off what it has used."""
        connected = any(map(walk.communicates, walk.launch_statements(machine.launch)))
        weight = 1 + len(machine.states) * connected // 2048  # wide clocks make every event dearer
        machine.limit = None if self.left is None else self.left // weight
        try:
            yield machine
        finally:
            self.stepped += machine.count
            if self.left is not None:
                self.left -= machine.spent() * weight
