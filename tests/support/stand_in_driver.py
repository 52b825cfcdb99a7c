"""A stand-in for `tt_umd` with one card. It logs what it is asked, and wolfpine plays the card's first cores.

`install` puts it where the device's process will import it, with the card's properties in the environment.
"""

import json
import os
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

from corelane.codegen.tensix.chips import CHIPS, SOFT_RESET
from corelane.runtime.targets.tensix.devices import Wolfpine

ARCH = Enum("ARCH", ["WORMHOLE_B0", "BLACKHOLE"])
PCIDevice = SimpleNamespace(enumerate_devices=lambda: [3])
_SOUND = {"disabled": 0, "disabled_banks": 0, "translated": True, "owner": None, "reads": None, "grid": (1, 1)}


def install(folder, monkeypatch, chip, **card):
    """Gives a function that reads the log."""
    (folder / "tt_umd.py").write_text("from stand_in_driver import *\n")
    log = folder / "driver.log"
    log.write_text("")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delenv("TT_METAL_SIMULATOR", raising=False)
    monkeypatch.setenv("STAND_IN_CARD", json.dumps({**_SOUND, "chip": chip, "log": str(log), **card}))
    for each in CHIPS.values():
        monkeypatch.setenv(each.variable, "umd")
    return lambda: [tuple(json.loads(line)) for line in log.read_text().splitlines()]


def _card():
    return SimpleNamespace(**json.loads(os.environ["STAND_IN_CARD"]))


def _log(*event):
    with Path(_card().log).open("a") as file:
        print(json.dumps(event), file=file)


class RobustMutex:
    def __init__(self, name):
        self.name = name

    def probe_lock(self, timeout_s=0):
        if _card().owner:
            return _card().owner, 0
        _log("lock", self.name)

    def unlock(self):
        _log("unlock", self.name)


class TTDevice:
    PowerState = Enum("PowerState", ["BUSY", "IDLE"])

    @classmethod
    def create(cls, number):
        _log("create", number)
        return cls()

    def init_tt_device(self):
        self.card = _card()
        chip, (rows, columns) = CHIPS[self.card.chip], self.card.grid
        self.played = {*chip.dram_banks, *((x, y) for x in chip.columns[:columns] for y in chip.rows[:rows])}
        self.model = None if self.card.reads is not None else Wolfpine(chip, (rows, columns))

    def get_arch(self):
        return ARCH.WORMHOLE_B0 if self.card.chip == "wormhole" else ARCH.BLACKHOLE

    def get_noc_translation_enabled(self):
        return self.card.translated

    def get_chip_info(self):
        masks = SimpleNamespace(
            tensix_harvesting_mask=self.card.disabled, dram_harvesting_mask=self.card.disabled_banks
        )
        return SimpleNamespace(harvesting_masks=masks)

    def set_power_state(self, state):
        _log("power", state.name)

    def arc_msg(self, code, wait_for_done, args):
        _log("message", code)
        return 0, 0, 0

    def noc_write(self, x, y, address, data):
        _log(*(("reset", x, y, int.from_bytes(data, "little")) if address == SOFT_RESET else ("write", x, y)))
        if self.model and (x, y) in self.played:
            self.model.write((x, y), address, data)
            self.model.advance(address == SOFT_RESET)

    def noc_read(self, x, y, address, size):
        if not self.model:
            return bytes([self.card.reads]) * size
        self.model.advance(50)
        return self.model.read((x, y), address, size)
