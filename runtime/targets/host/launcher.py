"""Building a kernel for the host, and running it on the native scheduler."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

from corelane.codegen.host.cpu import Cpu, cpu_count, find_cpu
from corelane.codegen.host.loading import Scheduler
from corelane.codegen.host.records import LOG, LOG_BYTES, MOST_THREADS, PLAN, aligned
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError
from corelane.dataflow.ir import expressions as ex
from corelane.runtime import cache as disk
from corelane.runtime.cache import Artifact
from corelane.runtime.targets.registry import Direct, Job, NativeExecutable, packer

_BYTES_A_NANOSECOND = 32  # of its tensors, for a first guess at how long a launch takes
_KEPT_BYTES = 512 << 20  # a larger workspace goes back to the system after its launch
_PAGE = 4096

team: ContextVar[int | None] = ContextVar("team", default=None)
"""The address of `GOMP_parallel`, while launches should borrow OpenMP's threads. Between the steps of a library that
uses those, they spin, and threads of our own would have to fight them for the CPUs."""


def cpu_of(job: Job) -> Cpu:
    return find_cpu(str(job.options.get("cpu", "native")))


def build(job: Job, listings: bool) -> Artifact:
    from corelane.codegen.host import compiler

    built = compiler.compile_kernel(job.kernel, job.aliased, cpu_of(job), listings)
    return Artifact(built.files, {"launches": built.launches}, built.notes)


@cache
def _scheduler() -> Scheduler:
    key = disk.key("host scheduler", repr(find_cpu()))
    if (artifact := disk.fetch(key)) is None:
        from corelane.codegen.host.compiler import compile_scheduler

        disk.store(key, artifact := Artifact(compile_scheduler(find_cpu())))
    return Scheduler(artifact.files["o"], find_cpu())


def _thread_count(options: Mapping[str, Any]) -> int:
    wanted = options.get("threads", os.environ.get("CORELANE_NUM_THREADS") or cpu_count())
    if not str(wanted).isdecimal() or int(wanted) < 1:
        raise ArgumentError(f"the number of threads must be a positive integer, not {wanted!r}")
    return min(int(wanted), MOST_THREADS)


class _Workspace:
    """Memory for one launch at a time. Pages are touched only when used, and stay warm for the next kernel."""

    def __init__(self, size: int) -> None:
        try:
            self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            message = f"this machine cannot give the kernel's cores {size:,} bytes: {error.strerror}"
            raise CapacityError(message) from None
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.size, self.address = size, ctypes.byref(ctypes.c_char.from_buffer(self.memory))


_idle: list[_Workspace] = []


class HostExecutable(NativeExecutable):
    prints = True

    def __init__(self, job: Job, artifact: Artifact) -> None:
        self._job, self._facts, self._run = job, artifact.facts["launches"], _scheduler().run
        self.code = _scheduler().load(artifact.files["o"], cpu_of(job))
        self._pack = packer(job.kernel).pack
        self._size = 0
        words = [len(self._facts)]
        for launch, facts in zip(job.kernel.launches, self._facts, strict=True):
            plan = self._plan(launch, facts, _thread_count(job.options))
            words += [plan[field] for field in PLAN.fields]
        self._plans = ctypes.byref((ctypes.c_uint64 * len(words))(*words))

    def _plan(self, launch: ir.Launch, facts: Mapping[str, Any], threads: int) -> dict[str, int]:
        cores = math.prod(launch.grid)
        threads = min(threads, cores)
        bulk = sum(math.prod(ex.constant(n) or 1 for n in t.shape) * t.dtype.itemsize for t in self._job.kernel.tensors)
        plan = {"step": self.code.address(facts["step"]), "cores": cores, "threads": threads}
        plan |= {"expected": min(bulk // _BYTES_A_NANOSECOND, 10**6), "isolated": facts["isolated"]}
        plan |= {f"{area}_bytes": facts[area] for area in ("frame", "marks", "data", "scratch")}
        sizes = {
            "frames": cores * facts["frame"] + facts["marks"],
            "data": facts["data"] * (threads if facts["isolated"] else cores),
            "scratch": facts["scratch"] * threads,
            "cache": facts["cache"],
        }
        end = LOG + LOG_BYTES
        for area, size in sizes.items():
            plan[area], end = end, end + aligned(size, _PAGE)
        self._size = max(self._size, end)
        return plan

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any]) -> None:
        self._launch(self._pack(*addresses, *scalars))

    def direct(self, tensors: Sequence[Any]) -> Direct:
        return self._launch

    def _launch(self, arguments: bytes) -> None:
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.size < self._size:
            workspace = None  # the old one is unmapped first
            workspace = _Workspace(self._size)
        try:
            borrowed = None if (address := team.get()) is None else ctypes.c_void_p(address)
            if self._run(self._plans, arguments, workspace.address, borrowed):
                from corelane.runtime.targets.host.reports import report

                report(self._job.prepared().kernel, self._facts, workspace.memory, self.prints)
        finally:
            if workspace.size <= _KEPT_BYTES and len(_idle) < 2:
                _idle.append(workspace)
