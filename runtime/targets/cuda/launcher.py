"""Launching a compiled kernel. A call with addresses and scalars that were seen before is one call of the driver."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from corelane.codegen.cuda.frame import LOG_BYTES
from corelane.codegen.cuda.plan import Context
from corelane.codegen.cuda.transfers import LONGEST_AXIS
from corelane.dataflow import ir
from corelane.dataflow.errors import CapacityError, DeviceError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer, walk
from corelane.runtime import cache as disk
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.dlpack import Imported
from corelane.runtime.memory.tensors import layout_of
from corelane.runtime.targets.cuda import building, devices, driver, reports, staging
from corelane.runtime.targets.cuda.devices import Gpu
from corelane.runtime.targets.registry import Direct, Job, NativeExecutable, packer

_REMEMBERED = 1024
_REGISTERS, _MOST_DYNAMIC_SHARED = 4, 8  # attributes of a function
_COOPERATIVE, _EARLY = 2, 6  # attributes of a launch, which has at most one
_tensor_map = lru_cache(maxsize=4096)(driver.tensor_map)
Sizes = Mapping[ir.Expr, int | float]


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        *(("grid", c_int * 3), ("block", c_int * 3), ("shared", c_int), ("stream", c_void_p)),
        *(("attributes", ctypes.POINTER(_Attribute)), ("count", c_int)),
    )


class _Entry:
    """The loaded code of one launch."""

    def __init__(self, device: Gpu, module: c_void_p, facts: Mapping[str, Any], kernel: ir.Kernel, launch: ir.Launch):
        self.facts, self._configurations = facts, dict[int, Any]()
        self.function = c_void_p(driver.fetch(c_void_p, "cuModuleGetFunction", module, facts["name"].encode()))
        driver.call("cuFuncSetAttribute", self.function, _MOST_DYNAMIC_SHARED, facts["shared"])
        # Warps that ask for more registers than their block was given would wait for ever.
        if driver.fetch(c_int, "cuFuncGetAttribute", _REGISTERS, self.function) * facts["threads"] < facts["registers"]:
            raise DeviceError("this driver gave the kernel fewer registers than it was compiled for", kernel.span)
        if facts["cooperative"]:
            sizes = facts["threads"], c_size_t(facts["shared"])
            each = driver.fetch(c_int, "cuOccupancyMaxActiveBlocksPerMultiprocessor", self.function, *sizes)
            if facts["cores"] > (most := each * device.properties.multiprocessors):
                raise CapacityError(
                    f"the cores of this {launch.grid[0]} x {launch.grid[1]} grid wait for each other, "
                    f"and the {device.properties.name} can run only {most} of them at once",
                    kernel.span,
                    f"Use a grid of at most {most} cores, or smaller buffers.",
                )

    def configuration(self, stream: int) -> Any:
        if (found := self._configurations.get(stream)) is None:
            facts = self.facts
            attribute = ctypes.pointer(_Attribute(_EARLY if facts["early"] else _COOPERATIVE, 0, (1,)))
            sizes = (facts["cores"], 1, 1), (facts["threads"], 1, 1), facts["shared"]
            found = ctypes.byref(_Configuration(*sizes, stream, attribute, facts["early"] or facts["cooperative"]))
            if len(self._configurations) < _REMEMBERED:
                self._configurations[stream] = found
        return found


class _Step:
    """An entry with its parameters packed."""

    def __init__(self, device: Gpu, kernel: ir.Kernel, entry: _Entry, words: bytes, maps: list[Any]) -> None:
        self.device, self.kernel, self.entry, self._maps = device, kernel, entry, maps
        self._words = ctypes.create_string_buffer(words)
        self.scalars = memoryview(self._words).cast("B")[len(words) - 8 * len(kernel.scalars) : len(words)]
        start = ctypes.addressof(self._words)
        self._pointers = [*range(start, start + len(words), 8), *map(ctypes.addressof, maps)]
        self._parameters = (c_void_p * len(self._pointers))(*self._pointers)
        self._launch = driver.library().cuLaunchKernelEx
        self._last: tuple[int | None, tuple[Any, ...]] = None, ()  # a stream, and the driver's arguments for it
        self.run: Callable[[int], None] = self._with_workspace if entry.facts["workspace"] else self._plainly

    def _plainly(self, stream: int) -> None:
        last, arguments = self._last
        if stream != last:
            arguments = self.entry.configuration(stream), self.entry.function, self._parameters, None
            self._last = stream, arguments
        if status := self._launch(*arguments):
            if status in (driver.INVALID_CONTEXT, driver.INVALID_HANDLE):  # cheaper than asking every time
                with self.device.current():
                    status = self._launch(*arguments)
            driver.check(status, f"launching `{self.kernel.name}`")

    def _with_workspace(self, stream: int) -> None:
        """The memory is the stream's for just this launch, so launches on other streams, and graphs, get their own."""
        facts, queue = self.entry.facts, c_void_p(stream)
        with self.device.current():
            memory = self.device.borrow(facts["workspace"], queue)
            try:
                if facts["cleared"]:
                    driver.call("cuMemsetD8Async", memory, 0, c_size_t(facts["cleared"]), queue)
                parameters = type(self._parameters)(*self._pointers)
                parameters[2] = ctypes.addressof(memory)
                driver.call("cuLaunchKernelEx", self.entry.configuration(stream), self.entry.function, parameters, None)
                if facts["log"]:
                    self._print(memory.value, queue)
            finally:
                driver.library().cuMemFreeAsync(memory, queue)

    def _print(self, memory: int, queue: c_void_p) -> None:
        driver.call("cuStreamSynchronize", queue)
        wanted = driver.fetch(c_uint64, "cuMemcpyDtoH_v2", c_uint64(memory), c_size_t(8))
        log = ctypes.create_string_buffer(min(wanted, LOG_BYTES))
        driver.call("cuMemcpyDtoH_v2", log, c_uint64(memory + self.entry.facts["log"]), c_size_t(len(log)))
        reports.show_log(self.kernel, log.raw, wanted)


