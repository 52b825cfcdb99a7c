"""Where wolfpine 2.2 departs from the chips in ways that our code would meet, and the changes that close the gap.

They are made in the device's own process, to the one release that the `wormhole` extra pins.
"""

from __future__ import annotations

import importlib
import os
from functools import cache
from typing import Any

from corelane.codegen.tensix.chips import Chip


@cache
def apply(chip: Chip) -> None:
    # It would put a core that polls to sleep, and can then miss the write that the core is waiting for.
    os.environ["TT_SIM_FIRMWARE_IDLE"] = "0"
    _multicast_to_cores_only(chip)


def _multicast_to_cores_only(chip: Chip) -> None:
    """Blackhole has two columns of other tiles among its cores. They take no multicast, and so acknowledge none."""
    network: Any = importlib.import_module("framework.network.tt_noc")
    covered = network.rectangle_destinations
    network.rectangle_destinations = lambda *corners: [place for place in covered(*corners) if place[0] in chip.columns]
