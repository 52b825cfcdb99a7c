"""The words of L1 through which a core's processors and the host talk."""

import struct
from typing import NamedTuple

from corelane.codegen.tensix.chips import Chip

# They lie above the code. A processor's status word holds UNSTARTED, RUNNING, DONE, or FIRST_SITE plus the number of
# the place where it has stopped. The upper half counts its waits, so that the host can tell progress from a hang.
STATUS = 0x16000
UNSTARTED, DONE, RUNNING, FIRST_SITE = range(4)
IN_FLIGHT = STATUS + 20  # for each data mover, how many sends and receives it has started and not finished
ARGUMENTS = STATUS + 32  # eight bytes each: the core's row and column, the tensors' addresses, the scalars

TRAFFIC = struct.Struct("<4Q")  # at `Memory.traffic`: the bytes that each data mover has read from DRAM, and written


def moved(chip: Chip, address: int) -> int:
    """Where one of these addresses is. A guest's words lie above Metalium's firmware, and its code above its blocks."""
    return address - STATUS + chip.guest.base if chip.guest else address


FRAME_BYTES = 64  # the registers that Metalium's code keeps across a call, and then two words
LEFT, SPARE = FRAME_BYTES - 8, FRAME_BYTES - 4
GUEST_BYTES = 32 + 5 * FRAME_BYTES


class GuestWords(NamedTuple):
    """A guest's further control words."""

    start: int

    @property
    def stamp(self) -> int:
        """The launch's number, which the loader writes."""
        return self.start

    @property
    def stop(self) -> int:
        """The host sets it, for every processor that is waiting to leave."""
        return self.start + 16

    def frame(self, hart: int) -> int:
        return self.start + 32 + hart * FRAME_BYTES

    def left(self, hart: int) -> int:
        """A processor sets it as it goes back to Metalium."""
        return self.frame(hart) + LEFT
