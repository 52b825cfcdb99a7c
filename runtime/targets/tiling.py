"""The properties of a core from which a library of operations picks its tile sizes."""

from __future__ import annotations

from typing import NamedTuple

from corelane.dataflow.machine.mesh import Mesh


class Tiling(NamedTuple):
    longest_row: int = 32768  # of a tile, in elements. The defaults suit a core with a CPU's caches
    unit: int = 0  # if it computes on whole square tiles in a small scratchpad: their edge
    warps: bool = False  # its threads divide a tile, and hold the accumulators in their registers
    shared_bytes: int = 0  # if it has warps: the memory for their operands
    cores: int = 0  # likewise: how many run at once


SCRATCHPAD, WARPS = Tiling(1024, unit=32), Tiling(8192, warps=True)


def tiling_of(mesh: Mesh) -> Tiling:
    """Cores without caches keep tiles in a scratchpad if links feed them, and else hide main memory behind warps."""
    warps = WARPS._replace(shared_bytes=mesh.shared_bytes or mesh.memories[0][1], cores=mesh.grid[0] * mesh.grid[1])
    return Tiling() if mesh.private_caches else SCRATCHPAD if mesh.multicast or mesh.forwards else warps
