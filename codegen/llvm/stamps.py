"""The log of time stamps that each program of each core keeps in a measured run, and the code that adds to it.

A log is pairs of words. Its records come first: a mark's number, and the time. When they are full, the stamps go on
into a pair for each mark: how many there were, and the time that they account for. So memory is bounded, and no time
is lost.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from corelane.codegen.llvm.builder import Function, Value
from corelane.dataflow import ir
from corelane.dataflow.passes.marks import Mark

NEXT, END, LAST = range(3)
"""The words of a log's header: the addresses of its next record and of the end of its records, and its latest time."""

HEADER_WORDS = 8  # the rest are the target's own
PROCESSOR_SHIFT = 20  # where processors are shared, a record names its own above the mark's number

LOGS = ir.Var(".logs")
"""A further scalar of a measured kernel: the address of its headers, by launch, then by core, then by track."""


@dataclass(eq=False)
class Track:
    """The stamps that one program takes on one processor of every core."""

    program: int  # its place in the launch
    part: str = ""  # names the processor, if the program has several and this is not the main one
    marks: dict[Mark, int] = field(default_factory=dict)

    def number(self, mark: Mark) -> int:
        return self.marks.setdefault(mark, len(self.marks))


def first_header(kernel: ir.Kernel, launch: int) -> int:
    """The number of a launch's first log, if each program has one."""
    return sum(each.grid[0] * each.grid[1] * len(each.programs) for each in kernel.launches[:launch])


def append(f: Function, header: Value, mark: Value, now: Value, processor: Value | int = 0) -> None:
    """Add a stamp to the log whose header is at this address. All the operands are words."""
    size = int(now.type[1:]) // 8

    def place(address: Value, word: int) -> Value:
        return f.convert("inttoptr", f.add(address, word * size), "ptr")

    def get(address: Value, word: int) -> Value:
        return f.op(now.type, f"load volatile {now.type}, {place(address, word)}")

    def put(address: Value, word: int, value: Value) -> None:
        f.emit(f"store volatile {value}, {place(address, word)}")

    record, end = get(header, NEXT), get(header, END)
    for has_room in f.branches(f.compare("ult", record, end)):
        if has_room:
            put(record, 0, f.add(mark, processor))
            put(record, 1, now)
            put(header, NEXT, f.add(record, 2 * size))
        else:
            totals = f.add(end, f.mul(mark, 2 * size))
            put(totals, 0, f.add(get(totals, 0), 1))
            put(totals, 1, f.add(get(totals, 1), f.binary("sub", now, get(header, LAST))))
    put(header, LAST, now)
