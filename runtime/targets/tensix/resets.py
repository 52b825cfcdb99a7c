"""Stopping a core's processors, and making them start where our code expects, whatever ran before."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, Protocol

from corelane.codegen.tensix import chips, mailbox, startup
from corelane.dataflow.errors import DeviceError, Span

Request = tuple[Any, ...]  # the name of a Device's method, and its arguments
RESET_CLOCKS = 16  # a reset is seen only if it lasts
_BOOT_CLOCKS = 20_000
RESET_HINT = "A card that is stuck needs a reset: `tt-smi -r`."


class Served(Protocol):
    """A device, wherever it lives."""

    stride: int

    def __call__(self, requests: Sequence[Request], /) -> list[Any]: ...


def reset(chip: chips.Chip, core: tuple[int, int], running: Sequence[chips.Hart] = (), units: int = 0) -> Request:
    """Hold a core's processors in reset, apart from those that are to run. `units` has more bits to hold."""
    held = units | sum(1 << hart.reset_bit for hart in chip.harts if hart not in running)
    return "write", chip.worker(*core), chips.SOFT_RESET, struct.pack("<I", held)


def boot(chip: chips.Chip, device: Served, cores: Sequence[tuple[int, int]], span: Span) -> None:
    """Run the boot code on some cores, and leave them in reset."""
    brisc, stop = chip.harts[chips.BRISC], [reset(chip, core) for core in cores]
    pieces = (brisc.start, startup.boot_code(chip)), (mailbox.STATUS, struct.pack("<I", mailbox.UNSTARTED))
    writes = [("write", chip.worker(*core), *piece) for core in cores for piece in pieces]
    device([*stop, *writes, ("advance", RESET_CLOCKS), *(reset(chip, core, [brisc]) for core in cores)])
    late, done = list(cores), struct.pack("<I", mailbox.DONE)
    for _ in range(0, _BOOT_CLOCKS, device.stride):
        replies = device([("advance", device.stride), *(("read", chip.worker(*c), mailbox.STATUS, 4) for c in late)])
        if not (late := [core for core, reply in zip(late, replies[1:], strict=True) if reply != done]):
            device(stop)
            return
    raise DeviceError(f"the brisc processor of core {late[0]} does not start", span, RESET_HINT)
