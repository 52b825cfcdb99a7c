"""Says where a schedule's time goes: what each program does or waits for, at which line, and the critical path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Event, Thread
from corelane.dataflow.timing.schedule import Timeline

State: TypeAlias = Literal["compute", "issue", "transfer", "input", "space", "peer", "queued"]
STATES: dict[State, str] = {
    "compute": "computing",
    "issue": "starting transfers",
    "transfer": "waiting for a transfer",
    "input": "waiting for a block",
    "space": "waiting for a free slot",
    "peer": "waiting for a semaphore",
    "queued": "waiting for a processor",
}
BUSY = ("compute", "issue")


class Activity(NamedTuple):
    state: State
    text: str  # completes "the program ..."
    span: Span


class Interval(NamedTuple):
    start: float
    end: float
    activity: Activity
    thread: Thread


def name_of(memory: ir.Memory) -> str:
    """What the user calls it: a slot goes by its circular buffer's name."""
    return walk.storage(memory).name


def transfer_text(s: ir.Stmt) -> str:
    match s:
        case ir.SharedLoad():
            return f"the shared load of `{s.src.memory.name}` into `{name_of(s.dst.memory)}`"
        case ir.Copy():
            away = " on other cores" if s.cores is not None else ""
            return f"the copy of `{name_of(s.src.memory)}` to `{name_of(s.dst.memory)}`{away}"
        case ir.Send():
            return f"the send of `{name_of(s.src.memory)}` through `{s.pipe.name}`"
        case ir.Receive():
            return f"the receipt of `{name_of(s.dst.memory)}` through `{s.pipe.name}`"
    return "an access to single elements of a tensor"


def _doing(event: Event) -> Activity:
    s = event.statement
    if event.kind == "signal":
        return Activity("issue", f"signals `{s.semaphore.name}`", s.span)
    if event.kind not in ("compute", "scalar"):
        return Activity("issue", f"starts {transfer_text(s)}", s.span)
    written = dict.fromkeys(name_of(memory) for inner in walk.statements([s]) for memory in walk.writes(inner))
    verb = {ir.Matmul: "multiplies into", ir.Reduce: "reduces into", ir.Scan: "scans into"}.get(type(s), "computes")
    return Activity("compute", f"{verb} {', '.join(f'`{name}`' for name in written) or 'a scalar'}", s.span)


def _stalled(event: Event) -> Activity:
    """`event` is the one that blocks, or the start of the transfer that is waited for."""
    s = event.statement
    match event.kind:
        case "wait":
            return Activity("input", f"waits for a block of `{s.slot.ring.name}`", s.span)
        case "reserve":
            return Activity("space", f"waits for a free slot in `{s.slot.ring.name}`", s.span)
        case "semaphore_wait":
            return Activity("peer", f"waits for the semaphore `{s.semaphore.name}`", s.span)
    return Activity("transfer", f"waits for {transfer_text(s)}", s.span)


class Breakdown:
    def __init__(self, schedule: Timeline) -> None:
        self.schedule = schedule
        self._activities: dict[tuple[ir.Stmt, bool], Activity] = {}

    def _activity(self, event: Event, stalled: bool) -> Activity:
        if stalled:
            event = self.schedule.awaited.get(event.index, event)
        key = event.statement, stalled
        if key not in self._activities:
            self._activities[key] = _stalled(event) if stalled else _doing(event)
        return self._activities[key]

    def _intervals(self, events: list[Event]) -> Iterator[Interval]:
        starts, ends, clock = self.schedule.start, self.schedule.end, 0.0
        for event in events:
            start, end = starts[event.index], ends[event.index]
            if start > clock:
                yield Interval(clock, start, self._activity(event, True), event.thread)
            if end > start:
                yield Interval(start, end, self._activity(event, False), event.thread)
            clock = end

    @cached_property
    def threads(self) -> list[list[Interval]]:
        """Each thread's time from 0 until it finishes, without gaps."""
        return [list(self._intervals(events)) for events in self.schedule.threads]

    @cached_property
    def by_thread(self) -> list[dict[Activity, float]]:
        return [_summed(intervals) for intervals in self.threads]

    @cached_property
    def by_program(self) -> dict[ir.Program, dict[Activity, float]]:
        """Cycles on the average core, the largest first."""
        programs = self.schedule.launch.programs
        result: dict[ir.Program, dict[Activity, float]] = {}
        for number, program in enumerate(programs):
            cores, sums = self.by_thread[number :: len(programs)], defaultdict[Activity, float](float)
            for activity, cycles in (entry for core in cores for entry in core.items()):
                sums[activity] += cycles / len(cores)
            result[program] = _largest_first(sums)
        return result

    @cached_property
    def critical_path(self) -> list[Interval]:
        """The chain of work and transfers that decides when the launch ends. It covers all of the time, once."""
        schedule, path = self.schedule, []
        index = max(range(len(schedule.end)), key=schedule.end.__getitem__, default=-1)
        while index >= 0:
            event, start, cause = schedule.events[index], schedule.start[index], schedule.cause[index]
            if schedule.end[index] > start:
                path.append(Interval(start, schedule.end[index], self._activity(event, False), event.thread))
            if cause >= 0 and schedule.end[cause] < start:
                path.append(Interval(schedule.end[cause], start, self._activity(event, True), event.thread))
            index = cause
        return path[::-1]

    @cached_property
    def critical_shares(self) -> dict[Activity, float]:
        return _largest_first(_summed(self.critical_path))


def _summed(intervals: list[Interval]) -> dict[Activity, float]:
    by_identity: defaultdict[int, float] = defaultdict(float)  # hashing a span for every interval is slow
    for start, end, activity, _ in intervals:
        by_identity[id(activity)] += end - start
    sums: defaultdict[Activity, float] = defaultdict(float)
    for key, activity in {id(interval.activity): interval.activity for interval in intervals}.items():
        sums[activity] += by_identity[key]
    return dict(sums)


def _largest_first(sums: dict[Activity, float]) -> dict[Activity, float]:
    return dict(sorted(sums.items(), key=lambda entry: -entry[1]))
