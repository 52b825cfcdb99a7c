"""The words of L1 through which a core's processors and the host talk."""

import struct

# They lie above the code. A processor's status word holds UNSTARTED, RUNNING, DONE, or FIRST_SITE plus the number of
# the place where it has stopped. The upper half counts its waits, so that the host can tell progress from a hang.
STATUS = 0x16000
UNSTARTED, DONE, RUNNING, FIRST_SITE = range(4)
IN_FLIGHT = STATUS + 20  # for each data mover, how many sends and receives it has started and not finished
ARGUMENTS = STATUS + 32  # eight bytes each: the core's row and column, the tensors' addresses, the scalars

TRAFFIC = struct.Struct("<4Q")  # at `Memory.traffic`: the bytes that each data mover has read from DRAM, and written
