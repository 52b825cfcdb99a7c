"""The things that run Tensix code, behind three calls. Each lives in a process of its own: see `connection`."""

from __future__ import annotations

import ctypes
import importlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from corelane.codegen.tensix import chips, mailbox
from corelane.dataflow.errors import DeviceError
from corelane.runtime.targets.tensix import amendments
from corelane.runtime.targets.tensix.cards import Card

Place = tuple[int, int]  # a core or a DRAM bank, as (x, y) on NoC 0


class Device(ABC):
    stride: int  # how many clocks to let pass between looks at the cores
    patience = 200_000, 0.0  # the clocks and the seconds after which a wait for the hardware counts as a hang

    @abstractmethod
    def __init__(self, chip: chips.Chip, grid: tuple[int, int]) -> None: ...

    @abstractmethod
    def write(self, place: Place, address: int, data: bytes) -> None: ...

    @abstractmethod
    def read(self, place: Place, address: int, size: int) -> bytes: ...

    @abstractmethod
    def advance(self, clocks: int) -> None: ...

    def admit(self, chip: chips.Chip, grid: tuple[int, int]) -> None:  # noqa: B027
        """Refuse a kernel that needs what this very device lacks."""

    def close(self) -> None:  # noqa: B027
        """Leave the hardware as others expect to find it."""


def _module(name: str, package: str, version: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        hint = f"pip install {package}{version}"
        raise DeviceError(f"this device needs the package {package} ({error})", hint=hint) from None


def _simulator_library(chip: chips.Chip) -> str:
    path = os.environ.get("TT_METAL_SIMULATOR", "")
    if not Path(path).is_file():
        raise DeviceError(f"TT_METAL_SIMULATOR must name a libttsim for {chip.title}, and there is no file {path!r}")
    return str(Path(path).absolute())


class Wolfpine(Device):
    """A simulator in Python, with only the cores that are asked for."""

    stride = 50

    def __init__(self, chip: chips.Chip, grid: tuple[int, int]) -> None:
        name = chip.title.lower()
        model = getattr(_module(f"framework.device.{name}", "wolfpine", "==2.2"), chip.title)
        amendments.apply(chip)
        profile = getattr(importlib.import_module("framework.arch"), f"{name.upper()}_PROFILE")
        cores = {chip.worker(*core): chip.worker(*core) for core in product(*map(range, grid))}
        if chip.title == "Wormhole":  # its host interface has coordinates of its own
            cores = {(x, y): (x, 16 + (y - 16) % 10) for x, y in cores}
        groups, banks = profile.dram_channel_unified_coords, chips.CHIPS[name].dram_banks
        self._places = {bank: groups[n * len(groups) // len(banks)] for n, bank in enumerate(banks)} | cores
        self._chip = model(tensix_coords=list(cores.values()), noc_translation=True)
        self._chip.reset()

    def write(self, place: Place, address: int, data: bytes) -> None:
        self._chip.write(self._places[place], address, data)

    def read(self, place: Place, address: int, size: int) -> bytes:
        return bytes(self._chip.read(self._places[place], address, size))

    def advance(self, clocks: int) -> None:
        self._chip.run(clocks)


class Libttsim(Device):
    """Tenstorrent's simulator, through the PCI interface that it offers."""

    stride = 1000
    _WINDOW_SETTINGS = 0x1FC00000

    def __init__(self, chip: chips.Chip, grid: tuple[int, int]) -> None:
        path = _simulator_library(chip)
        try:
            self._library = library = ctypes.CDLL(path)
            for access in (library.libttsim_pci_mem_rd_bytes, library.libttsim_pci_mem_wr_bytes):
                access.argtypes = [ctypes.c_uint64, ctypes.c_char_p, ctypes.c_uint32]
        except (OSError, AttributeError) as error:
            raise DeviceError(f"TT_METAL_SIMULATOR does not name a libttsim that loads: {error}") from None
        library.libttsim_pci_config_rd32.restype = ctypes.c_uint32
        library.libttsim_init()
        identity, low, high = (library.libttsim_pci_config_rd32(0, at) for at in (0, 0x10, 0x14))
        if identity != chip.pci_id:
            others = (f"it is a {other.title}" for other in chips.CHIPS.values() if other.pci_id == identity)
            why = next(others, f"its PCI id is {identity:#x}")
            hint = "ttsim has a library for each chip. Name the right one in TT_METAL_SIMULATOR."
            raise DeviceError(f"{path} does not simulate a {chip.title}: {why}", hint=hint)
        self._bar, self._window = high << 32 | low & ~0xF, chip.window

    def _windows(self, place: Place, address: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Aim the first window at each part of a range, giving the bus address, the offset and the length."""
        bits, x_shift, ordering_shift, setting_bytes = self._window
        done, strictly_ordered = 0, 1 << ordering_shift
        while done < size:
            part, offset = divmod(address + done, 1 << bits)
            length = min(size - done, (1 << bits) - offset)
            setting = (part | (place[0] | place[1] << 6) << x_shift | strictly_ordered).to_bytes(
                setting_bytes, "little"
            )
            for at in range(0, setting_bytes, 4):
                self._library.libttsim_pci_mem_wr_bytes(self._bar + self._WINDOW_SETTINGS + at, setting[at : at + 4], 4)
            yield self._bar + offset, done, length
            done += length

    def write(self, place: Place, address: int, data: bytes) -> None:
        for bus, start, length in self._windows(place, address, len(data)):
            self._library.libttsim_pci_mem_wr_bytes(bus, data[start : start + length], length)

    def read(self, place: Place, address: int, size: int) -> bytes:
        pieces = []
        for bus, _, length in self._windows(place, address, size):
            pieces.append(ctypes.create_string_buffer(length))
            self._library.libttsim_pci_mem_rd_bytes(bus, pieces[-1], length)
        return b"".join(piece.raw for piece in pieces)

    def advance(self, clocks: int) -> None:
        self._library.libttsim_clock(clocks)


class Driver(Device):
    """Tenstorrent's user-mode driver: over libttsim if TT_METAL_SIMULATOR is set, and else on the first card."""

    stride, patience = 200, (0, 10.0)

    def __init__(self, chip: chips.Chip, grid: tuple[int, int]) -> None:
        umd, self._first_core = _module("tt_umd", "tt-umd"), chip.worker(0, 0)
        self._card = None if os.environ.get("TT_METAL_SIMULATOR") else Card(umd, chip)
        self._chip = self._card.device if self._card else umd.create_simulation_tt_device(_simulator_library(chip))

    def admit(self, chip: chips.Chip, grid: tuple[int, int]) -> None:
        if self._card:
            self._card.admit(chip, grid)

    def close(self) -> None:
        if self._card:
            self._card.close()

    def write(self, place: Place, address: int, data: bytes) -> None:
        self._chip.noc_write(*place, address, data)

    def read(self, place: Place, address: int, size: int) -> bytes:
        return bytes(self._chip.noc_read(*place, address, size))

    def advance(self, clocks: int) -> None:
        if self._card:
            time.sleep(clocks * 1e-6)  # far longer than they take
            return
        for _ in range(clocks):  # the driver gives the simulator at least one clock for each read
            self.read(self._first_core, mailbox.STATUS, 4)


DEVICES: dict[str, type[Device]] = {"wolfpine": Wolfpine, "libttsim": Libttsim, "umd": Driver}
