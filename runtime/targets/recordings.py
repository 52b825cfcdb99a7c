"""What a measured run leaves: its logs of time stamps, laid out for a target to fill, and read back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from corelane.codegen.llvm.stamps import END, HEADER_WORDS, LAST, NEXT, PROCESSOR_SHIFT, Track
from corelane.dataflow import ir

Array = np.ndarray[Any, Any]

STAMPS = 200_000
"""How many stamps of a kernel are kept one by one."""

LEAST_RECORDS = 4  # of a log


class Log(NamedTuple):
    """One track's stamps on one core."""

    marks: Array
    times: Array  # in the recording's unit, from any moment that the whole launch agrees on
    processors: Array
    lost: Array  # for each mark, the number of later stamps
    lost_time: Array  # and the time that those account for

    @property
    def end(self) -> float:
        return float(self.times[-1] + self.lost_time.sum())

    def retimed(self, scale: float, shift: float = 0.0) -> Log:
        return self._replace(times=self.times * scale + shift, lost_time=self.lost_time * scale)


class LaunchLogs(NamedTuple):
    tracks: Sequence[Track]  # first one for each program, in order
    logs: Sequence[Log]  # by core, and then by track

    @property
    def start(self) -> float:
        return min((float(log.times[0]) for log in self.logs), default=0.0)

    @property
    def length(self) -> float:
        return max((log.end for log in self.logs), default=0.0) - self.start


@dataclass
class Recording:
    kernel: ir.Kernel  # with the programs that ran. The marks name its statements
    scalars: Sequence[int | float]
    launches: Sequence[LaunchLogs]
    device: str
    kind: Literal["measured", "simulated"] = "measured"
    unit: str = "ns"
    hertz: float | None = 1e9  # None: the unit is no time
    shares_processors: bool = False  # the programs of all cores take turns on those that the logs name
    seconds: tuple[float, float] | None = None  # of the whole call, from outside: with stamps, and without
    notes: list[str] = field(default_factory=list)

    @property
    def length(self) -> float:
        return sum(launch.length for launch in self.launches)


def shared_out(wanted: Sequence[int]) -> list[int]:
    """The records of each log. If there are too few, all logs get the same share, and so fill at about one time."""
    share = min(STAMPS / max(sum(wanted), 1), 1.25)
    return [max(int(count * share), LEAST_RECORDS) for count in wanted]


class Logbook:
    """The memory of some logs: all their headers, and then each one's records and totals."""

    def __init__(self, tracks: Sequence[Track], records: Sequence[int], word: type[np.unsignedinteger[Any]]) -> None:
        self._word, self._records = np.dtype(word), np.array(records, np.int64)
        sizes = 2 * (self._records + np.array([len(track.marks) for track in tracks], np.int64))
        self._ends = HEADER_WORDS * len(tracks) + np.cumsum(sizes)
        self._starts = self._ends - sizes
        self.nbytes = (HEADER_WORDS * len(tracks) + int(sizes.sum())) * self._word.itemsize

    def headers(self, words: Array) -> Array:
        return words[: HEADER_WORDS * len(self._records)].reshape(-1, HEADER_WORDS)

    def blank(self, address: int) -> Array:
        """What the memory holds before a run, if it lies at this address."""
        words, size = np.zeros(self.nbytes // self._word.itemsize, self._word), self._word.itemsize
        self.headers(words)[:, NEXT] = address + size * self._starts
        self.headers(words)[:, END] = address + size * (self._starts + 2 * self._records)
        return words

    def read(self, words: Array, zero: int | None = None) -> list[Log]:
        """Times are counted from `zero`, or from about the earliest. The clock may have wrapped."""
        logs, size = [], self._word.itemsize
        signed = np.dtype(f"i{size}")
        for header, start, end, records in zip(
            self.headers(words), self._starts, self._ends, self._records, strict=True
        ):
            used = 2 * records - int(header[END] - header[NEXT]) // size
            (marks, times), totals = words[start : start + used].reshape(-1, 2).T, words[start + 2 * records : end]
            zero = int(header[LAST]) if zero is None else zero
            first = (times[:1] - self._word.type(zero)).view(signed)
            elapsed = np.cumsum(np.concatenate([first, np.diff(times)], dtype=np.float64))
            processors, numbers = np.divmod(marks.astype(np.int64), 1 << PROCESSOR_SHIFT)
            logs.append(Log(numbers, elapsed, processors, totals[::2].astype(np.int64), totals[1::2].astype(float)))
        return logs


def by_launch(kernel: ir.Kernel, tracks: Sequence[Sequence[Track]], logs: Sequence[Log]) -> list[LaunchLogs]:
    launches, first = [], 0
    for launch, own in zip(kernel.launches, tracks, strict=True):
        count = launch.grid[0] * launch.grid[1] * len(own)
        launches.append(LaunchLogs(own, logs[first : first + count]))
        first += count
    return launches


def every_track(kernel: ir.Kernel, tracks: Sequence[Sequence[Track]]) -> list[Track]:
    """The track of each of a kernel's logs."""
    launches = zip(kernel.launches, tracks, strict=True)
    return [track for launch, own in launches for _ in range(launch.grid[0] * launch.grid[1]) for track in own]
