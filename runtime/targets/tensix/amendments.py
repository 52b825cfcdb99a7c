"""Where wolfpine 2.2 departs from the chips in ways that our code would meet, and the changes that close the gap.

They are made in the device's own process, to the one release that the `wormhole` extra pins.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from corelane.codegen.tensix.chips import Chip


@cache
def apply(chip: Chip) -> None:
    # It would put a core that polls to sleep, and can then miss the write that the core is waiting for.
    os.environ["TT_SIM_FIRMWARE_IDLE"] = "0"
    _multicast_to_cores_only(chip)
    _accumulate_in_l1()


def _multicast_to_cores_only(chip: Chip) -> None:
    """Blackhole has two columns of other tiles among its cores. They take no multicast, and so acknowledge none."""
    network: Any = importlib.import_module("framework.network.tt_noc")
    covered = network.rectangle_destinations
    network.rectangle_destinations = lambda *corners: [place for place in covered(*corners) if place[0] in chip.columns]


def _accumulate_in_l1() -> None:
    """Its packers overwrite L1 when they are told to add to it. We only ask that of float32. It costs no cycles."""
    unit: Any = importlib.import_module("framework.pe.tensix.backends.packer").PackerUnit
    pack: Callable[..., None] = unit.handle_pacr

    def pack_or_add(self: Any, *instruction: Any) -> None:
        backend = self.backend
        if not backend.getConfigValue(0, "THCON_SEC0_REG1_Pack_L1_Acc"):
            return pack(self, *instruction)
        memory = backend.addressable_memory

        def add(address: int, data: bytes) -> None:
            old, new = np.frombuffer(bytes(memory.read(address, 4)) + data, np.float32)
            with np.errstate(all="ignore"):
                memory.write(address, (old + new).tobytes())

        backend.addressable_memory = SimpleNamespace(write=add)
        try:
            return pack(self, *instruction)
        finally:
            backend.addressable_memory = memory

    unit.handle_pacr = pack_or_add
