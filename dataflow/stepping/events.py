"""The event trace: what each program of each core does, in an order in which it could happen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from operator import add, gt
from typing import Any, Literal, NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir.sharding import in_main_memory
from corelane.dataflow.ir.walk import Mode

Core: TypeAlias = tuple[int, int]
Point: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal[
    "compute",  # a Map, Matmul, Reduce or Scan
    "scalar",  # any other statement that touches memory by itself
    "reserve",
    "push",
    "wait",
    "pop",
    "copy",  # this and the next three only start a transfer
    "send",
    "receive",
    "shared_load",
    "await",  # also follows a Copy, Send or Receive that has no handle, with that as its statement
    "signal",
    "semaphore_wait",
]


@dataclass(frozen=True, slots=True, eq=False)
class Thread:
    """One program on one core. A launch's threads are numbered by core, row by row, and then by program."""

    number: int
    core: Core
    program: ir.Program

    @classmethod
    def of(cls, launch: ir.Launch, core: Core, program: ir.Program) -> Thread:
        number = (core[0] * launch.grid[1] + core[1]) * len(launch.programs) + launch.programs.index(program)
        return cls(number, core, program)


class Rectangle(NamedTuple):
    """An `ir.Cores` with its numbers filled in."""

    row: int
    column: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self[2] * self[3] if self[2] > 0 < self[3] else 0

    def members(self) -> Sequence[Core]:
        """Row by row."""
        return (self[:2],) if self[2] == 1 == self[3] else _members(self)

    def covers(self, core: Core) -> bool:
        return 0 <= core[0] - self.row < self.rows and 0 <= core[1] - self.column < self.columns


@lru_cache(maxsize=256)
def _members(cores: Rectangle) -> Sequence[Core]:
    row, column, rows, columns = cores
    return tuple(product(range(row, row + rows), range(column, column + columns))) if cores.size else ()


class Visit(NamedTuple):
    """The elements that one load, store or atomic of a Map touches, and in which iterations, as NumPy arrays."""

    memory: ir.Memory
    mode: Mode
    indices: Sequence[Any]  # None along an axis on which they are not known
    iterations: Any  # by their row-major positions in the Map's shape
    span: Span
    sure: bool = True  # False: data decides whether or where


@dataclass(slots=True, eq=False)
class BoxAccess:
    """A box that an event touches. It may overhang `bounds`, the memory's shape; the overhang is untouched."""

    memory: ir.Memory
    mode: Mode
    origin: Point
    extents: Point
    bounds: Point
    block: int = -1  # of a slot: its SlotNumber
    exact: bool = True  # False: some of these elements, perhaps none, depending on data
    # If not the whole box: a sorted NumPy array of the elements' row-major positions in the memory.
    elements: Any = None
    probe: Any = None  # if not exact, but no data decides the elements: what `lanes.probed_elements` takes to find them
    visit: Visit | None = None  # in a recorded run, for a Map whose iterations are followed

    def box(self) -> tuple[Point, Point]:
        """The first index inside the memory along each axis, and the one past the last."""
        low, high = self.origin, self.extents
        if any(low):
            high = tuple(map(add, low, high))
            if min(low) < 0:
                low = tuple([max(at, 0) for at in low])
        if high != self.bounds and any(map(gt, high, self.bounds)):
            high = tuple(map(min, high, self.bounds))
        return low, high

    @property
    def nbytes(self) -> int:
        """The bytes touched. If the access is not exact, this is an upper bound."""
        if self.elements is not None:
            return self.memory.dtype.nbytes(len(self.elements))
        return self.memory.dtype.nbytes(math.prod(max(b - a, 0) for a, b in zip(*self.box(), strict=True)))


@dataclass(slots=True, eq=False)
class Event:
    """One step of one thread. It stands in the trace where it stops blocking.

    | kind | accesses | value | cores | after |
    | --- | --- | --- | --- | --- |
    | compute, scalar | all that it touches | | | |
    | reserve | | block number | | the pop that freed the slot |
    | push | | block number | | the group's shared loads into the slot |
    | wait | | block number | | the push |
    | pop | | block number | | |
    | copy | source, destination | | receivers, if remote | |
    | send | source | | receivers | |
    | receive | destination | | the sender | |
    | shared_load | source, destination | 1 on the core that reads, else 0 | the group | |
    | await | | | | the starts, at both ends, of its transfers |
    | signal | | the operand | whose counters change | |
    | semaphore_wait | | the operand | | the signals that brought the counter there |
    """

    kind: Kind
    statement: Any  # an ir.Stmt, of the class that the kind implies
    thread: Thread
    accesses: Sequence[BoxAccess] = ()
    value: int = 0
    cores: Rectangle | None = None
    index: int = -1  # its place among its launch's events
    after: Sequence[int] = ()  # the indices of the events that it waited for, all smaller than its own
    completes: Sequence[Event] = ()  # of an await or a push: the transfers of this thread that end here
    partners: Sequence[Event] = ()  # a send's receives, a receive's send, or all of a group's shared loads

    @property
    def core(self) -> Core:
        return self.thread.core

    @property
    def program(self) -> ir.Program:
        return self.thread.program

    @property
    def nbytes(self) -> int:
        """The size of the block that a transfer moves, overhang included; 0 for other events."""
        if self.kind in ("copy", "receive", "shared_load"):
            return int(self.statement.dst.nbytes)
        return int(self.statement.src.nbytes) if self.kind == "send" else 0

    def traffic(self) -> Traffic:
        """The bytes of main memory that it reads and writes. A shared load counts on the core that reads."""
        read = written = 0
        if self.kind != "shared_load" or self.value:
            for access in self.accesses:
                if in_main_memory(access.memory):
                    region = self.statement.src if self.kind in ("copy", "shared_load") else None
                    nbytes = access.nbytes if access.exact or region is None else min(access.nbytes, region.nbytes)
                    read += nbytes * (access.mode != "write")
                    written += nbytes * (access.mode != "read")
        return Traffic(read, written)


class Site(NamedTuple):
    """A party to a fault: what it does, or tries to, and the threads that it waits for."""

    event: Event
    text: str
    waits_for: tuple[Thread, ...] = ()


class Traffic(NamedTuple):
    """Bytes of main memory."""

    read: int
    written: int


@dataclass(frozen=True)
class Trace:
    """A kernel's events: a list for each of its launches."""

    kernel: ir.Kernel
    launches: tuple[list[Event], ...]

    def __iter__(self) -> Iterator[Event]:
        for events in self.launches:
            yield from events

    def __len__(self) -> int:
        return sum(map(len, self.launches))

    def traffic(self) -> Traffic:
        parts = [event.traffic() for event in self if event.accesses]
        return Traffic(sum(part.read for part in parts), sum(part.written for part in parts))


class Incomplete(Exception):
    """Stepping cannot go on to the end. This is no fault of the kernel's."""


class DependsOnData(Incomplete):
    """The tensors' contents decide how programs synchronise, and there are none to look at."""

    def __init__(self, what: str, statement: ir.Stmt) -> None:
        super().__init__(f"{what} at {statement.span} depends on data")
        self.statement = statement


class TooManyEvents(Incomplete):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it takes more than {limit:,} events")
        self.limit = limit
