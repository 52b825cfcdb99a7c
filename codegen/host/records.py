"""The records that generated code, the scheduler and Python share. Every field is one 64-bit word."""

from __future__ import annotations

from enum import IntEnum

from corelane.codegen.llvm.builder import Function, Value

FAULT_VALUES = 32  # the most numbers that a failed check reports
LOG_BYTES = 16 << 20
LINE = 64
ENTRY, POOL = "corelane_run", "corelane_pool"  # the scheduler's symbols
MOST_THREADS = 256


def aligned(size: int, unit: int = LINE) -> int:
    return -(-size // unit) * unit


def _room(name: str, nbytes: int) -> list[str]:
    """A field of several words."""
    return [name, *[""] * (nbytes // 8 - 1)]


_APART = _room("", 2 * LINE)  # between fields that different threads change, so that they share no cache line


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
    "expected",  # nanoseconds of work, on all threads together. Each launch leaves a new guess
    "isolated",  # cores never meet, so each runs to its end and the next reuses its thread's data
    *("frames", "frame_bytes", "marks_bytes", "data", "data_bytes", "scratch", "scratch_bytes", "cache"),
)
"""One launch. The places are offsets into the workspace, and the marks follow the last frame."""

STATE = Record(
    *("outcome", "launch", "site", "core", "log_used", "log_lost", *[f"value{n}" for n in range(FAULT_VALUES)]),
    *("arguments", "caller", *PLAN.fields, *_room("rounding", 64)),
    *("recruited", *_APART, "python", "weighed", "polled"),
    *(*_APART, "lock", "unstarted", "head", "tail", "running"),
    *(*_APART, "helpers", "guests", "finished", "stepped", "busy"),
)
"""The start of the workspace. It holds a copy of the current plan, with the places made addresses."""

WORKER = Record("state", "fuel", "number", "scratch", "taken")
"""One thread's part in a launch."""

THREAD = Record("job", "asleep", "started", *_room("handle", 104), *_room("mutex", 64), *_room("condition", 64))
"""A thread of the pool. `job` is zero, or the state of the launch that it is offered or at work on."""

POOL_BYTES = THREAD.size * MOST_THREADS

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
