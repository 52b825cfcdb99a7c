"""Turns a launch's time stamps into the timeline and the breakdown that the page draws.

What each program did when comes from the stamps alone. The kernel is also stepped, and its events take their times from
the stamps, so that a step can name its block and whom it waited for. The n-th stamp that ends a statement belongs to
that statement's n-th event. Other events get the stamps of their statement that lie between two such.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from corelane.codegen.llvm.stamps import Track
from corelane.dataflow import ir, stepping
from corelane.dataflow.errors import Error
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.cost import CoreCosts
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.marks import TRANSFERS, Mark
from corelane.dataflow.stepping.events import Event, Incomplete, Kind, Thread
from corelane.dataflow.stepping.machine import threads_of
from corelane.dataflow.timing.breakdown import Activity, Breakdown, Interval
from corelane.dataflow.timing.network import Network
from corelane.dataflow.timing.schedule import Timeline
from corelane.runtime.targets.recordings import Log, Recording

_BLOCKING = ("reserve", "wait", "await", "semaphore_wait")
_KINDS: dict[type, Kind] = {
    **{ir.Reserve: "reserve", ir.Wait: "wait", ir.SemaphoreWait: "semaphore_wait", ir.Signal: "signal"},
    **{ir.Copy: "copy", ir.Send: "send", ir.Receive: "receive", ir.SharedLoad: "shared_load"},
}


class Row:
    """One track of one core, as pieces of time. After the stamps that were kept comes one piece for each mark."""

    def __init__(self, thread: Thread, track: Track, log: Log, zero: float) -> None:
        marks, lost = list(track.marks), np.flatnonzero(log.lost)
        ends = np.concatenate([log.times, log.times[-1] + np.cumsum(log.lost_time[lost])]) - zero
        self.thread, self.track, self.kept, self.is_whole = thread, track, len(log.marks), not lost.size
        self.marks = [marks[number] for number in (*log.marks.tolist(), *lost.tolist())]
        self.ends: list[float] = ends.tolist()
        self.processors: list[int] = log.processors.tolist()
        self.events: dict[int, Event] = {}  # by piece

    def start(self, piece: int) -> float:
        return self.ends[piece - 1] if piece else 0.0

    def executions(self) -> dict[ir.Stmt, list[range]]:
        """The pieces of each execution, for the statements whose ends have a stamp."""
        found: dict[ir.Stmt, list[range]] = {m.statement: [] for m in self.track.marks if m.ends and m.statement}
        first = 0
        for piece, (statement, _, ends, _) in enumerate(self.marks[: self.kept]):
            first = first if statement is self.marks[first].statement else piece
            if ends and statement:
                found[statement].append(range(first, first := piece + 1))
        return found


def _steppable(body: ir.Body) -> ir.Body:
    if not any(isinstance(s, ir.TargetStatement) for s in walk.statements(body)):
        return body
    kept = (s for s in body if not isinstance(s, ir.TargetStatement))
    return tuple(s if isinstance(s, ir.Map) else walk.with_bodies(s, _steppable) for s in kept)


def _with_rows(launch: ir.Launch, tracks: Sequence[Track]) -> ir.Launch:
    """A program's further processors are drawn as programs with no statements."""
    programs = ((launch.programs[track.program], track.part) for track in tracks)
    rows = (
        replace(program, name=f"{program.name} ({part})", body=())
        if part
        else replace(program, body=_steppable(program.body))
        for program, part in programs
    )
    return replace(launch, programs=tuple(rows))


