"""A measured run on a GPU. All of it is on the default stream, once the device has finished what it was doing."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_float, c_size_t, c_uint64, c_void_p
from dataclasses import replace

import numpy as np

from corelane.codegen.cuda import stamps
from corelane.codegen.cuda.plan import Context
from corelane.codegen.llvm.stamps import Track
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import walk
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.overlaps import stretches
from corelane.runtime.memory.tensors import layout_of
from corelane.runtime.targets.cuda import building, devices, driver, staging
from corelane.runtime.targets.cuda.devices import Gpu
from corelane.runtime.targets.cuda.launcher import Loaded, device_of
from corelane.runtime.targets.measurable import Call
from corelane.runtime.targets.recordings import Array, Log, Logbook, Recording
from corelane.runtime.targets.registry import Executable, Job
from corelane.runtime.targets.trials import Bench

_ALIGNMENT = 256  # a copy is aligned as its tensor is, so it gets the same code
_LONGEST = 1.0  # seconds of one launch, in which a cycle counter of 32 bits cannot wrap


class _StampedLoaded(Loaded):
    """It is built when its tensors are known, for just those."""

    tracks: list[list[Track]]

    def __init__(self, job: Job) -> None:
        super().__init__(job, Artifact({}, {"architecture": None}))

    def _variant(self, context: Context) -> Artifact:
        code, self.tracks = stamps.generate(context)
        return Artifact(code.files, {"launches": code.launches})


def in_nanoseconds(logs: Sequence[Log], headers: Array, programs: int) -> list[Log]:
    """One launch's logs, from their multiprocessors' cycles. A core's programs share a counter, and stay in step."""
    if not logs:
        return []
    began, ended = (headers.view(np.int64)[:, word // 2] for word in (stamps.BEGAN, stamps.ENDED))
    cycle = float((ended - began).sum()) / max(sum(log.end - log.times[0] for log in logs), 1)
    retimed, zero = [], int(began.min())
    for number, log in enumerate(logs):
        first = number - number % programs
        later = (log.times[0] - logs[first].times[0] + 2**31) % 2**32 - 2**31
        retimed.append(log.retimed(cycle, int(began[first]) - zero + (later - log.times[0]) * cycle))
    return retimed


class _GpuBench(Bench):
    word = np.uint32

    def __init__(
        self, device: Gpu, kernel: ir.Kernel, call: Call, plain: Loaded, stamped: Loaded, owned: ExitStack
    ) -> None:
        self._device, self._kernel, self._plain, self._stamped, self._owned = device, kernel, plain, stamped, owned
        self._events = [c_void_p(driver.fetch(c_void_p, "cuEventCreate", 0)) for _ in range(2)]
        for event in self._events:
            owned.callback(driver.library().cuEventDestroy_v2, event)
        layouts, given = list(map(layout_of, call.tensors)), call.addresses
        if device_of(call.tensors) is None:
            given = owned.enter_context(staging.on_device(given, layouts, [False] * len(layouts)))
        written = walk.written_tensors(*kernel.launches)
        self.addresses, self._scalars, self._moves = list(given), call.scalars, []
        for start, end, tensors in stretches(given, layouts):
            if any(kernel.tensors[n] in written for n in tensors):
                to = self._allocate(end - start + 2 * _ALIGNMENT) + start % _ALIGNMENT
                self._moves.append((c_uint64(to), c_uint64(start), c_size_t(end - start)))
                for n in tensors:
                    self.addresses[n] += to - start
        self._logs: dict[Logbook, int] = {}

    def _allocate(self, nbytes: int) -> int:
        memory = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(nbytes))
        self._owned.callback(driver.library().cuMemFree_v2, c_uint64(memory))
        return memory

    def _timed(self, loaded: Loaded, *more: int) -> float:
        steps = loaded.steps(self._device, self.addresses, [*self._scalars, *more])
        for step in steps:
            step.entry.facts = {**step.entry.facts, "log": 0}  # nothing is printed
        for move in self._moves:
            driver.call("cuMemcpyDtoD_v2", *move)
        driver.call("cuEventRecord", self._events[0], None)
        for step in steps:
            step.run(0)
        driver.call("cuEventRecord", self._events[1], None)
        self._device.synchronize()
        return driver.fetch(c_float, "cuEventElapsedTime", *self._events) / 1e3

    def plain(self) -> float:
        return self._timed(self._plain)

    def stamped(self, book: Logbook) -> tuple[float, list[Log]]:
        if book not in self._logs:
            self._logs[book] = self._allocate(max(book.nbytes, 8))
        words, memory = book.blank(0), self._logs[book]
        driver.call("cuMemcpyHtoD_v2", c_uint64(memory), c_void_p(words.ctypes.data), c_size_t(book.nbytes))
        seconds = self._timed(self._stamped, memory)
        driver.call("cuMemcpyDtoH_v2", c_void_p(words.ctypes.data), c_uint64(memory), c_size_t(book.nbytes))
        logs, headers, first = book.read(words, 0), book.headers(words), 0
        for launch in self._kernel.launches:
            own = slice(first, first := first + launch.grid[0] * launch.grid[1] * len(launch.programs))
            _check_length(self._kernel, headers[own])
            logs[own] = in_nanoseconds(logs[own], headers[own], len(launch.programs))
        return seconds, logs


def _check_length(kernel: ir.Kernel, headers: Array) -> None:
    times = headers.view(np.int64)
    if (seconds := (times[:, stamps.ENDED // 2] - times[:, stamps.BEGAN // 2]).max(initial=0) / 1e9) > _LONGEST:
        message = f"a launch of `{kernel.name}` takes {seconds:.1f} s, and stamps on a GPU reach only {_LONGEST:g} s"
        raise ArgumentError(message, kernel.span, "Measure it with smaller tensors.")


def measure(job: Job, plain: Executable, call: Call) -> Recording:
    assert isinstance(plain, Loaded)
    device = device_of(call.tensors) or devices.device(devices.default_ordinal())
    as_run, noted = stamps.with_origins(building.context(job, device.properties))
    stamped = _StampedLoaded(replace(job, kernel=noted))
    device.synchronize()
    with device.current(), ExitStack() as owned:
        bench = _GpuBench(device, noted, call, plain, stamped, owned)
        stamped.steps(device, bench.addresses, [*call.scalars, 0])
        launches, seconds, note = bench.trials(noted, stamped.tracks)
    notes = [note, "A program's times are those of its first warp."]
    return Recording(as_run, call.scalars, launches, f"the {device.properties.name}", seconds=seconds, notes=notes)
