"""A GPU: its context, its loaded code, and the place where its kernels report a failure."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cached_property
from typing import NamedTuple

from corelane.codegen.cuda.frame import REPORT_VALUES
from corelane.dataflow import ir
from corelane.dataflow.errors import DeviceError, Error
from corelane.runtime.targets.cuda import driver, reports

_RELAXED_CAPTURE, _PORTABLE_AND_MAPPED = 2, 3
_PINNED, _ON_DEVICE, _RELEASE_THRESHOLD = 1, 1, 4  # of a memory pool
_KEPT_BYTES = 512 << 20  # of workspaces, between launches
_REMEMBERED = 4096  # kernels whose failures can still be explained

_lock = threading.RLock()
_opened: dict[int, Gpu] = {}
_kernels: dict[int, tuple[ir.Kernel, float]] = {}
_numbers = itertools.count(1)
os.register_at_fork(after_in_child=_opened.clear)  # a child inherits neither contexts nor the memory of reports


class Properties(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    cache_bytes: int


def properties(ordinal: int) -> Properties:
    """These need no context, which costs a device much memory."""
    handle, name = driver.fetch(c_int, "cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), handle)
    major, minor, *rest = (driver.fetch(c_int, "cuDeviceGetAttribute", n, handle) for n in (75, 76, 16, 97, 38))
    return Properties(name.value.decode(), (major, minor), *rest)


def default_ordinal() -> int:
    """torch's current device if it has one, else the first."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def enrol(kernel: ir.Kernel, timeout: float) -> int:
    """The number by which a kernel's code names it in a report."""
    with _lock:
        _kernels[number := next(_numbers)] = kernel, timeout
        _kernels.pop(number - _REMEMBERED, None)
    return number


def device(ordinal: int) -> Gpu:
    with _lock:
        if ordinal not in _opened:
            _opened[ordinal] = Gpu(ordinal)
        return _opened[ordinal]


def synchronize() -> None:
    """Wait for every GPU that has run a kernel, and raise the error of a kernel that failed."""
    for each in list(_opened.values()):
        each.synchronize()


@atexit.register
def _tell_unseen_failures() -> None:
    for each in _opened.values():
        if each.report[0]:
            error = each.failure()
            print(f"A GPU kernel failed, and nothing ran after it.\n{type(error).__name__}: {error}", file=sys.stderr)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.properties = ordinal, properties(ordinal)
        if self.properties.capability < (8, 0):
            name, (major, minor) = self.properties[:2]
            raise DeviceError(f"the {name} has compute capability {major}.{minor}, and 8.0 or more is needed")
        handle = driver.fetch(c_int, "cuDeviceGet", ordinal)
        self._context = c_void_p(driver.fetch(c_void_p, "cuDevicePrimaryCtxRetain", handle))  # the one torch uses
        self._modules: dict[bytes, c_void_p] = {}
        kind = ctypes.c_int64 * (3 + REPORT_VALUES)
        with self.current():
            # The report is in host memory, so that looking at it before every launch costs nothing.
            address = driver.fetch(c_void_p, "cuMemHostAlloc", c_size_t(ctypes.sizeof(kind)), _PORTABLE_AND_MAPPED)
            self.report = kind.from_address(address)
            self.status = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(16))
            self._reset()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make its context this thread's, and allow calls that a graph capture would otherwise take offence at."""
        mode = c_int(_RELAXED_CAPTURE)
        driver.call("cuCtxPushCurrent_v2", self._context)
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            driver.library().cuThreadExchangeStreamCaptureMode(byref(mode))
            driver.library().cuCtxPopCurrent_v2(byref(c_void_p()))

    @cached_property
    def pool(self) -> c_void_p:
        """The default one gives its memory back at every synchronisation, and its settings are the whole process's."""
        description = (c_int * 22)(_PINNED, 0, _ON_DEVICE, self.ordinal)  # a CUmemPoolProps
        pool = c_void_p(driver.fetch(c_void_p, "cuMemPoolCreate", description))
        driver.call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, byref(c_uint64(_KEPT_BYTES)))
        return pool

    def borrow(self, nbytes: int, stream: c_void_p) -> c_uint64:
        """Memory for what the stream does next. The context must be current."""
        return c_uint64(driver.fetch(c_uint64, "cuMemAllocFromPoolAsync", c_size_t(nbytes), self.pool, stream))

    def _reset(self) -> None:
        self.report[0] = 0
        words = (c_uint64 * 2)(0, ctypes.addressof(self.report))
        driver.call("cuMemcpyHtoD_v2", c_uint64(self.status), words, c_size_t(16))
        driver.call("cuStreamSynchronize", None)

    def failure(self) -> Error:
        number, site, core, *values = self.report
        if number not in _kernels:
            return DeviceError("a kernel that was loaded long ago failed on the GPU")
        return reports.failure(*_kernels[number], site, core, values)

    def synchronize(self) -> None:
        with _lock, self.current():
            driver.call("cuCtxSynchronize")
            if self.report[0]:
                error = self.failure()
                self._reset()
                raise error

    def module(self, ptx: bytes) -> c_void_p:
        """Code stays loaded, since a graph may launch it at any time. The context must be current."""
        key = hashlib.sha256(ptx).digest()
        with _lock:
            if key not in self._modules:
                self._modules[key] = driver.load_module(ptx)
            return self._modules[key]
