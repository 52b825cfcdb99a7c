"""The host's books on a chip's memories: where tensors lie, and which code is in L1 already."""

from __future__ import annotations

from bisect import insort
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from corelane.dataflow.ir.sharding import Core

ALIGNMENT = 64  # it suits the reads of every chip


class Arena:
    """A first-fit allocator of addresses that are the same in all banks, or on all cores."""

    def __init__(self, start: int, end: int, downwards: bool = False) -> None:
        self.start, self.end, self._downwards = start, end, downwards
        self._taken: list[tuple[int, int]] = []
        self._freed = deque[int]()  # a finaliser may run at any time, so it only leaves word

    @property
    def taken(self) -> list[tuple[int, int]]:
        """Each allocation's start and end, rising."""
        while self._freed:
            start = self._freed.popleft()
            self._taken = [each for each in self._taken if each[0] != start]
        return self._taken

    @property
    def gaps(self) -> list[tuple[int, int]]:
        edges = [self.start, *(edge for each in self.taken for edge in each), self.end]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def allocate(self, size: int) -> int | None:
        size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        fitting = [(low, high) for low, high in self.gaps if high - low >= size]
        if not fitting:
            return None
        start = fitting[-1][1] - size if self._downwards else fitting[0][0]
        insort(self._taken, (start, start + size))
        return start

    def free(self, start: int) -> None:
        self._freed.append(start)


@dataclass
class Room:
    """The part of L1 for one processor's code. Programs go round it, each pushing out the oldest."""

    start: int
    end: int
    _next: int = 0
    _held: dict[Hashable, tuple[range, set[Core]]] = field(default_factory=dict)

    def place(self, key: Hashable, size: int, cores: Collection[Core]) -> tuple[int, set[Core]]:
        """A program's address, and the cores that it must now be written to."""
        if key not in self._held:
            first = self._next if self.start <= self._next <= self.end - size else self.start
            new, self._next = range(first, first + size), first + size
            self._held = {k: old for k, old in self._held.items() if old[0].stop <= first or new.stop <= old[0].start}
            self._held[key] = new, set()
        addresses, loaded = self._held[key]
        missing = set(cores) - loaded
        loaded |= missing
        return addresses.start, missing
