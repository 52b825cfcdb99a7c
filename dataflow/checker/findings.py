"""Sorts what an analysis notices into faults, doubts and warnings.

A missing ordering is only a suspicion, since the analysis may have overlooked one. It becomes a fault when a second
run, with one thread held back, shows the events in the other order. Otherwise the kernel is merely not proved.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.errors import Error, RaceError, Span, located
from corelane.dataflow.stepping.deadlock import explain
from corelane.dataflow.stepping.events import Event, Incomplete, Site, Thread
from corelane.dataflow.stepping.machine import Machine
from corelane.dataflow.stepping.translation import Stream
from corelane.dataflow.stepping.wording import place, quote

_MOST_REPLAYS = 3


@dataclass(frozen=True)
class Subject:
    """A launch whose threads can be run again and again."""

    launch: ir.Launch
    threads: Sequence[Thread]
    streams: Callable[[], list[Stream]]


class Inconclusive(Exception):
    """A doubt, for a caller who wants a proof or nothing."""


def race(what: str, later: Event, does: str, earlier: Event, did: str, hint: str) -> RaceError:
    other = quote(earlier.statement.span, f"{place(earlier.thread)} {did}")
    error = RaceError(f"race on {what}: {place(later.thread)} {does}\n{other}", later.statement.span, hint)
    error.sites = Site(later, does), Site(earlier, did)
    return error


class Findings:
    def __init__(self, subject: Subject | None, limit: int | None) -> None:
        """Without a subject to run again, the first doubt or suspicion raises Inconclusive."""
        self.subject, self.limit = subject, limit
        self.reason = ""  # the first doubt
        self.wants_data = False  # whether any doubt is about what the tensors hold
        self.warnings: dict[Hashable, str] = {}
        self._tried: set[tuple[ir.Stmt, ir.Stmt]] = set()

    def warn(self, key: Hashable, message: str, span: Span) -> None:
        self.warnings.setdefault(key, located(message, span))

    def doubt(self, reason: str) -> None:
        if self.subject is None:
            raise Inconclusive(reason)
        self.reason = self.reason or reason

    def depends_on_data(self, what: str) -> None:
        self.wants_data = True
        self.doubt(f"{what} depends on data")

    def unordered(self, earlier: Event, later: Event, error: Callable[[], Error]) -> None:
        """Nothing was found that keeps `later` after `earlier`. Raise the error if it can indeed come first."""
        if replay := self._replay(earlier, later):
            if replay.reaches():
                raise error()
        self.doubt(f"no ordering was found between {earlier.statement.span} and {later.statement.span}")

    def missable(self, wait: Event, signal: Event) -> None:
        """A signal might spoil the value before the wait sees it. Raise DeadlockError if that can happen."""
        if replay := self._replay(wait, signal):
            replay.finish()
        self.doubt(f"the signal at {signal.statement.span} may overtake the wait at {wait.statement.span}")

    def _replay(self, earlier: Event, later: Event) -> _Replay | None:
        pair = earlier.statement, later.statement
        if self.subject is None or pair in self._tried or len(self._tried) >= _MOST_REPLAYS:
            return None
        self._tried.add(pair)
        return _Replay(self.subject, earlier, later, self.limit)


class _Held:
    """A stream that ends early, until it is let go."""

    def __init__(self, stream: Stream, events: int) -> None:
        self.stream, self.left = stream, events

    def __iter__(self) -> Iterator[Event | None]:
        return self

    def __next__(self) -> Event | None:
        if self.left == 0:
            raise StopIteration
        event = next(self.stream)
        self.left -= event is not None
        return event


class _Replay:
    """Another order of a launch, in which one thread stops just before the earlier of two events."""

    def __init__(self, subject: Subject, earlier: Event, later: Event, limit: int | None) -> None:
        launch, threads = subject.launch, subject.threads
        before = self.goal = 0  # how many events of their own threads precede the two
        for event in Machine(launch, threads, subject.streams()).run():
            if event.index == later.index:
                break
            before += event.thread is earlier.thread and event.index < earlier.index
            self.goal += event.thread is later.thread
        self.slow, self.fast = earlier.thread, later.thread
        streams = subject.streams()
        self.held = streams[self.slow.number] = _Held(streams[self.slow.number], before)
        # A shared load need not wait for its group, so it must not keep the other threads back here.
        self.machine = Machine(launch, threads, streams, limit, groups_wait=False)

    def reaches(self) -> bool:
        """Whether the later event happens all the same."""
        try:
            for event in self.machine.run():
                if event.thread is self.fast:
                    if not self.goal:
                        return True
                    self.goal -= 1
        except Incomplete:
            pass
        return False

    def finish(self) -> None:
        """Let the others get as far as they can, then the held thread too. Raise DeadlockError if they get stuck."""
        try:
            for _ in self.machine.run():
                pass
            self.held.left = -1
            self.machine.ready.append(self.machine.states[self.slow])
            for _ in self.machine.run():
                pass
        except Incomplete:
            return
        if self.machine.blocked():
            raise explain(self.machine, look_ahead=True)
