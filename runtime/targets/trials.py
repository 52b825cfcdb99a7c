"""Measuring on a real device: runs with and without stamps in turn, of which the quickest are kept."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corelane.codegen.llvm.stamps import Track
from corelane.dataflow import ir
from corelane.runtime.targets import recordings
from corelane.runtime.targets.recordings import LaunchLogs, Log, Logbook

RUNS, SECONDS = 8, 1.0  # the most runs of each kind, and the time after which no further one starts


class Trials(NamedTuple):
    launches: list[LaunchLogs]
    seconds: tuple[float, float]  # with stamps, and without
    note: str


class Bench(ABC):
    """A kernel in both forms, on copies of the tensors that it writes. Every run starts from their given values."""

    word: type[np.unsignedinteger[Any]] = np.uint64  # of its logs

    @abstractmethod
    def plain(self) -> float:
        """Run it as users do, and give its seconds."""

    @abstractmethod
    def stamped(self, book: Logbook) -> tuple[float, list[Log]]: ...

    def trials(self, kernel: ir.Kernel, tracks: Sequence[Sequence[Track]]) -> Trials:
        """The first run warms the caches, and counts each log's stamps."""
        every = recordings.every_track(kernel, tracks)
        _, logs = self.stamped(Logbook(every, [recordings.LEAST_RECORDS] * len(every), self.word))
        book = Logbook(every, recordings.shared_out([len(log.marks) + log.lost.sum() for log in logs]), self.word)
        least, plain, runs, deadline = math.inf, self.plain(), 0, time.monotonic() + SECONDS
        while not runs or (runs < RUNS and time.monotonic() < deadline):
            seconds, found = self.stamped(book)
            if seconds < least:
                least, logs = seconds, found
            plain, runs = min(plain, self.plain()), runs + 1
        which = f"the quickest of {runs} runs" if runs > 1 else "one run"
        note = f"This is {which} with warm caches, on copies of the tensors that the kernel writes."
        return Trials(recordings.by_launch(kernel, tracks, logs), (least, plain), note)
