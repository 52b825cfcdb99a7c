"""A card, through Tenstorrent's user-mode driver: what to ask of it, and how to take it and leave it."""

from __future__ import annotations

import contextlib
import time
from itertools import product
from typing import Any

from corelane.codegen.tensix import chips
from corelane.dataflow.errors import CapacityError, DeviceError
from corelane.runtime.targets.tensix.resets import RESET_CLOCKS, reset

LOCK_SECONDS = 5  # how long to wait for another process to leave the card
_RELEASE_RESET, _GO_BUSY, _GO_IDLE = 0xBA, 0x52, 0x54  # messages to the card's controller
_WORMHOLE_MESSAGE = 0xAA00
# The unpackers, the packers, and who has the source registers. A pulse on the matrix unit's own bit can break it.
_UNITS = 0b1011_1111 | 1 << 15 | 1 << 16


class Card:
    """The first card. It is this process's alone until `close`, under the lock that Tenstorrent's programs take."""

    def __init__(self, umd: Any, chip: chips.Chip) -> None:
        numbers = umd.PCIDevice.enumerate_devices()
        if not numbers:
            raise DeviceError("the driver finds no Tenstorrent card")
        self._chip, self._is_wormhole = chip, chip.pci_id == chips.WORMHOLE.pci_id
        with contextlib.ExitStack() as undo:
            lock = umd.RobustMutex(f"CHIP_IN_USE_{numbers[0]}_PCIe")
            if (owner := lock.probe_lock(LOCK_SECONDS)) is not None:
                raise DeviceError(f"process {owner[0]} is using card {numbers[0]}")
            undo.callback(lock.unlock)
            self.device = umd.TTDevice.create(numbers[0])
            self.device.init_tt_device()
            self._identify(umd)
            self.device.set_power_state(umd.TTDevice.PowerState.BUSY)
            undo.callback(self.device.set_power_state, umd.TTDevice.PowerState.IDLE)
            self._stop_cores(_UNITS)  # another program may have been killed half-way through a tile
            self._stop_cores()
            if self._is_wormhole:
                self._tell(_RELEASE_RESET)
            self._tell(_GO_BUSY)
            undo.callback(self._tell, _GO_IDLE)
            undo.callback(self._stop_cores)
            self.close = undo.pop_all().close

    def _identify(self, umd: Any) -> None:
        chip, found = self._chip, self.device.get_arch()
        if found != (umd.ARCH.WORMHOLE_B0 if self._is_wormhole else umd.ARCH.BLACKHOLE):
            raise DeviceError(f"the first card is a {found}, not a {chip.title}")
        if not self.device.get_noc_translation_enabled():
            raise DeviceError("the card's firmware does not translate NoC coordinates", hint="Update it.")
        masks = self.device.get_chip_info().harvesting_masks
        (rows, columns), disabled = chip.grid, masks.tensix_harvesting_mask.bit_count()
        self.grid = (rows - disabled, columns) if self._is_wormhole else (rows, columns - disabled)
        self.banks = len(chips.CHIPS[chip.title.lower()].dram_banks) - masks.dram_harvesting_mask.bit_count()

    def admit(self, chip: chips.Chip, grid: tuple[int, int]) -> None:
        """Refuse a kernel that would reach a disabled core or bank, which may not even answer."""
        hint = 'Name the card\'s own mesh, such as mesh="n300" or mesh="p100a", and a grid that fits it.'
        if grid[0] > self.grid[0] or grid[1] > self.grid[1]:
            message = f"a {grid[0]} x {grid[1]} grid does not fit this card, which has {self.grid[0]} x {self.grid[1]}"
            raise CapacityError(f"{message} working cores", hint=hint)
        if len(chip.dram_banks) > self.banks:
            message = f"the kernel uses {len(chip.dram_banks)} banks of DRAM, and this card has {self.banks}"
            raise CapacityError(message, hint=hint)

    def _tell(self, message: int) -> None:
        code = message | _WORMHOLE_MESSAGE * self._is_wormhole
        if status := self.device.arc_msg(code, True, [0, 0])[0]:
            raise DeviceError(f"the card's controller refuses message {message:#x}, with status {status:#x}")

    def _stop_cores(self, units: int = 0) -> None:
        for core in product(range(self.grid[0]), range(self.grid[1])):
            _, place, address, held = reset(self._chip, core, units=units)
            self.device.noc_write(*place, address, held)
        time.sleep(RESET_CLOCKS * 1e-6)
