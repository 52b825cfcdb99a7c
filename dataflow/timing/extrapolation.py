"""Carries the steady state of a launch's first events on to its end.

What a program does is independent of the others, so a few cores are run alone to their end to count what remains.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass

from corelane.dataflow import ir, stepping
from corelane.dataflow.ir.sharding import in_main_memory
from corelane.dataflow.machine.cost import Work, total
from corelane.dataflow.stepping.events import TooManyEvents
from corelane.dataflow.stepping.machine import threads_of
from corelane.dataflow.stepping.translation import ITERATIONS, Scalars
from corelane.dataflow.timing.schedule import Timeline

_MOST_EVENTS = 3_000_000  # of one core
_ENOUGH = 300_000  # events, after which no further core is counted
_STEADY = 16  # the fewest events of a thread that show a rate


@dataclass(frozen=True)
class Totals:
    """Of a whole launch."""

    cycles: float
    work: Work  # of all cores
    busiest: float  # the most cycles at peak rates that any one core needs
    read: float  # bytes of main memory
    written: float


@dataclass(frozen=True)
class Census:
    """What a few cores do from start to end. It does not depend on how deep the rings are."""

    lengths: dict[int, int]  # events, by thread number
    counts: list[Counter[ir.Stmt]]  # of each core: how often it computes or moves with each statement
    sharers: dict[ir.Stmt, int]


def take_census(kernel: ir.Kernel, launch: ir.Launch, scalars: Scalars) -> Census:
    rows, columns = launch.grid
    threads, census = threads_of(launch), Census({}, [], {})
    for core in dict.fromkeys([(0, 0), (rows - 1, columns - 1), (rows // 2, columns // 2)]):
        own, counts, steps = [thread for thread in threads if thread.core == core], Counter[ir.Stmt](), 0
        for thread, stream in zip(own, stepping.streams(kernel, own, scalars, tensors=frozenset()), strict=True):
            length = 0
            for event in stream:
                steps += ITERATIONS if event is None else 1
                if steps > 2 * _MOST_EVENTS:
                    raise TooManyEvents(_MOST_EVENTS * rows * columns)
                if event is not None:
                    length += 1
                    if event.kind in ("compute", "scalar", "copy", "shared_load"):
                        counts[event.statement] += 1
                    if event.kind == "shared_load" and event.cores is not None:
                        census.sharers[event.statement] = event.cores.size
            census.lengths[thread.number] = length
        census.counts.append(counts)
        if sum(census.lengths.values()) > _ENOUGH:
            break
    return census


def counted(schedule: Timeline) -> Totals:
    """The totals of a launch that was scheduled to its end."""
    programs, work = len(schedule.launch.programs), schedule.processor.work
    cores = []
    for first in range(0, len(schedule.threads), programs or 1):
        events = (event for thread in schedule.threads[first : first + programs] for event in thread)
        counts = Counter(event.statement for event in events if event.kind in ("compute", "scalar"))
        cores.append(total([work(statement).times(count) for statement, count in counts.items()]))
    busiest = max((core.ideal for core in cores), default=0.0)
    return Totals(schedule.cycles, total(cores), busiest, schedule.transfers.read, schedule.transfers.written)


def extrapolated(schedule: Timeline, census: Census, multicast: bool) -> Totals:
    """The totals of a launch of which only the first events were scheduled."""
    ends = [_end(schedule, number, length) for number, length in census.lengths.items()]
    cores, read, written = [], 0.0, 0.0
    for counts in census.counts:
        parts = []
        for s, count in counts.items():
            if isinstance(s, ir.Copy | ir.SharedLoad):
                sharers = census.sharers.get(s, 1) if multicast else 1
                read += count * s.src.nbytes / sharers * in_main_memory(s.src.memory)
                written += count * s.dst.nbytes * in_main_memory(s.dst.memory)
            else:
                parts.append(schedule.processor.work(s).times(count))
        cores.append(total(parts))
    transfers, scale = schedule.transfers, schedule.launch.grid[0] * schedule.launch.grid[1] / len(cores)
    if transfers.cache_hits:
        read *= transfers.read / (transfers.read + transfers.cache_hits)
    busiest = max(core.ideal for core in cores)
    working = (sum(schedule.least_cycles(s) * count for s, count in counts.items()) for counts in census.counts)
    cycles = max(*ends, schedule.cycles, *working)
    return Totals(cycles, total(cores).times(scale), busiest, read * scale, written * scale)


def _periods(schedule: Timeline, thread: int) -> tuple[float, float]:
    """The start and end of some whole iterations of the outermost loop that repeats on a thread's core.

    The pipeline fills at the start, and the others' traffic dies away at the end, so those are left out.
    """
    programs, times = len(schedule.launch.programs), defaultdict[object, list[float]](list)
    for events in schedule.threads[thread - thread % programs :][:programs]:
        for event in events[len(events) // 5 : len(events) * 4 // 5 + 1]:
            times[event.statement, event.kind].append(schedule.end[event.index])
    rarest = min((each for each in times.values() if each[0] < each[-1]), key=len, default=[0.0, math.inf])
    return rarest[0], rarest[-1]


def _end(schedule: Timeline, thread: int, length: int) -> float:
    events = schedule.threads[thread]
    if len(events) < _STEADY:
        return 0.0
    ends = [schedule.end[event.index] for event in events]
    early, late = _periods(schedule, thread)
    first, last = (bisect_right(ends, time) - 1 for time in (early, late))
    if not 0 <= first < last < len(events) - 1 or last - first < len(events) // 5:
        # Measure between two runs of the same statement, since most of a loop's time may go to one of its events.
        last = len(events) * 4 // 5
        first = next(n for n in range(len(events) // 5, last + 1) if events[n].statement is events[last].statement)
        first = len(events) // 5 if first == last else first
        early, late = ends[first], ends[last]
    return ends[last] + (late - early) / (last - first) * (length - 1 - last)