def device_of(tensors: Sequence[Any]) -> Gpu | None:
    place = layout_of(tensors[0]).device if tensors else "cpu"
    return None if place == "cpu" else devices.device(int(place.partition(":")[2] or 0))


def _torchs_stream(ordinal: int) -> Callable[[], int]:
    torch = sys.modules["torch"]
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # five microseconds quicker than the public way
        return partial(quick, ordinal)
    return lambda: torch.cuda.current_stream(ordinal).cuda_stream


def _shared_stream(ordinal: int, tensors: Sequence[Any]) -> int:
    """The stream for a launch with DLPack tensors, whose libraries order their earlier work before it."""
    foreign = [tensor for tensor in tensors if isinstance(tensor, Imported)]
    if len(foreign) < len(tensors):
        stream = _torchs_stream(ordinal)()
    else:
        stream = next(filter(None, (tensor.current_stream() for tensor in foreign)), 0)
    for tensor in foreign:
        tensor.hand_to(stream)
    return stream


def _values(nodes: Sequence[ir.Expr], sizes: Sizes) -> list[int]:
    return [int(node.value if isinstance(node, ir.Const) else sizes[node]) for node in nodes]


def _word(var: ir.Var, value: int | float) -> bytes:
    if var.dtype.is_float:
        return np.array(value, var.dtype.numpy).tobytes().ljust(8, b"\0")
    return (int(value) % (1 << 64)).to_bytes(8, "little")


def _scalar_packer(scalars: Sequence[ir.Var]) -> Callable[..., bytes]:
    """Gives their words, which is one native call unless a scalar is a narrow float."""
    if any(var.dtype.is_narrow for var in scalars):
        return lambda *values: b"".join(map(_word, scalars, values))
    floats = {"float32": "f4x", "float64": "d"}
    return struct.Struct("".join(floats.get(v.dtype.name, "q" if v.dtype.kind == "int" else "Q") for v in scalars)).pack


