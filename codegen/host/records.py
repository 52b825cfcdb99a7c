"""The records that generated code, the scheduler and Python share. Every field is one 64-bit word."""

from __future__ import annotations

from enum import IntEnum

from corelane.codegen.llvm.builder import Function, Value

FAULT_VALUES = 32  # the most numbers that a failed check reports
LOG_BYTES = 16 << 20
LINE = 64


class Record:
    def __init__(self, *fields: str) -> None:
        self.fields, self.size = fields, 8 * len(fields)

    def __getitem__(self, field: str) -> int:
        """A field's offset in bytes."""
        return 8 * self.fields.index(field)

    def at(self, f: Function, record: Value, field: str) -> Value:
        return f.offset(record, self[field])

    def get(self, f: Function, record: Value, field: str, type: str = "i64") -> Value:
        return f.load(type, self.at(f, record, field))

    def put(self, f: Function, record: Value, field: str, value: Value | int) -> None:
        f.store(Value("i64", str(int(value))) if isinstance(value, int) else value, self.at(f, record, field))

    def bump(self, f: Function, record: Value, field: str, amount: Value | int) -> None:
        self.put(f, record, field, f.add(self.get(f, record, field), amount))


PLAN = Record(
    *("step", "cores", "threads"),
    "eager",  # start the other threads at once, not only when the launch turns out to be long
    "isolated",  # cores never meet, so each runs to its end and the next reuses its thread's data
    *("frames", "frame_bytes", "data", "data_bytes", "scratch", "scratch_bytes", "cache"),
    "zeroed",  # how many bytes from `frames` on start as zero
)
"""One launch. The places are offsets into the workspace."""

STATE = Record(
    *("outcome", "launch", "site", "core", "log_used", "log_lost", *[f"value{n}" for n in range(FAULT_VALUES)]),
    *("arguments", "python", "clock", "started", "polled", "spawned", "handles", "members"),
    *PLAN.fields,
    *("lock", "unstarted", "head", "tail", "running", "finished"),
)
"""The start of the workspace. It holds a copy of the current plan, with the places made addresses."""

WORKER = Record("state", "fuel", "main", "scratch", "data")
"""One thread."""

HANDLE = Record("state", "number", "thread")
"""What a started thread is given, and then its `pthread_t`."""

FRAME = Record("status", "next", "messages", "index", "progress")
"""The start of a core's control state."""

PROGRAM = Record("resume", "has", "wants")
"""Where a program is: 0 before its start, -1 after its end, else twice its site plus 2 or 3. If blocked, why."""

MESSAGE = Record("next", "match", "sends", "owner", "pending", "base", "box", "site")
"""A started send or receive. `box` points at its signature, rank and item size, then each count and byte stride."""

STATE_BYTES = 4096
LOG = STATE_BYTES  # the log follows the state, and the plan's places follow the log


class Outcome(IntEnum):
    FINE, FAULT, DEADLOCK, INTERRUPTED, NO_MEMORY = range(5)
