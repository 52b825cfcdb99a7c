"""A device that ttnn has opened: the chip as Metalium has set it up, and the host's way into its cores."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import time
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips
from corelane.dataflow.errors import ArgumentError, DeviceError
from corelane.dataflow.ir.sharding import Core
from corelane.runtime.targets.tensix.devices import Driver, Libttsim, Place
from corelane.runtime.targets.tensix.resets import Request

RELEASES = ("0.81.1",)
"""Those of ttnn that the loaders were tested with. The extra `ttnn` pins the same."""

_WALL_CLOCK = 0xFFB121F0
_CHIPS = {"WORMHOLE_B0": chips.WORMHOLE, "BLACKHOLE": chips.BLACKHOLE}


@cache
def library() -> Any:
    """The ttnn that the user has imported."""
    try:
        release = importlib.metadata.version("ttnn")
    except importlib.metadata.PackageNotFoundError:
        release = "of no known release"
    if release not in RELEASES:
        raise DeviceError(
            f"Corelane runs inside ttnn {' or '.join(RELEASES)}, and this is ttnn {release}",
            hint=f"Its loaders use ttnn's internals. pip install ttnn=={RELEASES[-1]}",
        )
    return sys.modules["ttnn"]


class Host:
    """It answers the requests that a `Connection` does, so that one monitor serves both."""

    name, stride = "ttnn", 100

    def __init__(self, handle: Any) -> None:
        ttnn = self.ttnn = library()
        if handle.get_num_devices() != 1:
            raise ArgumentError(f"it lies on {handle.get_num_devices()} chips, and a kernel runs on one")
        if handle.arch().name not in _CHIPS:
            raise ArgumentError(f"there is no target for its chip, a {handle.arch().name}")
        self.handle, (self._number,), self._cluster = handle, handle.get_device_ids(), ttnn._ttnn.cluster
        self._is_simulated = bool(os.environ.get("TT_METAL_SIMULATOR"))
        self.patience = (Libttsim if self._is_simulated else Driver).patience
        grid, banks = handle.compute_with_storage_grid_size(), self._cluster.get_dram_bank_table(self._number)
        self.chip = _CHIPS[handle.arch().name]._replace(
            columns=tuple(handle.worker_core_from_logical_core(ttnn.CoreCoord(x, 0)).x for x in range(grid.x)),
            rows=tuple(handle.worker_core_from_logical_core(ttnn.CoreCoord(0, y)).y for y in range(grid.y)),
            dram_banks=tuple((bank["noc_x"], bank["noc_y"]) for bank in banks),
            bank_offsets=tuple(bank["base_addr"] for bank in banks),
            guest=chips.Guest(ttnn.get_allocator_base_address(handle, ttnn.BufferType.L1)),
        )
        if os.path.isdir(os.environ.get("TT_METAL_SIMULATOR", "")):  # wolfpine's own server, whose packers cannot add
            self.chip = self.chip._replace(coprocessor=self.chip.coprocessor._replace(accumulation=None))
        self.label = f"{self.chip.title.lower()}:ttnn{self._number}:{grid.y}x{grid.x}"
        self.images: dict[object, Any] = {}  # the tensors that hold launches' code. They go with the device

    def __call__(self, requests: Sequence[Request]) -> list[Any]:
        return [getattr(self, method)(*arguments) for method, *arguments in requests]

    def read(self, place: Place, address: int, size: int) -> bytes:
        return bytes(self._cluster.read_from_core(self._number, *place, address, size))

    def write(self, place: Place, address: int, data: bytes) -> None:
        self._cluster.write_to_core(self._number, *place, address, data)

    def advance(self, clocks: int) -> None:
        if not self._is_simulated:
            time.sleep(clocks * 1e-7)  # far longer than they take
            return
        start = self._clock()
        for _ in range(clocks):  # the driver gives a simulator at least one clock for each read
            if (self._clock() - start) & 0xFFFFFFFF >= clocks:
                return

    def _clock(self) -> int:
        return int.from_bytes(self.read(self.chip.worker(0, 0), _WALL_CLOCK, 4), "little")

    def stored(self, words: np.ndarray[Any, Any], memory: Any) -> Any:
        """A matrix of int32, with a page for each row."""
        return self.ttnn.Tensor(words, self.ttnn.int32, self.handle, self.ttnn.ROW_MAJOR_LAYOUT, memory)

    @cached_property
    def l1_banks(self) -> tuple[Core, ...]:
        """The order in which an interleaved tensor's pages go round the cores. ttnn does not say, so we look."""
        cores = list(product(range(self.chip.grid[0]), range(self.chip.grid[1])))
        numbers = np.arange(len(cores), dtype=np.int32).repeat(16).reshape(len(cores), 16)
        probe = self.stored(numbers, self.ttnn.L1_MEMORY_CONFIG)
        self.ttnn.synchronize_device(self.handle)
        found = {self.read(self.chip.worker(*core), probe.buffer_address(), 4): core for core in cores}
        if set(found) != {number.tobytes() for number in numbers[:, 0]}:
            raise DeviceError("ttnn interleaves L1 over other cores than those that compute", hint="Shard the tensor.")
        return tuple(found[number.tobytes()] for number in numbers[:, 0])


_hosts: dict[int, Host] = {}


def host_of(handle: Any) -> Host:
    """A device that is closed and opened again has a new number."""
    if (number := handle.id()) not in _hosts:
        host = Host(handle)
        for stale in [old for old, other in _hosts.items() if other._number == host._number]:
            del _hosts[stale]
        _hosts[number] = host
    return _hosts[number]