class Loaded(NativeExecutable):
    def __init__(self, job: Job, artifact: Artifact) -> None:
        driver.library()
        self._job, self._artifact, self._kernel = job, artifact, job.kernel
        self._number = devices.enrol(job.kernel, building.timeout(job))
        written = walk.written_tensors(*job.kernel.launches)
        self._written = [tensor in written for tensor in job.kernel.tensors]
        self._packer = packer(job.kernel)
        self._calls: dict[Gpu, dict[bytes, list[Callable[[int], None]]]] = {}
        self._reusable: dict[Gpu, dict[object, list[_Step]]] = {}
        self._variants: dict[object, list[_Entry]] = {}
        sizes = walk.find([(tensor.shape, tensor.strides) for tensor in job.kernel.tensors], ir.Var)
        arguments = enumerate((*job.kernel.tensors, *job.kernel.scalars))
        self._fixed = [n for n, each in arguments if isinstance(each, ir.Tensor) or each in sizes]

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any]) -> None:
        if (device := device_of(tensors)) is None:
            self._on_copies(addresses, scalars, tensors)
        else:
            run = self.direct(tensors) or self._on(device, partial(_shared_stream, device.ordinal, tensors))
            run(self._packer.pack(*addresses, *scalars))

    def direct(self, tensors: Sequence[Any]) -> Direct | None:
        if any(isinstance(tensor, Imported) for tensor in tensors) or (device := device_of(tensors)) is None:
            return None
        return self._on(device, _torchs_stream(device.ordinal))

    def _on(self, device: Gpu, stream: Callable[[], int]) -> Direct:
        calls, count, report = self._calls.setdefault(device, {}), len(self._kernel.tensors), device.report

        def launch(arguments: bytes) -> None:
            runs = calls.get(arguments)
            if runs is None:
                if len(calls) >= _REMEMBERED:
                    calls.clear()
                values = self._packer.unpack(arguments)
                runs = calls[arguments] = [step.run for step in self.steps(device, values[:count], values[count:])]
            if report[0]:
                device.synchronize()
            for run in runs:
                run(stream())

        return self._with_new_scalars(device, stream) if len(self._fixed) < len(self._packer.format) else launch

    def _with_new_scalars(self, device: Gpu, stream: Callable[[], int]) -> Direct:
        """Steps are remembered by addresses and sizes alone. A launch takes them out while it writes its scalars in."""
        calls, count, report = self._reusable.setdefault(device, {}), len(self._kernel.tensors), device.report
        unpack, pack = self._packer.unpack, _scalar_packer(self._kernel.scalars)
        pick = itemgetter(*self._fixed) if self._fixed else len

        def launch(arguments: bytes) -> None:
            values = unpack(arguments)
            key, scalars = pick(values), values[count:]
            if (steps := calls.pop(key, None)) is None:
                if len(calls) >= _REMEMBERED:
                    calls.clear()
                steps = self.steps(device, values[:count], scalars)
            if report[0]:
                device.synchronize()
            words = pack(*scalars)
            for step in steps:
                step.scalars[:] = words
                step.run(stream())
            calls[key] = steps

        return launch

    def _on_copies(self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any]) -> None:
        device = devices.device(devices.default_ordinal())
        if device.report[0]:
            device.synchronize()
        with device.current(), staging.on_device(addresses, list(map(layout_of, tensors)), self._written) as copies:
            for step in self.steps(device, copies, scalars):
                step.run(0)
            device.synchronize()

    def steps(self, device: Gpu, addresses: Sequence[int], scalars: Sequence[int | float]) -> list[_Step]:
        kernel, sizes = self._kernel, dict[ir.Expr, int | float](zip(self._kernel.scalars, scalars, strict=True))
        faults = [_fault(*each, sizes) for each in zip(kernel.tensors, addresses, self._written, strict=True)]
        if (entries := self._variants.get(key := (device, *faults))) is None:
            entries = self._variants[key] = self._load(device, faults)
        self._warn(entries, sizes)
        words = struct.pack(f"{3 + len(addresses)}Q", device.status, self._number, 0, *addresses)
        words += b"".join(map(_word, kernel.scalars, scalars))
        steps = []
        for entry in entries:
            maps = [_map(device, kernel.tensors[n], addresses[n], sizes, boxes) for n, *boxes in entry.facts["maps"]]
            steps.append(_Step(device, kernel, entry, words, maps))
        return steps

    def _warn(self, entries: Sequence[_Entry], sizes: Sizes) -> None:
        if slow := [path for entry in entries for path in entry.facts["slow"]]:
            nbytes = sum(math.prod(_values(t.shape, sizes)) * t.dtype.itemsize for t in self._kernel.tensors)
            if nbytes >= reports.NOTICEABLE_BYTES:
                reports.warn_of_slow_paths(self._kernel, slow)
                for entry in entries:
                    entry.facts = {**entry.facts, "slow": []}

    def _load(self, device: Gpu, faults: Sequence[str]) -> list[_Entry]:
        """The kernel was built on hopes about its tensors and its device. Where they fail, it is built again."""
        artifact, context = self._artifact, building.context(self._job, device.properties)
        if any(faults) or artifact.facts["architecture"] != repr(context.architecture):
            irregular, unmapped = (
                frozenset(t.name for t, fault in zip(self._kernel.tensors, faults, strict=True) if fault == kind)
                for kind in ("irregular", "unmapped")
            )
            artifact = self._variant(replace(context, irregular=irregular, unmapped=unmapped))
        with device.current():
            module = device.module(artifact.files["ptx"])
            launches = zip(artifact.facts["launches"], self._kernel.launches, strict=True)
            return [_Entry(device, module, facts, self._kernel, launch) for facts, launch in launches]

    def _variant(self, context: Context) -> Artifact:
        tensors = map(sorted, (context.aliased, context.irregular, context.unmapped))
        choices = repr((context.architecture, context.timeout, *tensors))
        key = disk.key("cuda variant", choices, printer.kernel(self._kernel))
        if (stored := disk.fetch(key)) is None:
            disk.store(key, stored := building.artifact(context))
        return stored