class MeasuredTimeline(Timeline):
    """Its events end where the stamps do, or where stepping needs data. `is_whole` says that neither happened."""

    def __init__(self, recording: Recording, number: int, mesh: Mesh, costs: CoreCosts, most: int, routed: bool):
        """If `routed`, transfers took the mesh's own routes."""
        kernel, logs = recording.kernel, recording.launches[number]
        launch, zero = _with_rows(kernel.launches[number], logs.tracks), logs.start
        events: list[Event] = []
        self.is_whole, self.shares_processors = False, recording.shares_processors
        with suppress(Incomplete, Error):  # an order that the run did not take may fail
            scalars = stepping.named_scalars(kernel, recording.scalars)
            events.extend(islice(stepping.steps(kernel, launch, scalars, 20 * most), most))
            self.is_whole = len(events) < most
        super().__init__(launch, events if routed else [], mesh, costs)

        count = len(logs.tracks)
        self.rows = [Row(t, logs.tracks[t.number % count], logs.logs[t.number], zero) for t in threads_of(launch)]
        self.start, self.end, self.cycles = [0.0] * len(events), [0.0] * len(events), logs.length
        by_thread: defaultdict[int, list[Event]] = defaultdict(list)
        for event in events:
            by_thread[event.thread.number].append(event)
        timed = min((self._match(self.rows[n], own) for n, own in by_thread.items()), default=0)
        self.is_whole &= timed == len(events)
        self._keep(events[:timed])

    def parts(self, row: Row) -> list[Row]:
        """The rows of one program on one core, the main one first."""
        count = len(self.launch.programs)
        core = self.rows[row.thread.number // count * count :][:count]
        return [other for other in core if other.track.program == row.track.program]

    def _match(self, main: Row, events: Sequence[Event]) -> int:
        """Time one thread's events. It gives the index of the first that came after the stamps ran out."""
        counted = {s: (row, runs) for row in reversed(self.parts(main)) for s, runs in row.executions().items()}
        seen, between, first = Counter[object](), list[Event](), 1
        for event in events:
            if event.statement not in counted or event.kind == "scalar":
                between.append(event)
                continue
            (row, runs), key = counted[event.statement], (event.statement, event.kind)
            if seen[key] == len(runs):
                return (between or [event])[0].index
            pieces = runs[seen[key]]
            seen[key] += 1
            self._time(event, row, pieces)
            if row is main:
                self._share_out(between, main, range(first, pieces[0]))
                between, first = [], pieces[-1] + 1
            else:
                event.thread = row.thread
        if between and not main.is_whole:
            return between[0].index
        self._share_out(between, main, range(first, main.kept))
        return len(self.start)

    def _share_out(self, events: Sequence[Event], row: Row, pieces: range) -> None:
        """An event that has no stamps took no time, or is among those of one that does."""
        own: defaultdict[object, list[int]] = defaultdict(list)
        for piece in pieces if events else ():
            own[row.marks[piece].statement].append(piece)
        counts, seen = Counter((event.statement, event.kind) for event in events), Counter[object]()
        clock = row.start(pieces.start)
        for event in events:
            found, key = own[event.statement], (event.statement, event.kind)
            first, last = (len(found) * n // counts[key] for n in (seen[key], seen[key] + 1))
            seen[key] += 1
            if first < last:
                self._time(event, row, found[first:last])
                clock = max(clock, self.end[event.index])
            else:
                self.start[event.index] = self.end[event.index] = clock

    def _time(self, event: Event, row: Row, pieces: Sequence[int]) -> None:
        stalls = [piece for piece in pieces if row.marks[piece].phase == "stall"]
        work = [piece for piece in pieces if piece not in stalls] or pieces
        start, end = row.start(pieces[0]), row.ends[pieces[-1]]
        if event.kind in _BLOCKING:
            start = row.ends[stalls[-1]] if stalls else end
        elif event.kind in ("push", "pop"):
            start = end
        elif event.kind != "shared_load":  # a stall here is that of the await which follows
            end = row.ends[work[-1]]
        self.start[event.index], self.end[event.index] = start, end
        row.events.update(dict.fromkeys(stalls, event))

    def _keep(self, events: list[Event]) -> None:
        self.events, self.cause, self.awaited = events, [], {}
        del self.start[len(events) :], self.end[len(events) :]
        self.threads = [[] for _ in self.rows]
        landed: dict[Event, float] = {}
        for event in events:
            own = self.threads[event.thread.number]
            self.cause.append(max([*(e.index for e in own[-1:]), *event.after], key=self.end.__getitem__, default=-1))
            own.append(event)
            for transfer in event.completes:
                self.awaited[event.index], landed[transfer] = transfer, self.start[event.index]
        transfers = self.transfers
        transfers.network = Network(transfers.mesh)  # nothing on it was measured
        transfers.movements = [one for one in transfers.movements if one.event in landed]
        for one in transfers.movements:
            one.start, one.end = self.start[one.event.index], max(landed[one.event], self.end[one.event.index])


class MeasuredBreakdown(Breakdown):
    schedule: MeasuredTimeline

    def _meaning(self, mark: Mark, thread: Thread) -> Activity:
        s, phase, _, text = mark
        if s is None or (text and phase != "work"):
            return Activity("queued" if phase == "queued" else "transfer", text, (s or thread.program).span)
        if isinstance(s, ir.Await):
            own = walk.statements(self.schedule.launch.programs[self.schedule.rows[thread.number].track.program].body)
            started = [each for each in own if getattr(each, "transfer", None) is s.transfer and each is not s]
            started = [each for each in started if isinstance(each, TRANSFERS)]
            if len(started) != 1:
                return Activity("transfer", "waits for its transfers", s.span)
            s, phase = started[0], "stall"
        if isinstance(s, ir.Push | ir.Pop):
            does = "hands on a block of" if isinstance(s, ir.Push) else "frees a slot of"
            return Activity("issue", text or f"{does} `{s.ring.name}`", s.span)
        if text:
            return Activity("issue" if isinstance(s, TRANSFERS) else "compute", text, s.span)
        return self._activity(Event(_KINDS.get(type(s), "compute"), s, thread), phase == "stall" and type(s) in _KINDS)

    @cached_property
    def _meanings(self) -> list[dict[Mark, Activity]]:
        rows = self.schedule.rows[: len(self.schedule.launch.programs)]
        return [{mark: self._meaning(mark, row.thread) for mark in row.track.marks} for row in rows]

    def _interval(self, row: Row, piece: int, start: float) -> Interval:
        meanings = self._meanings[row.thread.number % len(self._meanings)]
        return Interval(start, row.ends[piece], meanings[row.marks[piece]], row.thread)

    @cached_property
    def threads(self) -> list[list[Interval]]:
        return [
            [self._interval(row, n, row.start(n)) for n, end in enumerate(row.ends) if end > row.start(n)]
            for row in self.schedule.rows
        ]

    @cached_property
    def _turns(self) -> dict[int, list[tuple[float, int]]]:
        """Each shared processor's stamps in order, as their times and rows."""
        turns: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
        for number, row in enumerate(self.schedule.rows):
            for time, processor in zip(row.ends, row.processors, strict=False):
                turns[processor].append((time, number))
        return {processor: sorted(stamps) for processor, stamps in turns.items()}

    def _causes(self, row: Row, piece: int) -> Iterator[tuple[float, int]]:
        """The rows that may have ended a wait, each with a time by which it had done so."""
        schedule, end = self.schedule, row.ends[piece]
        if (event := row.events.get(piece)) and event.index < len(schedule.events):
            yield from ((schedule.end[n], schedule.events[n].thread.number) for n in event.after)
            for other in event.partners if event.kind == "shared_load" else ():
                if other.value != event.value and other.index < len(schedule.events):
                    yield (schedule.end if other.value else schedule.start)[other.index], other.thread.number
        if schedule.shares_processors and piece < row.kept:
            turns = self._turns[row.processors[piece]]
            if (place := bisect_right(turns, (end, -1))) > 0:
                yield turns[place - 1]
        elif row.marks[piece].phase == "queued":
            yield from ((end, other.thread.number) for other in schedule.parts(row))

    @cached_property
    def critical_path(self) -> list[Interval]:
        """Back from the end: a wait leads to whatever ended it, if the stamps tell, and else stays on the path."""
        rows, path, left = self.schedule.rows, list[Interval](), set[tuple[Row, int]]()
        if not rows:
            return path
        row = max(rows, key=lambda each: each.ends[-1])
        piece = len(row.ends) - 1
        while piece >= 0:
            start, earlier = row.start(piece), (row, piece - 1)
            if row.marks[piece].phase != "work" and (row, piece) not in left:
                left.add((row, piece))
                for time, number in self._causes(row, piece):
                    other = rows[number]
                    last = bisect_right(other.ends, min(time, row.ends[piece])) - 1
                    if other is not row and last >= 0 and other.ends[last] > start:
                        start, earlier = other.ends[last], (other, last)
            path += [self._interval(row, piece, start)] * (row.ends[piece] > start)
            row, piece = earlier
        return path[::-1]
