"""A measured run on the host."""

from __future__ import annotations

import ctypes
import mmap
import time
from dataclasses import replace

import numpy as np

from corelane.codegen.host.compiler import compile_kernel
from corelane.codegen.host.stamps import CLOCK, StampedProgramCode
from corelane.codegen.llvm.stamps import LOGS
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext, run_passes
from corelane.dataflow.passes.marks import note_origins
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.overlaps import stretches
from corelane.runtime.memory.tensors import layout_of
from corelane.runtime.targets.host.launcher import HostExecutable, cpu_of
from corelane.runtime.targets.measurable import Call
from corelane.runtime.targets.recordings import Log, Logbook, Recording
from corelane.runtime.targets.registry import Executable, Job
from corelane.runtime.targets.trials import Bench

_ALIGNMENT = 4096  # a copy lies in its pages as its tensor does


class _Copies:
    """Of the tensors that a kernel writes, and of those that overlap them."""

    def __init__(self, job: Job, call: Call) -> None:
        written = walk.written_tensors(*job.kernel.launches)
        self.addresses = list(call.addresses)
        self._memories, self._moves = [], []
        for start, end, tensors in stretches(call.addresses, list(map(layout_of, call.tensors))):
            if any(job.kernel.tensors[n] in written for n in tensors):
                self._memories.append(memory := np.empty(end - start + _ALIGNMENT, np.uint8))
                to = memory.ctypes.data + (start - memory.ctypes.data) % _ALIGNMENT
                self._moves.append((to, start, end - start))
                for n in tensors:
                    self.addresses[n] += to - start

    def refresh(self) -> None:
        for move in self._moves:
            ctypes.memmove(*move)


class _HostBench(Bench):
    def __init__(self, job: Job, call: Call, plain: HostExecutable, stamped: HostExecutable) -> None:
        self._call, self._copies, self._plain, self._stamped = call, _Copies(job, call), plain, stamped
        plain.prints = stamped.prints = False
        self._clock = ctypes.PYFUNCTYPE(ctypes.c_int64)(stamped.code.address(CLOCK))
        self._first = self._moment()

    def _moment(self) -> tuple[int, float]:
        """The stamps' ticks and the system's nanoseconds, from the try that was least disturbed."""
        tries = [(time.perf_counter_ns(), self._clock(), time.perf_counter_ns()) for _ in range(8)]
        before, ticks, after = min(tries, key=lambda one: one[2] - one[0])
        return ticks, (before + after) / 2

    def _timed(self, executable: HostExecutable, *more: int) -> float:
        self._copies.refresh()
        start = time.perf_counter()
        executable(self._copies.addresses, [*self._call.scalars, *more], ())
        return time.perf_counter() - start

    def plain(self) -> float:
        return self._timed(self._plain)

    def stamped(self, book: Logbook) -> tuple[float, list[Log]]:
        words = np.frombuffer(mmap.mmap(-1, max(book.nbytes, 8)), np.uint64, book.nbytes // 8)  # a header to a line
        words[:] = book.blank(words.ctypes.data)
        seconds, (ticks, now) = self._timed(self._stamped, words.ctypes.data), self._moment()
        tick = (now - self._first[1]) / max(ticks - self._first[0], 1)
        return seconds, [log.retimed(tick) for log in book.read(words)]


def measure(job: Job, plain: Executable, call: Call, device: str) -> Recording:
    assert isinstance(plain, HostExecutable)
    kernel = replace(run_passes(job.kernel, [note_origins], PassContext()), scalars=(*job.kernel.scalars, LOGS))
    built = compile_kernel(kernel, job.aliased, cpu_of(job), False, StampedProgramCode)
    stamped = HostExecutable(replace(job, kernel=kernel), Artifact(built.files, {"launches": built.launches}))
    tracks = [[code.track for code in codes if isinstance(code, StampedProgramCode)] for codes in built.programs]
    launches, seconds, note = _HostBench(job, call, plain, stamped).trials(kernel, tracks)
    threads = max((int(log.processors.max()) + 1 for launch in launches for log in launch.logs), default=1)
    sharing = f"The cores took turns on {threads} thread{'s' * (threads > 1)}, so a wait includes the others' turns."
    return Recording(
        job.kernel, call.scalars, launches, device, shares_processors=True, seconds=seconds, notes=[note, sharing]
    )