def _fault(tensor: ir.Tensor, address: int, written: bool, sizes: Sizes) -> str:
    """Whether a tensor rules out vector accesses ("irregular") or only TMA ("unmapped"), as compiling could not see."""
    if ex.ONE not in tensor.strides:
        return ""
    item, fault = tensor.dtype.itemsize, "irregular" if address % 16 else ""
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        if isinstance(stride, ir.Var) and size != ex.ONE:
            if sizes[stride] * item % 16:
                return "irregular"
            fault = fault or ("" if 0 < sizes[stride] * item < 1 << 40 else "unmapped")
        if isinstance(size, ir.Var):
            ragged = written and stride == ex.ONE and sizes[size] * item % 16
            fault = fault or ("" if 0 < sizes[size] < LONGEST_AXIS and not ragged else "unmapped")
    return fault


def _map(device: Gpu, tensor: ir.Tensor, address: int, sizes: Sizes, boxes: Sequence[Any]) -> Any:
    axes, box, swizzle, folded = boxes
    item, shape, steps = tensor.dtype.itemsize, _values(tensor.shape, sizes), _values(tensor.strides, sizes)
    lengths = [shape[axis] for axis in axes]
    strides = [steps[axis] * item if shape[axis] > 1 else 16 for axis in axes[1:]]
    if folded:
        lengths, strides, box = [box[0], *lengths[1:], lengths[0] // box[0]], [*strides, box[0] * item], [*box, folded]
    description = address, item, tuple(lengths), tuple(strides), tuple(box), swizzle
    try:
        return _tensor_map(*description)
    except DeviceError:  # this thread may have no context
        with device.current():
            return _tensor_map(*description)
