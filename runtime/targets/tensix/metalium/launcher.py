"""One call of a kernel on ttnn's tensors: each launch is a `ttnn.generic_op`, which the host then watches."""

from __future__ import annotations

import struct
import time
import weakref
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips, mailbox, startup
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CapacityError, DeviceError
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.planes import PlaneView
from corelane.runtime.memory.resident import count_traffic
from corelane.runtime.targets.registry import Job
from corelane.runtime.targets.tensix.images import LaunchImage, packed_arguments
from corelane.runtime.targets.tensix.metalium import loaders
from corelane.runtime.targets.tensix.metalium.devices import Host
from corelane.runtime.targets.tensix.metalium.tensors import Borrowed
from corelane.runtime.targets.tensix.monitor import Monitor
from corelane.runtime.targets.tensix.resets import RESET_HINT, Request

_ALIGNMENT, _PAGE = 64, 2048
_QUIET_CLOCKS, _STOPPING_SECONDS = 2000, 60
_serials = count(int(time.time()) & 0xFFFFFF)  # so that another process is unlikely to have left the same in L1


def _rounded(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit


class GuestLaunch:
    def __init__(self, chip: chips.Chip, kernel: ir.Kernel, image: LaunchImage) -> None:
        self.chip, self.kernel, self.image, self.base = chip, kernel, image, mailbox.moved(chip, mailbox.STATUS)
        self.words = mailbox.GuestWords(image.facts["guest"])
        control = image.control((0, 0), b"")
        control = control.ljust(_rounded(len(control)), b"\0")
        start, code, entries = _rounded(image.end), bytearray(), [0] * len(chip.harts)
        for each in image.codes:
            assert each.stack is not None
            entries[each.hart.number] = start + len(code)
            text, main = each.object.relocated(start + len(code) + startup.ENTER_BYTES)
            code += startup.enter(self.words.frame(each.hart.number), each.stack, main) + text
        code += bytes(-len(code) % _ALIGNMENT)
        self.content, self.l1_bytes = control + code, _rounded(start + len(code) - self.base, _PAGE)
        self._places = (self.base, len(control), start, len(code), *entries, self.words.left(chips.NCRISC))

    def _uploaded(self, host: Host) -> Any:
        if (key := id(self)) not in host.images:
            host.images[key] = host.stored(
                np.frombuffer(self.content, np.int32)[None].copy(), host.ttnn.DRAM_MEMORY_CONFIG
            )
            weakref.finalize(self, host.images.pop, key, None).atexit = False
            count_traffic(code=len(self.content))
        return host.images[key]

    def _program(self, ttnn: Any, orders: Sequence[int]) -> Any:
        rows, columns = self.image.grid
        cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(columns - 1, rows - 1))])
        inline, processors = ttnn.KernelDescriptor.SourceType.SOURCE_CODE, ttnn.DataMovementProcessor
        leading = ttnn.DataMovementConfigDescriptor(processors.RISCV_0, ttnn.NOC.NOC_0)
        following = ttnn.DataMovementConfigDescriptor(processors.RISCV_1, ttnn.NOC.NOC_1)
        return ttnn.ProgramDescriptor(
            kernels=[
                ttnn.KernelDescriptor(loaders.LEADER, inline, cores, common_runtime_args=list(orders), config=leading),
                ttnn.KernelDescriptor(loaders.FOLLOWER, inline, cores, config=following),
                ttnn.KernelDescriptor(loaders.COMPUTE, inline, cores, config=ttnn.ComputeConfigDescriptor()),
            ],
            semaphores=[
                ttnn.SemaphoreDescriptor(id=number, core_ranges=cores, initial_value=0)
                for number in range(loaders.SEMAPHORES)
            ],
            # One circular buffer covers all that we use, so that Metalium keeps its tensors out of it.
            cbs=[ttnn.CBDescriptor(self.l1_bytes, cores, [ttnn.CBFormatDescriptor(0, ttnn.bfloat16, _PAGE)])],
        )

    def run(self, host: Host, tensors: Sequence[Any], arguments: bytes) -> None:
        ttnn, image, serial = host.ttnn, self._uploaded(host), next(_serials)
        words = struct.unpack(f"<{len(arguments) // 4}I", arguments)
        start = mailbox.moved(self.chip, mailbox.ARGUMENTS)
        fields = (image.buffer_address(), *self._places, self.words.stamp, serial, *self.image.grid, start, len(words))
        program = self._program(ttnn, (*loaders.Orders(*fields), *words))
        is_traced = ttnn._ttnn.device.is_trace_capture_active(host.handle)
        if is_traced and any(site["kind"] == "print" for site in self.image.facts["sites"]):
            raise ArgumentError(f"`{self.kernel.name}` prints, so a trace cannot replay it", self.kernel.span)
        if not is_traced:
            ttnn.synchronize_device(host.handle)  # or the time-outs would run while earlier operations do
        try:
            ttnn.generic_op([image, *tensors], program)
        except RuntimeError as error:
            raise self._refusal(error) from error
        if not is_traced:
            self._watch(host, serial)

    def _refusal(self, error: RuntimeError) -> Exception:
        if "circular buffer" not in str(error):
            return DeviceError(f"ttnn could not launch `{self.kernel.name}`: {str(error).partition('backtrace')[0]}")
        return CapacityError(
            f"`{self.kernel.name}` needs {self.l1_bytes:,} bytes of L1 on each core, with its code, "
            "and ttnn's firmware and tensors leave less",
            self.kernel.span,
            "Deallocate tensors that are in L1, or use smaller blocks.",
        )

    def _on_all(self, method: str, *arguments: object) -> list[Request]:
        return [(method, self.chip.worker(*core), *arguments) for core in self.image.cores]

    def _until(self, host: Host, address: int, wanted: bytes, what: str) -> None:
        deadline = time.monotonic() + _STOPPING_SECONDS
        while any(word != wanted for word in host(self._on_all("read", address, len(wanted)))):
            if time.monotonic() > deadline:
                raise DeviceError(f"the cores of `{self.kernel.name}` do not {what}", self.kernel.span, RESET_HINT)
            host.advance(host.stride)

    def _watch(self, host: Host, serial: int) -> None:
        self._until(host, self.words.stamp, struct.pack("<I", serial), "start")
        try:
            Monitor(self.chip, host, self.kernel, self.image.cores, self.image.facts).run()
        except BaseException:
            self._stop(host)
            raise
        self.image.count_traffic(host(self._on_all("read", *self.image.traffic)))

    def _stop(self, host: Host) -> None:
        """Send all processors back to Metalium, so that the device and its tensors outlive an error.

        They must first come to rest: one that left early could leave another waiting inside the Tensix unit.
        """
        before, deadline = None, time.monotonic() + _STOPPING_SECONDS
        while time.monotonic() < deadline:
            now = host(self._on_all("read", self.base, 4 * len(self.chip.harts)))
            running = any(
                word & 0xFFFF == mailbox.RUNNING for core in now for (word,) in struct.iter_unpack("<I", core)
            )
            if now == before and not running:
                break
            before = now
            host.advance(_QUIET_CLOCKS)
        host(self._on_all("write", self.words.stop, struct.pack("<I", 1)))
        for code in self.image.codes:
            self._until(host, self.words.left(code.hart.number), struct.pack("<I", 1), "stop")


class GuestExecutable:
    def __init__(self, chip: chips.Chip, job: Job, artifact: Artifact) -> None:
        self.kernel, launches = job.kernel, zip(job.kernel.launches, artifact.facts["launches"], strict=True)
        images = (LaunchImage(chip, launch, facts, artifact.files) for launch, facts in launches)
        self.launches = [GuestLaunch(chip, job.kernel, image) for image in images]

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], objects: Sequence[Any]) -> None:
        for tensor, item in zip(self.kernel.tensors, objects, strict=True):
            if isinstance(item, PlaneView):
                hint = "Let a data-movement program copy it, and the compute program use the blocks."
                raise ArgumentError(
                    f"the chip cannot use the block floats of `{tensor.name}` as this kernel does", hint=hint
                )
            if not isinstance(item, Borrowed):
                raise ArgumentError(
                    f"`{tensor.name}` is not a ttnn tensor, as others are", hint="Use ttnn.from_torch()."
                )
        arguments = packed_arguments(self.kernel, [item.start for item in objects], scalars)
        for launch in self.launches:
            launch.run(objects[0].host, [item.source for item in objects], arguments)
